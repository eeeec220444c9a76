// The main loop's decoder for float8 inputs with scales. Both inputs are k-major.
//
// A line of a tile is 128 of k, which is one scale block. Tensor cores keep only about 14 bits of a
// float8 sum, so each line has its own accumulator, which is then scaled and added to the float32
// totals (promotion). While one warpgroup does that, another uses the tensor cores.
//
// The scales go through the pipeline's stages with the tiles. Each lane copies one at a time, so
// any layout works. They have their own producer warps, as one warp cannot keep up with both.
#pragma once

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
template <class Staged, int parts>
class ScaleLoader {
 public:
  /// `k` is the product's whole depth. `scales` must outlive the loader.
  TILE_DEVICE ScaleLoader(const Scales& scales, const Batch& batch, int first_row, int part_rows,
                          int k, Staged& staged)
      : staged_(staged),
        scales_(scales),
        data_(scales.view.row_at<const float>(batch, 0)),
        first_row_(first_row),
        part_rows_(part_rows),
        last_block_((k - 1) / scale_block),
        lane_(lane_index()) {
    if constexpr (Staged::each_step) {
#pragma unroll
      for (int i = 0; i < count; ++i) offsets_[i] = offset_of(lane_ + i * warp_size);
    }
  }

  /// Starts copying the scales at `k` into a free stage. Each lane must arrive after its copies.
  TILE_DEVICE void load(u32 stage, int k, bool is_last) const {
    if constexpr (Staged::each_step) {
      load_blocks(stage, static_cast<u32>(k) / scale_block);
    } else if (is_last) {
#pragma unroll 1
      for (int index = lane_; index < Staged::count; index += warp_size) {
        copy_word_async(staged_.at(0, 0) + index, data_ + offset_of(index));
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

  TILE_DEVICE void load_blocks(u32 stage, int first_block) const {
#pragma unroll
    for (int line = 0; line < Staged::lines; ++line) {
      const int block = line == 0 ? first_block : min(first_block + line, last_block_);
      const int along_k = block * static_cast<int>(scales_.view.column_stride);
#pragma unroll
      for (int i = 0; i < count; ++i) {
        if ((i + 1) * warp_size <= Staged::count || lane_ + i * warp_size < Staged::count) {
          copy_word_async(staged_.at(stage, line) + lane_ + i * warp_size,
                          data_ + (along_k + offsets_[i]));
        }
      }
    }
  }

  Staged& staged_;
  const Scales& scales_;
  const float* data_;
  int first_row_;
  int part_rows_;
  int last_block_;
  int lane_;
  int offsets_[count];
};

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

  /// Gives the scales a fake dependency on `sum`. Otherwise ptxas schedules their products between
  /// the wgmma instructions, whose issue then waits on shared memory.
  TILE_DEVICE void defer_until(float sum, u32 zero) {
    if constexpr (has_left && has_right) {
#pragma unroll
      for (float& row : rows_) {
        row = __uint_as_float(__float_as_uint(row) | (__float_as_uint(sum) & zero));
      }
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

template <TileConfig config_>
class Fp8Decoder : public DenseDecoder<float8_e4m3fn, config_> {
  using AScales = StagedScales<config_, config_.a, config_.tile_m>;
  using BScales = StagedScales<config_, config_.b, config_.tile_n>;
  static constexpr int lines = config_.stage_lines;

  /// The widest tiles have registers for only half of a line's partial sums, so they halve n.
  static TILE_DEVICE constexpr int pieces_for(int count) {
    return count > 96 || (count == 96 && lines == 1) ? 2 : 1;
  }
  /// If two pieces' partial sums fit in registers, one's wgmma overlaps the other's promotion.
  static TILE_DEVICE constexpr int in_flight_for(int count) {
    return lines * pieces_for(count) > 1 && count + 2 * count / pieces_for(count) <= 192 ? 2 : 1;
  }

 public:
  using DenseDecoder<float8_e4m3fn, config_>::DenseDecoder;
  using AScaleLoader = ScaleLoader<AScales, 1>;
  using BScaleLoader = ScaleLoader<BScales, config_.parts>;
  struct Pipeline : ThreadStageBarriers<config_.stages> {
    AScales a;
    BScales b;
  };

  /// With one piece in flight, any work between two steps idles the tensor cores. So the wait for
  /// the next stage overlaps the last piece's wgmma.
  static TILE_DEVICE constexpr bool waits_ahead(int count) {
    return lines * pieces_for(count) > 1 && in_flight_for(count) == 1;
  }

  template <int count, class Step>
  TILE_DEVICE void start(float (&sums)[count], const Step& step) {
    // The shuffle changes nothing, but keeps ptxas from recomputing the row in each step.
    own_row_ = __shfl_sync(
        all_lanes, step.row + threadIdx.x % warpgroup_size / warp_size * 16 + lane_index() / 4,
        lane_index());
#pragma unroll
    for (float& sum : sums) sum = 0;
    zero_ = gridDim.z - 1;
  }

  template <int count, class Stage, class Step>
  TILE_DEVICE void multiply(float (&sums)[count], const Stage& stage, const Step& step) {
    using StepScales = decltype(scales_of<true>(step, 0, 0));
    constexpr int pieces = pieces_for(count);
    constexpr int piece = count / pieces;
    constexpr int units = lines * pieces;
    constexpr int in_flight = in_flight_for(count);
    auto next = step.at;
    next.advance();
    const auto release = [&] {
      __syncwarp();
      if (has_final_scales && step.left == 1) return;
      if constexpr (StepScales::has_any) {
        step.release(PerThreadRelease{step.at.stage});
      } else {
        step.release(step.at.stage);
      }
    };
    float partial[in_flight][piece];
    const auto issue = [&](int unit) {
      auto& into = partial[unit % in_flight];
      const int line = unit / pieces;
      pin_registers(into);
      wgmma_begin();
      const RowsFrom right(either<Step::swapped>(stage.a, stage.b)[line],
                           2 * piece * (unit % pieces));
      multiply_by_warpgroup(into, either<Step::swapped>(stage.b, stage.a)[line], step.row, right,
                            false);
      wgmma_commit();
    };
#pragma unroll
    for (int unit = 0; unit < in_flight; ++unit) issue(unit);
    StepScales scales[lines];
#pragma unroll
    for (int line = 0; line < lines; ++line) {
      scales[line] = scales_of<true>(step, step.at.stage, line);
    }
#pragma unroll
    for (int unit = 0; unit < units; ++unit) {
      auto& done = partial[unit % in_flight];
      if (waits_ahead(count) && unit + 1 == units && step.left > 1) step.pipeline.wait(next);
      unit + 1 < units ? wgmma_wait<in_flight - 1>() : wgmma_wait<0>();
      if (!StepScales::reads_late && unit + 1 == units) release();
      pin_registers(done);
      if (unit % pieces == 0) scales[unit / pieces].defer_until(done[0], zero_);
#pragma unroll
      for (int i = 0; i < piece; ++i) {
        const int index = unit % pieces * piece + i;
        sums[index] = fmaf(done[i], scales[unit / pieces][index], sums[index]);
      }
      if (unit + in_flight < units) issue(unit + in_flight);
    }
    if (StepScales::reads_late) release();
  }

  /// Scales that do not change along k come with the last stage, which is still held.
  template <int count, class Step>
  TILE_DEVICE void finish(float (&sums)[count], const Step& step) {
    if constexpr (has_final_scales) {
      const auto scales = scales_of<false>(step, step.previous, 0);
#pragma unroll
      for (int i = 0; i < count; ++i) sums[i] *= scales[i];
      __syncwarp();
      step.release(PerThreadRelease{step.previous});
    }
  }

 private:
  static constexpr bool has_final_scales = !AScales::each_step || !BScales::each_step;

  template <bool each_step, class Step>
  TILE_DEVICE auto scales_of(const Step& step, u32 stage, int line) const {
    if constexpr (Step::swapped) {
      return ThreadScales<BScales, AScales, each_step>(step.pipeline.b, step.pipeline.a, stage,
                                                       line, own_row_);
    } else {
      return ThreadScales<AScales, BScales, each_step>(step.pipeline.a, step.pipeline.b, stage,
                                                       line, own_row_);
    }
  }

  int own_row_;  ///< The first of this thread's two rows of wgmma's left operand.
  u32 zero_;     ///< Zero, but ptxas cannot tell.
};

}  // namespace tile::gemm
