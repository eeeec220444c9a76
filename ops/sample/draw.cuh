// How a token is drawn, on every back end. Each back end supplies only the passes over a row.
//
// Tokens rank by logit, then by lower id, and each filter keeps a prefix of that order. Nothing is
// sorted. top_k's prefix comes from a radix search and min_p's from a logarithm. top_p samples by
// rejection: draw a token, sum the weights of those that rank before it, and if they already reach
// top_p, draw again among them alone. That takes about 1 - ln(top_p) attempts.
#pragma once

#include "ops/sample/philox.cuh"
#include "tile/ordinal.cuh"
#ifndef __CUDACC__
#include <cmath>
#endif

namespace opkiln::sample {

using tile::from_ordinal;
using tile::infinite_ordinal;
using tile::ordinal_of;

#ifdef __CUDACC__
TILE_DEVICE u32 bits_of(float value) { return __float_as_uint(value); }
TILE_DEVICE u64 high_product(u64 a, u64 b) { return __umul64hi(a, b); }
#else
inline u32 bits_of(float value) { return tile::bit_cast<u32>(value); }
inline u64 high_product(u64 a, u64 b) { return static_cast<u64>((__uint128_t{a} * b) >> 64U); }
#endif

inline constexpr float largest_float = 0x1.fffffeP127F;

TILE_PORTABLE float minus_infinity() { return from_ordinal(-infinite_ordinal); }

/// The sampling settings of one row.
struct Settings {
  /// An absent tensor reads as 0, which turns top_k and min_p off.
  template <class Arguments>
  TILE_PORTABLE Settings(const Arguments& p, i64 row)
      : seed(p.seeds.get(row)),
        offset(p.offsets.get(row)),
        temperature(p.has_temperature ? p.temperature.get(row) : 1),
        top_k(p.top_k.get(row)),
        top_p(p.has_top_p ? p.top_p.get(row) : 1),
        min_p(p.min_p.get(row)) {}

  /// Whether only the best token can be drawn. A NaN in any setting also means that.
  [[nodiscard]] TILE_PORTABLE bool is_greedy() const {
    return !(temperature > 0 && top_k != 1 && top_p > 0 && min_p <= 1);
  }
  /// The temperature, clamped so that its reciprocal is finite and not zero.
  [[nodiscard]] TILE_PORTABLE float bounded_temperature() const {
    return tile::min(tile::max(temperature, 0x1P-126F), 0x1P100F);
  }

  u64 seed;
  u64 offset;
  float temperature;
  i64 top_k;
  float top_p;
  float min_p;
};

/// A token. As a bound it also stands for a prefix: all tokens that rank before it, never a NaN.
template <class Id>
struct Token {
  float logit;
  Id id;

  /// The bound whose prefix is every finite logit with at least this ordinal.
  static TILE_PORTABLE Token after(i64 ordinal) {
    return {from_ordinal(static_cast<int>(tile::max<i64>(ordinal - 1, -infinite_ordinal))), 0};
  }
};

/// A token's weight is exp((logit - peak) * inverse_temperature). Weights are summed in 64-bit
/// fixed point, so that a sum does not depend on its order.
struct Softmax {
  float peak;
  float inverse_temperature;
  float fixed_one;
};

/// What 1 is in fixed point: the largest power of two that keeps a row's sum below 2^62.
TILE_PORTABLE constexpr float fixed_one_for(i64 vocabulary) {
  float one = 0x1P62F;
  for (; vocabulary > 0; vocabulary /= 2) one /= 2;
  return one;
}

inline constexpr int bin_bits = 9;
inline constexpr int bin_count = 1 << bin_bits;
/// One that misses, and then enough for every bit of a float32.
inline constexpr int most_radix_passes = 1 + tile::ceil_div(32, bin_bits);

/// One pass of the radix search counts logits in bins of 2^shift ordinals, from `top` downward.
struct RadixBins {
  int top;
  int shift;

