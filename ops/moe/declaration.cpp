// grouped_matmul, and moe, which is two of them between a sort and a weighted sum.
#include <algorithm>
#include <cmath>
#include <random>

#include "core/arithmetic.hpp"
#include "core/collapse.hpp"
#include "core/fail.hpp"
#include "core/reading.hpp"
#include "ops/moe/steps.hpp"

namespace opkiln::moe {
namespace {

using namespace std::string_view_literals;

constexpr DType fp8 = DType::float8_e4m3fn;
constexpr DTypeSet input_dtypes{DType::bfloat16, DType::float16, DType::float32, fp8};
/// Picks are counted in 32 bits, with room for a last partial step.
constexpr std::int64_t max_picks = std::int64_t{1} << 30;

void check_scale(const Call& call, Slot slot, Slot input_slot) {
  const Tensor& input = call.tensor(input_slot);
  const Tensor* scale = call.find_tensor(slot);
  if ((scale != nullptr) != (input.dtype == fp8)) {
    call.op->refuse(fmt::format("{} is {}, expected {} since {} has dtype {}", call.slot_name(slot),
                                scale != nullptr ? "given" : "missing",
                                scale != nullptr ? "none" : "a tensor", call.slot_name(input_slot),
                                to_string(input.dtype)));
  }
  if (scale == nullptr) return;
  const auto fits = [&](int axis) {
    const std::int64_t count = scale->size(axis);
    return count == 1 || count == input.size(axis) ||
           (axis > -3 && count == ceil_div(input.size(axis), scale_block));
  };
  if (scale->rank() > input.rank() || !fits(-1) || !fits(-2) || (scale->rank() == 3 && !fits(-3))) {
    call.op->refuse(fmt::format(
        "{} has shape {}, expected along each axis of {} {} one scale, one for each element or, "
        "along the last two, one for each {}",
        call.slot_name(slot), to_string(scale->shape), call.slot_name(input_slot),
        to_string(input.shape), scale_block));
  }
}

void refine_grouped(Inference& inference) {
  namespace slots = grouped_slots;
  const Call& call = inference.call;
  const std::int64_t groups = call.tensor(slots::b).size(0);
  if (const std::int64_t count = call.tensor(slots::offsets).size(0); count != groups + 1) {
    call.op->refuse(fmt::format("offsets has {} entries, expected {}: one more than b has groups",
                                count, groups + 1));
  }
  check_scale(call, slots::a_scale, slots::a);
  check_scale(call, slots::b_scale, slots::b);
  if (call.has(slots::a_scale)) inference.results[0].dtype = DType::bfloat16;
}

void refine_layer(Inference& inference) {
  namespace slots = layer_slots;
  const Call& call = inference.call;
  const Tensor& gate_up = call.tensor(slots::gate_up);
  const DType dtype = call.tensor(slots::x).dtype;
  if (gate_up.dtype != dtype && gate_up.dtype != fp8) {
    call.op->refuse(fmt::format("w_gate_up has dtype {}, expected {} as x has, or float8_e4m3fn",
                                to_string(gate_up.dtype), to_string(dtype)));
  }
  if (const std::int64_t ffn = call.tensor(slots::down).size(2); gate_up.size(1) != 2 * ffn) {
    call.op->refuse(
        fmt::format("w_gate_up has {} rows for each expert, expected {}: twice w_down's width",
                    gate_up.size(1), 2 * ffn));
  }
  if (const std::int64_t picks = call.tensor(slots::ids).numel(); picks > max_picks) {
    call.op->refuse(fmt::format("ids has {} elements, expected at most {}", picks, max_picks));
  }
  check_scale(call, slots::gate_up_scale, slots::gate_up);
  check_scale(call, slots::down_scale, slots::down);
  if (inference.details) return;
  constexpr std::array names{"gate"sv, "up"sv};
  inference.details = std::make_shared<matmul::Epilogue>(matmul::Epilogue{
      expression::Expression::parse(
          fmt::format("{}(gate) * up", call.get<std::string_view>(slots::activation)), names),
      {},
      2});
}

/// With the rows spread evenly over the groups. Those of b that get none are never read.
Cost cost_of(const Problem& problem) {
  const Steps steps(problem);
  Cost cost;
  for (const Slot slot : problem.call().tensor_slots()) {
    const Tensor& tensor = problem.tensor(slot);
    cost.bytes += static_cast<double>(tensor.numel() * size_of(tensor.dtype));
  }
  for (const GroupedProduct& product : steps.products) {
    const auto weights = static_cast<double>(product.b_rows() * product.k);
    cost.flops += 2 * static_cast<double>(product.m) * weights;
    cost.bytes -= weights * static_cast<double>(size_of(product.b.dtype)) *
                  static_cast<double>(std::max<std::int64_t>(product.groups() - product.m, 0));
    cost.matrix_units = product.b.dtype != DType::float32;
  }
  return cost;
}

Tolerance layer_tolerance(const Problem& problem) {
  if (!problem.call().has(layer_slots::down_scale)) return {.slack = 4};
  // Twice through fp8. The error of a row varies more, the fewer terms its sums have.
  const Tensor& down = problem.tensor(layer_slots::down);
  const auto terms =
      static_cast<double>(std::max<std::int64_t>(std::min(down.size(2), 2 * down.size(1)), 1));
  return {.slack = 4, .noise = 0.045, .noise_spread = (10 / std::sqrt(terms)) + (60 / terms)};
}

void store(const Tensor& tensor, std::int64_t index, double value) {
  const std::int64_t offset = offset_at(tensor.shape, tensor.strides, index);
  store_element(static_cast<std::byte*>(tensor.data) + (offset * size_of(tensor.dtype)),
                tensor.dtype, value);
}

void make_offsets(const Call& host, std::uint64_t seed) {
  const Tensor& offsets = host.tensor(grouped_slots::offsets);
  std::mt19937_64 random(seed);
  std::vector<double> counts(static_cast<std::size_t>(offsets.size(0) - 1));
  for (std::int64_t row = 0; row < host.tensor(grouped_slots::a).size(0) && !counts.empty();
       ++row) {
    ++counts[random() % counts.size()];
  }
  double total = 0;
  std::int64_t index = 0;
  store(offsets, index, total);
  for (const double count : counts) store(offsets, ++index, total += count);
}

/// Also makes x small enough that float16 holds the results.
void make_routing(const Call& host, std::uint64_t seed) {
  const Tensor& x = host.tensor(layer_slots::x);
  const Tensor& ids = host.tensor(layer_slots::ids);
  const auto experts = static_cast<std::uint64_t>(host.tensor(layer_slots::down).size(0));
  const auto first = static_cast<double>(host.get<std::int64_t>(layer_slots::first_expert));
  std::mt19937_64 random(seed);
  for (std::int64_t pick = 0; pick < ids.numel(); ++pick) {
    store(ids, pick, experts == 0 ? -1 : first + static_cast<double>(random() % experts));
  }
  std::normal_distribution draw(0.0, 1 / std::sqrt(static_cast<double>(x.size(1) + 1)));
  for (std::int64_t index = 0; index < x.numel(); ++index) store(x, index, draw(random));
}

Parameter scale(const char* name, const char* shape, const char* doc) {
  return {.name = name, .shape = shape, .dtypes = {DType::float32}, .optional = true, .doc = doc};
}

Tensor block_scales(const Tensor& weight) {
  return Tensor::fake({weight.size(0), ceil_div(weight.size(1), scale_block),
                       ceil_div(weight.size(2), scale_block)},
                      DType::float32);
}

/// Weights lie as torch.nn.Linear keeps them.
void complete_grouped(const Workload& workload, Call& call) {
  const Tensor a = call.tensor(grouped_slots::a);
  const Tensor weight = Tensor::fake(call.tensor(grouped_slots::b).transposed().shape, a.dtype);
  call.set("b", weight.transposed());
  call.set("offsets", Tensor::fake({weight.size(0) + 1}, DType::int32));
  if (workload.dtype != fp8) return;
  call.set("a_scale", Tensor::fake({a.size(0), ceil_div(a.size(1), scale_block)}, DType::float32));
  call.set("b_scale", block_scales(weight).transposed());
}

void complete_layer(const Workload& workload, Call& call) {
  const Extents shape = call.tensor(layer_slots::down).shape;
  const bool scaled = workload.name.ends_with("fp8");
  const DType dtype = scaled ? fp8 : workload.dtype;
  const Tensor gate_up = Tensor::fake({shape[0], 2 * shape[2], shape[1]}, dtype);
  const Tensor down = Tensor::fake(shape, dtype);
  call.set("w_gate_up", gate_up).set("w_down", down);
  call.set("weights", Tensor::fake(call.tensor(layer_slots::ids).shape, DType::float32));
  if (scaled)
    call.set("gate_up_scale", block_scales(gate_up)).set("down_scale", block_scales(down));
}

Op declare_grouped() {
  const auto workload = [](const char* name, std::int64_t m, std::int64_t groups, std::int64_t n,
                           std::int64_t k, DType dtype = DType::bfloat16) {
    return Workload{.name = name,
                    .axes = {{"m", m}, {"groups", groups}, {"bounds", 0}, {"n", n}, {"k", k}},
                    .dtype = dtype};
  };
  return {.name = "grouped_matmul",
          .doc =
              "Rows offsets[g]:offsets[g + 1] of a, times b[g]. Rows in no group are zero.\n"
              "Offsets are read on the device. Each is held between the one before it and m.\n"
              "float8_e4m3fn inputs need scales, and give bfloat16. Along each axis there is one\n"
              "scale, one for each element, or one for each 128.",
          .axes = {{"m", true, "Rows."},
                   {"groups", false, "Matrices in b."},
                   {"bounds", false, "groups + 1."},
                   {"n", false, "Columns."},
                   {"k", false, "The axis that is summed over."},
                   {"scale_m", true, "Scales along m.", "m"},
                   {"a_scale_k", false, "Scales of a along k."},
                   {"scale_groups", false, "groups, or 1 or no axis for the same scales in each."},
                   {"b_scale_k", false, "Scales of b along k."},
                   {"scale_n", false, "Scales along n."}},
          .parameters = {{.name = "a",
                          .shape = "m, k",
                          .dtypes = input_dtypes,
                          .doc = "The rows, sorted by group."},
                         {.name = "b",
                          .shape = "groups, k, n",
                          .dtype_of = "a",
                          .doc = "A matrix for each group."},
                         {.name = "offsets",
                          .shape = "bounds",
                          .dtypes = index_dtypes,
                          .doc = "Where each group starts, then where the last ends."},
                         scale("a_scale", "scale_m, a_scale_k", "Multiplies a."),
                         scale("b_scale", "scale_groups..., b_scale_k, scale_n", "Multiplies b.")},
          .results = {{.name = "c",
                       .shape = "m, n",
                       .dtype_of = "a",
                       .doc = "The products. A float8 a gives bfloat16 instead of its own dtype."}},
          .token_axis = "m",
          .refine = refine_grouped,
          .cost = cost_of,
          .reference = grouped_reference,
          .tolerance =
              [](const Problem& problem) {
                return problem.call().has(grouped_slots::a_scale) ? Tolerance{0.5} : Tolerance{};
              },
          .workloads = {workload("small", 300, 6, 256, 256),
                        workload("qwen3-30b-gate-up-decode", 512, 128, 1536, 2048),
                        workload("qwen3-30b-gate-up-prefill", 32768, 128, 1536, 2048),
                        workload("deepseek-v3-down-fp8", 4096, 32, 7168, 2048, fp8)},
          .complete_example = complete_grouped,
          .make_valid = make_offsets};
}

Op declare_layer() {
  const auto workload = [](const char* name, std::int64_t tokens, std::int64_t top_k,
                           std::int64_t experts, std::int64_t hidden, std::int64_t ffn) {
    return Workload{.name = name,
                    .axes = {{"tokens", tokens},
                             {"top_k", top_k},
                             {"experts", experts},
                             {"hidden", hidden},
                             {"features", 0},
                             {"ffn", ffn}}};
  };
  return {
      .name = "moe",
      .doc =
          "A layer of gated experts: for each token, the sum over its picks, in their order, of\n"
          "weight * down(activation(gate(x)) * up(x)). The routing is read on the device.\n"
          "Each product's result may be rounded to the dtype of x. float8_e4m3fn weights need\n"
          "scales, and each product's input may then be quantised in blocks of 1 x 128.",
      .axes = {{"tokens", true, "Rows."},
               {"top_k", false, "The picks of each token."},
               {"experts", false, "The experts that this call holds."},
               {"hidden", false, "The width of x."},
               {"features", false, "2 * ffn."},
               {"ffn", false, "The width inside an expert."},
               {"feature_blocks", false, "Scales along features."},
               {"ffn_blocks", false, "Scales along ffn."},
               {"input_blocks", false, "Scales of w_gate_up along hidden."},
               {"output_blocks", false, "Scales of w_down along hidden."}},
      .parameters =
          {{.name = "x", .shape = "tokens, hidden", .dtypes = floating_dtypes, .doc = "The rows."},
           {.name = "w_gate_up",
            .shape = "experts, features, hidden",
            .dtypes = input_dtypes,
            .doc = "[gate; up] of each expert, in the dtype of x or in float8_e4m3fn."},
           {.name = "w_down",
            .shape = "experts, hidden, ffn",
            .dtype_of = "w_gate_up",
            .doc = "The last weight of each expert."},
           {.name = "ids",
            .shape = "tokens, top_k",
            .dtypes = index_dtypes,
            .doc = "The picked experts. One that is not held here, such as -1, adds nothing."},
           {.name = "weights",
            .shape = "tokens, top_k",
            .dtypes = floating_dtypes,
            .doc = "The weight of each pick."},
           scale("gate_up_scale", "experts, feature_blocks, input_blocks",
                 "Multiplies w_gate_up, usually in blocks of 128 x 128."),
           scale("down_scale", "experts, output_blocks, ffn_blocks", "The same for w_down."),
           {.name = "activation",
            .kind = ParameterKind::text,
            .keyword_only = true,
            .default_value = "silu"sv,
            .choices = {"relu", "silu", "gelu", "gelu_tanh"},
            .doc = "Applied to the gate."},
           {.name = "first_expert",
            .kind = ParameterKind::integer,
            .keyword_only = true,
            .default_value = std::int64_t{0},
            .minimum = 0,
            .doc = "The id of the first expert here, for a shard of them."},
           {.name = "constant_weight",
            .kind = ParameterKind::flag,
            .keyword_only = true,
            .default_value = false,
            .doc = "The promise that linear takes. No weight is read before the routing is known, "
                   "so the speed is the same without it."}},
      .results = {{.name = "y", .shape = "tokens, hidden", .dtype_of = "x", .doc = "The sums."}},
      .refine = refine_layer,
      .cost = cost_of,
      .reference = layer_reference,
      .tolerance = layer_tolerance,
      .workloads = {workload("small", 100, 2, 6, 256, 128),
                    workload("qwen3-30b-one-token", 1, 8, 128, 2048, 768),
                    workload("qwen3-30b-decode", 32, 8, 128, 2048, 768),
                    workload("qwen3-30b-prefill", 4096, 8, 128, 2048, 768),
                    workload("deepseek-v3-shard-fp8", 512, 8, 32, 7168, 2048)},
      .complete_example = complete_layer,
      .make_valid = make_routing};
}

}  // namespace

void register_ops(Registry& registry) {
  for (Op op : {declare_grouped(), declare_layer()}) {
    const std::string name = registry.add_op(std::move(op)).name;
    registry.add_provider(name, provide_hopper_kernels);
    registry.add_provider(name, provide_general_kernel);
    registry.add_provider(name, provide_cpu_kernels);
  }
}

}  // namespace opkiln::moe
