// The main loop of every product on Hopper: producer threads fill a ring of stages, and consumer
// warpgroups multiply them. A decoder holds all that depends on the weight's format.
#pragma once

#include "tile/product/row_scales.cuh"
#include "tile/product/tile_loader.cuh"
#include "tile/products.cuh"
#include "tile/stages.cuh"

namespace tile::gemm {

/// `a` if `first`, else `b`, though their types differ.
template <bool first, class A, class B>
TILE_DEVICE auto& either(A& a, B& b) {
  if constexpr (first) {
    return a;
  } else {
    return b;
  }
}

/// Where a tile starts: its matrix, its first row and column in the result, and its first k.
struct TileOrigin {
  Batch batch;
  int row;
  int column;
  int k;
};

/// The decoder of a 16-bit weight, which wgmma reads from shared memory as it is. The decoder of
/// another format derives from it, and replaces the members that differ.
template <class T, TileConfig config_>
struct DenseDecoder {
  using Element = T;  ///< The element type of a.
  static constexpr TileConfig config = config_;

  /// b's part of a stage, and what loads it.
  using BTile = SharedPanel<T, config_.tile_n, config_.b.k_major>;
  using Weights = BTile[config_.stage_lines];
  template <int loaders, bool may_multicast>
  using Loader = TileLoader<BTile, config_.b.box_rows, config_.parts, loaders, may_multicast>;
  using Pipeline = StageBarriers<config_.stages>;

  static constexpr int unrolled_steps = 1;
  /// Whether `multiply` itself waits for the next stage, given this many sums in each thread.
  static TILE_DEVICE constexpr bool waits_ahead(int /*count*/) { return false; }

  /// Each consumer warp makes one for each tile, perhaps before the previous kernel has finished.
  TILE_DEVICE DenseDecoder(const LoopInputs&, const TileOrigin&, int /*warp*/) {}

  /// Called before the first step.
  template <int count, class Step>
  TILE_DEVICE void start(float (&sums)[count], const Step&) {
    define_registers(sums);
  }
  /// Called before the wait for each stage.
  TILE_DEVICE void prepare(int /*step*/) {}

  /// Adds a stage's product to the sums, and releases the stages that are done with.
  template <int count, class Stage, class Step>
  TILE_DEVICE void multiply(float (&sums)[count], const Stage& stage, const Step& step) {
    pin_registers(sums);
    wgmma_begin();
#pragma unroll
    for (int i = 0; i < config_.stage_lines; ++i) {
      multiply_by_warpgroup(sums, either<Step::swapped>(stage.b, stage.a)[i], step.row,
                            either<Step::swapped>(stage.a, stage.b)[i], i > 0 || step.index > 0);
    }
    wgmma_commit();
    constexpr bool overlapped = overlaps(Step::swapped, count);
    wgmma_wait<overlapped ? 1 : 0>();
    if (!overlapped || step.index > 0) step.release(overlapped ? step.previous : step.at.stage);
  }

  /// Called after the last step.
  template <int count, class Step>
  TILE_DEVICE void finish(float (&sums)[count], const Step& step) {
    if constexpr (overlaps(Step::swapped, count)) {
      wgmma_wait<0>();
      step.release(step.previous);
    }
    pin_registers(sums);
  }

  /// Issuing a stage's wgmma before the previous one finishes keeps the tensor cores busy, but
  /// holds each stage longer. That is a loss with few rows of a, where loading b is the bottleneck.
  static TILE_DEVICE constexpr bool overlaps(bool swapped, int count) {
    return !swapped || 2 * count > 64;
  }
};

template <class Decoder_>
struct MainLoop {
  using Decoder = Decoder_;
  using Element = typename Decoder::Element;
  using Pipeline = typename Decoder::Pipeline;
  static constexpr TileConfig config = Decoder::config;
  using PipelineState = tile::PipelineState<config.stages>;
  using ATile = SharedPanel<Element, config.tile_m, config.a.k_major>;
  template <int loaders, bool may_multicast>
  using ALoader = TileLoader<ATile, config.a.box_rows, 1, loaders, may_multicast>;
  static constexpr int step_depth = config.stage_lines * ATile::columns;

  struct Stage {
    ATile a[config.stage_lines];
    typename Decoder::Weights b;
  };

