// The work between a block's products, in one pass each: residual sum, dropout and layer norm; bias and GELU.
//
// A thread widens a row into vectors of its own, padded with zeros, works on those, and writes the results back.
#pragma once

#include "../hash.h"
#include "passes.h"
#include "tile.h"

namespace gtscale {
namespace {

constexpr int64_t kSlabRows = 256; // A thread's task, where no sums over rows fix its size.

// A row of `dim` floats in a thread's scratch space. Dim is that width, or 0 for any.
template <int Dim> struct Row : Width<Dim> {
  using Width<Dim>::dim;
  Vec *data;

  int vectors() const { return vectors_for(dim); }
  Vec &operator[](int i) const { return data[i]; }
  Mask present(int i) const { return lane_numbers() < dim - i * kLanes; }

  void clear() const { std::memset(static_cast<void *>(data), 0, vectors() * sizeof(Vec)); }

  // An absent array counts as zeros.
  void read(const Array &array, int64_t row) const {
    if (!array.data)
      return clear();
    for_loaded(array, row, [&](int i, Vec x) { data[i] = x; });
  }

  void add(const Array &array, int64_t row) const {
    if (array.data)
      for_loaded(array, row, [&](int i, Vec x) { data[i] += x; });
  }

  // Writes `value(i)` as the i-th vector of a row of `array`, if that is present.
  template <class Value> ALWAYS_INLINE void write(const Array &array, int64_t row, Value value) const {
    if (array.data)
      array.bf16 ? write_as<Bf16>(array, row, value) : write_as<float>(array, row, value);
  }

  void write(const Array &array, int64_t row) const {
    write(array, row, [&](int i) { return data[i]; });
  }

  void drop(const DropoutSpec &spec, int64_t row) const {
    if (!spec.threshold)
      return;
    const Bits seed = Bits{} + hash_seed(spec.key, spec.ids ? spec.ids[row] : row);
    const Bits channels = Bits(lane_numbers()) + spec.first_channel;
    UNROLL for (int i = 0, count = vectors(); i < count; ++i) {
      data[i] = where(hash_bits(seed, channels + i * kLanes) >= spec.threshold, data[i] * spec.gain);
    }
  }

  // The mean of `value(i)` over the row's channels, in every lane. It must be zero in the padding.
  template <class Value> ALWAYS_INLINE Vec mean(Value value) const {
    Vec sum = {};
    UNROLL for (int i = 0, count = vectors(); i < count; ++i) sum += value(i);
    return sum_across<1>(sum) / float(dim);
  }

private:
  template <class Visit> ALWAYS_INLINE void for_loaded(const Array &array, int64_t row, Visit visit) const {
    auto visit_all = [&](auto *first) {
      const auto *from = first + row * array.stride;
      UNROLL for (int i = 0, count = vectors(); i < count; ++i)
          visit(i, load_up_to(from + i * kLanes, dim - i * kLanes));
    };
    array.bf16 ? visit_all(static_cast<Bf16 *>(array.data)) : visit_all(static_cast<float *>(array.data));
  }

  template <class T, class Value> ALWAYS_INLINE void write_as(const Array &array, int64_t row, Value value) const {
    T *to = static_cast<T *>(array.data) + row * array.stride;
    const bool whole_lines = (reinterpret_cast<uintptr_t>(to) | dim * sizeof(T)) % kLineBytes == 0;
    const int count = vectors();
    if (whole_lines && array.rows * array.stride * int64_t(sizeof(T)) > kStreamedBytes)
      UNROLL for (int i = 0; i < count; ++i) stream(to + i * kLanes, value(i));
    else
      UNROLL for (int i = 0; i < count; ++i) store_some(to + i * kLanes, value(i), dim - i * kLanes);
  }
};

template <int Dim, int Scratch, class Work>
void for_slabs_of(const Array &like, int64_t slabs, int threads, Work work) {
#pragma omp parallel num_threads(threads) if (slabs > 1)
  {
    const Buffer buffer(Scratch * vectors_for(like.dim));
    auto scratch = [&](int i) { return Row<Dim>{Width<Dim>(like), buffer.at(i * vectors_for(like.dim))}; };
#pragma omp for schedule(guided) nowait
    for (int64_t slab = 0; slab < slabs; ++slab)
      work(slab, like.rows * slab / slabs, like.rows * (slab + 1) / slabs, scratch);
    finish_streaming();
  }
}

// Divides the rows of `like` into even slabs, and calls `work(slab, first, last, scratch)` for each, where
// `scratch(i)` is one of `Scratch` rows of its width. The loops are unrolled for the default model's width.
template <int Scratch, class Work> void for_slabs(const Array &like, int64_t slabs, int threads, Work work) {
  if constexpr (kLanes >= 8)
    if (like.dim == 128)
      return for_slabs_of<128, Scratch>(like, slabs, threads, work);
  for_slabs_of<0, Scratch>(like, slabs, threads, work);
}

// The sums that are `which`-th in each slab's row of `partial_sums`.
ALWAYS_INLINE Array sums_for(Array partial_sums, int which) {
  partial_sums.data = static_cast<float *>(partial_sums.data) + which * partial_sums.dim;
  return partial_sums;
}

void add_norm(const AddNorm &problem, int threads) {
  const int64_t slabs = ceil_div(problem.total.rows, kSlabRows);
  for_slabs<3>(problem.total, slabs, threads, [&](int64_t, int64_t first, int64_t last, auto scratch) {
    const auto x = scratch(0), gain = scratch(1), shift = scratch(2);
    gain.read(problem.gain, 0), shift.read(problem.shift, 0);
    for (int64_t row = first; row < last; ++row) {
      x.read(problem.first, row);
      x.add(problem.second, row);
      x.add(problem.bias, 0);
      x.drop(problem.dropout, row);
      x.add(problem.base, row);
      x.write(problem.total, row);

      const Vec mean = x.mean([&](int i) { return x[i]; });
      const Vec variance = x.mean([&](int i) {
        x[i] = where(x.present(i), x[i] - mean);
        return x[i] * x[i];
      });
      const float scale = 1 / __builtin_sqrtf(variance[0] + problem.epsilon);
      static_cast<float *>(problem.scale.data)[row] = scale;
      x.write(problem.standardized, row, [&](int i) { return x[i] * scale; });
      x.write(problem.affine, row, [&](int i) { return x[i] * scale * gain[i] + shift[i]; });
    }
  });
}

void add_norm_backward(const AddNorm &problem, const AddNormGradients &grads, int threads) {
  const Array &sums = grads.partial_sums;
  for_slabs<6>(grads.terms, sums.rows, threads, [&](int64_t slab, int64_t first, int64_t last, auto scratch) {
    const auto grad = scratch(0), standardized = scratch(1), gain = scratch(2);
    const auto d_bias = scratch(3), d_gain = scratch(4), d_shift = scratch(5);
    const int vectors = grad.vectors();
    gain.read(problem.gain, 0), d_bias.clear(), d_gain.clear(), d_shift.clear();
    for (int64_t row = first; row < last; ++row) {
      grad.read(grads.normed, row), standardized.read(problem.standardized, row);
      if (problem.gain.data) {
        UNROLL for (int i = 0; i < vectors; ++i) {
          d_gain[i] += grad[i] * standardized[i];
          d_shift[i] += grad[i];
          grad[i] *= gain[i];
        }
      }

      const Vec mean = grad.mean([&](int i) { return grad[i]; });
      const Vec along = grad.mean([&](int i) { return grad[i] * standardized[i]; });
      const float scale = static_cast<float *>(problem.scale.data)[row];
      UNROLL for (int i = 0; i < vectors; ++i) grad[i] = (grad[i] - mean - along * standardized[i]) * scale;

      grad.add(grads.total, row);
      grad.write(grads.base, row);
      grad.drop(problem.dropout, row);
      grad.write(grads.terms, row);
      UNROLL for (int i = 0; i < vectors; ++i) d_bias[i] += grad[i];
    }
    for (int which = 0; which < sums.heads; ++which)
      scratch(3 + which).write(sums_for(sums, which), slab);
  });
}

// The standard normal distribution at x. The cumulative is formula 7.1.26 of Abramowitz and Stegun, within 1e-7.
struct Normal {
  Vec density, cumulative;

