// fp32 matrix products of many rows with one small weight: a linear layer's forward and backward passes.
//
// A BLAS library copies both operands into blocks before it multiplies, which pays for square matrices. Here each
// row is used only a few hundred times, so the rows are read where they lie and the next ones are prefetched
// meanwhile. The rows may come in several pieces side by side, so that one pass serves Q, K, V and the skip term.
// oneDNN is sometimes faster than MKL, but torch reaches its fp32 products only through a private operator.
#pragma once

#include "passes.h"

namespace gtscale {
namespace {

// A tile of sums fills most of the vector registers: 24 of AVX-512's 32, and 12 of the others' 16.
constexpr int kTileRows = 6, kPanelVectors = kLanes == 16 ? 4 : 2, kPanel = kPanelVectors * kLanes;
constexpr int kMostDepth = 512;        // The terms that a tile sums at once, so that its rows stay in the L1 cache.
constexpr int kBlockFloats = 64 << 10; // The part of a weight that stays in the L2 cache.
constexpr int kTaskRows = 32 * kTileRows;
// A task of a weight's gradient fills at most this block of it, and sums so many rows at once.
constexpr int kGradientRows = 128, kGradientColumns = 256, kChunkRows = 128;

// Part of an fp32 matrix.
struct Matrix {
  float *data;
  int64_t stride, rows;
  int columns;

  static ALWAYS_INLINE Matrix of(const Array &x) { return {static_cast<float *>(x.data), x.stride, x.rows, x.dim}; }
  ALWAYS_INLINE float *row(int64_t i) const { return data + i * stride; }

  // At most `count` rows or columns from `first` on.
  ALWAYS_INLINE Matrix rows_from(int64_t first, int64_t count) const {
    return {row(first), stride, smaller(count, rows - first), columns};
  }
  ALWAYS_INLINE Matrix columns_from(int first, int count) const {
    return {data + first, stride, rows, smaller(count, columns - first)};
  }
};

// Brings a matrix into the L2 cache a few lines at a time, spread over a given number of calls.
class Prefetcher {
  static constexpr int kLine = kLineBytes / sizeof(float);
  Matrix left;
  int column = 0, lines_a_call;

public:
  Prefetcher(Matrix matrix, int calls)
      : left(matrix), lines_a_call(ceil_div(int(matrix.rows) * ceil_div(matrix.columns, kLine), calls)) {}

