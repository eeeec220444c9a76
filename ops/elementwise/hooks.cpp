// The hooks of elementwise and gated_activation.
#include "core/collapse.hpp"
#include "core/fail.hpp"
#include "expression/exact.hpp"
#include "ops/elementwise/declared.hpp"
#include "ops/elementwise/operands.hpp"

namespace opkiln::elementwise {

namespace {

using expression::Expression;

std::array<double, expression::max_results> exact_results(const Problem& problem, const Call& host,
                                                          const Layout& layout, std::int64_t index,
                                                          double nudge = 1) {
  std::array<expression::Scalar, max_operands> inputs;
  for (const Layout::Number& number : layout.numbers) {
    inputs[number.place] = expression::scalar_in(host.inputs[number.slot]);
  }
  for (std::size_t s = 0; s < layout.input_count; ++s) {
    inputs[layout.streams[s].place] =
        layout.read(s, host, offset_at(layout.shape, layout.strides[s], index));
  }
  std::array<double, expression::max_results> results{};
  evaluate(expression_of(problem), inputs, results, nudge);
  return results;
}

}  // namespace

void refine(Inference& inference) {
  const Op& op = *inference.call.op;
  const Extents shape = broadcast_operands(inference.call);
  infer_expression(inference, shape);
  const bool has_width = shape.size() > 1;
  inference.axes[op.axis_of("rows")] = leading(shape, has_width ? 1 : 0);
  if (has_width) inference.axes[op.axis_of("n")] = {shape.back()};
}

void parse_activation(Inference& inference) {
  if (inference.details) return;
  const CallView call(inference);
  constexpr std::array<std::string_view, 2> halves{"gate", "value"};
  inference.details = std::make_shared<const BoundExpression>(
      BoundExpression{Expression::parse(fmt::format("{}(gate) * value", call.activation), halves),
                      {{call.x.slot}, {call.x.slot, true}}});
}

Cost cost(const Problem& problem) {
  const CallView call(problem);
  return {.flops = static_cast<double>(expression_of(problem).operation_count()) *
                   static_cast<double>(call.rows * call.n)};
}

void reference(const Problem& problem, const Call& host, std::int64_t row,
               std::span<const std::int64_t> columns, ExactValues& exact) {
  const Layout layout = flat_layout(problem);
  const std::int64_t first = row * CallView(problem).n;
  for (const std::int64_t column : columns) {
    const auto results = exact_results(problem, host, layout, first + column);
    for (std::size_t r = 0; r < problem.results().size(); ++r) {
      exact.set(result_slot(r), first + column, results[r]);
    }
  }
}

bool is_tipped_step(const Problem& problem, const Call& host, std::size_t result, std::int64_t row,
                    std::int64_t column, double value) {
  const Layout layout = flat_layout(problem);
  const Tensor& tensor = problem.results()[result];
  const std::int64_t index = (tensor.rank() > 1 ? row * tensor.size(-1) : 0) + column;
  return is_tipped(expression_of(problem).results()[result], value, [&](double nudge) {
    return exact_results(problem, host, layout, index, nudge)[result];
  });
}

/// Adds to a workload's call whichever of the stock operands its expression uses. With the layout
/// `columns`, x and y are transposed views.
void add_operands(const Workload& workload, Call& call) {
  std::int64_t rows = 1;
  std::int64_t n = 1;
  for (const auto& [axis, size] : workload.axes) (axis == "rows" ? rows : n) = size;
  const auto fake = [&](const Extents& shape) { return Tensor::fake(shape, workload.dtype); };
  const Tensor x = workload.layout == "columns" ? fake({n, rows}).transposed() : fake({rows, n});
  const std::array stock{Operand{"x", x},
                         Operand{"y", x},
                         Operand{"bias", fake({n})},
                         Operand{"weight", fake({n})},
                         Operand{"row_scale", fake({rows, 1})},
                         Operand{"token", Tensor::fake({rows, 1}, DType::int64)},
                         Operand{"alpha", 0.5}};
  Call all = call;
  for (const auto& [name, value] : stock) all.add_operand(name, value);
  const Problem problem(all);
  for (std::size_t i = 0; i < stock.size(); ++i) {
    if (expression_of(problem).uses(i)) call.add_operand(stock[i].name, stock[i].value);
  }
}

}  // namespace opkiln::elementwise
