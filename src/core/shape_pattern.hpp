#pragma once

#include <cstddef>
#include <string_view>

#include "opkiln/op.hpp"

namespace opkiln {

/// A declared shape such as "rows..., n", as indices into the op's axes.
struct ShapePattern {
  static constexpr std::size_t no_group = max_rank;

  ShapePattern(const Op& op, std::string_view text);

  InlineVector<std::size_t, max_rank> axes;
  std::size_t group = no_group;  ///< The entry that ends in "...".
};

}  // namespace opkiln
