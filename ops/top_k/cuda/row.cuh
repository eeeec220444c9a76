// A block's row of a call: how much of it counts, and where its results go.
#pragma once

#include "ops/top_k/cuda/parameters.cuh"
#include "tile/grid.cuh"
#include "tile/scalar.cuh"

namespace opkiln::top_k {

TILE_DEVICE i64 row_index(const Parameters& p) {
  return i64{blockIdx.y} * gridDim.x + (blockIdx.x >> (__ffs(p.blocks) - 1));
}
/// This block's place among those that share the row.
TILE_DEVICE u32 row_block(const Parameters& p) { return blockIdx.x & (p.blocks - 1); }

/// Making one touches no memory, so it may come before the PDL wait.
template <class T, bool is_strided>
class Row {
 public:
  TILE_DEVICE explicit Row(const Parameters& p) : p_(p) {
    const auto offsets = p.axes.locate(row_index(p));
    x_ = static_cast<const T*>(p.x) + offsets[0];
    length_offset_ = offsets[3];
  }

  TILE_DEVICE i64 stride() const { return is_strided ? p_.column_strides[0] : 1; }
  TILE_DEVICE const T* at(u32 id) const { return x_ + id * stride(); }
  TILE_DEVICE u32 read_length() const {
    return p_.lengths.is_given() ? tile::clamp<i64>(p_.lengths.at(length_offset_), 0, p_.n) : p_.n;
  }

 private:
  const Parameters& p_;
  const T* x_;
  i64 length_offset_;
};

/// Making one reads the row's sequence.
template <class T>
class Results {
 public:
  TILE_DEVICE explicit Results(const Parameters& p) : p_(p) {
    const auto offsets = p.axes.locate(row_index(p));
    values_ = static_cast<T*>(p.values) + offsets[1];
    ids_ = p.ids + offsets[2];
    sequence_ = p.sequences.is_given() ? p.sequences.at(offsets[4]) : row_index(p);
  }

  TILE_DEVICE void write(u32 place, T value, u32 id) const {
    set(place, value, p_.page_table.is_given() ? slot_of(id) : id);
  }
  /// The block fills the places that a row of fewer than k elements leaves.
  TILE_DEVICE void pad(u32 length) const {
#pragma unroll 1
    for (u32 place = length + threadIdx.x; place < p_.k; place += blockDim.x) {
      set(place, tile::from_float<T>(-tile::infinity), -1);
    }
  }

 private:
  TILE_DEVICE void set(u32 place, T value, int id) const {
    values_[place * p_.column_strides[1]] = value;
    ids_[place * p_.column_strides[2]] = id;
  }

  TILE_DEVICE int slot_of(u32 id) const {
    const u32 entry = p_.page_size.quotient(id);
    if (static_cast<u64>(sequence_) >= p_.table_shape[0] || entry >= p_.table_shape[1]) return -1;
    const i64 page =
        p_.page_table.at(sequence_ * p_.table_strides[0] + entry * p_.table_strides[1]);
    return slot_in(page, p_.page_size.value, id - entry * p_.page_size.value);
  }

  const Parameters& p_;
  T* values_;
  int* ids_;
  i64 sequence_;
};

}  // namespace opkiln::top_k
