// The static tile scheduler of the persistent prefill kernels.
//
// A sequence's heads are cut into sections whose keys fit in L2. The last section runs from its
// longest causal tile to its shortest, the one before it the other way, and so on, so that cost
// changes smoothly along the list of tiles. Blocks take that list in a snake order, forward in even
// rounds (waves) and backward in odd ones, which balances their loads.
#pragma once

#include "ops/attention/cuda/scores.cuh"
#include "ops/attention/cuda/work_scan.cuh"

namespace opkiln::attention {

/// A tile of queries, whose rows RowMap describes, and the blocks of keys that it sees.
struct WorkTile {
  Sequence<int> sequence;
  int first_token;
  int first_head;
  int kv_head;
  int last_key;  ///< The start of its last block of keys. The main loop runs backward from it.
  int blocks;    ///< At least 1, even if all keys are masked. 0 marks the end of the work.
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
    const Batch& batch = p.batch;
    const u32 packs = static_cast<u32>(batch.heads) / pack;
    const auto count_tiles = [&](const Sequence<int>& sequence) -> u32 {
      return sequence.q_len > p.split_queries ? packs * tile::ceil_div<u32>(sequence.q_len, tokens)
                                              : 0;
    };
    WorkScan scan(batch, config.indexing, scan_state, count_tiles);
    const u32 place = round % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x;
    WorkTile work{};
    u32 offset;
    if (!scan.seek(round * gridDim.x + place, work.sequence, offset)) return work;
    const Sequence<int>& sequence = work.sequence;

    const u32 tiles = tile::ceil_div<u32>(sequence.q_len, tokens);
    const u32 held_keys = tile::max(tile::min(sequence.kv_len, static_cast<int>(batch.window)), 1);
    const u32 width = tile::min(tile::max(l2_keys / held_keys, 1U) * (config.group / pack), packs);
    const u32 sections = tile::ceil_div(packs, width);
    const u32 section = offset / (width * tiles);
    const u32 within = offset - section * width * tiles;
    const u32 own_width = tile::min(width, packs - section * width);
    const u32 later_sections =
        (static_cast<u32>(batch.sequences) - sequence.index) * sections - 1 - section;
    const u32 rank = within / own_width;
    work.first_token = (later_sections % 2 == 0 ? tiles - 1 - rank : rank) * tokens;
    work.first_head = (section * width + within - rank * own_width) * pack;
    work.kv_head = work.first_head / config.group;

    const Range<int> keys = batch.visible_keys(
        sequence, work.first_token, tile::min(work.first_token + tokens, sequence.q_len) - 1);
    const int last_block = tile::max(keys.end - 1, 0) / tiling.keys;
    work.last_key = last_block * tiling.keys;
    work.blocks = tile::max(last_block - keys.begin / tiling.keys, 0) + 1;
    return work;
  }

 private:
  /// The keys of a section take a third of L2: two sections are in flight where one ends, and each
  /// half of L2 may hold its own copy.
  static constexpr u32 l2_keys = (16 << 20) / config.key_and_value_bytes();
};

}  // namespace opkiln::attention
