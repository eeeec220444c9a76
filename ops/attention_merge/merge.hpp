// One view of a merge_attention call, which its kernels share.
#pragma once

#include <array>
#include <cstdint>

#include "ops/attention_merge/declared.hpp"

namespace opkiln::attention_merge {

enum Role : std::uint8_t { out_a, lse_a, out_b, lse_b, output, lse };
/// By Role. An input's role is its slot.
inline constexpr std::array<Slot, 6> slots{
    out_a, lse_a, out_b, lse_b, result_slot(0), result_slot(1),
};

/// The leading axes of a problem, collapsed as far as all its tensors allow.
struct Rows {
  explicit Rows(const Problem& problem);

  std::int64_t count;
  std::int64_t width;
  Extents shape;
  std::array<Extents, slots.size()> strides;  ///< By Role.
};

}  // namespace opkiln::attention_merge
