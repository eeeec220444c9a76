// Moves bfloat16, float16 and float32 elements between memory and float vectors, with the same
// bits on every target and Highway release. No address needs any alignment.
//
// Highway compiles this once for each target: include it after <hwy/foreach_target.h>, and that
// after "cpu/simd_targets.hpp".
#if defined(OPKILN_CPU_SIMD_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef OPKILN_CPU_SIMD_INL
#undef OPKILN_CPU_SIMD_INL
#else
#define OPKILN_CPU_SIMD_INL
#endif

#include "cpu/simd_targets.hpp"

#include <hwy/highway.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "opkiln/dtype.hpp"

HWY_BEFORE_NAMESPACE();
namespace opkiln::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using BFloat16 = hwy::bfloat16_t;
using Float16 = hwy::float16_t;

inline constexpr hn::ScalableTag<float> f32;
inline constexpr hn::RebindToUnsigned<decltype(f32)> u32;
inline constexpr hn::RebindToSigned<decltype(f32)> i32;
inline constexpr hn::Rebind<std::uint16_t, decltype(f32)> u16;
inline constexpr hn::Rebind<Float16, decltype(f32)> f16;

using Floats = hn::Vec<decltype(f32)>;
using Words = hn::Vec<decltype(u32)>;
inline constexpr std::int64_t lanes = hn::MaxLanes(f32);
inline constexpr int vector_registers = HWY_ARCH_ARM_A64 || lanes == 16 ? 32 : 16;
template <class T>
inline constexpr std::int64_t per_cache_line = 64 / sizeof(T);

/// Into the second cache, which can wait for more lines at once than the first. It never faults.
HWY_INLINE void prefetch_far(const void* address) { __builtin_prefetch(address, 0, 2); }

/// Makes GCC hold a vector in a register at this point. It otherwise loads one again for each use,
/// and delays a chain of sums until its inputs have spilled.
HWY_INLINE Floats pinned(Floats value) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2 && !HWY_COMPILER_CLANG
  asm volatile("" : "+v"(value.raw));
#endif
  return value;
}

/// Calls `body(std::type_identity<T>())` with the element type of a floating dtype.
template <class Body>
HWY_INLINE void with_element_type(DType dtype, const Body& body) {
  if (dtype == DType::bfloat16) {
    body(std::type_identity<BFloat16>());
  } else if (dtype == DType::float16) {
    body(std::type_identity<Float16>());
  } else {
    body(std::type_identity<float>());
  }
}

namespace detail {

// Without an instruction for it, old Highway releases truncate and lose infinities.
#if (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2 && !defined(HWY_DISABLE_F16C)) || \
    (HWY_ARCH_ARM_A64 && HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128)
inline constexpr bool has_float16_instructions = true;
#else
inline constexpr bool has_float16_instructions = false;
#endif

/// The difference between the exponent biases of float32 and float16, in float32's exponent field.
inline constexpr std::uint32_t rebias = (127U - 15U) << 23;

HWY_INLINE Words word(std::uint32_t value) { return hn::Set(u32, value); }

HWY_INLINE Words load_halves(const void* from) {
  return hn::PromoteTo(u32, hn::LoadU(u16, static_cast<const std::uint16_t*>(from)));
}

HWY_INLINE void store_halves(Words halves, void* to) {
  hn::StoreU(hn::DemoteTo(u16, hn::BitCast(i32, halves)), u16, static_cast<std::uint16_t*>(to));
}

/// `bits >> Dropped`, rounded to nearest even. A carry moves into the exponent, as it should.
template <int Dropped>
HWY_INLINE Words shift_rounding(Words bits) {
  const Words odd = hn::And(hn::ShiftRight<Dropped>(bits), word(1));
  return hn::ShiftRight<Dropped>(hn::Add(hn::Add(bits, word((1U << (Dropped - 1)) - 1)), odd));
}

HWY_INLINE Words select(hn::Mask<decltype(f32)> mask, Words yes, Words no) {
  return hn::IfThenElse(hn::RebindMask(u32, mask), yes, no);
}

HWY_INLINE Words to_bfloat16(Floats value) {
  // Rounding a NaN's payload could carry it to infinity or to zero.
  return select(hn::Eq(value, value), shift_rounding<16>(hn::BitCast(u32, value)), word(0x7FC0));
}

HWY_INLINE Words to_float16(Floats value) {
  const Floats size = hn::Abs(value);
  const Words normal = shift_rounding<13>(hn::Sub(hn::BitCast(u32, size), word(rebias)));
  // Floats just above 0.5 are spaced as float16's subnormals are, so the addition rounds.
  const Floats half = hn::Set(f32, 0.5F);
  const Words subnormal = hn::Sub(hn::BitCast(u32, hn::Add(size, half)), hn::BitCast(u32, half));
  Words bits = select(hn::Lt(size, hn::Set(f32, 0x1p-14F)), subnormal, normal);
  bits = select(hn::Lt(size, hn::Set(f32, 0x1p16F)), bits, word(0x7C00));
  bits = select(hn::Eq(value, value), bits, word(0x7E00));
  return hn::Or(bits, hn::And(hn::ShiftRight<16>(hn::BitCast(u32, value)), word(0x8000)));
}

HWY_INLINE Floats from_float16(Words bits) {
  const Words size = hn::And(bits, word(0x7FFF));
  const Floats ordinal = hn::ConvertTo(f32, hn::BitCast(i32, size));
  const Words subnormal = hn::BitCast(u32, hn::Mul(ordinal, hn::Set(f32, 0x1p-24F)));
  const Words normal = hn::Add(hn::ShiftLeft<13>(size), word(rebias));
  Words wide = select(hn::Lt(ordinal, hn::Set(f32, 0x0400)), subnormal, normal);
  wide = select(hn::Lt(ordinal, hn::Set(f32, 0x7C00)), wide, hn::Or(wide, word(0x7F800000)));
  return hn::BitCast(f32, hn::Or(wide, hn::ShiftLeft<16>(hn::Xor(bits, size))));
}

}  // namespace detail

