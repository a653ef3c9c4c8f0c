// Fused attention: one pass forward; backward, a pass over rows for dQ and one over columns for dK and dV.
//
// A single backward pass would need atomics, or a copy of dQ for each thread. Keeping the scores' gradients between
// the two passes would gain at most a tenth, for 40 more bytes an edge.
#pragma once

#include "passes.h"
#include "scorer.h"
#include "softmax.h"

namespace gtscale {
namespace {

// One group of heads of an attention problem. Dim is the width of v and of dot scores, or 0 for any.
template <class T, int G, int Dim> struct Heads {
  const Attention &problem;
  const int first;
  const Scorer<T, G, Dim> q{problem.q, first, problem}, k{problem.k, first, problem};
  const Rows<T, G, Dim> v{problem.v, first};
  const Rows<float, G> edge_query{problem.edge_query, first}, edge_attr{problem.edge_attr, first};

  bool has_edge_features() const { return edge_attr.data; }
  bool has_bias() const { return problem.bias.data; }
  bool is_gatv2() const { return problem.att.data; }
  bool drops() const { return problem.dropout.gain != 1; }

  // A score is its slope times its product. GATv2's product has been through the leaky ReLU already.
  Vec slope(Vec product) const {
    return product > 0.f ? splat(problem.scale) : splat(is_gatv2() ? problem.scale : problem.negative_scale);
  }

  // Reads the tile's bias, and prefetches that of the edges which follow position `at`.
  __attribute__((noinline)) void read_bias(const Tile<G> &tile, const Csr &csr, int64_t at, Vec *bias) const {
    tile.prefetch_edges(csr, at, Rows<float, G>(problem.bias, first));
    tile.read(problem.bias, first, bias);
  }

  // Turns the products q . k into the weights after dropout, dO . v into the products' gradients, and the bias, if
  // there is one, into its gradient.
  ALWAYS_INLINE void differentiate(const Tile<G> &tile, int i, Vec lse, Vec row_term, Vec &product, Vec &grad,
                                   Vec &bias) const {
    Vec by = slope(product), score = has_bias() ? product * by + bias : product * by;
    Vec weight = exp_nonpositive(score - shift_for(lse));
    Vec dropped = drops() ? weight * tile.gains(problem.dropout, first, i) : weight;
    bias = dropped * grad - weight * row_term;
    product = dropped;
    grad = bias * by;
  }
};

// State: the softmax, the sum of values, the sum of edge features. Scratch: q.
template <class T, int G, int Dim> struct Forward : Heads<T, G, Dim> {
  using Softmax = RunningSoftmax<G>;
  const Csr &csr;
  const int values = Softmax::kVectors, features = values + this->v.vectors();
  const int state_vectors = features + this->edge_query.vectors(), scratch_vectors = this->q.vectors();

  void start(Vec *state) const {
    Softmax::in(state).start();
    for (int i = values; i < state_vectors; ++i)
      state[i] = Vec{};
  }

  ALWAYS_INLINE void add(int64_t row, int64_t from, int64_t to, Vec *state, Vec *held) const {
    const auto &[problem, first, q, k, v, edge_query, edge_attr] = static_cast<const Heads<T, G, Dim> &>(*this);
    Tile<G> tile;
    typename Tile<G>::Values weights, bias;
    q.hold(row, held);
    while (tile.next(csr, from, to, problem.edge_mask)) {
      k.score(tile, held, weights, [](int) {});
      if (this->has_edge_features()) {
        tile.prefetch_edges(csr, from, edge_attr);
        add_edge_dots(tile, edge_query, [&](int) { return row; }, edge_attr, weights);
      }
      for (int i = 0; i < tile.vectors(); ++i)
        weights[i] *= this->slope(weights[i]);
      if (this->has_bias()) {
        this->read_bias(tile, csr, from, bias);
        for (int i = 0; i < tile.vectors(); ++i)
          weights[i] += bias[i];
      }
      Vec keep = Softmax::in(state).add(tile, weights);
      if (this->drops())
        for (int i = 0; i < tile.vectors(); ++i)
          weights[i] *= tile.gains(problem.dropout, first, i);
      accumulate(v, tile.column, tile.count, weights, state + values, &keep, tile.ahead);
      if (this->has_edge_features())
        accumulate(edge_attr, tile.edge, tile.count, weights, state + features, &keep);
    }
  }

  void merge(Vec *state, const Vec *other) const {
    Vec keep, take;
    Softmax::in(state).merge(Softmax::in(other), keep, take);
    for (int i = values; i < state_vectors; ++i)
      state[i] = state[i] * keep[(i - values) % G] + other[i] * take[(i - values) % G];
  }

  void finish(int64_t row, const Vec *state, const Vec *) const {
    const Attention &problem = this->problem;
    Vec normaliser = Softmax::in(state).normaliser(), lse = Softmax::in(state).log_sum_exp();
    write<G, Dim>(problem.out, row, this->first, state + values, normaliser);
    write<G>(problem.edge_out, row, this->first, state + features, normaliser);
    store_some(static_cast<float *>(problem.lse.data) + row * problem.lse.stride + this->first, lse, G);
  }
};

// What both backward passes read. The pass over rows leaves each row's log-sum-exp and its term dO . O side
// by side in `row_terms`, so that the pass over columns finds them in one cache line.
template <class T, int G, int Dim> struct Backward : Heads<T, G, Dim> {
  const AttentionGradients &grads;
  float *const row_terms; // [rows][2][G]
  const Rows<T, G, Dim> d_out{grads.out, this->first};
  const Rows<float, G> d_edge_out{grads.edge_out, this->first};
};

// State: dQ, then the gradient of edge_query or of att. Scratch: the log-sum-exp, the row term, q, dO.
template <class T, int G, int Dim> struct BackwardRows : Summed {
  const Backward<T, G, Dim> &heads;
  const Csr &csr;
  const Rows<float, G, Dim> out{heads.problem.out, heads.first};
  const Rows<float, G> edge_out{heads.problem.edge_out, heads.first};

  BackwardRows(const Backward<T, G, Dim> &heads, const Csr &csr) : heads(heads), csr(csr) {
    state_vectors = heads.q.vectors() + (heads.is_gatv2() ? heads.q.vectors() : heads.edge_query.vectors());
    scratch_vectors = 2 + heads.q.vectors() + heads.d_out.vectors();
  }

  ALWAYS_INLINE void add(int64_t row, int64_t from, int64_t to, Vec *state, Vec *scratch) const {
    const Array &all_lse = heads.problem.lse;
    Vec *q = scratch + 2, *d_out = q + heads.q.vectors();
    heads.q.hold(row, q), heads.d_out.hold(row, d_out);
    const Vec lse = scratch[0] = per_head<G>(static_cast<float *>(all_lse.data) + row * all_lse.stride + heads.first);
    const Vec row_term = scratch[1] = term_of(row, d_out);

    Tile<G> tile;
    typename Tile<G>::Values weights, grads, bias;
    while (tile.next(csr, from, to, heads.problem.edge_mask)) {
      heads.k.score(tile, q, weights, [](int) {});
      dots(tile, d_out, heads.v, grads, [&](int t) { heads.v.prefetch(tile.ahead[t]); });
      if (heads.has_edge_features()) {
        auto node = [&](int) { return row; };
        tile.prefetch_edges(csr, from, heads.edge_attr);
        add_edge_dots(tile, heads.edge_query, node, heads.edge_attr, weights);
        add_edge_dots(tile, heads.d_edge_out, node, heads.edge_attr, grads);
      }
      if (heads.has_bias())
        heads.read_bias(tile, csr, from, bias);
      for (int i = 0; i < tile.vectors(); ++i)
        heads.differentiate(tile, i, lse, row_term, weights[i], grads[i], bias[i]);
      heads.k.template propagate<true>(tile, q, grads, state);
      if (heads.grads.bias.data)
        tile.write(heads.grads.bias, heads.first, bias);
      if (heads.has_edge_features())
        accumulate(heads.edge_attr, tile.edge, tile.count, grads, state + heads.q.vectors());
      if (heads.grads.edge_attr.data)
        add_edge_gradients(row, tile, floats(weights), floats(grads));
    }
  }

  void finish(int64_t row, const Vec *state, const Vec *scratch) const {
    heads.q.write_gradient(heads.grads.q, row, state);
    write<G>(heads.grads.edge_query, row, heads.first, state + heads.q.vectors());
    write<G>(heads.grads.att, row, heads.first, state + heads.q.vectors());
    store_some(heads.row_terms + row * 2 * G, scratch[0], G);
    store_some(heads.row_terms + row * 2 * G + G, scratch[1], G);
  }

private:
  // Summed in the order of `dots`, so a row with one edge gets a gradient of exactly zero.
  Vec term_of(int64_t row, const Vec *d_out) const {
    out.prefetch(row + kRowsAhead);
    Vec sums[kLanes];
    UNROLL for (int l = 0; l < kLanes; ++l) sums[l] = Vec{};
    for (int d = 0; d < out.dim; d += kLanes, d_out += G)
      UNROLL for (int l = 0; l < kLanes; ++l) sums[l] += d_out[l % G] * out.chunk(out.row(row), l % G, d);
    if (!heads.has_edge_features())
      return sum_each(sums);
    Vec edge_sums[kLanes] = {};
    const Rows<float, G> &grad = heads.d_edge_out;
    for (int d = 0; d < edge_out.dim; d += kLanes)
      for (int l = 0; l < kLanes; ++l)
        edge_sums[l] += grad.chunk(grad.row(row), l % G, d) * edge_out.chunk(edge_out.row(row), l % G, d);
    return sum_each(sums) + sum_each(edge_sums);
  }

  void add_edge_gradients(int64_t row, const Tile<G> &tile, const float *weights, const float *grads) const {
    const Rows<float, G> &query = heads.edge_query, &d_sum = heads.d_edge_out;
    for (int t = 0; t < tile.count; ++t)
      for (int d = 0; d < query.dim; d += kLanes) {
        float *to = static_cast<float *>(heads.grads.edge_attr.data) + tile.edge[t] * query.dim + d;
        Vec sum = d + kLanes <= query.dim ? load(to) : load_some(to, query.dim - d);
        for (int h = 0; h < G; ++h)
          sum += grads[t * G + h] * query.chunk(query.row(row), h, d) +
                 weights[t * G + h] * d_sum.chunk(d_sum.row(row), h, d);
        store_some(to, sum, query.dim - d);
      }
  }
};

// Runs on the transposed graph, where a tile's columns are the targets. State: dK, dV. Scratch: k, v.
// Under GATv2 the values are the keys, so dK takes both gradients.
template <class T, int G, int Dim> struct BackwardColumns : Summed {
  const Backward<T, G, Dim> &heads;
  const Csr &csr;

  BackwardColumns(const Backward<T, G, Dim> &heads, const Csr &csr) : heads(heads), csr(csr) {
    state_vectors = scratch_vectors = heads.k.vectors() + heads.v.vectors();
  }

  ALWAYS_INLINE void add(int64_t source, int64_t from, int64_t to, Vec *state, Vec *scratch) const {
    Vec *k = scratch, *v = k + heads.k.vectors();
    heads.k.hold(source, k), heads.v.hold(source, v);

    Tile<G> tile;
    typename Tile<G>::Values weights, grads, lse, row_term, bias;
    while (tile.next(csr, from, to, heads.problem.edge_mask)) {
      tile.prefetch_dropout_ids(csr, from, heads.problem.dropout);
      heads.q.score(tile, k, weights, [&](int t) {
        __builtin_prefetch(heads.row_terms + tile.ahead[t] * 2 * G);
        const float *terms = heads.row_terms + tile.column[t] * 2 * G;
        std::memcpy(floats(lse) + t * G, terms, G * sizeof(float));
        std::memcpy(floats(row_term) + t * G, terms + G, G * sizeof(float));
      });
      dots(tile, v, heads.d_out, grads, [&](int t) { heads.d_out.prefetch(tile.ahead[t]); });
      if (heads.has_edge_features()) {
        auto prefetching = [&](int t) {
          heads.edge_query.prefetch(tile.ahead[t]), heads.d_edge_out.prefetch(tile.ahead[t]);
          return tile.column[t];
        };
        tile.prefetch_edges(csr, from, heads.edge_attr);
        add_edge_dots(tile, heads.edge_query, prefetching, heads.edge_attr, weights);
        add_edge_dots(tile, heads.d_edge_out, [&](int t) { return tile.column[t]; }, heads.edge_attr, grads);
      }
      if (heads.has_bias())
        heads.read_bias(tile, csr, from, bias);
      for (int i = 0; i < tile.vectors(); ++i)
        heads.differentiate(tile, i, lse[i], row_term[i], weights[i], grads[i], bias[i]);
      heads.q.template propagate<false>(tile, k, grads, state);
      accumulate(heads.d_out, tile.column, tile.count, weights, heads.is_gatv2() ? state : state + heads.k.vectors());
    }
  }

  void finish(int64_t source, const Vec *state, const Vec *) const {
    heads.k.write_gradient(heads.grads.k, source, state);
    write<G, Dim>(heads.grads.v, source, heads.first, state + heads.k.vectors());
  }
};

} // namespace
} // namespace gtscale
