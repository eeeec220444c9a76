// The key of a call is all that decides its plan: layouts and settings, but no pointer or number.
#pragma once

#include <cstdint>
#include <optional>

#include "opkiln/error.hpp"
#include "opkiln/op.hpp"

namespace opkiln {

/// Whether a tensor makes sense in itself. The reason completes a sentence about it.
Status well_formed(const Tensor& tensor);

/// Whether the op writes the tensor in this slot: a result, or a parameter that it mutates.
inline bool is_written(const Op& op, Slot slot) noexcept {
  return slot >= first_result_slot || (slot < op.parameters.size() && op.parameters[slot].mutated);
}

/// An integer serves as a number.
inline std::optional<double> number_in(const Argument& argument) noexcept {
  if (const auto* number = std::get_if<double>(&argument)) return *number;
  if (const auto* integer = std::get_if<std::int64_t>(&argument)) {
    return static_cast<double>(*integer);
  }
  return std::nullopt;
}

/// Refuses a value below its parameter's minimum, or NaN where there is a minimum.
void check_minimum(const Op& op, Slot slot, double value);

/// The stride of an axis of one element means nothing, so it is not compared.
inline bool same_layout(const Tensor& a, const Tensor& b) noexcept {
  if (a.dtype != b.dtype || a.rank() != b.rank() || a.strides.size() != b.strides.size()) {
    return false;
  }
  bool same_strides = true;
  for (std::size_t axis = 0; axis < a.rank(); ++axis) {
    if (a.shape[axis] != b.shape[axis]) return false;
    same_strides &= a.shape[axis] == 1 || a.strides[axis] == b.strides[axis];
  }
  return same_strides || a.numel() == 0;
}

/// Whether `given` is of the kind of a validated argument and, unless a tensor or a number, equal.
bool same_setting(const Argument& given, const Argument& validated) noexcept;

/// Over layouts, alignments and settings. The outputs are hashed if the call has them.
std::uint64_t key_hash(const Call& call) noexcept;
bool same_key(const Call& given, const Call& validated) noexcept;

}  // namespace opkiln
