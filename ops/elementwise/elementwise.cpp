#include "ops/elementwise/elementwise.hpp"

#include "core/broadcast.hpp"
#include "core/collapse.hpp"

namespace opkiln::elementwise {

void Layout::add(const Problem& problem, Slot slot, const Extents& tensor_strides,
                 std::int64_t offset) {
  slots.push_back(slot);
  strides.push_back(tensor_strides);
  displacements.push_back(offset * size_of(problem.tensor(slot).dtype));
}

Layout layout_of_operands(const Problem& problem) {
  const Call& call = problem.call();
  Layout layout;
  layout.count = problem.results()[0].numel();
  layout.shape = problem.results()[0].shape;
  const auto add = [&](Slot slot) {
    const Tensor& tensor = call.tensor(slot);
    layout.add(problem, slot, broadcast_strides(tensor.shape, tensor.strides, layout.shape.size()));
  };
  for (std::size_t operand = 0; operand < call.operand_names.size(); ++operand) {
    const Slot slot = call.operand_slot(operand);
    if (call.find_tensor(slot) == nullptr || !expression_of(problem).uses(operand)) continue;
    layout.operands.push_back(operand);
    add(slot);
  }
  for (std::size_t result = 0; result < call.outputs.size(); ++result) add(result_slot(result));
  collapse_axes(layout.shape, layout.strides);
  return layout;
}

}  // namespace opkiln::elementwise
