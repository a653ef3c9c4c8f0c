// What the Python module hands to the kernels. gtscale/kernels/backend.py says what each one computes.
#pragma once

#include <cstdint>

namespace gtscale {

using std::int32_t;
using std::int64_t;

// A [rows, heads, dim] tensor of fp32 or bf16 whose rows are contiguous. Absent when `data` is null.
struct Array {
  void *data = nullptr;
  int64_t rows = 0, stride = 0;
  int heads = 0, dim = 0;
  bool bf16 = false;
};

// Compressed rows. A row with more than `segment_edges` edges is a hub, and is cut into segments.
struct Csr {
  int64_t rows, edges;
  const int64_t *offsets;
  const int32_t *indices;
  const int64_t *edge_ids; // null when an edge's id is its position
  int64_t segment_edges, segments;
  const int64_t *segment_rows, *segment_starts; // in order of position
};

struct Noise {
  uint64_t key = 0;
  uint32_t threshold = 0, first_channel = 0;
  float gain = 1;
  const int64_t *ids = nullptr;
};

// Scores are x * (x > 0 ? scale : negative_scale), with x = (q . k or q + k) + edge_query . edge_attr.
struct Attention {
  Array q, k, v, edge_query, edge_attr;
  const bool *edge_mask = nullptr;
  bool additive = false;
  float scale = 1, negative_scale = 1;
  Noise noise;
  Array out, edge_out, lse;
};

// The kernel adds to `edge_attr`, and overwrites the other results.
struct AttentionGradients {
  Array out, edge_out, q, k, v, edge_query, edge_attr;
};

// One for each instruction set: kernels.cpp is compiled several times.
struct Kernels {
  void (*attention)(const Csr &, const Attention &, int threads);
  void (*attention_backward)(const Csr &, const Csr &transposed, const Attention &, const AttentionGradients &,
                             int threads);
  void (*sddmm)(const Csr &, const Array &rows, const Array &columns, const Array &out, int threads);
  void (*spmm)(const Csr &, const Array &weights, const Array &columns, const Array &out, int threads);
  void (*edge_softmax)(const Csr &, const Array &scores, const Array &out, int threads);
  void (*edge_softmax_backward)(const Csr &, const Array &weights, const Array &grad, const Array &out, int threads);
  void (*dropout)(const Array &x, const Noise &, const Array &out, int threads);
};

} // namespace gtscale
