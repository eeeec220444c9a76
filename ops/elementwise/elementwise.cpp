#include "ops/elementwise/elementwise.hpp"

#include "core/broadcast.hpp"
#include "core/collapse.hpp"

namespace opkiln::elementwise {

Layout::Layout(const Problem& problem)
    : count(problem.results()[0].numel()), shape(problem.results()[0].shape) {
  const Call& call = problem.call();
  for (std::size_t operand = 0; operand < call.operand_names.size(); ++operand) {
    const Slot slot = call.operand_slot(operand);
    if (call.find_tensor(slot) == nullptr || !expression_of(problem).uses(operand)) continue;
    operands.push_back(operand);
    slots.push_back(slot);
  }
  for (std::size_t result = 0; result < call.outputs.size(); ++result) {
    slots.push_back(result_slot(result));
  }
  for (const Slot slot : slots) {
    const Tensor& tensor = call.tensor(slot);
    strides.push_back(broadcast_strides(tensor.shape, tensor.strides, shape.size()));
  }
  collapse_axes(shape, strides);
}

}  // namespace opkiln::elementwise
