// What the host and the top_k kernels agree on.
#pragma once

#include "ops/top_k/keys.cuh"
#include "tile/strided_axes.cuh"

namespace opkiln::top_k {

// For each thread of a block.
inline constexpr int thread_samples = 8;
inline constexpr int thread_candidates = 10;
inline constexpr int thread_buckets = 4;

inline constexpr int most_row_blocks = 8;

/// Ordinals among a block's keys.
struct Extremes {
  int highest;
  int lowest;
  u32 bits;     ///< All of them, or-ed together.
  int reached;  ///< The lowest of the best keys of some groups of threads.
};

/// Where a row starts in x, values, ids, lengths and sequences.
using RowOffsets = tile::Offsets<5>;

template <int threads>
struct Shared {
  i64 candidates[thread_candidates * threads];
  alignas(16) u32 buckets[(thread_buckets * threads) + 4];
  RowOffsets offsets;
  u32 warp_sums[tile::warp_size];
  u32 count;  ///< Of the candidates, with those that found no room.
  u32 base;
  Extremes extremes[2];  ///< Of the sample, and of the candidates.
  /// The bucket that holds the rank being searched for.
  struct {
    u32 index;
    u32 begin;
    u32 end;
  } cut;
};

TILE_PORTABLE constexpr int shared_bytes(int threads) {
  return static_cast<int>(sizeof(Shared<tile::warp_size>)) +
         ((threads - tile::warp_size) * ((8 * thread_candidates) + (4 * thread_buckets)));
}

/// An int32 or int64 tensor, which may be absent.
struct Indices {
  [[nodiscard]] TILE_PORTABLE i64 at(i64 offset) const {
    return bytes == 8 ? static_cast<const i64*>(data)[offset]
                      : static_cast<const int*>(data)[offset];
  }
  [[nodiscard]] TILE_PORTABLE bool is_given() const { return bytes > 0; }

  const void* data;
  int bytes;  ///< Of an element.
};

struct Parameters {
  const void* x;
  void* values;
  int* ids;
  Indices lengths;
  Indices sequences;
  Indices page_table;
  i64 table_shape[2];
  i64 table_strides[2];
  tile::Divisor page_size;
  i64 rows;
  u32 n;
  u32 k;
  u32 sample_rank;  ///< That of the sample which serves as the bound, in a row of n.
  u32 blocks;       ///< That share a row.
  i64 column_strides[3];
  tile::StridedAxes<i64, 5, 6> axes;
};

}  // namespace opkiln::top_k
