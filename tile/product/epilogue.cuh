// The fused epilogue: loads an expression's operands, applies it to the accumulators and stores the
// results. Everything works on `count` adjacent columns of one row.
#pragma once

#include "tile/grid.cuh"
#include "tile/product/parameters.cuh"
#include "tile/scalar.cuh"

namespace tile::gemm {

/// One matrix of a batch of results: its batch index, and its size.
template <class Index, int axes>
struct ResultMatrix {
  Index batch[axes];
  Index m;
  Index n;
};
using TiledResult = ResultMatrix<int, tiled_batch_axes>;

/// `packed` promises contiguous rows that are aligned and sized for whole vectors.
template <class T, Variation variation, bool packed>
struct Operand {
  static constexpr bool is_same_in_each_row =
      variation == Variation::number || variation == Variation::per_column;

  template <int count, class Index, int axes>
  static TILE_DEVICE void load(Scalar (&values)[count], const View& view,
                               const ResultMatrix<Index, axes>& matrix, Index row, Index column) {
    // Past the edge it reads the last elements again, and the result is dropped. A branch would
    // keep the loads from overlapping.
    const i64 offset = variation == Variation::per_column
                           ? 0
                           : view.offset_of(matrix.batch, min(row, matrix.m - 1));
    const T* line = static_cast<const T*>(view.data) + offset;
    ScalarVector<T, count> vector;
    if constexpr (packed) vector.load(line + min(column, matrix.n - count));
#pragma unroll
    for (int i = 0; i < count; ++i) {
      if constexpr (variation == Variation::number) {
        values[i] = is_integer<T> ? Scalar::of(view.integer) : Scalar{view.number};
      } else if constexpr (variation == Variation::index) {
        values[i] = Scalar::of(offset + (column + i) * view.column_stride);
      } else if constexpr (variation == Variation::per_row) {
        values[i] = i == 0 ? load_scalar(line) : values[0];
      } else if constexpr (packed) {
        values[i] = vector[i];
      } else {
        values[i] = load_scalar(line + min(column + i, matrix.n - 1) * view.column_stride);
      }
    }
  }