/// One vector of elements, exactly.
template <class T>
HWY_INLINE Floats load(const T* from) {
  if constexpr (std::is_same_v<T, float>) {
    return hn::LoadU(f32, from);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return hn::BitCast(f32, hn::ShiftLeft<16>(detail::load_halves(from)));
  } else if constexpr (detail::has_float16_instructions) {
    return hn::PromoteTo(f32, hn::LoadU(f16, from));
  } else {
    return detail::from_float16(detail::load_halves(from));
  }
}

/// Rounds to nearest even. Overflow gives infinity, and NaN stays NaN.
template <class T>
HWY_INLINE void store(Floats value, T* to) {
  if constexpr (std::is_same_v<T, float>) {
    hn::StoreU(value, f32, to);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    detail::store_halves(detail::to_bfloat16(value), to);
  } else if constexpr (detail::has_float16_instructions) {
    hn::StoreU(hn::DemoteTo(hn::Rebind<T, decltype(f32)>(), value), f16, to);
  } else {
    detail::store_halves(detail::to_float16(value), to);
  }
}

/// Strides count elements and may be zero or negative.
template <class T>
HWY_INLINE void copy_strided(const T* from, std::int64_t from_stride, T* to, std::int64_t to_stride,
                             std::int64_t count) {
  for (std::int64_t i = 0; i < count; ++i) {
    std::memcpy(static_cast<void*>(to + (i * to_stride)),
                static_cast<const void*>(from + (i * from_stride)), sizeof(T));
  }
}

/// Reads `count` elements, at most `lanes`, and nothing around them. The other lanes are zero.
template <class T>
HWY_INLINE Floats load(const T* from, std::int64_t count, std::int64_t stride = 1) {
  if (count == lanes && stride == 1) return load(from);
  T packed[lanes] = {};
  copy_strided(from, stride, packed, 1, HWY_MIN(count, lanes));
  return load(packed);
}

/// Writes the first `count` lanes and nothing around them.
template <class T>
HWY_INLINE void store(Floats value, T* to, std::int64_t count, std::int64_t stride = 1) {
  if (count == lanes && stride == 1) return store(value, to);
  T packed[lanes];
  store(value, packed);
  copy_strided(packed, 1, to, stride, HWY_MIN(count, lanes));
}

/// `value` with zeros after its first `count` lanes.
HWY_INLINE Floats keep_first(Floats value, std::int64_t count) {
  return count == lanes ? value : hn::IfThenElseZero(hn::FirstN(f32, count), value);
}

HWY_INLINE float sum_of_lanes(Floats value) { return hn::GetLane(hn::SumOfLanes(f32, value)); }

/// Each round moves the lowest bit of a cell's index to the top, until lane and vector have
/// swapped.
HWY_INLINE void transpose_lanes([[maybe_unused]] Floats (&square)[lanes]) {
#if HWY_TARGET != HWY_SCALAR
#pragma GCC unroll 4
  for (int round = 1; round < lanes; round *= 2) {
    Floats next[lanes];
#pragma GCC unroll 8
    for (int i = 0; i < lanes / 2; ++i) {
      next[i] = hn::ConcatEven(f32, square[(2 * i) + 1], square[2 * i]);
      next[i + (lanes / 2)] = hn::ConcatOdd(f32, square[(2 * i) + 1], square[2 * i]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < lanes; ++i) square[i] = next[i];
  }
#endif
}

/// Calls `body(index, count)` for each vector of [0, size). Once inlined, `count` is the constant
/// `lanes` in all but the last call, so the partial loads and stores cost the loop nothing.
template <class Body>
HWY_INLINE HWY_FLATTEN void for_each_vector(std::int64_t size, const Body& body) {
  std::int64_t index = 0;
  for (; index + lanes <= size; index += lanes) body(index, lanes);
  if (index < size) body(index, size - index);
}

/// `size` elements as floats. Zeros fill the rest of the last vector of `to`.
template <class T>
void widen(const T* from, std::int64_t stride, std::int64_t size, float* to) {
  for_each_vector(size, [&](std::int64_t i, std::int64_t count)
                            HWY_ATTR { store(load(from + (i * stride), count, stride), to + i); });
}

/// Rounds `size` floats into elements. The last vector of `from` is read whole.
template <class T>
void narrow(const float* from, std::int64_t size, T* to, std::int64_t stride) {
  for_each_vector(size, [&](std::int64_t i, std::int64_t count)
                            HWY_ATTR { store(load(from + i), to + (i * stride), count, stride); });
}

}  // namespace opkiln::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
