// Element types, and short vectors of them that convert to and from float.
#pragma once

#include "tile/portable.cuh"

namespace tile {

/// Whether copies use TMA and products wgmma, rather than cp.async and mma.sync.
#if __CUDA_ARCH__ == 900 && !defined(TILE_PORTABLE_FORM)
inline constexpr bool is_hopper = true;
#else
inline constexpr bool is_hopper = false;
#endif

struct bfloat16 {
  u16 bits;
};
struct float16 {
  u16 bits;
};
struct float8_e4m3fn {
  u8 bits;
};
struct float8_e5m2 {
  u8 bits;
};
/// A power of two, with no sign and no zero.
struct float8_e8m0fnu {
  u8 bits;
};

// Only this spelling of infinity is a constant in every NVRTC version.
#pragma nv_diag_suppress 39, 222
inline constexpr float infinity = 1.0F / 0.0F;
#pragma nv_diag_default 39, 222

template <class T>
struct WithoutConst {
  using Type = T;
};
template <class T>
struct WithoutConst<const T> {
  using Type = T;
};
template <class T>
using Unqualified = typename WithoutConst<T>::Type;

template <class A, class B>
inline constexpr bool is_same = false;
template <class A>
inline constexpr bool is_same<A, A> = true;

template <bool condition, class Yes, class No>
struct Choice {
  using Type = Yes;
};
template <class Yes, class No>
struct Choice<false, Yes, No> {
  using Type = No;
};
template <bool condition, class Yes, class No>
using Conditional = typename Choice<condition, Yes, No>::Type;

template <class T>
inline constexpr bool is_half = is_same<T, bfloat16> || is_same<T, float16>;
template <class T>
inline constexpr bool is_vector_element = is_same<T, float> || is_half<T>;
template <class T>
inline constexpr bool is_integer = is_same<T, i32> || is_same<T, i64> || is_same<T, u8> ||
                                   is_same<T, i8> || is_same<T, i16> || is_same<T, bool>;

TILE_DEVICE float to_float(float value) { return value; }
TILE_DEVICE float to_float(bfloat16 value) { return __uint_as_float(u32{value.bits} << 16); }
TILE_DEVICE float to_float(float16 value) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
  return result;
}

TILE_DEVICE float to_float(float8_e4m3fn value) {
#if __CUDA_ARCH__ >= 890
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(u16{value.bits}));
  return to_float(float16{static_cast<u16>(halves)});
#else
  const u32 magnitude = value.bits & 0x7fU;
  const u32 bits =
      (u32{value.bits} >> 7 << 31) | (magnitude == 0x7f ? 0x7fffffffU : magnitude << 20);
  return __uint_as_float(bits) * 0x1P120F;
#endif
}

TILE_DEVICE float to_float(float8_e5m2 value) {
  return to_float(float16{static_cast<u16>(value.bits << 8)});
}
TILE_DEVICE float to_float(float8_e8m0fnu value) {
  // Code 0 is the subnormal 2^-127, and code 255 is NaN. Both set the top mantissa bit.
  const bool is_extreme = value.bits == 0 || value.bits == 0xff;
  return __uint_as_float(u32{value.bits} << 23 | (is_extreme ? 0x400000U : 0));
}

/// The GPU's own conversion saturates. This one overflows to infinity, as PyTorch's does.
TILE_DEVICE u8 encode_e5m2(float value) {
  if (value != value) return 0x7f;
  const float magnitude = fminf(fabsf(value), 0x1P16F);
  const u32 bits = __float_as_uint(magnitude);
  const u32 code = magnitude < 0x1P-14F ? __float2uint_rn(magnitude * 0x1P16F)
                                        : ((bits + 0xfffff + (bits >> 21 & 1)) >> 21) - (112 << 2);
  return static_cast<u8>(__float_as_uint(value) >> 31 << 7 | code);
}

/// As PyTorch converts: the sign is dropped, a tie rounds up, and overflow gives NaN.
TILE_DEVICE u8 encode_e8m0(float value) {
  const u32 bits = __float_as_uint(value) & 0x7fffffffU;
  return static_cast<u8>(bits <= 0x400000 ? 0 : min((bits + 0x400000) >> 23, 0xffU));
}

