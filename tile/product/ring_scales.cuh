// Float8 scales that go through the pipeline's stages with the tiles. They suit any blocks, and a
// scale for each column of wgmma's result, which registers could not hold.
//
// Each lane copies one at a time, so any layout works. They have their own producer warps, as one
// warp cannot keep up with both.
#pragma once

#include "tile/fp8_codes.cuh"
#include "tile/product/main_loop.cuh"

namespace tile::gemm {

/// The scales of one input's tile, in shared memory.
template <TileConfig config, InputLayout layout, int rows>
struct alignas(16) StagedScales {
  static constexpr int rows_per_scale = layout.rows_per_scale;
  static constexpr bool each_step = layout.scales_each_step;
  static constexpr int lines = config.stage_lines;
  static constexpr int count = rows / rows_per_scale;  ///< Scales for each line of k.

  TILE_DEVICE float* at(u32 stage, int line) {
    return values + (each_step ? (stage * lines + line) * count : 0);
  }

  float values[config.scale_floats(layout, rows)];
};

/// One warp's loader of the scales for a TileLoader's rows. Rows past the edge repeat the last.
template <class S, class Staged, int parts>
class ScaleLoader {
 public:
  /// Scales of another type must pass through a register to become floats.
  static constexpr bool is_async = is_same<S, float>;

  /// `k` is the product's whole depth. `scales` must outlive the loader.
  TILE_DEVICE ScaleLoader(const Scales& scales, const Batch& batch, int first_row, int part_rows,
                          int k, Staged& staged)
      : staged_(staged),
        scales_(scales),
        data_(scales.view.row_at<const S>(batch, 0)),
        first_row_(first_row),
        part_rows_(part_rows),
        last_k_(k - 1),
        lane_(lane_index()) {
    if constexpr (Staged::each_step) {
#pragma unroll
      for (int i = 0; i < count; ++i) offsets_[i] = offset_of(lane_ + i * warp_size);
    }
  }

  /// Starts copying the scales at `k` into a free stage. Each lane must arrive after its copies.
  TILE_DEVICE void load(u32 stage, int k, bool is_last) const {
    if constexpr (Staged::each_step) {
      load_blocks(stage, k);
    } else if (is_last) {
#pragma unroll(is_async ? 1 : 4)
      for (int index = lane_; index < Staged::count; index += warp_size) {
        fp8::copy_scale(staged_.at(0, 0) + index, data_ + offset_of(index));
      }
    }
  }

 private:
  static constexpr int count = ceil_div(Staged::count, warp_size);

  TILE_DEVICE int offset_of(u32 index) const {
    constexpr int run = Staged::count / parts;
    const int row = min<int>(first_row_ + index % run * Staged::rows_per_scale, part_rows_ - 1);
    return static_cast<int>(scales_.rows.divisor.quotient(index / run * part_rows_ + row)) *
           static_cast<int>(scales_.view.row_stride);
  }

  TILE_DEVICE void load_blocks(u32 stage, int k) const {
#pragma unroll
    for (int line = 0; line < Staged::lines; ++line) {
      const int block =
          scales_.k.divisor.quotient(line == 0 ? k : min(k + line * scale_block, last_k_));
      const int along_k = block * static_cast<int>(scales_.view.column_stride);
#pragma unroll
      for (int i = 0; i < count; ++i) {
        if ((i + 1) * warp_size <= Staged::count || lane_ + i * warp_size < Staged::count) {
          fp8::copy_scale(staged_.at(stage, line) + lane_ + i * warp_size,
                          data_ + (along_k + offsets_[i]));
        }
      }
    }
  }

  Staged& staged_;
  const Scales& scales_;
  const S* data_;
  int first_row_;
  int part_rows_;
  int last_k_;
  int lane_;
  int offsets_[count];
};

/// `scale`, with a fake dependency on `sum`. Otherwise ptxas schedules the products of scales
/// between the wgmma instructions, whose issue then waits on shared memory.
TILE_DEVICE float only_after(float sum, float scale) {
  const u32 zero = gridDim.z - 1;  // ptxas cannot tell.
  return __uint_as_float(__float_as_uint(scale) | (__float_as_uint(sum) & zero));
}

/// The scales that one thread needs for one line of k: for its two rows, and for the columns. With
/// `each_step` it takes the operands whose scales vary along k, and otherwise the others.
template <class Left, class Right, bool each_step>
class ThreadScales {
 public:
  static constexpr bool has_left = Left::each_step == each_step;
  static constexpr bool has_right = Right::each_step == each_step;
  static constexpr bool has_any = has_left || has_right;
  /// Per-column scales do not fit in registers, so the stage is held while they are applied.
  static constexpr bool reads_late = has_right && Right::rows_per_scale == 1;

