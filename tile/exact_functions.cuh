// The operations of the expression language that have one exact answer, mostly on integers. The
// reference, the CPU and the GPU all run these. Integers wrap, and none of them traps.
#pragma once

#include "tile/ordinal.cuh"
#ifndef __CUDACC__
#include <math.h>  // NOLINT(modernize-deprecated-headers): the device spells fmod without std::
#endif

namespace tile::fn {

TILE_PORTABLE i64 integer_add(i64 a, i64 b) { return static_cast<i64>(static_cast<u64>(a) + b); }
TILE_PORTABLE i64 integer_subtract(i64 a, i64 b) {
  return static_cast<i64>(static_cast<u64>(a) - b);
}
TILE_PORTABLE i64 integer_multiply(i64 a, i64 b) {
  return static_cast<i64>(static_cast<u64>(a) * b);
}

/// With the sign of b. Zero if b is.
TILE_PORTABLE i64 integer_remainder(i64 a, i64 b) {
  if (b == 0 || b == -1) return 0;
  const i64 rest = a % b;
  return rest != 0 && (rest ^ b) < 0 ? rest + b : rest;
}
TILE_PORTABLE i64 integer_floor_divide(i64 a, i64 b) {
  if (b == 0 || b == -1) return integer_multiply(a, b);
  return (a / b) - (a % b != 0 && (a ^ b) < 0 ? 1 : 0);
}

/// A negative exponent gives the whole part of the power.
TILE_PORTABLE i64 integer_pow(i64 base, i64 exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  i64 power = 1;
  for (u64 bits = exponent; bits != 0; bits >>= 1U, base = integer_multiply(base, base)) {
    if ((bits & 1U) != 0) power = integer_multiply(power, base);
  }
  return power;
}

TILE_PORTABLE i64 integer_and(i64 a, i64 b) { return a & b; }
TILE_PORTABLE i64 integer_or(i64 a, i64 b) { return a | b; }
TILE_PORTABLE i64 integer_xor(i64 a, i64 b) { return a ^ b; }
/// A negative count shifts every bit out, as a large one does.
TILE_PORTABLE i64 shift_left(i64 a, i64 count) {
  return static_cast<u64>(count) < 64 ? static_cast<i64>(static_cast<u64>(a) << count) : 0;
}
TILE_PORTABLE i64 shift_right(i64 a, i64 count) { return a >> tile::min<u64>(count, 63); }
/// Fills the top `count` bits with the bit below them.
TILE_PORTABLE i64 extend_sign(i64 a, i64 count) {
  return static_cast<i64>(static_cast<u64>(a) << count) >> count;
}

TILE_PORTABLE i64 integer_minimum(i64 a, i64 b) { return tile::min(a, b); }
TILE_PORTABLE i64 integer_maximum(i64 a, i64 b) { return tile::max(a, b); }
TILE_PORTABLE bool integer_less(i64 a, i64 b) { return a < b; }
TILE_PORTABLE bool integer_equal(i64 a, i64 b) { return a == b; }
TILE_PORTABLE i64 integer_where(bool condition, i64 yes, i64 no) { return condition ? yes : no; }

TILE_PORTABLE float to_real(i64 a) { return static_cast<float>(a); }

/// Drops the fraction, saturates, and gives 0 for NaN.
template <class Real>
TILE_PORTABLE i64 to_int64(Real x) {
#ifdef __CUDACC__
  return !is_nan(x) ? __float2ll_rz(x) : 0;
#else
  constexpr i64 most = 0x7fffffffffffffff;
  if (x >= Real{0x1P63}) return most;
  return !is_nan(x) ? static_cast<i64>(tile::max(x, Real{-0x1P63})) : 0;
#endif
}
template <class Real>
TILE_PORTABLE i64 to_int32(Real x) {
#ifdef __CUDACC__
  return __float2int_rz(x);
#else
  return tile::clamp(to_int64(x), -0x80000000LL, 0x7fffffffLL);
#endif
}

/// With the sign of b.
template <class Real>
TILE_PORTABLE Real real_remainder(Real a, Real b) {
  const Real rest = fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}
/// The quotient that goes with that remainder. floor(a / b) is one more where a / b rounds up.
template <class Real>
TILE_PORTABLE Real real_floor_divide(Real a, Real b) {
  if (b == 0) return a / b;
  const Real rest = fmod(a, b);
  return rint((a - rest) / b) - static_cast<Real>(rest != 0 && (rest < 0) != (b < 0));
}

/// The largest of these along a row names its first largest value, or its first NaN.
template <class Real>
TILE_PORTABLE i64 argmax_key(Real x, i64 index) {
  return rank_key(!is_nan(x) ? ordinal_of(static_cast<float>(x)) : infinite_ordinal + 1,
                  static_cast<u32>(index));
}

/// The `index`th number of a SplitMix64 sequence (Steele, Lea and Flood, 2014).
TILE_PORTABLE constexpr u64 random_bits(u64 seed, u64 index) {
  u64 bits = seed + ((index + 1) * 0x9E3779B97F4A7C15);
  bits = (bits ^ (bits >> 30U)) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ (bits >> 27U)) * 0x94D049BB133111EB;
  return bits ^ (bits >> 31U);
}

/// A multiple of 2^-24 in [0, 1). The seed is mixed first, so that no simple step from one seed to
/// another gives a shifted copy of the sequence.
TILE_PORTABLE float uniform(i64 seed, i64 counter) {
  const auto bits = static_cast<int>(random_bits(random_bits(seed, 0), counter) >> 40U);
  return static_cast<float>(bits) * 0x1P-24F;
}

}  // namespace tile::fn
