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

/// Its offsets stay in shared memory, where they take no registers until they are needed.
template <class T, bool is_strided>
class Row {
 public:
  TILE_DEVICE Row(const Parameters& p, const RowOffsets& offsets)
      : p_(p), offsets_(offsets), x_(static_cast<const T*>(p.x) + offsets[0]) {}

  TILE_DEVICE i64 stride() const { return is_strided ? p_.column_strides[0] : 1; }
  TILE_DEVICE const T* at(u32 id) const { return x_ + id * stride(); }
  TILE_DEVICE u32 read_length() const {
    return p_.lengths.is_given() ? tile::clamp<i64>(p_.lengths.at(offsets_[3]), 0, p_.n) : p_.n;
  }
  TILE_DEVICE i64 read_sequence() const {
    return p_.sequences.is_given() ? p_.sequences.at(offsets_[4]) : row_index(p_);
  }

  TILE_DEVICE int id_or_slot(u32 id, i64 sequence) const {
    if (!p_.page_table.is_given()) return id;
    const u32 entry = p_.page_size.quotient(id);
    if (static_cast<u64>(sequence) >= p_.table_shape[0] || entry >= p_.table_shape[1]) return -1;
    const i64 page = p_.page_table.at(sequence * p_.table_strides[0] + entry * p_.table_strides[1]);
    return slot_in(page, p_.page_size.value, id - entry * p_.page_size.value);
  }
  TILE_DEVICE void write(u32 place, T value, int id) const {
    static_cast<T*>(p_.values)[offsets_[1] + place * p_.column_strides[1]] = value;
    p_.ids[offsets_[2] + place * p_.column_strides[2]] = id;
  }
  /// The block fills the places that a row of fewer than k elements leaves.
  TILE_DEVICE void pad(u32 length) const {
#pragma unroll 1
    for (u32 place = length + threadIdx.x; place < p_.k; place += blockDim.x) {
      write(place, tile::from_float<T>(-tile::infinity), -1);
    }
  }

 private:
  const Parameters& p_;
  const RowOffsets& offsets_;
  const T* x_;
};

}  // namespace opkiln::top_k
