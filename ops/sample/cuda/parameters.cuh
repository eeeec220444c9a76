// What the host and the sample kernels agree on.
#pragma once

#include "ops/sample/draw.cuh"

namespace opkiln::sample {

/// Every kernel sums the weights of a chunk in float32, left to right, and chunks in fixed point.
/// So all of them draw the same token, however they split the row.
inline constexpr int chunk_size = 4;

/// How the blocks that share a row reach each other.
enum class Link : tile::u8 { none, cluster, workspace };

TILE_PORTABLE constexpr int most_row_blocks(Link link) { return link == Link::workspace ? 32 : 8; }

/// An upper bound on the shared memory that a block needs besides its logits.
inline constexpr int scratch_bytes = 5 << 10;

/// What the blocks of one row tell each other through the workspace. The first launch writes
/// `peaks` and clears the rest. Each word of the rest says itself whether it has arrived, so it
/// needs no fence.
struct Exchange {
  static constexpr int blocks = most_row_blocks(Link::workspace);

  u64 peaks[blocks];
  /// Double-buffered, since one block may reach the next sum while another reads this one.
  u64 sums[2][blocks];
  /// The count in the low half, and in the high half the blocks that have added to it.
  u64 bins[most_radix_passes][bin_count];
  u64 token;
  u64 padding[blocks - 1];  ///< Keeps the rows in cache lines of their own.
};

/// A tensor with the stride of its batch axis, or a number for every row.
struct PerRow {
  union {
    void* data;
    float number;
    tile::i64 integer;
  };
  tile::i64 stride;
};

struct Parameters {
  PerRow logits, seeds, offsets, temperature, top_k, top_p, min_p, tokens;
  tile::i64 batch;
  tile::i64 vocabulary;
  tile::i64 column_stride;
  tile::i64 thread_chunks;
  int log2_row_blocks;  ///< Of a staged kernel.
  float fixed_one;
  tile::Divisor row_blocks;  ///< Of the spread kernel.
  Exchange* exchanges;       ///< One for each row, if rows have several blocks.
};

}  // namespace opkiln::sample
