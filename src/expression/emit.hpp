// An expression as device code. None of the user's text is in it, and expressions that differ only
// in names give the same code. Each text starts with the #include that it needs.
#pragma once

#include "expression/expression.hpp"

namespace opkiln::expression {

/// `struct NAME` with `input_count`, `result_count` and `static apply(const Scalar* in, Scalar*
/// out)`.
std::string emit_device_code(const Expression& expression, std::string_view name);

/// `struct NAME` for one row of an expression that has stages. Its members are the values that are
/// constant along the row. It has those two counts, `stage_count`, `fold_count`, and for each
/// stage:
///
/// - `reductions(StageTag<stage>)` and `scans(StageTag<stage>)`, whose types are lists of
/// tile::Fold.
/// - `begin<stage>(in, totals, width, out)`, which works out the row's values from earlier totals.
/// - `step<stage>(in, totals, out)`, which folds one element into the stage's totals. The total of
///   an earlier stage's scan runs on through the elements.
///
/// Only the last stage writes `out`.
std::string emit_row_code(const Expression& expression, std::string_view name);

}  // namespace opkiln::expression
