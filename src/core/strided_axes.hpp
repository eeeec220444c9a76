// Making a tile::StridedAxes on the host.
#pragma once

#include <array>

#include "core/collapse.hpp"
#include "tile/strided_axes.cuh"

namespace opkiln {

/// Over as few axes as all the strides allow, which must be no more than `Axes` holds. `strides`
/// has an Extents for each tensor: an array, or a span, whose items are collapsed in place.
template <class Axes>
Axes strided_axes(Extents shape, auto strides) {
  collapse_axes(shape, strides);
  Axes axes{.inner_count = static_cast<int>(shape.size() - 1)};
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    auto* inner = axis > 0 ? &axes.inner[shape.size() - 1 - axis] : nullptr;
    if (axis > 0) inner->extent = inner->extent.of(std::max<std::int64_t>(shape[axis], 1));
    for (std::size_t t = 0; t < strides.size(); ++t) {
      (axis > 0 ? inner->strides : axes.outer_strides).of[t] = strides[t][axis];
    }
  }
  return axes;
}

/// Over the axes that the tensors start with: all but the last of `first`.
template <class Index, class... Others>
auto row_axes(const Tensor& first, const Others&... others) {
  const Extents shape = leading(first.shape);
  return strided_axes<tile::StridedAxes<Index, 1 + sizeof...(Others)>>(
      shape,
      std::array{leading(first.strides), leading(others.strides, others.rank() - shape.size())...});
}

}  // namespace opkiln