  ALWAYS_INLINE explicit Normal(Vec x) {
    const Vec bell = exp_nonpositive(x * x * -0.5f), t = 1.f / (1.f + larger(x, -x) * (0.3275911f * 0.707106781f));
    const Vec series = 0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f)));
    const Vec tail = 0.5f * t * series * bell;
    density = bell * 0.398942280f, cumulative = x < 0.f ? tail : 1.f - tail;
  }
};

void bias_gelu(const Array &input, const Array &bias, const Array &out, int threads) {
  const int64_t slabs = ceil_div(out.rows, kSlabRows);
  for_slabs<1>(out, slabs, threads, [&](int64_t, int64_t first, int64_t last, auto scratch) {
    const auto x = scratch(0);
    for (int64_t row = first; row < last; ++row) {
      x.read(input, row), x.add(bias, 0);
      x.write(out, row, [&](int i) { return x[i] * Normal(x[i]).cumulative; });
    }
  });
}

void bias_gelu_backward(const Array &input, const Array &bias, const Array &d_out, const Array &d_input,
                        const Array &partial_sums, int threads) {
  for_slabs<3>(d_input, partial_sums.rows, threads, [&](int64_t slab, int64_t first, int64_t last, auto scratch) {
    const auto x = scratch(0), grad = scratch(1), d_bias = scratch(2);
    d_bias.clear();
    for (int64_t row = first; row < last; ++row) {
      x.read(input, row), x.add(bias, 0), grad.read(d_out, row);
      x.write(d_input, row, [&](int i) {
        const Normal normal(x[i]);
        const Vec result = grad[i] * (normal.cumulative + x[i] * normal.density);
        d_bias[i] += result;
        return result;
      });
    }
    d_bias.write(partial_sums, slab);
  });
}

} // namespace
} // namespace gtscale
