// From a block of values to float8 codes and their scale, for every kernel that ends in fp8:
//
//   peak = fold_peak(peak, value) over the block, then peak_among<lanes>(peak)
//   const BlockScale scale(peak);   store scale.value and scale.encode(value)
#pragma once

#include "tile/fp8_scale.cuh"
#include "tile/mma.cuh"
#include "tile/scalar.cuh"

namespace tile::fp8 {

/// Brings a stored scale to shared memory as a float. Only a float itself comes by cp.async.
template <class S>
TILE_DEVICE void copy_scale(float* to, const S* from) {
  if constexpr (is_same<S, float>) {
    copy_word_async(to, from);
  } else {
    *to = load_scalar(from).real;
  }
}

/// Folds |value| into `peak`, the block's running amax. Infinities and NaN are skipped.
TILE_DEVICE float fold_peak(float peak, float value) {
  // Zero times infinity is NaN, which fmaxf passes over.
  return fmaxf(peak, fmaf(value, 0, fabsf(value)));
}

template <class T, int count>
TILE_DEVICE float fold_peak(float peak, const Vector<T, count>& values) {
#pragma unroll
  for (int i = 0; i < count; ++i) peak = fold_peak(peak, values[i]);
  return peak;
}

/// The maximum over each `lanes` adjacent lanes, a power of two. The whole warp calls it.
template <int lanes>
TILE_DEVICE float peak_among(float peak) {
  if constexpr (lanes == warp_size) {
    return __uint_as_float(__reduce_max_sync(all_lanes, __float_as_uint(peak)));
  }
#pragma unroll
  for (int half = lanes / 2; half > 0; half /= 2) {
    peak = fmaxf(peak, __shfl_xor_sync(all_lanes, peak, half));
  }
  return peak;
}

/// The same over `threads` neighbouring threads: a power of two or a multiple of a warp. Declare it
/// __shared__, one for each group; the whole block calls it, and synchronises before the next use.
template <int threads>
struct GroupPeak {
  static constexpr int warps = ceil_div(threads, warp_size);

  TILE_DEVICE float operator()(float peak, int thread) {
    peak = peak_among<min(threads, warp_size)>(peak);
    if constexpr (warps == 1) return peak;
    const int lane = thread % warp_size;
    if (lane == 0) peaks[thread / warp_size] = peak;
    __syncthreads();
    return peak_among<warp_size>(lane < warps ? peaks[lane] : 0);
  }

  float peaks[warps];
};

struct BlockScale {
  float value;
  float inverse;

  TILE_DEVICE explicit BlockScale(float peak) : value(scale_for(peak)), inverse(invert(value)) {}
  /// From a scale that was stored.
  static TILE_DEVICE BlockScale of(float scale) { return {scale, invert(scale)}; }

  [[nodiscard]] TILE_DEVICE float8_e4m3fn encode(float element) const {
    return from_float<float8_e4m3fn>(element * inverse);
  }
  /// Two codes, the first in the low byte.
  [[nodiscard]] TILE_DEVICE u16 encode(float first, float second) const {
    return pack_float8_pair(first * inverse, second * inverse);
  }
  template <class T, int count>
  [[nodiscard]] TILE_DEVICE auto encode(const Vector<T, count>& values) const {
    Vector<float8_e4m3fn, count> codes;
#pragma unroll
    for (int i = 0; i < count; i += 4) {
      codes.words[i / 4] =
          encode(values[i], values[i + 1]) | u32{encode(values[i + 2], values[i + 3])} << 16;
    }
    return codes;
  }

 private:
  TILE_DEVICE BlockScale(float scale, float its_inverse) : value(scale), inverse(its_inverse) {}

  /// 1 / scale, rounded as on the CPU. No scale is extreme, so one Newton step is enough.
  static TILE_DEVICE float invert(float scale) {
    const float rough = fn::quick_reciprocal(scale);
    return fmaf(rough, fmaf(-scale, rough, 1), rough);
  }
};

}  // namespace tile::fp8
