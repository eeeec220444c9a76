// What moe.op cannot say in text.
#include <algorithm>
#include <numeric>
#include <random>

#include "core/collapse.hpp"
#include "core/fail.hpp"
#include "core/reading.hpp"
#include "ops/moe/steps.hpp"

namespace opkiln::moe {
namespace {

using matmul::block_scales;
using matmul::check_scales;
using matmul::ExactRow;
using matmul::refuse_presence;

constexpr DType fp8 = DType::float8_e4m3fn;

/// Checks a layer whose weight has the values `shape`, and gives its counts of scales along the
/// last two axes.
std::array<std::int64_t, 2> check_layer(const Call& call, const Layer& layer,
                                        const Extents& shape) {
  const auto& [format, values, scales, zeros, transposed] = layer.weight;
  if (is_packed(format)) {
    if (static_cast<bool>(zeros) != (format == matmul::Format::int4)) {
      refuse_presence(call, zeros, "both weights have zeros or neither has");
    }
    matmul::check_packed(call, layer.weight, shape, layer.gain);
  } else {
    for (const TensorArgument given : {zeros, layer.gain}) {
      if (given) refuse_presence(call, given, "the weights are not 4-bit codes");
    }
    // Two axes could be the experts and the rows, or blocks that all experts share.
    if (scales && scales->rank() == 2 && scales->numel() > 1) {
      call.op->refuse(fmt::format(
          "{} has shape {}, expected one scale, [experts] or 3 axes: [experts, rows, columns]",
          call.slot_name(scales.slot), to_string(scales->shape)));
    }
    check_scales(call, scales, values, true);
  }
  if (layer.bias && layer.bias->shape != leading(shape)) {
    call.op->refuse(fmt::format("{} has shape {}, expected {}", call.slot_name(layer.bias.slot),
                                to_string(layer.bias->shape), to_string(leading(shape))));
  }
  if (!scales) return {1, 1};
  if (scales->dtype == fp8 && format != matmul::Format::fp4) {
    call.op->refuse(fmt::format("{} has dtype float8_e4m3fn, which only fp4 weights take",
                                call.slot_name(scales.slot)));
  }
  const Tensor view = matmul::scales_view(*scales, shape.size());
  return {view.size(-2), view.size(-1)};
}

/// The shape of w_gate_up's values, which for packed codes only the scales can tell.
Extents gate_up_shape(const Call& given, const CallView& call) {
  const bool packed = call.w_gate_up->dtype == DType::uint8;
  const auto check_rank = [&](TensorArgument tensor, std::size_t rank, std::string_view axes) {
    if (!tensor) refuse_presence(given, tensor, "the weights are 4-bit codes");
    if (tensor->rank() == rank) return;
    given.op->refuse(fmt::format("{} has shape {}, expected {} axes: [experts, {}]",
                                 given.slot_name(tensor.slot), to_string(tensor->shape), rank,
                                 axes));
  };
  if (!packed) {
    check_rank(call.w_gate_up, 3, "features, hidden");
    check_rank(call.w_down, 3, "hidden, ffn");
    return call.w_gate_up->shape;
  }
  check_rank(call.w_gate_up, 4, "slabs, bricks, bytes");
  check_rank(call.gate_up_scale, 3, "features, groups");
  check_rank(call.down_scale, 3, "hidden, groups");
  return {call.w_gate_up->size(0), call.gate_up_scale->size(1), call.hidden};
}

}  // namespace

void refine_grouped(Inference& inference) {
  const CallView call(inference);
  if (call.bounds != call.groups + 1) {
    inference.call.op->refuse(
        fmt::format("offsets has {} entries, expected {}: one more than b has groups", call.bounds,
                    call.groups + 1));
  }
  check_scales(inference.call, call.a_scale, call.a, false);
  check_scales(inference.call, call.b_scale, call.b, true, true);
  if (call.a_scale) inference.results[0].dtype = DType::bfloat16;
}

void refine_layer(Inference& inference) {
  const Op& op = *inference.call.op;
  const CallView call(inference);
  const DType dtype = call.w_gate_up->dtype;
  if (call.a->dtype == fp8 && dtype != fp8) {
    op.refuse(
        fmt::format("w_gate_up has dtype {}, expected float8_e4m3fn as x has", to_string(dtype)));
  }
  if (dtype != call.a->dtype && floating_dtypes.contains(dtype)) {
    op.refuse(fmt::format("w_gate_up has dtype {}, expected {} as x has, float8_e4m3fn or uint8",
                          to_string(dtype), to_string(call.a->dtype)));
  }
  const Extents shape = gate_up_shape(inference.call, call);
  const std::int64_t halves = call.gated ? 2 : 1;
  const std::int64_t ffn = dtype == DType::uint8 ? shape[1] / halves : call.ffn;
  if (dtype == DType::uint8 && shape[1] % halves != 0) {
    op.refuse(fmt::format(
        "gate_up_scale has {} rows for each expert, expected an even number for gated", shape[1]));
  }
  if (shape[1] != halves * ffn) {
    op.refuse(fmt::format("w_gate_up has {} rows for each expert, expected {}: {}w_down's width",
                          shape[1], halves * ffn, call.gated ? "twice " : ""));
  }
  // Picks are counted in 32 bits, with room for a last partial step.
  if (constexpr std::int64_t most = 1 << 30; call.ids->numel() > most) {
    op.refuse(fmt::format("ids has {} elements, expected at most {}", call.ids->numel(), most));
  }
  check_scales(inference.call, call.x_scale, call.a, false);
  if (call.x_scale) inference.results[0].dtype = DType::bfloat16;
  const auto layers = Layer::both_of(call);
  const auto first = check_layer(inference.call, layers[0], shape);
  const auto second = check_layer(inference.call, layers[1], {shape[0], call.hidden, ffn});
  for (const auto& [axis, size] :
       std::initializer_list<std::pair<const char*, std::int64_t>>{{"experts", shape[0]},
                                                                   {"features", shape[1]},
                                                                   {"ffn", ffn},
                                                                   {"feature_blocks", first[0]},
                                                                   {"input_blocks", first[1]},
                                                                   {"output_blocks", second[0]},
                                                                   {"ffn_blocks", second[1]}}) {
    inference.axes[op.axis_of(axis)] = {size};
  }
  if (inference.details) return;
  const auto parse = [&](std::string_view activation, bool gated, const Layer& layer) {
    return matmul::LayerEpilogue{activation, gated, layer.gain, layer.bias, {}, Variation::full}
        .parse(op);
  };
  inference.details = std::make_shared<Epilogues>(
      Epilogues{parse(call.activation, call.gated, layers[0]), parse("", false, layers[1]),
                parse(call.activation, call.gated, {})});
}

/// Assumes rows spread evenly over the groups. A group with no rows never has its weights read.
Cost cost(const Problem& problem) {
  Cost total;
  for (const Slot slot : problem.call().tensor_slots()) {
    const Tensor& tensor = problem.tensor(slot);
    total.bytes += static_cast<double>(tensor.numel() * size_of(tensor.dtype));
  }
  for (const Steps steps(problem); const GroupedProduct& product : steps.products) {
    const auto weights = static_cast<double>(product.b_rows() * product.k);
    total.flops += 2 * static_cast<double>(product.m) * weights;
    total.bytes -= weights * (is_packed(product.b.format) ? 0.5 : size_of(product.b.dtype)) *
                   static_cast<double>(std::max<std::int64_t>(product.groups() - product.m, 0));
    total.matrix_units = product.a.dtype != DType::float32;
  }
  return total;
}

Tolerance tolerance(const Problem& problem) {
  const CallView call(problem);
  if (!call.ids) return call.a_scale ? Tolerance{0.5} : Tolerance{};
  // A kernel may also round a 4-bit weight.
  if (call.w_down->dtype != fp8) return {.slack = call.down_scale ? 8.0 : 4.0};
  // Activations are quantised to fp8 twice.
  return {.slack = 4,
          .noise = 0.045,
          .noise_spread = matmul::noise_spread(std::min(call.ffn, 2 * call.hidden))};
}

void exact_grouped(const Problem& problem, const Call& host, std::int64_t row,
                   std::span<const std::int64_t> columns, ExactValues& exact) {
  const CallView call({problem, host});
  const Steps steps(problem);
  // A row belongs to the group before the first offset that is past it.
  std::int64_t end = 0;
  while (end <= call.groups && read_at(*call.offsets, 0, end) <= static_cast<double>(row)) ++end;
  const bool has_group = end > 0 && end <= call.groups;
  const ExactRow sums{host, steps.products[0], end - 1, row};
  for (const std::int64_t column : columns) {
    exact.set(call.c.slot, (row * call.n) + column, has_group ? sums.at(column)[0] : 0);
  }
}

void exact_layer(const Problem& problem, const Call& host, std::int64_t row,
                 std::span<const std::int64_t> columns, ExactValues& exact) {
  const CallView call({problem, host});
  const Steps steps(problem);
  std::vector<double> sums(columns.size());
  for (std::int64_t pick = 0; pick < call.top_k; ++pick) {
    const double id = read_at(*call.ids, row, pick) - static_cast<double>(call.first_expert);
    if (id < 0 || id >= static_cast<double>(call.experts)) continue;
    const ExactRow gate_up{host, steps.products[0], static_cast<std::int64_t>(id), row};
    ExactRow down{host, steps.products[1], gate_up.entry, row, {}};
    for (std::int64_t j = 0; j < call.ffn; ++j) down.a.push_back(gate_up.at(j)[0]);
    const double weight = read_at(*call.weights, row, pick);
    for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += weight * down.at(columns[i])[0];
  }
  for (std::size_t i = 0; i < sums.size(); ++i) {
    exact.set(call.y.slot, (row * call.hidden) + columns[i], sums[i]);
  }
}

/// Each row goes to a group at random.
void make_offsets(const Call& host, std::uint64_t seed) {
  const CallView call(host);
  std::mt19937_64 random(seed);
  std::vector<double> counts(static_cast<std::size_t>(call.b->size(0)));
  for (std::int64_t row = 0; row < call.a->size(0) && !counts.empty(); ++row) {
    ++counts[random() % counts.size()];
  }
  double total = 0;
  std::int64_t index = 0;
  write_element(*call.offsets, index, total);
  for (const double count : counts) write_element(*call.offsets, ++index, total += count);
}

/// Lays out an example's weights as torch.nn.Linear does, and adds its offsets and scales.
void complete_grouped(const Workload& /*workload*/, Call& example) {
  const CallView call(example);
  const Tensor weight = Tensor::fake(call.b->transposed().shape, call.a->dtype);
  example.set("b", weight.transposed());
  example.set("offsets", Tensor::fake({weight.size(0) + 1}, DType::int32));
  if (weight.dtype != fp8) return;
  example.set("a_scale", block_scales(*call.a, 1))
      .set("b_scale", block_scales(weight).transposed());
}

/// Gives an example's w_gate_up its features, and quantised tensors their scales. The workload's
/// layout names a 4-bit format.
void complete_layer(const Workload& workload, Call& example) {
  const CallView call(example);
  const Tensor down = *call.w_down;
  const Extents gate_up{down.size(0), (call.gated ? 2 : 1) * down.size(2), down.size(1)};
  if (call.gate_up_bias) {
    example.set("gate_up_bias", Tensor::fake(leading(gate_up), call.gate_up_bias->dtype));
  }
  if (call.a->dtype == fp8) example.set("x_scale", block_scales(*call.a, 1));
  const bool is_int4 = workload.layout == "int4";
  const bool is_nvfp4 = workload.layout == "nvfp4";
  const DType half = call.a->dtype;
  const auto layers = Layer::both_of(call);
  for (std::size_t i = 0; i < layers.size(); ++i) {
    const auto set = [&](TensorArgument given, const Extents& shape, DType dtype) {
      example.inputs[given.slot] = Tensor::fake(shape, dtype);
    };
    const matmul::Weight& weight = layers[i].weight;
    const Extents& shape = i == 0 ? gate_up : down.shape;
    if (workload.layout.empty()) {
      set(weight.values, shape, down.dtype);
      if (down.dtype == fp8) example.inputs[weight.scales.slot] = block_scales(*weight.values);
      continue;
    }
    const std::int64_t group = std::gcd(shape[2], is_int4 ? 128 : (is_nvfp4 ? 16 : 32));
    const Extents groups{shape[0], shape[1], shape[2] / group};
    set(weight.values, matmul::packed_shape(shape), DType::uint8);
    set(weight.scales, groups, is_int4 ? half : (is_nvfp4 ? fp8 : DType::float8_e8m0fnu));
    if (is_int4) set(weight.zeros, groups, half);
    if (is_nvfp4) set(layers[i].gain, {shape[0], 1}, DType::float32);
  }
}

}  // namespace opkiln::moe
