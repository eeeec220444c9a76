#include <array>

#include "core/collapse.hpp"
#include "core/reading.hpp"
#include "ops/matmul/product.hpp"

namespace opkiln::matmul {

void reference(const Problem& problem, const Call& host, std::size_t result, std::int64_t row,
               std::span<const std::int64_t> columns, double* values) {
  const Product product(problem);
  const auto read = [&](const Matrix& matrix, std::int64_t i, std::int64_t j) {
    const std::int64_t batch = offset_at(product.batch, matrix.batch_strides, row / product.m);
    return read_offset(host.tensor(matrix.slot), matrix.offset + batch + (i * matrix.row_stride) +
                                                     (j * matrix.column_stride));
  };
  const std::int64_t i = row % product.m;
  std::vector<double> a_row;
  a_row.reserve(static_cast<std::size_t>(product.k));
  for (std::int64_t j = 0; j < product.k; ++j) a_row.push_back(read(product.a, i, j));
  const Tensor& b = host.tensor(b_slot);
  const std::int64_t b_start = offset_at(product.batch, product.b.batch_strides, row / product.m);

  std::vector<double> inputs;
  std::array<double, max_results> outputs{};
  for (const std::int64_t column : columns) {
    inputs.clear();
    for (std::int64_t b_row = column; b_row < product.b_rows(); b_row += product.n) {
      std::int64_t offset = b_start + (b_row * product.b.row_stride);
      double sum = 0;
      for (const double value : a_row) {
        sum += value * read_offset(b, offset);
        offset += product.b.column_stride;
      }
      inputs.push_back(sum);
    }
    for (const Matrix& operand : product.operands) {
      inputs.push_back(host.find_tensor(operand.slot) != nullptr
                           ? read(operand, i, column)
                           : problem.call().get<double>(operand.slot));
    }
    evaluate(product.epilogue.expression, inputs, std::span(outputs).first(product.results.size()));
    *values++ = outputs[result];
  }
}

}  // namespace opkiln::matmul
