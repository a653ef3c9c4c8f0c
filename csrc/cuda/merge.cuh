// Adds up the segments of each hub in a fixed order, with a thread for each hub, head and channel.
#pragma once

#include "softmax.cuh"

// The result goes to whichever of `fp32`, `stored` and `result` is given. With `softmax`, the segments hold sums of
// powers about their own peaks, the result is normalised, and `lse` is filled if given.
KERNEL merge(Walk walk, Array<float> partial, int dim, Array<float> fp32, Array<STORAGE> stored, Array<RESULT> result,
             Array<float> softmax, Array<float> lse) {
  const i64 thread = i64(blockIdx.x) * BLOCK_THREADS + threadIdx.x, width = i64(walk.heads) * dim;
  if (thread >= walk.num_hubs * width)
    return;
  const Item hub = walk.hubs[thread / width];
  const int head = thread % width / dim, channel = thread % dim;

  float sum = 0.f;
  if (softmax.data) {
    const Softmax whole = Softmax::of_hub(hub, softmax, head);
    for (i64 s = hub.start; s < hub.start + hub.count; ++s)
      sum += partial.at(s, head)[channel] * whole.power(Softmax::read(softmax.at(s, head)).peak);
    sum *= whole.normaliser();
    if (lse.data && channel == 0)
      *lse.at(hub.row, head) = whole.log_sum_exp();
  } else {
    for (i64 s = hub.start; s < hub.start + hub.count; ++s)
      sum += partial.at(s, head)[channel];
  }
  if (fp32.data)
    write(fp32.at(hub.row, head) + channel, sum);
  if (stored.data)
    write(stored.at(hub.row, head) + channel, sum);
  if (result.data)
    write(result.at(hub.row, head) + channel, sum);
}
