// Float8 scales of a that are contiguous along its rows, so that TMA brings them with each stage.
// A consumer's own loads would queue behind the tiles that are on their way.
//
// The map sees all the scales as one run of floats. A box must start on 16 bytes, so it is four
// floats longer than its rows, whose first scale lies up to three floats into it.
#pragma once

#include "tile/product/tile_loader.cuh"
#include "tile/stages.cuh"

namespace tile::gemm {

template <TileConfig config>
struct RowScalePipeline : StageBarriers<config.stages> {
  static constexpr u32 alignment = 16 / sizeof(float);

  /// The index in the run of a row's scale for a line of k.
  static TILE_DEVICE u32 index_of(const Scales& scales, u32 row, u32 line) {
    return row + line * static_cast<u32>(scales.view.column_stride);
  }

  using Box = float[config.row_scale_pitch()];
  alignas(128) Box boxes[config.stages][config.stage_lines][config.waves];
};

/// Loads the scales of wave `loader` of a tile, if it has one. It does nothing for other configs.
template <TileConfig config>
class RowScaleLoader {
 public:
  RowScaleLoader() = default;
  TILE_DEVICE RowScaleLoader(const LoopInputs& in, int first_row, int loader)
      : in_(&in),
        first_row_(first_row + loader * (config.tile_m / config.waves)),
        wave_(loader),
        is_live_(config.stages_row_scales && loader < config.waves) {}

  TILE_DEVICE void prefetch_map() const {
    if constexpr (config.stages_row_scales) prefetch_descriptor(in_->row_scales);
  }
  /// The bytes that it brings for each line of k.
  TILE_DEVICE u32 bytes() const { return is_live_ ? config.row_scale_box() * sizeof(float) : 0; }

  /// By one lane.
  template <class Pipeline>
  TILE_DEVICE void load(Pipeline& pipeline, u32 stage, u32 k) const {
    if constexpr (config.stages_row_scales) {
#pragma unroll
      for (int line = 0; is_live_ && line < config.stage_lines; ++line) {
        const u32 index = Pipeline::index_of(in_->a.scales, first_row_, k / scale_block + line);
        load_box(pipeline.boxes[stage][line][wave_], in_->row_scales,
                 {static_cast<int>(index - index % Pipeline::alignment)}, pipeline.full(stage));
      }
    }
  }

 private:
  const LoopInputs* in_ = nullptr;
  int first_row_ = 0;
  int wave_ = 0;
  bool is_live_ = false;
};

}  // namespace tile::gemm
