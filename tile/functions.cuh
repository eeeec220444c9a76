// The operations of the expression language in float32, with PyTorch's results for NaN and
// infinity.
//
// An epilogue unrolls them over a hundred elements, so none branches, calls or uses local memory.
// Each is within 2^-15 of the exact value, relatively; the activations may give zero below 2^-118.
#pragma once

#include "tile/polynomials.cuh"
#include "tile/portable.cuh"

namespace tile::fn {

// The instructions used. A host test defines its own, with the errors that PTX allows.
#ifdef __CUDACC__
#define TILE_UNARY(name, instruction)      \
  TILE_DEVICE float name(float x) {        \
    asm(instruction " %0, %0;" : "+f"(x)); \
    return x;                              \
  }
#define TILE_BINARY(name, instruction)                  \
  TILE_DEVICE float name(float a, float b) {            \
    asm(instruction " %0, %0, %1;" : "+f"(a) : "f"(b)); \
    return a;                                           \
  }
TILE_UNARY(quick_exp2, "ex2.approx.ftz.f32")
TILE_UNARY(quick_log2, "lg2.approx.f32")
TILE_UNARY(quick_reciprocal, "rcp.approx.ftz.f32")
TILE_UNARY(rsqrt, "rsqrt.approx.f32")
TILE_BINARY(minimum, "min.NaN.f32")
TILE_BINARY(maximum, "max.NaN.f32")
#undef TILE_UNARY
#undef TILE_BINARY
#endif

inline constexpr float log2_e = 1.442695041F;
inline constexpr float ln_2 = 0.6931471806F;
inline constexpr float largest = 0x1.fffffeP127F;

template <int terms>
TILE_DEVICE float polynomial(const float (&coefficients)[terms], float x) {
  float sum = coefficients[0];
#ifdef __CUDACC__
#pragma unroll
#endif
  for (int i = 1; i < terms; ++i) sum = fmaf(sum, x, coefficients[i]);
  return sum;
}

TILE_DEVICE float negate(float x) { return -x; }
TILE_DEVICE float add(float a, float b) { return a + b; }
TILE_DEVICE float subtract(float a, float b) { return a - b; }
TILE_DEVICE float multiply(float a, float b) { return a * b; }
TILE_DEVICE float add_to_product(float a, float b, float c) { return fmaf(a, b, c); }
TILE_DEVICE float subtract_from_product(float a, float b, float c) { return fmaf(a, b, -c); }
TILE_DEVICE float subtract_product(float a, float b, float c) { return fmaf(-a, b, c); }

TILE_DEVICE bool less(float a, float b) { return a < b; }
TILE_DEVICE bool less_equal(float a, float b) { return a <= b; }
TILE_DEVICE bool equal(float a, float b) { return a == b; }
TILE_DEVICE bool not_equal(float a, float b) { return a != b; }
TILE_DEVICE bool both(bool a, bool b) { return a & b; }
TILE_DEVICE bool either(bool a, bool b) { return a | b; }
TILE_DEVICE bool just_one(bool a, bool b) { return a != b; }
TILE_DEVICE float where(bool condition, float yes, float no) { return condition ? yes : no; }

TILE_DEVICE float abs(float x) { return fabsf(x); }
TILE_DEVICE float floor(float x) { return floorf(x); }
TILE_DEVICE float ceil(float x) { return ceilf(x); }
TILE_DEVICE float trunc(float x) { return truncf(x); }
TILE_DEVICE float round(float x) { return rintf(x); }
TILE_DEVICE float relu(float x) { return maximum(x, 0); }

/// The Newton step makes an exact quotient come out exactly, as floor(a / b) needs.
TILE_DEVICE float divide(float a, float b) {
  const float scale = where(abs(b) > 0x1P126F, 0.25F, where(abs(b) < 0x1P-126F, 0x1P24F, 1));
  a *= scale;
  b *= scale;
  const float inverse = quick_reciprocal(b);
  const float rough = a * inverse;
  const float refined = fmaf(fmaf(-b, rough, a), inverse, rough);
  return where(abs(refined) > 0, refined, rough);  // The step would lose inf and -0.
}

/// Exact for perfect squares.
TILE_DEVICE float sqrt(float x) {
  const float inverse = rsqrt(x);
  const float rough = x * inverse;
  const float refined = fmaf(fmaf(-rough, rough, x), 0.5F * inverse, rough);
  return where(x == 0 || x > largest, x, refined);
}

/// 2^(2x). Squaring reaches the subnormals, which the instruction flushes.
TILE_DEVICE float exp4(float x) {
  const float root = quick_exp2(x);
  return root * root;
}

/// Uses a polynomial in `excess`, which is x - 1, near 1. There lg2.approx bounds only its absolute
/// error.
TILE_DEVICE float log2(float x, float excess) {
  const float rough = quick_log2(x);
  const float s = excess * quick_reciprocal(x + 1);
  return where(abs(rough) < 1, s * polynomial(polynomials::log2_ratio, s * s), rough);
}
TILE_DEVICE float log2(float x) { return log2(x, x - 1); }

TILE_DEVICE float exp(float x) { return exp4(x * (log2_e / 2)); }
TILE_DEVICE float log(float x) { return log2(x) * ln_2; }
TILE_DEVICE float log1p(float x) { return log2(1 + x, x) * ln_2; }
TILE_DEVICE float expm1(float x) {
  return where(abs(x) < 0.25F, x * polynomial(polynomials::expm1_ratio, x), exp(x) - 1);
}
TILE_DEVICE float softplus(float x) { return relu(x) + log1p(exp(-abs(x))); }

TILE_DEVICE float pow(float x, float y) {
  // && and || would compile to branches.
  const bool is_one = (y == 0) | (x == 1) | ((x == -1) & (abs(y) > largest));
  const float size = where(is_one, 1, exp4(y * (0.5F * log2(abs(x)))));
  const bool is_whole = floor(y) == y;
  const bool is_odd = is_whole & (2 * floor(0.5F * y) != y);
  const bool is_complex = !is_whole & (x < 0) & (x >= -largest);
  return where(is_complex, __uint_as_float(0x7fffffffU), where(is_odd, copysignf(size, x), size));
}

/// 1 / (1 + 2^x).
TILE_DEVICE float falling_step(float x) { return quick_reciprocal(1 + quick_exp2(x)); }

TILE_DEVICE float sigmoid(float x) { return falling_step(x * -log2_e); }
TILE_DEVICE float silu(float x) { return x * sigmoid(x); }

/// Below this, tanh and erf take two terms of their series, since 1 - something would cancel.
inline constexpr float series_limit = 0.0625F;

TILE_DEVICE float tanh(float x) {
  const float near = x * fmaf(x * x, -1.0F / 3, 1);
  return where(abs(x) < series_limit, near, fmaf(falling_step(x * (2 * log2_e)), -2, 1));
}

TILE_DEVICE float erf(float x) {
  const float near = x * fmaf(x * x, -0.3761263890F, 1.128379167F);
  const float far = 1 - quick_exp2(abs(x) * polynomial(polynomials::log2_erfc, abs(x)));
  return where(abs(x) < series_limit, near, copysignf(far, x));
}

/// (1 + tanh(u)) / 2 is sigmoid(2u), which keeps the negative tail.
TILE_DEVICE float gelu_tanh(float x) {
  constexpr double slope = -2 * 0.7978845608028654 * 1.4426950408889634;
  constexpr auto linear = static_cast<float>(slope);
  constexpr auto cubic = static_cast<float>(slope * 0.044715);
  return x * falling_step(x * fmaf(x * x, cubic, linear));
}

TILE_DEVICE float gelu(float x) {
  const float t = quick_reciprocal(fmaf(abs(x), polynomials::normal_scale, 1));
  const float tail =
      t * polynomial(polynomials::normal_tail, t) * quick_exp2(x * x * (-log2_e / 2));
  return x * where(x > 0, 1 - tail, tail);
}

/// |x| in units of 2^-64 turns, less whole turns (Payne and Hanek). Only 96 bits of 1 / pi matter:
/// earlier ones give whole turns, and later ones fall below the unit.
TILE_DEVICE u64 phase_of(float x) {
  // The binary point is after the second word. As a __constant__, the table would give every module
  // that includes this file one more constant bank to bind at each launch.
  static const u32 inverse_pi[] = {0,          0,          0x517cc1b7, 0x27220a94, 0xfe13abe8,
                                   0xfa9a6ee0, 0x6db14acc, 0x9e21c820, 0xff28b1d5};
  constexpr u32 least_exponent = 87;
  const u32 bits = __float_as_uint(fmaxf(abs(x), 0x1P-40F));
  const u32 mantissa = (bits & 0x7fffffU) | 0x800000U;
  const u32 first = (bits >> 23U) - least_exponent;
  const auto window = [&](u32 word) {
    return __funnelshift_l(inverse_pi[(first / 32) + word + 1], inverse_pi[(first / 32) + word],
                           first);
  };
  return (u64{mantissa * window(0)} << 32U) + (u64{mantissa} * window(1)) +
         ((u64{mantissa} * window(2)) >> 32U);
}

inline constexpr u64 quarter_turn = u64{1} << 62U;

/// `x` is passed so that infinity and NaN give NaN.
TILE_DEVICE float sine_of_phase(u64 phase, float x) {
  const float half_turns = static_cast<float>(static_cast<i64>(phase << 1U)) * 0x1P-64F;
  const float angle = where(static_cast<i64>(phase + quarter_turn) < 0, -half_turns, half_turns);
  const float sine = angle * polynomial(polynomials::sin_pi, angle * angle);
  return fmaf(x, 0, fminf(fmaxf(sine, -1), 1));
}

TILE_DEVICE float sin(float x) {
  const float sine = sine_of_phase(phase_of(x), x);
  return where(abs(x) < 0x1P-12F, x, where(x < 0, -sine, sine));
}

TILE_DEVICE float cos(float x) {
  return where(abs(x) < 0x1P-12F, 1, sine_of_phase(phase_of(x) + quarter_turn, x));
}

}  // namespace tile::fn
