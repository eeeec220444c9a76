// The main loop's decoder for int4 codes with a scale and a zero for each group along k.
//
// Each warp dequantises one slab (see int4_layout.cuh) into registers, which wgmma takes as its
// left operand. So the operands are always swapped: a is the right one, in shared memory.
#pragma once

#include "tile/product/int4_codes.cuh"
#include "tile/product/main_loop.cuh"

namespace tile::gemm::int4 {

/// Loads the bricks of a stage: for each part, one box of its slabs. The map counts 32-bit words.
template <TileConfig config>
class BrickLoader {
 public:
  TILE_DEVICE BrickLoader(const TmaInput& input, const Batch& batch, int first_row, int part_rows,
                          int /*loader*/)
      : map_(input.whole),
        batch_(batch[0] * input.batch_steps[0]),
        first_slab_(static_cast<u32>(first_row) / slab_rows),
        part_slabs_(static_cast<u32>(part_rows) / slab_rows),
        once_(input.mode == LoadMode::once) {}

  TILE_DEVICE u32 bytes() const { return config.tile_n / slab_rows * brick_bytes; }
  TILE_DEVICE void read_once() { once_ = true; }
  /// Does nothing: a box spans several lines of k, so a single line cannot be prefetched.
  TILE_DEVICE void prefetch(int /*k*/) const {}

  template <int slabs, int lines>
  TILE_DEVICE void load(Brick (&bricks)[slabs][lines], int k, Barrier& barrier) const {
#pragma unroll
    for (int part = 0; part < config.parts; ++part) {
      void* to = bricks[part * slabs / config.parts];
      const Coordinates from{k * (brick_bytes / 4 / brick_columns),
                             part * part_slabs_ + first_slab_, batch_};
      once_ ? load_box_once(to, map_, from, barrier) : load_box(to, map_, from, barrier);
    }
  }

 private:
  const TensorMap& map_;
  int batch_;
  int first_slab_;
  int part_slabs_;
  bool once_;
};

/// T is the element of a, and S that of the scales and zeros. A stage is two bricks deep.
template <class T, class S, int group, TileConfig config_>
class Decoder : public DenseDecoder<T, config_> {
 public:
  using Weights = Brick[config_.tile_n / slab_rows][2];
  template <int loaders, bool may_multicast>
  using Loader = BrickLoader<config_>;

  TILE_DEVICE Decoder(const LoopInputs& in, const Batch& batch, int first_column, int first_k,
                      int warp)
      : DenseDecoder<T, config_>(in, batch, first_column, first_k, warp),
        in_(in),
        batch_{batch[0], batch[1]},
        warp_(warp),
        row_(warp / part_slabs * in.grid.n + first_column + warp % part_slabs * slab_rows +
             lane_index() / 4),
        group_(static_cast<u32>(first_k) / group + lane_index() % 4),
        last_row_(config_.parts * in.grid.n - 1),
        last_group_(in.grid.k / group - 1) {
    if (!in.constant_b) wait_for_predecessor();
    request_groups();
  }

  /// The four lanes that share a row each hold the Dequantizer of one of four groups. The scales
  /// and zero points of the next four groups are already loading.
  TILE_DEVICE void prepare(int step) {
    first_lane_ = step * step_groups % 4;
    if (first_lane_ == 0) {
      held_ = Dequantizer<T, S>::of({to_float(scales_[0]), to_float(scales_[1])},
                                    {to_float(zeros_[0]), to_float(zeros_[1])});
      group_ += 4;
      request_groups();
    }
    dequantize_ = held_.from_lane(first_lane_);
  }

  /// Each brick is decoded while the one before it is multiplied.
  template <int count, class Stage, class Step>
  TILE_DEVICE void multiply(float (&sums)[count], const Stage& stage, const Step& step) {
    static_assert(Step::swapped && config_.stage_lines == 2);
    const LaneCodes codes[2] = {stage.b[warp_][0].lanes[lane_index()],
                                stage.b[warp_][1].lanes[lane_index()]};
#pragma unroll
    for (int brick = 0; brick < 2; ++brick) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int k = brick * brick_columns + 16 * i;
        if (k > 0 && k % group == 0) dequantize_ = held_.from_lane(first_lane_ + k / group);
        weights_[brick][i] = dequantize_(codes[brick].words[i]);
        pin_registers(weights_[brick][i]);
      }
      wgmma_begin();
      multiply_by_warpgroup(sums, weights_[brick], stage.a[brick], brick > 0 || step.index > 0);
      wgmma_commit();
      wgmma_wait<1>();
      if (brick == 0 && step.index > 0) step.release(step.previous);
    }
  }

  template <int count, class Step>
  TILE_DEVICE void finish(float (&sums)[count], const Step& step) {
    wgmma_wait<0>();
    step.release(step.previous);
    pin_registers(sums);
  }

 private:
  static constexpr int part_slabs = config_.columns() / slab_rows;
  static constexpr int step_groups = 2 * brick_columns / group;

  /// Past the end of k or n it reads the last group or row again. That is harmless: a is zero past
  /// the end of k, and the sums of rows past the edge are dropped.
  TILE_DEVICE void request_groups() {
    const int column = min(group_, last_group_);
    const auto read = [&](const View& view, int row) {
      return load_group_value(view.row_at<const S>(batch_, row) + column * view.column_stride);
    };
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = min(row_ + 8 * half, last_row_);
      scales_[half] = read(in_.b.scales.view, row);
      zeros_[half] = read(in_.b_zeros, row);
    }
  }

  const LoopInputs& in_;
  Batch batch_;
  int warp_;
  int row_;
  int group_;
  int last_row_;
  int last_group_;
  int first_lane_;
  S scales_[2];
  S zeros_[2];
  Dequantizer<T, S> held_;
  Dequantizer<T, S> dequantize_;
  Fragment weights_[2][4];
};

}  // namespace tile::gemm::int4
