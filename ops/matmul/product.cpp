#include "ops/matmul/product.hpp"

#include <utility>

#include "core/arithmetic.hpp"
#include "core/broadcast.hpp"
#include "core/collapse.hpp"
#include "tile/product/int4_layout.cuh"

namespace opkiln::matmul {

Matrix matrix_of(Slot slot, const Tensor& tensor, std::size_t batch_axes) {
  const Extents strides = broadcast_strides(tensor.shape, tensor.strides, batch_axes + 2);
  return {.slot = slot,
          .dtype = tensor.dtype,
          .row_stride = strides[batch_axes],
          .column_stride = strides.back(),
          .batch_strides = leading(strides, 2)};
}

Tensor scales_view(const Tensor& scales, std::size_t weight_rank, bool transposed) {
  Tensor view = scales;
  if (scales.numel() == 1) {
    view.shape = {1, 1};
    view.strides = {0, 0};
  } else if (scales.rank() == 1 && weight_rank > 0) {
    view.shape.resize(weight_rank, 1);
    view.strides.resize(weight_rank, 0);
  } else if (transposed && scales.rank() > 1) {
    view = scales.transposed();
  }
  return view;
}

std::int64_t block_size(std::int64_t count, std::int64_t extent) {
  if (count == 1) return scale_block;
  if (count == extent) return 1;
  if (count == ceil_div(extent, scale_block)) return scale_block;
  return count > 0 && extent % count == 0 ? extent / count : 0;
}

Extents packed_shape(const Extents& shape) {
  Extents packed = leading(shape, 2);
  packed.push_back(ceil_div(shape[packed.size()], int4::slab_rows));
  packed.push_back(ceil_div(shape.back(), int4::brick_columns));
  packed.push_back(int4::brick_bytes);
  return packed;
}

void Input::set_fp8_scales(const Matrix& matrix, const Tensor& given, const Tensor& codes) {
  format = Format::fp8;
  has_aligned_scales = given.alignment() >= 16;
  scales = matrix;
  block_rows = codes.rank() > 1 ? block_size(given.size(-2), codes.size(-2)) : 1;
  block_k = block_size(given.size(-1), codes.size(-1));
}

Input Weight::input(std::int64_t k, std::size_t batch_axes) const {
  Tensor matrices = transposed ? values->transposed() : *values;
  if (is_packed(format)) {
    matrices.shape.pop_back();
    matrices.strides.pop_back();
  }
  Input input{matrix_of(values.slot, matrices, batch_axes), format};
  if (format == Format::fp8) {
    const Tensor view = scales_view(*scales, matrices.rank(), transposed);
    input.set_fp8_scales(matrix_of(scales.slot, view, batch_axes), view, matrices);
  } else if (is_packed(format)) {
    input.scales = matrix_of(scales.slot, *scales, batch_axes);
    input.block_k = k == 0 ? scale_block : k / scales->size(-1);
    if (zeros) input.zeros = matrix_of(zeros.slot, *zeros, batch_axes);
    input.byte_stride = values->stride(-1);
  }
  return input;
}

Product::Product(const Problem& problem) : epilogue(problem.details<Settings>().epilogue) {
  const auto& settings = problem.details<Settings>();
  const auto given = [&](Slot slot) {
    return TensorArgument{slot, slot == no_slot ? nullptr : problem.call().find_tensor(slot)};
  };
  const Tensor& result = problem.results()[0];
  const Tensor& left = problem.tensor(settings.a);
  Tensor right = problem.tensor(settings.b);
  if (settings.b_is_transposed) right = right.transposed();
  n = result.size(-1);
  k = left.size(-1);
  constant_b = settings.constant_b;
  if (settings.b_format != Format::dense) right = Tensor::fake({1, 1}, right.dtype);  // No batch.

  // `batch` starts as all axes of the result but the last. strides[0] is b's strides along them.
  batch = leading(result.shape);
  constexpr std::size_t most = 3 + expression::max_results + max_operands;
  InlineVector<Extents, most> strides;
  InlineVector<Matrix*, most> matrices;
  const auto add = [&](Matrix& matrix, Slot slot, const Tensor& tensor) {
    const Extents spread = tensor.numel() == 1
                               ? broadcast_strides({}, {}, result.rank())
                               : broadcast_strides(tensor.shape, tensor.strides,
                                                   std::max(tensor.rank(), result.rank()));
    matrix = {.slot = slot, .dtype = tensor.dtype, .column_stride = spread.back()};
    matrices.push_back(&matrix);
    strides.push_back(leading(spread));
  };
  add(b, settings.b, right);
  const std::int64_t b_row_stride = strides[0].empty() ? 0 : std::exchange(strides[0].back(), 0);
  strides[0].resize(batch.size());
  add(a, settings.a, left);
  if (const TensorArgument a_scale = given(settings.a_scale)) {
    const Tensor scales = scales_view(*a_scale);
    a.set_fp8_scales({}, scales, left);
    add(a.scales, a_scale.slot, scales);
    if (left.rank() > 2) a.block_rows = 1;  // Only a matrix has blocks of rows.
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

  if (settings.b_format == Format::dense) return;
  b = Weight{settings.b_format, given(settings.b), given(settings.b_scale), given(settings.b_zeros),
             settings.b_is_transposed}
          .input(k, batch.size());
}

std::int64_t Product::quantize_a(std::int64_t offset) {
  const std::int64_t code_bytes = round_up(m * k, 256);
  const Extents shared = broadcast_strides({}, {}, batch.size());
  source_of_a = a;
  // The scales are contiguous along the rows, as a tile reads them.
  a = {{0, true, DType::float8_e4m3fn, offset, k, 1, shared},
       Format::fp8,
       {0, true, DType::float32, (offset + code_bytes) / 4, 1, m, shared},
       1,
       scale_block};
  return code_bytes + round_up(m * ceil_div(k, scale_block) * 4, 256);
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
  return matrix.at(bindings) +
         ((offset_of(matrix, entry, row, column) - matrix.offset) * size_of(matrix.dtype));
}

}  // namespace opkiln::matmul
