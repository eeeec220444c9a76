// What the host and the sample kernels agree on.
#pragma once

#include "tile/portable.cuh"

namespace opkiln::sample {

/// Every kernel sums the weights of a chunk in float32, left to right, and chunks as integers. So
/// all of them draw the same token, however they cut the row.
inline constexpr int chunk_size = 4;
inline constexpr int most_row_blocks = 8;
/// Covers the shared memory that a block needs besides its logits.
inline constexpr int scratch_bytes = 5 << 10;

template <class Pointer>
struct PerRow {
  Pointer data;
  tile::i64 stride;
};

struct Parameters {
  PerRow<const void*> logits;
  PerRow<const void*> seeds;
  PerRow<const void*> offsets;
  PerRow<const void*> temperature;
  PerRow<const void*> top_k;
  PerRow<const void*> top_p;
  PerRow<const void*> min_p;
  PerRow<tile::i64*> tokens;
  tile::i64 batch;
  tile::i64 vocabulary;
  tile::i64 column_stride;
  tile::i64 thread_chunks;
  int log2_row_blocks;
  float unit;
};

}  // namespace opkiln::sample
