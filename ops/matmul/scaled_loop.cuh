// The main loop for float8 inputs with scales.
//
// A line of a tile is 128 of k, which is one block of scales. Tensor cores keep only about 14 bits
// of a float8 sum, so each line is multiplied into sums of its own, which are then scaled and added
// to the float32 totals. While one warpgroup does that, another has the tensor cores.
//
// The scales travel through the ring as the tiles do. They are copied one number a lane, so any
// layout serves, and by warps of their own, as a warp that did both could not keep up.
#pragma once

#include "ops/matmul/hopper_loop.cuh"

namespace opkiln::matmul {

/// The scales of one input's tile, in shared memory.
template <int rows, Design design, ScaleForm form_>
struct alignas(16) StagedScales {
  static constexpr ScaleForm form = form_;
  static constexpr int count = rows / form.run;

  TILE_DEVICE float* at(u32 stage, int line) {
    return values + (form.each_step ? (stage * design.stage_tiles + line) * count : 0);
  }

  float values[form.floats(rows, design)];
};

/// One warp's share of the copies of a tile's scales. Its rows are those of a Feed, from
/// `first_row` in each of `parts` parts, and a row past the edge takes the last one's scale.
template <class Staged, int lines, int parts, int feeders>
class ScaleFeed {
 public:
  /// The product is `k` deep. `scales` must outlive this.
  TILE_DEVICE ScaleFeed(const Scales& scales, const TileGrid::Place& place, int first_row,
                        int part_rows, int k, int feeder, Staged& staged)
      : staged_(staged),
        scales_(scales),
        data_(scales.view.at<const float>(place.batch, 0)),
        first_row_(first_row),
        part_rows_(part_rows),
        last_block_((k - 1) / scale_block),
        first_(feeder * tile::warp_size + tile::lane_index()) {
    if constexpr (each_step) {
#pragma unroll
      for (int i = 0; i < count; ++i) offsets_[i] = offset_of(first_ + i * lanes);
    }
  }

  /// By the whole warp, into a free stage at depth `k`. Each lane then arrives after its copies.
  TILE_DEVICE void load(u32 stage, int k, bool is_last) const {
    if (each_step || is_last) {
      each_step ? load_blocks(stage, static_cast<u32>(k) / scale_block) : load_only_block();
    }
  }

 private:
  static constexpr bool each_step = Staged::form.each_step;
  static constexpr int lanes = feeders * tile::warp_size;
  static constexpr int count = tile::ceil_div(Staged::count, lanes);

  TILE_DEVICE int offset_of(u32 index) const {
    constexpr int run = Staged::count / parts;
    const int row = tile::min<int>(first_row_ + index % run * Staged::form.run, part_rows_ - 1);
    return static_cast<int>((index / run * part_rows_ + row) >> scales_.row_shift) *
           static_cast<int>(scales_.view.row_stride);
  }

  TILE_DEVICE void load_blocks(u32 stage, int first_block) const {
#pragma unroll
    for (int line = 0; line < lines; ++line) {
      const int block = line == 0 ? first_block : tile::min(first_block + line, last_block_);
      const int along_k = block * static_cast<int>(scales_.view.column_stride);
#pragma unroll
      for (int i = 0; i < count; ++i) {
        if ((i + 1) * lanes <= Staged::count || first_ + i * lanes < Staged::count) {
          tile::copy_word_async(staged_.at(stage, line) + first_ + i * lanes,
                                data_ + (along_k + offsets_[i]));
        }
      }
    }
  }
  TILE_DEVICE void load_only_block() const {
#pragma unroll 1
    for (int index = first_; index < Staged::count; index += lanes) {
      tile::copy_word_async(staged_.at(0, 0) + index, data_ + offset_of(index));
    }
  }

  Staged& staged_;
  const Scales& scales_;
  const float* data_;
  int first_row_;
  int part_rows_;
  int last_block_;
  int first_;
  int offsets_[count];
};

/// As a HopperLoop, but always with four producer warps. Both inputs are k-major.
template <Design design_, int a_box_rows, int b_box_rows, ScaleForm a_form, ScaleForm b_form>
struct ScaledLoop : HopperLoop<tile::float8_e4m3fn, design_, true, a_box_rows, true, b_box_rows> {
  using Base = HopperLoop<tile::float8_e4m3fn, design_, true, a_box_rows, true, b_box_rows>;
  using Base::design;
  using typename Base::Cursor;
  using typename Base::Stage;
  using AScales = StagedScales<design_.tile_m, design_, a_form>;
  using BScales = StagedScales<design_.tile_n, design_, b_form>;
  template <int feeders>
  using AScaleFeed = ScaleFeed<AScales, design_.stage_tiles, 1, feeders>;
  template <int parts, int feeders>
  using BScaleFeed = ScaleFeed<BScales, design_.stage_tiles, parts, feeders>;

