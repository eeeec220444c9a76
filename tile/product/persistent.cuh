// The Hopper kernel for many rows. One block stays on each SM and works through tiles: producer
// threads load ahead, into the next tile too, while each warpgroup multiplies 64 rows. The two
// blocks of a cluster take neighbouring tiles and multicast the input that they share. Or,
// where tiles are too few to fill the GPU, a cluster makes one and its blocks split k.
//
// A packed weight is decoded in registers, so there each warpgroup takes 64 rows of b instead.
#pragma once

#include "tile/product/main_loop.cuh"
#include "tile/product/persistent_epilogues.cuh"
#include "tile/product/split_k.cuh"

namespace tile::gemm {

template <class Decoder, class E>
class PersistentProduct {
  using Parameters = PersistentParameters<E::view_count>;

 public:
  static TILE_DEVICE void run(const Parameters& p) {
    Shared& shared = shared_memory<Shared>();
    const int warp = warp_index();
    release_successor();
    if (warp == 0) {
      if (elect_lane()) {
        shared.pipeline.initialize(Loop::arrivals(2), consumer_warps, pair_blocks(p));
      }
      __syncwarp();
      if (pair_blocks(p) == 1) named_barrier_arrive<warp_size + warpgroup_size>(4);
    }
    if (pair_blocks(p) > 1) cluster_arrive_relaxed();
    if (warp >= consumer_warps) {
      if constexpr (consumer_warps > 4) shrink_registers_to<producer_registers>();
      produce(p, shared, warp - consumer_warps);
    } else {
      if constexpr (consumer_warps > 4) grow_registers_to<consumer_registers>();
      consume(p, shared, warp);
    }
    if (splits(p)) Split::leave();
  }

 private:
  using Loop = MainLoop<Decoder>;
  static constexpr TileConfig config = Loop::config;
  static constexpr bool swapped = config.is_packed();
  static constexpr int consumer_warps = PersistentBlock(config).consumer_warps;
  static constexpr int consumers = consumer_warps * warp_size;
  static constexpr int sum_count = (swapped ? config.tile_m : config.tile_n * config.waves) / 2;
  // A narrow tile has registers to spare for the warps that copy a scale for each of its rows.
  static constexpr bool spares = config.scales_in_ring && config.tile_n < 128;
  // The largest float8 tiles have none, as they also hold the sums of a line.
  static constexpr bool is_full = sum_count > 96 && config.stages_row_scales;
  static constexpr int paired_producer_registers = spares ? 56 : (is_full ? 24 : 40);
  static constexpr int producer_registers = consumer_warps > 8 ? 32 : paired_producer_registers;
  /// The rest of the SM's, in the steps of 8 that setmaxnreg takes.
  static constexpr int consumer_registers =
      (512 - producer_registers) / max(consumer_warps / 4, 2) / 8 * 8;
  static constexpr bool by_columns = swapped && ColumnEpilogue<E, config>::suits;
  using Split = SplitK<consumer_warps, sum_count>;

  struct NoBoxes {};
  struct Shared {
    union {
      typename Loop::Stage ring[config.stages];
      Split split;
    };
    Conditional<swapped, NoBoxes,
                ResultBox[consumer_warps][max(PersistentBlock(config).boxes_per_warp, 1)]>
        boxes;
    typename Loop::Pipeline pipeline;
  };
  static_assert(sizeof(Shared) == PersistentBlock(config).shared_bytes);

  /// 2 with multicast, else 1.
  static TILE_DEVICE u32 pair_blocks(const Parameters& p) {
    return p.inputs.cluster_m * p.inputs.cluster_n;
  }
  static TILE_DEVICE bool splits(const Parameters& p) {
    return !swapped && p.inputs.cluster_k.value > 1;
  }
  static TILE_DEVICE u32 part_of_k(const Parameters& p) { return splits(p) ? cluster_rank() : 0; }
  /// Each role waits for the barriers only once it has worked out its first tile, and the producers
  /// do not wait for the consumers to do so.
  static TILE_DEVICE void await_barriers(const Parameters& p, bool is_producer) {
    if (pair_blocks(p) > 1) return cluster_wait();
    is_producer ? named_barrier_sync<warp_size + warpgroup_size>(4) : sync_threads<consumers>();
  }

  /// A turn is a cluster's tiles, which the grid counts as one, or half of them.
  static TILE_DEVICE u32 turns(const Parameters& p) {
    return swapped ? 2 * p.inputs.grid.count - p.whole_tiles : p.inputs.grid.count;
  }
  static TILE_DEVICE TileGrid::Place place_of(const Parameters& p, u32 turn) {
    const LoopInputs& in = p.inputs;
    TileGrid::Place place = in.grid.locate(swapped ? min(turn, (turn + p.whole_tiles) / 2) : turn);
    if constexpr (!config.is_batched) place.batch[0] = place.batch[1] = 0;
    place.tile_m = place.tile_m * in.cluster_m + (in.cluster_m > 1 ? cluster_rank() : 0);
    place.tile_n = place.tile_n * in.cluster_n + (in.cluster_n > 1 ? cluster_rank() : 0);
    return place;
  }

