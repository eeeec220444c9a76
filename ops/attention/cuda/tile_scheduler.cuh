// The static tile scheduler of the persistent prefill kernels.
//
// A sequence's heads are cut into sections whose keys fit in L2. The last section runs from its
// longest causal tile to its shortest, the one before it the other way, and so on, so that cost
// changes smoothly along the list of tiles. Blocks take that list in a snake order, forward in even
// rounds (waves) and backward in odd ones, which balances their loads.
#pragma once

#include "ops/attention/cuda/masks.cuh"
#include "ops/attention/cuda/work_scan.cuh"

namespace opkiln::attention {

/// By a whole warp: finds the tile that one of `takers` blocks or clusters has in `round`, if any
/// is left, and calls `found(sequence, pack_index, tile_index)`. Call it in order of round, with
/// the same `scan_state`. A sequence has `tiles_of(sequence)` tiles for each `pack` heads, unless
/// it has at most `skipped_queries`.
template <Config config, int pack, class TilesOf, class Found>
TILE_DEVICE void find_tile(const Batch& batch, int skipped_queries, u32 round, u32 taker,
                           u32 takers, ScanState& scan_state, TilesOf tiles_of, Found found) {
  // The keys of a section take a third of L2: two sections are in flight where one ends, and each
  // half of L2 may hold its own copy.
  constexpr u32 l2_keys = (16 << 20) / config.key_and_value_bytes();
  const u32 packs = static_cast<u32>(batch.heads) / pack;
  WorkScan scan(batch, config.indexing, config.indexing.is_uniform(), scan_state,
                [&](const Sequence<int>& each) -> u32 {
                  return each.q_len > skipped_queries ? packs * tiles_of(each) : 0;
                });
  Sequence<int> sequence;
  u32 offset;
  if (!scan.seek(round * takers + (round % 2 == 0 ? taker : takers - 1 - taker), sequence, offset))
    return;

  const u32 tiles = tiles_of(sequence);
  const u32 held_keys = tile::max(tile::min(sequence.kv_len, static_cast<int>(batch.window)), 1);
  const u32 width = tile::min(tile::max(l2_keys / held_keys, 1U) * (config.group / pack), packs);
  const u32 sections = tile::ceil_div(packs, width);
  const u32 section = offset / (width * tiles);
  const u32 within = offset - section * width * tiles;
  const u32 own_width = tile::min(width, packs - section * width);
  const u32 later_sections =
      (static_cast<u32>(batch.sequences) - sequence.index) * sections - 1 - section;
  const u32 rank = within / own_width;
  found(sequence, section * width + within - rank * own_width,
        later_sections % 2 == 0 ? tiles - 1 - rank : rank);
}

/// The blocks of `block_keys` that cover some keys. There is at least one, even if they are none.
template <int block_keys>
TILE_DEVICE Range<int> blocks_of(Range<int> keys) {
  const int last = tile::max(keys.end - 1, 0) / block_keys;
  return {tile::min(keys.begin / block_keys, last), last + 1};
}

/// A tile of queries, whose rows RowMap describes, and the blocks of keys that it sees.
struct WorkTile {
  Sequence<int> sequence;
  Range<int> keys;
  int first_token;
  int first_head;
  int kv_head;
  int last_key;  ///< The start of its last block of keys. The main loop runs backward from it.
  int blocks;    ///< 0 marks the end of the work.
};

template <Config config, Tiling tiling>
class TileScheduler {
 public:
  static constexpr int pack = config.pack();
  static constexpr int tokens = tiling.rows / pack;

  static TILE_DEVICE RowMap<pack> rows_of(const WorkTile& work, int first_row) {
    return {work.first_token, tile::min(work.first_token + tokens, work.sequence.q_len),
            work.first_head, first_row};
  }

  /// By a whole warp: this block's tile in `round`. Call it in order, with the same `scan_state`.
  static TILE_DEVICE WorkTile at(const PrefillParameters& p, u32 round, ScanState& scan_state) {
    const auto tiles_of = [](const Sequence<int>& sequence) {
      return tile::ceil_div<u32>(sequence.q_len, tokens);
    };
    WorkTile work{};
    const auto describe = [&](const Sequence<int>& sequence, u32 pack_index, u32 tile_index) {
      work.sequence = sequence;
      work.first_token = tile_index * tokens;
      work.first_head = pack_index * pack;
      work.kv_head = work.first_head / config.group;
      const int last_token = rows_of(work, 0).end_token - 1;
      work.keys = seen_keys<config>(p.batch, work.sequence, work.first_token, last_token).by_any;
      const Range<int> blocks = blocks_of<tiling.keys>(work.keys);
      work.last_key = (blocks.end - 1) * tiling.keys;
      work.blocks = blocks.size();
    };
    find_tile<config, pack>(p.batch, p.split_queries, round, blockIdx.x, gridDim.x, scan_state,
                            tiles_of, describe);
    return work;
  }
};

}  // namespace opkiln::attention
