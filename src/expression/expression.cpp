// Questions about an expression.
#include "expression/expression.hpp"

#include <algorithm>

namespace opkiln::expression {

Input Input::of(std::string_view name, const Argument& value) {
  if (const auto* tensor = std::get_if<Tensor>(&value)) {
    if (tensor->rank() == 0) return {name, tensor->dtype, Priority::tensor_without_axes, false};
    return {name, tensor->dtype, Priority::tensor, tensor->size(-1) != 1};
  }
  const bool is_whole = std::holds_alternative<std::int64_t>(value);
  return {name, is_whole ? DType::int64 : DType::float32, Priority::number, false};
}

Extents Index::strides(const Extents& shape) const {
  Extents strides;
  strides.resize(shape.size());
  std::int64_t step = 1;
  for (std::size_t each = shape.size(); each-- > 0;) {
    if (shape[each] != 1 && (!axis || each == axis)) strides[each] = step;
    if (!axis) step *= shape[each];
  }
  return strides;
}

bool Expression::uses(std::size_t input) const noexcept {
  return std::ranges::any_of(nodes_, [&](const Node& node) {
    return node.operation == Operation::input && node.number == input;
  });
}

std::size_t Expression::fold_count() const noexcept {
  return static_cast<std::size_t>(std::ranges::count_if(nodes_, &Node::is_fold));
}

std::size_t Expression::operation_count() const noexcept {
  return static_cast<std::size_t>(std::ranges::count_if(
      nodes_, [](const Node& node) { return !node.used_arguments().empty(); }));
}

}  // namespace opkiln::expression
