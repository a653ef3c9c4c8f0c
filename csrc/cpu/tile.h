// The two loops that every kernel is made of: dot products with gathered rows, and weighted sums of them.
//
// A kernel passes over the graph once for each group of G heads, G a power of two up to kLanes, and takes a
// row's edges a tile at a time. Values per edge and head are packed as [edge][G], so a vector holds
// kLanes / G edges and no lane idles however few the heads. Values per head repeat every G lanes.
// A node's own channels are held in fp32 as [chunk][G] vectors, a chunk being kLanes channels of one head.
#pragma once

#include "../hash.h"
#include "simd.h"

namespace gtscale {
namespace {

// Chosen by measurement on Zen 3.
constexpr int kTileVectors = 8; // of values per edge and head, in a tile
constexpr int kEdgesAhead = 8;  // vectors' worth of edges between a prefetch and its use
constexpr int kRowsAhead = 2;   // the same for a node's own rows, which are read and written in order

// Into the second-level cache, which keeps more misses in flight than the first. Every line is asked for:
// leaving every other one to the hardware is slower once the rows outgrow that cache.
ALWAYS_INLINE void prefetch_lines(const void *from, int bytes) {
  UNROLL for (int at = 0; at < bytes; at += kLineBytes) __builtin_prefetch(static_cast<const char *>(from) + at, 0, 2);
}

// Channels a head: known to the compiler, or to the program when Dim is 0.
template <int Dim> struct Width {
  static constexpr int dim = Dim, head_stride = Dim;
  explicit Width(const Array &) {}
};
template <> struct Width<0> {
  const int dim, head_stride; // an array of one head serves all heads alike
  explicit Width(const Array &array) : dim(array.dim), head_stride(array.heads == 1 ? 0 : dim) {}
};

// G heads of an Array, to be read.
template <class T, int G, int Dim = 0> struct Rows : Width<Dim> {
  using Width<Dim>::dim, Width<Dim>::head_stride;
  const T *data = nullptr, *last_whole_load = nullptr;
  const int64_t stride;

  Rows(const Array &array, int first_head) : Width<Dim>(array), stride(array.stride) {
    if (const T *base = static_cast<const T *>(array.data)) {
      data = base + first_head * head_stride;
      last_whole_load = base + (array.rows - 1) * stride + array.heads * dim - kLanes;
    }
  }

  const T *row(int64_t i) const { return data + i * stride; }
  int vectors() const { return vectors_for(dim) * G; }

  // The last channels of a head that does not fill its chunks. Reads on into the next head where it may.
  ALWAYS_INLINE Vec load_tail(const T *from) const {
    int count = dim % kLanes;
    return from <= last_whole_load ? where(lane_numbers() < count, load(from)) : load_some(from, count);
  }

  ALWAYS_INLINE Vec chunk(const T *row, int head, int d) const {
    const T *from = row + head * head_stride + d;
    return d + kLanes <= dim ? load(from) : load_tail(from);
  }

  void hold(int64_t i, Vec *held) const {
    prefetch(i + kRowsAhead);
    for (int d = 0; d < dim; d += kLanes, held += G)
      UNROLL for (int h = 0; h < G; ++h) held[h] = chunk(row(i), h, d);
  }

  // Prefetches `heads` heads of a row, from `first` on. Unless heads fill whole lines, a row may begin within a line,
  // and its last load then ends in one more. Waiting for that line would take longer than all the others.
  ALWAYS_INLINE void prefetch(int64_t i, int first = 0, int heads = G) const {
    const T *from = row(i) + first * head_stride;
    const int before_last = (heads - 1) * head_stride;
    prefetch_lines(from, (before_last + dim) * sizeof(T));
    if (dim * sizeof(T) % kLineBytes)
      prefetch_lines(from + before_last + vectors_for(dim) * kLanes - 1, 1);
  }
};

template <int G, int Dim, class T>
void write_as(const Array &array, int64_t i, int first_head, const Vec *held, Vec gain) {
  const int dim = Width<Dim>(array).dim, bytes = G * dim * sizeof(T);
  T *to = static_cast<T *>(array.data) + i * array.stride + first_head * dim;
  const bool whole_lines = dim % kLanes == 0 && (reinterpret_cast<uintptr_t>(to) | bytes) % kLineBytes == 0;
  if (whole_lines && array.rows * array.stride * int64_t(sizeof(T)) > kStreamedBytes) {
    UNROLL for (int h = 0; h < G; ++h) {
      for (int d = 0; d < dim; d += kLanes)
        stream(to + h * dim + d, held[d / kLanes * G + h] * gain[h]);
    }
    return;
  }
  prefetch_lines(to + kRowsAhead * array.stride, bytes + kLineBytes - 1); // A row may begin within a line.
  for (int d = 0; d < dim; d += kLanes, held += G)
    UNROLL for (int h = 0; h < G; ++h) store_some(to + h * dim + d, held[h] * gain[h], dim - d);
}

// Stores held channels, times a gain for each head, as row i of `array` if that is present.
template <int G, int Dim = 0>
ALWAYS_INLINE void write(const Array &array, int64_t i, int first_head, const Vec *held, Vec gain = splat(1)) {
  if (array.data)
    (array.bf16 ? write_as<G, Dim, Bf16> : write_as<G, Dim, float>)(array, i, first_head, held, gain);
}

// Some consecutive edges of one row.
template <int G> struct Tile {
  static constexpr int kPerVector = kLanes / G;
  static constexpr int kEdges = kTileVectors * kPerVector < 32 ? kTileVectors * kPerVector : 32;
  static constexpr int kVectors = kEdges / kPerVector;
  using Values = Vec[kVectors];

  int count = 0;
  // Padded to whole vectors with the last edge. `ahead` names the columns to prefetch.
  int64_t column[kEdges], edge[kEdges], ahead[kEdges];

  int vectors() const { return (count + kPerVector - 1) / kPerVector; }
  Mask live(int vector) const { return lane_numbers() < count * G - vector * kLanes; }

  // Takes the next edges that `mask` keeps from positions [at, end). False when none is left.
  ALWAYS_INLINE bool next(const Csr &csr, int64_t &at, int64_t end, const bool *mask = nullptr) {
    int n = 0;
    int64_t e = at;
    for (; e < end && n < kEdges; ++e) {
      int64_t id = csr.edge_ids ? csr.edge_ids[e] : e;
      column[n] = csr.indices[e], edge[n] = id;
      ahead[n] = csr.indices[smaller(e + kEdgesAhead * kPerVector, csr.edges - 1)];
      n += !mask || mask[id];
    }
    at = e, count = n;
    for (; n % kPerVector; ++n)
      column[n] = column[n - 1], edge[n] = edge[n - 1], ahead[n] = ahead[n - 1];
    return n > 0;
  }

  // Prefetches a row of an edge tensor for the edges that follow position `at`.
  ALWAYS_INLINE void prefetch_edges(const Csr &csr, int64_t at, const Rows<float, G> &per_edge) const {
    for (int64_t e = at; e < smaller(at + count, csr.edges); ++e)
      per_edge.prefetch(csr.edge_ids ? csr.edge_ids[e] : e);
  }

  // The same for the ids that dropout hashes, which a pass over columns reads out of order.
  ALWAYS_INLINE void prefetch_dropout_ids(const Csr &csr, int64_t at, const DropoutSpec &spec) const {
    if (spec.ids && csr.edge_ids)
      for (int64_t e = at; e < smaller(at + count, csr.edges); ++e)
        prefetch_lines(spec.ids + csr.edge_ids[e], sizeof *spec.ids);
  }

  // Reads these edges' values from an [edges, heads] array.
  void read(const Array &array, int first_head, Vec *values) const {
    for (int t = 0; t < vectors() * kPerVector; ++t) {
      int64_t at = edge[t] * array.stride + first_head;
      if (!array.bf16)
        std::memcpy(floats(values) + t * G, static_cast<const float *>(array.data) + at, G * sizeof(float));
      else
        for (int h = 0; h < G; ++h) {
          uint32_t bits = uint32_t(static_cast<const Bf16 *>(array.data)[at + h].bits) << 16;
          std::memcpy(floats(values) + t * G + h, &bits, sizeof bits);
        }
    }
  }

  void write(const Array &array, int first_head, const Vec *values) const {
    array.bf16 ? write_as<Bf16>(array, first_head, values) : write_as<float>(array, first_head, values);
  }

  // What dropout multiplies one vector of weights by.
  Vec gains(const DropoutSpec &spec, int first_head, int vector) const {
    Bits seeds = {};
    UNROLL for (int j = 0; j < kPerVector; ++j) {
      int64_t id = edge[vector * kPerVector + j];
      Bits seed = Bits{} + hash_seed(spec.key, spec.ids ? spec.ids[id] : id);
      seeds = lane_numbers() / G == j ? seed : seeds;
    }
    Bits heads = Bits(lane_numbers() % G) + (spec.first_channel + first_head);
    return where(hash_bits(seeds, heads) >= spec.threshold, splat(spec.gain));
  }

private:
  template <class T> void write_as(const Array &array, int first_head, const Vec *values) const {
    T rounded[kEdges * G];
    for (int i = 0; i < vectors(); ++i)
      store(rounded + i * kLanes, values[i]);
    for (int t = 0; t < count; ++t)
      std::memcpy(static_cast<T *>(array.data) + edge[t] * array.stride + first_head, rounded + t * G, G * sizeof(T));
  }
};

// out[t][h] = the sum over chunks of term(i, x), where x is a chunk of rows[column[t]][h], and i is that chunk's place
// among held vectors. Calls `each(t)` as it goes, so that prefetches are spread out.
template <int G, class T, int Dim, class Term, class Each>
ALWAYS_INLINE void sum_terms(const Tile<G> &tile, const Rows<T, G, Dim> &rows, Vec *out, Term term, Each each) {
  constexpr int per_vector = Tile<G>::kPerVector;
  const int dim = rows.dim, count = tile.count;
  for (int t = 0; t < count; t += per_vector) {
    const T *from[per_vector];
    UNROLL for (int j = 0; j < per_vector; ++j) from[j] = rows.row(tile.column[t + j]), each(t + j);
    Vec sums[kLanes];
    UNROLL for (int l = 0; l < kLanes; ++l) sums[l] = Vec{};
    int64_t i = 0;
    int d = 0;
    for (; d + kLanes <= dim; d += kLanes, i += G)
      UNROLL for (int l = 0; l < kLanes; ++l) sums[l] += term(i + l % G, load(from[l / G] + l % G * dim + d));
    if (d < dim)
      UNROLL for (int l = 0; l < kLanes; ++l) sums[l] += term(i + l % G, rows.load_tail(from[l / G] + l % G * dim + d));
    *out++ = sum_each(sums);
  }
}

// out[t][h] = held[h] . rows[column[t]][h]
template <int G, class T, int Dim, class Each>
ALWAYS_INLINE void dots(const Tile<G> &tile, const Vec *held, const Rows<T, G, Dim> &rows, Vec *out, Each each) {
  sum_terms(tile, rows, out, [held](int64_t i, Vec x) __attribute__((always_inline)) { return held[i] * x; }, each);
}

// out[t][h] += per_node[node(t)][h] . per_edge[edge[t]]
template <int G, class Node>
void add_edge_dots(const Tile<G> &tile, const Rows<float, G> &per_node, Node node, const Rows<float, G> &per_edge,
                   Vec *out) {
  constexpr int per_vector = Tile<G>::kPerVector;
  const int dim = per_edge.dim;
  for (int t = 0; t < tile.count; t += per_vector) {
    const float *nodes[per_vector], *edges[per_vector];
    UNROLL for (int j = 0; j < per_vector; ++j) {
      nodes[j] = per_node.row(node(t + j));
      edges[j] = per_edge.row(tile.edge[t + j]);
    }
    Vec sums[kLanes];
    UNROLL for (int l = 0; l < kLanes; ++l) sums[l] = Vec{};
    int d = 0;
    for (; d + kLanes <= dim; d += kLanes)
      UNROLL for (int l = 0; l < kLanes; ++l) sums[l] += load(nodes[l / G] + l % G * dim + d) * load(edges[l / G] + d);
    if (d < dim) {
      UNROLL for (int l = 0; l < kLanes; ++l) {
        sums[l] += per_node.load_tail(nodes[l / G] + l % G * dim + d) * per_edge.load_tail(edges[l / G] + d);
      }
    }
    *out++ += sum_each(sums);
  }
}

// One register block of `accumulate`: Chunks chunks of as many heads as make eight sums, from channel d on.
template <int Chunks, bool Tail, int G, class T, int Dim>
ALWAYS_INLINE void accumulate_block(const Rows<T, G, Dim> &rows, const int64_t *ids, int count, const float *weights,
                                    const float *keep, const int64_t *ahead, int d, Vec *sums) {
  constexpr int heads = G * Chunks < 8 ? G : 8 / Chunks;
  const int head_stride = rows.head_stride;
  sums += d / kLanes * G;
  for (int first = 0; first < G; first += heads) {
    Vec block[heads][Chunks];
    UNROLL for (int h = 0; h < heads; ++h) {
      UNROLL for (int c = 0; c < Chunks; ++c) {
        block[h][c] = keep ? sums[c * G + first + h] * keep[first + h] : sums[c * G + first + h];
      }
    }
    for (int t = 0; t < count; ++t) {
      if (ahead && d == 0)
        rows.prefetch(ahead[t], first, heads);
      const T *from = rows.row(ids[t]) + first * head_stride + d;
      UNROLL for (int h = 0; h < heads; ++h, from += head_stride) {
        Vec weight = splat(weights[t * G + first + h]);
        UNROLL for (int c = 0; c < Chunks; ++c) {
          block[h][c] += weight * (Tail ? rows.load_tail(from) : load(from + c * kLanes));
        }
      }
    }
    UNROLL for (int h = 0; h < heads; ++h) {
      UNROLL for (int c = 0; c < Chunks; ++c) sums[c * G + first + h] = block[h][c];
    }
  }
}

// sums[h] = keep[h] * sums[h] + the sum over t of weights[t][h] * rows[ids[t]][h]; no `keep` means 1.
// Prefetches the rows `ahead`, if given, as it goes.
template <int G, class T, int Dim>
void accumulate(const Rows<T, G, Dim> &rows, const int64_t *ids, int count, const Vec *weights, Vec *sums,
                const Vec *keep = nullptr, const int64_t *ahead = nullptr) {
  constexpr int widest = G < 4 ? 8 / G : 2; // eight sums in registers hide the multiply-add's latency
  const float *w = floats(weights), *k = floats(keep);
  int d = 0;
  if constexpr (widest > 2)
    for (; d + widest * kLanes <= rows.dim; d += widest * kLanes)
      accumulate_block<widest, false>(rows, ids, count, w, k, ahead, d, sums);
  for (; d + 2 * kLanes <= rows.dim; d += 2 * kLanes)
    accumulate_block<2, false>(rows, ids, count, w, k, ahead, d, sums);
  for (; d + kLanes <= rows.dim; d += kLanes)
    accumulate_block<1, false>(rows, ids, count, w, k, ahead, d, sums);
  if (d < rows.dim)
    accumulate_block<1, true>(rows, ids, count, w, k, ahead, d, sums);
}

// The G values per head at `from`, repeated through a vector.
template <int G, class T> ALWAYS_INLINE Vec per_head(const T *from) {
  T padded[kLanes] = {};
  std::memcpy(padded, from, G * sizeof(T));
  Vec x = load(padded);
  return shuffle<Repeat<G>>(x, x);
}

} // namespace
} // namespace gtscale
