// From a tile's sums to the results, a row at a time. A row of every operand is read before that
// row of any result is written, so a result may be exactly an operand.
#include <algorithm>
#include <cstdint>

#include "cpu/simd_targets.hpp"
#include "expression/blocks.hpp"
#include "ops/matmul/cpu/tile.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/matmul/cpu/epilogue.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace opkiln::matmul::HWY_NAMESPACE {

using namespace cpu::HWY_NAMESPACE;  // NOLINT(google-build-using-namespace)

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

}  // namespace opkiln::matmul::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace opkiln::matmul {

HWY_EXPORT(widen_row);
HWY_EXPORT(narrow_row);

void read_row(const Matrix& matrix, const void* from, std::int64_t count, float* to) {
  HWY_DYNAMIC_DISPATCH(widen_row)(matrix, from, count, to);
}

void write_row(const float* from, std::int64_t count, const Matrix& matrix, void* to) {
  HWY_DYNAMIC_DISPATCH(narrow_row)(from, count, matrix, to);
}

void finish_tile(const Tile& tile) {
  using expression::NodeIndex;
  using expression::Run;
  const Product& product = tile.product;
  const Bindings& bindings = tile.bindings;
  const Place& place = tile.place;
  const expression::Expression& epilogue = product.epilogue.expression;
  struct Rows {
    NodeIndex node;
    Run first;
    std::int64_t stride;

    [[nodiscard]] Run at(std::int64_t row, std::int64_t column) const {
      Run run = first.after(column);
      run.offset += row * stride;
      return run;
    }
  };
  const auto rows_of = [&](NodeIndex node, const Matrix& matrix) {
    void* data = matrix.slot == no_slot ? nullptr : bindings.pointer(matrix.slot);
    return Rows{
        node,
        {matrix.in_workspace ? bindings.workspace : data, matrix.dtype,
         product.offset_of(matrix, place.batch, place.row, place.column), matrix.column_stride},
        matrix.row_stride};
  };

  const Matrix& only = product.results[0];
  if (epilogue.operation_count() == 0 && product.results.size() == 1 && epilogue.uses(0) &&
      floating_dtypes.contains(only.dtype)) {
    for (std::int64_t row = 0; row < place.rows; ++row) {
      write_row(tile.parts[0].sums + (row * tile.sums_stride), place.columns, only,
                product.at(bindings, only, place.batch, place.row + row, place.column));
    }
    return;
  }

  expression::Blocks blocks(epilogue, place.columns);
  InlineVector<Rows, 2 + max_operands> inputs;
  for (NodeIndex index = 0; index < epilogue.nodes().size(); ++index) {
    const expression::Node& node = epilogue.nodes()[index];
    if (node.operation != expression::Operation::input) continue;
    const std::size_t operand = node.number - tile.parts.size();
    if (node.number < tile.parts.size()) {
      inputs.push_back({index, {tile.parts[node.number].sums, DType::float32}, tile.sums_stride});
    } else if (product.epilogue.operands[operand].variation == Variation::number) {
      blocks.fill(index, bindings, product.operands[operand].slot);
    } else {
      inputs.push_back(rows_of(index, product.operands[operand]));
    }
  }
  InlineVector<Rows, expression::max_results> results;
  for (const Matrix& result : product.results) {
    results.push_back(rows_of(epilogue.results()[results.size()].node, result));
  }

  for (std::int64_t column = 0; column < place.columns; column += blocks.size()) {
    const std::int64_t count = std::min(blocks.size(), place.columns - column);
    for (std::int64_t row = 0; row < place.rows; ++row) {
      for (const Rows& input : inputs) {
        // An operand that is the same for every row is read once.
        if (row == 0 || input.stride != 0) blocks.load(input.node, input.at(row, column), count);
      }
      blocks.compute_all(count);
      for (const Rows& result : results) blocks.store(result.node, result.at(row, column), count);
    }
  }
}

}  // namespace opkiln::matmul
#endif
