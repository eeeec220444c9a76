#pragma once

#include <optional>

#include "opkiln/op.hpp"

namespace opkiln {

/// Holds each input to its parameter's kind, dtypes, range and choices, and turns integers that
/// stand for numbers into numbers.
void check_inputs(Call& call);
/// The one device of the real tensors, if there are any.
std::optional<Device> common_device(const Call& call);
/// As declared. A `refine` may choose another.
DType result_dtype(const Call& call, const Result& result);
/// Binds the axes, derives the declared results and applies the op's own rules.
void infer_results(Inference& inference);
/// Makes the declared results anew, for a `refine` that has set the axes that no tensor gives.
void derive_results(Inference& inference);
/// Holds the outputs that a call gives to the inferred results.
void check_outputs(const Call& call, std::span<const Tensor> results);

}  // namespace opkiln
