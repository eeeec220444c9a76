// append_kv for aligned rows. A scale's type is void if the call gives a number.
#pragma once

#include "ops/kv_cache/cuda/parameters.cuh"
#include "tile/grid.cuh"

namespace opkiln::kv_cache {

template <class Scale>
TILE_DEVICE float scale_of(const RowOperands& operands, u32 head) {
  if constexpr (tile::is_same<Scale, void>) {
    return operands.scale_number;
  } else {
    return tile::to_float(
        static_cast<const Scale*>(operands.scale_tensor)[head * operands.scale_stride]);
  }
}

template <class T>
TILE_DEVICE const T* source_row(const RowOperands& operands, i64 token, i64 head) {
  return static_cast<const T*>(operands.rows) + token * operands.row_strides.token +
         head * operands.row_strides.head;
}

TILE_DEVICE i64 slot_offset(const RowOperands& operands, i64 page, i64 offset) {
  return page * operands.cache_strides.page + offset * operands.cache_strides.token;
}

template <class T>
TILE_DEVICE T* cache_row(const RowOperands& operands, i64 page, i64 offset, i64 head) {
  return static_cast<T*>(operands.cache) + slot_offset(operands, page, offset) +
         head * operands.cache_strides.head;
}

/// Divides and rounds a chunk, or keeps its bits where nothing would change.
template <class Stored, class T, int count>
TILE_DEVICE tile::Vector<Stored, count> to_stored(const tile::Vector<T, count>& chunk,
                                                  float scale) {
  if constexpr (tile::is_same<Stored, T>) {
    if (scale == 1) return chunk;
  }
  return tile::Vector<Stored, count>::generate([&](int i) { return chunk[i] / scale; });
}

/// A thread moves one chunk of a key and the same chunk of its value.
template <class T, class Stored, class Slot, class KeyScale, class ValueScale>
TILE_DEVICE void append(const AppendParameters& p) {
  constexpr int chunk_size = chunk_size_of(sizeof(T), sizeof(Stored));
  const auto& [keys, values, slots, slot_stride, capacity] = p.append;

  const u32 thread = blockIdx.x * append_threads + threadIdx.x;
  const u32 row = p.head_chunks.quotient(thread);
  const u32 token = p.heads.quotient(row);
  const u32 head = row - token * p.heads.value;
  const i64 column = i64{thread - row * p.head_chunks.value} * chunk_size;
  const bool live = thread < p.threads;
  const bool has_key = live && column < keys.width;
  const bool has_value = live && column < values.width;
  const T* key_source = source_row<T>(keys, token, head) + column;
  const T* value_source = source_row<T>(values, token, head) + column;
  const Slot* slot_source = static_cast<const Slot*>(slots) + token * slot_stride;

  // Prefetch to L2 before the PDL wait, which then hides the DRAM latency.
  if (has_key) tile::prefetch_to_l2(key_source);
  if (has_value) tile::prefetch_to_l2(value_source);
  if (live && column == 0) tile::prefetch_to_l2(slot_source);
  tile::wait_for_predecessor();
  tile::release_successor();
  if (!live) return;

  // A skipped token is loaded too, since checking its slot first would take a second trip to
  // memory.
  tile::Vector<T, chunk_size> key = {};
  tile::Vector<T, chunk_size> value = {};
  if (has_key) key = tile::load_vector<chunk_size>(key_source);
  if (has_value) value = tile::load_vector<chunk_size>(value_source);
  const i64 slot = *slot_source;
  const float key_scale = scale_of<KeyScale>(keys, head);
  const float value_scale = scale_of<ValueScale>(values, head);
  if (slot < 0 || slot >= capacity) return;

  const u32 page = p.page_size.quotient(static_cast<u32>(slot));
  const u32 offset = static_cast<u32>(slot) - page * p.page_size.value;
  if (has_key) {
    tile::store_vector(cache_row<Stored>(keys, page, offset, head) + column,
                       to_stored<Stored>(key, key_scale));
  }
  if (has_value) {
    tile::store_vector(cache_row<Stored>(values, page, offset, head) + column,
                       to_stored<Stored>(value, value_scale));
  }
}

}  // namespace opkiln::kv_cache
