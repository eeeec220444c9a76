#include "expression/exact.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <utility>

#include "core/reading.hpp"
#include "tile/exact_functions.cuh"

namespace opkiln::expression {
namespace {

template <Kind kind>
auto unwrapped(Scalar value) {
  if constexpr (kind == Kind::integer) {
    return tile::i64{value.integer};
  } else if constexpr (kind == Kind::boolean) {
    return value.real != 0;
  } else {
    return value.real;
  }
}

template <Operation operation>
Scalar call(const auto& function, const std::array<Scalar, max_arity>& arguments) {
  constexpr OperationInfo row = info(operation);
  const auto result = [&]<std::size_t... place>(std::index_sequence<place...>) {
    return function(unwrapped<row.kind(place)>(arguments[place])...);
  }(std::make_index_sequence<row.arity()>());
  if constexpr (row.kind(row.arity()) == Kind::integer) {
    return {.integer = result};
  } else {
    return {.real = static_cast<double>(result)};
  }
}

bool is_step(Operation operation) {
  using enum Operation;
  constexpr std::array steps{round, floor, ceil, trunc, to_int32, to_int64, round_to};
  return std::ranges::count(steps, operation) > 0;
}

/// Looks through a clamp, as a cast has one.
bool is_exact(const Expression& expression, NodeIndex index) {
  const std::span nodes = expression.nodes();
  while ((nodes[index].operation == Operation::minimum ||
          nodes[index].operation == Operation::maximum) &&
         nodes[nodes[index].arguments[1]].operation == Operation::constant) {
    index = nodes[index].arguments[0];
  }
  return nodes[index].used_arguments().empty() || is_step(nodes[index].operation);
}

void evaluate_with(const Expression& expression, const auto& input, std::span<double> results,
                   double nudge = 1) {
  InlineVector<Scalar, max_nodes> values;
  for (const Node& node : expression.nodes()) {
    values.push_back(node.operation == Operation::input ? input(node.number)
                                                        : compute(expression, node, values, nudge));
  }
  for (std::size_t i = 0; const Result& result : expression.results()) {
    results[i++] = reported(result, values[result.node]);
  }
}

}  // namespace

Scalar apply(Operation operation, Scalar first, Scalar second, Scalar third) noexcept {
  // The function for kernels would round to float32.
  if (operation == Operation::to_real) return {.real = static_cast<double>(first.integer)};
  const double a = first.real;
  const double b = second.real;
  const double c = third.real;
  switch (operation) {
#define OPKILN_ROW(name, kinds, formula) \
  case Operation::name:                  \
    return {.real = static_cast<double>(formula)};
    OPKILN_FLOAT_OPERATIONS(OPKILN_ROW)
#undef OPKILN_ROW
#define OPKILN_ROW(name, kinds, formula)                                               \
  case Operation::name:                                                                \
    return call<Operation::name>([](auto... each) { return tile::fn::name(each...); }, \
                                 {first, second, third});
    OPKILN_EXACT_OPERATIONS(OPKILN_ROW)
#undef OPKILN_ROW
    default:
      return first;
  }
}

Scalar identity_of(Operation combine) noexcept {
  using enum Operation;
  using Limits = std::numeric_limits<std::int64_t>;
  if (combine == multiply || combine == integer_multiply) return {1, 1};
  if (combine == minimum || combine == integer_minimum) return {HUGE_VAL, Limits::max()};
  if (combine == maximum || combine == integer_maximum) return {-HUGE_VAL, Limits::min()};
  return {};
}

Scalar load_scalar(const void* address, DType dtype) noexcept {
  Scalar value{load_element(address, dtype)};
  if (dtype == DType::int64) {
    std::memcpy(&value.integer, address, sizeof value.integer);
  } else if (integer_dtypes.contains(dtype)) {
    value.integer = static_cast<std::int64_t>(value.real);
  }
  return value;
}

Scalar scalar_in(const Argument& number) noexcept {
  if (const auto* whole = std::get_if<std::int64_t>(&number)) {
    return {static_cast<double>(*whole), *whole};
  }
  const auto* real = std::get_if<double>(&number);
  return {real != nullptr ? *real : 0};
}

Scalar compute(const Node& node, std::span<const Scalar> values) noexcept {
  if (node.operation == Operation::constant) return node.constant;
  const auto [a, b, c] = node.arguments;
  if (node.operation == Operation::round_to) return {rounded_to(node.dtype, values[a].real)};
  return apply(node.operation, values[a], values[b], values[c]);
}

Scalar compute(const Expression& expression, const Node& node, std::span<const Scalar> values,
               double nudge) noexcept {
  if (nudge == 1 || !is_step(node.operation) || is_exact(expression, node.arguments[0])) {
    return compute(node, values);
  }
  Node alone = node;
  alone.arguments = {};
  return compute(alone, std::array{Scalar{values[node.arguments[0]].real * nudge}});
}

bool is_tipped(const Result& result, double value, const std::function<double(double)>& exact) {
  const double step = floating_dtypes.contains(result.dtype) ? 0x1P-7 : 0;
  const double plain = exact(1);
  return std::ranges::any_of(std::array{1 - 0x1P-18, 1 + 0x1P-18}, [&](double nudge) {
    const double tipped = exact(nudge);
    return tipped != plain && std::abs(value - tipped) <= step * std::abs(tipped);
  });
}

double reported(const Result& result, Scalar value) noexcept {
  return integer_dtypes.contains(result.dtype) ? static_cast<double>(value.integer) : value.real;
}

void evaluate(const Expression& expression, std::span<const Scalar> inputs,
              std::span<double> results, double nudge) {
  evaluate_with(expression, [&](std::size_t input) { return inputs[input]; }, results, nudge);
}

void evaluate(const Expression& expression, std::span<const double> inputs,
              std::span<double> results) {
  evaluate_with(expression, [&](std::size_t input) { return Scalar{inputs[input]}; }, results);
}

}  // namespace opkiln::expression
