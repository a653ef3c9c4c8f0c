// Fused attention: scores, a running softmax and the weighted sums, in one pass over each row's edges.
#include "merge.cuh"
#include "scoring.cuh"

// `rounded`, if given, takes `out` again in 16 bits. `parts` takes the softmax of each segment, for `merge`.
KERNEL attention(Walk walk, Inputs in, Target<float> out, Target<float> edge_out, Array<STORAGE> rounded,
                 Array<float> lse, Array<float> parts) {
  const Work work(walk);
  const KeyShare q = work.own<Key>(in.q);
  const FeatureShare edge_query = work.own<Feature>(in.edge_query);
  const AttShare att = load_att(in, work);

  Softmax softmax;
  Sum<Value> values;
  Sum<Feature> features;
  const auto rescale = [&](float factor) { values.scale(factor), features.scale(factor); };
  sweep_in_steps(
      walk, work, [&](const Edge &edge) { return fetch_column(in, work, edge); },
      [&](const Edge *edges, const FromColumn *j) {
        Score scores[IN_FLIGHT];
        float peak = softmax.peak;
        UNROLL for (int i = 0; i < IN_FLIGHT; ++i) {
          scores[i] = score_edge(in, att, q, j[i].side.k, edge_query, edges[i], j[i].data, work.head);
          peak = fmaxf(peak, scores[i].value);
        }
        rescale(softmax.raise(peak)); // Once for the whole step.
        UNROLL for (int i = 0; i < IN_FLIGHT; ++i) {
          const float power = softmax.power(scores[i].value);
          softmax.total += power;
          values.add(power * scores[i].gain, j[i].side.v);
          features.add(power * scores[i].gain, j[i].data.attr);
        }
      });

  if (TEAMS > 1 && work.shared)
    rescale(softmax.join_teams());
  if (!work.segment)
    rescale(softmax.normaliser());
  work.emit(values, out);
  work.emit(features, edge_out);
  if (sizeof(STORAGE) < sizeof(float) && rounded.data && work.writes() && !work.segment)
    values.store(rounded.at(work.row, work.head));
  if (work.writes() && lane_in_head() == 0) {
    if (work.segment)
      softmax.store(parts.at(work.index, work.head));
    else
      *lse.at(work.row, work.head) = softmax.log_sum_exp();
  }
}
