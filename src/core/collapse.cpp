#include "core/collapse.hpp"

#include <algorithm>

namespace opkiln {

void collapse_axes(Extents& shape, std::span<Extents> strides) {
  std::size_t kept = 0;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) continue;
    const bool merges = kept > 0 && std::ranges::all_of(strides, [&](const Extents& tensor) {
                          return tensor[kept - 1] == tensor[axis] * shape[axis];
                        });
    if (merges) {
      shape[kept - 1] *= shape[axis];
    } else {
      shape[kept++] = shape[axis];
    }
    for (Extents& tensor : strides) tensor[kept - 1] = tensor[axis];
  }
  shape.resize(kept);
  for (Extents& tensor : strides) tensor.resize(kept);
  if (kept == 0) {
    shape.push_back(1);
    for (Extents& tensor : strides) tensor.push_back(0);
  }
}

}  // namespace opkiln
