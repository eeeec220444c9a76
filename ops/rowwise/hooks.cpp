// What rowwise.op cannot say in text.
#include "core/collapse.hpp"
#include "expression/exact.hpp"
#include "ops/rowwise/declared.hpp"
#include "ops/rowwise/rows.hpp"

namespace opkiln::rowwise {
namespace {

using expression::Node;
using expression::NodeIndex;
using expression::Operation;
using expression::Scalar;

/// Calls `take(result, column, value)` for each element of a row's results.
void evaluate_row(const Problem& problem, const Call& host, std::int64_t row, double nudge,
                  const std::function<void(std::size_t, std::int64_t, double)>& take) {
  const Rows rows(problem);
  const expression::Expression& parsed = expression_of(problem);
  const std::span nodes = parsed.nodes();
  std::vector<Scalar> values(nodes.size());
  std::array<Scalar, expression::max_folds> totals;
  const auto accumulate = [&](const Node& fold) {
    return totals[fold.number] =
               apply(fold.combine, totals[fold.number], values[fold.used_arguments().front()]);
  };
  const auto value_at = [&](const Node& node, std::int64_t column) -> Scalar {
    if (const auto s = rows.stream_of(node)) {
      return rows.read(*s, host, rows.offset_of(*s, row) + (column * rows.column_strides[*s]));
    }
    if (node.operation == Operation::input) {
      const Slot slot = problem.details<elementwise::BoundExpression>().sources[node.number].slot;
      return expression::scalar_in(host.inputs[slot]);
    }
    if (node.operation == Operation::width) return {static_cast<double>(rows.n)};
    if (node.operation == Operation::reduce) return totals[node.number];
    return node.operation == Operation::scan ? accumulate(node)
                                             : compute(parsed, node, values, nudge);
  };
  const auto report = [&](bool varies, std::int64_t column) {
    for (std::size_t r = 0; const expression::Result& result : parsed.results()) {
      if (parsed.varies(result) == varies) {
        take(r, column, reported(result, values[result.node]));
      }
      ++r;
    }
  };

  for (const expression::Stage& stage : parsed.stages()) {
    for (const NodeIndex node : stage.row_nodes) values[node] = value_at(nodes[node], 0);
    for (const Node& node : nodes) {
      if (node.is_fold()) totals[node.number] = identity_of(node.combine);
    }
    for (std::int64_t column = 0; column < rows.n && !stage.element_nodes.empty(); ++column) {
      for (const NodeIndex node : stage.element_nodes) values[node] = value_at(nodes[node], column);
      for (const NodeIndex fold : stage.folds) accumulate(nodes[fold]);
      if (&stage == &parsed.stages().back()) report(true, column);
    }
  }
  report(false, 0);
}

}  // namespace

void refine(Inference& inference) {
  const Op& op = *inference.call.op;
  const Extents shape = elementwise::broadcast_operands(inference.call);
  if (shape.empty()) op.refuse("no operand has an axis, expected a last one to work along");
  elementwise::infer_expression(inference, shape, shape.back());
  inference.axes[op.axis_of("rows")] = leading(shape);
  inference.axes[op.axis_of("n")] = {shape.back()};
}

void reference(const Problem& problem, const Call& host, std::int64_t row,
               std::span<const std::int64_t> /*columns*/, ExactValues& exact) {
  evaluate_row(problem, host, row, 1, [&](std::size_t result, std::int64_t column, double value) {
    exact.set(result_slot(result), (row * problem.results()[result].size(-1)) + column, value);
  });
}

bool is_tipped_step(const Problem& problem, const Call& host, std::size_t result, std::int64_t row,
                    std::int64_t column, double value) {
  const expression::Expression& parsed = expression_of(problem);
  return is_tipped(parsed.results()[result], value, [&](double nudge) {
    double found = 0;
    evaluate_row(problem, host, row, nudge, [&](std::size_t own, std::int64_t place, double exact) {
      if (own == result && place == column) found = exact;
    });
    return found;
  });
}

}  // namespace opkiln::rowwise
