// How a token is drawn, on every back end. A kernel brings only the passes over its row.
//
// Tokens rank by logit, then by lower id, and each filter keeps a prefix of that order. Nothing is
// sorted. top_k's prefix comes from a radix search and min_p's from a logarithm. top_p needs none:
// draw a token, weigh those that rank before it, and if they already reach top_p, draw again among
// them alone. That takes about 1 - ln(top_p) attempts.
#pragma once

#ifndef __CUDACC__
#include <bit>
#include <cmath>
#endif

#include "ops/sample/philox.cuh"
#include "tile/portable.cuh"

namespace opkiln::sample {

using tile::i64;
using tile::u32;
using tile::u64;

#ifdef __CUDACC__
TILE_DEVICE u32 bits_of(float value) { return __float_as_uint(value); }
TILE_DEVICE float float_of(u32 bits) { return __uint_as_float(bits); }
TILE_DEVICE u64 high_product(u64 a, u64 b) { return __umul64hi(a, b); }
#else
inline u32 bits_of(float value) { return std::bit_cast<u32>(value); }
inline float float_of(u32 bits) { return std::bit_cast<float>(bits); }
inline u64 high_product(u64 a, u64 b) { return static_cast<u64>((__uint128_t{a} * b) >> 64U); }
#endif

/// Floats but NaN as integers in the same order. Both zeros are 0.
TILE_PORTABLE int ordinal_of(float value) {
  const auto size = static_cast<int>(bits_of(value) & 0x7fffffffU);
  return static_cast<int>(bits_of(value)) < 0 ? -size : size;
}
TILE_PORTABLE float value_of(int ordinal) {
  return float_of(ordinal < 0 ? 0x80000000U | -ordinal : ordinal);
}

inline constexpr int infinite_ordinal = 0x7f800000;
inline constexpr float largest_float = 0x1.fffffeP127F;

TILE_PORTABLE float minus_infinity() { return value_of(-infinite_ordinal); }

struct Settings {
  u64 seed = 0;
  u64 offset = 0;
  float temperature = 1;
  i64 top_k = 0;
  float top_p = 1;
  float min_p = 0;

  /// Whether they leave only the best token, as NaN in any of them does.
  [[nodiscard]] TILE_PORTABLE bool is_greedy() const {
    return !(temperature > 0 && top_k != 1 && top_p > 0 && min_p <= 1);
  }
  /// Within a range where its reciprocal is finite and not zero.
  [[nodiscard]] TILE_PORTABLE float bounded_temperature() const {
    return tile::min(tile::max(temperature, 0x1P-126F), 0x1P100F);
  }
};

/// It also stands for a prefix: the tokens that rank before it. NaN is in none.
template <class Id>
struct Token {
  float logit;
  Id id;

  /// The prefix of the finite logits from the one with this ordinal up.
  static TILE_PORTABLE Token after(i64 ordinal) {
    return {value_of(static_cast<int>(tile::max<i64>(ordinal - 1, -infinite_ordinal))), 0};
  }
};

/// A token weighs exp((logit - peak) * coldness). Masses are weights in fixed point, times `unit`,
/// so that their sums do not depend on the order.
struct Weighing {
  float peak;
  float coldness;
  float unit;
};

/// The largest power of two that keeps a row's mass below 2^62.
TILE_PORTABLE constexpr float mass_unit(i64 vocabulary) {
  float unit = 0x1P62F;
  for (; vocabulary > 0; vocabulary /= 2) unit /= 2;
  return unit;
}

inline constexpr int bin_bits = 9;
inline constexpr int bin_count = 1 << bin_bits;

/// Bins of 2^shift ordinals each, from `top` downward.
struct Window {
  int top;
  int shift;

