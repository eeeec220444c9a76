// Adds the float8 dtypes to the elements that "cpu/simd-inl.hpp" loads and stores. Highway compiles
// this once for each target too.
#if defined(OPKILN_CPU_FLOAT8_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef OPKILN_CPU_FLOAT8_INL
#undef OPKILN_CPU_FLOAT8_INL
#else
#define OPKILN_CPU_FLOAT8_INL
#endif

#include "cpu/simd-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace opkiln::cpu::HWY_NAMESPACE {

struct Float8 {
  std::uint8_t bits;
};

/// float8_e8m0fnu, which is only loaded.
struct PowerOfTwo {
  std::uint8_t bits;
};

/// As with_element_type(), for float8_e4m3fn as well.
template <class Body>
HWY_INLINE void with_stored_type(DType dtype, const Body& body) {
  if (dtype == DType::float8_e4m3fn) {
    body(std::type_identity<Float8>());
  } else {
    with_element_type(dtype, body);
  }
}

/// As with_stored_type(), for float8_e8m0fnu as well.
template <class Body>
HWY_INLINE void with_scale_type(DType dtype, const Body& body) {
  if (dtype == DType::float8_e8m0fnu) {
    body(std::type_identity<PowerOfTwo>());
  } else {
    with_stored_type(dtype, body);
  }
}

namespace detail {

inline constexpr hn::Rebind<std::uint8_t, decltype(f32)> bytes;
inline constexpr hn::Rebind<std::int16_t, decltype(f32)> i16;
inline constexpr std::uint32_t float8_rebias = (127U - 7U) << 23;

/// Codes as float16 bits, whose values are 2^-8 of theirs. Subnormals stay subnormal, and widening
/// those costs nothing extra.
template <class Halves>
HWY_INLINE auto float8_as_float16(Halves halves, const Float8* from) {
  const hn::Rebind<std::int8_t, Halves> codes;
  const auto bits = hn::ShiftLeft<7>(
      hn::PromoteTo(halves, hn::LoadU(codes, reinterpret_cast<const std::int8_t*>(from))));
  // The exponent's top bit is a copy of the sign. This clears it, unless a NaN carries into it.
  const auto top = hn::And(hn::Add(bits, hn::Set(halves, 0x80)), hn::Set(halves, 0x4000));
  return hn::Xor(bits, top);
}

}  // namespace detail

HWY_INLINE Floats load(const Float8* from) {
  using detail::select, detail::word;
  if constexpr (detail::has_float16_instructions) {
    const auto halves = detail::float8_as_float16(detail::i16, from);
    return hn::Mul(hn::PromoteTo(f32, hn::BitCast(f16, halves)), hn::Set(f32, 256));
  }
  const Words bits = hn::PromoteTo(u32, hn::LoadU(detail::bytes, &from->bits));
  const Words size = hn::And(bits, word(0x7F));
  const Floats ordinal = hn::ConvertTo(f32, hn::BitCast(i32, size));
  const Words subnormal = hn::BitCast(u32, hn::Mul(ordinal, hn::Set(f32, 0x1p-9F)));
  const Words normal = hn::Add(hn::ShiftLeft<20>(size), word(detail::float8_rebias));
  Words wide = select(hn::Lt(ordinal, hn::Set(f32, 8)), subnormal, normal);
  wide = select(hn::Lt(ordinal, hn::Set(f32, 0x7F)), wide, word(0x7FF00000));
  return hn::BitCast(f32, hn::Or(wide, hn::ShiftLeft<24>(hn::Xor(bits, size))));
}

inline constexpr int float8_run = 32;
/// What a 1 from load_run() stands for.
inline constexpr float float8_run_unit = detail::has_float16_instructions ? 256 : 1;

/// A run of codes, in fewer instructions than a load() for each vector takes.
HWY_INLINE void load_run(const Float8* from, Floats (&to)[float8_run / lanes]) {
#if HWY_TARGET == HWY_AVX2 && !defined(HWY_DISABLE_F16C)
  // The same float16 is 128 * (code + top), in signed bytes, where top is the sign of code + 1.
  const hn::Repartition<std::uint8_t, decltype(f32)> u8;
  const auto codes = hn::LoadU(u8, &from->bits);
  const auto sign = hn::Set(u8, 0x80);
  const auto top = hn::And(hn::Add(codes, hn::Set(u8, 1)), sign);
  const __m256i halves[] = {
      _mm256_maddubs_epi16(sign.raw, hn::InterleaveLower(u8, codes, top).raw),
      _mm256_maddubs_epi16(sign.raw, hn::InterleaveUpper(u8, codes, top).raw)};
  for (int i = 0; i < 2; ++i) {
    to[i] = {_mm256_cvtph_ps(_mm256_castsi256_si128(halves[i]))};
    to[i + 2] = {_mm256_cvtph_ps(_mm256_extracti128_si256(halves[i], 1))};
  }
#else
#if HWY_TARGET != HWY_SCALAR
  if constexpr (detail::has_float16_instructions) {
#pragma GCC unroll 4
    for (int i = 0; i < float8_run / lanes; i += 2, from += 2 * lanes) {
      const auto halves =
          detail::float8_as_float16(hn::Repartition<std::int16_t, decltype(f32)>(), from);
      to[i] = hn::PromoteTo(f32, hn::BitCast(f16, hn::LowerHalf(detail::i16, halves)));
      to[i + 1] = hn::PromoteTo(f32, hn::BitCast(f16, hn::UpperHalf(detail::i16, halves)));
    }
    return;
  }
#endif
  for (int i = 0; i < float8_run / lanes; ++i) to[i] = load(from + (i * lanes));
#endif
}

HWY_INLINE Floats load(const PowerOfTwo* from) {
  const Words bits = hn::PromoteTo(u32, hn::LoadU(detail::bytes, &from->bits));
  // The top bit of the mantissa turns zero into 2^-127, and infinity into NaN.
  const auto is_end =
      hn::Eq(hn::And(hn::Add(bits, detail::word(1)), detail::word(0xFE)), hn::Zero(u32));
  return hn::BitCast(
      f32, hn::Or(hn::ShiftLeft<23>(bits), hn::IfThenElseZero(is_end, detail::word(1U << 22))));
}

/// Rounds to nearest even. Past ±448 it saturates, and NaN stays NaN.
HWY_INLINE void store(Floats value, Float8* to) {
  using detail::select, detail::word;
  const Floats size = hn::Min(hn::Abs(value), hn::Set(f32, 448));
  const Words normal =
      detail::shift_rounding<20>(hn::Sub(hn::BitCast(u32, size), word(detail::float8_rebias)));
  // Floats just above 2^14 are spaced as the subnormals are, so the addition rounds.
  const Floats base = hn::Set(f32, 0x1p14F);
  const Words subnormal = hn::Sub(hn::BitCast(u32, hn::Add(size, base)), hn::BitCast(u32, base));
  Words bits = select(hn::Lt(size, hn::Set(f32, 0x1p-6F)), subnormal, normal);
  bits = hn::Or(bits, hn::And(hn::ShiftRight<24>(hn::BitCast(u32, value)), word(0x80)));
  bits = select(hn::Eq(value, value), bits, word(0x7F));
  hn::StoreU(hn::DemoteTo(detail::bytes, hn::BitCast(i32, bits)), detail::bytes, &to->bits);
}

}  // namespace opkiln::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
