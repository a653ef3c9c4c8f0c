// The gradients of fused attention. Both passes recompute the weights; neither needs an atomic.
//
// The pass over rows runs first, and leaves each row's log-sum-exp and row term side by side in `terms`, so
// that the pass over columns gathers them with one load.
#include "merge.cuh"
#include "scoring.cuh"

// What the gradient of an edge needs of its row.
struct RowSide {
  KeyShare q;
  ValueShare d_out;
  FeatureShare edge_query, d_edge_out;
};

struct EdgeGradient {
  float weight;  // after dropout
  float d_score; // which is also that by the bias
  float d_raw;   // by the sum that the score is a function of
};

// All lanes must call this.
DEVICE EdgeGradient differentiate(const Inputs &in, const AttShare &att, const RowSide &i, const ColumnSide &j,
                                  float shift, float row_term, const Edge &edge, const EdgeData &data, int head) {
  const Score score = score_edge(in, att, i.q, j.k, i.edge_query, edge, data, head);
  const float weight = fast_exp(score.value - shift);
  const float d_weight = sum_over_channels(dot(i.d_out, j.v, dot(i.d_edge_out, data.attr))) * score.gain;
  const float d_score = weight * (d_weight - row_term);
  return {score.counts ? weight * score.gain : 0.f, score.counts ? d_score : 0.f,
          score.counts ? d_score * score.slope : 0.f};
}

// The gradient of a node's own q or k, summed over its edges, and under GATv2 also its share of the gradient of att.
struct KeyGradient {
  Sum<Key> own, att;

  DEVICE void add(const Inputs &in, float d_raw, const KeyShare &mine, const KeyShare &other) {
    if (GATV2) {
      UNROLL for (int n = 0; n < Key::SIZE; ++n) {
        const float sum = mine[n] + other[n], grad = sum > 0.f ? d_raw : d_raw * in.slope;
        own.value[n] += grad;
        att.value[n] = fmaf(grad, sum, att.value[n]);
      }
    } else if (ADDITIVE) {
      own.value[0] += d_raw;
    } else {
      own.add(d_raw, other);
    }
  }

  // GATv2's factor att is the same for every edge, so it is applied once, after the last.
  DEVICE void finish(const AttShare &factor) {
    if (GATV2) {
      UNROLL for (int n = 0; n < Key::SIZE; ++n) own.value[n] *= factor[n];
    }
  }
};

// A sum over heads. A launch covers only one team's heads, and those after the first add to the result.
DEVICE void write_attr_gradient(float *to, bool add, const RowSide &i, const Edge &edge, EdgeGradient g) {
  UNROLL for (int n = 0; n < Feature::SIZE; ++n) {
    const float sum = sum_over_heads(g.d_raw * i.edge_query[n] + g.weight * i.d_edge_out[n]);
    const int piece = n / Feature::PIECE, channel = Feature::channel(piece) + n % Feature::PIECE;
    if (edge.present && head_in_team() == 0 && Feature::holds(piece))
      to[channel] = add ? to[channel] + sum : sum;
  }
}

KERNEL backward_rows(Walk walk, Inputs in, Array<const STORAGE> d_out, Array<const float> d_edge_out,
                     Array<float> terms, Array<const float> out, Array<const float> edge_out, Array<const float> lse,
                     Target<STORAGE> dq, Target<float> d_edge_query, Target<float> d_att, Array<float> d_bias,
                     Array<float> d_edge_attr, int add_to_attr) {
  const Work work(walk);
  const AttShare att = load_att(in, work);
  const RowSide i = {work.own<Key>(in.q), work.own<Value>(d_out), work.own<Feature>(in.edge_query),
                     work.own<Feature>(d_edge_out)};
  const float shift = shift_for(load_one(lse.at(work.row, work.head), work.active)[0]);
  // In the order of `differentiate`, so that the two cancel exactly in a row of one edge.
  const float row_term =
      sum_over_channels(dot(i.d_out, work.own<Value>(out), dot(i.d_edge_out, work.own<Feature>(edge_out))));

  KeyGradient keys;
  Sum<Feature> features;
  sweep(
      walk, work, [&](const Edge &edge) { return fetch_column(in, work, edge); },
      [&](const Edge &edge, const FromColumn &j) {
        const EdgeGradient g = differentiate(in, att, i, j.side, shift, row_term, edge, j.data, work.head);
        keys.add(in, g.d_raw, i.q, j.side.k);
        if (BIASED && d_bias.data && edge.present && lane_in_head() == 0)
          *d_bias.at(edge.id, work.head) = g.d_score;
        features.add(g.d_raw, j.data.attr);
        if (ATTR_GRADIENT)
          write_attr_gradient(d_edge_attr.at(edge.id, 0), add_to_attr, i, edge, g);
      });

  keys.finish(att);
  work.emit(keys.own, dq);
  if (GATV2)
    work.emit(keys.att, d_att);
  work.emit(features, d_edge_query);
  const bool opens_row = !work.segment || walk.hubs[walk.hub_of[work.index]].start == work.index;
  if (work.writes() && lane_in_head() == 0 && opens_row) {
    float *to = terms.at(work.row, work.head);
    to[0] = shift, to[1] = row_term;
  }
}

struct FromRow {
  RowSide side;
  Packed<float, 2> terms;
  EdgeData data;
};

// `walk` is the transposed graph: its rows are the columns.
KERNEL backward_columns(Walk walk, Inputs in, Array<const STORAGE> d_out, Array<const float> d_edge_out,
                        Array<const float> terms, Target<RESULT> dk, Target<RESULT> dv) {
  const Work work(walk);
  const AttShare att = load_att(in, work);
  const ColumnSide j = read_column(in, [&](auto span, const auto &x) { return work.own<decltype(span)>(x); });

  KeyGradient keys;
  Sum<Value> values;
  sweep(
      walk, work,
      [&](const Edge &edge) {
        FromRow i = {{work.gather<Key>(in.q, edge), work.gather<Value>(d_out, edge),
                      work.gather<Feature>(in.edge_query, edge), work.gather<Feature>(d_edge_out, edge)},
                     {},
                     load_edge(in, edge, work.head)};
        i.terms.load(work.neighbour(terms, edge, 0));
        return i;
      },
      [&](const Edge &edge, const FromRow &i) {
        const EdgeGradient g = differentiate(in, att, i.side, j, i.terms[0], i.terms[1], edge, i.data, work.head);
        keys.add(in, g.d_raw, j.k, i.side.q);
        values.add(g.weight, i.side.d_out);
      });

  keys.finish(att);
#if GATV2 // The values are the keys, so dK takes both gradients.
  UNROLL for (int n = 0; n < Key::SIZE; ++n) keys.own.value[n] += values.value[n];
#else
  work.emit(values, dv);
#endif
  work.emit(keys.own, dk);
}
