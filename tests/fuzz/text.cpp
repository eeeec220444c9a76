// Expressions, signatures and rope scalings.
#include <algorithm>
#include <array>
#include <cmath>

#include "declare/signature.hpp"
#include "expression/functions.hpp"
#include "fuzzer.hpp"
#include "opkiln/cuda_kernel.hpp"
#include "opkiln/definition.hpp"
#include "opkiln/plan.hpp"
#include "opkiln/registry.hpp"
#include "opkiln/rope.hpp"
#include "opkiln/selection.hpp"

namespace opkiln::fuzz {
namespace {

/// Whatever parses must run, and must emit code whose braces balance.
void run_expression(std::string_view input) {
  constexpr std::int64_t rows = 9;
  constexpr std::int64_t n = 13;
  std::array<std::array<std::int64_t, rows * n>, 1 + expression::max_results> memory{};
  for (std::uint64_t i = 0; std::int64_t& word : memory[0]) {
    word = static_cast<std::int64_t>(i++ % 4 * 0x40490fdbc0000001);
  }
  const auto view = [&](DType dtype, const Extents& shape) {
    return Tensor::view(memory[0].data(), dtype, shape, Device::cpu());
  };
  Call call(registry().op("rowwise"));
  call.set("expression", input)
      .add_operand("a", view(DType::float32, {rows, n}))
      .add_operand("b", view(DType::bfloat16, {n}))
      .add_operand("c", 0.5)
      .add_operand("i", view(DType::int64, {rows, n}))
      .add_operand("m", view(DType::boolean, {rows, 1}))
      .add_operand("k", std::int64_t{-1});
  const Problem problem(call);
  for (const Tensor& result : problem.results()) {
    call.add_output(Tensor::view(memory[1 + call.outputs.size()].data(), result.dtype, result.shape,
                                 Device::cpu()));
  }
  for (const Kernel* kernel : kernels(problem, Target::cpu())) {
    Plan(Problem(call), {.kernel = kernel}).run(call);
  }
  const auto& gpu_kernel =
      dynamic_cast<const CudaKernel&>(select_kernel(problem, Target::cuda(90)));
  const std::string code = gpu_kernel.source(problem, Target::cuda(90)).module;
  require(std::ranges::count(code, '{') == std::ranges::count(code, '}'), code);
}

Seeds expression_seeds() {
  Seeds seeds{"t = a * b + 0x1_f; where(t >= 1e-3, clamp(t, -1, .5), pow(c, 3)), -(a - b * c) / 2",
              "(i // k % 3 << 2 | ~i & 7) ^ i >> k, (a < b) & ~m, a // b + a % c, pow(i, k)",
              "d = a - mean(a); cumsum(d) / amax(abs(d)), argmax(i), sum(m) + index(0) * index(-1)",
              "where(random(k) < 0.5, int8(round(a)), i), float8_e4m3fn(a * inf), random(i, k)"};
  for (const std::string& name : expression::Functions::names()) {
    std::string seed;
    for (const char* arguments : {"(a)", "(i, k)", "(m, a, i)", "(0)"}) {
      seed = name + arguments;
      if (attempt([&] { run_expression(seed); })) break;
    }
    seeds.push_back(seed);
  }
  return seeds;
}

Seeds signature_seeds() {
  return {
      "f(x: half[rows..., n], mut cache: x[slots, n], bias: float[n]?, *, eps: number = 1e-6) "
      "-> (y: x[rows..., n], z: int32[])",
      "g(x: mut int32|uint8[a, b], k: integer = -3, on: flag = True, i: index[a]?)"};
}

void run_signature(std::string_view input) {
  Registry own;
  const Op& op = own.add_op(declare::parse_signature(input));
  Workload workload{.dtype = DType::float16};
  for (const Axis& axis : op.axes) workload.axes.emplace_back(axis.name, 2);
  attempt([&] { static_cast<void>(to_string(Problem(example_call(op, workload)))); });
}

Seeds rope_seeds() {
  return {R"({"type": "linear", "factor": 2, "rope_theta": 500000})",
          R"({"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
              "original_max_position_embeddings": 8192, "rope_theta": 500000})",
          R"({"rope_type": "yarn", "factor": 40, "original_max_position_embeddings": 4096,
              "beta_fast": 32, "beta_slow": 1, "mscale": 1, "mscale_all_dim": 0.7,
              "attention_factor": null, "truncate": false, "rope_theta": 10000})",
          R"({"rope_type": "dynamic", "factor": 2, "max_position_embeddings": 2})",
          R"({"rope_type": "proportional", "partial_rotary_factor": 0.25})",
          R"({"rope_type": "longrope", "factor": 4, "original_max_position_embeddings": 2,
              "short_factor": [1, 1, 1, 1, 1, 1, 1, 1], "long_factor": [1, 2, 3, 4, 5, 6, 7, 8]})"};
}

void run_rope(std::string_view input) {
  for (const float value : rope_table(3, 16, default_rope_base, parse_rope_scaling(input))) {
    require(std::isfinite(value), "the table is not finite");
  }
}

Seeds rope_config_seeds() {
  return {R"({"model_type": "qwen2_vl", "hidden_size": 64, "num_attention_heads": 4,
              "rope_theta": 100, "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}})",
          R"({"text_config": {"head_dim": 8, "layer_types": ["full_attention"],
              "per_layer_config": {"0": {"head_dim": 16}}, "partial_rotary_factor": 0.5,
              "rope_parameters": {"full_attention": {"rope_type": "axial", "rope_theta": 100}}}})"};
}

void run_rope_config(std::string_view input) {
  const auto width = parse_rope_config(input, "full_attention").width;
  const auto axes = rope_pair_axes(input, "full_attention");
  require(axes.empty() || 2 * std::ssize(axes) == width, "pair_axes does not fit the table");
}

}  // namespace

std::vector<Fuzzer> text_fuzzers() {
  return {{"expression", Syntax::bytes, expression_seeds, run_expression},
          {"signature", Syntax::bytes, signature_seeds, run_signature},
          {"rope", Syntax::json, rope_seeds, run_rope},
          {"rope_config", Syntax::json, rope_config_seeds, run_rope_config}};
}

}  // namespace opkiln::fuzz
