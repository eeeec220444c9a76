// matmul; linear, which is a matmul whose epilogue follows from its settings; and the two of them
// over float8 with scales.
#include <algorithm>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "ops/matmul/linear.hpp"
#include "ops/matmul/rules.hpp"

namespace opkiln::matmul {
namespace {

using namespace std::string_view_literals;

Cost cost(const Problem& problem) {
  const Tensor& a = problem.tensor(a_slot);
  const double sums = static_cast<double>(problem.results()[0].numel()) *
                      problem.details<Settings>().epilogue.accumulators;
  return {.flops = 2 * sums * static_cast<double>(a.size(-1)),
          .matrix_units = a.dtype != DType::float32};
}

/// The product alone: its epilogue barely moves the ranking.
std::string tuning_class(const Problem& problem) {
  const Product product(problem);
  std::string text = fmt::format(
      "{} batch<={} m<={} n={} k={} parts={} k_major={},{}", to_string(product.a.dtype),
      size_class(product.batch_count()), size_class(product.m), product.n, product.k,
      product.epilogue.accumulators, product.a.column_stride == 1,
      (product.b.format == Format::int4 ? product.b.scales : product.b).column_stride == 1);
  if (product.is_fp8()) {
    text +=
        fmt::format(" scales_along_k={},{} scale_columns={}", product.a.scales.column_stride != 0,
                    product.b.scales.column_stride != 0, 1 << product.b.row_shift);
  }
  return text;
}

/// Tensor cores truncate as they accumulate, which only a float32 result is fine enough to show.
Tolerance tolerance(const Problem& problem) {
  if (problem.tensor(a_slot).dtype == DType::float8_e4m3fn) {
    // Those for float8 keep about 14 bits, so every dtype is allowed the same 2^-8 of the row.
    const DType dtype = problem.results()[0].dtype;
    return {.slack = dtype == DType::float32 ? 64 : (dtype == DType::float16 ? 4 : 0.5)};
  }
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

Parameter out_dtype(bool of_float8 = false) {
  return setting("out_dtype", ParameterKind::dtype, {},
                 of_float8 ? "The dtype of the result, if not bfloat16."
                           : "The dtype of the result, if not that of the first input.");
}

Parameter epilogue_text() {
  return setting("epilogue", ParameterKind::text, "acc"sv,
                 "An expression over `acc` and the operands, with up to four results.");
}

Parameter named_operands() {
  return setting("operands", ParameterKind::operands, {},
                 "Numbers, and tensors that broadcast to the product, by name.");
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
                     epilogue_text(),
                     named_operands(),
                     out_dtype()},
      .results = {{.name = "c",
                   .shape = "batch..., m, n",
                   .dtype_of = "a",
                   .may_be = {"operands"},
                   .doc = "One for each result of the epilogue."}},
      .variable_results = true,
      .token_axis = "m",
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

Workload gated(Workload plain) {
  plain.settings.emplace_back("gated", true);
  return plain;
}

Workload with(const char* tensor, Workload plain) {
  plain.optional_tensors = {tensor};
  return plain;
}

Workload linear_workload(const char* name, std::int64_t rows, std::int64_t features,
                         std::int64_t k) {
  return {
      name, {{"rows", rows}, {"features", features}, {"k", k}}, {}, {{"constant_weight", true}}};
}

Op declare_linear() {
  const auto workload = linear_workload;
  return with_linear_epilogue(
      {.name = "linear",
       .doc = "activation(x @ weight.T + bias) + residual, in one kernel.\n"
              "With `gated`, the weight and the bias are [gate; up], and the result is\n"
              "activation(gate) * up + residual, half as wide.",
       .parameters =
           {{.name = "x", .shape = "rows..., k", .dtypes = floating_dtypes, .doc = "The rows."},
            {.name = "weight",
             .shape = "features, k",
             .dtype_of = "x",
             .doc = "As torch.nn.Linear keeps it."}},
       .built_on = "matmul",
       .workloads = {workload("llama-8b-qkv-decode", 1, 6144, 4096),
                     gated(workload("llama-8b-gate-up-decode", 16, 28672, 4096)),
                     with("residual", workload("llama-8b-down-decode", 32, 4096, 14336)),
                     with("bias", workload("qwen2-1.5b-qkv-decode", 128, 2048, 1536)),
                     workload("llama-8b-qkv-prefill", 2053, 6144, 4096),
                     gated(workload("llama-8b-gate-up-prefill", 4096, 28672, 4096)),
                     with("residual", workload("llama-8b-down-prefill", 4096, 4096, 14336))}});
}

constexpr DTypeSet float8{DType::float8_e4m3fn};

Parameter scale(const char* name, const char* shape, const char* doc) {
  return {.name = name, .shape = shape, .dtypes = {DType::float32}, .doc = doc};
}

/// `plain` in float8. The axes of its scales only hold a place, as size_scales() replaces them.
Workload scaled(Workload plain, std::initializer_list<const char*> scale_axes) {
  for (const char* axis : scale_axes) plain.axes.emplace_back(axis, 1);
  plain.dtype = DType::float8_e4m3fn;
  return plain;
}

/// For a[m, k] and a weight b[n, k] of any size: blocks, unless the name asks for a scale a row.
void size_scales(const Workload& chosen, Call& call) {
  const bool by_row = chosen.name.ends_with("row-scales");
  const auto scales_of = [&](Slot input, std::int64_t block_rows) {
    const Tensor& codes = call.tensor(input);
    return Tensor::fake({ceil_div(codes.size(0), by_row ? 1 : block_rows),
                         by_row ? 1 : ceil_div(codes.size(1), scale_block)},
                        DType::float32);
  };
  call.inputs[a_scale_slot] = scales_of(a_slot, 1);
  call.inputs[b_scale_slot] = scales_of(b_slot, scale_block);
}

Op declare_scaled_matmul() {
  const auto workload = [](const char* name, std::int64_t m, std::int64_t n, std::int64_t k) {
    return scaled({name, {{"m", m}, {"n", n}, {"k", k}}},
                  {"a_scale_m", "a_scale_k", "b_scale_n", "b_scale_k"});
  };
  return {
      .name = "scaled_matmul",
      .doc =
          "(a * a_scale) @ (b * b_scale) for float8 a and b, then an expression over the product\n"
          "`acc`. Along each axis a scale is single, one for each element, or one for each 128.\n"
          "It is fastest when both a and b are contiguous along k, as a transposed weight is.",
      .axes = {{"m", true, "Rows."},
               {"n", false, "Columns."},
               {"k", false, "The axis that is summed over."},
               {"a_scale_m", true, "1, m, or m / 128 rounded up.", "m"},
               {"a_scale_k", false, "1, k, or k / 128 rounded up."},
               {"b_scale_k", false, "1, k, or k / 128 rounded up."},
               {"b_scale_n", false, "1, n, or n / 128 rounded up."}},
      .parameters = {{.name = "a", .shape = "m, k", .dtypes = float8, .doc = "The left matrix."},
                     {.name = "b", .shape = "k, n", .dtypes = float8, .doc = "The right matrix."},
                     scale("a_scale", "a_scale_m, a_scale_k", "With any strides."),
                     scale("b_scale", "b_scale_k, b_scale_n", "With any strides."),
                     epilogue_text(),
                     named_operands(),
                     out_dtype(true)},
      .results = {{.name = "c",
                   .shape = "m, n",
                   .dtype = DType::bfloat16,
                   .may_be = {"operands"},
                   .doc = "One for each result of the epilogue."}},
      .variable_results = true,
      .token_axis = "m",
      .refine =
          [](Inference& inference) {
            check_scales(inference);
            refine_matmul(inference);
          },
      .workloads = {workload("small", 256, 512, 384),
                    workload("deepseek-v3-out-decode", 16, 7168, 16384),
                    workload("deepseek-v3-out-prefill", 4096, 7168, 16384),
                    workload("prefill-row-scales", 4096, 4096, 7168),
                    workload("logits-row-scales", 1, 32000, 2048)},
      .complete_example =
          [](const Workload& chosen, Call& call) {
            call.inputs[b_slot] =
                Tensor::fake(call.tensor(b_slot).transposed().shape, DType::float8_e4m3fn);
            size_scales(chosen, call);
            for (const Slot slot : {b_slot, b_scale_slot})
              call.inputs[slot] = call.tensor(slot).transposed();
          }};
}

Op declare_fp8_linear() {
  const auto workload = [](const char* name, std::int64_t rows, std::int64_t features,
                           std::int64_t k) {
    return scaled(linear_workload(name, rows, features, k),
                  {"x_scale_rows", "x_scale_k", "weight_scale_rows", "weight_scale_k"});
  };
  return with_linear_epilogue(
      {.name = "fp8_linear",
       .doc =
           "`linear` of x * x_scale and weight * weight_scale, for float8 x and weight. Along "
           "each\n"
           "axis a scale is single, one for each element, or one for each 128. `constant_weight`\n"
           "covers weight_scale too.",
       .axes = {{"x_scale_rows", true,
                 "Broadcasts to rows; for a matrix, also rows / 128 rounded up.", "rows"},
                {"x_scale_k", false, "1, k, or k / 128 rounded up."},
                {"weight_scale_rows", false, "1, features, or features / 128 rounded up."},
                {"weight_scale_k", false, "1, k, or k / 128 rounded up."}},
       .parameters = {{.name = "x", .shape = "rows..., k", .dtypes = float8, .doc = "The rows."},
                      {.name = "weight",
                       .shape = "features, k",
                       .dtypes = float8,
                       .doc = "As torch.nn.Linear keeps it."},
                      scale("x_scale", "x_scale_rows..., x_scale_k", "With any strides."),
                      scale("weight_scale", "weight_scale_rows, weight_scale_k",
                            "With any strides.")},
       .built_on = "scaled_matmul",
       .refine = check_scales,
       .workloads = {workload("llama-8b-qkv-decode", 1, 6144, 4096),
                     gated(workload("llama-8b-gate-up-decode", 16, 28672, 4096)),
                     with("residual", workload("llama-8b-down-decode", 32, 4096, 14336)),
                     with("bias", workload("qwen2-1.5b-qkv-row-scales", 128, 2048, 1536)),
                     gated(workload("llama-8b-gate-up-prefill", 4096, 28672, 4096))},
       .complete_example = size_scales});
}

}  // namespace

Op with_linear_epilogue(Op op) {
  op.axes.insert(op.axes.begin(),
                 {{"rows", true, "Any leading axes."},
                  {"features", false, "The rows of the weight."},
                  {"k", false, "The width of x."},
                  {"n", false, "The width of the result: features, or half of that if gated."}});
  Parameter activation = setting("activation", ParameterKind::text, {},
                                 "Applied after the bias. A gated call defaults to silu.");
  activation.choices = {"relu", "silu", "gelu", "gelu_tanh"};
  op.parameters.insert(
      op.parameters.end(),
      {{.name = "bias",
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
       out_dtype(takes_float8(op)),
       setting("constant_weight", ParameterKind::flag, false,
               "A promise that the weight was last written before the stream was last "
               "synchronised, so that its loads may start while earlier kernels run.")});
  op.results = {{.name = "y",
                 .shape = "rows..., n",
                 .dtype_of = takes_float8(op) ? "" : "x",
                 .dtype = DType::bfloat16,
                 .may_be = {"residual"},
                 .doc = "The result."}};
  op.refine = [own = std::move(op.refine)](Inference& inference) {
    if (own) own(inference);
    refine_linear(inference);
  };
  op.complete_example = [own = std::move(op.complete_example)](const Workload& chosen, Call& call) {
    if (own) own(chosen, call);
    if (std::ranges::count(chosen.optional_tensors, "residual") > 0)
      call.set("residual", Problem(call).results()[0]);
  };
  op.cost = cost;
  op.tolerance = tolerance;
  op.tuning_class = tuning_class;
  return op;
}

void register_ops(Registry& registry) {
  for (Op op :
       {declare_matmul(), declare_linear(), declare_scaled_matmul(), declare_fp8_linear()}) {
    op.cost = cost;
    op.reference = exact_product;
    op.tolerance = tolerance;
    op.tuning_class = tuning_class;
    const auto on_cpu = takes_float8(op) ? provide_decoding_cpu_kernels : provide_cpu_kernels;
    const bool fp8 = takes_float8(op);
    const std::string name = registry.add_op(std::move(op)).name;
    registry.add_provider(name, provide_one_row_kernel);
    registry.add_provider(name, provide_hopper_kernels);
    if (!fp8) registry.add_provider(name, provide_mma_kernels);
    registry.add_provider(name, provide_general_kernel);
    registry.add_provider(name, on_cpu);
  }
}

}  // namespace opkiln::matmul
