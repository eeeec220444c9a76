// One view of an elementwise call, which every kernel uses.
#pragma once

#include "expression/expression.hpp"
#include "opkiln/registry.hpp"

namespace opkiln::elementwise {

inline const expression::Expression& expression_of(const Problem& problem) {
  return problem.details<expression::Expression>();
}

/// The tensors that a call reads and writes, over as few axes as they allow together.
struct Layout {
  static constexpr std::size_t max_tensors = max_operands + max_results;

  explicit Layout(const Problem& problem);

  std::int64_t count = 0;
  Extents shape;
  /// The tensor operands that the expression uses, by their place among all operands.
  InlineVector<std::size_t, max_operands> operands;
  InlineVector<Slot, max_tensors> slots;       ///< Of those operands, then of the results.
  InlineVector<Extents, max_tensors> strides;  ///< One for each slot.
};

void provide_cpu_kernels(const Op& op, const Target& target, KernelList& kernels);
void provide_cuda_kernels(const Op& op, const Target& target, KernelList& kernels);

}  // namespace opkiln::elementwise
