// A softmax taken in one pass, with a running maximum and sum (Milakov and Gimelshein, arXiv 1805.02867).
#pragma once

#include "tile.h"

namespace gtscale {
namespace {

// What to subtract from scores whose maximum is `peak`. With no score above -inf, any finite number will do.
ALWAYS_INLINE Vec shift_for(Vec peak) { return where(peak != -kInfinity, peak); }

template <int G> struct RunningSoftmax {
  static constexpr int kVectors = 2;
  Vec peak, partial_total; // the total is spread over the lanes of a head

  static RunningSoftmax &in(Vec *state) { return *reinterpret_cast<RunningSoftmax *>(state); }
  static const RunningSoftmax &in(const Vec *state) { return *reinterpret_cast<const RunningSoftmax *>(state); }

  void start() { peak = splat(-kInfinity), partial_total = Vec{}; }

  // Turns scores into unnormalised weights. Returns what earlier weights must be multiplied by.
  ALWAYS_INLINE Vec add(const Tile<G> &tile, Vec *scores) {
    const int vectors = tile.vectors();
    scores[vectors - 1] = tile.live(vectors - 1) ? scores[vectors - 1] : splat(-kInfinity);
    Vec highest = peak;
    for (int i = 0; i < vectors; ++i)
      highest = larger(scores[i], highest);
    Vec keep = raise(max_across<G>(highest)), shift = shift_for(peak), sum = {};
    for (int i = 0; i < vectors; ++i)
      sum += scores[i] = exp_nonpositive(scores[i] - shift);
    partial_total += sum;
    return keep;
  }

  // Joins another segment. Gives what the weights of each side must be multiplied by.
  void merge(RunningSoftmax other, Vec &keep, Vec &take) {
    Vec highest = larger(peak, other.peak);
    keep = raise(highest), take = other.raise(highest);
    partial_total += other.partial_total;
  }

  Vec normaliser() const {
    Vec total = sum_across<G>(partial_total);
    return where(total != 0.f, 1.f / total);
  }

  Vec log_sum_exp() const { return peak + log_positive(sum_across<G>(partial_total)); }

private:
  ALWAYS_INLINE Vec raise(Vec highest) {
    Vec keep = exp_nonpositive(peak - shift_for(highest));
    peak = highest, partial_total *= keep;
    return keep;
  }
};

} // namespace
} // namespace gtscale
