// The warps that load the keys and values of the wgmma prefill kernel.
#pragma once

#include "ops/attention/cuda/prefill_shared.cuh"

namespace opkiln::attention {

/// The three ways for a warp to fill stages, and the steps that they share.
template <class T, Config config, Tiling tiling>
class LoaderWarp {
 public:
  using Shared = WgmmaShared<T, config, tiling>;

  TILE_DEVICE LoaderWarp(const WgmmaParameters& p, Shared& shared) : p_(p), shared_(shared) {}

  /// Fills one stage: by TMA if the pages are large enough, and otherwise with cp.async. It can
  /// afford to wait for its loads, as the other stages have their own warps.
  TILE_DEVICE void fill_stage(u32 stage) {
    at_.stage = stage;
    int index = stage;
    for_each_work([&](const WorkTile& work) {
#pragma unroll 1
      for (; index < work.blocks; index += tiling.stages, at_.phase ^= 1) {
        const int key = work.last_key - index * tiling.keys;
        const int entry = entry_of(work, key);
        start<false>(work, key, entry);
        if (!is_final<false>(work, key)) finish(shared_.k, shared_.k_ring, 0, {0, tiling.keys}, [] {});
        start<true>(work, key, entry);
        if (is_final<true>(work, key)) continue;
        finish(shared_.v, shared_.v_ring, 1, {0, tiling.keys}, [&] {
          if (box_keys > 0) source_of(work).clear_dead(shared_.v[at_.stage], key, {0, tiling.keys});
        });
      }
      index -= work.blocks;
    });
  }

  /// Issues all of a tile's TMA loads, for widen_rows().
  template <class LoadQueries>
  TILE_DEVICE void issue_boxes(const WorkTile& work, LoadQueries load_queries) {
    int entry = entry_of(work, work.last_key);
#pragma unroll 1
    for (int index = 0; index < work.blocks; ++index, at_.advance()) {
      const int key = work.last_key - index * tiling.keys;
      const int next_entry = entry_of(work, tile::max(key - tiling.keys, 0));
      start<false>(work, key, entry);
      if (index == 0) load_queries();
      start<true>(work, key, entry);
      entry = next_entry;
    }
  }

  /// Widens a share of the rows of every stage. A warp that took whole tiles would hold back the
  /// consumer warps on its own scheduler, and with them their warpgroups.
  TILE_DEVICE void widen_rows(int warp) {
    constexpr int unit = tile::min(config.d, config.dv) > 128 ? 8 : 16;
    const Range<int> rows{tiling.keys / unit * warp / Shared::loader_warps * unit,
                          tiling.keys / unit * (warp + 1) / Shared::loader_warps * unit};
    for_each_work([&](const WorkTile& work) {
      const Source source = source_of(work);
      int key = work.last_key;
#pragma unroll 1
      for (int left = work.blocks; left > 0; --left, key -= tiling.keys, at_.advance()) {
        if constexpr (!config.has_float8_queries) finish(shared_.k, shared_.k_ring, 0, rows, [] {});
        finish(shared_.v, shared_.v_ring, 1, rows, [&] {
          if (source.brings_dead(key, tiling.keys)) source.clear_dead(shared_.v[at_.stage], key, rows);
        });
      }
    });
  }

 private:
  using Source = KvLocator<T, config>;
  using Element = typename Source::Element;
  static constexpr int box_keys = tiling.box_keys(config);

  template <class Visit>
  TILE_DEVICE void for_each_work(Visit visit) const {
    tile::wait_for_predecessor();
    for (u32 round = 0;; ++round) {
      const auto at = tile::PipelineState<work_stages>::after(round);
      shared_.work_ring.wait(at);
      if (shared_.work[at.stage].blocks == 0) return;
      visit(shared_.work[at.stage]);
      __syncwarp();
      shared_.work_ring.release(tile::PerThreadRelease{at.stage});
    }
  }
  /// It is rebuilt from shared memory after each wait, as these warps have few registers.
  TILE_DEVICE Source source_of(const WorkTile& work) const {
    return {p_.prefill.batch, work.sequence, work.kv_head, work.keys};
  }
  /// With TMA each of the first few lanes issues a box. Without, each lane finds one key.
  static TILE_DEVICE int own_row() { return tile::lane_index() * tile::max(box_keys, 1); }
  TILE_DEVICE int entry_of(const WorkTile& work, int first_key) const {
    return source_of(work).entry_of(first_key + own_row());
  }

