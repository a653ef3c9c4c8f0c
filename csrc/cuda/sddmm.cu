// out[e, h] = rows[i, h] . columns[j, h] for each edge e = (j -> i).
#include "walk.cuh"

KERNEL sddmm(Walk walk, Array<const STORAGE> rows, Array<const STORAGE> columns, Array<RESULT> out) {
  const Work work(walk);
  const Share<STORAGE, Key> row = work.own<Key>(rows);
  sweep(
      walk, work, [&](const Edge &edge) { return work.gather<Key>(columns, edge); },
      [&](const Edge &edge, const Share<STORAGE, Key> &column) {
        const float product = sum_over_channels(dot(row, column));
        if (edge.present && lane_in_head() == 0)
          write(out.at(edge.id, work.head), product);
      });
}
