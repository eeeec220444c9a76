// Questions about an expression, and its exact value.
#include "expression/expression.hpp"

#include <algorithm>
#include <cmath>

namespace opkiln::expression {

bool Expression::uses(std::size_t input) const noexcept {
  return std::ranges::any_of(nodes_, [&](const Node& node) {
    return node.operation == Operation::input && node.input == input;
  });
}

std::size_t Expression::operation_count() const noexcept {
  return static_cast<std::size_t>(std::ranges::count_if(
      nodes_, [](const Node& node) { return info(node.operation).arity > 0; }));
}

double apply(Operation operation, double a, double b, double c) noexcept {
  switch (operation) {
#define OPKILN_ROW(name, arity, formula) \
  case Operation::name:                  \
    return (formula);
    OPKILN_EXPRESSION_OPERATIONS(OPKILN_ROW)
#undef OPKILN_ROW
    case Operation::input:
    case Operation::constant:
      break;
  }
  return a;
}

void evaluate(const Expression& expression, std::span<const double> inputs,
              std::span<double> results) {
  std::array<double, max_nodes> values;
  double* value = values.data();
  for (const Node& node : expression.nodes()) {
    const auto [a, b, c] = node.arguments;
    if (node.operation == Operation::input) {
      *value++ = inputs[node.input];
    } else if (node.operation == Operation::constant) {
      *value++ = node.constant;
    } else {
      *value++ = apply(node.operation, values[a], values[b], values[c]);
    }
  }
  std::ranges::transform(expression.results(), results.begin(),
                         [&](NodeIndex result) { return values[result]; });
}

}  // namespace opkiln::expression
