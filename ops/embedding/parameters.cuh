// What the host and the embedding kernels agree on.
#pragma once

#include "tile/leading_axes.cuh"

namespace opkiln::embedding {

inline constexpr int block_threads = 256;
inline constexpr int chunk_bytes = 16;
/// A thread makes two trips to memory in a row, so it needs more in flight than a copy does.
inline constexpr int thread_chunks = 4;

/// Strides count elements.
struct Operands {
  const void* table;
  const void* ids;
  void* y;
  tile::i64 vocabulary;
  tile::i64 width;
  tile::i64 table_row_stride;
};

struct ChunksParameters {
  Operands operands;
  tile::u32 threads;
  tile::Divisor row_threads;
  tile::LeadingAxes<tile::u32> axes;
};

}  // namespace opkiln::embedding
