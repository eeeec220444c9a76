// merge_attention.
#include <algorithm>
#include <cmath>
#include <limits>

#include "core/collapse.hpp"
#include "core/reading.hpp"
#include "ops/attention_merge/merge.hpp"

namespace opkiln::attention_merge {
namespace {

constexpr double no_keys = -std::numeric_limits<double>::infinity();

double lse_at(const Call& host, Role side, std::int64_t row) {
  const Tensor& tensor = host.tensor(side);
  return read_offset(tensor, offset_at(tensor.shape, tensor.strides, row));
}

double merged_lse(const Call& host, std::int64_t row) {
  const double a = lse_at(host, lse_a, row);
  const double b = lse_at(host, lse_b, row);
  if (std::isnan(a) || std::isnan(b)) return a + b;
  const double peak = std::max(a, b);
  return std::isinf(peak) ? peak : peak + std::log1p(std::exp(std::min(a, b) - peak));
}

/// What one side adds to an element of the output.
double part_of(const Tensor& values, double own, double other, std::int64_t row,
               std::int64_t column) {
  if (own == no_keys) return 0;
  const double peak = std::max(own, other);
  const double share = std::exp(own - peak) / (std::exp(own - peak) + std::exp(other - peak));
  return share * read_at(values, row, column);
}

void reference(const Problem& /*problem*/, const Call& host, std::size_t result, std::int64_t row,
               std::span<const std::int64_t> columns, double* values) {
  if (result_slot(result) == slots[lse]) {
    const Tensor& model = host.tensor(lse_a);
    const std::int64_t first = model.rank() == 0 ? 0 : row * model.size(-1);
    for (const std::int64_t column : columns) *values++ = merged_lse(host, first + column);
    return;
  }
  const double a = lse_at(host, lse_a, row);
  const double b = lse_at(host, lse_b, row);
  for (const std::int64_t column : columns) {
    *values++ = part_of(host.tensor(out_a), a, b, row, column) +
                part_of(host.tensor(out_b), b, a, row, column);
  }
}

/// As the attention ops return it.
void widen_lse(const Workload& /*workload*/, Call& call) {
  for (const Role side : {lse_a, lse_b}) call.find_tensor(side)->dtype = DType::float32;
}

}  // namespace

void register_ops(Registry& registry) {
  Op op{.name = "merge_attention",
        .doc =
            "Attention over the union of two disjoint sets of keys, from attention over each.\n"
            "Where a side's lse is -inf it saw no key, and its output may hold anything.\n"
            "out=(out_a, lse_a) works in place.",
        .axes = {{"rows", true, "Any leading axes, such as tokens and heads."},
                 {"dv", false, "The width of a value."}},
        .parameters = {{.name = "out_a",
                        .shape = "rows..., dv",
                        .dtypes = floating_dtypes,
                        .doc = "The output of attention over the first set."},
                       {.name = "lse_a",
                        .shape = "rows...",
                        .dtypes = floating_dtypes,
                        .doc = "Its natural log-sum-exp."},
                       {.name = "out_b",
                        .shape = "rows..., dv",
                        .dtype_of = "out_a",
                        .doc = "The output of attention over the second set."},
                       {.name = "lse_b",
                        .shape = "rows...",
                        .dtypes = floating_dtypes,
                        .doc = "Its natural log-sum-exp."}},
        .results = {{.name = "output",
                     .shape = "rows..., dv",
                     .dtype_of = "out_a",
                     .may_be = {"out_a", "out_b"},
                     .doc = "Zeros where neither side saw a key."},
                    {.name = "lse",
                     .shape = "rows...",
                     .may_be = {"lse_a", "lse_b"},
                     .doc = "log(exp(lse_a) + exp(lse_b))."}}};
  op.cost = [](const Problem& problem) {
    return Cost{.flops = 3 * static_cast<double>(problem.tensor(out_a).numel())};
  };
  op.reference = reference;
  op.complete_example = widen_lse;
  const auto workload = [&](const char* name, std::int64_t tokens, std::int64_t heads,
                            std::int64_t dv) {
    op.workloads.push_back({name, {{"rows", tokens * heads}, {"dv", dv}}});
  };
  workload("llama-8b-decode", 64, 32, 128);
  workload("llama-8b-prefill", 4096, 32, 128);
  workload("llama-1b-prefill", 4096, 32, 64);
  workload("deepseek-v3-decode", 64, 128, 512);
  const std::string name = registry.add_op(std::move(op)).name;
  registry.add_provider(name, provide_cuda_kernels);
  registry.add_provider(name, provide_cpu_kernels);
}

}  // namespace opkiln::attention_merge
