#pragma once

#include <cstddef>
#include <string_view>

#include "opkiln/op.hpp"

namespace opkiln {

/// A declared shape such as "rows..., n", as indices into the op's axes.
struct ShapePattern {
  static constexpr std::size_t no_group = max_rank;

  ShapePattern(const Op& op, std::string_view text);

  /// Whether a tensor of this rank has the axes.
  [[nodiscard]] bool fits(std::size_t rank) const {
    return group == no_group ? rank == axes.size() : rank + 1 >= axes.size();
  }

  InlineVector<std::size_t, max_rank> axes;
  /// As "m, k | ..." or "...": a tensor that does not fit is left to the op's hook.
  bool is_open = false;
  std::size_t group = no_group;  ///< The entry that ends in "...".
};

}  // namespace opkiln
