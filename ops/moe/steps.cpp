#include "ops/moe/steps.hpp"

#include <algorithm>
#include <array>

#include "core/arithmetic.hpp"
#include "core/fork.hpp"
#include "core/reading.hpp"

namespace opkiln::moe {
namespace {

using matmul::Input;

const matmul::Epilogue& plain_epilogue() {
  return made_once([] {
    constexpr std::array<std::string_view, 1> names{"acc"};
    return matmul::Epilogue{expression::Expression::parse("acc", names)};
  });
}

Matrix matrix_in(const Problem& problem, Slot slot) {
  return matmul::matrix_of(slot, problem.tensor(slot), 1);
}

Input input_of(const Problem& problem, Slot slot, Slot scale_slot, bool transposed = false) {
  const auto view = [&](Slot which) {
    return transposed ? problem.tensor(which).transposed() : problem.tensor(which);
  };
  Input input{matmul::matrix_of(slot, view(slot), 1)};
  if (problem.call().has(scale_slot)) {
    input.set_fp8_scales(matmul::matrix_of(scale_slot, view(scale_slot), 1), view(scale_slot),
                         view(slot));
  }
  return input;
}

}  // namespace

Matrix Steps::allocate(DType dtype, std::int64_t rows, std::int64_t columns) {
  const std::int64_t offset = workspace_bytes / size_of(dtype);
  workspace_bytes += round_up(rows * columns * size_of(dtype), 256);
  return {.in_workspace = true,
          .dtype = dtype,
          .offset = offset,
          .row_stride = columns,
          .column_stride = 1,
          .batch_strides = {0}};
}

Steps::Steps(const Problem& problem, bool may_quantize) {
  const auto add_product = [&](const matmul::Epilogue& epilogue, std::int64_t m, const Input& a,
                               const Input& b, const Tensor& weight) -> GroupedProduct& {
    GroupedProduct& product = products.emplace_back(epilogue);
    product.batch = {weight.size(0)};
    product.m = m;
    product.n = weight.size(1) / epilogue.accumulators;
    product.k = weight.size(2);
    product.a = a;
    product.b = b;
    return product;
  };
  if (!is_layer(problem.op())) {
    namespace slots = grouped_slots;
    GroupedProduct& only = add_product(plain_epilogue(), problem.tensor(slots::a).size(0),
                                       input_of(problem, slots::a, slots::a_scale),
                                       input_of(problem, slots::b, slots::b_scale, true),
                                       problem.tensor(slots::b).transposed());
    only.offsets = matrix_in(problem, slots::offsets);
    only.results = {matrix_in(problem, result_slot(0))};
    return;
  }

  namespace slots = layer_slots;
  const Tensor& ids = problem.tensor(slots::ids);
  const std::int64_t picks = ids.numel();
  routing = {.tokens = ids.size(0),
             .top_k = ids.size(1),
             .first_expert = problem.call().get<std::int64_t>(slots::first_expert),
             .x = matrix_in(problem, slots::x),
             .ids = matrix_in(problem, slots::ids),
             .weights = matrix_in(problem, slots::weights),
             .y = matrix_in(problem, result_slot(0)),
             .rows = allocate(DType::int32, 1, picks),
             .sources = allocate(DType::int32, 1, picks)};
  GroupedProduct& gate_up = add_product(problem.details<matmul::Epilogue>(), picks, {routing->x},
                                        input_of(problem, slots::gate_up, slots::gate_up_scale),
                                        problem.tensor(slots::gate_up));
  gate_up.results = {allocate(routing->y.dtype, picks, gate_up.n)};
  GroupedProduct& down =
      add_product(plain_epilogue(), picks, {gate_up.results[0]},
                  input_of(problem, slots::down, slots::down_scale), problem.tensor(slots::down));
  down.results = {allocate(routing->y.dtype, picks, down.n)};
  gate_up.offsets = down.offsets = allocate(DType::int32, 1, down.groups() + 1);

  quantizes = may_quantize && down.is_fp8();
  gate_up.gathers = !quantizes;
  // The first kernel that needs the routing waits before it releases its successor.
  gate_up.constant_b = quantizes;
  down.constant_b = true;
  if (!quantizes) return;
  const std::int64_t widest = std::max(gate_up.k, down.k);
  Input codes{allocate(DType::float8_e4m3fn, picks, widest), matmul::Format::fp8,
              allocate(DType::float32, picks, ceil_div(widest, scale_block)), 0, scale_shift};
  codes.scales.row_stride = 1;
  codes.scales.column_stride = picks;
  for (GroupedProduct& product : products) {
    product.a = codes;
    product.a.row_stride = product.k;
  }
}

void grouped_reference(const Problem& problem, const Call& host, std::size_t /*result*/,
                       std::int64_t row, std::span<const std::int64_t> columns, double* values) {
  const Steps steps(problem);
  const GroupedProduct& product = steps.products[0];
  // A row belongs to the group before the first offset that is past it.
  std::int64_t end = 0;
  while (end <= product.groups() &&
         read_at(host.tensor(product.offsets.slot), 0, end) <= static_cast<double>(row)) {
    ++end;
  }
  const bool has_group = end > 0 && end <= product.groups();
  const matmul::ExactRow exact{host, product, end - 1, row};
  for (const std::int64_t column : columns) *values++ = has_group ? exact.at(column)[0] : 0;
}

void layer_reference(const Problem& problem, const Call& host, std::size_t /*result*/,
                     std::int64_t row, std::span<const std::int64_t> columns, double* values) {
  const Steps steps(problem);
  const Routing& routing = steps.routing.value();
  std::fill_n(values, columns.size(), 0.0);
  for (std::int64_t pick = 0; pick < routing.top_k; ++pick) {
    const double id = read_at(host.tensor(routing.ids.slot), row, pick) -
                      static_cast<double>(routing.first_expert);
    if (id < 0 || id >= static_cast<double>(steps.products[0].groups())) continue;
    const matmul::ExactRow gate_up{host, steps.products[0], static_cast<std::int64_t>(id), row};
    matmul::ExactRow down{host, steps.products[1], gate_up.entry, row, {}};
    for (std::int64_t j = 0; j < gate_up.product.n; ++j) down.a.push_back(gate_up.at(j)[0]);
    const double weight = read_at(host.tensor(routing.weights.slot), row, pick);
    for (std::size_t i = 0; i < columns.size(); ++i) values[i] += weight * down.at(columns[i])[0];
  }
}

}  // namespace opkiln::moe
