// Float8 block scales, where TMA brings those of a with each stage (row_scales.cuh). a is wgmma's
// left operand. Each of a warp's lanes holds b's scales for one step, while later ones are loading.
#pragma once

#include "tile/product/held_scales.cuh"
#include "tile/product/ring_scales.cuh"

namespace tile::gemm {

/// A source of scales for Fp8Decoder, as RingScales documents.
template <class SA, class SB, TileConfig config_>
class TmaScales {
  static constexpr int lines = config_.stage_lines;
  static constexpr int blocks = config_.tile_n / config_.b.rows_per_scale;
  /// The steps between two loads of b's scales. The lanes past them let a round of the ring end.
  static constexpr int window = warp_size - config_.stages;
  using Layout = ScaleProducts<config_>;

  /// A thread's scales for one line of k, not yet multiplied.
  struct Factors {
    static constexpr bool reads_late = false;

    TILE_DEVICE void defer_until(float sum) {
#pragma unroll
      for (float& scale : of_blocks) scale = only_after(sum, scale);
    }
    TILE_DEVICE float operator[](int index) const {
      return of_rows[Layout::row_of(index)] *
             of_blocks[Layout::column_of(index) / Layout::block_columns];
    }

    float of_rows[Layout::rows];
    float of_blocks[blocks];
  };

 public:
  static constexpr TileConfig config = config_;
  using Pipeline = RowScalePipeline<config_>;

  TILE_DEVICE TmaScales(const LoopInputs& in, const TileOrigin& origin, int warp)
      : in_(&in),
        b_data_(in.b.scales.view.row_at<const SB>(origin.batch, 0)),
        next_k_(uniform(origin.k)),
        shift_(sizeof(float) *
               uniform(Pipeline::index_of(in.a.scales, origin.row, origin.k / scale_block))),
        warp_(warp) {
#pragma unroll
    for (int block = 0; block < blocks; ++block) {
      b_offsets_[block] = uniform(
          column_scale_offset<config_>(in, origin.column, block * config_.b.rows_per_scale));
    }
    request();
  }

  template <class Step>
  TILE_DEVICE void start(const Step& step) {
    static_assert(!Step::swapped);
    const int lane = fresh_lane_index();
    // The shuffle changes nothing, but keeps ptxas from recomputing the address in each step.
    first_ = __shfl_sync(
        all_lanes, shared_address(step.pipeline.boxes[0][0][0] + warp_ * 16 + lane / 4), lane);
    lane_ = window;
  }

  /// Returns how many steps the held scales now serve: at least a round of the ring.
  TILE_DEVICE int renew() {
    if (lane_ >= window) {
      lane_ -= window;
#pragma unroll
      for (int i = 0; i < lines * blocks; ++i) held_[i] = loading_[i][0].real;
      next_k_ += window * lines * scale_block;
      request();
    }
    return warp_size - lane_;
  }
  TILE_DEVICE void prepare(int /*step*/) {}

  /// Called once for each step, in order, when its stage is full.
  TILE_DEVICE void read(u32 stage) {
    constexpr u32 pitch = sizeof(typename Pipeline::Box);
#pragma unroll
    for (int line = 0; line < lines; ++line) {
      const u32 box = first_ + shift_ % 16 + (stage * lines + line) * config_.waves * pitch;
      shift_ += sizeof(float) * static_cast<u32>(in_->a.scales.view.column_stride);
#pragma unroll
      for (int block = 0; block < blocks; ++block) {
        factors_[line].of_blocks[block] =
            __shfl_sync(all_lanes, held_[line * blocks + block], lane_);
      }
#pragma unroll
      for (int row = 0; row < Layout::rows; ++row) {
        const u32 address = box + row / 2 * pitch + row % 2 * 8 * sizeof(float);
        asm volatile("ld.shared.f32 %0, [%1];"
                     : "=f"(factors_[line].of_rows[row])
                     : "r"(address)
                     : "memory");
      }
    }
    ++lane_;
  }
  template <class Step>
  TILE_DEVICE Factors of(const Step&, int line) const {
    return factors_[line];
  }

  template <class Step>
  TILE_DEVICE void release(const Step& step) const {
    __syncwarp();
    step.release(step.at.stage);
  }

  template <int count, class Step>
  TILE_DEVICE void finish(float (&)[count], const Step&) const {}

 private:
  TILE_DEVICE void request() {
#pragma unroll
    for (int i = 0; i < lines * blocks; ++i) {
      const int along_k = depth_scale_offset(
          in_->b.scales, next_k_ + (fresh_lane_index() * lines + i / blocks) * scale_block,
          in_->grid.k);
      loading_[i] = load_with_neighbours<1>(b_data_ + (b_offsets_[i % blocks] + along_k));
    }
  }

  const LoopInputs* in_;
  const SB* b_data_;
  int next_k_;
  u32 shift_;  ///< In bytes, of which only the remainder by 16 counts.
  int warp_;
  u32 first_;  ///< The address of this thread's first scale, in the first box.
  int lane_;   ///< The lane that holds this step's scales of b.
  int b_offsets_[blocks];
  ScalarVector<SB, 1> loading_[lines * blocks];
  float held_[lines * blocks];
  Factors factors_[lines];
};

}  // namespace tile::gemm
