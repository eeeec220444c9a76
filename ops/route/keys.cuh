// Experts are compared by integer keys, so that NaN and ties have one order in every kernel.
#pragma once

#include "tile/portable.cuh"

namespace opkiln::route {

using tile::i64;
using tile::u32;

/// An integer key that orders as floats do, with NaN above them all. It is never zero.
TILE_PORTABLE u32 key_of(float value) {
  if (value != value) return ~0U;  // NOLINT(misc-redundant-expression)
  // Adding zero turns -0 into 0.
  const auto bits = tile::bit_cast<u32>(value + 0.0F);
  return (bits >> 31U) != 0 ? ~bits : bits | 0x80000000U;
}

TILE_PORTABLE float value_of(u32 key) {
  return tile::bit_cast<float>((key >> 31U) != 0 ? key & 0x7fffffffU : ~key);
}

/// If the picked scores sum to less than this, they may have underflowed. Every score is
/// proportional to exp(logit) there, or to its root, so the weights are renormalised from that.
inline constexpr float least_total = 1e-20F;

/// Below this logit, sqrtsoftplus is exp(logit / 2), which underflows much later than softplus
/// does.
inline constexpr float softplus_tail = -20;

}  // namespace opkiln::route
