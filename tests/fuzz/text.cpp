// Expressions, signatures and rope scalings.
#include <algorithm>
#include <array>
#include <cmath>

#include "declare/signature.hpp"
#include "expression/expression.hpp"
#include "fuzzer.hpp"
#include "opkiln/definition.hpp"
#include "opkiln/registry.hpp"
#include "opkiln/rope.hpp"

namespace opkiln::fuzz {
namespace {

Seeds expression_seeds() {
  Seeds seeds{"t = a * b + 0x1_f; where(t >= 1e-3, clamp(t, -1, .5), pow(c, 3)), -(a - b * c) / 2"};
  for (const auto& function : expression::functions) {
    if (function.name == "where") continue;  // It takes a comparison, as in the first seed.
    const std::string arguments = std::string("a, b, c").substr(0, (3 * function.arity) - 2);
    seeds.push_back(std::string(function.name) + "(" + arguments + ")");
  }
  return seeds;
}

void run_expression(std::string_view input) {
  using namespace expression;
  const Expression parsed =
      Expression::parse(input, std::array<std::string_view, 3>{"a", "b", "c"});
  std::array<double, expression::max_results> exact{};
  evaluate(parsed, std::array{1.5, -2.0, 0.0}, exact);
  std::array<std::array<float, block_size>, expression::max_results> blocks{};
  const std::array rows{blocks[0].data(), blocks[1].data(), blocks[2].data(), blocks[3].data()};
  evaluate_block(parsed, std::array<const float*, 3>{rows[0], rows[1], rows[2]}, rows, 37);
  const std::string code = emit_device_code(parsed, "Function");
  require(std::ranges::count(code, '{') == 2 && std::ranges::count(code, '}') == 2, code);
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
              "attention_factor": null, "truncate": false, "rope_theta": 10000})"};
}

void run_rope(std::string_view input) {
  for (const float value : rope_table(3, 16, default_rope_base, parse_rope_scaling(input))) {
    require(std::isfinite(value), "the table is not finite");
  }
}

}  // namespace

std::vector<Fuzzer> text_fuzzers() {
  return {{"expression", Syntax::bytes, expression_seeds, run_expression},
          {"signature", Syntax::bytes, signature_seeds, run_signature},
          {"rope", Syntax::json, rope_seeds, run_rope}};
}

}  // namespace opkiln::fuzz
