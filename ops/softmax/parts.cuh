// The arithmetic of softmax, which both CUDA kernels follow to the bit.
//
// Each warp sums exponentials from its own peak, so it waits for no other warp until it has its
// sum. The warps' parts are then moved to the row's peak and added.
#pragma once

#include "tile/functions.cuh"
#include "tile/grid.cuh"

namespace opkiln::softmax {

/// Where peaks start. Being finite, it makes the exponential of -inf zero and not NaN.
inline constexpr float least_peak = -tile::fn::largest;

/// The sum of exp(x - peak) over some of a row.
struct alignas(8) Part {
  float peak;
  float sum;
};

/// Subtracts first: folding the peak into a multiply-add would overflow for very large logits.
TILE_DEVICE float exponential(float x, float peak) {
  return tile::fn::quick_exp2((x - peak) * tile::fn::log2_e);
}

/// Over each group of neighbouring `lanes`. No value is NaN.
template <int lanes>
TILE_DEVICE float peak_of_lanes(float peak) {
  if constexpr (lanes == tile::warp_size) {
    // Flipping the magnitude of a negative float makes it sort as an integer does.
    const auto flip = [](int bits) { return bits ^ ((bits >> 31) & 0x7fffffff); };
    int key = flip(__float_as_int(peak));
    asm volatile("redux.sync.max.s32 %0, %0, 0xffffffff;" : "+r"(key));
    return __int_as_float(flip(key));
  } else {
#pragma unroll
    for (int half = lanes / 2; half > 0; half /= 2) {
      peak = fmaxf(peak, __shfl_xor_sync(tile::all_lanes, peak, half));
    }
    return peak;
  }
}

template <int lanes>
TILE_DEVICE float sum_of_lanes(float sum) {
#pragma unroll
  for (int half = lanes / 2; half > 0; half /= 2) {
    sum += __shfl_xor_sync(tile::all_lanes, sum, half);
  }
  return sum;
}

/// A whole warp calls it, and every lane gets the total.
template <int count>
TILE_DEVICE Part total_of(const Part (&parts)[count]) {
  constexpr int lanes = tile::min(tile::ceil_power_of_two(count), tile::warp_size);
  constexpr int each = tile::ceil_div(count, lanes);
  Part own[each];
  float peak = least_peak;
#pragma unroll
  for (int i = 0; i < each; ++i) {
    const int index = i * lanes + threadIdx.x % lanes;
    own[i] = (i + 1) * lanes <= count || index < count ? parts[index] : Part{least_peak, 0};
    peak = fmaxf(peak, own[i].peak);
  }
  peak = peak_of_lanes<tile::warp_size>(peak);
  float sum = 0;
#pragma unroll
  for (int i = 0; i < each; ++i) sum = fmaf(own[i].sum, exponential(own[i].peak, peak), sum);
  return {peak, sum_of_lanes<lanes>(sum)};
}

// A row's sum is at least 1, unless it is NaN, or zero because the row is all -inf.

/// Turns the exponentials from a warp's peak into probabilities.
TILE_DEVICE float scale_for(float warp_peak, Part total) {
  return exponential(warp_peak, total.peak) *
         tile::fn::quick_reciprocal(total.sum == 0 ? 1 : total.sum);
}

/// A log probability is (x - total.peak) less this.
TILE_DEVICE float log_of_sum(Part total) { return tile::fn::log(total.sum == 0 ? 1 : total.sum); }

}  // namespace opkiln::softmax