  /// No logit below this is in the first `bins`.
  [[nodiscard]] TILE_PORTABLE float least(int bins = bin_count) const {
    const i64 bottom = top - (i64{bins} << shift) + 1;
    return value_of(static_cast<int>(tile::max<i64>(bottom, -infinite_ordinal)));
  }
  /// At least bin_count outside the window. `logit` is not NaN.
  [[nodiscard]] TILE_PORTABLE u32 bin_of(float logit) const {
    const int ordinal = ordinal_of(logit);
    return ordinal > top ? bin_count : (static_cast<u32>(top) - static_cast<u32>(ordinal)) >> shift;
  }
};

/// Where a window's nth token lies. `index` is bin_count if it has fewer.
template <class Id>
struct Bin {
  int index;
  Id before;  ///< The tokens in earlier bins.
  Id size;
};

/// The prefix of the best `k` tokens, for 0 < k < vocabulary.
template <class Row, class Id>
TILE_PORTABLE Token<Id> best_tokens(Row& row, float peak, Id k) {
  // The first window spans a factor of 16 below the peak. It usually holds the answer, and it
  // spreads the logits over many bins where their leading bits would crowd them into a few.
  Window window{ordinal_of(peak), 16};
  for (;;) {
    const Bin<Id> bin = row.find_bin(window, k);
    if (bin.index == bin_count) {
      window.shift = 32 - bin_bits;
      continue;
    }
    k -= bin.before;
    const i64 top = window.top - (i64{bin.index} << window.shift);
    const i64 bottom = top - (i64{1} << window.shift) + 1;
    if (k == bin.size || top <= -infinite_ordinal) return Token<Id>::after(bottom);
    window.top = static_cast<int>(top);
    if (window.shift == row.zero_bits()) {
      return {value_of(window.top), row.find_equal(value_of(window.top), k)};
    }
    window.shift = tile::max(window.shift - bin_bits, row.zero_bits());
  }
}

/// The least logit that min_p keeps.
TILE_PORTABLE float least_likely(float peak, const Settings& settings) {
  if (settings.min_p <= 0) return minus_infinity();
  const float reach = -logf(settings.min_p) * settings.bounded_temperature();
  const float least = peak - reach;
  return peak - least > reach ? value_of(ordinal_of(least) + 1) : least;
}

/// Draws one token. Where several threads share a row, each runs this and gets the same answers.
///
/// `Row` has:
/// - `vocabulary()`, its `unit()` of mass, and `zero_bits()`: how many low bits its logits lack as
///   float32.
/// - `best()`: the token that ranks first, with NaN as -inf. It is the first pass.
/// - `find_bin(window, n)`: the Bin of the nth token, counting from 1, with NaN as -inf.
/// - `find_equal(logit, n)`: the id that comes after n others with that logit.
/// - `weigh(weighing, prefix)`: the mass of a prefix.
/// - `locate(mass)`: the token at which the last weighing, summed in order of id, passes `mass`.
/// - `emit(id)` and `emit_located(mass)`, which write the result.
template <class Row>
TILE_PORTABLE void draw(Row& row, const Settings& settings) {
  using Id = decltype(row.vocabulary());
  const Token<Id> best = row.best();
  if (settings.is_greedy() || !(fabsf(best.logit) <= largest_float)) return row.emit(best.id);

  const Weighing weighing{best.logit, 1 / settings.bounded_temperature(), row.unit()};
  Token<Id> kept{minus_infinity(), 0};
  if (settings.top_k > 0 && settings.top_k < row.vocabulary()) {
    kept = best_tokens(row, best.logit, static_cast<Id>(settings.top_k));
  }

  // top_p keeps a token if the mass before it is below this.
  u64 limit = ~u64{0};
  u64 mass = 0;
  if (settings.top_p < 1) {
    mass = row.weigh(weighing, kept);
    limit = static_cast<u64>(static_cast<double>(mass) * settings.top_p);
    if (limit <= static_cast<u64>(weighing.unit)) return row.emit(best.id);
  }
  const float least = least_likely(best.logit, settings);
  if (least > kept.logit) {
    kept = Token<Id>::after(ordinal_of(least));
    mass = 0;
  }
  if (mass == 0) mass = row.weigh(weighing, kept);

  for (u64 attempt = 0;; ++attempt) {
    const u64 target = high_product(philox(settings.seed, settings.offset, attempt), mass);
    if (mass <= limit) return row.emit_located(target);
    const Token<Id> token = row.locate(target);
    mass = row.weigh(weighing, token);
    if (mass < limit) return row.emit(token.id);
  }
}

}  // namespace opkiln::sample
