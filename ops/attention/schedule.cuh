// The order in which persistent blocks take the tiles of a prefill.
//
// A sequence's heads are cut into sections whose keys fit in L2. The last section runs from its
// longest causal tile to its shortest, the one before it the other way, and so on, so that cost
// changes smoothly along the list. Blocks deal the list out back and forth, which cancels the
// slope.
#pragma once

#include "ops/attention/softmax.cuh"
#include "ops/attention/walk.cuh"

namespace opkiln::attention {

/// Row r is token first_token + r / pack of the sequence, in head first_head + r % pack.
struct QueryTile {
  Sequence<int> sequence;
  int first_token;
  int first_head;
  int kv_head;
  int last_key;  ///< Where its last block of keys begins. Blocks are taken from there downward.
  int blocks;    ///< At least 1, if all masked; 0 after the last tile.
};

template <Shape shape, Design design>
class Schedule {
 public:
  static constexpr int pack = shape.pack();
  static constexpr int tokens = design.rows / pack;

  static TILE_DEVICE RowMap<pack> rows_of(const QueryTile& work, int first_row) {
    return {work.first_token, tile::min(work.first_token + tokens, work.sequence.q_len),
            work.first_head, first_row};
  }

  /// By a whole warp: this block's tile in a round. Rounds come in order, with the same window.
  static TILE_DEVICE QueryTile at(const PrefillParameters& p, u32 round, Window<int, u32>& window) {
    const View& view = p.view;
    const u32 packs = static_cast<u32>(view.heads) / pack;
    const auto count_tiles = [&](const Sequence<int>& sequence) -> u32 {
      return sequence.q_len > p.split_queries ? packs * tile::ceil_div<u32>(sequence.q_len, tokens)
                                              : 0;
    };
    Walk walk(view, shape.form, window, count_tiles);
    const u32 place = round % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x;
    QueryTile work{};
    u32 offset;
    if (!walk.seek(round * gridDim.x + place, work.sequence, offset)) return work;
    const Sequence<int>& sequence = work.sequence;

    const u32 tiles = tile::ceil_div<u32>(sequence.q_len, tokens);
    const u32 held_keys = tile::max(tile::min(sequence.kv_len, static_cast<int>(view.window)), 1);
    const u32 width = tile::min(tile::max(l2_keys / held_keys, 1U) * (shape.group / pack), packs);
    const u32 sections = tile::ceil_div(packs, width);
    const u32 section = offset / (width * tiles);
    const u32 within = offset - section * width * tiles;
    const u32 own_width = tile::min(width, packs - section * width);
    const u32 later_sections =
        (static_cast<u32>(view.batch) - sequence.index) * sections - 1 - section;
    const u32 rank = within / own_width;
    work.first_token = (later_sections % 2 == 0 ? tiles - 1 - rank : rank) * tokens;
    work.first_head = (section * width + within - rank * own_width) * pack;
    work.kv_head = work.first_head / shape.group;

    const Keys<int> keys = view.seen_by(sequence, work.first_token,
                                        tile::min(work.first_token + tokens, sequence.q_len) - 1);
    const int last_block = tile::max(keys.end - 1, 0) / design.keys;
    work.last_key = last_block * design.keys;
    work.blocks = tile::max(last_block - keys.begin / design.keys, 0) + 1;
    return work;
  }

 private:
  /// Two sections are in flight where one ends, and each half of L2 may hold its own copy.
  static constexpr u32 l2_keys = (16 << 20) / shape.key_and_value_bytes();
};

}  // namespace opkiln::attention