  struct KRange {
    int first_k;
    int steps;
  };
  /// The range of k for split `part` of split-k.
  static TILE_DEVICE KRange k_range(const LoopInputs& in, u32 part) {
    const u32 steps = ceil_div<u32>(in.grid.k, step_depth);
    const int first = in.cluster_k.quotient(steps * part);
    return {first * step_depth,
            static_cast<int>(in.cluster_k.quotient(steps * (part + 1))) - first};
  }

  // ---- Producers --------------------------------------------------------------------------------
  // `loaders` warps load b, and as many load a, each through one lane. If the ring holds scales,
  // there is one such warp for each input, and two whole warps copy the scales.

  static constexpr bool has_scale_warps = config.scales_in_ring;

  /// The arrival count of a stage's full barrier: how many arrivals `produce` makes on it.
  static TILE_DEVICE constexpr int arrivals(int loaders) {
    return has_scale_warps ? 2 + 2 * warp_size : 2 * loaders;
  }

  /// Loads `steps` stages of one input, from depth `k`, into the member `tiles` of each.
  template <class Loader, class Tiles>
  static TILE_DEVICE void fill(const Loader& loader, Tiles tiles, int k, int steps, Stage* ring,
                               Pipeline& pipeline, PipelineState& at,
                               const RowScaleLoader<config>& scales = {}) {
    loader.with_mode([&](auto mode) {
#pragma unroll 1
      for (const int end = k + steps * step_depth; k < end; at.advance(), k += step_depth) {
        pipeline.wait_until_free(at);
        if (elect_lane()) {
          pipeline.full(at.stage).arrive_expecting(config.stage_lines *
                                                   (loader.bytes() + scales.bytes()));
          loader.load(mode, ring[at.stage].*tiles, k, pipeline.full(at.stage));
          scales.load(pipeline, at.stage, k);
        }
      }
    });
  }
  /// Loads `steps` stages of the scales of one input or both, by a whole warp. Each lane arrives
  /// once for the loaders that are asynchronous, and once for the others.
  template <class... Loaders>
  static TILE_DEVICE void fill_scales(int k, int steps, Pipeline& pipeline, PipelineState& at,
                                      const Loaders&... loaders) {
#pragma unroll 1
    for (int left = steps; left > 0; --left, at.advance(), k += step_depth) {
      pipeline.wait_until_free(at);
      (loaders.load(at.stage, k, left == 1), ...);
      if constexpr ((Loaders::is_async || ...)) pipeline.full(at.stage).arrive_after_copies();
      if constexpr ((!Loaders::is_async || ...)) pipeline.full(at.stage).arrive();
    }
  }

  /// Loads the tile at `place`. For the kernel's first tile, it calls `await_barriers()` once it is
  /// ready to load, and does the PDL wait if needed.
  template <int loaders>
  static TILE_DEVICE void produce(const LoopInputs& in, int warp, TileGrid::Place place,
                                  KRange range, bool is_first_tile, Stage* ring, Pipeline& pipeline,
                                  PipelineState& at, auto await_barriers) {
    constexpr int warps = has_scale_warps ? 1 : loaders;
    constexpr bool may_multicast = loaders == 2;
    const int first_k = uniform(range.first_k);
    const int steps = uniform(range.steps);
    place = {uniform(place.tile_m),
             uniform(place.tile_n),
             {uniform(place.batch[0]), uniform(place.batch[1])}};
    if (!has_scale_warps || warp < 2) {
      if (warp < warps) {
        const typename Decoder::template Loader<warps, may_multicast> b(
            in.b, place.batch, place.tile_n * config.columns(), in.grid.n, warp);
        if (is_first_tile) {
          if (elect_lane()) prefetch_descriptor(in.b.whole);
          await_barriers();
        }
        // A constant b loads before the PDL wait. Any other b can only be prefetched to L2.
        if (is_first_tile && !in.constant_b) {
          const int early = min(steps, config.stages) * step_depth;
#pragma unroll 1
          for (int k = 0; k < early; k += ATile::columns) {
            if (elect_lane()) b.prefetch(first_k + k);
          }
          wait_for_predecessor();
        }
        fill(b, &Stage::b, first_k, steps, ring, pipeline, at);
      } else {
        const ALoader<warps, may_multicast> a(in.a, place.batch, place.tile_m * config.tile_m,
                                              in.grid.m, warp - warps);
        const RowScaleLoader<config> scales(in, place.tile_m * config.tile_m, warp - warps);
        if (is_first_tile) {
          if (elect_lane()) {
            prefetch_descriptor(in.a.whole);
            prefetch_descriptor(in.a.edge);
            scales.prefetch_map();
          }
          await_barriers();
          wait_for_predecessor();
        }
        fill(a, &Stage::a, first_k, steps, ring, pipeline, at, scales);
      }
    } else if constexpr (has_scale_warps) {
      if (warp == 2) {
        const typename Decoder::Scales::BScaleLoader b(in.b.scales, place.batch,
                                                       place.tile_n * config.columns(), in.grid.n,
                                                       in.grid.k, pipeline.b);
        if (is_first_tile) await_barriers();
        if (is_first_tile && !in.constant_b) wait_for_predecessor();
        fill_scales(first_k, steps, pipeline, at, b);
      } else {
        const typename Decoder::Scales::AScaleLoader a(in.a.scales, place.batch,
                                                       place.tile_m * config.tile_m, in.grid.m,
                                                       in.grid.k, pipeline.a);
        if (is_first_tile) await_barriers();
        if (is_first_tile) wait_for_predecessor();
        fill_scales(first_k, steps, pipeline, at, a);
      }
    }
  }