/// Rounds two values into 16 bits, the first in the low byte. Past ±448 they saturate.
TILE_DEVICE u16 pack_float8_pair(float first, float second) {
#if __CUDA_ARCH__ >= 890
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
  return pair;
#else
  const auto encode = [](float value) -> u32 {
    if (value != value) return 0x7f;
    const float magnitude = fminf(fabsf(value), 448);
    const u32 bits = __float_as_uint(magnitude);
    const u32 code = magnitude < 0x1P-6F ? __float2uint_rn(magnitude * 0x1P9F)
                                         : ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
    return __float_as_uint(value) >> 31 << 7 | code;
  };
  return static_cast<u16>(encode(first) | encode(second) << 8);
#endif
}

/// Two float8_e4m3fn as two float16, exactly.
TILE_DEVICE u32 widen_float8_pair(u16 pair) {
#if __CUDA_ARCH__ >= 890
  u32 word;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(word) : "h"(pair));
#else
  const u32 spread = __byte_perm(pair, 0, 0x1404);
  const u32 magnitudes = spread >> 1 & 0x3f803f80U;
  // Only a NaN carries into the exponent's top bit, which turns it into a float16 NaN.
  u32 word = (spread & 0x80008000U) | magnitudes | ((magnitudes + 0x00800080U) & 0x40004000U);
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(word) : "r"(0x5c005c00U));  // By 2^8, for the bias.
#endif
  return word;
}

/// The same for pair 0 or 1 of a word. Unlike a shift, the choice costs no instruction.
TILE_DEVICE u32 widen_float8_pair(u32 word, int pair) {
  u16 pairs[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(pairs[0]), "=h"(pairs[1]) : "r"(word));
  return widen_float8_pair(pairs[pair]);
}

/// Rounds to nearest even.
template <class T>
TILE_DEVICE T from_float(float value) {
  T result;
  if constexpr (is_same<T, bfloat16>) {
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
  } else if constexpr (is_same<T, float16>) {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
  } else if constexpr (is_same<T, float8_e4m3fn>) {
    result.bits = static_cast<u8>(pack_float8_pair(value, 0));
  } else if constexpr (is_same<T, float8_e5m2>) {
    result.bits = encode_e5m2(value);
  } else if constexpr (is_same<T, float8_e8m0fnu>) {
    result.bits = encode_e8m0(value);
  } else {
    result = value;
  }
  return result;
}

/// An element as a kernel computes with it: an integer as it is, anything else as a float.
template <class T>
TILE_DEVICE auto widen(T value) {
  if constexpr (is_integer<T>) {
    return value;
  } else {
    return to_float(value);
  }
}
template <class T, class Value>
TILE_DEVICE T narrow(Value value) {
  if constexpr (is_integer<T> || is_same<T, Value>) {
    return static_cast<T>(value);
  } else {
    return from_float<T>(value);
  }
}

/// Rounds two values into one register, the first in its low half.
template <class T>
TILE_DEVICE u32 pack_pair(float first, float second) {
  static_assert(is_half<T>, "only bfloat16 and float16 come in pairs");
  u32 word;
  if constexpr (is_same<T, bfloat16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
  }
  return word;
}

/// Arithmetic on such pairs, rounded to T. For bfloat16, sm_80 has only the multiply-add.
template <class T>
TILE_DEVICE u32 multiply_add_pairs(u32 a, u32 b, u32 c) {
  if constexpr (is_same<T, bfloat16>) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  } else {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  }
  return a;
}
template <class T>
TILE_DEVICE u32 multiply_pairs(u32 a, u32 b) {
  if constexpr (is_same<T, float16>) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else if constexpr (is_hopper) {
    asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
    a = multiply_add_pairs<T>(a, b, 0x80008000U);  // Adding -0 changes nothing.
  }
  return a;
}
template <class T>
TILE_DEVICE u32 subtract_pairs(u32 a, u32 b) {
  if constexpr (is_same<T, float16>) {
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else if constexpr (is_hopper) {
    asm("sub.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
    a = multiply_add_pairs<T>(b, 0xbf80bf80U, a);  // By -1.
  }
  return a;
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
      } else if constexpr (is_same<T, float8_e4m3fn>) {
        vector.words[word] = pack_float8_pair(value(4 * word), value(4 * word + 1)) |
                             u32{pack_float8_pair(value(4 * word + 2), value(4 * word + 3))} << 16;
      } else {
        vector.words[word] = pack_pair<T>(value(2 * word), value(2 * word + 1));
      }
    }
    return vector;
  }
};

}  // namespace tile
