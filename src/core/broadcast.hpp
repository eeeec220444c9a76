// NumPy's broadcasting rule.
#pragma once

#include <algorithm>
#include <optional>

#include "opkiln/tensor.hpp"

namespace opkiln {

/// Nothing if the shapes do not broadcast together.
inline std::optional<Extents> broadcast_shape(const Extents& a, const Extents& b) {
  Extents shape = a.size() >= b.size() ? a : b;
  const Extents& shorter = a.size() >= b.size() ? b : a;
  for (std::size_t axis = 0; axis < shorter.size(); ++axis) {
    std::int64_t& extent = shape[shape.size() - shorter.size() + axis];
    if (extent == 1) extent = shorter[axis];
    if (shorter[axis] != 1 && shorter[axis] != extent) return std::nullopt;
  }
  return shape;
}

/// The strides that spread a tensor over `rank` axes: zero along those that it lacks or has one of.
inline Extents broadcast_strides(const Extents& shape, const Extents& strides, std::size_t rank) {
  Extents spread;
  spread.resize(rank - shape.size());
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    spread.push_back(shape[axis] == 1 ? 0 : strides[axis]);
  }
  return spread;
}

}  // namespace opkiln
