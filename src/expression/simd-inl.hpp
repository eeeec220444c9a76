// The operations on float vectors, over the whole range of float32. Highway's exp, log, sin and cos
// hold on part of it only, and say nothing of NaN.
//
// Highway compiles this once for each target, as it does "cpu/simd-inl.hpp".
#if defined(OPKILN_EXPRESSION_SIMD_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef OPKILN_EXPRESSION_SIMD_INL
#undef OPKILN_EXPRESSION_SIMD_INL
#else
#define OPKILN_EXPRESSION_SIMD_INL
#endif

#include "cpu/simd-inl.hpp"

#include <hwy/contrib/math/math-inl.h>

#include <cmath>
#include <limits>
#include <numbers>
#include <span>

#include "tile/polynomials.cuh"

HWY_BEFORE_NAMESPACE();
namespace opkiln::expression::HWY_NAMESPACE::fn {

namespace hn = hwy::HWY_NAMESPACE;
namespace polynomials = tile::polynomials;
using cpu::HWY_NAMESPACE::f32;
using cpu::HWY_NAMESPACE::Floats;
using cpu::HWY_NAMESPACE::lanes;

inline constexpr float infinity = std::numeric_limits<float>::infinity();

HWY_INLINE Floats all(float value) { return hn::Set(f32, value); }
HWY_INLINE Floats keep_nan(Floats x, Floats value) {
  return hn::IfThenElse(hn::Eq(x, x), value, x);
}

HWY_INLINE Floats polynomial(std::span<const float> coefficients, Floats x) {
  Floats sum = all(coefficients[0]);
  for (const float coefficient : coefficients.subspan(1))
    sum = hn::MulAdd(sum, x, all(coefficient));
  return sum;
}

/// Replaces the lanes of `values` that are not `good` by `exact(lane)`.
template <class Exact>
HWY_INLINE Floats mend(Floats values, hn::Mask<decltype(f32)> good, const Exact& exact) {
  if (HWY_LIKELY(hn::AllTrue(f32, good))) return values;
  float mended[lanes];
  for (int lane = 0; lane < lanes; ++lane) mended[lane] = exact(lane);
  return hn::IfThenElse(good, values, hn::LoadU(f32, mended));
}

HWY_INLINE float lane_of(Floats x, int lane) {
  float values[lanes];
  hn::StoreU(x, f32, values);
  return values[lane];
}

HWY_INLINE Floats negate(Floats x) { return hn::Neg(x); }
HWY_INLINE Floats add(Floats a, Floats b) { return hn::Add(a, b); }
HWY_INLINE Floats subtract(Floats a, Floats b) { return hn::Sub(a, b); }
HWY_INLINE Floats multiply(Floats a, Floats b) { return hn::Mul(a, b); }
HWY_INLINE Floats divide(Floats a, Floats b) { return hn::Div(a, b); }
HWY_INLINE Floats add_to_product(Floats a, Floats b, Floats c) { return hn::MulAdd(a, b, c); }
HWY_INLINE Floats subtract_from_product(Floats a, Floats b, Floats c) {
  return hn::MulSub(a, b, c);
}
HWY_INLINE Floats subtract_product(Floats a, Floats b, Floats c) { return hn::NegMulAdd(a, b, c); }

// A condition has all its bits set, or none.
HWY_INLINE Floats less(Floats a, Floats b) { return hn::VecFromMask(f32, hn::Lt(a, b)); }
HWY_INLINE Floats less_equal(Floats a, Floats b) { return hn::VecFromMask(f32, hn::Le(a, b)); }
HWY_INLINE Floats equal(Floats a, Floats b) { return hn::VecFromMask(f32, hn::Eq(a, b)); }
HWY_INLINE Floats not_equal(Floats a, Floats b) { return hn::Not(equal(a, b)); }
HWY_INLINE Floats both(Floats a, Floats b) { return hn::And(a, b); }
HWY_INLINE Floats either(Floats a, Floats b) { return hn::Or(a, b); }
HWY_INLINE Floats just_one(Floats a, Floats b) { return hn::Xor(a, b); }
HWY_INLINE Floats where(Floats condition, Floats yes, Floats no) {
  return hn::IfThenElse(hn::MaskFromVec(condition), yes, no);
}

HWY_INLINE Floats abs(Floats x) { return hn::Abs(x); }
HWY_INLINE Floats floor(Floats x) { return hn::CopySign(hn::Floor(x), x); }
HWY_INLINE Floats ceil(Floats x) { return hn::CopySign(hn::Ceil(x), x); }
HWY_INLINE Floats trunc(Floats x) { return hn::CopySign(hn::Trunc(x), x); }
HWY_INLINE Floats round(Floats x) { return hn::CopySign(hn::Round(x), x); }
HWY_INLINE Floats sqrt(Floats x) { return hn::Sqrt(x); }
HWY_INLINE Floats rsqrt(Floats x) { return divide(all(1), sqrt(x)); }
HWY_INLINE Floats minimum(Floats a, Floats b) { return keep_nan(a, where(less(a, b), a, b)); }
HWY_INLINE Floats maximum(Floats a, Floats b) { return keep_nan(a, where(less(b, a), a, b)); }
HWY_INLINE Floats relu(Floats x) { return hn::IfThenZeroElse(hn::Lt(x, all(0)), x); }

HWY_INLINE Floats exp(Floats x) {
  // Zero stands in where the result underflows, since subnormal steps are slow.
  const auto matters = hn::Gt(x, all(-104));
  const Floats value = hn::Exp(f32, hn::IfThenElseZero(matters, hn::Min(x, all(89))));
  return keep_nan(x, hn::IfThenElseZero(matters, value));
}

HWY_INLINE Floats log(Floats x) {
  const Floats edge = where(equal(x, all(0)), all(-infinity), sqrt(x));
  return where(hn::And(less(all(0), x), less(x, all(infinity))), hn::Log(f32, x), edge);
}

/// Near zero, where 1 + x would lose its digits, it is a series in x / (x + 2).
HWY_INLINE Floats log1p(Floats x) {
  const Floats s = divide(x, add(x, all(2)));
  const Floats bits = multiply(s, polynomial(polynomials::log2_ratio, multiply(s, s)));
  return where(less(abs(x), all(0.5F)), multiply(bits, all(std::numbers::ln2_v<float>)),
               log(add(all(1), x)));
}

HWY_INLINE Floats expm1(Floats x) {
  return where(less(abs(x), all(0.25F)), multiply(x, polynomial(polynomials::expm1_ratio, x)),
               subtract(exp(x), all(1)));
}

HWY_INLINE Floats softplus(Floats x) {
  const Floats small = exp(negate(abs(x)));
  return add(relu(x), where(less(small, all(0x1P-20F)), small, log1p(small)));
}

/// Highway's reduction keeps the relative error small up to here, with or without fused products.
inline constexpr float largest_angle = 39000;

HWY_INLINE Floats sin(Floats x) {
  const auto near = hn::Le(abs(x), all(largest_angle));
  return mend(hn::Sin(f32, hn::IfThenElseZero(near, x)), near,
              [&](int lane) HWY_ATTR { return std::sin(lane_of(x, lane)); });
}

HWY_INLINE Floats cos(Floats x) {
  const auto near = hn::Le(abs(x), all(largest_angle));
  return mend(hn::Cos(f32, hn::IfThenElseZero(near, x)), near,
              [&](int lane) HWY_ATTR { return std::cos(lane_of(x, lane)); });
}

HWY_INLINE Floats pow(Floats x, Floats y) {
  const Floats one =
      hn::Or(equal(y, all(0)),
             hn::Or(equal(x, all(1)), hn::And(equal(x, all(-1)), equal(abs(y), all(infinity)))));
  const Floats size = where(one, all(1), exp(multiply(y, log(abs(x)))));
  const Floats whole = equal(floor(y), y);
  const Floats half = multiply(y, all(0.5F));
  const Floats odd = hn::And(whole, less(floor(half), half));
  const Floats complex = hn::AndNot(whole, hn::And(less(x, all(0)), less(all(-infinity), x)));
  return where(complex, hn::NaN(f32), where(odd, hn::CopySignToAbs(size, x), size));
}

HWY_INLINE Floats sigmoid(Floats x) { return divide(all(1), add(all(1), exp(negate(x)))); }
HWY_INLINE Floats silu(Floats x) { return divide(x, add(all(1), exp(negate(x)))); }
HWY_INLINE Floats tanh(Floats x) {
  return keep_nan(
      x, hn::Tanh(f32, hn::IfThenElse(hn::Lt(abs(x), all(10)), x, hn::CopySignToAbs(all(10), x))));
}

HWY_INLINE Floats erf(Floats x) {
  const Floats near = multiply(x, polynomial({{-0.3761263890F, 1.128379167F}}, multiply(x, x)));
  const Floats bits = multiply(abs(x), polynomial(polynomials::log2_erfc, abs(x)));
  const Floats far = subtract(all(1), exp(multiply(bits, all(std::numbers::ln2_v<float>))));
  return where(less(abs(x), all(0.0625F)), near, hn::CopySign(far, x));
}

HWY_INLINE Floats gelu_tanh(Floats x) {
  const Floats slope = polynomial({{-0.07135481627F, -1.595769122F}}, multiply(x, x));
  return divide(x, add(all(1), exp(multiply(x, slope))));
}

HWY_INLINE Floats gelu(Floats x) {
  const Floats t = divide(all(1), hn::MulAdd(abs(x), all(polynomials::normal_scale), all(1)));
  const Floats bell = exp(multiply(multiply(x, x), all(-0.5F)));
  const Floats tail = multiply(multiply(t, polynomial(polynomials::normal_tail, t)), bell);
  return multiply(x, where(less(all(0), x), subtract(all(1), tail), tail));
}

}  // namespace opkiln::expression::HWY_NAMESPACE::fn
HWY_AFTER_NAMESPACE();

#endif
