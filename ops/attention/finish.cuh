// The two ends of every attention kernel: its scales, and from a row's mass to its results.
#pragma once

#include "ops/attention/parameters.cuh"
#include "tile/functions.cuh"
#include "tile/grid.cuh"

namespace opkiln::attention {

using tile::infinity;
using tile::fn::largest;

/// The peak before any key. Being finite, it needs no special case where all keys are masked.
inline constexpr float no_peak = -largest;

TILE_DEVICE float read(const Numbers& numbers, i64 index = 0) {
  using Kind = Numbers::Kind;
  if (numbers.kind == Kind::number) return numbers.number;
  index *= numbers.stride;
  if (numbers.kind == Kind::float32) return static_cast<const float*>(numbers.data)[index];
  const tile::u16 bits = static_cast<const tile::u16*>(numbers.data)[index];
  return numbers.kind == Kind::bfloat16 ? tile::to_float(tile::bfloat16{bits})
                                        : tile::to_float(tile::float16{bits});
}

/// A product of q and k becomes the exponent of 2 `factor * cap(product)`. The factor is positive,
/// so that it keeps the order of scores and a masked one stays -inf; q takes the sign.
template <bool capped>
struct Scaling {
  TILE_DEVICE explicit Scaling(const View& view) {
    const float scale = view.scale * read(view.k_scale);
    negates_q = scale < 0;
    factor = tile::fn::maximum(fabsf(scale), 0x1P-100F);
    if constexpr (capped) {
      slope = view.caps_scores() ? fminf(tile::fn::divide(factor, view.softcap), largest) : 0;
      if (slope != 0) factor = view.softcap;
    }
    factor *= tile::fn::log2_e;
  }

  template <int count>
  TILE_DEVICE void cap(float (&products)[count]) const {
    if constexpr (capped) {
      if (slope == 0) return;
#pragma unroll
      for (float& product : products) product = tile::fn::tanh(product * slope);
    }
  }

  float factor;
  float slope;  ///< 0 if the cap changes no score.
  bool negates_q;
};

/// Moves `mass` to a higher peak, and returns what its sums must be multiplied by.
TILE_DEVICE float raise(Mass& mass, float peak) {
  const float factor = tile::fn::quick_exp2(mass.peak - peak);
  mass = {peak, mass.sum * factor};
  return factor;
}

TILE_DEVICE float reciprocal_or_zero(float sum) {
  return tile::fn::quick_reciprocal(sum == 0 ? infinity : sum);
}

/// One row of the results.
struct ResultRow {
  i64 sequence;
  i64 token;
  i64 head;

  template <class T>
  TILE_DEVICE T* out(const View& view) const {
    return static_cast<T*>(view.out.data) + view.out.offset(sequence, token, head);
  }

  /// Adds the sink, stores the log-sum-exp if asked, and returns what normalises the row's sums.
  TILE_DEVICE float finish(const View& view, Mass mass, bool stores_lse) const {
    if (!view.has_extras) return reciprocal_or_zero(mass.sum);
    float factor = 1;
    if (view.sinks.kind != Numbers::Kind::number) {
      const float sink = read(view.sinks, head) * tile::fn::log2_e;
      factor = raise(mass, fmaxf(mass.peak, sink));
      mass.sum += tile::fn::quick_exp2(sink - mass.peak);
    }
    if (stores_lse && view.has_lse) {
      static_cast<float*>(view.lse.data)[view.lse.offset(sequence, token, head)] =
          (mass.peak + tile::fn::quick_log2(mass.sum)) * 0.6931471806F;
    }
    return factor * reciprocal_or_zero(mass.sum);
  }
};

}  // namespace opkiln::attention
