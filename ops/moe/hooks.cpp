// What moe.op cannot say in text.
#include <algorithm>
#include <cmath>
#include <random>

#include "core/fail.hpp"
#include "core/reading.hpp"
#include "ops/moe/steps.hpp"

namespace opkiln::moe {
namespace {

using matmul::block_scales;
using matmul::ExactRow;

constexpr DType fp8 = DType::float8_e4m3fn;

void check_scales(const Call& call, TensorArgument scales, TensorArgument input) {
  if (static_cast<bool>(scales) != (input->dtype == fp8)) {
    call.op->refuse(fmt::format("{} is {}, expected {} since {} has dtype {}",
                                call.slot_name(scales.slot), scales ? "given" : "missing",
                                scales ? "none" : "a tensor", call.slot_name(input.slot),
                                to_string(input->dtype)));
  }
  if (scales) matmul::check_scales(call, scales.slot, input.slot, 2);
}

}  // namespace

void refine_grouped(Inference& inference) {
  const CallView call(inference);
  if (call.bounds != call.groups + 1) {
    inference.call.op->refuse(
        fmt::format("offsets has {} entries, expected {}: one more than b has groups", call.bounds,
                    call.groups + 1));
  }
  check_scales(inference.call, call.a_scale, call.a);
  check_scales(inference.call, call.b_scale, call.b);
  if (call.a_scale) inference.results[0].dtype = DType::bfloat16;
}

void refine_layer(Inference& inference) {
  const Op& op = *inference.call.op;
  const CallView call(inference);
  if (const DType dtype = call.w_gate_up->dtype; dtype != call.a->dtype && dtype != fp8) {
    op.refuse(fmt::format("w_gate_up has dtype {}, expected {} as x has, or float8_e4m3fn",
                          to_string(dtype), to_string(call.a->dtype)));
  }
  if (call.features != 2 * call.ffn) {
    op.refuse(
        fmt::format("w_gate_up has {} rows for each expert, expected {}: twice w_down's width",
                    call.features, 2 * call.ffn));
  }
  // Picks are counted in 32 bits, with room for a last partial step.
  if (constexpr std::int64_t most = 1 << 30; call.ids->numel() > most) {
    op.refuse(fmt::format("ids has {} elements, expected at most {}", call.ids->numel(), most));
  }
  check_scales(inference.call, call.gate_up_scale, call.w_gate_up);
  check_scales(inference.call, call.down_scale, call.w_down);
  if (inference.details) return;
  constexpr std::array<std::string_view, 2> names{"gate", "up"};
  inference.details = std::make_shared<matmul::Epilogue>(matmul::Epilogue{
      expression::Expression::parse(fmt::format("{}(gate) * up", call.activation), names), {}, 2});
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
    total.bytes -= weights * static_cast<double>(size_of(product.b.dtype)) *
                   static_cast<double>(std::max<std::int64_t>(product.groups() - product.m, 0));
    total.matrix_units = product.b.dtype != DType::float32;
  }
  return total;
}

Tolerance tolerance(const Problem& problem) {
  const CallView call(problem);
  if (!call.ids) return call.a_scale ? Tolerance{0.5} : Tolerance{};
  if (!call.down_scale) return {.slack = 4};
  // Activations are quantised to fp8 twice. A row's error varies more if its sums have few terms.
  const auto terms =
      static_cast<double>(std::max<std::int64_t>(std::min(call.ffn, 2 * call.hidden), 1));
  return {.slack = 4, .noise = 0.045, .noise_spread = (10 / std::sqrt(terms)) + (60 / terms)};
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

/// Gives an example's w_gate_up its 2 * ffn features, and adds scales for float8.
void complete_layer(const Workload& /*workload*/, Call& example) {
  const Tensor down = *CallView(example).w_down;
  const Tensor gate_up = Tensor::fake({down.size(0), 2 * down.size(2), down.size(1)}, down.dtype);
  example.set("w_gate_up", gate_up);
  if (down.dtype != fp8) return;
  example.set("gate_up_scale", block_scales(gate_up)).set("down_scale", block_scales(down));
}

}  // namespace opkiln::moe
