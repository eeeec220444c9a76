// Turns packed 4-bit codes into mma operands.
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

/// One half of a word in both halves. Unlike a byte permutation, it folds into the next
/// instruction.
TILE_DEVICE u32 half_twice(u32 word, int half) {
  u16 halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));
  asm("mov.b32 %0, {%1, %1};" : "=r"(word) : "h"(halves[half]));
  return word;
}

/// What turns one group's codes into weights of type T, for rows r and r + 8 of a slab. Each member
/// has row r in its low half. Z is the element of the zero points.
///
/// The integer part of a zero point is subtracted first, which is exact. So an integer zero point
/// gives the weight with a single rounding, and a code that equals it gives 0.
template <class T, class Z>
struct Dequantizer {
  /// What the sums over these weights must be multiplied by.
  static constexpr float sum_scale = 1;

  u32 offsets;
  u32 scales;
  u32 zero_remainders;

  static TILE_DEVICE Dequantizer of(const float (&scale)[2], const float (&zero)[2]) {
    const float whole[2] = {clamp(rintf(zero[0]), -64.0F, 64.0F),
                            clamp(rintf(zero[1]), -64.0F, 64.0F)};
    return {pack_pair<T>(code_bias<T> + whole[0], code_bias<T> + whole[1]),
            pack_pair<T>(scale[0], scale[1]),
            pack_pair<T>((whole[0] - zero[0]) * scale[0], (whole[1] - zero[1]) * scale[1])};
  }

  /// Fetches the Dequantizer of `lane`, one of the four lanes that share these rows.
  TILE_DEVICE Dequantizer from_lane(int lane) const {
    return {__shfl_sync(all_lanes, offsets, lane, 4), __shfl_sync(all_lanes, scales, lane, 4),
            __shfl_sync(all_lanes, zero_remainders, lane, 4)};
  }

  TILE_DEVICE Fragment operator()(u32 word) const {
    Fragment fragment = biased_codes<T>(word);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      u32& pair = fragment.blocks[i];
      pair = multiply_add_pairs<T>(subtract_pairs<T>(pair, half_twice(offsets, i % 2)),
                                   half_twice(scales, i % 2), half_twice(zero_remainders, i % 2));
    }
    return fragment;
  }
};

/// For e2m1 codes. Their three low bits go to the bottom of T's exponent and the top of its
/// mantissa, which is right for the subnormal code too, but for a power of two.
///
/// For bfloat16 that is 2^126, which would overflow a scale. So the scale takes 2^64 of it and the
/// sums the rest, and each pair of weights costs a single multiply.
template <class T>
struct Dequantizer<T, NoZeros> {
  static constexpr float sum_scale = is_same<T, bfloat16> ? 0x1P62F : 1;

  u32 scales;

  static TILE_DEVICE Dequantizer of(const float (&scale)[2], const float (& /*zero*/)[2]) {
    const u32 scales = pack_pair<T>(scale[0], scale[1]);
    return {is_same<T, bfloat16> ? multiply_pairs<T>(scales, 0x5f805f80U) : scales};
  }
  /// From two e8m0 codes, each in the low byte of a half. One that is too large becomes NaN.
  static TILE_DEVICE Dequantizer of_exponents(u32 codes)
    requires is_same<T, bfloat16>
  {
    return {__vminu2((codes + 0x00400040U) * 128, 0x7fc07fc0U)};
  }

  TILE_DEVICE Dequantizer from_lane(int lane) const {
    return {__shfl_sync(all_lanes, scales, lane, 4)};
  }

  TILE_DEVICE Fragment operator()(u32 word) const {
    constexpr int mantissa_bit = is_same<T, bfloat16> ? 6 : 9;
    constexpr u32 magnitudes = 0x00070007U << mantissa_bit;
    constexpr u32 signs = 0x80008000U;
    Fragment fragment;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // The shifts serve a byte's two codes: its high one lands in place, and its low one just
      // below.
      const int up = mantissa_bit - 4 - i / 2 * 8;
      const u32 for_magnitudes = up >= 0 ? word << up : word >> -up;
      const u32 for_signs = word << (8 - i / 2 * 8);
      u32 pair;
      if constexpr (is_same<T, bfloat16>) {
        asm("lop3.b32 %0, %1, %2, %3, 0xe4;"  // Selects bits, where the compiler would use two.
            : "=r"(pair)
            : "r"(for_magnitudes), "r"(for_signs), "r"(magnitudes | magnitudes >> 4));
        pair = pair << (4 - i % 2 * 4) & (magnitudes | signs);
      } else {
        const int low = 4 - i % 2 * 4;
        pair = (for_magnitudes << low & magnitudes) | (for_signs << low & signs);
        pair = multiply_pairs<T>(pair, 0x74007400U);  // By 2^14.
      }
      fragment.blocks[i] = multiply_pairs<T>(pair, half_twice(scales, i % 2));
    }
    return fragment;
  }
};

}  // namespace tile::gemm::int4