  /// No logit below this is in the first `count` bins.
  [[nodiscard]] TILE_PORTABLE float least(int count = bin_count) const {
    const i64 bottom = top - (i64{count} << shift) + 1;
    return from_ordinal(static_cast<int>(tile::max<i64>(bottom, -infinite_ordinal)));
  }
  /// The bin of `logit`, which is not NaN. It is at least bin_count if the logit is in no bin.
  [[nodiscard]] TILE_PORTABLE u32 bin_of(float logit) const {
    const int ordinal = ordinal_of(logit);
    return ordinal > top ? bin_count : (static_cast<u32>(top) - static_cast<u32>(ordinal)) >> shift;
  }
};

/// The bin that holds the nth token. `index` is bin_count if all the bins hold fewer.
template <class Id>
struct Bin {
  int index;
  Id before;  ///< The tokens in earlier bins.
  Id size;
};

/// The prefix of the best `k` tokens, for 0 < k < vocabulary.
template <class Passes, class Id>
TILE_PORTABLE Token<Id> best_tokens(Passes& row, float peak, Id k) {
  // The first pass spans a factor of 16 below the peak. That usually holds the answer, and spreads
  // the logits over many bins where their leading bits would crowd them into a few.
  RadixBins bins{ordinal_of(peak), 16};
  for (;;) {
    const Bin<Id> bin = row.find_bin(bins, k);
    if (bin.index == bin_count) {
      bins.shift = 32 - bin_bits;
      continue;
    }
    k -= bin.before;
    const i64 top = bins.top - (i64{bin.index} << bins.shift);
    const i64 bottom = top - (i64{1} << bins.shift) + 1;
    if (k == bin.size || top <= -infinite_ordinal) return Token<Id>::after(bottom);
    bins.top = static_cast<int>(top);
    if (bins.shift == row.zero_bits()) {
      return {from_ordinal(bins.top), row.find_equal(from_ordinal(bins.top), k)};
    }
    bins.shift = tile::max(bins.shift - bin_bits, row.zero_bits());
  }
}

/// The least logit that min_p keeps.
TILE_PORTABLE float least_likely(float peak, const Settings& settings) {
  if (settings.min_p <= 0) return minus_infinity();
  const float reach = -logf(settings.min_p) * settings.bounded_temperature();
  const float least = peak - reach;
  return peak - least > reach ? from_ordinal(ordinal_of(least) + 1) : least;
}

/// Draws one token. Where several threads share a row, each runs this and gets the same answers.
///
/// `Passes` has:
/// - `vocabulary()`, `fixed_one()`, and `zero_bits()`: the low bits of a float32 that the logits'
///   dtype leaves zero.
/// - `best()`: the token that ranks first, with NaN as -inf. It is the first pass.
/// - `find_bin(bins, n)`: the Bin of the nth token, counting from 1, with NaN as -inf.
/// - `find_equal(logit, n)`: the id of the nth token with that logit, counting from 0.
/// - `sum_weights(softmax, prefix)`, in fixed point.
/// - `locate(target)`: the token at which that last sum, taken in order of id, passes `target`.
/// - `emit(id)` and `emit_located(target)`, which write the result.
template <class Passes>
TILE_PORTABLE void draw(Passes& row, const Settings& settings) {
  using Id = decltype(row.vocabulary());
  const Token<Id> best = row.best();
  if (settings.is_greedy() || !(fabsf(best.logit) <= largest_float)) return row.emit(best.id);

  const Softmax softmax{best.logit, 1 / settings.bounded_temperature(), row.fixed_one()};
  Token<Id> kept{minus_infinity(), 0};
  if (settings.top_k > 0 && settings.top_k < row.vocabulary()) {
    kept = best_tokens(row, best.logit, static_cast<Id>(settings.top_k));
  }

  // top_p keeps a token if the weights before it sum to less than this.
  u64 limit = ~u64{0};
  u64 total = 0;
  if (settings.top_p < 1) {
    total = row.sum_weights(softmax, kept);
    limit = static_cast<u64>(static_cast<double>(total) * settings.top_p);
    if (limit <= static_cast<u64>(softmax.fixed_one)) return row.emit(best.id);
  }
  const float least = least_likely(best.logit, settings);
  if (least > kept.logit) {
    kept = Token<Id>::after(ordinal_of(least));
    total = 0;
  }
  if (total == 0) total = row.sum_weights(softmax, kept);

  for (u64 attempt = 0;; ++attempt) {
    const u64 target = high_product(philox(settings.seed, settings.offset, attempt), total);
    if (total <= limit) return row.emit_located(target);
    const Token<Id> token = row.locate(target);
    total = row.sum_weights(softmax, token);
    if (total < limit) return row.emit(token.id);
  }
}

}  // namespace opkiln::sample
