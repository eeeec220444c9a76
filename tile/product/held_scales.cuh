// Float8 scales that each consumer loads for itself, when a is wgmma's left operand. A thread then
// needs only those of its own rows, and of a few blocks of columns. Copying them through the ring
// would take shared memory's bandwidth, which is what limits float8 wgmma.
//
// The four lanes that share a row each hold the scales of one of four steps, while those of the
// next four are loading.
#pragma once

#include "tile/product/main_loop.cuh"
#include "tile/scalar.cuh"

namespace tile::gemm {

/// The host has checked that an int holds any offset of a scale.
TILE_DEVICE int row_scale_offset(const Scales& scales, u32 row) {
  return scales.rows.divisor.quotient(row) * static_cast<int>(scales.view.row_stride);
}
/// For b's row `column` in the tile at `first`. Here and along k, the last scale repeats past the
/// edge.
template <TileConfig config>
TILE_DEVICE int column_scale_offset(const LoopInputs& in, int first, u32 column) {
  constexpr int width = config.columns();
  const int own = min<int>(first + column % width, in.grid.n - 1);
  return row_scale_offset(in.b.scales, column / width * in.grid.n + own);
}
TILE_DEVICE int depth_scale_offset(const Scales& scales, int k, int end) {
  return scales.k.divisor.quotient(min(k, end - 1)) * static_cast<int>(scales.view.column_stride);
}

/// The products of a's and b's scales that a thread needs for one line of k.
template <TileConfig config>
struct ScaleProducts {
  static constexpr bool reads_late = false;
  static constexpr int rows = 2 * config.waves;
  static constexpr int block_columns =
      config.b.scales_each_step ? config.b.rows_per_scale : config.tile_n;
  static constexpr int blocks = config.tile_n / block_columns;

  /// Which of a thread's rows a sum belongs to, and its column in the tile but for the lane's part.
  static TILE_DEVICE constexpr int row_of(int index) {
    return index / (config.tile_n / 2) * 2 + index / 2 % 2;
  }
  static TILE_DEVICE constexpr int column_of(int index) {
    return index % (config.tile_n / 2) / 4 * 8 + index % 2;
  }

  TILE_DEVICE float operator[](int index) const {
    return config.a.scales_each_step ? values[row_of(index)][column_of(index) / block_columns] : 1;
  }

  float values[rows][blocks];
};

/// A source of scales for Fp8Decoder, as RingScales documents.
template <class SA, class SB, TileConfig config_>
class HeldScales {
  using Products = ScaleProducts<config_>;
  static constexpr int lines = config_.stage_lines;
  static constexpr bool a_varies = config_.a.scales_each_step;
  static constexpr bool b_varies = config_.b.scales_each_step;
  static constexpr int rows = Products::rows;
  static constexpr int blocks = Products::blocks;
  static_assert(a_varies || !b_varies);

 public:
  static constexpr TileConfig config = config_;
  using Pipeline = StageBarriers<config_.stages>;

  TILE_DEVICE HeldScales(const LoopInputs& in, const TileOrigin& origin, int warp)
      : in_(&in),
        a_data_(in.a.scales.view.row_at<const SA>(origin.batch, 0)),
        b_data_(in.b.scales.view.row_at<const SB>(origin.batch, 0)),
        column_(origin.column),
        next_k_(origin.k + lane_index() % 4 * lines * scale_block) {
#pragma unroll
    for (int row = 0; row < rows; ++row) {
      const int own = origin.row + warp * 16 + lane_index() / 4 +
                      row / 2 * (config_.tile_m / config_.waves) + row % 2 * 8;
      a_offsets_[row] = row_scale_offset(in.a.scales, min(own, in.grid.m - 1));
    }
#pragma unroll
    for (int block = 0; block < blocks; ++block) {
      b_offsets_[block] = uniform(column_offset(block * Products::block_columns));
    }
    if constexpr (a_varies) request();
    if constexpr (!a_varies) prefetch_to_l2(a_data_ + a_offsets_[0]);
    if constexpr (!b_varies) {
      prefetch_to_l2(b_data_ + column_offset(lane_index() * config_.tile_n / warp_size));
    }
  }

  template <class Step>
  TILE_DEVICE void start(const Step&) {
    static_assert(!Step::swapped);
    prepare(3);
  }

  TILE_DEVICE void prepare(int step) {
    if (!a_varies || (step & 3) != 3) return;
#pragma unroll
    for (int i = 0; i < lines * rows * blocks; ++i) {
      const int line = i / blocks / rows;
      const int row = i / blocks % rows;
      held_[line].values[row][i % blocks] =
          a_[line][row][0].real * (b_varies ? b_[line][i % blocks][0].real : 1);
    }
    next_k_ += 4 * lines * scale_block;
    request();
  }

  template <class Step>
  TILE_DEVICE Products of(const Step& step, int line) const {
    Products products;
#pragma unroll
    for (int i = 0; a_varies && i < rows * blocks; ++i) {
      products.values[i / blocks][i % blocks] =
          __shfl_sync(all_lanes, held_[line].values[i / blocks][i % blocks], step.index & 3, 4);
    }
    return products;
  }

  template <class Step>
  TILE_DEVICE void release(const Step& step) const {
    step.release(step.at.stage);
  }

  /// Applies the scales that do not change along k.
  template <int count, class Step>
  TILE_DEVICE void finish(float (&sums)[count], const Step&) const {
    if constexpr (!b_varies) {
      constexpr int shared_by = config_.b.rows_per_scale;
      float of_rows[rows];
      float of_columns[config_.tile_n];
#pragma unroll
      for (int row = 0; row < rows; ++row) {
        of_rows[row] = a_varies ? 1 : load_scalar(a_data_ + a_offsets_[row]).real;
      }
#pragma unroll
      for (int column = 0; column < config_.tile_n; column += shared_by) {
        if (column % 8 >= 2) continue;
        const int own = shared_by == 1 ? column + fresh_lane_index() % 4 * 2 : column;
        of_columns[column] = load_scalar(b_data_ + column_offset(own)).real;
      }
#pragma unroll
      for (int i = 0; i < count; ++i) {
        sums[i] *= of_rows[Products::row_of(i)] *
                   of_columns[Products::column_of(i) / shared_by * shared_by];
      }
    }
  }

 private:
  TILE_DEVICE int column_offset(u32 column) const {
    return column_scale_offset<config_>(*in_, column_, column);
  }

  TILE_DEVICE void request() {
#pragma unroll
    for (int line = 0; line < lines; ++line) {
      const auto along_k = [&](const Scales& scales) -> int {
        return depth_scale_offset(scales, next_k_ + line * scale_block, in_->grid.k);
      };
#pragma unroll
      for (int row = 0; row < rows; ++row) {
        a_[line][row] =
            load_with_neighbours<1>(a_data_ + (a_offsets_[row] + along_k(in_->a.scales)));
      }
#pragma unroll
      for (int block = 0; b_varies && block < blocks; ++block) {
        b_[line][block] =
            load_with_neighbours<1>(b_data_ + (b_offsets_[block] + along_k(in_->b.scales)));
      }
    }
  }

  const LoopInputs* in_;
  const SA* a_data_;
  const SB* b_data_;
  int column_;
  int next_k_;
  int a_offsets_[rows];
  int b_offsets_[blocks];
  ScalarVector<SA, 1> a_[lines][rows];
  ScalarVector<SB, 1> b_[lines][blocks];
  Products held_[lines];
};

}  // namespace tile::gemm
