#include "ops/attention_merge/merge.hpp"

#include "core/collapse.hpp"

namespace opkiln::attention_merge {

Rows::Rows(const Problem& problem)
    : count(problem.tensor(lse_a).numel()),
      width(problem.tensor(out_a).size(-1)),
      shape(problem.tensor(lse_a).shape) {
  for (std::size_t role = 0; role < slots.size(); ++role) {
    strides[role] = problem.tensor(slots[role]).strides;
    strides[role].resize(shape.size());
  }
  collapse_axes(shape, strides);
}

}  // namespace opkiln::attention_merge
