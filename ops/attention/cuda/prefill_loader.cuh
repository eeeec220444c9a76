// The producer side of the wgmma prefill kernel: its shared memory, and the warps that fill it.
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

  TILE_DEVICE void initialize() {
    work_ring.initialize(1, consumer_warps + tiling.stages);
    q_ring.initialize(1, consumer_warps);
    k_ring.initialize(1, consumer_warps);
    v_ring.initialize(1, consumer_warps);
  }

  tile::SharedTile<T, tiling.rows, config.d> q;
  tile::SharedTile<Operand<T, config>, tiling.keys, config.d> k[tiling.stages];
  tile::SharedTile<Operand<T, config>, tiling.keys, config.dv> v[tiling.stages];
  WorkTile work[work_stages];

  tile::ThreadStageBarriers<work_stages> work_ring;
  tile::StageBarriers<1> q_ring;
  tile::StageBarriers<tiling.stages> k_ring;
  tile::StageBarriers<tiling.stages> v_ring;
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

/// By one warp: publishes each work tile to the other warps, and loads its queries.
template <class T, Config config, Tiling tiling>
TILE_DEVICE void schedule_tiles(const WgmmaParameters& p, WgmmaShared<T, config, tiling>& shared) {
  using Scheduler = TileScheduler<config, tiling>;
  const bool is_leader = tile::lane_index() == 0;
  constexpr bool is_dense = config.indexing.is_dense();
  ScanState scan_state;
  for (u32 round = 0;; ++round) {
    const auto at = tile::PipelineState<work_stages>::after(round);
    // A dense call's tiles follow from its shapes, so it can be scheduled before the PDL wait.
    if (!is_dense) tile::wait_for_predecessor();
    const WorkTile work = Scheduler::at(p.prefill, round, scan_state);
    if (is_leader) {
      shared.work_ring.wait_until_free(at);
      shared.work[at.stage] = work;
      shared.work_ring.full(at.stage).arrive();
    }
    if (work.blocks == 0) return;
    tile::wait_for_predecessor();
    if (is_leader) {
      shared.q_ring.acquire(tile::PipelineState<1>::after(round),
                            Scheduler::tokens * Scheduler::pack * config.q_row_bytes());
#pragma unroll
      for (int panel = 0; panel < shared.q.panel_count; ++panel) {
        tile::load_box(
            &shared.q.panels[panel], p.q,
            {panel * tile::tile_depth, work.first_head, work.sequence.q_begin + work.first_token,
             is_dense ? work.sequence.index : 0},
            shared.q_ring.full(0));
      }
    }
    __syncwarp();
  }
}

/// By one warp for each stage: loads that stage's keys and values. A block uses TMA if all its keys
/// are live and the pages are large enough. Otherwise the warp gathers it with cp.async and widens
/// any fp8. It can afford to wait for those copies, as the other stages have their own warps.
template <class T, Config config, Tiling tiling>
TILE_DEVICE void load_kv(const WgmmaParameters& p, WgmmaShared<T, config, tiling>& shared,
                         int stage) {
  constexpr int box_keys = tiling.box_keys(config);
  // Three consumer warpgroups leave few registers, but then only a sequence's ends are gathered.
  constexpr int unrolling = tiling.rows > 128 ? 1 : 4;
  const Batch& batch = p.prefill.batch;
  const int lane = tile::lane_index();

  tile::PipelineState<tiling.stages> at{static_cast<u32>(stage)};
  tile::wait_for_predecessor();
  int block = stage;
  for (u32 round = 0;; ++round) {
    const auto work_at = tile::PipelineState<work_stages>::after(round);
    shared.work_ring.wait(work_at);
    const WorkTile& work = shared.work[work_at.stage];
    if (work.blocks == 0) return;
    // Rebuilt from shared memory after each wait, as these warps have few registers.
    const auto source_of = [&] { return KvLocator<T, config>(batch, work.sequence, work.kv_head); };
#pragma unroll 1
    for (; block < work.blocks; block += tiling.stages, at.phase ^= 1) {
      const int first_key = work.last_key - block * tiling.keys;
      const bool by_boxes = box_keys > 0 && source_of().are_live(first_key, tiling.keys);
      // With TMA each of the first few lanes issues a box. Without, each lane finds one key.
      const int own_key = first_key + lane * tile::max(box_keys, 1);
      const int entry = source_of().entry_of(own_key);
      const auto load = [&](auto& to, auto& ring, const tile::TensorMap& map,
                            const HeadTensor& cache) {
        ring.wait_until_free(at);
        const auto source = source_of();
        if (by_boxes) {
          if (lane == 0) ring.full(stage).arrive_expecting(sizeof(to));
          __syncwarp();
#pragma unroll
          for (int panel = 0; panel < to.panel_count; ++panel) {
            if (lane * box_keys >= tiling.keys) break;
            tile::load_box(to.panels[panel].from_row(lane * box_keys), map,
                           source.coordinates(own_key, entry, panel * tile::tile_depth),
                           ring.full(stage));
          }
          return;
        }
        int next_entry = entry;
#pragma unroll 1
        for (int row = 0; row < tiling.keys; row += tile::warp_size) {
          const int key = first_key + row + lane;
          const auto* own =
              source.locate(cache, key, box_keys > 0 ? source.entry_of(key) : next_entry);
          next_entry = source.entry_of(key + tile::warp_size);
          const int count = tile::min(tiling.keys - row, tile::warp_size);
          if constexpr (config.has_float8_cache) {
            copy_rows<false, unrolling>(bytes_in(to), row, own, 0, count);
          } else {
            copy_rows<false, unrolling>(to, row, own, 0, count);
          }
        }
        tile::commit_copies();
        tile::wait_for_copies<0>();
        if constexpr (config.has_float8_cache) {
          __syncwarp();
          widen_in_place(to);
        }
        tile::fence_async_proxy();
        __syncwarp();
        if (lane == 0) ring.full(stage).arrive();
      };
      load(shared.k[stage], shared.k_ring, p.k, batch.k);
      load(shared.v[stage], shared.v_ring, p.v, batch.v);
    }
    block -= work.blocks;
    __syncwarp();
    shared.work_ring.release(tile::PerThreadRelease{work_at.stage});
  }
}

}  // namespace opkiln::attention
