// The softmax over each row's edges, and its gradient. A lane holds one head, and sweeps its row twice.
//
// A hub takes two launches. In the first, its segments leave their sums in `parts`. The second, `resumed`,
// covers segments alone: each adds up its hub's parts and makes the second sweep.
#include "softmax.cuh"
#include "walk.cuh"

using Element = Packed<STORAGE, 1>;

DEVICE Element load_element(const Array<const STORAGE> &x, const Work &work, const Edge &edge) {
  return load_one(x.at(edge.id, work.head), edge.present);
}

KERNEL edge_softmax(Walk walk, Array<const STORAGE> scores, Array<STORAGE> out, Array<float> parts, int resumed) {
  const Work work(walk);
  const auto fetch = [&](const Edge &edge) { return load_element(scores, work, edge); };

  Softmax softmax;
  if (!resumed) {
    sweep(walk, work, fetch, [&](const Edge &edge, const Element &score) {
      softmax.absorb({edge.present ? score[0] : minus_infinity(), 1.f});
    });
    if (work.shared)
      softmax.join_teams();
    if (work.segment) {
      if (work.writes())
        softmax.store(parts.at(work.index, work.head));
      return;
    }
  } else if (work.active) {
    softmax = Softmax::of_hub(walk.hubs[walk.hub_of[work.index]], parts, work.head);
  }

  const float normaliser = softmax.normaliser();
  sweep(walk, work, fetch, [&](const Edge &edge, const Element &score) {
    if (edge.present)
      write(out.at(edge.id, work.head), softmax.power(score[0]) * normaliser);
  });
}

struct Pair {
  Element weight, grad;
};

KERNEL edge_softmax_backward(Walk walk, Array<const STORAGE> weights, Array<const STORAGE> grad, Array<STORAGE> out,
                             Array<float> parts, int resumed) {
  const Work work(walk);
  const auto fetch = [&](const Edge &edge) {
    return Pair{load_element(weights, work, edge), load_element(grad, work, edge)};
  };

  float row_term = 0.f;
  if (!resumed) {
    sweep(walk, work, fetch, [&](const Edge &, const Pair &x) { row_term += x.weight[0] * x.grad[0]; });
    if (work.shared)
      row_term = sum_over_teams(row_term);
    if (work.segment) {
      if (work.writes())
        *parts.at(work.index, work.head) = row_term;
      return;
    }
  } else if (work.active) {
    const Item hub = walk.hubs[walk.hub_of[work.index]];
    for (int s = 0; s < hub.count; ++s)
      row_term += *parts.at(hub.start + s, work.head);
  }

  sweep(walk, work, fetch, [&](const Edge &edge, const Pair &x) {
    if (edge.present)
      write(out.at(edge.id, work.head), x.weight[0] * (x.grad[0] - row_term));
  });
}
