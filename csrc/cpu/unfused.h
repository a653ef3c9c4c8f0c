// SDDMM, SpMM and edge softmax, as kernels for `for_rows`.
#pragma once

#include "passes.h"
#include "softmax.h"

namespace gtscale {
namespace {

template <class T, int G> struct Sddmm : Summed {
  const Csr &csr;
  const int first;
  const Rows<T, G> rows, columns;
  const Array &out;

  void add(int64_t row, int64_t from, int64_t to, Vec *, Vec *held) const {
    Tile<G> tile;
    typename Tile<G>::Values products;
    rows.hold(row, held);
    while (tile.next(csr, from, to)) {
      dots(tile, held, columns, products, [&](int t) { columns.prefetch(tile.ahead[t]); });
      tile.write(out, first, products);
    }
  }

  void finish(int64_t, const Vec *, const Vec *) const {}
};

template <class T, int G> struct Spmm : Summed {
  const Csr &csr;
  const int first;
  const Rows<T, G> columns;
  const Array &weights, &out;

  void add(int64_t, int64_t from, int64_t to, Vec *state, Vec *) const {
    Tile<G> tile;
    typename Tile<G>::Values values;
    for (Vec &value : values)
      value = splat(1);
    while (tile.next(csr, from, to)) {
      for (int t = 0; t < tile.count; ++t)
        columns.prefetch(tile.ahead[t]);
      if (weights.data)
        tile.read(weights, first, values);
      accumulate(columns, tile.column, tile.count, values, state);
    }
  }

  void finish(int64_t row, const Vec *state, const Vec *) const { write<G>(out, row, first, state); }
};

template <int G> struct EdgeSoftmax {
  using Softmax = RunningSoftmax<G>;
  static constexpr int state_vectors = Softmax::kVectors, scratch_vectors = 0;
  const Csr &csr;
  const int first;
  const Array &scores, &out;

  void start(Vec *state) const { Softmax::in(state).start(); }

  void add(int64_t, int64_t from, int64_t to, Vec *state, Vec *) const {
    Tile<G> tile;
    typename Tile<G>::Values values;
    while (tile.next(csr, from, to)) {
      tile.read(scores, first, values);
      Softmax::in(state).add(tile, values);
    }
  }

  void merge(Vec *state, const Vec *other) const {
    Vec keep, take;
    Softmax::in(state).merge(Softmax::in(other), keep, take);
  }

  void finish(int64_t row, const Vec *state, const Vec *) const {
    const Vec shift = shift_for(Softmax::in(state).peak), normaliser = Softmax::in(state).normaliser();
    Tile<G> tile;
    typename Tile<G>::Values values;
    for (int64_t from = csr.offsets[row]; tile.next(csr, from, csr.offsets[row + 1]);) {
      tile.read(scores, first, values);
      for (int i = 0; i < tile.vectors(); ++i)
        values[i] = exp_nonpositive(values[i] - shift) * normaliser;
      tile.write(out, first, values);
    }
  }
};

// State: the row's sum of weights * grad.
template <int G> struct EdgeSoftmaxBackward : Summed {
  const Csr &csr;
  const int first;
  const Array &weights, &grad, &out;

  void add(int64_t, int64_t from, int64_t to, Vec *state, Vec *) const {
    Tile<G> tile;
    typename Tile<G>::Values w, g;
    while (tile.next(csr, from, to)) {
      tile.read(weights, first, w), tile.read(grad, first, g);
      for (int i = 0; i < tile.vectors(); ++i)
        *state += where(tile.live(i), w[i] * g[i]);
    }
  }

  void finish(int64_t row, const Vec *state, const Vec *) const {
    const Vec row_term = sum_across<G>(*state);
    Tile<G> tile;
    typename Tile<G>::Values w, g;
    for (int64_t from = csr.offsets[row]; tile.next(csr, from, csr.offsets[row + 1]);) {
      tile.read(weights, first, w), tile.read(grad, first, g);
      for (int i = 0; i < tile.vectors(); ++i)
        g[i] = w[i] * (g[i] - row_term);
      tile.write(out, first, g);
    }
  }
};

} // namespace
} // namespace gtscale