  struct Pipeline : tile::ThreadStageBarriers<design_.stages> {
    AScales a;
    BScales b;
  };

  /// Two threads that load tiles, and every lane that copies scales.
  static TILE_DEVICE constexpr int arrivals(int /*feeders*/) { return 2 + (2 * tile::warp_size); }
  /// The first two warps load tiles, by one thread each. The other two copy scales.
  static TILE_DEVICE bool produces(int warp) { return warp >= 2 || tile::elect_lane(); }

  template <int accumulators, int feeders>
  static TILE_DEVICE void produce(const HopperInputs& in, int warp, const TileGrid::Place& place,
                                  int first_k, int steps, bool is_first_tile, Stage* ring,
                                  Pipeline& pipeline, Cursor& at) {
    const auto copy = [&](const auto& scales, bool is_constant) {
      if (is_first_tile && !is_constant) tile::wait_for_predecessor();
      int k = first_k;
#pragma unroll 1
      for (int left = steps; left > 0; --left, at.advance(), k += Base::step_depth) {
        pipeline.wait_until_free(at);
        scales.load(at.stage, k, left == 1);
        pipeline.full(at.stage).arrive_after_copies();
      }
    };
    if (warp < 2) {
      Base::template produce<accumulators, 1, feeders == 2>(in, warp, place, first_k, steps,
                                                            is_first_tile, ring, pipeline, at);
    } else if (warp == 2) {
      copy(BScaleFeed<accumulators, 1>(in.b_scales, place,
                                       place.tile_n * (design.tile_n / accumulators), in.grid.n,
                                       in.grid.k, 0, pipeline.b),
           in.constant_b);
    } else {
      copy(AScaleFeed<1>(in.a_scales, place, place.tile_m * design.tile_m, in.grid.m, in.grid.k, 0,
                         pipeline.a),
           false);
    }
  }

  /// As HopperLoop's, with the scales applied. It never overlaps stages.
  template <bool swapped, bool /*overlaps*/, int count, class Release>
  static TILE_DEVICE void consume(float (&sums)[count], int row, int steps, const Stage* ring,
                                  Pipeline& pipeline, Cursor& at, Release release) {
    if constexpr (swapped) {
      multiply(sums, row, steps, ring, &Stage::b, pipeline.b, &Stage::a, pipeline.a, pipeline, at,
               release);
    } else {
      multiply(sums, row, steps, ring, &Stage::a, pipeline.a, &Stage::b, pipeline.b, pipeline, at,
               release);
    }
  }

 private:
  /// The scales that one thread needs for one line: those of its two rows, and of the columns.
  /// With `each_step` they are the ones that change along k, and otherwise the rest.
  template <class Left, class Right, bool each_step>
  class Factors {
   public:
    static constexpr bool has_left = Left::form.each_step == each_step;
    static constexpr bool has_right = Right::form.each_step == each_step;
    /// The stage has to be held while they are applied.
    static constexpr bool reads_late = has_right && Right::form.run == 1;

    TILE_DEVICE Factors() = default;
    TILE_DEVICE Factors(Left& left, Right& right, u32 stage, int line, int own_row)
        : right_(right.at(stage, line)) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        rows_[i] = has_left ? left.at(stage, line)[(own_row + 8 * i) / Left::form.run] : 1;
      }
#pragma unroll
      for (int i = 0; i < runs; ++i) runs_[i] = has_right && !reads_late ? right_[i] : 1;
    }

    /// Makes the factors depend on `sum`, without changing them. Otherwise ptxas works them out
    /// between the wgmma, whose issue then waits on shared memory.
    TILE_DEVICE void defer_until(float sum, u32 zero) {
      if constexpr (has_left && has_right) {
#pragma unroll
        for (float& row : rows_) {
          row = __uint_as_float(__float_as_uint(row) | (__float_as_uint(sum) & zero));
        }
      }
    }

    /// Of sums[index].
    TILE_DEVICE float operator[](int index) const {
      const int column = index / 4 * 8;
      const float row = rows_[index / 2 % 2];
      if constexpr (reads_late) {
        const auto* pair = static_cast<const float*>(
            __builtin_assume_aligned(right_ + column + threadIdx.x % 4 * 2, 8));
        return row * pair[index % 2];
      } else {
        return row * runs_[has_right ? column / Right::form.run : 0];
      }
    }

