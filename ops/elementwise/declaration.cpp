// elementwise.
#include "core/broadcast.hpp"
#include "core/collapse.hpp"
#include "core/fail.hpp"
#include "core/reading.hpp"
#include "ops/elementwise/elementwise.hpp"

namespace opkiln::elementwise {
namespace {

using expression::Expression;

constexpr Slot expression_slot = 0;
constexpr Slot out_dtype_slot = 2;
constexpr std::size_t rows_axis = 0;
constexpr std::size_t width_axis = 1;

std::shared_ptr<const Expression> parse(const Call& call,
                                        std::span<const std::string_view> names) try {
  return std::make_shared<const Expression>(
      Expression::parse(call.get<std::string_view>(expression_slot), names));
} catch (const Error& error) {
  call.op->refuse(fmt::format("expression: {}", error.what()));
}

Tensor infer_result(const Call& call) {
  const Tensor* first = nullptr;
  Extents shape;
  for (std::size_t operand = 0; operand < call.operand_names.size(); ++operand) {
    const Slot slot = call.operand_slot(operand);
    const Tensor* tensor = call.find_tensor(slot);
    if (tensor == nullptr) continue;
    const auto wider = broadcast_shape(shape, tensor->shape);
    if (!wider) {
      call.op->refuse(fmt::format(
          "{} has shape {}, expected one that broadcasts with {} from the operands before it",
          call.slot_name(slot), to_string(tensor->shape), to_string(shape)));
    }
    shape = *wider;
    if (first == nullptr) first = tensor;
  }
  if (first == nullptr) call.op->refuse("operands is missing a tensor, expected at least one");
  return Tensor::fake(shape,
                      call.has(out_dtype_slot) ? call.get<DType>(out_dtype_slot) : first->dtype);
}

void refine(Inference& inference) {
  const Tensor result = infer_result(inference.call);
  if (!inference.details) inference.details = parse(inference.call, inference.call.operand_names);
  inference.results.resize(static_cast<const Expression*>(inference.details.get())->result_count(),
                           result);
  const bool has_width = result.rank() > 1;
  inference.axes[rows_axis] = leading(result.shape, has_width ? 1 : 0);
  if (has_width) inference.axes[width_axis] = {result.size(-1)};
}

void reference(const Problem& problem, const Call& host, std::size_t result, std::int64_t row,
               std::span<const std::int64_t> columns, double* values) {
  const Extents& shape = problem.results()[0].shape;
  const std::int64_t first = shape.empty() ? 0 : row * shape.back();
  for (const std::int64_t column : columns) {
    InlineVector<double, max_operands> inputs;
    for (std::size_t operand = 0; operand < host.operand_names.size(); ++operand) {
      const Slot slot = host.operand_slot(operand);
      if (const Tensor* tensor = host.find_tensor(slot)) {
        const Extents strides = broadcast_strides(tensor->shape, tensor->strides, shape.size());
        inputs.push_back(read_offset(*tensor, offset_at(shape, strides, first + column)));
      } else {
        inputs.push_back(problem.call().get<double>(slot));
      }
    }
    std::array<double, max_results> results{};
    evaluate(expression_of(problem), inputs, results);
    *values++ = results[result];
  }
}

Cost cost(const Problem& problem) {
  return {.flops = static_cast<double>(expression_of(problem).operation_count()) *
                   static_cast<double>(problem.results()[0].numel())};
}

/// Gives a workload those of five stock operands that its expression uses.
void add_operands(const Workload& workload, Call& call) {
  std::array<std::int64_t, 2> sizes{1, 1};
  for (const auto& [axis, size] : workload.axes) sizes[call.op->axis_of(axis)] = size;
  const auto [rows, n] = sizes;
  const auto fake = [&](const Extents& shape) { return Tensor::fake(shape, workload.dtype); };
  constexpr std::array<std::string_view, 5> names{"x", "y", "bias", "row_scale", "alpha"};
  const std::array<Argument, names.size()> values{fake({rows, n}), fake({rows, n}), fake({n}),
                                                  fake({rows, 1}), 0.5};
  const auto parsed = parse(call, names);
  for (std::size_t i = 0; i < names.size(); ++i) {
    if (parsed->uses(i)) call.add_operand(names[i], values[i]);
  }
}

Workload workload(const char* name, std::int64_t rows, std::int64_t n, std::string_view text) {
  return {.name = name, .axes = {{"rows", rows}, {"n", n}}, .settings = {{"expression", text}}};
}

}  // namespace

void register_ops(Registry& registry) {
  registry.add_op(
      {.name = "elementwise",
       .doc = "Evaluates an expression over broadcast tensors and numbers, in one pass:\n"
              "elementwise(\"z = x + bias; gelu(z), z\", {\"x\": x, \"bias\": bias}).\n"
              "The arithmetic is float32. Neither a number nor a size is compiled in.",
       .axes = {{"rows", true, "Any leading axes of the result, or its only axis."},
                {"n", false, "The last of two or more axes."}},
       .parameters = {{.name = "expression",
                       .kind = ParameterKind::text,
                       .doc = "Statements, then one or more results, in the expression language."},
                      {.name = "operands",
                       .kind = ParameterKind::operands,
                       .dtypes = floating_dtypes,
                       .doc = "The tensors and numbers by name, with at least one tensor."},
                      {.name = "out_dtype",
                       .kind = ParameterKind::dtype,
                       .dtypes = floating_dtypes,
                       .optional = true,
                       .keyword_only = true,
                       .doc = "Of every result; by default that of the first tensor operand."}},
       .results = {{.name = "y",
                    .shape = "rows..., n",
                    .may_be = {"operands"},
                    .doc = "One for each result, shaped as all the tensor operands broadcast."}},
       .variable_results = true,
       .refine = refine,
       .cost = cost,
       .reference = reference,
       .workloads = {workload("llama-8b-swiglu-decode", 64, 14336, "silu(x) * y"),
                     workload("llama-8b-swiglu-prefill", 4096, 14336, "silu(x) * y"),
                     workload("gpt2-bias-gelu", 8192, 3072, "z = x + bias; gelu_tanh(z), z"),
                     workload("gpt2-temperature", 64, 50257, "x * row_scale"),
                     workload("gemma2-softcap", 64, 256000, "30 * tanh(x / 30)"),
                     workload("scale-256mb", 16384, 8192, "alpha * x")},
       .complete_example = add_operands});
  registry.add_provider("elementwise", provide_kernels<layout_of_operands>);
}

}  // namespace opkiln::elementwise
