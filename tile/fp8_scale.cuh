// Blocks of float8_e4m3fn codes and their scales. The host compiles it too, so the CPU agrees.
#pragma once

#include "tile/portable.cuh"

namespace tile::fp8 {

inline constexpr float largest_code = 448;
/// Keeps the scale of a block of zeros above zero.
inline constexpr float least_peak = 1e-10F;

/// The side of a block is 1 or one of these.
inline constexpr int block_side = 128;
inline constexpr int whole_axis = -1;

TILE_PORTABLE constexpr i64 side_along(i64 side, i64 extent) {
  return side == whole_axis ? max<i64>(extent, 1) : side;
}

/// Infinities and NaN count as 0.
TILE_PORTABLE constexpr float finite_magnitude(float value) {
  const float magnitude = max(value, -value);
  return magnitude <= 0x1.fffffeP127F ? magnitude : 0;
}

/// `peak` is the largest finite magnitude in the block.
TILE_PORTABLE constexpr float scale_for(float peak) {
  return max(peak, least_peak) * (1 / largest_code);
}

/// The scaled and clamped value, not yet rounded to fp8. NaN stays NaN.
TILE_PORTABLE constexpr float code_for(float value, float scale) {
  return clamp(value * (1 / scale), -largest_code, largest_code);
}

}  // namespace tile::fp8
