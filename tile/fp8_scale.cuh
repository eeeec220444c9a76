// The scale of a block of float8_e4m3fn codes. The host compiles it too, so the CPU gives the same.
#pragma once

#include "tile/portable.cuh"

namespace tile::fp8 {

inline constexpr float largest_code = 448;
/// Keeps the scale of a block of zeros above zero.
inline constexpr float least_peak = 1e-10F;

/// `peak` is the largest finite magnitude in the block.
TILE_PORTABLE constexpr float scale_for(float peak) {
  return max(peak, least_peak) * (1 / largest_code);
}

}  // namespace tile::fp8
