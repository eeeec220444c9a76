// Adds ops to the registry that between them use every kind of parameter and result.
#include <algorithm>

#include "opkiln/problem.hpp"
#include "opkiln/registry.hpp"

namespace {

using namespace opkiln;
using enum ParameterKind;

Op sample(const std::string& name, const std::vector<Parameter>& keywords) {
  Op op{.name = name,
        .doc = "A sample.",
        .axes = {{.name = "n", .dynamic = true}},
        .parameters = {{.name = "x", .shape = "n", .dtypes = floating_dtypes}},
        .results = {{.name = "y", .shape = "n", .dtype_of = "x"}},
        .cost = [](const Problem&) { return Cost(); }};
  for (const Parameter& keyword : keywords) op.parameters.emplace_back(keyword).keyword_only = true;
  return op;
}

[[maybe_unused]] const bool added = [] {
  Op fused =
      sample("sample_fused",
             {{.name = "epilogue", .kind = text, .default_value = std::string_view(R"(a "b" \c)")},
              {.name = "operands", .kind = operands, .optional = true},
              {.name = "out_dtype", .kind = dtype, .optional = true},
              {.name = "sum_dtype", .kind = dtype, .default_value = DType::float32},
              {.name = "activation", .kind = text, .optional = true, .choices = {"relu", "silu"}}});
  fused.variable_results = true;
  fused.refine = [](Inference&) {};
  registry().add_op(fused);

  Op flagged = sample(
      "sample_flagged",
      {{.name = "top_k", .kind = integer, .minimum = 1},
       {.name = "scale", .kind = tensor_or_number, .dtypes = floating_dtypes, .default_value = 1.0},
       {.name = "cap", .kind = number, .default_value = std::numeric_limits<double>::infinity()},
       {.name = "return_lse", .kind = flag, .default_value = false}});
  flagged.results.push_back({.name = "lse", .shape = "n", .only_if = "return_lse"});
  registry().add_op(flagged);

  Op in_place = sample("sample_in_place", {});
  in_place.parameters[0].mutated = true;
  in_place.results.clear();
  registry().add_op(in_place);
  return true;
}();

}  // namespace
