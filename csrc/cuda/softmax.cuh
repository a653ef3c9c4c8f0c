// A softmax's denominator, built up one score or one part at a time.
#pragma once

#include "lanes.cuh"

DEVICE float minus_infinity() { return __uint_as_float(0xFF800000u); }

#ifdef __CUDA_ARCH__
DEVICE float exp2_flushed(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
#endif

// exp(x), or 0 where that is denormal: nothing beside the peak's 1. __expf spends three instructions to keep it.
DEVICE float fast_exp(float x) { return exp2_flushed(x * 1.442695041f); }

// What to subtract from scores. Minus infinity cannot be: less itself, it is not a number.
DEVICE float shift_for(float peak) { return peak == minus_infinity() ? 0.f : peak; }

struct Softmax {
  float peak = minus_infinity();
  float total = 0.f; // of exp(score - peak)

  static DEVICE Softmax read(const float *from) { return {from[0], from[1]}; }
  DEVICE void store(float *to) const { to[0] = peak, to[1] = total; }

  DEVICE float power(float score) const { return fast_exp(score - shift_for(peak)); }
  DEVICE float normaliser() const { return total == 0.f ? 0.f : 1.f / total; }
  DEVICE float log_sum_exp() const { return peak + logf(total); }

  // Raise the peak to at least `score`. Returns the factor by which every earlier power shrinks.
  DEVICE float raise(float score) {
    const float before = peak;
    peak = fmaxf(peak, score);
    const float factor = power(before);
    total *= factor;
    return factor;
  }

  DEVICE void absorb(const Softmax &part) {
    raise(part.peak);
    total += part.total * power(part.peak);
  }

  // Join the warp's teams. Returns the factor for this team's sums.
  DEVICE float join_teams() {
    const float factor = raise(max_over_teams(peak));
    total = sum_over_teams(total);
    return factor;
  }

  // The whole of a hub, from the [segments, heads, 2] parts.
  static DEVICE Softmax of_hub(const Item &hub, const Array<float> &parts, int head) {
    Softmax whole;
    for (int s = 0; s < hub.count; ++s)
      whole.absorb(read(parts.at(hub.start + s, head)));
    return whole;
  }
};
