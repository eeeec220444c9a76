#pragma once

#include <cstdint>
#include <span>

#include "opkiln/tensor.hpp"

namespace opkiln {

/// Rewrites `shape`, and the `strides` of each tensor over it, with the fewest axes that visit the
/// same elements in the same order. At least one axis is left.
void collapse_axes(Extents& shape, std::span<Extents> strides);

/// Elements from a tensor's pointer to the `index`th position of `shape`, in row-major order.
inline std::int64_t offset_at(const Extents& shape, const Extents& strides,
                              std::int64_t index) noexcept {
  std::int64_t offset = 0;
  for (std::size_t axis = shape.size(); axis-- > 1;) {
    offset += index % shape[axis] * strides[axis];
    index /= shape[axis];
  }
  return shape.empty() ? 0 : offset + (index * strides[0]);
}

inline std::int64_t product_of(std::span<const std::int64_t> extents) noexcept {
  std::int64_t product = 1;
  for (const std::int64_t extent : extents) product *= extent;
  return product;
}

/// `extents` without its last `count` entries.
inline Extents leading(Extents extents, std::size_t count = 1) {
  extents.resize(extents.size() - count);
  return extents;
}

}  // namespace opkiln
