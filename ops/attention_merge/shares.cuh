// The weights (shares) of the two partial attention outputs in a merged row, for CPU and GPU.
#pragma once

#ifndef __CUDACC__
#include <math.h>  // NOLINT(modernize-deprecated-headers): it has the overloads that a GPU has
#endif

#include "tile/portable.cuh"

namespace opkiln::attention_merge {

template <class Real>
struct Side {
  Real share;
  bool is_empty;  ///< It saw no key. Its values may be NaN, so they must not be multiplied.

  [[nodiscard]] TILE_PORTABLE Real part_of(Real value) const {
    return share * (is_empty ? 0 : value);
  }
};

/// Symmetric: swapping a and b gives the same bits.
template <class Real>
struct Shares {
  Side<Real> a;
  Side<Real> b;
  Real lse;

  static TILE_PORTABLE Shares of(Real lse_a, Real lse_b) {
    constexpr Real largest = 0x1.fffffeP127F;
    const bool a_leads = lse_a >= lse_b;
    const Real peak = a_leads ? lse_a : lse_b;
    // Tests for equality first, since inf - inf would be NaN.
    const Real ratio = lse_a == lse_b ? 1 : exp(-fabs(lse_a - lse_b));
    // An lse of +inf makes both shares NaN, as in a softmax.
    const Real lead = peak > largest ? peak * 0 : 1 / (1 + ratio);
    const Real trail = ratio * lead;
    return {{a_leads ? lead : trail, lse_a < -largest},
            {a_leads ? trail : lead, lse_b < -largest},
            peak + log1p(ratio)};
  }

  [[nodiscard]] TILE_PORTABLE Real mix(Real value_a, Real value_b) const {
    return a.part_of(value_a) + b.part_of(value_b);
  }
};

}  // namespace opkiln::attention_merge
