// The part of the device library that the host compiles too, for parameters and layouts.
#pragma once

#ifdef __CUDACC__
#define TILE_COMPILER_VERSION (__CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__)
#define TILE_DEVICE __device__ __forceinline__
#define TILE_PORTABLE __host__ __device__ __forceinline__
#else
#define TILE_PORTABLE inline
#endif

namespace tile {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;

inline constexpr int warp_size = 32;
inline constexpr int hopper_shared_bytes = 227 * 1024;   ///< The most that a block may have.
inline constexpr int portable_shared_bytes = 99 * 1024;  ///< What every GPU gives a block.
inline constexpr int warpgroup_size = 128;
inline constexpr int wgmma_rows = 64;
inline constexpr int wgmma_depth = 16;
/// A line is one 128-byte row of a swizzled tile. It holds tile_depth 16-bit elements.
inline constexpr int line_bytes = 128;
inline constexpr int tile_depth = 64;

/// A TMA descriptor. Pass it within a __grid_constant__ parameter.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

/// NVRTC has __builtin_bit_cast only from 12.3 on.
template <class To, class From>
TILE_PORTABLE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
#ifdef __CUDACC__
  memcpy(&to, &from, sizeof to);
#else
  __builtin_memcpy(&to, &from, sizeof to);
#endif
  return to;
}

template <class T>
TILE_PORTABLE constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
TILE_PORTABLE constexpr T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
TILE_PORTABLE constexpr T max(T a, T b) {
  return a < b ? b : a;
}

template <class T>
TILE_PORTABLE constexpr T clamp(T value, T least, T most) {
  return max(min(value, most), least);
}

TILE_PORTABLE constexpr int ceil_power_of_two(int value) {
  int power = 1;
  while (power < value) power *= 2;
  return power;
}

/// Divides numbers below 2^31 by one that is fixed at launch, with a multiply and a shift.
struct Divisor {
  u32 value;
  u32 multiplier;
  u32 shift;

  static TILE_PORTABLE constexpr Divisor of(i64 divisor) {
    u32 shift = 0;
    while ((i64{1} << shift) < divisor) ++shift;
    const auto wide = static_cast<u64>(divisor);
    const u64 multiplier = ((((u64{1} << shift) - wide) << 32U) / wide) + 1;
    return {static_cast<u32>(divisor), static_cast<u32>(multiplier), shift};
  }
  [[nodiscard]] TILE_PORTABLE constexpr u32 quotient(u32 dividend) const {
    return (static_cast<u32>((u64{dividend} * multiplier) >> 32U) + dividend) >> shift;
  }
};

}  // namespace tile
