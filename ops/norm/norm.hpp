// How the hand-written kernels find the rows of a call. Each keeps its op's CallView and reads a
// call by those slots, since looking the names up would be a noticeable part of a short run.
#pragma once

#include "core/strided_axes.hpp"
#include "ops/norm/declared.hpp"
#include "ops/norm/parameters.cuh"

namespace opkiln::norm {

/// The slots in RowTensor order. x stands in for a tensor that the op lacks.
inline std::array<Slot, 5> row_slots(const CallView& op) {
  std::array slots{op.x.slot, op.residual.slot, op.y.slot, op.sum.slot, op.scales.slot};
  std::ranges::replace(slots, no_slot, op.x.slot);
  return slots;
}

template <class Index>
RowAxes<Index> row_axes_of(const Problem& problem, const CallView& op) {
  const std::array slots = row_slots(op);
  std::array<Extents, 5> strides;
  for (std::size_t t = 0; t < strides.size(); ++t) {
    strides[t] = leading(problem.tensor(slots[t]).strides);
  }
  const Extents shape = leading(problem.tensor(op.x.slot).shape);
  return strided_axes<RowAxes<Index>>(shape, strides);
}

inline std::int64_t row_count(const Tensor& x) { return product_of(leading(x.shape)); }

}  // namespace opkiln::norm
