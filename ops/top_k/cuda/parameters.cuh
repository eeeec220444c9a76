// What the host and the top_k kernel agree on.
#pragma once

#include "ops/top_k/keys.cuh"
#include "tile/strided_axes.cuh"

namespace opkiln::top_k {

// For each thread of a block.
inline constexpr int thread_samples = 8;
inline constexpr int thread_candidates = 10;
inline constexpr int thread_buckets = 4;

/// Ordinals among a block's keys.
struct Extremes {
  int highest;
  int lowest;
  u32 bits;     ///< All of them, or-ed together.
  int reached;  ///< The lowest of the best keys of some groups of threads.
};

template <int threads>
struct Shared {
  i64 candidates[thread_candidates * threads];
  alignas(16) u32 buckets[(thread_buckets * threads) + 4];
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

struct Parameters {
  const void* x;
  void* values;
  int* ids;
  i64 rows;
  u32 n;
  u32 k;
  u32 sample_rank;  ///< That of the sample which serves as the bound.
  u32 blocks;       ///< That share a row.
  i64 column_strides[3];
  tile::StridedAxes<i64, 3, 6> axes;
};

}  // namespace opkiln::top_k
