// How a kernel is spread over heads, rows and threads. A pass takes as many heads as it can, since passes over
// fewer heads at a time are slower.
#pragma once

#include <cstdlib>
#include <new>
#include <omp.h>

#include "simd.h"

namespace gtscale {
namespace {

class Buffer {
  static constexpr std::align_val_t kLine{kLineBytes};
  Vec *data;

public:
  explicit Buffer(int64_t vectors) : data(static_cast<Vec *>(::operator new(vectors * sizeof(Vec), kLine))) {}
  Buffer(const Buffer &) = delete;
  ~Buffer() { ::operator delete(data, kLine); }
  Vec *at(int64_t vector) const { return data + vector; }
};

template <int G> struct Group {
  static constexpr int size = G;
  int first;
};

// Calls `pass` on groups of heads whose sizes are powers of two, the largest first.
template <int G = kLanes, class Pass> void for_head_groups(int heads, Pass pass, int first = 0) {
  for (; heads - first >= G; first += G)
    pass(Group<G>{first});
  if constexpr (G > 1)
    for_head_groups<G / 2>(heads, pass, first);
}

// For kernels whose state is a plain sum.
struct Summed {
  int state_vectors = 0, scratch_vectors = 0;

  void start(Vec *state) const {
    for (int i = 0; i < state_vectors; ++i)
      state[i] = Vec{};
  }
  void merge(Vec *state, const Vec *other) const {
    for (int i = 0; i < state_vectors; ++i)
      state[i] += other[i];
  }
};

constexpr int64_t kRowWork = 4, kTaskWork = 4096; // in edges

// The first row that starts at or after this much work.
inline int64_t row_at(const Csr &csr, int64_t work) {
  int64_t low = 0, high = csr.rows;
  while (low < high) {
    int64_t middle = (low + high) / 2;
    if (csr.offsets[middle] + kRowWork * middle < work)
      low = middle + 1;
    else
      high = middle;
  }
  return low;
}

// Reduces every row with a kernel that offers
//   start(state)                             the state of no edges
//   add(row, from, to, state, scratch)       adds the edges at these positions
//   merge(state, other)                      joins the states of two segments of a hub
//   finish(row, state, scratch)              writes the row's results; follows an `add` on the same scratch
// Short rows are packed into tasks of equal work. Where hubs are cut does not depend on the thread count,
// and their segments are merged in order, so neither does the result.
template <class Kernel> void for_rows(const Csr &csr, const Kernel &kernel, int threads) {
  const int64_t tasks = (csr.edges + kRowWork * csr.rows + kTaskWork - 1) / kTaskWork;
  const int64_t state_size = kernel.state_vectors;
  const int64_t own_size = (state_size + kernel.scratch_vectors + 31) / 16 * 16; // no shared cache lines
  const Buffer partial(csr.segments * state_size), own(threads * own_size);

#pragma omp parallel num_threads(threads) if (tasks > 1)
  {
    [[maybe_unused]] FlushDenormals flush;
    Vec *state = own.at(omp_get_thread_num() * own_size), *scratch = state + state_size;

    auto reduce = [&](int64_t row, int64_t from, int64_t to, Vec *into) __attribute__((noinline)) {
      kernel.start(into);
      kernel.add(row, from, to, into, scratch);
    };

#pragma omp for schedule(dynamic)
    for (int64_t task = 0; task < csr.segments + tasks; ++task) {
      if (task < csr.segments) {
        int64_t row = csr.segment_rows[task], from = csr.segment_starts[task];
        reduce(row, from, smaller(from + csr.segment_edges, csr.offsets[row + 1]), partial.at(task * state_size));
        continue;
      }
      int64_t work = (task - csr.segments) * kTaskWork;
      for (int64_t row = row_at(csr, work), end = row_at(csr, work + kTaskWork); row < end; ++row)
        if (csr.offsets[row + 1] - csr.offsets[row] <= csr.segment_edges) {
          reduce(row, csr.offsets[row], csr.offsets[row + 1], state);
          kernel.finish(row, state, scratch);
        }
    }

#pragma omp for schedule(dynamic) nowait
    for (int64_t first = 0; first < csr.segments; ++first) {
      int64_t row = csr.segment_rows[first];
      if (csr.segment_starts[first] != csr.offsets[row])
        continue;
      reduce(row, 0, 0, state);
      for (int64_t s = first; s < csr.segments && csr.segment_rows[s] == row; ++s)
        kernel.merge(state, partial.at(s * state_size));
      kernel.finish(row, state, scratch);
    }
    finish_streaming();
  }
}

} // namespace
} // namespace gtscale
