// sample.
#include <cmath>

#include "ops/sample/sample.hpp"

namespace opkiln::sample {
namespace {

Parameter per_row(const char* name, DTypeSet dtypes, bool optional, const char* doc) {
  return {.name = name, .shape = "batch", .dtypes = dtypes, .optional = optional, .doc = doc};
}

void use_engine_dtypes(const Workload& /*workload*/, Call& call) {
  for (const Role role : {seeds, offsets}) call.find_tensor(role)->dtype = DType::int64;
  for (const Role role : {temperature, top_p, min_p}) {
    if (call.has(role)) call.find_tensor(role)->dtype = DType::float32;
  }
}

void use_common_settings(const Call& host, std::uint64_t /*seed*/) {
  const auto fill = [&](Role role, double value) {
    if (!host.has(role)) return;
    const Tensor& tensor = host.tensor(role);
    for (std::int64_t row = 0; row < tensor.size(0); ++row) {
      const std::int64_t offset = row * tensor.stride(0) * size_of(tensor.dtype);
      store_element(static_cast<std::byte*>(tensor.data) + offset, tensor.dtype, value);
    }
  };
  fill(temperature, 0.7);
  fill(top_k, 50);
  fill(top_p, 0.9);
  fill(min_p, 0.05);
}

Op declare() {
  Op op{
      .name = "sample",
      .doc =
          "Draws a token from each row of logits, after temperature, top_k, top_p and min_p, in\n"
          "that order. A draw depends only on its row, settings, seed and offset; another back\n"
          "end or release may give another token. Ties go to the lower id. NaN counts as -inf,\n"
          "and a row with nothing else gives token 0. A setting that is NaN makes its row greedy.",
      .axes = {{"batch", true, "The rows."}, {"vocab", false, "The size of the vocabulary."}},
      .parameters =
          {{.name = "logits",
            .shape = "batch, vocab",
            .dtypes = floating_dtypes,
            .doc = "Unnormalised log-probabilities. The first +inf of a row always wins."},
           per_row("seeds", index_dtypes, false, "The key of each row's Philox stream."),
           per_row("offsets", index_dtypes, false,
                   "The place in that stream. Use another for each step, such as the position."),
           per_row("temperature", floating_dtypes, true,
                   "Divides the logits; 1 if left out. 0 or less is greedy."),
           per_row("top_k", index_dtypes, true,
                   "Keeps this many of the best tokens. 0 or less keeps all."),
           per_row("top_p", floating_dtypes, true,
                   "Keeps the fewest best tokens that hold this share of what top_k left, and "
                   "at least one."),
           per_row("min_p", floating_dtypes, true,
                   "Keeps the best token, and those at least this many times as likely.")},
      .results = {{.name = "tokens",
                   .shape = "batch",
                   .dtype = DType::int64,
                   .doc = "The id drawn for each row."}}};
  op.refine = [](Inference& inference) {
    const Tensor& rows = inference.call.tensor(logits);
    if (rows.size(0) > 0 && rows.size(1) == 0) {
      inference.call.op->refuse("logits has rows of 0 elements, expected at least 1 to draw from");
    }
  };
  op.cost = [](const Problem& problem) {
    return Cost{.flops = 5 * static_cast<double>(problem.tensor(logits).numel())};
  };
  // The result has one axis, so its columns are the batch.
  op.reference = [](const Problem&, const Call& host, std::size_t, std::int64_t,
                    std::span<const std::int64_t> rows, double* values) {
    for (const std::int64_t row : rows) *values++ = static_cast<double>(exact_token(host, row));
  };
  op.also_accepts = [](const Problem&, const Call& host, std::size_t, std::int64_t,
                       std::int64_t row, double token) {
    return std::abs(token) < 0x1p62 &&
           is_possible_token(host, row, static_cast<std::int64_t>(token));
  };
  op.complete_example = use_engine_dtypes;
  op.make_valid = use_common_settings;
  const auto workload = [&](const char* name, std::int64_t batch, std::int64_t vocab, DType dtype,
                            std::vector<std::string> passed) {
    op.workloads.push_back(
        {name, {{"batch", batch}, {"vocab", vocab}}, std::move(passed), {}, dtype});
  };
  workload("gpt2-top-k", 16, 50257, DType::float16, {"temperature", "top_k"});
  workload("llama-8b-temperature", 1, 128256, DType::bfloat16, {"temperature"});
  workload("llama-8b-top-p", 1, 128256, DType::float32, {"top_p"});
  workload("llama-8b-top-p-batch", 64, 128256, DType::float32, {"top_p"});
  workload("qwen3-all-filters", 64, 151936, DType::bfloat16,
           {"temperature", "top_k", "top_p", "min_p"});
  return op;
}

}  // namespace

void register_ops(Registry& registry) {
  const std::string name = registry.add_op(declare()).name;
  registry.add_provider(name, provide_cuda_kernels);
  registry.add_provider(name, provide_cpu_kernels);
}

}  // namespace opkiln::sample
