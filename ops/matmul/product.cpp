#include "ops/matmul/product.hpp"

#include <utility>

#include "core/broadcast.hpp"
#include "core/collapse.hpp"

namespace opkiln::matmul {
namespace {

int shift_of(std::int64_t scales, std::int64_t elements) {
  return scales == elements && elements > 1 ? 0 : scale_shift;
}

}  // namespace

Product::Product(const Problem& problem) : epilogue(problem.details<Epilogue>()) {
  const Tensor& result = problem.results()[0];
  const Tensor& left = problem.tensor(a_slot);
  const Tensor& given = problem.tensor(epilogue.b_rows_slot);
  const Tensor right = epilogue.b_is_transposed ? given.transposed() : given;
  n = result.size(-1);
  k = left.size(-1);

  // The rows of the result, as axes, and every matrix's strides along them. b's are first.
  batch = leading(result.shape);
  constexpr std::size_t most = 3 + expression::max_results + max_operands;
  InlineVector<Extents, most> strides;
  InlineVector<Matrix*, most> matrices;
  const auto add = [&](Matrix& matrix, Slot slot, const Tensor& tensor) {
    const Extents spread =
        broadcast_strides(tensor.shape, tensor.strides, std::max(tensor.rank(), result.rank()));
    matrix = {.slot = slot, .dtype = tensor.dtype, .column_stride = spread.back()};
    matrices.push_back(&matrix);
    strides.push_back(leading(spread));
  };
  add(b, epilogue.b_rows_slot, right);
  const std::int64_t b_row_stride = std::exchange(strides[0].back(), 0);
  strides[0].resize(batch.size());
  add(a, a_slot, left);
  if (is_scaled()) {
    const Tensor& of_a = problem.tensor(a_scale_slot);
    add(a_scale, a_scale_slot, of_a);
    // Only a matrix has blocks of rows.
    a_scale.row_shift = left.rank() == 2 ? shift_of(of_a.size(0), left.size(0)) : 0;
    a_scale.k_shift = shift_of(of_a.size(-1), k);

    const Tensor& given = problem.tensor(b_scale_slot);
    const Tensor of_b = epilogue.b_is_transposed ? given.transposed() : given;
    const Extents spread = broadcast_strides(of_b.shape, of_b.strides, 2);
    b_scale = {{.slot = b_scale_slot, .row_stride = spread[0], .column_stride = spread[1]},
               shift_of(of_b.size(0), right.size(0)),
               shift_of(of_b.size(1), k)};
  }
  for (std::size_t i = 0; i < problem.results().size(); ++i) {
    add(results.emplace_back(), result_slot(i), problem.results()[i]);
  }
  for (const Epilogue::Operand& operand : epilogue.operands) {
    Matrix& matrix = operands.emplace_back(Matrix{.slot = operand.slot});
    if (operand.variation == Variation::number) continue;
    add(matrix, operand.slot, problem.tensor(operand.slot));
    if (operand.second_half) matrix.offset = n * matrix.column_stride;
  }

  collapse_axes(batch, strides);
  // The innermost axis left is m, unless b varies along it: then each product has one row.
  const bool has_rows = strides[0].back() == 0;
  m = has_rows ? batch.back() : 1;
  if (has_rows) batch.pop_back();
  for (std::size_t i = 0; i < matrices.size(); ++i) {
    matrices[i]->row_stride = has_rows ? strides[i].back() : 0;
    matrices[i]->batch_strides = leading(strides[i], has_rows ? 1 : 0);
  }
  b.row_stride = b_row_stride;
  b_scale.batch_strides.resize(batch.size());
}

std::int64_t Product::batch_count() const noexcept {
  std::int64_t count = 1;
  for (const std::int64_t extent : batch) count *= extent;
  return count;
}

}  // namespace opkiln::matmul
