// Whether strided views share memory. Both answers are exact, unless a search of a million steps
// leaves the question open; such views count as overlapping.
#pragma once

#include "opkiln/tensor.hpp"

namespace opkiln {

bool overlaps(const Tensor& a, const Tensor& b) noexcept;
bool overlaps_itself(const Tensor& tensor) noexcept;

}  // namespace opkiln
