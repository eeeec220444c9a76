#pragma once

#include <array>
#include <cstdint>

#include "core/collapse.hpp"
#include "tile/leading_axes.cuh"

namespace opkiln {

/// The rows of an output, and where each starts in the input that it comes from, over as few axes
/// as the two allow. The input's first axes are the output's leading ones.
class RowPairs {
 public:
  RowPairs(const Tensor& input, const Tensor& output)
      : shape_(leading(output.shape)),
        strides_{leading(input.strides, input.rank() - shape_.size()), leading(output.strides)} {
    collapse_axes(shape_, strides_);
  }

  [[nodiscard]] tile::RowOffsets locate(std::int64_t row) const {
    return {offset_at(shape_, strides_[0], row), offset_at(shape_, strides_[1], row)};
  }
  template <class Index>
  [[nodiscard]] tile::LeadingAxes<Index> for_device() const {
    return tile::LeadingAxes<Index>::of(shape_, strides_[0], strides_[1]);
  }

 private:
  Extents shape_;
  std::array<Extents, 2> strides_;
};

}  // namespace opkiln
