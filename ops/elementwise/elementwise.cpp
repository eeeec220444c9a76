// The hooks of elementwise and gated_activation. Both store an expression as a problem's details.
#include "ops/elementwise/elementwise.hpp"

#include "core/broadcast.hpp"
#include "core/collapse.hpp"
#include "core/fail.hpp"

namespace opkiln::elementwise {
namespace {

using expression::Expression;

Expression parse(const Call& call, std::span<const std::string_view> names) try {
  return Expression::parse(CallView(call).expression, names);
} catch (const Error& error) {
  call.op->refuse(fmt::format("expression: {}", error.what()));
}

Tensor infer_result(const Call& call) {
  const Tensor* first = nullptr;
  Extents shape;
  for (const Slot slot : call.tensor_slots()) {
    if (slot >= first_result_slot) break;
    const Tensor& tensor = call.tensor(slot);
    const auto wider = broadcast_shape(shape, tensor.shape);
    if (!wider) {
      call.op->refuse(fmt::format(
          "{} has shape {}, expected one that broadcasts with {} from the operands before it",
          call.slot_name(slot), to_string(tensor.shape), to_string(shape)));
    }
    shape = *wider;
    if (first == nullptr) first = &tensor;
  }
  if (first == nullptr) call.op->refuse("operands is missing a tensor, expected at least one");
  const CallView view(call);
  return Tensor::fake(shape, view.has_out_dtype ? view.out_dtype : first->dtype);
}

}  // namespace

void refine(Inference& inference) {
  const Call& call = inference.call;
  const Tensor result = infer_result(call);
  if (!inference.details) {
    inference.details = std::make_shared<const Expression>(parse(call, call.operand_names));
  }
  inference.results.resize(static_cast<const Expression*>(inference.details.get())->result_count(),
                           result);
  const bool has_width = result.rank() > 1;
  inference.axes[call.op->axis_of("rows")] = leading(result.shape, has_width ? 1 : 0);
  if (has_width) inference.axes[call.op->axis_of("n")] = {result.size(-1)};
}

void parse_activation(Inference& inference) {
  if (inference.details) return;
  constexpr std::array<std::string_view, 2> halves{"gate", "value"};
  inference.details = std::make_shared<const Expression>(
      Expression::parse(fmt::format("{}(gate) * value", CallView(inference).activation), halves));
}

Cost cost(const Problem& problem) {
  return {.flops = static_cast<double>(expression_of(problem).operation_count()) *
                   static_cast<double>(problem.results()[0].numel())};
}

void reference(const Problem& problem, const Call& host, std::int64_t row,
               std::span<const std::int64_t> columns, ExactValues& exact) {
  const Layout layout(problem);
  const Expression& expression = expression_of(problem);
  const Call& call = problem.call();
  InlineVector<double, max_operands> inputs;
  inputs.resize(expression.input_count());
  for (std::size_t operand = 0; operand < call.operand_names.size(); ++operand) {
    const Slot slot = call.operand_slot(operand);
    if (call.find_tensor(slot) == nullptr) inputs[operand] = call.get<double>(slot);
  }
  const std::int64_t first = row * CallView(problem).n;
  for (const std::int64_t column : columns) {
    for (std::size_t t = 0; t < layout.operands.size(); ++t) {
      const Tensor& tensor = host.tensor(layout.slots[t]);
      const std::int64_t offset = offset_at(layout.shape, layout.strides[t], first + column);
      inputs[layout.operands[t]] =
          load_element(static_cast<const std::byte*>(tensor.data) + layout.displacements[t] +
                           (offset * size_of(tensor.dtype)),
                       tensor.dtype);
    }
    std::array<double, max_results> results{};
    evaluate(expression, inputs, results);
    for (std::size_t r = 0; r < expression.result_count(); ++r) {
      exact.set(result_slot(r), first + column, results[r]);
    }
  }
}

/// Adds to a workload's call whichever of five stock operands its expression uses.
void add_operands(const Workload& workload, Call& call) {
  std::int64_t rows = 1;
  std::int64_t n = 1;
  for (const auto& [axis, size] : workload.axes) (axis == "rows" ? rows : n) = size;
  const auto fake = [&](const Extents& shape) { return Tensor::fake(shape, workload.dtype); };
  constexpr std::array<std::string_view, 5> names{"x", "y", "bias", "row_scale", "alpha"};
  const std::array<Argument, names.size()> values{fake({rows, n}), fake({rows, n}), fake({n}),
                                                  fake({rows, 1}), 0.5};
  const Expression parsed = parse(call, names);
  for (std::size_t i = 0; i < names.size(); ++i) {
    if (parsed.uses(i)) call.add_operand(names[i], values[i]);
  }
}

Layout::Layout(const Problem& problem)
    : count(problem.results()[0].numel()), shape(problem.results()[0].shape) {
  const Call& call = problem.call();
  const auto add = [&](Slot slot, std::int64_t offset = 0) {
    const Tensor& tensor = call.tensor(slot);
    slots.push_back(slot);
    strides.push_back(broadcast_strides(tensor.shape, tensor.strides, shape.size()));
    displacements.push_back(offset * size_of(tensor.dtype));
  };
  if (const TensorArgument x = CallView(problem).x) {
    operands = {0, 1};
    add(x.slot);
    add(x.slot, shape.back() * x->stride(-1));
  }
  for (std::size_t operand = 0; operand < call.operand_names.size(); ++operand) {
    const Slot slot = call.operand_slot(operand);
    if (call.find_tensor(slot) == nullptr || !expression_of(problem).uses(operand)) continue;
    operands.push_back(operand);
    add(slot);
  }
  for (std::size_t result = 0; result < call.outputs.size(); ++result) add(result_slot(result));
  collapse_axes(shape, strides);
}

}  // namespace opkiln::elementwise
