// How two sides share a row, for the CPU and the GPU alike.
#pragma once

#ifndef __CUDACC__
#include <cmath>
#endif

#include "tile/portable.cuh"

namespace opkiln::attention_merge {

struct Side {
  float share;
  bool is_empty;  ///< Its values must not be multiplied, since they may be NaN.

  [[nodiscard]] TILE_PORTABLE float part_of(float value) const {
    return share * (is_empty ? 0 : value);
  }
};

/// Exchanging the sides changes no bit of a result.
struct Shares {
  Side a;
  Side b;
  float lse;

  static TILE_PORTABLE Shares of(float lse_a, float lse_b) {
    constexpr float largest = 0x1.fffffeP127F;
    const bool a_leads = lse_a >= lse_b;
    const float peak = a_leads ? lse_a : lse_b;
    // Equal infinities have no difference.
    const float ratio = lse_a == lse_b ? 1 : expf(-fabsf(lse_a - lse_b));
    // An infinite denominator leaves no shares, as in a softmax.
    const float lead = peak > largest ? peak * 0 : 1 / (1 + ratio);
    const float trail = ratio * lead;
    return {{a_leads ? lead : trail, lse_a < -largest},
            {a_leads ? trail : lead, lse_b < -largest},
            peak + log1pf(ratio)};
  }

  [[nodiscard]] TILE_PORTABLE float mix(float value_a, float value_b) const {
    return a.part_of(value_a) + b.part_of(value_b);
  }
};

}  // namespace opkiln::attention_merge
