// Turns packed int4 codes into mma operands, and loads their scales and zero points.
#pragma once

#include "tile/mma.cuh"
#include "tile/product/int4_layout.cuh"

namespace tile::gemm::int4 {

/// The power of two whose last mantissa bit is worth 1, so ORing a code into it gives bias + code.
template <class T>
inline constexpr float code_bias = is_same<T, bfloat16> ? 128 : 1024;

/// One lane's share of a brick: a word for each 16 columns.
struct alignas(16) LaneCodes {
  u32 words[4];
};
struct Brick {
  LaneCodes lanes[warp_size];
};

/// code_bias + code, for the eight codes of a word.
template <class T>
TILE_DEVICE Fragment biased_codes(u32 word) {
  constexpr u32 bias = is_same<T, bfloat16> ? 0x43004300 : 0x64006400;
  Fragment fragment;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    // (word & mask) | bias in one instruction, where the compiler would use two.
    asm("lop3.b32 %0, %1, 0x000f000f, %2, 0xea;"
        : "=r"(fragment.blocks[i])
        : "r"(word >> (4 * i)), "r"(bias));
  }
  return fragment;
}

/// Loads a scale or a zero point, and prefetches its neighbours, which are needed next, to L2.
template <class S>
TILE_DEVICE S load_group_value(const S* address) {
  S value;
  if constexpr (sizeof(S) == 4) {
    asm volatile("ld.global.L2::128B.f32 %0, [%1];" : "=f"(value) : "l"(address) : "memory");
  } else {
    asm volatile("ld.global.L2::128B.b16 %0, [%1];" : "=h"(value.bits) : "l"(address) : "memory");
  }
  return value;
}

}  // namespace tile::gemm::int4
