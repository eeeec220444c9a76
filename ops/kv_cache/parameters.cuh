// What the host and the append kernels agree on.
#pragma once

#include "tile/portable.cuh"

namespace opkiln::kv_cache {

/// Of the narrower dtype, if the rows and the caches differ.
inline constexpr int chunk_bytes = 16;
inline constexpr int block_threads = 256;

TILE_PORTABLE constexpr int chunk_size_of(int row_element_bytes, int cache_element_bytes) {
  return chunk_bytes / tile::min(row_element_bytes, cache_element_bytes);
}

/// The keys' operands, or the values'. Strides count elements.
struct HalfOperands {
  const void* rows;
  void* cache;
  const void* scale_tensor;
  float scale_number;
  tile::i64 width;
  struct {
    tile::i64 token;
    tile::i64 head;
    tile::i64 column;
  } row_strides;
  struct {
    tile::i64 page;
    tile::i64 token;
    tile::i64 head;
    tile::i64 column;
  } cache_strides;
};

struct Operands {
  HalfOperands keys;
  HalfOperands values;
  const void* places;
  tile::i64 place_stride;
  tile::i64 capacity;
};

struct ChunksParameters {
  Operands operands;
  tile::u32 threads;
  tile::Divisor head_chunks;  ///< Of the wider half.
  tile::Divisor heads;
  tile::Divisor page_size;
};

struct GeneralParameters {
  Operands operands;
  tile::i64 tokens;
  tile::i64 heads;
  tile::i64 page_size;
};

}  // namespace opkiln::kv_cache
