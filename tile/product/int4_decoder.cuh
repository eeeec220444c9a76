// The main loop's decoder for 4-bit codes, int4 or e2m1, with a scale for each group along k.
//
// Each warp dequantises one slab (see int4_layout.cuh) into registers, which wgmma takes as its
// left operand. So the operands are always swapped: a is the right one, in shared memory.
#pragma once

#include "tile/product/group_scales.cuh"
#include "tile/product/main_loop.cuh"

namespace tile::gemm::int4 {

/// Loads box `loader` of a stage's bricks, and every `loaders`-th after it. The map counts 32-bit
/// words.
template <TileConfig config, int loaders>
class BrickLoader {
 public:
  TILE_DEVICE BrickLoader(const TmaInput& input, const Batch& batch, int first_row, int part_rows,
                          int loader)
      : map_(input.whole),
        batch_(batch[0] * input.batch_steps[0]),
        loader_(loader),
        first_slab_(static_cast<u32>(first_row) / slab_rows),
        box_stride_(config.parts > 1 ? static_cast<u32>(part_rows) / slab_rows : box_slabs),
        mode_(input.mode) {}

  TILE_DEVICE u32 bytes() const { return count * box_slabs * brick_bytes; }
  TILE_DEVICE void read_once() { mode_ = LoadMode::once; }
  TILE_DEVICE void with_mode(auto body) const { gemm::with_mode<false>(mode_, body); }
  /// Does nothing: a box may span several lines of k, so a single line cannot be prefetched.
  TILE_DEVICE void prefetch(int /*k*/) const {}

  template <int slabs, int lines>
  TILE_DEVICE void load(auto mode, Brick (&bricks)[slabs][lines], int k, Barrier& barrier) const {
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const int box = loader_ + i * loaders;
      void* to = bricks[box * box_slabs];
      const Coordinates from{k * (brick_bytes / 4 / brick_columns), first_slab_ + box * box_stride_,
                             batch_};
      load_box_in(mode, to, map_, from, barrier);
    }
  }

 private:
  static constexpr int box_slabs = config.b.box_rows / slab_rows;
  static constexpr int count = config.tile_n / config.b.box_rows / loaders;

  const TensorMap& map_;
  int batch_;
  int loader_;
  int first_slab_;
  int box_stride_;
  LoadMode mode_;
};

/// T is the element of a, and Format a PackedFormat. A stage is one or two bricks deep.
template <class T, class Format, TileConfig config_>
class Decoder : public DenseDecoder<T, config_> {
  static constexpr int lines = config_.stage_lines;
  static constexpr int depth = lines * brick_columns;
  static constexpr int group = group_within(Format::block, depth);
  static constexpr int step_groups = depth / group;
  using Factors = Dequantizer<T, typename Format::Zero>;

 public:
  static constexpr int unrolled_steps = config_.tile_m <= 32 ? 4 : 1;
  using Weights = Brick[config_.tile_n / slab_rows][lines];
  template <int loaders, bool may_multicast>
  using Loader = BrickLoader<config_, loaders>;

  /// `slab` is the warp's, among those of the tile.
  TILE_DEVICE Decoder(const LoopInputs& in, const TileOrigin& origin, int slab)
      : DenseDecoder<T, config_>(in, origin, slab),
        in_(&in),
        scales_(in.b.scales.view.matrix<typename Format::Scale>(origin.batch)),
        zeros_(in.b_zeros.matrix<typename Format::Zero>(origin.batch)),
        slab_(slab),
        row_(slab / part_slabs * in.grid.n + origin.column + slab % part_slabs * slab_rows +
             lane_index() / 4),
        next_group_(static_cast<u32>(origin.k) / group + lane_index() % 4 * step_groups) {
    if (!in.constant_b) wait_for_predecessor();
    request_groups();
  }

  /// The four lanes that share a row each hold the factors of one of four steps. The scales and
  /// zeros of the next four steps are already loading.
  TILE_DEVICE void prepare(int step) {
    if (step % 4 == 0) {
#pragma unroll
      for (int i = 0; i < step_groups; ++i) held_[i] = loading_.template get<Factors>(i);
      next_group_ += 4 * step_groups;
      request_groups();
    }
    factors_ = held_[0].from_lane(step);
  }

  /// Each half of a stage is decoded while the one before it is multiplied.
  template <int count, class Stage, class Step>
  TILE_DEVICE void multiply(float (&sums)[count], const Stage& stage, const Step& step) {
    static_assert(Step::swapped);
    LaneCodes codes[lines];
#pragma unroll
    for (int line = 0; line < lines; ++line) codes[line] = stage.b[slab_][line].lanes[lane_index()];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < half_words; ++i) {
        const int word = half * half_words + i;
        if (word > 0 && 16 * word % group == 0) {
          factors_ = held_[16 * word / group].from_lane(step.index);
        }
        weights_[half][i] = factors_(codes[word / 4].words[word % 4]);
        pin_registers(weights_[half][i]);
      }
      wgmma_begin();
      multiply_by_warpgroup(sums, weights_[half], stage.a[half * half_words / 4],
                            half > 0 || step.index > 0, half * half_words % 4 * 16);
      wgmma_commit();
      wgmma_wait<1>();
      if (half == 0 && step.index > 0) step.release(step.previous);
    }
  }

  template <int count, class Step>
  TILE_DEVICE void finish(float (&sums)[count], const Step& step) {
    wgmma_wait<0>();
    if constexpr (!Step::keeps_last) step.release(step.previous);
    pin_registers(sums);
#pragma unroll
    for (float& sum : sums) sum *= Factors::sum_scale;
  }

 private:
  static constexpr int part_slabs = config_.columns() / slab_rows;
  static constexpr int half_words = 2 * lines;

  /// Past the end of k or n it reads the last group or row again. That is harmless: a is zero past
  /// the end of k, and the sums of rows past the edge are dropped.
  TILE_DEVICE void request_groups() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      loading_.load(half, scales_, zeros_, min(row_ + 8 * half, config_.parts * in_->grid.n - 1),
                    next_group_, in_->grid.k);
    }
  }

  const LoopInputs* in_;
  MatrixView scales_;
  MatrixView zeros_;
  int slab_;
  int row_;
  u32 next_group_;
  GroupScales<Format, group, step_groups> loading_;
  Factors held_[step_groups];
  Factors factors_;
  Fragment weights_[2][half_words];
};

}  // namespace tile::gemm::int4