  /// Whether TMA can signal the consumers itself. A dead key does no harm, unlike a dead value,
  /// since the mask replaces its score.
  template <bool is_values>
  TILE_DEVICE bool is_final(const WorkTile& work, int first_key) const {
    if (box_keys == 0) return false;
    if (!is_values) return config.has_float8_cache == config.has_float8_queries;
    return !config.has_float8_cache && !source_of(work).brings_dead(first_key, tiling.keys);
  }

  /// Starts the loads, once the stage is free.
  template <bool is_values>
  TILE_DEVICE void start(const WorkTile& work, int first_key, int entry) const {
    auto& ring = is_values ? shared_.v_ring : shared_.k_ring;
    const auto load = [&](auto& to, const tile::TensorMap& map, const HeadTensor& cache) {
      ring.wait_until_free(at_);
      if constexpr (box_keys > 0) {
        load_boxes(landing_in<Element>(to), map, source_of(work), first_key, entry,
                   is_final<is_values>(work, first_key) ? ring.full(at_.stage)
                                                        : shared_.landed[2 * at_.stage + is_values]);
      } else {
        gather(landing_in<Element>(to), cache, source_of(work), first_key, entry);
      }
    };
    if constexpr (is_values) {
      load(shared_.v[at_.stage], p_.v, p_.prefill.batch.v);
    } else {
      load(shared_.k[at_.stage], p_.k, p_.prefill.batch.k);
    }
  }

  /// Waits for the loads, widens any fp8 in `rows`, and signals the consumers after `then()`.
  template <class Tile, class Then>
  TILE_DEVICE void finish(Tile (&tiles)[tiling.stages], tile::StageBarriers<tiling.stages>& ring,
                          int is_values, Range<int> rows, Then then) {
    if constexpr (box_keys > 0) {
      const u32 barrier = 2 * at_.stage + is_values;
      shared_.landed[barrier].wait(landed_phases_ >> barrier & 1);
      landed_phases_ ^= 1 << barrier;
    } else {
      tile::wait_for_copies<0>();
      __syncwarp();
    }
    if constexpr (sizeof(Element) < sizeof(typename Tile::Element)) {
      widen_in_place(tiles[at_.stage], rows.begin, rows.size());
      __syncwarp();
    }
    then();
    tile::fence_async_proxy();
    __syncwarp();
    if (tile::lane_index() == 0) ring.full(at_.stage).arrive();
  }

  template <class Tile>
  static TILE_DEVICE void load_boxes(Tile& to, const tile::TensorMap& map, const Source& source,
                                     int first_key, int entry, tile::Barrier& barrier) {
    const int row = own_row();
    if (row == 0) barrier.arrive_expecting(sizeof(to));
    __syncwarp();
#pragma unroll
    for (int panel = 0; panel < sizeof(to) / (tiling.keys * tile::line_bytes); ++panel) {
      if (row >= tiling.keys) break;
      const int column = panel * tile::line_bytes / sizeof(Element);
      tile::load_box(reinterpret_cast<tile::u8*>(&to) + (panel * tiling.keys + row) * tile::line_bytes,
                     map, source.coordinates(first_key + row, entry, column), barrier);
    }
    __syncwarp();
  }

  template <class Tile>
  static TILE_DEVICE void gather(Tile& to, const HeadTensor& cache, const Source& source,
                                 int first_key, int entry) {
#pragma unroll 1
    for (int row = 0; row < tiling.keys; row += tile::warp_size) {
      const int key = first_key + row + tile::lane_index();
      const Element* own = source.locate(cache, key, entry);
      entry = source.entry_of(key + tile::warp_size);
      copy_rows(to, row, own, 0, tile::min(tiling.keys - row, tile::warp_size));
    }
    tile::commit_copies();
  }

  const WgmmaParameters& p_;
  Shared& shared_;
  tile::PipelineState<tiling.stages> at_;
  u32 landed_phases_ = 0;  ///< A bit for each of `landed`.
};

}  // namespace opkiln::attention
