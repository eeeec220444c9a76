// Sums in one fixed order, however the terms are spread over threads.
//
// The order is a binary tree that pairs terms by the highest bit of their index first. With term i
// held by thread i % threads, that means: within a thread, then across warps, then across lanes.
// Absent terms count as zero, so any power-of-two number of threads gives the same bits.
#pragma once

#include "tile/portable.cuh"

namespace tile {

/// Of the terms `first`, `first + step` and so on. A loop would put many terms in local memory.
template <int first = 0, int step = 1, class Value, int count>
TILE_DEVICE Value tree_reduce(const Value (&terms)[count], auto combine) {
  if constexpr (first + step >= count) {
    return terms[first];
  } else {
    return combine(tree_reduce<first, 2 * step>(terms, combine),
                   tree_reduce<first + step, 2 * step>(terms, combine));
  }
}

template <int count>
TILE_DEVICE float tree_sum(const float (&terms)[count]) {
  return tree_reduce(terms, [](float a, float b) { return a + b; });
}

/// Sums one term from each of `threads` neighbouring threads, and gives the sum to them all.
/// `threads` is a power of two or a multiple of a warp. Declare it __shared__, one for each group;
/// the whole block calls it together, and synchronises before using it again.
template <int threads>
struct GroupSum {
  static constexpr int warps = ceil_div(threads, warp_size);

  TILE_DEVICE float operator()(float term, int thread) {
    if constexpr (warps == 1) {
      return across_lanes(term);
    } else {
      terms[thread] = term;
      __syncthreads();
      // With many warps, a second barrier costs less than each warp reading every term.
      if constexpr (warps <= 8) return across_lanes(across_warps(thread % warp_size));
      if (thread < warp_size) {
        const float sum = across_lanes(across_warps(thread));
        if (thread == 0) total = sum;
      }
      __syncthreads();
      return total;
    }
  }

  float terms[warps == 1 ? 1 : threads];
  float total;

 private:
  TILE_DEVICE float across_warps(int lane) const {
    float column[warps];
#pragma unroll
    for (int warp = 0; warp < warps; ++warp) column[warp] = terms[warp * warp_size + lane];
    return tree_sum(column);
  }

  static TILE_DEVICE float across_lanes(float sum) {
#pragma unroll
    for (int half = min(threads, warp_size) / 2; half > 0; half /= 2) {
      sum += __shfl_xor_sync(0xffffffffU, sum, half);
    }
    return sum;
  }
};

}  // namespace tile
