// One side of a score, q or k: vectors that are multiplied, or for additive scores one number a head.
#pragma once

#include "tile.h"

namespace gtscale {
namespace {

template <class T, int G, int Dim> class Scorer {
  const Rows<T, G, Dim> rows;
  const T *const numbers; // null for dot scores
  const int first_head;
  const bool additive;

public:
  Scorer(const Array &array, int first_head, bool additive)
      : rows(array, first_head), numbers(additive ? static_cast<const T *>(array.data) + first_head : nullptr),
        first_head(first_head), additive(additive) {}

  // Of a node's held operand, and of its gradient.
  int vectors() const { return additive ? 1 : rows.vectors(); }

  ALWAYS_INLINE void hold(int64_t i, Vec *held) const {
    if (additive)
      *held = per_head<G>(numbers + i * rows.stride);
    else
      rows.hold(i, held);
  }

  // Combines the other side's held operand with this side's, for each edge. Calls `each(t)` as it goes.
  template <class Each> ALWAYS_INLINE void score(const Tile<G> &tile, const Vec *held, Vec *out, Each each) const {
    if (!additive)
      return dots(tile, held, rows, out, [&](int t) { rows.prefetch(tile.ahead[t]), each(t); });
    T gathered[Tile<G>::kEdges * G];
    for (int t = 0; t < tile.vectors() * Tile<G>::kPerVector; ++t) {
      const T *ahead = numbers + tile.ahead[t] * rows.stride;
      __builtin_prefetch(ahead), each(t);
      if (rows.stride % G) // The numbers may then lie in two lines.
        __builtin_prefetch(ahead + G - 1);
      std::memcpy(gathered + t * G, numbers + tile.column[t] * rows.stride, G * sizeof(T));
    }
    for (int i = 0; i < tile.vectors(); ++i)
      out[i] = *held + load(gathered + i * kLanes);
  }

  // Adds to the other side's gradient.
  ALWAYS_INLINE void propagate(const Tile<G> &tile, const Vec *grads, Vec *sums) const {
    if (!additive)
      return accumulate(rows, tile.column, tile.count, grads, sums);
    for (int i = 0; i < tile.vectors(); ++i)
      *sums += where(tile.live(i), grads[i]);
  }

  void write_gradient(const Array &array, int64_t i, const Vec *sums) const {
    if (!additive)
      return write<G, Dim>(array, i, first_head, sums);
    const int64_t at = i * array.stride + first_head;
    if (array.bf16)
      store_some(static_cast<Bf16 *>(array.data) + at, sum_across<G>(*sums), G);
    else
      store_some(static_cast<float *>(array.data) + at, sum_across<G>(*sums), G);
  }
};

} // namespace
} // namespace gtscale
