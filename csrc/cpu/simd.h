// Vectors of GTSCALE_LANES floats, in the vector extension of GCC and Clang: the compiler's flags decide
// whether they become AVX-512, AVX2, SSE2 or NEON.
//
// All kernel code has internal linkage and instantiates nothing from the standard library. The linker
// would keep one copy of such a function for all instruction sets, perhaps one that this CPU lacks.
#pragma once

#include <cstring>
#include <type_traits>
#include <utility>
#ifdef __SSE2__
#include <immintrin.h>
#endif

#include "api.h"

#define ALWAYS_INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

namespace gtscale {
namespace {

constexpr int kLanes = GTSCALE_LANES;
constexpr float kInfinity = __builtin_inff();
constexpr int kLineBytes = 64;
constexpr int64_t kStreamedBytes = 16 << 20; // A larger result would leave the cache before it is read.

using Vec = float __attribute__((vector_size(4 * kLanes), may_alias));
using Mask = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Lanes = std::make_integer_sequence<int, kLanes>;

struct Bf16 {
  uint16_t bits;
};

template <class T> ALWAYS_INLINE T smaller(T a, T b) { return a < b ? a : b; }
template <class T> ALWAYS_INLINE T ceil_div(T a, int b) { return (a + b - 1) / b; }
ALWAYS_INLINE int vectors_for(int floats) { return ceil_div(floats, kLanes); }
ALWAYS_INLINE float *floats(Vec *vectors) { return reinterpret_cast<float *>(vectors); }
ALWAYS_INLINE const float *floats(const Vec *vectors) { return reinterpret_cast<const float *>(vectors); }

template <int... I> ALWAYS_INLINE Mask lane_numbers(std::integer_sequence<int, I...>) { return Mask{I...}; }
ALWAYS_INLINE Mask lane_numbers() { return lane_numbers(Lanes{}); }
ALWAYS_INLINE Vec splat(float x) { return x - Vec{}; }
ALWAYS_INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }
ALWAYS_INLINE Vec where(Mask keep, Vec x) { return Vec(Mask(x) & keep); }

ALWAYS_INLINE Vec load(const float *from) {
  Vec x;
  std::memcpy(&x, from, sizeof x);
  return x;
}

ALWAYS_INLINE Vec load(const Bf16 *from) {
  Halves x;
  std::memcpy(&x, from, sizeof x);
  // GCC widens a generic vector in two halves, which takes four instructions in place of one.
#if defined(__AVX512F__) && GTSCALE_LANES == 16
  return Vec(Bits(_mm512_maskz_cvtepu16_epi32(0xFFFF, __m256i(x))) << 16);
#elif defined(__AVX2__) && GTSCALE_LANES == 8
  return Vec(Bits(_mm256_cvtepu16_epi32(__m128i(x))) << 16);
#else
  return Vec(__builtin_convertvector(x, Bits) << 16);
#endif
}

ALWAYS_INLINE Vec stored_as(const float *, Vec x) { return x; }

// Rounds to the nearest, ties to even.
ALWAYS_INLINE Halves stored_as(const Bf16 *, Vec x) {
  Bits bits = Bits(x);
  bits = x == x ? (bits + 0x7FFFu + ((bits >> 16) & 1u)) >> 16 : Bits{} + 0x7FC0u;
#if defined(__AVX2__) && GTSCALE_LANES == 8
  return Halves(_mm_packus_epi32(_mm256_castsi256_si128(__m256i(bits)), _mm256_extracti128_si256(__m256i(bits), 1)));
#else
  return __builtin_convertvector(bits, Halves);
#endif
}

template <class T> ALWAYS_INLINE void store(T *to, Vec x) {
  auto stored = stored_as(to, x);
  std::memcpy(static_cast<void *>(to), &stored, sizeof stored);
}

// Stores past the cache, so that the line is not first read from memory. `to` must be aligned to what is stored,
// and other threads see it after `finish_streaming`.
template <class T> ALWAYS_INLINE void stream(T *to, Vec x) {
#ifdef __AVX2__
  auto stored = stored_as(to, x);
  asm volatile("vmovntps %1, %0" : "=m"(*reinterpret_cast<decltype(stored) *>(to)) : "x"(stored));
#else
  store(to, x);
#endif
}

ALWAYS_INLINE void finish_streaming() {
#ifdef __AVX2__
  _mm_sfence();
#endif
}

template <class T> __attribute__((noinline)) Vec load_some(const T *from, int count) {
#ifdef __AVX512F__
  if constexpr (std::is_same_v<T, float>)
    return _mm512_maskz_loadu_ps((1u << count) - 1, from);
#endif
  T padded[kLanes] = {};
  std::memcpy(padded, from, count * sizeof(T));
  return load(padded);
}

// The first `count` elements, and zeros in the other lanes.
template <class T> ALWAYS_INLINE Vec load_up_to(const T *from, int count) {
  return count >= kLanes ? load(from) : count > 0 ? load_some(from, count) : Vec{};
}

template <class T> ALWAYS_INLINE void store_some(T *to, Vec x, int count) {
  if (count >= kLanes)
    return store(to, x);
#ifdef __AVX512F__
  if constexpr (std::is_same_v<T, float>)
    return _mm512_mask_storeu_ps(to, (1u << count) - 1, x);
#endif
  T padded[kLanes];
  store(padded, x);
  std::memcpy(to, padded, count * sizeof(T));
}

// Lane i of the result is lane Pick::from(i) of a followed by b.
template <class Pick, int... I> ALWAYS_INLINE Vec shuffle(Vec a, Vec b, std::integer_sequence<int, I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick::from(I)...);
#else
  return __builtin_shuffle(a, b, Mask{Pick::from(I)...});
#endif
}
template <class Pick> ALWAYS_INLINE Vec shuffle(Vec a, Vec b) { return shuffle<Pick>(a, b, Lanes{}); }

