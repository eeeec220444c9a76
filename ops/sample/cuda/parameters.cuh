// What the host and the sample kernels agree on.
#pragma once

#include "tile/portable.cuh"

namespace opkiln::sample {

/// Every kernel sums the weights of a chunk in float32, left to right, and chunks in fixed point.
/// So all of them draw the same token, however they split the row.
inline constexpr int chunk_size = 4;
inline constexpr int most_row_blocks = 8;
/// An upper bound on the shared memory that a block needs besides its logits.
inline constexpr int scratch_bytes = 5 << 10;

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
  int log2_row_blocks;
  float fixed_one;
};

}  // namespace opkiln::sample
