#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>

#include "opkiln/tensor.hpp"

namespace opkiln {

struct Op;

/// A short list of integers, such as the sides of a block.
using Integers = Extents;

/// One argument. Text is borrowed. A double is a run-time value, like a tensor's pointer: changing
/// it needs no new plan. So is an integer that stands in a number's or a tensor's place.
using Argument = std::variant<std::monostate, Tensor, double, std::int64_t, bool, std::string_view,
                              DType, Integers>;

template <class T>
Argument argument_from(const std::optional<T>& value) {
  return value ? Argument(*value) : Argument();
}

OPKILN_API std::string to_string(const Argument& argument);

/// A named tensor or number that an expression can use.
struct Operand {
  std::string_view name;
  Argument value;
};

inline constexpr std::size_t max_parameters = 32;
inline constexpr std::size_t max_operands = 16;
inline constexpr std::size_t max_results = 8;

/// Where a value sits in a call: parameters in declared order, then named operands, then results.
/// The numbers change between releases, so files store names.
using Slot = std::size_t;
inline constexpr Slot first_result_slot = max_parameters + max_operands;
inline constexpr std::size_t slot_count = first_result_slot + max_results;
constexpr Slot result_slot(std::size_t result) noexcept { return first_result_slot + result; }

/// The arguments of one call, unchecked, in the flat form that every front end shares.
struct OPKILN_API Call {
  /// With every parameter at its default.
  explicit Call(const Op& op);
  /// Copies only the slots in use, which are few of the many.
  Call(const Call& other)
      : op(other.op),
        inputs(std::span(other.inputs)),
        operand_names(std::span(other.operand_names)),
        outputs(std::span(other.outputs)) {}
  Call& operator=(const Call& other) {
    if (this == &other) return *this;
    op = other.op;
    inputs.assign(other.inputs);
    operand_names.assign(other.operand_names);
    outputs.assign(other.outputs);
    return *this;
  }
  ~Call() = default;

  Call& set(std::string_view parameter, const Argument& value);
  Call& add_operand(std::string_view name, const Argument& value);
  Call& add_output(const Tensor& tensor);

  /// Null where the slot holds no tensor.
  [[nodiscard]] const Tensor* find_tensor(Slot slot) const noexcept {
    if (slot < first_result_slot) {
      return slot < inputs.size() ? std::get_if<Tensor>(&inputs[slot]) : nullptr;
    }
    return slot - first_result_slot < outputs.size() ? &outputs[slot - first_result_slot] : nullptr;
  }
  [[nodiscard]] Tensor* find_tensor(Slot slot) noexcept {
    return const_cast<Tensor*>(static_cast<const Call*>(this)->find_tensor(slot));
  }
  [[nodiscard]] const Tensor& tensor(Slot slot) const {
    return slot < first_result_slot ? get<Tensor>(slot) : outputs[slot - first_result_slot];
  }
  [[nodiscard]] bool has(Slot slot) const noexcept {
    return slot < inputs.size() && !std::holds_alternative<std::monostate>(inputs[slot]);
  }
  template <class T>
  [[nodiscard]] const T& get(Slot slot) const {
    return std::get<T>(inputs[slot]);
  }
  [[nodiscard]] Slot operand_slot(std::size_t operand) const noexcept {
    return inputs.size() - operand_names.size() + operand;
  }
  /// The slots that hold tensors, inputs first.
  [[nodiscard]] InlineVector<Slot, slot_count> tensor_slots() const;
  /// As errors spell it: "weight", "operand bias", "out".
  [[nodiscard]] std::string slot_name(Slot slot) const;

  const Op* op;
  InlineVector<Argument, first_result_slot> inputs;
  InlineVector<std::string_view, max_operands> operand_names;
  /// One for each result. Leave it empty to plan for fresh, contiguous results.
  InlineVector<Tensor, max_results> outputs;
};

}  // namespace opkiln
