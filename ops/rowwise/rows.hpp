// A call of rowwise as rows, for the reference and every kernel.
#pragma once

#include "ops/elementwise/operands.hpp"

namespace opkiln::rowwise {

using elementwise::expression_of;

/// `shape` and `strides` are those of the leading axes, merged wherever all the streams allow it.
struct Rows : elementwise::Layout {
  explicit Rows(const Problem& problem);

  /// Makes the last leading axis one along which a transposed input is contiguous, so that
  /// neighbouring rows share cache lines. Returns false, and changes nothing, if there is none.
  /// Rows are then counted in another order.
  bool turn_to_columns();
  [[nodiscard]] std::int64_t offset_of(std::size_t stream, std::int64_t row) const;

  std::int64_t n;
  std::int64_t count;
  InlineVector<std::int64_t, max_streams> column_strides;
  InlineVector<bool, max_streams> varies;  ///< Whether a stream has an element for each column.
};

}  // namespace opkiln::rowwise
