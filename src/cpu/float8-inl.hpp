// Adds float8_e4m3fn to the elements that "cpu/simd-inl.hpp" loads and stores. Highway compiles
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
inline constexpr std::uint32_t float8_rebias = (127U - 7U) << 23;

}  // namespace detail

HWY_INLINE Floats load(const Float8* from) {
  using detail::select, detail::word;
  const Words bits = hn::PromoteTo(u32, hn::LoadU(detail::bytes, &from->bits));
  const Words size = hn::And(bits, word(0x7F));
  const Floats ordinal = hn::ConvertTo(f32, hn::BitCast(i32, size));
  const Words subnormal = hn::BitCast(u32, hn::Mul(ordinal, hn::Set(f32, 0x1p-9F)));
  const Words normal = hn::Add(hn::ShiftLeft<20>(size), word(detail::float8_rebias));
  Words wide = select(hn::Lt(ordinal, hn::Set(f32, 8)), subnormal, normal);
  wide = select(hn::Lt(ordinal, hn::Set(f32, 0x7F)), wide, word(0x7FC00000));
  return hn::BitCast(f32, hn::Or(wide, hn::ShiftLeft<24>(hn::Xor(bits, size))));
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