template <int Distance> struct Partner {
  static constexpr int from(int i) { return i ^ Distance; }
};
template <int Period> struct Repeat {
  static constexpr int from(int i) { return i % Period; }
};
template <int Odd> struct Alternate { // every other lane of a, then of b, within each group of four
  static constexpr int from(int i) { return (i & 2 ? kLanes : 0) + (i & ~3) + 2 * (i & 1) + Odd; }
};
template <int Distance, int Flip> struct Blend {
  static constexpr int from(int i) { return (i & Distance ? kLanes : 0) + (i ^ Flip); }
};

// Lane i of the result is the sum of the lanes of x[i].
template <int Count = kLanes> ALWAYS_INLINE Vec sum_each(const Vec *x) {
  if constexpr (Count == 1) {
    return x[0];
  } else {
    constexpr int half = Count / 2;
    Vec a = sum_each<half>(x), b = sum_each<half>(x + half);
    if constexpr (Count <= 4)
      return shuffle<Alternate<0>>(a, b) + shuffle<Alternate<1>>(a, b);
    else
      return shuffle<Blend<half, 0>>(a, b) + shuffle<Blend<half, half>>(a, b);
  }
}

// Combines the lanes that are a multiple of Period apart, and leaves the result in all of them.
template <int Period, class Combine> ALWAYS_INLINE Vec across(Vec x, Combine combine) {
  if constexpr (Period >= kLanes)
    return x;
  else
    return across<2 * Period>(combine(x, shuffle<Partner<Period>>(x, x)), combine);
}
template <int Period> ALWAYS_INLINE Vec sum_across(Vec x) {
  return across<Period>(x, [](Vec a, Vec b) { return a + b; });
}
template <int Period> ALWAYS_INLINE Vec max_across(Vec x) {
  return across<Period>(x, [](Vec a, Vec b) { return larger(a, b); });
}

// exp(min(x, 0)), within 2 ulp; 0 where that is below fp32's normal range. NaN stays NaN.
ALWAYS_INLINE Vec exp_nonpositive(Vec x) {
  x = x > 0.f ? Vec{} : x;
  constexpr float kRounder = 0x1.8p23f; // adding it leaves the nearest integer in the low bits
  Vec rounded = x * 1.44269504f + kRounder, n = rounded - kRounder;
  Vec r = (x - n * 0.693359375f) + n * 2.12194440e-4f; // ln 2 in two parts, the first exact
  Vec r2 = r * r;
  Vec tail = (0.5f + r * (1.f / 6)) + r2 * ((1.f / 24 + r * (1.f / 120)) + r2 * (1.f / 720 + r * (1.f / 5040)));
  return where(~(x < -87.f), (1.f + (r + r2 * tail)) * Vec((Bits(rounded) + 127u) << 23));
}

// For normal x > 0; NaN stays NaN. With x = m 2^n and m near 1, log m = 2 atanh((m - 1) / (m + 1)).
ALWAYS_INLINE Vec log_positive(Vec x) {
  Mask n = (Mask(x) - 0x3F3504F3) >> 23;
  Vec m = Vec(Bits(x) - (Bits(n) << 23)), s = (m - 1.f) / (m + 1.f), s2 = s * s;
  Vec series = s * (2.f + s2 * (2.f / 3 + s2 * (2.f / 5 + s2 * (2.f / 7 + s2 * (2.f / 9)))));
  return x == x ? __builtin_convertvector(n, Vec) * 0.693147181f + series : x;
}

// Treats denormals as zero in this thread while it lives. Tiny softmax weights make many of them, and
// each costs over a hundred cycles on Intel's cores.
class FlushDenormals {
#ifdef __SSE2__
  unsigned saved = _mm_getcsr();

public:
  FlushDenormals() { _mm_setcsr(saved | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(saved); }
#endif
};

} // namespace
} // namespace gtscale