  template <class Index, int axes>
  static TILE_DEVICE void prefetch(const View& view, const ResultMatrix<Index, axes>& matrix,
                                   Index row, Index column) {
    if constexpr (variation >= Variation::per_row) {
      prefetch_to_l2(view.row_at<T>(matrix.batch, row) + column * view.column_stride);
    }
  }
};

template <class Expression, int accumulators, class Outputs, bool packed_output, class... Operands>
struct FusedEpilogue;

/// The `views` that its functions take are the results, then the operands.
template <class Expression_, int accumulators_, class Output_, class... Others, bool packed_output_,
          class... Operands>
struct FusedEpilogue<Expression_, accumulators_, TypeList<Output_, Others...>, packed_output_,
                     Operands...> {
  using Expression = Expression_;
  using Output = Output_;  ///< Of the first result.
  static constexpr bool has_half_outputs = (is_half<Output> && ... && is_half<Others>);
  static constexpr int accumulators = accumulators_;
  static constexpr bool packed_output = packed_output_;
  static constexpr int result_count = Expression::result_count;
  static constexpr bool has_columnwise_operands = (Operands::is_same_in_each_row && ...);
  static constexpr int view_count = result_count + sizeof...(Operands);

  /// The expression's values for `count` columns of a row. Its inputs are the accumulators, then
  /// the operands.
  template <int count>
  struct Columns {
    Scalar inputs[Expression::input_count][count];
    Scalar results[result_count][count];

    template <class Index, int axes>
    TILE_DEVICE void load(const View* views, const ResultMatrix<Index, axes>& matrix, Index row,
                          Index column) {
      [[maybe_unused]] int i = 0;
      ((Operands::load(inputs[accumulators + i], views[result_count + i], matrix, row, column),
        ++i),
       ...);
    }

    TILE_DEVICE void apply() {
#pragma unroll
      for (int i = 0; i < count; ++i) {
        Scalar in[Expression::input_count];
        Scalar out[result_count];
#pragma unroll
        for (int input = 0; input < Expression::input_count; ++input) in[input] = inputs[input][i];
        Expression::apply(in, out);
#pragma unroll
        for (int result = 0; result < result_count; ++result) results[result][i] = out[result];
      }
    }

    template <class Index, int axes>
    TILE_DEVICE void store(const View* views, const ResultMatrix<Index, axes>& matrix, Index row,
                           Index column) const {
      if (row >= matrix.m || column >= matrix.n) return;
      int result = 0;
      const auto store_next = [&]<class T>(T*) {
        const View& view = views[result];
        T* line = view.row_at<T>(matrix.batch, row);
        if constexpr (packed_output) {
          ScalarVector<T, count>::of(results[result]).store(line + column);
        } else {
#pragma unroll
          for (int i = 0; i < count; ++i) {
            if (column + i >= matrix.n) break;
            line[(column + i) * view.column_stride] = results[result][i].template as<T>();
          }
        }
        ++result;
      };
      (store_next(static_cast<Output*>(nullptr)), ..., store_next(static_cast<Others*>(nullptr)));
    }

    /// Calls `take(result, word)` with each pair of 16-bit results.
    TILE_DEVICE void pack(auto take) const {
      int result = 0;
      take(0, ScalarVector<Output, count>::of(results[0]).packed.words[0]);
      ((++result, take(result, ScalarVector<Others, count>::of(results[result]).packed.words[0])),
       ...);
    }
  };

  /// Prefetches a tile's epilogue operands to L2 during the main loop.
  template <int tile_m, int width, int threads>
  static TILE_DEVICE void prefetch(const View* views, const TiledResult& matrix, int first_row,
                                   int first_column, int thread) {
    constexpr int step = 32;
    constexpr int steps = ceil_div(width, step);
    if constexpr (sizeof...(Operands) > 0) {
      const int rows = min(tile_m, matrix.m - first_row);
#pragma unroll 1
      for (int item = thread; item < rows * steps; item += threads) {
        const int column = first_column + item % steps * step;
        if (column >= matrix.n) continue;
        int i = result_count;
        (Operands::prefetch(views[i++], matrix, first_row + item / steps, column), ...);
      }
    }
  }
};

/// The epilogue of a tile whose sums are in shared memory, as [tile_m][sums_pitch(tile_n)]. Under
/// split-k, the cluster's `blocks` share the work, and each adds the partial sums in rank order.
template <class E, int tile_m, int tile_n, int threads, bool clustered>
TILE_DEVICE void finish_sums(const float* sums, const View* views, const TiledResult& matrix,
                             int first_row, int first_column, int thread, int blocks = 1) {
  constexpr int width = tile_n / E::accumulators;
  constexpr int row_runs = width / 4;
  // Several runs of four columns at a time, so that their loads overlap.
  constexpr int together = max(min(tile_m * row_runs / threads / 2, E::view_count > 3 ? 1 : 4), 1);
  const int runs = min(tile_m, matrix.m - first_row) * row_runs;
  const int stride = threads * blocks;
#pragma unroll 1
  for (int first = thread; first < runs; first += together * stride) {
    typename E::template Columns<4> run[together];
    int row[together];
    int column[together];
#pragma unroll
    for (int r = 0; r < together; ++r) {
      // A run past the end repeats the first and is not stored.
      const int index = first + r * stride < runs ? first + r * stride : first;
      row[r] = index / row_runs;
      column[r] = index % row_runs * 4;
      run[r].load(views, matrix, first_row + row[r], first_column + column[r]);
    }
    const auto gather = [&](int block, bool adds) {
#pragma unroll
      for (int r = 0; r < together; ++r) {
#pragma unroll
        for (int part = 0; part < E::accumulators; ++part) {
          const float* from = sums + row[r] * sums_pitch(tile_n) + part * width + column[r];
          Vector<float, 4> values;
          if constexpr (clustered) {
            values = load_from_block(from, block);
          } else {
            values = *static_cast<const Vector<float, 4>*>(__builtin_assume_aligned(from, 16));
          }
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            float& sum = run[r].inputs[part][i].real;
            sum = adds ? sum + values[i] : values[i];
          }
        }
      }
    };
    gather(0, false);
#pragma unroll 1
    for (int block = 1; block < blocks; ++block) gather(block, true);
#pragma unroll
    for (int r = 0; r < together; ++r) {
      run[r].apply();
      if (first + r * stride < runs) {
        run[r].store(views, matrix, first_row + row[r], first_column + column[r]);
      }
    }
  }
}

}  // namespace tile::gemm
