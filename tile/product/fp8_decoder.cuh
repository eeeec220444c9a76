// The main loop's decoder for float8 inputs with scales. Both inputs are k-major.
//
// A line of a tile is 128 of k, which lies within one scale block. Tensor cores keep only about 14
// bits of a float8 sum, so each line has its own accumulator, which is then scaled and added to the
// float32 totals (promotion). While one warpgroup does that, another uses the tensor cores.
#pragma once

#include "tile/product/held_scales.cuh"
#include "tile/product/ring_scales.cuh"
#include "tile/product/tma_scales.cuh"

namespace tile::gemm {

/// `Source` is RingScales, HeldScales or TmaScales.
template <class Source>
class Fp8Decoder : public DenseDecoder<float8_e4m3fn, Source::config> {
  static constexpr TileConfig config_ = Source::config;
  static constexpr int lines = config_.stage_lines;

  /// The largest tiles have registers for only half of a line's partial sums. Their two pieces are
  /// the waves of rows, or else halves of n.
  static TILE_DEVICE constexpr int pieces_for(int count) {
    return count > 96 || (count == 96 && config_.scales_in_ring) ? 2 : 1;
  }
  /// If two pieces' partial sums fit in registers, one's wgmma overlaps the other's promotion.
  static TILE_DEVICE constexpr int in_flight_for(int count) {
    return lines * pieces_for(count) > 1 && count + 2 * count / pieces_for(count) <= 192 ? 2 : 1;
  }

 public:
  static constexpr int unrolled_steps = config_.scales_in_ring ? 1 : 4;
  using Scales = Source;
  using Pipeline = typename Source::Pipeline;

  TILE_DEVICE Fp8Decoder(const LoopInputs& in, const TileOrigin& origin, int warp)
      : DenseDecoder<float8_e4m3fn, config_>(in, origin, warp), scales_(in, origin, warp) {}

  /// With one piece in flight, any work between two steps idles the tensor cores. So the wait for
  /// the next stage overlaps the last piece's wgmma.
  static TILE_DEVICE constexpr bool waits_ahead(int count) {
    if (in_flight_for(count) > 1) return false;
    // Wide tiles lack the registers, or lose more by holding a stage longer than they gain.
    if (config_.stages_row_scales) return count < 64 || config_.waves > 1;
    return config_.scales_in_ring && lines * pieces_for(count) > 1;
  }

  /// For TmaScales: how many steps may run before the next call.
  TILE_DEVICE int renew_scales() { return scales_.renew(); }

  template <int count, class Step>
  TILE_DEVICE void start(float (&sums)[count], const Step& step) {
    scales_.start(step);
    if constexpr (reads_ahead(count)) {
      scales_.renew();
      step.pipeline.wait(step.at);
      scales_.read(step.at.stage);
    }
#pragma unroll
    for (float& sum : sums) sum = 0;
  }

  template <int count, class Stage, class Step>
  TILE_DEVICE void multiply(float (&sums)[count], const Stage& stage, const Step& step) {
    using StepScales = decltype(scales_.of(step, 0));
    constexpr int pieces = pieces_for(count);
    constexpr int piece = count / pieces;
    constexpr int units = lines * pieces;
    constexpr int in_flight = in_flight_for(count);
    constexpr int wave_rows = config_.waves > 1 ? config_.tile_m / config_.waves : 0;
    constexpr bool defers = config_.scales_in_ring || (reads_ahead(count) && config_.waves == 1);
    // Counted from the ring's start, most of a descriptor is worked out once.
    const Stage& ring = *(&stage - step.at.stage);
    const int stage_lines = step.at.stage * (sizeof(Stage) / line_bytes);
    auto next = step.at;
    next.advance();
    float partial[in_flight][piece];
    const auto issue = [&](int unit) {
      auto& into = partial[unit % in_flight];
      const int line = unit / pieces;
      pin_registers(into);
      wgmma_begin();
      const RowsFrom left(either<Step::swapped>(ring.b, ring.a)[line],
                          stage_lines + unit % pieces * wave_rows);
      const RowsFrom right(either<Step::swapped>(ring.a, ring.b)[line],
                           stage_lines + (wave_rows > 0 ? 0 : 2 * piece * (unit % pieces)));
      multiply_by_warpgroup(into, left, step.row, right, false);
      wgmma_commit();
    };
#pragma unroll
    for (int unit = 0; unit < in_flight; ++unit) issue(unit);
    if constexpr (config_.stages_row_scales && !reads_ahead(count)) {
      scales_.read(step.at.stage);
    }
    StepScales scales[lines];
#pragma unroll
    for (int line = 0; line < lines; ++line) scales[line] = scales_.of(step, line);
    scales_.prepare(step.index);
#pragma unroll
    for (int unit = 0; unit < units; ++unit) {
      auto& done = partial[unit % in_flight];
      if (waits_ahead(count) && unit + 1 == units && step.left > 1) {
        step.pipeline.wait(next);
        if constexpr (reads_ahead(count)) scales_.read(next.stage);
      }
      unit + 1 < units ? wgmma_wait<in_flight - 1>() : wgmma_wait<0>();
      if (!StepScales::reads_late && unit + 1 == units) scales_.release(step);
      pin_registers(done);
      if constexpr (defers) {
        if (unit % pieces == 0) scales[unit / pieces].defer_until(done[0]);
      }
#pragma unroll
      for (int i = 0; i < piece; ++i) {
        const int index = unit % pieces * piece + i;
        sums[index] = fmaf(done[i], scales[unit / pieces][index], sums[index]);
      }
      if (unit + in_flight < units) issue(unit + in_flight);
    }
    if (StepScales::reads_late) scales_.release(step);
  }

  template <int count, class Step>
  TILE_DEVICE void finish(float (&sums)[count], const Step& step) {
    scales_.finish(sums, step);
  }

 private:
  /// A read of shared memory takes about 150 cycles while wgmma runs. So a step that waits for the
  /// next stage also starts to read its scales.
  static TILE_DEVICE constexpr bool reads_ahead(int count) {
    return config_.stages_row_scales && waits_ahead(count);
  }

  Source scales_;
};

}  // namespace tile::gemm