   private:
    static constexpr int runs = has_right && !reads_late ? Right::count : 1;

    const float* right_;
    float rows_[2];
    float runs_[runs];
  };

  template <int count, class LeftTiles, class Left, class RightTiles, class Right, class Release>
  static TILE_DEVICE void multiply(float (&sums)[count], int row, int steps, const Stage* ring,
                                   LeftTiles left_tiles, Left& left, RightTiles right_tiles,
                                   Right& right, Pipeline& pipeline, Cursor& at, Release release) {
    using StepFactors = Factors<Left, Right, true>;
    using FinalFactors = Factors<Left, Right, false>;
    constexpr bool has_final = FinalFactors::has_left || FinalFactors::has_right;
    constexpr int lines = design.stage_tiles;
    // The widest tiles leave registers for only half of a line's sums. Where two sets fit, one is
    // made while the other is added.
    constexpr int pieces = count > 96 || (count == 96 && lines == 1) ? 2 : 1;
    constexpr int piece = count / pieces;
    constexpr int units = lines * pieces;
    constexpr int in_flight = units > 1 && count + 2 * piece <= 192 ? 2 : 1;
    // With one set, all that lies between two steps idles the tensor cores. So the wait for the
    // next stage is made while the last piece is multiplied.
    constexpr bool waits_ahead = units > 1 && in_flight == 1;
    // The shuffle changes nothing, but keeps ptxas from working this out again in each step.
    const int own_row = __shfl_sync(
        tile::all_lanes,
        row + threadIdx.x % tile::warpgroup_size / tile::warp_size * 16 + tile::lane_index() / 4,
        tile::lane_index());
#pragma unroll
    for (float& sum : sums) sum = 0;

    const u32 zero = gridDim.z - 1;  // One that ptxas cannot see through.
    u32 last_stage = 0;
    if (waits_ahead) pipeline.wait(at);
#pragma unroll 1
    for (int left_steps = steps; left_steps > 0; --left_steps, at.advance()) {
      if (!waits_ahead) pipeline.wait(at);
      Cursor next = at;
      next.advance();
      const Stage& stage = ring[at.stage];
      const auto finish_stage = [&] {
        __syncwarp();
        if (has_final && left_steps == 1) return;
        if constexpr (StepFactors::has_left || StepFactors::has_right) {
          release(tile::ReadStage{at.stage});
        } else {
          release(at.stage);
        }
      };
      float partial[in_flight][piece];
      const auto issue = [&](int unit) {
        auto& into = partial[unit % in_flight];
        const int line = unit / pieces;
        tile::pin_registers(into);
        tile::wgmma_begin();
        const tile::RowsFrom others((stage.*right_tiles)[line], 2 * piece * (unit % pieces));
        tile::multiply_by_warpgroup(into, (stage.*left_tiles)[line], row, others, false);
        tile::wgmma_commit();
      };
#pragma unroll
      for (int unit = 0; unit < in_flight; ++unit) issue(unit);
      StepFactors factors[lines];
#pragma unroll
      for (int line = 0; line < lines; ++line) {
        factors[line] = StepFactors(left, right, at.stage, line, own_row);
      }
#pragma unroll
      for (int unit = 0; unit < units; ++unit) {
        if (waits_ahead && unit + 1 == units && left_steps > 1) pipeline.wait(next);
        unit + 1 < units ? tile::wgmma_wait<in_flight - 1>() : tile::wgmma_wait<0>();
        if (!StepFactors::reads_late && unit + 1 == units) finish_stage();
        tile::pin_registers(partial[unit % in_flight]);
        if (unit % pieces == 0)
          factors[unit / pieces].defer_until(partial[unit % in_flight][0], zero);
#pragma unroll
        for (int i = 0; i < piece; ++i) {
          const int index = unit % pieces * piece + i;
          sums[index] =
              fmaf(partial[unit % in_flight][i], factors[unit / pieces][index], sums[index]);
        }
        if (unit + in_flight < units) issue(unit + in_flight);
      }
      if (StepFactors::reads_late) finish_stage();
      last_stage = at.stage;
    }

    if constexpr (has_final) {
      const FinalFactors factors(left, right, last_stage, 0, own_row);
#pragma unroll
      for (int i = 0; i < count; ++i) sums[i] *= factors[i];
      __syncwarp();
      release(tile::ReadStage{last_stage});
    }
  }
};

}  // namespace opkiln::matmul
