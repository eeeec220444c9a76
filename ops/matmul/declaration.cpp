// matmul, and linear, which is a matmul whose epilogue follows from its settings.
#include <algorithm>

#include "core/broadcast.hpp"
#include "core/collapse.hpp"
#include "core/fail.hpp"
#include "ops/matmul/product.hpp"

namespace opkiln::matmul {
namespace {

using expression::Expression;
using namespace std::string_view_literals;

DType result_dtype(const Call& call) {
  const Slot slot = call.op->slot_of("out_dtype");
  return call.has(slot) ? call.get<DType>(slot) : call.tensor(a_slot).dtype;
}

Variation variation_of(const Tensor* tensor) {
  if (tensor == nullptr) return Variation::number;
  if (tensor->rank() == 0 || tensor->size(-1) == 1) return Variation::per_row;
  const bool one_row = std::ranges::all_of(leading(tensor->shape), [](auto n) { return n == 1; });
  return one_row ? Variation::per_column : Variation::full;
}

Epilogue parse_epilogue(const Call& call) {
  std::vector<std::string_view> names{"acc"};
  InlineVector<Epilogue::Operand, max_operands> operands;
  for (std::size_t i = 0; i < call.operand_names.size(); ++i) {
    if (call.operand_names[i] == "acc")
      call.op->refuse("an operand is named acc, as the product is");
    names.push_back(call.operand_names[i]);
    operands.push_back(
        {call.operand_slot(i), variation_of(call.find_tensor(call.operand_slot(i)))});
  }
  try {
    const auto text = call.get<std::string_view>(call.op->slot_of("epilogue"));
    return {.expression = Expression::parse(text, names),
            .operands = operands,
            .b_is_transposed = true};
  } catch (const Error& error) {
    call.op->refuse(fmt::format("epilogue: {}", error.what()));
  }
}

void refine_matmul(Inference& inference) {
  const Call& call = inference.call;
  const Tensor& a = call.tensor(a_slot);
  const Tensor& b = call.tensor(b_slot);
  const auto batch = broadcast_shape(leading(a.shape, 2), leading(b.shape, 2));
  if (!batch) {
    call.op->refuse(fmt::format("b has batch axes {}, which do not broadcast with {} of a",
                                to_string(leading(b.shape, 2)), to_string(leading(a.shape, 2))));
  }
  Extents shape = *batch;
  shape.push_back(a.size(-2));
  shape.push_back(b.size(-1));
  for (std::size_t i = 0; i < call.operand_names.size(); ++i) {
    const Tensor* operand = call.find_tensor(call.operand_slot(i));
    if (operand != nullptr && broadcast_shape(shape, operand->shape) != shape) {
      call.op->refuse(fmt::format("{} has shape {}, which does not broadcast to the product's {}",
                                  call.slot_name(call.operand_slot(i)), to_string(operand->shape),
                                  to_string(shape)));
    }
  }
  if (!inference.details) inference.details = std::make_shared<Epilogue>(parse_epilogue(call));
  const auto& epilogue = *static_cast<const Epilogue*>(inference.details.get());
  // Only a plan for a range of sizes can meet this, and its kernels would read past the operand.
  for (const Epilogue::Operand& operand : epilogue.operands) {
    if (operand.variation >= Variation::per_column &&
        call.tensor(operand.slot).size(-1) != shape.back()) {
      call.op->refuse(fmt::format("{} has shape {}, expected {} columns as planned",
                                  call.slot_name(operand.slot),
                                  to_string(call.tensor(operand.slot).shape), shape.back()));
    }
  }
  inference.results.resize(epilogue.expression.result_count(),
                           Tensor::fake(shape, result_dtype(call)));
}

Epilogue linear_epilogue(const Call& call) {
  const Op& op = *call.op;
  const Slot bias = op.slot_of("bias");
  const Slot residual = op.slot_of("residual");
  const Slot activation = op.slot_of("activation");
  const bool gated = call.get<bool>(op.slot_of("gated"));

  std::vector<std::string_view> names{"acc"};
  if (gated) names.emplace_back("value");
  InlineVector<Epilogue::Operand, max_operands> operands;
  const auto plus = [&](std::string_view name, Epilogue::Operand operand) {
    if (!call.has(operand.slot)) return std::string();
    names.push_back(name);
    operands.push_back(operand);
    return fmt::format(" + {}", name);
  };
  const std::string_view fallback = gated ? "silu" : "";
  std::string text = fmt::format(
      "{}(acc{})", call.has(activation) ? call.get<std::string_view>(activation) : fallback,
      plus("bias", {bias, Variation::per_column}));
  if (gated) {
    text += fmt::format(" * (value{})", plus("value_bias", {bias, Variation::per_column, true}));
  }
  text += plus("residual", {residual, Variation::full});
  return {.expression = Expression::parse(text, names),
          .operands = operands,
          .accumulators = gated ? 2 : 1,
          .constant_b = call.get<bool>(op.slot_of("constant_weight"))};
}

void refine_linear(Inference& inference) {
  const Call& call = inference.call;
  if (!inference.details) inference.details = std::make_shared<Epilogue>(linear_epilogue(call));
  const int parts = static_cast<const Epilogue*>(inference.details.get())->accumulators;
  const std::int64_t features = call.tensor(b_slot).size(0);
  if (features % parts != 0) {
    call.op->refuse(fmt::format("weight has {} rows, expected an even number for gated", features));
  }
  Extents shape = call.tensor(a_slot).shape;
  shape.back() = features / parts;
  const Tensor* residual = call.find_tensor(call.op->slot_of("residual"));
  if (residual != nullptr && residual->shape != shape) {
    call.op->refuse(fmt::format("residual has shape {}, expected {} as the result has",
                                to_string(residual->shape), to_string(shape)));
  }
  inference.results = {Tensor::fake(shape, result_dtype(call))};
}

Cost cost(const Problem& problem) {
  const Tensor& a = problem.tensor(a_slot);
  const double sums =
      static_cast<double>(problem.results()[0].numel()) * problem.details<Epilogue>().accumulators;
  return {.flops = 2 * sums * static_cast<double>(a.size(-1)),
          .matrix_units = a.dtype != DType::float32};
}

/// The product alone: its epilogue barely moves the ranking.
std::string tuning_class(const Problem& problem) {
  const Product product(problem);
  return fmt::format("{} {} x {} x {} x {} in {} parts, k-major {} {}", to_string(product.a.dtype),
                     product.batch_count(), product.m, product.n, product.k,
                     product.epilogue.accumulators, product.a.column_stride == 1,
                     product.b.column_stride == 1);
}

/// Tensor cores truncate as they accumulate, which only a float32 result is fine enough to show.
Tolerance tolerance(const Problem& problem) {
  const bool widens = size_of(problem.results()[0].dtype) > size_of(problem.tensor(a_slot).dtype);
  return widens ? Tolerance{.slack = 2} : Tolerance{};
}

Parameter setting(const char* name, ParameterKind kind, Argument value, const char* doc) {
  return {.name = name,
          .kind = kind,
          .dtypes = kind == ParameterKind::dtype || kind == ParameterKind::operands
                        ? floating_dtypes
                        : DTypeSet(),
          .optional = std::holds_alternative<std::monostate>(value),
          .keyword_only = true,
          .default_value = value,
          .doc = doc};
}

Parameter out_dtype() {
  return setting("out_dtype", ParameterKind::dtype, {},
                 "The dtype of the result, if not that of the first input.");
}

Op declare_matmul() {
  const auto workload = [](const char* name, std::int64_t m, std::int64_t n, std::int64_t k) {
    return Workload{name, {{"m", m}, {"n", n}, {"k", k}}};
  };
  Workload heads = workload("attention-scores", 512, 512, 128);
  heads.axes.insert(heads.axes.end(), {{"a_batch", 32}, {"b_batch", 32}});
  Workload fused = workload("bias-gelu-and-preactivation", 1024, 3072, 768);
  fused.settings = {{"epilogue", "z = alpha * acc + bias; gelu(z), z"sv}};
  return {
      .name = "matmul",
      .doc =
          "a @ b, with batch axes broadcast, then an expression over the product `acc`, all in\n"
          "one kernel. float32 inputs are multiplied in float32, never in TF32.",
      .axes = {{"a_batch", true, "The batch axes of a."},
               {"b_batch", true, "The batch axes of b."},
               {"batch", true, "Both, broadcast together."},
               {"m", true, "Rows."},
               {"n", false, "Columns."},
               {"k", false, "The axis that is summed over."}},
      .parameters = {{.name = "a",
                      .shape = "a_batch..., m, k",
                      .dtypes = floating_dtypes,
                      .doc = "The left matrices."},
                     {.name = "b",
                      .shape = "b_batch..., k, n",
                      .dtype_of = "a",
                      .doc = "The right matrices."},
                     setting("epilogue", ParameterKind::text, "acc"sv,
                             "An expression over `acc` and the operands, with up to four results."),
                     setting("operands", ParameterKind::operands, {},
                             "Numbers, and tensors that broadcast to the product, by name."),
                     out_dtype()},
      .results = {{.name = "c",
                   .shape = "batch..., m, n",
                   .dtype_of = "a",
                   .may_be = {"operands"},
                   .doc = "One for each result of the epilogue."}},
      .variable_results = true,
      .refine = refine_matmul,
      .workloads = {workload("small", 256, 512, 384), workload("square", 4096, 4096, 4096), heads,
                    fused, workload("tied-logits", 1, 32000, 2048)},
      .complete_example = [](const Workload& chosen, Call& call) {
        const Tensor b = call.tensor(b_slot);
        if (chosen.name == "tied-logits") {
          call.set("b", Tensor::fake(b.transposed().shape, b.dtype).transposed());
        } else if (chosen.name == "bias-gelu-and-preactivation") {
          call.add_operand("bias", Tensor::fake({b.size(-1)}, b.dtype)).add_operand("alpha", 0.04);
        }
      }};
}

Op declare_linear() {
  const auto workload = [](const char* name, std::int64_t rows, std::int64_t features,
                           std::int64_t k) {
    return Workload{
        name, {{"rows", rows}, {"features", features}, {"k", k}}, {}, {{"constant_weight", true}}};
  };
  const auto gated = [](Workload plain) {
    plain.settings.emplace_back("gated", true);
    return plain;
  };
  const auto with = [](const char* tensor, Workload plain) {
    plain.optional_tensors = {tensor};
    return plain;
  };
  Parameter activation = setting("activation", ParameterKind::text, {},
                                 "Applied after the bias. A gated call defaults to silu.");
  activation.choices = {"relu", "silu", "gelu", "gelu_tanh"};
  return {.name = "linear",
          .doc =
              "activation(x @ weight.T + bias) + residual, in one kernel.\n"
              "With `gated`, the weight and the bias are [gate; up], and the result is\n"
              "activation(gate) * up + residual, half as wide.",
          .axes = {{"rows", true, "Any leading axes."},
                   {"features", false, "The rows of the weight."},
                   {"k", false, "The width of x."},
                   {"n", false, "The width of the result: features, or half of that if gated."}},
          .parameters =
              {{.name = "x", .shape = "rows..., k", .dtypes = floating_dtypes, .doc = "The rows."},
               {.name = "weight",
                .shape = "features, k",
                .dtype_of = "x",
                .doc = "As torch.nn.Linear keeps it."},
               {.name = "bias",
                .shape = "features",
                .dtypes = floating_dtypes,
                .optional = true,
                .doc = "Added to the product."},
               {.name = "residual",
                .shape = "rows..., n",
                .dtypes = floating_dtypes,
                .optional = true,
                .doc = "Added last. `out` may be this tensor."},
               activation,
               setting("gated", ParameterKind::flag, false,
                       "Multiply the activated first half of the features by the second."),
               out_dtype(),
               setting("constant_weight", ParameterKind::flag, false,
                       "A promise that the weight was last written before the stream was last "
                       "synchronised, so that its loads may start while earlier kernels run.")},
          .results = {{.name = "y",
                       .shape = "rows..., n",
                       .dtype_of = "x",
                       .may_be = {"residual"},
                       .doc = "The result."}},
          .built_on = "matmul",
          .refine = refine_linear,
          .workloads = {workload("llama-8b-qkv-decode", 1, 6144, 4096),
                        gated(workload("llama-8b-gate-up-decode", 16, 28672, 4096)),
                        with("residual", workload("llama-8b-down-decode", 32, 4096, 14336)),
                        with("bias", workload("qwen2-1.5b-qkv-decode", 128, 2048, 1536)),
                        workload("llama-8b-qkv-prefill", 2053, 6144, 4096),
                        gated(workload("llama-8b-gate-up-prefill", 4096, 28672, 4096)),
                        with("residual", workload("llama-8b-down-prefill", 4096, 4096, 14336))},
          .complete_example = [](const Workload& chosen, Call& call) {
            if (std::ranges::count(chosen.optional_tensors, "residual") > 0)
              call.set("residual", Problem(call).results()[0]);
          }};
}

}  // namespace

void register_ops(Registry& registry) {
  for (Op op : {declare_matmul(), declare_linear()}) {
    op.cost = cost;
    op.reference = reference;
    op.tolerance = tolerance;
    op.tuning_class = tuning_class;
    const std::string name = registry.add_op(std::move(op)).name;
    for (const auto provider : {provide_one_row_kernel, provide_hopper_kernels,
                                provide_portable_kernels, provide_cpu_kernels}) {
      registry.add_provider(name, provider);
    }
  }
}

}  // namespace opkiln::matmul
