// One view of a call of elementwise or gated_activation, for the reference and every kernel.
#pragma once

#include "expression/expression.hpp"
#include "ops/elementwise/declared.hpp"

namespace opkiln::elementwise {

inline const expression::Expression& expression_of(const Problem& problem) {
  return problem.details<expression::Expression>();
}

/// The tensors that a call reads and writes, with their axes merged wherever all of them allow it.
/// The two halves of gated_activation's x count as two operands.
struct Layout {
  static constexpr std::size_t max_tensors = max_operands + expression::max_results;

  /// Allocates nothing.
  explicit Layout(const Problem& problem);

  std::int64_t count;  ///< The elements of a result.
  Extents shape;
  /// The tensor operands that the expression uses, by their place among its inputs.
  InlineVector<std::size_t, max_operands> operands;
  InlineVector<Slot, max_tensors> slots;       ///< Of those operands, then of the results.
  InlineVector<Extents, max_tensors> strides;  ///< One for each slot.
  InlineVector<std::int64_t, max_tensors> displacements;  ///< Bytes from each slot's pointer.
};

}  // namespace opkiln::elementwise
