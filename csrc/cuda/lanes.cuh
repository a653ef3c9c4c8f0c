// How a warp's lanes divide heads and channels.
//
// HEAD_LANES adjacent lanes share the channels of a head. A *team* is the lanes of TEAM_HEADS heads: it takes
// one edge at a time. A warp holds TEAMS teams. All three are powers of two.
//
// Every shuffle names the whole warp. So all lanes run every loop equally often, and those with nothing to
// do carry zeros.
#pragma once

#include "packed.cuh"

constexpr int WARP = 32;
constexpr int TEAM_LANES = HEAD_LANES * TEAM_HEADS;
constexpr int TEAMS = WARP / TEAM_LANES;

DEVICE int lane_in_head() { return threadIdx.x % HEAD_LANES; }
DEVICE int head_in_team() { return threadIdx.x % TEAM_LANES / HEAD_LANES; }
DEVICE int team_in_warp() { return threadIdx.x % WARP / TEAM_LANES; }

// These combine the lanes whose numbers differ only in the bits from FIRST up to LAST, and give each of them
// the same bits.
template <int FIRST, int LAST> DEVICE float sum_lanes(float x) {
  UNROLL for (int bit = FIRST; bit < LAST; bit *= 2) x += __shfl_xor_sync(0xFFFFFFFFu, x, bit);
  return x;
}

template <class T> DEVICE T max_over_teams(T x) {
  UNROLL for (int bit = TEAM_LANES; bit < WARP; bit *= 2) x = max(x, __shfl_xor_sync(0xFFFFFFFFu, x, bit));
  return x;
}

// A value that all lanes hold. Saying so frees registers, and spares later shuffles a test for divergence.
DEVICE int uniform(int x) { return __shfl_sync(0xFFFFFFFFu, x, 0); }

DEVICE float sum_over_channels(float x) { return sum_lanes<1, HEAD_LANES>(x); }
DEVICE float sum_over_heads(float x) { return sum_lanes<HEAD_LANES, TEAM_LANES>(x); }
DEVICE float sum_over_teams(float x) { return sum_lanes<TEAM_LANES, WARP>(x); }

// A head's DIM channels, cut into pieces of N and dealt to its lanes in turn. DIM may be 0.
template <int DIM, int N> struct Span {
  static constexpr int PIECE = N;
  static constexpr int PIECES = (DIM / N + HEAD_LANES - 1) / HEAD_LANES; // for each lane
  static constexpr int SIZE = PIECES * N;
  static constexpr int STEP = HEAD_LANES * N; // between a lane's pieces

  static DEVICE int channel(int piece) { return lane_in_head() * N + piece * STEP; }
  static DEVICE bool holds(int piece) { return (piece + 1) * STEP <= DIM || channel(piece) < DIM; }
};

using Key = Span<KEY_DIM, KEY_PIECE>;
using Value = Span<VALUE_DIM, VALUE_PIECE>;
using Feature = Span<FEATURE_DIM, FEATURE_PIECE>;

// This lane's share of one head of a row.
template <class T, class S> struct Share {
  Packed<T, S::PIECE> piece[S::PIECES ? S::PIECES : 1];

  DEVICE float operator[](int i) const { return piece[i / S::PIECE][i % S::PIECE]; }
};

// Zeros unless `wanted`. `first` points to this lane's first channel.
template <class S, class T> DEVICE Share<T, S> load(const T *first, bool wanted) {
  Share<T, S> x;
  UNROLL for (int p = 0; p < S::PIECES; ++p) {
    if (wanted && S::holds(p))
      x.piece[p].load(first + p * S::STEP);
  }
  return x;
}

// `sum` plus this lane's part of a . b. The order is fixed, so the backward pass recomputes the same bits.
template <class A, class B, class S> DEVICE float dot(const Share<A, S> &a, const Share<B, S> &b, float sum = 0.f) {
  UNROLL for (int i = 0; i < S::SIZE; ++i) sum = fmaf(a[i], b[i], sum);
  return sum;
}

// This lane's share of a sum of rows.
template <class S> struct Sum {
  float value[S::SIZE ? S::SIZE : 1] = {};

  template <class T> DEVICE void add(float weight, const Share<T, S> &x) {
    UNROLL for (int i = 0; i < S::SIZE; ++i) value[i] = fmaf(weight, x[i], value[i]);
  }

  DEVICE void scale(float factor) { UNROLL for (int i = 0; i < S::SIZE; ++i) value[i] *= factor; }

  template <class T> DEVICE void store(T *head) const {
    UNROLL for (int p = 0; p < S::PIECES; ++p) {
      if (S::holds(p))
        Packed<T, S::PIECE>::store(head + S::channel(p), value + p * S::PIECE);
    }
  }
};
