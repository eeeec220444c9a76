// append_kv on the GPU. A scale's type is void if the call gives a number.
#pragma once

#include "ops/kv_cache/parameters.cuh"
#include "tile/grid.cuh"

namespace opkiln::kv_cache {

using tile::i64;
using tile::u32;

template <class Scale>
TILE_DEVICE float scale_of(const HalfOperands& half) {
  if constexpr (tile::is_same<Scale, void>) {
    return half.scale_number;
  } else {
    return tile::to_float(*static_cast<const Scale*>(half.scale_tensor));
  }
}

template <class T>
TILE_DEVICE const T* source_row(const HalfOperands& half, i64 token, i64 head) {
  return static_cast<const T*>(half.rows) + token * half.row_strides.token +
         head * half.row_strides.head;
}

TILE_DEVICE i64 slot_offset(const HalfOperands& half, i64 page, i64 offset) {
  return page * half.cache_strides.page + offset * half.cache_strides.token;
}

template <class T>
TILE_DEVICE T* cache_row(const HalfOperands& half, i64 page, i64 offset, i64 head) {
  return static_cast<T*>(half.cache) + slot_offset(half, page, offset) +
         head * half.cache_strides.head;
}

template <class Stored, class T, int count>
TILE_DEVICE tile::Vector<Stored, count> to_stored(const tile::Vector<T, count>& chunk,
                                                  float scale) {
  if constexpr (tile::is_same<Stored, T>) {
    if (scale == 1) return chunk;
  }
  return tile::Vector<Stored, count>::generate([&](int i) { return chunk[i] / scale; });
}

template <class Stored, class T>
TILE_DEVICE Stored to_stored(T element, float scale) {
  if constexpr (tile::is_same<Stored, T>) {
    if (scale == 1) return element;
  }
  return tile::from_float<Stored>(tile::to_float(element) / scale);
}

/// One row of any strides, by one warp.
template <class T, class Stored>
TILE_DEVICE void append_row(const HalfOperands& half, const T* from, Stored* to, float scale) {
#pragma unroll 1
  for (i64 column = tile::lane_index(); column < half.width; column += tile::warp_size) {
    to[column * half.cache_strides.column] =
        to_stored<Stored>(from[column * half.row_strides.column], scale);
  }
}

/// For aligned rows. A thread moves one chunk of a key and the same chunk of its value.
template <class T, class Stored, class Place, class KeyScale, class ValueScale>
TILE_DEVICE void append_chunks(const ChunksParameters& p) {
  constexpr int chunk_size = chunk_size_of(sizeof(T), sizeof(Stored));
  const auto& [keys, values, places, place_stride, capacity] = p.operands;

  const u32 thread = blockIdx.x * block_threads + threadIdx.x;
  const u32 row = p.head_chunks.quotient(thread);
  const u32 token = p.heads.quotient(row);
  const u32 head = row - token * p.heads.value;
  const i64 column = i64{thread - row * p.head_chunks.value} * chunk_size;
  const bool live = thread < p.threads;
  const bool has_key = live && column < keys.width;
  const bool has_value = live && column < values.width;
  const T* key_source = source_row<T>(keys, token, head) + column;
  const T* value_source = source_row<T>(values, token, head) + column;
  const Place* place_source = static_cast<const Place*>(places) + token * place_stride;

  // Spend the wait for the previous kernel on the trip from DRAM to L2.
  if (has_key) tile::prefetch_to_l2(key_source);
  if (has_value) tile::prefetch_to_l2(value_source);
  if (live && column == 0) tile::prefetch_to_l2(place_source);
  tile::wait_for_predecessor();
  tile::release_successor();
  if (!live) return;

  // A skipped token is loaded too: asking first would take a second trip to memory.
  tile::Vector<T, chunk_size> key = {};
  tile::Vector<T, chunk_size> value = {};
  if (has_key) key = tile::load_vector<chunk_size>(key_source);
  if (has_value) value = tile::load_vector<chunk_size>(value_source);
  const i64 place = *place_source;
  const float key_scale = scale_of<KeyScale>(keys);
  const float value_scale = scale_of<ValueScale>(values);
  if (place < 0 || place >= capacity) return;

  const u32 page = p.page_size.quotient(static_cast<u32>(place));
  const u32 offset = static_cast<u32>(place) - page * p.page_size.value;
  if (has_key) {
    tile::store_vector(cache_row<Stored>(keys, page, offset, head) + column,
                       to_stored<Stored>(key, key_scale));
  }
  if (has_value) {
    tile::store_vector(cache_row<Stored>(values, page, offset, head) + column,
                       to_stored<Stored>(value, value_scale));
  }
}

/// For any strides, alignment and size. A warp takes one head of one token.
template <class T, class Stored, class Place, class KeyScale, class ValueScale>
TILE_DEVICE void append_any(const GeneralParameters& p) {
  constexpr int block_rows = block_threads / tile::warp_size;
  const auto& [keys, values, places, place_stride, capacity] = p.operands;

  tile::wait_for_predecessor();
  tile::release_successor();

  for (i64 row = i64{blockIdx.x} * block_rows + threadIdx.x / tile::warp_size;
       row < p.tokens * p.heads; row += i64{gridDim.x} * block_rows) {
    const i64 token = row / p.heads;
    const i64 head = row % p.heads;
    const i64 place = static_cast<const Place*>(places)[token * place_stride];
    if (place < 0 || place >= capacity) continue;
    const auto append = [&](const HalfOperands& half, float scale) {
      append_row(half, source_row<T>(half, token, head),
                 cache_row<Stored>(half, place / p.page_size, place % p.page_size, head), scale);
    };
    append(keys, scale_of<KeyScale>(keys));
    append(values, scale_of<ValueScale>(values));
  }
}

}  // namespace opkiln::kv_cache
