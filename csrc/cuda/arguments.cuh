// What the kernels are given. gtscale/kernels/cuda/arguments.py mirrors these structs field by field.
//
// Names in capitals that no file defines come from the compiler's command line: see variant.py.
#pragma once

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
// With edge features or GATv2, ptxas would spill a few registers to fit one more block. Asking for one block stops it.
#define KERNEL extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, FEATURE_DIM || GATV2 ? 1 : 0)

using i64 = long long;

// [rows, heads, channels], with strides in bytes. The channels are contiguous.
template <class T> struct Array {
  T *data;
  i64 row_stride;
  i64 head_stride;

  DEVICE T *at(i64 row, int head) const { return (T *)((char *)data + head * head_stride + row * row_stride); }
};

// A result that is summed over a row's edges. The segments of hubs write to `partial`, and `merge` adds them.
template <class T> struct Target {
  Array<T> whole;
  Array<float> partial; // [segments, heads, channels]
};

// Consecutive edges of one row. In `Walk::hubs`, consecutive segments of one row.
struct alignas(16) Item {
  i64 start;
  int row;
  int count;
};

// A graph and its schedule. The items are hubs' segments, then ordinary rows, then short rows.
struct Walk {
  const int *indices;
  const i64 *edge_ids; // null when an edge's id is its position
  const Item *items;
  const Item *hubs;
  const int *hub_of; // for each segment
  i64 num_segments;
  i64 first_short;
  i64 num_items;
  int num_hubs;
  int heads;
};

struct DropoutSpec {
  const i64 *key; // read when the kernel runs, so that a captured graph sees each new value
  const i64 *ids; // null when local ids are global
  unsigned threshold;
  unsigned first_channel;
  float gain;
};

template <class T> struct Attention {
  Array<const T> q;
  Array<const T> k;
  Array<const T> v;
  Array<const float> edge_query;
  Array<const float> edge_attr;
  Array<const float> att; // one row, so its rows are 0 bytes apart
  Array<const float> bias;
  const unsigned char *edge_mask;
  DropoutSpec dropout;
  float slope; // the scale of dot scores, or the negative slope of the others
};
