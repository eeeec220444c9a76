// One view of an elementwise call, which every kernel uses. Another op can run those kernels by
// giving such a view of its own calls, with an expression as its problems' details.
#pragma once

#include "expression/expression.hpp"
#include "opkiln/registry.hpp"

namespace opkiln::elementwise {

inline const expression::Expression& expression_of(const Problem& problem) {
  return problem.details<expression::Expression>();
}

/// The tensors that a call reads and writes, over as few axes as they allow together.
struct Layout {
  static constexpr std::size_t max_tensors = max_operands + expression::max_results;

  /// Adds a tensor operand, or after them all a result: the part of the tensor in `slot` that
  /// starts `offset` elements in, and has these strides over `shape`.
  void add(const Problem& problem, Slot slot, const Extents& tensor_strides,
           std::int64_t offset = 0);

  std::int64_t count = 0;
  Extents shape;
  /// The tensor operands that the expression uses, by their place among its inputs.
  InlineVector<std::size_t, max_operands> operands;
  InlineVector<Slot, max_tensors> slots;       ///< Of those operands, then of the results.
  InlineVector<Extents, max_tensors> strides;  ///< One for each slot.
  InlineVector<std::int64_t, max_tensors> displacements;  ///< Bytes from each slot's pointer.
};

/// Allocates nothing.
using LayoutOf = Layout (*)(const Problem& problem);

Layout layout_of_operands(const Problem& problem);

void add_cpu_kernels(const Op& op, LayoutOf layout_of, KernelList& kernels);
void add_cuda_kernels(const Op& op, LayoutOf layout_of, KernelList& kernels);

template <LayoutOf layout_of>
void provide_kernels(const Op& op, const Target& target, KernelList& kernels) {
  (target.backend == Backend::cpu ? add_cpu_kernels : add_cuda_kernels)(op, layout_of, kernels);
}

}  // namespace opkiln::elementwise
