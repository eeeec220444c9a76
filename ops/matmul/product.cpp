#include "ops/matmul/product.hpp"

#include <bit>
#include <utility>

#include "core/broadcast.hpp"
#include "core/collapse.hpp"

namespace opkiln::matmul {

Matrix matrix_of(Slot slot, const Tensor& tensor, std::size_t batch_axes) {
  const Extents strides = broadcast_strides(tensor.shape, tensor.strides, batch_axes + 2);
  return {.slot = slot,
          .dtype = tensor.dtype,
          .row_stride = strides[batch_axes],
          .column_stride = strides.back(),
          .batch_strides = leading(strides, 2)};
}

void Input::set_fp8_scales(const Matrix& matrix, const Tensor& given, const Tensor& codes) {
  const auto shift_along = [&](int axis) {
    return given.size(axis) == codes.size(axis) && codes.size(axis) > 1 ? 0 : scale_shift;
  };
  format = Format::fp8;
  scales = matrix;
  row_shift = codes.rank() > 1 ? shift_along(-2) : 0;
  k_shift = shift_along(-1);
}

Product::Product(const Problem& problem) : epilogue(problem.details<Settings>().epilogue) {
  const auto& settings = problem.details<Settings>();
  const auto as_weight = [&](Slot slot) {
    return settings.b_is_transposed ? problem.tensor(slot).transposed() : problem.tensor(slot);
  };
  const Tensor& result = problem.results()[0];
  const Tensor& left = problem.tensor(settings.a);
  Tensor right = as_weight(settings.b);
  n = result.size(-1);
  k = left.size(-1);
  constant_b = settings.constant_b;
  if (settings.b_format == Format::int4) {
    b.byte_stride = right.stride(-1);
    right.shape.pop_back();
    right.strides.pop_back();
  }

  // `batch` starts as all axes of the result but the last. strides[0] is b's strides along them.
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
  add(b, settings.b, right);
  const std::int64_t b_row_stride = std::exchange(strides[0].back(), 0);
  strides[0].resize(batch.size());
  add(a, settings.a, left);
  if (settings.b_format == Format::fp8) {
    a.set_fp8_scales({}, problem.tensor(settings.a_scale), left);
    add(a.scales, settings.a_scale, problem.tensor(settings.a_scale));
    if (left.rank() > 2) a.row_shift = 0;  // Only a matrix has blocks of rows.
  }
  for (std::size_t i = 0; i < problem.results().size(); ++i) {
    add(results.emplace_back(), result_slot(i), problem.results()[i]);
  }
  const expression::Index* next_index = epilogue.expression.indices().data();
  for (const Epilogue::Operand& operand : epilogue.operands) {
    Matrix& matrix = operands.emplace_back(Matrix{.slot = operand.slot});
    if (operand.variation == Variation::number) continue;
    if (operand.variation == Variation::index) {
      Tensor index = Tensor::fake(result.shape, DType::int64);
      index.strides = (next_index++)->strides(result.shape);
      add(matrix, no_slot, index);
      continue;
    }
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

  const auto of_weight = [&](Slot slot) { return matrix_of(slot, as_weight(slot), batch.size()); };
  if (settings.b_format == Format::fp8) {
    b.set_fp8_scales(of_weight(settings.b_scale), as_weight(settings.b_scale), right);
  } else if (settings.b_format == Format::int4) {
    const std::int64_t groups = problem.tensor(settings.b_scale).size(1);
    b.format = Format::int4;
    b.scales = of_weight(settings.b_scale);
    b.zeros = of_weight(settings.b_zeros);
    b.k_shift = groups == 0 ? scale_shift : std::countr_zero(static_cast<unsigned>(k / groups));
  }
}

std::int64_t Product::batch_count() const noexcept {
  std::int64_t count = 1;
  for (const std::int64_t extent : batch) count *= extent;
  return count;
}

std::int64_t Product::offset_of(const Matrix& matrix, std::int64_t entry, std::int64_t row,
                                std::int64_t column) const {
  return matrix.offset + (row * matrix.row_stride) + (column * matrix.column_stride) +
         offset_at(batch, matrix.batch_strides, entry);
}

std::byte* Product::at(const Bindings& bindings, const Matrix& matrix, std::int64_t entry,
                       std::int64_t row, std::int64_t column) const {
  return matrix.at(bindings, row, column) +
         (offset_at(batch, matrix.batch_strides, entry) * size_of(matrix.dtype));
}

}  // namespace opkiln::matmul
