// Element types, and short vectors of them that convert to and from float.
#pragma once

#include "tile/portable.cuh"

namespace tile {

struct bfloat16 {
  u16 bits;
};
struct float16 {
  u16 bits;
};

template <class A, class B>
inline constexpr bool is_same = false;
template <class A>
inline constexpr bool is_same<A, A> = true;

TILE_DEVICE float to_float(float value) { return value; }
TILE_DEVICE float to_float(bfloat16 value) { return __uint_as_float(u32{value.bits} << 16); }
TILE_DEVICE float to_float(float16 value) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
  return result;
}

/// Rounds to nearest even.
template <class T>
TILE_DEVICE T from_float(float value) {
  T result;
  if constexpr (is_same<T, bfloat16>) {
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
  } else if constexpr (is_same<T, float16>) {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
  } else {
    result = value;
  }
  return result;
}

/// Rounds two values into one register, the first in its low half.
template <class T>
TILE_DEVICE u32 pack_pair(float first, float second) {
  static_assert(sizeof(T) == 2, "only 16-bit elements come in pairs");
  u32 word;
  if constexpr (is_same<T, bfloat16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
  }
  return word;
}

/// `count` elements as they lie in memory, held in registers. Index it with constants only.
template <class T, int count>
struct Vector {
  static constexpr int word_count = count * sizeof(T) / 4;
  static_assert(word_count * 4 == count * sizeof(T), "a vector fills whole registers");

  u32 words[word_count];

  TILE_DEVICE float operator[](int index) const {
    if constexpr (sizeof(T) == 4) {
      return __uint_as_float(words[index]);
    } else if constexpr (is_same<T, bfloat16>) {
      const u32 word = words[index / 2];
      return __uint_as_float(index % 2 == 0 ? word << 16 : word & 0xffff0000U);
    } else {
      return to_float(T{static_cast<u16>(words[index / 2] >> (index % 2 * 16))});
    }
  }

  /// Element i is `value(i)`, rounded to T.
  template <class Function>
  static TILE_DEVICE Vector generate(Function value) {
    Vector vector;
#pragma unroll
    for (int word = 0; word < word_count; ++word) {
      if constexpr (sizeof(T) == 4) {
        vector.words[word] = __float_as_uint(value(word));
      } else {
        vector.words[word] = pack_pair<T>(value(2 * word), value(2 * word + 1));
      }
    }
    return vector;
  }
};

}  // namespace tile
