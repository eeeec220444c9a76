// The shared memory of the Hopper prefill kernel, and the warps that fill it.
#pragma once

#include "ops/attention/gather.cuh"
#include "ops/attention/schedule.cuh"
#include "tile/stages.cuh"
#include "tile/tma.cuh"

namespace opkiln::attention {

/// Loaders run a tile or two ahead, and consumers store a tile during the next one.
inline constexpr int work_stages = 4;

template <class T, Shape shape, Design design>
struct HopperShared {
  static constexpr int consumer_warps = design.rows / 16;

  TILE_DEVICE void initialize() {
    work_ring.initialize(1, consumer_warps + design.stages);
    q_ring.initialize(1, consumer_warps);
    k_ring.initialize(1, consumer_warps);
    v_ring.initialize(1, consumer_warps);
  }

  tile::SharedTile<T, design.rows, shape.d> q;
  tile::SharedTile<Operand<T, shape>, design.keys, shape.d> k[design.stages];
  tile::SharedTile<Operand<T, shape>, design.keys, shape.dv> v[design.stages];
  QueryTile work[work_stages];

  tile::StageBarriers<work_stages> work_ring;
  tile::StageBarriers<1> q_ring;
  tile::StageBarriers<design.stages> k_ring;
  tile::StageBarriers<design.stages> v_ring;
};

/// By the whole block: zeroes the last rows of q, which are too few for another token's heads. No
/// load fills them, and what they held could score so high that their warp weighs each block twice.
template <class T, Shape shape, Design design>
TILE_DEVICE void clear_spare_queries(HopperShared<T, shape, design>& shared) {
  constexpr int spare = design.rows % shape.pack();
  constexpr int words = spare * tile::line_bytes / sizeof(u32);
  if constexpr (spare > 0) {
    for (int i = threadIdx.x; i < words; i += design.hopper_threads()) {
      for (auto& panel : shared.q.panels) {
        reinterpret_cast<u32*>(panel.from_row(design.rows - spare))[i] = 0;
      }
    }
    tile::publish_to_copy_engine();
  }
}

/// By one warp: tells the others of each tile, and loads its queries.
template <class T, Shape shape, Design design>
TILE_DEVICE void announce_tiles(const HopperParameters& p, HopperShared<T, shape, design>& shared) {
  using Tiles = Schedule<shape, design>;
  const bool is_leader = tile::lane_index() == 0;
  constexpr bool is_dense = shape.form.is_dense();
  Window<int, u32> window;
  for (u32 round = 0;; ++round) {
    const auto at = tile::Cursor<work_stages>::after(round);
    // A dense call's tiles follow from its shapes.
    if (!is_dense) tile::wait_for_predecessor();
    const QueryTile work = Tiles::at(p.prefill, round, window);
    if (is_leader) {
      shared.work_ring.wait_until_free(at);
      shared.work[at.stage] = work;
      shared.work_ring.full(at.stage).arrive();
    }
    if (work.blocks == 0) return;
    tile::wait_for_predecessor();
    if (is_leader) {
      shared.q_ring.acquire(tile::Cursor<1>::after(round),
                            Tiles::tokens * Tiles::pack * shape.q_row_bytes());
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

/// By one warp for each stage: loads the blocks of keys and values that go there. A block of live
/// keys in large enough pages comes through the copy engine. The warp gathers any other itself, and
/// can afford to wait for it, as the other stages have warps of their own. It widens an fp8 cache.
template <class T, Shape shape, Design design>
TILE_DEVICE void load_blocks(const HopperParameters& p, HopperShared<T, shape, design>& shared,
                             int stage) {
  constexpr int box_keys = design.box_keys(shape);
  // Three warpgroups leave few registers, and gather only at the ends of a sequence.
  constexpr int unrolling = design.rows > 128 ? 1 : 4;
  const View& view = p.prefill.view;
  const int lane = tile::lane_index();

  tile::Cursor<design.stages> at{static_cast<u32>(stage)};
  tile::wait_for_predecessor();
  int block = stage;
  for (u32 round = 0;; ++round) {
    const auto work_at = tile::Cursor<work_stages>::after(round);
    shared.work_ring.wait(work_at);
    const QueryTile& work = shared.work[work_at.stage];
    if (work.blocks == 0) return;
    // Made anew from shared memory after each wait, as these warps have few registers.
    const auto source_of = [&] { return KeySource<T, shape>(view, work.sequence, work.kv_head); };
#pragma unroll 1
    for (; block < work.blocks; block += design.stages, at.lap ^= 1) {
      const int first_key = work.last_key - block * design.keys;
      const bool by_boxes = box_keys > 0 && source_of().are_live(first_key, design.keys);
      // Each of the first few lanes has a box. Where there are none, every lane has a key.
      const int own_key = first_key + lane * tile::max(box_keys, 1);
      const int entry = source_of().entry_of(own_key);
      const auto load = [&](auto& to, auto& ring, const tile::TensorMap& map, const Heads& cache) {
        ring.wait_until_free(at);
        const auto source = source_of();
        if (by_boxes) {
          if (lane == 0) ring.full(stage).arrive_expecting(sizeof(to));
          __syncwarp();
#pragma unroll
          for (int panel = 0; panel < to.panel_count; ++panel) {
            if (lane * box_keys >= design.keys) break;
            tile::load_box(to.panels[panel].from_row(lane * box_keys), map,
                           source.coordinates(own_key, entry, panel * tile::tile_depth),
                           ring.full(stage));
          }
          return;
        }
        int next_entry = entry;
#pragma unroll 1
        for (int row = 0; row < design.keys; row += tile::warp_size) {
          const int key = first_key + row + lane;
          const auto* own =
              source.locate(cache, key, box_keys > 0 ? source.entry_of(key) : next_entry);
          next_entry = source.entry_of(key + tile::warp_size);
          const int count = tile::min(design.keys - row, tile::warp_size);
          if constexpr (shape.has_float8_cache) {
            copy_rows<false, unrolling>(bytes_in(to), row, own, 0, count);
          } else {
            copy_rows<false, unrolling>(to, row, own, 0, count);
          }
        }
        tile::commit_copies();
        tile::wait_for_copies<0>();
        if constexpr (shape.has_float8_cache) {
          __syncwarp();
          widen_in_place(to);
        }
        tile::publish_to_copy_engine();
        __syncwarp();
        if (lane == 0) ring.full(stage).arrive();
      };
      load(shared.k[stage], shared.k_ring, p.k, view.k);
      load(shared.v[stage], shared.v_ring, p.v, view.v);
    }
    block -= work.blocks;
    __syncwarp();
    shared.work_ring.release(work_at.stage);
  }
}

}  // namespace opkiln::attention