  static TILE_DEVICE void produce(const Parameters& p, Shared& shared, int warp) {
    const auto range = Loop::k_range(p.inputs, part_of_k(p));
    typename Loop::PipelineState at;
#pragma unroll 1
    for (u32 turn = cluster_id(); turn < turns(p); turn += launched_clusters()) {
      Loop::template produce<2>(p.inputs, warp, place_of(p, turn), range, turn == cluster_id(),
                                shared.ring, shared.pipeline, at, [&] { await_barriers(p, true); });
    }
    // The other block's consumers arrive on this block's barriers, so it must not exit first.
    if (pair_blocks(p) > 1) shared.pipeline.drain(at);
    __syncwarp();
    if (splits(p)) Split::arrive_without_sums(false);
  }

  static TILE_DEVICE void consume(const Parameters& p, Shared& shared, int warp) {
    const LoopInputs& in = p.inputs;
    const auto range = Loop::k_range(in, part_of_k(p));
    const int slab = swapped ? SwappedEpilogue<E, config>::slab_of(warp) : warp;
    const auto origin_of = [&](u32 turn) {
      const TileGrid::Place place = place_of(p, min(turn, turns(p) - 1));
      return TileOrigin{{place.batch[0], place.batch[1]},
                        place.tile_m * config.tile_m,
                        place.tile_n * config.columns(),
                        range.first_k};
    };
    const auto release = shared.pipeline.releaser(pair_blocks(p), part_of_k(p));
    int leaving = -1;  // The stage that the previous tile's results are leaving from, if any.
    const auto release_leaving = [&] {
      if constexpr (by_columns) {
        // Waiting for no stores is free, and a branch around it would slow the main loop.
        wait_for_stores<0>();
        __syncwarp();
        if (leaving >= 0) release(static_cast<u32>(leaving));
        leaving = -1;
      }
    };
    TileOrigin next = origin_of(cluster_id());
    if constexpr (stores_by_boxes(E::packed_output, E::has_half_outputs, config.columns())) {
      if (warp == 0 && elect_lane()) prefetch_descriptor(p.results[0]);
    }
    wait_for_predecessor();
    Decoder decoder(in, next, slab);
    await_barriers(p, false);
    typename Loop::PipelineState at;
    int next_box = 0;
#pragma unroll 1
    for (u32 turn = cluster_id(); turn < turns(p); turn += launched_clusters()) {
      const TileOrigin own = next;
      const TiledResult matrix{{own.batch[0], own.batch[1]}, in.grid.m, in.grid.n};
      E::template prefetch<config.tile_m, config.columns(), consumers>(p.views, matrix, own.row,
                                                                       own.column, threadIdx.x);
      // A warpgroup past the edge skips its wgmma, which saves power and so raises the clock.
      const bool has_rows = swapped ? turn < p.whole_tiles || (turn - p.whole_tiles) % 2 == warp / 4
                                    : own.row + warp / 4 * wgmma_rows < in.grid.m;
      float sums[sum_count];
      if (has_rows) {
        Loop::template consume<swapped, swapped>(decoder, sums, warp / 4 * wgmma_rows, range.steps,
                                                 shared.ring, shared.pipeline, at, release,
                                                 release_leaving);
        if (splits(p) && !shared.split.gather(sums, warp, in.cluster_k.value)) break;
      } else {
        release_leaving();
        Loop::skip(range.steps, shared.pipeline, at, release);
        if (splits(p)) Split::arrive_without_sums(true);
      }
      // The next tile's first scales load during this one's epilogue, whose fence waits for them.
      // A large tile loads even after its last, as the test would keep the old state in registers.
      if (sum_count > 64 || turn + launched_clusters() < turns(p)) {
        next = origin_of(turn + launched_clusters());
        decoder = Decoder(in, next, slab);
      }
      if (!has_rows) continue;
      if constexpr (swapped) {
        const u32 last = (at.stage == 0 ? config.stages : at.stage) - 1;
        // No warp may still be reading the stage.
        turn < p.whole_tiles ? sync_threads<consumers>()
                             : named_barrier_sync<warpgroup_size>(2 + warp / 4);
        if constexpr (by_columns) {
          using Epilogue = ColumnEpilogue<E, config>;
          Epilogue::run(sums, reinterpret_cast<typename Epilogue::Staging&>(shared.ring[last]), p,
                        matrix, own.row, own.column, warp);
          leaving = last;
        } else {
          using Epilogue = SwappedEpilogue<E, config>;
          Epilogue::run(sums, reinterpret_cast<typename Epilogue::Staging&>(shared.ring[last]),
                        p.views, matrix, own.row, own.column, warp);
          release(last);
        }
      } else {
#pragma unroll
        for (int wave = 0; wave < config.waves; ++wave) {
          constexpr int count = sum_count / config.waves;
          WarpEpilogue<E, config>::run(reinterpret_cast<const float(&)[count]>(sums[wave * count]),
                                       shared.boxes[warp], next_box, p, matrix,
                                       own.row + (wave * consumer_warps + warp) * 16, own.column);
        }
      }
    }
    release_leaving();
    wait_for_stores<0>();
  }
};

}  // namespace tile::gemm
