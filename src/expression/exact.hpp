// An expression's value in float64 and int64, for references and rules.
#pragma once

#include "expression/expression.hpp"

namespace opkiln::expression {

/// An element in memory, or a number of a call, as an input.
Scalar load_scalar(const void* address, DType dtype) noexcept;
Scalar scalar_in(const Argument& number) noexcept;

/// Works a node out from `values`, which has those before it. Not for an input, a fold or the
/// width.
Scalar compute(const Node& node, std::span<const Scalar> values) noexcept;

/// A result's value as a reference reports it: unrounded if it is a float, and else as stored.
double reported(const Result& result, Scalar value) noexcept;

/// One element of an expression with no reductions or scans.
void evaluate(const Expression& expression, std::span<const Scalar> inputs,
              std::span<double> results);
/// The same over floats alone.
void evaluate(const Expression& expression, std::span<const double> inputs,
              std::span<double> results);

}  // namespace opkiln::expression
