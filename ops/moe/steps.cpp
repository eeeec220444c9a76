#include "ops/moe/steps.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "core/arithmetic.hpp"
#include "core/fork.hpp"

namespace opkiln::moe {
namespace {

using matmul::Format;
using matmul::Input;

const matmul::Epilogue& plain_epilogue() {
  return made_once([] {
    constexpr std::array<std::string_view, 1> names{"acc"};
    return matmul::Epilogue{expression::Expression::parse("acc", names)};
  });
}

Matrix matrix_of(TensorArgument given) { return matmul::matrix_of(given.slot, *given, 1); }

Input rows_of(TensorArgument values, TensorArgument scales) {
  Input input{matrix_of(values)};
  if (scales) {
    const Tensor view = matmul::scales_view(*scales);
    input.set_fp8_scales(matmul::matrix_of(scales.slot, view, 1), view, *values);
  }
  return input;
}

Format format_of(const Tensor& weight, bool has_zeros = false) {
  if (weight.dtype == DType::uint8) return has_zeros ? Format::int4 : Format::fp4;
  return weight.dtype == DType::float8_e4m3fn ? Format::fp8 : Format::dense;
}

/// Gives a product its gain and bias, which vary with the group as an epilogue's operands.
void add_operands(GroupedProduct& product, const Layer& layer) {
  const auto by_group = [](TensorArgument given) -> std::optional<Matrix> {
    if (!given) return {};
    return matmul::matrix_of(given.slot,
                             given->numel() == 1 ? matmul::scales_view(*given) : *given);
  };
  product.gain = by_group(layer.gain);
  product.bias = by_group(layer.bias);
  for (const auto& operand : product.epilogue.operands) {
    Matrix matrix = (operand.slot == layer.gain.slot ? product.gain : product.bias).value();
    matrix.batch_strides = {std::exchange(matrix.row_stride, 0)};
    if (operand.second_half) matrix.offset = product.n * matrix.column_stride;
    product.operands.push_back(matrix);
  }
}

}  // namespace

std::array<Layer, 2> Layer::both_of(const CallView& call) {
  const Format format = format_of(*call.w_down, call.has_down_zeros);
  return {
      {{{format, call.w_gate_up, call.gate_up_scale, call.gate_up_zeros},
        call.gate_up_gain,
        call.gate_up_bias},
       {{format, call.w_down, call.down_scale, call.down_zeros}, call.down_gain, call.down_bias}}};
}

double Steps::mean_rows() const {
  return static_cast<double>(products[0].m) /
         static_cast<double>(std::max<i64>(products[0].groups(), 1));
}

double Steps::rereading() const {
  const auto tokens = static_cast<double>(routing.value().tokens);
  return 1 + (mean_rows() * (tokens - 1) / std::max(2 * tokens, 1.0));
}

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
  const CallView call(problem);
  const auto add_product = [&](const matmul::Epilogue& epilogue, std::int64_t m, std::int64_t n,
                               std::int64_t k, const Input& a,
                               const matmul::Weight& b) -> GroupedProduct& {
    GroupedProduct& product = products.emplace_back(epilogue);
    product.batch = {call.ids ? call.experts : call.groups};
    product.m = m;
    product.n = n;
    product.k = k;
    product.a = a;
    product.b = b.input(k, 1);
    product.results = {call.ids ? allocate(call.y->dtype, m, n) : matrix_of(call.c)};
    return product;
  };
  if (!call.ids) {
    add_product(plain_epilogue(), call.m, call.n, call.k, rows_of(call.a, call.a_scale),
                {format_of(*call.b), call.b, call.b_scale, {}, true})
        .offsets = matrix_of(call.offsets);
    return;
  }

  const std::int64_t picks = call.tokens * call.top_k;
  routing = {.tokens = call.tokens,
             .top_k = call.top_k,
             .first_expert = call.first_expert,
             .x = rows_of(call.a, call.x_scale),
             .ids = matrix_of(call.ids),
             .weights = matrix_of(call.weights),
             .y = matrix_of(call.y),
             .rows = allocate(DType::int32, 1, picks),
             .sources = allocate(DType::int32, 1, picks)};
  const auto& epilogues = problem.details<Epilogues>();
  const auto layers = Layer::both_of(call);
  GroupedProduct& gate_up =
      add_product(epilogues.gate_up, picks, call.ffn, call.hidden, routing->x, layers[0].weight);
  GroupedProduct& down = add_product(epilogues.down, picks, call.hidden, call.ffn,
                                     {gate_up.results[0]}, layers[1].weight);
  add_operands(gate_up, layers[0]);
  add_operands(down, layers[1]);
  gate_up.activation = &epilogues.activation;
  down.activation = &plain_epilogue();
  gate_up.offsets = down.offsets = allocate(DType::int32, 1, call.experts + 1);

  quantizes = may_quantize && down.is_fp8();
  gate_up.gathers = !quantizes;
  // constant_b allows reads before the PDL wait, which is safe once a kernel has read the routing.
  gate_up.constant_b = quantizes;
  down.constant_b = true;
  if (!quantizes) return;
  std::int64_t bytes = 0;
  for (GroupedProduct& product : products)
    bytes = std::max(bytes, product.quantize_a(workspace_bytes));
  workspace_bytes += bytes;
}

}  // namespace opkiln::moe
