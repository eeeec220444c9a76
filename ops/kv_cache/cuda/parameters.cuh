// What the host and the fast kernels agree on. Strides count elements.
#pragma once

#include "tile/portable.cuh"

namespace opkiln::kv_cache {

using tile::i64;
using tile::u32;

/// What a thread moves at once, counted in the narrower dtype of the rows and the caches.
inline constexpr int chunk_bytes = 16;
inline constexpr int append_threads = 256;

TILE_PORTABLE constexpr int chunk_size_of(int row_element_bytes, int cache_element_bytes) {
  return chunk_bytes / tile::min(row_element_bytes, cache_element_bytes);
}

/// New keys or values, and their cache. For queries, the output acts as a cache of page size 1.
struct RowOperands {
  const void* rows;
  void* cache;
  const void* scale_tensor;
  float scale_number;
  i64 width;
  struct {
    i64 token, head;
  } row_strides;
  i64 scale_stride;  ///< From head to head, so 0 if all have one scale.
  struct {
    i64 page, token, head, column;
  } cache_strides;
};

struct AppendOperands {
  RowOperands keys;
  RowOperands values;
  const void* slots;
  i64 slot_stride;
  i64 capacity;  ///< The slots of the cache.
};

struct AppendParameters {
  AppendOperands append;
  u32 threads;
  tile::Divisor head_chunks;  ///< The chunks in a key or a value, whichever is wider.
  tile::Divisor heads;
  tile::Divisor page_size;
};

/// In the rope kernel, a lane holds this much of a head, or twice as much of one wider than a warp.
inline constexpr int lane_pairs = 4;
inline constexpr int lane_features = 2 * lane_pairs;
inline constexpr int widest_head = 2 * tile::warp_size * lane_features;
inline constexpr int rope_threads = 128;

/// The lanes that share a head. A key's lanes hold its value too, so the wider of the two counts.
TILE_PORTABLE constexpr int head_lanes_of(int width) {
  return tile::min(tile::ceil_power_of_two(width / lane_features), tile::warp_size);
}

struct RopeOperands {
  RowOperands queries;
  const void* positions;
  i64 position_stride;
  const void* table;
  i64 table_shape[2];
  i64 table_strides[2];
  const void* query_norm;
  const void* key_norm;
  const void* value_norm;
  float value_weight;  ///< In place of `value_norm`, if the call gives a number.
  float eps;
  float weight_offset;
};

struct AxisOperands {
  const void* pair_axes;
  i64 pair_stride;
  i64 axis_stride;  ///< Of the positions.
  u32 count;
};

struct RopeParameters {
  u32 warps;
  tile::Divisor token_warps;
  u32 query_warps;  ///< The first of a token's warps take its queries, and the rest its keys.
  u32 query_heads;
  u32 key_heads;
  tile::Divisor page_size;
  /// Lets the next kernel become resident before the previous one has finished.
  bool releases_early;
  RopeOperands rope;
  AppendOperands append;
  AxisOperands axes;
};

}  // namespace opkiln::kv_cache
