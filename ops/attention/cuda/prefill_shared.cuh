// The producer side of the wgmma prefill kernel: its shared memory, and the warp that schedules.
#pragma once

#include "ops/attention/cuda/kv_loads.cuh"
#include "ops/attention/cuda/tile_scheduler.cuh"
#include "tile/stages.cuh"
#include "tile/tma.cuh"

namespace opkiln::attention {

/// Work tiles in flight: loaders run a tile or two ahead, and consumers store one tile late.
inline constexpr int work_stages = 4;

template <class T, Config config, Tiling tiling>
struct WgmmaShared {
  static constexpr int consumer_warps = tiling.rows / 16;
  /// With fp8 queries, Q K^T runs on the fp8 tensor cores. P V never does.
  using Query = typename Cache<T, config.has_float8_queries>::Element;
  using Key = tile::Conditional<config.has_float8_queries, Query, Operand<T, config>>;
  /// Whether the scheduler's warp issues all loads, and the three others widen a third of each.
  /// Otherwise each stage has a warp.
  static constexpr bool shares_rows = config.has_float8_cache && tiling.box_keys(config) > 0;
  static constexpr int loader_warps = shares_rows ? 3 : tiling.stages;

  TILE_DEVICE void initialize() {
#pragma unroll
    for (tile::Barrier& barrier : landed) barrier.initialize(1);
    work_ring.initialize(1, consumer_warps + loader_warps);
    q_ring.initialize(1, consumer_warps);
    k_ring.initialize(shares_rows && !config.has_float8_queries ? loader_warps : 1, consumer_warps);
    v_ring.initialize(shares_rows ? loader_warps : 1, consumer_warps);
  }

  tile::SharedTile<Query, tiling.rows, config.d> q;
  tile::SharedTile<Key, tiling.keys, config.d> k[tiling.stages];
  tile::SharedTile<Operand<T, config>, tiling.keys, config.dv> v[tiling.stages];
  WorkTile work[work_stages];

  tile::ThreadStageBarriers<work_stages> work_ring;
  tile::StageBarriers<1> q_ring;
  tile::StageBarriers<tiling.stages> k_ring;
  tile::StageBarriers<tiling.stages> v_ring;
  tile::Barrier landed[2 * tiling.stages];  ///< For TMA loads of k and v that a warp must finish.
};

/// By the whole block: zeroes the last rows of q, which are too few for another token's heads. No
/// load fills them, and garbage there could send their warp's softmax down its slow path.
template <class T, Config config, Tiling tiling>
TILE_DEVICE void clear_spare_queries(WgmmaShared<T, config, tiling>& shared) {
  constexpr int spare = tiling.rows % config.pack();
  constexpr int words = spare * tile::line_bytes / sizeof(u32);
  if constexpr (spare > 0) {
    for (int i = threadIdx.x; i < words; i += tiling.wgmma_threads()) {
      for (auto& panel : shared.q.panels) {
        reinterpret_cast<u32*>(panel.from_row(tiling.rows - spare))[i] = 0;
      }
    }
    tile::fence_async_proxy();
  }
}

/// By one warp: publishes each work tile to the other warps, and calls `load(work, load_queries)`.
template <class T, Config config, Tiling tiling, class Load>
TILE_DEVICE void schedule_tiles(const WgmmaParameters& p, WgmmaShared<T, config, tiling>& shared, Load load) {
  using Scheduler = TileScheduler<config, tiling>;
  const bool is_leader = tile::lane_index() == 0;
  constexpr bool is_dense = config.indexing.is_dense();
  ScanState scan_state;
  for (u32 round = 0;; ++round) {
    const auto at = tile::PipelineState<work_stages>::after(round);
    // Tiles that follow from shapes can be scheduled before the PDL wait.
    if (!config.indexing.is_uniform() || config.masking.has_spans) tile::wait_for_predecessor();
    const WorkTile next = Scheduler::at(p.prefill, round, scan_state);
    if (is_leader) {
      shared.work_ring.wait_until_free(at);
      shared.work[at.stage] = next;
      shared.work_ring.full(at.stage).arrive();
    }
    if (next.blocks == 0) return;
    __syncwarp();
    const WorkTile& work = shared.work[at.stage];
    tile::wait_for_predecessor();
    load(work, [&] {
    if (is_leader) {
      shared.q_ring.acquire(tile::PipelineState<1>::after(round),
                            Scheduler::tokens * Scheduler::pack * (sizeof(shared.q) / tiling.rows));
#pragma unroll
      for (int panel = 0; panel < shared.q.panel_count; ++panel) {
        tile::load_box(
            &shared.q.panels[panel], p.q,
            {panel * shared.q.panel_columns, work.first_head, work.sequence.q_begin + work.first_token,
             is_dense ? work.sequence.index : 0},
            shared.q_ring.full(0));
      }
    }
    __syncwarp();
    });
  }
}

}  // namespace opkiln::attention