  // ---- Consumers --------------------------------------------------------------------------------

  /// What a decoder sees of the loop.
  template <bool swapped_, bool keeps_last_, class Barriers, class Release>
  struct Step {
    static constexpr bool swapped = swapped_;
    static constexpr bool keeps_last = keeps_last_;  ///< The caller releases the last stage.

    int row;  ///< The warpgroup's first row in wgmma's left operand.
    Barriers& pipeline;
    PipelineState& at;
    Release release;
    int left;          ///< The steps that remain, with this one.
    int index = 0;     ///< The steps that are done.
    u32 previous = 0;  ///< The previous step's stage.

    TILE_DEVICE void advance() {
      previous = at.stage;
      at.advance();
      ++index;
      --left;
    }
  };

  struct Nothing {
    TILE_DEVICE void operator()() const {}
  };

  /// By a warpgroup that has no rows in a tile. It still has to free the stages.
  template <class Barriers, class Release>
  static TILE_DEVICE void skip(int steps, Barriers& pipeline, PipelineState& at, Release release) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step, at.advance()) {
      pipeline.wait(at);
      release(at.stage);
    }
  }

  /// By one warpgroup: sums = its 64 rows of a, from `row`, times all of b; or, `swapped`, its 64
  /// rows of b times all of a. `steps` is at least 1, `release(stage)` frees a stage, and
  /// `after_step()` runs after each.
  template <bool swapped, bool keeps_last = false, int count, class Barriers, class Release,
            class AfterStep = Nothing>
  static TILE_DEVICE void consume(Decoder& decoder, float (&sums)[count], int row, int steps,
                                  const Stage* ring, Barriers& pipeline, PipelineState& at,
                                  Release release, AfterStep after_step = {}) {
    constexpr bool waits_ahead = Decoder::waits_ahead(count);
    Step<swapped, keeps_last, Barriers, Release> step{row, pipeline, at, release, steps};
    decoder.start(sums, step);
    if (waits_ahead) pipeline.wait(at);
    const auto multiply = [&] {
      if (!waits_ahead) pipeline.wait(at);
      decoder.multiply(sums, ring[at.stage], step);
      after_step();
    };
    if constexpr (config.stages_row_scales) {
      // In a whole round of the ring each step's stage is a constant, and so are its addresses.
#pragma unroll 1
      while (step.left > 0) {
        const int ready = min(decoder.renew_scales(), step.left);
        if (at.stage != 0 || ready < config.stages) {
          multiply();
          step.advance();
          continue;
        }
#pragma unroll 1
        for (u32 rounds = static_cast<u32>(ready) / config.stages; rounds > 0; --rounds) {
          __builtin_assume(step.left >= config.stages);
#pragma unroll
          for (int stage = 0; stage < config.stages; ++stage, step.advance()) {
            at.stage = stage;
            multiply();
          }
        }
      }
    } else {
      // Tests the counter that the decoder uses, so that only one of the two takes a register.
#pragma unroll(Decoder::unrolled_steps)
      for (; has_scale_warps ? step.left > 0 : step.index < steps; step.advance()) {
        decoder.prepare(step.index);
        multiply();
      }
    }
    decoder.finish(sums, step);
  }
};

}  // namespace tile::gemm
