// What the host and the kernels agree on.
#pragma once

#include "tile/portable.cuh"

namespace opkiln::kv_cache {

/// Of the narrower dtype, if the rows and the caches differ.
inline constexpr int chunk_bytes = 16;
inline constexpr int block_threads = 256;

TILE_PORTABLE constexpr int chunk_size_of(int row_element_bytes, int cache_element_bytes) {
  return chunk_bytes / tile::min(row_element_bytes, cache_element_bytes);
}

/// The keys' operands, or the values'. The queries' result counts as a cache with a page for each
/// token. Strides count elements.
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

/// What rope adds to an append.
struct TurnOperands {
  HalfOperands queries;
  const void* positions;
  tile::i64 position_stride;
  const void* table;
  tile::i64 table_rows;
  tile::i64 pairs;
  struct {
    tile::i64 position;
    tile::i64 column;
  } table_strides;
  const void* query_norm;
  const void* key_norm;
  tile::i64 query_norm_stride;
  tile::i64 key_norm_stride;
  float eps;
  float weight_offset;
};

/// In the tuned rope, a lane holds this much of a head.
inline constexpr int lane_pairs = 4;
inline constexpr int lane_features = 2 * lane_pairs;
inline constexpr int heads_block_threads = 128;

TILE_PORTABLE constexpr int head_lanes_of(int d) {
  return tile::ceil_power_of_two(d / lane_features);
}

/// What the tuned rope compiles in.
struct HeadsShape {
  int d;
  int r;
  int dv;
  int count;  ///< Heads for each lane.
  bool constant_indices;
};

struct HeadsParameters {
  tile::u32 warps;
  tile::Divisor token_warps;
  tile::u32 query_warps;  ///< Of a token.
  tile::u32 query_heads;
  tile::u32 key_heads;
  tile::Divisor page_size;
  /// Lets the next kernel become resident before the previous one has finished.
  bool releases_at_once;
  TurnOperands turn;
  Operands operands;
};

struct GeneralTurnParameters {
  TurnOperands turn;
  Operands operands;
  tile::i64 tokens;
  tile::i64 query_heads;
  tile::i64 key_heads;
  tile::i64 page_size;
};

}  // namespace opkiln::kv_cache
