#include <numeric>

#include "core/reading.hpp"
#include "expression/exact.hpp"
#include "ops/matmul/product.hpp"
#include "tile/product/int4_layout.cuh"

namespace opkiln::matmul {
namespace {

/// A function from a column to its value in one row of `matrix`.
auto row_reader(const ExactRow& exact, const Matrix& matrix, std::int64_t row) {
  const std::int64_t start = exact.product.offset_of(matrix, exact.entry, row, 0);
  return [&tensor = exact.host.tensor(matrix.slot), &matrix, start](std::int64_t column,
                                                                    std::int64_t further = 0) {
    return read_offset(tensor, start + (column * matrix.column_stride) + further);
  };
}

}  // namespace

std::vector<double> ExactRow::values_of(const Input& input, std::int64_t input_row) const {
  const bool packed = is_packed(input.format);
  const auto stored = row_reader(*this, input, packed ? input_row / int4::slab_rows : input_row);
  const auto slab_row = static_cast<int>(input_row % int4::slab_rows);
  std::vector<double> values(static_cast<std::size_t>(product.k));
  double scale = 1;
  double zero = 0;
  for (std::int64_t k = 0; double& value : values) {
    if (input.format != Format::dense && k % input.block_k == 0) {
      const std::int64_t block = k / input.block_k;
      scale = row_reader(*this, input.scales, input_row / input.block_rows)(block);
      if (input.format == Format::int4) zero = row_reader(*this, input.zeros, input_row)(block);
    }
    if (packed) {
      const int byte = int4::byte_of(slab_row, static_cast<int>(k % int4::brick_columns));
      const double pair = stored(k / int4::brick_columns, byte * input.byte_stride);
      const int code = int4::code_in(static_cast<int>(pair), slab_row);
      value = (input.format == Format::fp4 ? int4::e2m1_value(code) : code - zero) * scale;
    } else {
      value = stored(k) * scale;
    }
    ++k;
  }
  return values;
}

std::array<double, expression::max_results> ExactRow::at(std::int64_t column) const {
  InlineVector<expression::Scalar, 2 + max_operands> inputs;
  for (std::int64_t b_row = column; b_row < product.b_rows(); b_row += product.n) {
    const std::vector<double> b = values_of(product.b, b_row);
    inputs.push_back({std::inner_product(a.begin(), a.end(), b.begin(), 0.0)});
  }
  for (const Matrix& operand : product.operands) {
    const auto offset = [&] { return product.offset_of(operand, entry, row, column); };
    if (operand.slot == no_slot) {
      inputs.push_back({.integer = offset()});
    } else if (const Tensor* tensor = host.find_tensor(operand.slot)) {
      const auto* data = static_cast<const std::byte*>(tensor->data);
      inputs.push_back(
          expression::load_scalar(data + (offset() * size_of(tensor->dtype)), tensor->dtype));
    } else {
      inputs.push_back(expression::scalar_in(host.inputs[operand.slot]));
    }
  }
  std::array<double, expression::max_results> results{};
  evaluate(product.epilogue.expression, inputs, std::span(results).first(product.results.size()));
  return results;
}

void exact_product(const Problem& problem, const Call& host, std::int64_t row,
                   std::span<const std::int64_t> columns, ExactValues& exact) {
  const Product product(problem);
  const ExactRow sums{host, product, row / product.m, row % product.m};
  for (const std::int64_t column : columns) {
    const auto values = sums.at(column);
    for (std::size_t i = 0; i < product.results.size(); ++i) {
      exact.set(product.results[i].slot, (row * product.n) + column, values[i]);
    }
  }
}

}  // namespace opkiln::matmul