  ThreadScales() = default;
  TILE_DEVICE ThreadScales(Left& left, Right& right, u32 stage, int line, int own_row)
      : right_(right.at(stage, line)) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      rows_[i] = has_left ? left.at(stage, line)[(own_row + 8 * i) / Left::rows_per_scale] : 1;
    }
#pragma unroll
    for (int i = 0; i < held; ++i) columns_[i] = has_right && !reads_late ? right_[i] : 1;
  }

  TILE_DEVICE void defer_until(float sum) {
    if constexpr (has_left && has_right) {
#pragma unroll
      for (float& row : rows_) row = only_after(sum, row);
    }
  }

  /// The combined scale for sums[index].
  TILE_DEVICE float operator[](int index) const {
    const int column = index / 4 * 8;
    const float row = rows_[index / 2 % 2];
    if constexpr (reads_late) {
      const auto* pair = static_cast<const float*>(
          __builtin_assume_aligned(right_ + column + threadIdx.x % 4 * 2, 8));
      return row * pair[index % 2];
    } else {
      return row * columns_[has_right ? column / Right::rows_per_scale : 0];
    }
  }

 private:
  static constexpr int held = has_right && !reads_late ? Right::count : 1;

  const float* right_;
  float rows_[2];
  float columns_[held];
};

/// A source of scales for Fp8Decoder. SA and SB are the elements of those of a and b.
template <class SA, class SB, TileConfig config_>
class RingScales {
  using AScales = StagedScales<config_, config_.a, config_.tile_m>;
  using BScales = StagedScales<config_, config_.b, config_.tile_n>;

 public:
  static constexpr TileConfig config = config_;
  using AScaleLoader = ScaleLoader<SA, AScales, 1>;
  using BScaleLoader = ScaleLoader<SB, BScales, config_.parts>;
  struct Pipeline : ThreadStageBarriers<config_.stages> {
    AScales a;
    BScales b;
  };

  TILE_DEVICE RingScales(const LoopInputs&, const TileOrigin&, int /*warp*/) {}

  template <class Step>
  TILE_DEVICE void start(const Step& step) {
    // The shuffle changes nothing, but keeps ptxas from recomputing the row in each step.
    own_row_ = __shfl_sync(
        all_lanes, step.row + threadIdx.x % warpgroup_size / warp_size * 16 + lane_index() / 4,
        lane_index());
  }
  /// Called in each step, while its first wgmma runs.
  TILE_DEVICE void prepare(int /*step*/) {}

  /// The scales of one line of this step, by the index of a sum.
  template <bool each_step = true, class Step>
  TILE_DEVICE auto of(const Step& step, int line) const {
    const u32 stage = each_step ? step.at.stage : step.previous;
    if constexpr (Step::swapped) {
      return ThreadScales<BScales, AScales, each_step>(step.pipeline.b, step.pipeline.a, stage,
                                                       line, own_row_);
    } else {
      return ThreadScales<AScales, BScales, each_step>(step.pipeline.a, step.pipeline.b, stage,
                                                       line, own_row_);
    }
  }

  template <class Step>
  TILE_DEVICE void release(const Step& step) const {
    __syncwarp();
    if (has_final_scales && step.left == 1) return;
    if constexpr (AScales::each_step || BScales::each_step) {
      step.release(PerThreadRelease{step.at.stage});
    } else {
      step.release(step.at.stage);
    }
  }

  /// Scales that do not change along k come with the last stage, which is still held.
  template <int count, class Step>
  TILE_DEVICE void finish(float (&sums)[count], const Step& step) const {
    if constexpr (has_final_scales) {
      const auto scales = of<false>(step, 0);
#pragma unroll
      for (int i = 0; i < count; ++i) sums[i] *= scales[i];
      __syncwarp();
      step.release(PerThreadRelease{step.previous});
    }
  }

 private:
  static constexpr bool has_final_scales = !AScales::each_step || !BScales::each_step;

  int own_row_;  ///< The first of this thread's two rows of wgmma's left operand.
};

}  // namespace tile::gemm
