// An expression's value in float64 and int64, for references and rules.
#pragma once

#include <functional>

#include "expression/expression.hpp"

namespace opkiln::expression {

/// An element in memory, or a number of a call, as an input.
Scalar load_scalar(const void* address, DType dtype) noexcept;
Scalar scalar_in(const Argument& number) noexcept;

/// Works a node out from `values`, which has those before it. Not for an input, a fold or the
/// width.
Scalar compute(const Node& node, std::span<const Scalar> values) noexcept;

/// Float32 may land on the other side of a step, such as that of `round`. So this first scales the
/// argument of such a node by `nudge`, unless it is exact in float32 too.
Scalar compute(const Expression& expression, const Node& node, std::span<const Scalar> values,
               double nudge) noexcept;

/// Whether a result's `value` is what `exact(nudge)` gives once a small nudge tips a step.
bool is_tipped(const Result& result, double value, const std::function<double(double)>& exact);

/// A result's value as a reference reports it: unrounded if it is a float, and else as stored.
double reported(const Result& result, Scalar value) noexcept;

/// One element of an expression with no reductions or scans.
void evaluate(const Expression& expression, std::span<const Scalar> inputs,
              std::span<double> results, double nudge = 1);
/// The same over floats alone.
void evaluate(const Expression& expression, std::span<const double> inputs,
              std::span<double> results);

}  // namespace opkiln::expression