  ALWAYS_INLINE void advance() {
    for (int i = 0; i < lines_a_call && left.rows > 0; ++i) {
      __builtin_prefetch(left.data + column, 0, 2);
      if ((column += kLine) >= left.columns)
        column = 0, left.data += left.stride, --left.rows;
    }
  }
};

// The left operand of a tile: element (i, k) is at data[i * row_stride + k * depth_stride].
struct Factors {
  const float *data;
  int64_t row_stride, depth_stride;
  int depth;
};

// `out` = `start` + `left` times a packed [depth][kPanel] panel. A `start` without data counts as zeros.
// Of a matrix's last panel, only the `Vectors` that hold its columns are computed.
template <int Rows, int Vectors = kPanelVectors>
__attribute__((noinline)) void multiply_tile(Factors left, const Vec *panel, const Matrix &start, const Matrix &out) {
  if constexpr (Vectors > 1)
    if (out.columns <= (Vectors - 1) * kLanes)
      return multiply_tile<Rows, Vectors - 1>(left, panel, start, out);

  Vec sums[Rows][Vectors] = {};
  // Unrolled over the depth, the compiler would run out of registers.
  for (const Vec *end = panel + left.depth * kPanelVectors; panel != end; panel += kPanelVectors) {
    UNROLL for (int i = 0; i < Rows; ++i) {
      const Vec factor = splat(left.data[i * left.row_stride]);
      UNROLL for (int j = 0; j < Vectors; ++j) sums[i][j] += factor * panel[j];
    }
    left.data += left.depth_stride;
  }

  const Matrix from = start, to = out; // A store could not change these copies.
  constexpr int last = (Vectors - 1) * kLanes;
  Vec ends[Rows]; // The last vector of each row may be partly filled.
  UNROLL for (int i = 0; i < Rows; ++i) {
    UNROLL for (int j = 0; j < Vectors - 1; ++j)
        store(to.row(i) + j * kLanes, from.data ? sums[i][j] + load(from.row(i) + j * kLanes) : sums[i][j]);
    ends[i] = sums[i][Vectors - 1];
  }
  for (int i = 0, count = to.columns - last; i < Rows; ++i)
    store_some(to.row(i) + last, from.data ? ends[i] + load_up_to(from.row(i) + last, count) : ends[i], count);
}

// The same for a tile's rows and any number of panels, which are `panel_stride` vectors apart.
template <int Rows = kTileRows>
ALWAYS_INLINE void multiply(Factors left, const Vec *panel, int64_t panel_stride, Matrix start, Matrix out,
                            Prefetcher &one, Prefetcher &other) {
  if constexpr (Rows > 1)
    if (out.rows < Rows)
      return multiply<Rows - 1>(left, panel, panel_stride, start, out, one, other);
  for (int c = 0; c < out.columns; c += kPanel, panel += panel_stride) {
    one.advance(), other.advance();
    multiply_tile<Rows>(left, panel, start.data ? start.columns_from(c, kPanel) : start, out.columns_from(c, kPanel));
  }
}

// Copies a matrix into consecutive [rows][kPanel] panels, the last padded with zeros.
void pack_panels(Matrix from, Vec *panels) {
  for (int c = 0; c < from.columns; c += kPanel)
    for (int k = 0; k < from.rows; ++k)
      UNROLL for (int j = c; j < c + kPanel; j += kLanes) *panels++ = load_up_to(from.row(k) + j, from.columns - j);
}

// `out` = `bias` + the inputs' rows from `first` on, side by side, times the packed panels.
void multiply_rows(const Pieces &inputs, int64_t first, const Vec *panels, int depth, Matrix bias, Matrix out) {
  const int calls = ceil_div(out.columns, kPanel);
  int done = 0;
  for (const Array &piece : inputs)
    for (int k = 0; k < piece.dim; k += kMostDepth) {
      const Matrix input = Matrix::of(piece).rows_from(first, out.rows).columns_from(k, kMostDepth);
      for (int row = 0; row < out.rows; row += kTileRows) {
        const Matrix tile = out.rows_from(row, kTileRows);
        Prefetcher reads(input.rows_from(row + kTileRows, kTileRows), calls);
        Prefetcher writes(out.rows_from(row + kTileRows, done ? 0 : kTileRows), calls);
        multiply(Factors{input.row(row), input.stride, 1, input.columns}, panels + done * kPanelVectors,
                 int64_t(depth) * kPanelVectors, done ? tile : bias, tile, reads, writes);
      }
      done += input.columns;
    }
}

// Calls `visit(block, column)` for each block of at most `width` columns, with its place among all the pieces'.
template <class Visit> void for_column_blocks(const Pieces &pieces, int width, Visit visit) {
  int column = 0;
  for (const Array &piece : pieces) {
    for (int c = 0; c < piece.dim; c += width)
      visit(Matrix::of(piece).columns_from(c, width), column + c);
    column += piece.dim;
  }
}

// The outputs side by side = `bias` + the inputs side by side, times `weight`, which is [depth, columns].
void product(const Pieces &inputs, const Array &weight, const Array &bias, const Pieces &outputs, int threads) {
  const int depth = weight.rows, block = kPanel * ceil_div(kBlockFloats, kPanel * smaller(depth, kMostDepth));
  const int64_t rows = outputs.piece[0].rows, panel_vectors = int64_t(depth) * kPanelVectors;
  const Buffer panels((weight.dim / kPanel + outputs.count) * panel_vectors);

#pragma omp parallel num_threads(threads) if (rows > kTaskRows)
  {
    [[maybe_unused]] FlushDenormals flush;
    int panel = 0;
    for_column_blocks(outputs, kPanel, [&](Matrix out, int column) {
      if (panel % omp_get_num_threads() == omp_get_thread_num())
        pack_panels(Matrix::of(weight).columns_from(column, out.columns), panels.at(panel * panel_vectors));
      ++panel;
    });
#pragma omp barrier
#pragma omp for schedule(guided) nowait
    for (int64_t first = 0; first < rows; first += kTaskRows) {
      const Vec *next = panels.at(0);
      for_column_blocks(outputs, block, [&](Matrix out, int column) {
        const Matrix start{bias.data ? Matrix::of(bias).data + column : nullptr, 0, 1, out.columns};
        multiply_rows(inputs, first, next, depth, start, out.rows_from(first, kTaskRows));
        next += ceil_div(out.columns, kPanel) * panel_vectors;
      });
    }
  }
}

// Copies a tile's factors, which are columns of `grad`, to lie together: 8 floats for each row, of which it uses 6.
// Left where they are, they would compete for a few sets of the L1 cache.
ALWAYS_INLINE void pack_factors(Matrix grad, float *factors) {
  if (grad.columns >= 8) {
    UNROLL for (int k = 0; k < grad.rows; ++k) std::memcpy(factors + 8 * k, grad.row(k), 8 * sizeof(float));
    return;
  }
  for (int i = 0; i < grad.columns; ++i)
    for (int k = 0; k < grad.rows; ++k)
      factors[8 * k + i] = grad.row(k)[i];
}

void add_column_sums(Matrix x, float *sums) {
  for (int k = 0; k < x.rows; k += 8) {
    const Matrix some = x.rows_from(k, 8);
    for (int c = 0; c < x.columns; c += kLanes) {
      Vec sum = {};
      for (int i = 0; i < some.rows; ++i)
        sum += load_up_to(some.row(i) + c, x.columns - c);
      store_some(sums + c, sum + load_up_to(sums + c, x.columns - c), x.columns - c);
    }
  }
}

// `out` = the transpose of `grad`, times `x`. The column sums of `grad` are added to `column_sums`, if given.
void multiply_transposed(Matrix grad, Matrix x, Matrix out, float *column_sums, Vec *panels) {
  const int calls = ceil_div(out.rows, kTileRows) * ceil_div(out.columns, kPanel);
  alignas(kLineBytes) float factors[8 * kChunkRows];
  for (int64_t first = 0; first < x.rows; first += kChunkRows) {
    const Matrix chunk = grad.rows_from(first, kChunkRows);
    Prefetcher next_grad(grad.rows_from(first + kChunkRows, kChunkRows), calls);
    Prefetcher next_x(x.rows_from(first + kChunkRows, kChunkRows), calls);
    pack_panels(x.rows_from(first, kChunkRows), panels);
    if (column_sums)
      add_column_sums(chunk, column_sums);
    for (int i = 0; i < out.rows; i += kTileRows) {
      pack_factors(chunk.columns_from(i, 8), factors);
      const Matrix tile = out.rows_from(i, kTileRows);
      multiply(Factors{factors, 1, 8, int(chunk.rows)}, panels, chunk.rows * kPanelVectors, first ? tile : Matrix{},
               tile, next_grad, next_x);
    }
  }
}

// For each even slab of the rows, fills its row of `partial_sums`, which starts as zeros, with the
// [columns of the grads, columns of x] gradient of the weight, followed by that of the bias.
void weight_gradient(const Pieces &grads, const Array &inputs, const Array &partial_sums, int threads) {
  const Matrix x = Matrix::of(inputs);
  const int64_t slabs = partial_sums.rows, width = partial_sums.dim / (x.columns + 1);
  int blocks = 0;
  for_column_blocks(grads, kGradientRows, [&](Matrix, int) { blocks += ceil_div(x.columns, kGradientColumns); });

#pragma omp parallel num_threads(threads) if (x.rows > kChunkRows)
  {
    [[maybe_unused]] FlushDenormals flush;
    const Buffer panels(kChunkRows * kGradientColumns / kLanes);
#pragma omp for schedule(dynamic) nowait
    for (int64_t task = 0; task < slabs * blocks; ++task) {
      const int64_t slab = task / blocks, first = x.rows * slab / slabs, rows = x.rows * (slab + 1) / slabs - first;
      const Matrix d_weight{Matrix::of(partial_sums).row(slab), x.columns, width, x.columns};
      int block = 0;
      for_column_blocks(grads, kGradientRows, [&](Matrix grad, int column) {
        for (int c = 0; c < x.columns; c += kGradientColumns)
          if (block++ == task % blocks)
            multiply_transposed(grad.rows_from(first, rows), x.rows_from(first, rows).columns_from(c, kGradientColumns),
                                d_weight.rows_from(column, grad.columns).columns_from(c, kGradientColumns),
                                c ? nullptr : d_weight.row(width) + column, panels.at(0));
      });
    }
  }
}

} // namespace
} // namespace gtscale
