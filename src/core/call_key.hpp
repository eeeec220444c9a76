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

/// Whether the slot holds a number that each run may change, and not a tensor or a setting.
inline bool holds_number(const Call& call, Slot slot) noexcept {
  const auto& parameters = call.op->parameters;
  return std::holds_alternative<double>(call.inputs[slot]) ||
         (std::holds_alternative<std::int64_t>(call.inputs[slot]) &&
          (slot >= parameters.size() || parameters[slot].kind != ParameterKind::integer));
}

/// Whether a workload gives a tensor here, if it gives anything but a number.
inline bool is_usually_tensor(const Parameter& parameter) noexcept {
  return parameter.kind == ParameterKind::tensor ||
         (parameter.kind == ParameterKind::tensor_or_number &&
          std::holds_alternative<std::monostate>(parameter.default_value));
}

/// Whether a number in the place of this tensor has to be whole.
inline bool takes_integers(const Parameter& parameter) noexcept {
  return parameter.kind == ParameterKind::tensor_or_number && !parameter.dtypes.empty() &&
         (parameter.dtypes | integer_dtypes) == integer_dtypes;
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
/// The same for one slot of a call, where a whole number may be any other.
inline bool same_setting(const Argument& given, const Call& validated, Slot slot) noexcept {
  return same_setting(given, validated.inputs[slot]) ||
         (std::holds_alternative<std::int64_t>(given) && holds_number(validated, slot));
}

/// Over layouts, alignments and settings. The outputs are hashed if the call has them.
std::uint64_t key_hash(const Call& call) noexcept;
bool same_key(const Call& given, const Call& validated) noexcept;

}  // namespace opkiln
