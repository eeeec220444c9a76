#include "ops/moe/steps.hpp"

#include <algorithm>
#include <array>

#include "core/arithmetic.hpp"
#include "core/fork.hpp"

namespace opkiln::moe {
namespace {

using matmul::Input;

const matmul::Epilogue& plain_epilogue() {
  return made_once([] {
    constexpr std::array<std::string_view, 1> names{"acc"};
    return matmul::Epilogue{expression::Expression::parse("acc", names)};
  });
}

Matrix matrix_of(TensorArgument given) { return matmul::matrix_of(given.slot, *given, 1); }

Input input_of(TensorArgument values, TensorArgument scales, bool transposed = false) {
  const auto view = [&](const Tensor& tensor) { return transposed ? tensor.transposed() : tensor; };
  Input input{matmul::matrix_of(values.slot, view(*values), 1)};
  if (scales) {
    input.set_fp8_scales(matmul::matrix_of(scales.slot, view(*scales), 1), view(*scales),
                         view(*values));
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
  const CallView call(problem);
  const auto add_product = [&](const matmul::Epilogue& epilogue, std::int64_t m, std::int64_t n,
                               std::int64_t k, const Input& a, const Input& b) -> GroupedProduct& {
    GroupedProduct& product = products.emplace_back(epilogue);
    product.batch = {call.ids ? call.experts : call.groups};
    product.m = m;
    product.n = n;
    product.k = k;
    product.a = a;
    product.b = b;
    product.results = {call.ids ? allocate(call.y->dtype, m, n) : matrix_of(call.c)};
    return product;
  };
  if (!call.ids) {
    add_product(plain_epilogue(), call.m, call.n, call.k, input_of(call.a, call.a_scale),
                input_of(call.b, call.b_scale, true))
        .offsets = matrix_of(call.offsets);
    return;
  }

  const std::int64_t picks = call.tokens * call.top_k;
  routing = {.tokens = call.tokens,
             .top_k = call.top_k,
             .first_expert = call.first_expert,
             .x = matrix_of(call.a),
             .ids = matrix_of(call.ids),
             .weights = matrix_of(call.weights),
             .y = matrix_of(call.y),
             .rows = allocate(DType::int32, 1, picks),
             .sources = allocate(DType::int32, 1, picks)};
  GroupedProduct& gate_up =
      add_product(problem.details<matmul::Epilogue>(), picks, call.ffn, call.hidden, {routing->x},
                  input_of(call.w_gate_up, call.gate_up_scale));
  GroupedProduct& down = add_product(plain_epilogue(), picks, call.hidden, call.ffn,
                                     {gate_up.results[0]}, input_of(call.w_down, call.down_scale));
  gate_up.offsets = down.offsets = allocate(DType::int32, 1, call.experts + 1);

  quantizes = may_quantize && down.is_fp8();
  gate_up.gathers = !quantizes;
  // constant_b allows reads before the PDL wait, which is safe once a kernel has read the routing.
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

}  // namespace opkiln::moe
