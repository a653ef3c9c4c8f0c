// The walk over a row's edges that every sparse kernel shares.
//
// A warp takes one ordinary row or one segment of a hub, whose edges its teams take in turn; or it takes one
// short row for each team. Rows with more heads than a team holds go to adjacent blocks.
#pragma once

#include "lanes.cuh"

struct Edge {
  bool present; // false past the end of the row
  unsigned column;
  i64 id;
};

// One lane's part in a launch.
struct Work {
  i64 index; // of the item
  i64 start;
  int row, head;
  int count;    // 0 unless active
  int longest;  // the largest count in the warp
  bool active;  // false past the last item or head
  bool shared;  // the warp's teams share one item; the same in all lanes
  bool segment; // the item is part of a hub; the same in all lanes

  DEVICE explicit Work(const Walk &walk) {
    const unsigned groups = (walk.heads + TEAM_HEADS - 1) / TEAM_HEADS;
    const i64 warp = i64(blockIdx.x / groups) * (BLOCK_THREADS / WARP) + uniform(threadIdx.x / WARP);
    shared = warp < walk.first_short;
    segment = warp < walk.num_segments;
    index = shared ? warp : walk.first_short + (warp - walk.first_short) * TEAMS + team_in_warp();
    head = blockIdx.x % groups * TEAM_HEADS + head_in_team();

    uint4 item = {};
    if (index < walk.num_items)
      item = __ldg(reinterpret_cast<const uint4 *>(walk.items + index));
    active = index < walk.num_items && head < walk.heads;
    start = i64(item.y) << 32 | item.x;
    row = item.z;
    count = active ? item.w : 0;
    longest = uniform(max_over_teams(int(item.w)));
  }

  // Of the lanes that hold the same sums, the one that writes them.
  DEVICE bool writes() const { return active && (!shared || team_in_warp() == 0); }

  // This lane's share of the row's own vector.
  template <class S, class T> DEVICE Share<T, S> own(const Array<const T> &x) const {
    return load<S>(x.at(row, head) + S::channel(0), active);
  }

  // The address of a neighbour's channel. Gathered rows are under 4 GiB apart, so this is one multiply-add.
  template <class T> DEVICE const T *neighbour(const Array<const T> &x, const Edge &edge, int channel) const {
    const char *first = opaque(reinterpret_cast<const char *>(x.at(0, head) + channel));
    return reinterpret_cast<const T *>(first + 1ull * edge.column * unsigned(x.row_stride));
  }

  // This lane's share of a neighbour's vector.
  template <class S, class T> DEVICE Share<T, S> gather(const Array<const T> &x, const Edge &edge) const {
    return load<S>(neighbour(x, edge, S::channel(0)), edge.present);
  }

  // Add up what the teams found and write it. All lanes must call this.
  template <class S, class T> DEVICE void emit(Sum<S> &sum, const Target<T> &to) const {
    if (shared) {
      UNROLL for (int i = 0; i < S::SIZE; ++i) sum.value[i] = sum_over_teams(sum.value[i]);
    }
    if (writes() && segment)
      sum.store(to.partial.at(index, head));
    else if (writes())
      sum.store(to.whole.at(row, head));
  }
};

// Call `use(edge, fetch(edge))` for this team's edges, and for absent ones until the whole warp is done.
//
// `fetch` must only load. IN_FLIGHT fetches and the next step's indices are issued before the first use, so
// a step waits for memory once.
template <class Fetch, class Use> DEVICE void sweep(const Walk &walk, const Work &work, Fetch fetch, Use use) {
  const int first = work.shared ? team_in_warp() : 0, stride = work.shared ? TEAMS : 1;
  const int with_ids = walk.edge_ids ? work.count : 0;
  const int *indices = walk.indices + work.start;
  unsigned columns[IN_FLIGHT];
  i64 ids[IN_FLIGHT];
  const auto look_ahead = [&](int done) {
    UNROLL for (int i = 0; i < IN_FLIGHT; ++i) {
      const int n = done + first + i * stride;
      columns[i] = 0, ids[i] = work.start + n;
      if (n < work.count)
        columns[i] = __ldg(indices + n);
      if (n < with_ids)
        ids[i] = __ldg(walk.edge_ids + work.start + n);
    }
  };

  look_ahead(0);
  _Pragma("unroll 1") for (int done = 0; done < work.longest; done += IN_FLIGHT * stride) {
    Edge edges[IN_FLIGHT];
    decltype(fetch(Edge{})) fetched[IN_FLIGHT];
    UNROLL for (int i = 0; i < IN_FLIGHT; ++i) {
      edges[i] = {done + first + i * stride < work.count, columns[i], ids[i]};
      fetched[i] = fetch(edges[i]);
    }
    look_ahead(done + IN_FLIGHT * stride);
    // Always true, but the compiler cannot tell. Without a branch here, ptxas saves registers by moving each
    // load down to its use, which leaves one neighbour in flight.
    if (__any_sync(0xFFFFFFFFu, edges[0].present)) {
      UNROLL for (int i = 0; i < IN_FLIGHT; ++i) use(edges[i], fetched[i]);
    }
  }
}
