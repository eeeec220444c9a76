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
  /// With fp8 queries, Q K^T runs on the fp8 tensor cores. P V never does.
  using Query = typename Cache<T, config.has_float8_queries>::Element;
  using Key = tile::Conditional<config.has_float8_queries, Query, Operand<T, config>>;

  TILE_DEVICE void initialize() {
#pragma unroll
    for (tile::Barrier& barrier : landed) barrier.initialize(1);
    work_ring.initialize(1, consumer_warps + tiling.stages);
    q_ring.initialize(1, consumer_warps);
    k_ring.initialize(1, consumer_warps);
    v_ring.initialize(1, consumer_warps);
  }

  tile::SharedTile<Query, tiling.rows, config.d> q[tiling.q_stages];
  tile::SharedTile<Key, tiling.keys, config.d> k[tiling.stages];
  tile::SharedTile<Operand<T, config>, tiling.keys, config.dv> v[tiling.stages];
  WorkTile work[work_stages];

  tile::ThreadStageBarriers<work_stages> work_ring;
  tile::StageBarriers<tiling.q_stages> q_ring;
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
      for (auto& q : shared.q) {
        for (auto& panel : q.panels)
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
    // Tiles that follow from shapes can be scheduled before the PDL wait.
    if (!config.indexing.is_uniform() || config.masking.has_spans) tile::wait_for_predecessor();
    const WorkTile work = Scheduler::at(p.prefill, round, scan_state);
    if (is_leader) {
      shared.work_ring.wait_until_free(at);
      shared.work[at.stage] = work;
      shared.work_ring.full(at.stage).arrive();
    }
    if (work.blocks == 0) return;
    tile::wait_for_predecessor();
    if (is_leader) {
      const auto q_at = tile::PipelineState<tiling.q_stages>::after(round);
      auto& q = shared.q[q_at.stage];
      shared.q_ring.acquire(q_at, Scheduler::tokens * Scheduler::pack * (sizeof(q) / tiling.rows));
#pragma unroll
      for (int panel = 0; panel < q.panel_count; ++panel) {
        tile::load_box(
            &q.panels[panel], p.q,
            {panel * q.panel_columns, work.first_head, work.sequence.q_begin + work.first_token,
             is_dense ? work.sequence.index : 0},
            shared.q_ring.full(q_at.stage));
      }
    }
    __syncwarp();
  }
}

/// One warp for each stage loads that stage's keys and values: by TMA if the pages are large
/// enough, and otherwise with cp.async. It then widens any fp8, and zeroes dead values. It can
/// afford to wait for its loads, as the other stages have their own warps.
template <class T, Config config, Tiling tiling>
class StageLoader {
 public:
  TILE_DEVICE StageLoader(const WgmmaParameters& p, WgmmaShared<T, config, tiling>& shared,
                          u32 stage)
      : p_(p), shared_(shared), at_{stage} {}

  TILE_DEVICE void run() {
    tile::wait_for_predecessor();
    int block = at_.stage;
    for (u32 round = 0;; ++round) {
      const auto work_at = tile::PipelineState<work_stages>::after(round);
      shared_.work_ring.wait(work_at);
      const WorkTile& work = shared_.work[work_at.stage];
      const int blocks = tile::uniform(work.blocks);
      if (blocks == 0) return;
#pragma unroll 1
      for (; block < blocks; block += tiling.stages, at_.phase ^= 1) {
        const int first_key = tile::uniform(work.last_key) - block * tiling.keys;
        load<false>(shared_.k[at_.stage], shared_.k_ring, work, first_key);
        load<true>(shared_.v[at_.stage], shared_.v_ring, work, first_key);
      }
      block -= blocks;
      __syncwarp();
      shared_.work_ring.release(tile::PerThreadRelease{work_at.stage});
    }
  }

 private:
  using Source = KvLocator<T, config>;
  using Element = typename Source::Element;
  static constexpr int box_keys = tiling.box_keys(config);

  /// It is rebuilt from shared memory after each wait, as these warps have few registers.
  TILE_DEVICE Source source_of(const WorkTile& work) const {
    return {p_.prefill.batch, work.sequence, work.kv_head, work.keys};
  }
  /// With TMA each of the first few lanes issues a box. Without, each lane finds one key.
  static TILE_DEVICE int own_key(int first_key) {
    return first_key + tile::fresh_lane_index() * tile::max(box_keys, 1);
  }

  template <bool is_values, class Tile>
  TILE_DEVICE void load(Tile& to, tile::StageBarriers<tiling.stages>& ring, const WorkTile& work,
                        int first_key) {
    constexpr bool widens = sizeof(Element) < sizeof(typename Tile::Element);
    auto& landing = landing_in<Element>(to);
    const int entry = source_of(work).entry_of(own_key(first_key));
    ring.wait_until_free(at_);
    // A dead key does no harm, since the mask replaces its score.
    const bool clears =
        is_values && box_keys > 0 && source_of(work).brings_dead(first_key, tiling.keys);
    if constexpr (box_keys > 0) {
      const bool is_final = !widens && !clears;
      tile::Barrier& barrier =
          is_final ? ring.full(at_.stage) : shared_.landed[2 * at_.stage + is_values];
      load_boxes(landing, is_values ? p_.v : p_.k, source_of(work), first_key, entry, barrier);
      if (is_final) return;
      barrier.wait(widens ? at_.phase : clearings_++ % 2);
    } else {
      const Batch& batch = p_.prefill.batch;
      gather(landing, is_values ? batch.v : batch.k, source_of(work), first_key, entry);
    }
    if constexpr (widens) {
      widen_in_place<(tiling.rows > 128 ? 4 : 8)>(to);
      __syncwarp();
    }
    if (clears) source_of(work).clear_dead(to, first_key, {0, tiling.keys});
    tile::fence_async_proxy();
    __syncwarp();
    if (tile::lane_index() == 0) ring.full(at_.stage).arrive();
  }

  template <class Tile>
  static TILE_DEVICE void load_boxes(Tile& to, const tile::TensorMap& map, const Source& source,
                                     int first_key, int entry, tile::Barrier& barrier) {
    constexpr int panel_bytes = tiling.keys * tile::line_bytes;
    const int row = tile::fresh_lane_index() * box_keys;
    if (row == 0) barrier.arrive_expecting(sizeof(to));
    __syncwarp();
#pragma unroll
    for (int panel = 0; panel < sizeof(to) / panel_bytes; ++panel) {
      if (row >= tiling.keys) break;
      const int column = panel * tile::line_bytes / sizeof(Element);
      tile::load_box(
          reinterpret_cast<tile::u8*>(&to) + panel * panel_bytes + row * tile::line_bytes, map,
          source.coordinates(first_key + row, entry, column), barrier);
    }
    __syncwarp();
  }

  template <class Tile>
  static TILE_DEVICE void gather(Tile& to, const HeadTensor& cache, const Source& source,
                                 int first_key, int entry) {
#pragma unroll 1
    for (int row = 0; row < tiling.keys; row += tile::warp_size) {
      const int key = own_key(first_key + row);
      const Element* own = source.locate(cache, key, entry);
      entry = source.entry_of(key + tile::warp_size);
      copy_rows(to, row, own, 0, tile::min(tiling.keys - row, tile::warp_size));
    }
    tile::commit_copies();
    tile::wait_for_copies<0>();
    __syncwarp();
  }

  const WgmmaParameters& p_;
  WgmmaShared<T, config, tiling>& shared_;
  tile::PipelineState<tiling.stages> at_;
  u32 clearings_ = 0;
};

}  // namespace opkiln::attention
