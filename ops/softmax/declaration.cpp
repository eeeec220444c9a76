// softmax.
#include <cmath>
#include <limits>

#include "core/reading.hpp"
#include "ops/softmax/softmax.hpp"

namespace opkiln::softmax {
namespace {

void reference(const Problem& problem, const Call& host, std::size_t /*result*/, std::int64_t row,
               std::span<const std::int64_t> columns, double* values) {
  const std::vector<double> x = read_row(host.tensor(x_slot), row);
  // A finite start keeps a row of only -inf from giving NaN.
  double peak = std::numeric_limits<double>::lowest();
  for (const double value : x) peak = std::fmax(peak, value);
  double sum = 0;
  for (const double value : x) sum += std::exp(value - peak);
  const double log_sum = sum == 0 ? 0 : std::log(sum);
  for (const std::int64_t column : columns) {
    const double log_probability = x[static_cast<std::size_t>(column)] - peak - log_sum;
    *values++ = wants_log(problem) ? log_probability : std::exp(log_probability);
  }
}

Cost cost(const Problem& problem) {
  return {.flops = 5 * static_cast<double>(problem.tensor(y_slot).numel())};
}

Workload workload(const char* name, std::int64_t rows, std::int64_t n, bool log = false) {
  return {.name = name, .axes = {{"rows", rows}, {"n", n}}, .settings = {{"log", log}}};
}

}  // namespace

void register_ops(Registry& registry) {
  registry.add_op(
      {.name = "softmax",
       .doc = "y = exp(x) / sum(exp(x)) over the last axis, or the logarithm of that.\n"
              "A row of only -inf has probability zero everywhere. A row with NaN or +inf is NaN.",
       .axes = {{"rows", true, "Any leading axes."}, {"n", false, "The width of a row."}},
       .parameters =
           {{.name = "x", .shape = "rows..., n", .dtypes = floating_dtypes, .doc = "The logits."},
            {.name = "log",
             .kind = ParameterKind::flag,
             .keyword_only = true,
             .default_value = false,
             .doc = "Whether to give log probabilities."}},
       .results = {{.name = "y",
                    .shape = "rows..., n",
                    .dtype_of = "x",
                    .may_be = {"x"},
                    .doc = "The probabilities, or their logarithms."}},
       .cost = cost,
       .reference = reference,
       .workloads = {workload("attention-scores", 16384, 4096), workload("qwen3-router", 8192, 128),
                     workload("llama-3-decode", 4, 128256), workload("llama-3-batch", 1024, 128256),
                     workload("qwen2-log-probabilities", 1024, 151936, true),
                     workload("gpt2-batch", 1024, 50257), workload("gemma3-batch", 256, 262208)}});
  registry.add_provider("softmax", provide_cuda_kernels);
  registry.add_provider("softmax", provide_cpu_kernels);
}

}  // namespace opkiln::softmax
