// From a tile's sums to the results, a row at a time. A row of every operand is read before that
// row of any result is written, so a result may be exactly an operand.
#include <algorithm>
#include <cstdint>

#include "cpu/simd_targets.hpp"
#include "ops/matmul/cpu/tile.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/matmul/cpu/epilogue.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace opkiln::matmul::HWY_NAMESPACE {
namespace {

using namespace cpu::HWY_NAMESPACE;  // NOLINT(google-build-using-namespace)
using expression::block_size;

/// The part of an operand or a result that lies in one tile.
struct TileView {
  const Matrix* matrix = nullptr;
  std::byte* corner = nullptr;

  [[nodiscard]] std::byte* row(std::int64_t index) const {
    return corner + (index * matrix->row_stride * size_of(matrix->dtype));
  }
};

}  // namespace

void widen_row(const Matrix& matrix, const void* from, std::int64_t count, float* to) {
  with_element_type(matrix.dtype, [&]<class T>(std::type_identity<T>) HWY_ATTR {
    widen(static_cast<const T*>(from), matrix.column_stride, count, to);
  });
}

void narrow_row(const float* from, std::int64_t count, const Matrix& matrix, void* to) {
  with_element_type(matrix.dtype, [&]<class T>(std::type_identity<T>) HWY_ATTR {
    narrow(from, count, static_cast<T*>(to), matrix.column_stride);
  });
}

void finish_rows(const Product& product, const Bindings& bindings, const Place& place,
                 const Tile& tile) {
  const expression::Expression& epilogue = product.epilogue.expression;
  const auto view_of = [&](const Matrix& matrix) {
    return TileView{&matrix, product.at(bindings, matrix, place.batch, place.row, place.column)};
  };
  InlineVector<TileView, expression::max_results> results;
  for (const Matrix& result : product.results) results.push_back(view_of(result));
  const auto write = [&](std::size_t result, std::int64_t row, const float* from) HWY_ATTR {
    narrow_row(from, place.columns, *results[result].matrix, results[result].row(row));
  };

  if (epilogue.operation_count() == 0 && results.size() == 1 && epilogue.uses(0)) {
    for (std::int64_t row = 0; row < place.rows; ++row) {
      write(0, row, tile.parts[0].sums + (row * tile.sums_stride));
    }
    return;
  }

  HWY_ALIGN float operand_values[max_operands][block_size];
  HWY_ALIGN float result_values[expression::max_results][block_size];
  InlineVector<TileView, max_operands> operands;
  InlineVector<const float*, 2 + max_operands> inputs;
  InlineVector<float*, expression::max_results> outputs;
  inputs.resize(tile.parts.size());
  for (std::size_t i = 0; i < product.operands.size(); ++i) {
    const Matrix& matrix = product.operands[i];
    TileView& view = operands.emplace_back();
    if (product.epilogue.operands[i].variation == Variation::number) {
      std::fill_n(operand_values[i], block_size, bindings.number(matrix.slot));
    } else if (epilogue.uses(inputs.size())) {
      view = view_of(matrix);
    }
    inputs.push_back(operand_values[i]);
  }
  for (std::size_t i = 0; i < results.size(); ++i) outputs.push_back(result_values[i]);

  for (std::int64_t row = 0; row < place.rows; ++row) {
    for (std::size_t i = 0; i < tile.parts.size(); ++i) {
      inputs[i] = tile.parts[i].sums + (row * tile.sums_stride);
    }
    for (std::size_t i = 0; i < operands.size(); ++i) {
      const Matrix* matrix = operands[i].matrix;
      // An operand that is the same for every row is read once.
      if (matrix == nullptr || (row > 0 && matrix->row_stride == 0)) continue;
      widen_row(*matrix, operands[i].row(row), place.columns, operand_values[i]);
    }
    expression::evaluate_block(epilogue, inputs, outputs, static_cast<std::size_t>(place.columns));
    for (std::size_t i = 0; i < results.size(); ++i) write(i, row, outputs[i]);
  }
}

}  // namespace opkiln::matmul::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace opkiln::matmul {

HWY_EXPORT(widen_row);
HWY_EXPORT(narrow_row);
HWY_EXPORT(finish_rows);

void read_row(const Matrix& matrix, const void* from, std::int64_t count, float* to) {
  HWY_DYNAMIC_DISPATCH(widen_row)(matrix, from, count, to);
}

void write_row(const float* from, std::int64_t count, const Matrix& matrix, void* to) {
  HWY_DYNAMIC_DISPATCH(narrow_row)(from, count, matrix, to);
}

void finish_tile(const Product& product, const Bindings& bindings, const Place& place,
                 const Tile& tile) {
  HWY_DYNAMIC_DISPATCH(finish_rows)(product, bindings, place, tile);
}

}  // namespace opkiln::matmul
#endif
