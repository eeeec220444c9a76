#include "core/validation.hpp"

#include <algorithm>
#include <array>

#include "core/call_key.hpp"
#include "core/fail.hpp"
#include "core/overlap.hpp"
#include "core/shape_pattern.hpp"
#include "core/text.hpp"

namespace opkiln {
namespace {

template <class... Arguments>
[[noreturn]] void refuse(const Call& call, Slot slot, fmt::format_string<Arguments...> format,
                         Arguments&&... arguments) {
  call.op->refuse(call.slot_name(slot) + " " +
                  fmt::format(format, std::forward<Arguments>(arguments)...));
}

/// Null if the argument is of the kind; otherwise the kind in words.
const char* missed_kind(const Argument& argument, ParameterKind kind) {
  const bool tensor = std::holds_alternative<Tensor>(argument);
  switch (kind) {
    case ParameterKind::tensor:
      return tensor ? nullptr : "a tensor";
    case ParameterKind::number:
      return number_in(argument) ? nullptr : "a number";
    case ParameterKind::tensor_or_number:
      return tensor || number_in(argument) ? nullptr : "a tensor or a number";
    case ParameterKind::integer:
      return std::holds_alternative<std::int64_t>(argument) ? nullptr : "an integer";
    case ParameterKind::flag:
      return std::holds_alternative<bool>(argument) ? nullptr : "true or false";
    case ParameterKind::text:
      return std::holds_alternative<std::string_view>(argument) ? nullptr : "text";
    case ParameterKind::dtype:
      return std::holds_alternative<DType>(argument) ? nullptr : "a dtype";
    case ParameterKind::operands:
      return "named operands";
    case ParameterKind::integers:
      return std::holds_alternative<Integers>(argument) ? nullptr : "a list of integers";
  }
  return nullptr;
}

void check_tensor(const Call& call, Slot slot, const Parameter& parameter) {
  const Tensor& tensor = call.tensor(slot);
  if (const Status status = well_formed(tensor); !status) refuse(call, slot, "{}", status.error());
  if (!parameter.dtypes.empty() && !parameter.dtypes.contains(tensor.dtype)) {
    refuse(call, slot, "has dtype {}, expected {}", to_string(tensor.dtype),
           to_string(parameter.dtypes));
  }
  if (parameter.dtype_of.empty()) return;
  const Tensor* model = call.find_tensor(call.op->slot_of(parameter.dtype_of));
  if (model != nullptr && model->dtype != tensor.dtype) {
    refuse(call, slot, "has dtype {}, expected {} as {} has", to_string(tensor.dtype),
           to_string(model->dtype), parameter.dtype_of);
  }
}

void check_input(Call& call, Slot slot, const Parameter& parameter, ParameterKind kind) {
  Argument& argument = call.inputs[slot];
  if (const char* expected = missed_kind(argument, kind)) {
    refuse(call, slot, "is {}, expected {}", call.has(slot) ? to_string(argument) : "missing",
           expected);
  }
  if (const auto number = number_in(argument)) {
    check_minimum(*call.op, slot, *number);
    if (takes_integers(parameter)) {
      if (std::holds_alternative<double>(argument)) {
        refuse(call, slot, "is the float {}, expected a tensor or an integer of 64 bits", *number);
      }
    } else if (parameter.kind != ParameterKind::integer &&
               parameter.kind != ParameterKind::operands) {
      argument = *number;
    }
  } else if (const auto* text = std::get_if<std::string_view>(&argument)) {
    if (!parameter.choices.empty() && std::ranges::count(parameter.choices, *text) == 0) {
      refuse(call, slot, "is {}, expected {}", quoted(*text), one_of(parameter.choices));
    }
  } else if (const auto* dtype = std::get_if<DType>(&argument)) {
    if (!parameter.dtypes.empty() && !parameter.dtypes.contains(*dtype)) {
      refuse(call, slot, "is {}, expected {}", to_string(*dtype), to_string(parameter.dtypes));
    }
  } else if (const auto* integers = std::get_if<Integers>(&argument)) {
    for (const std::int64_t each : *integers)
      check_minimum(*call.op, slot, static_cast<double>(each));
  } else if (kind != ParameterKind::flag) {
    check_tensor(call, slot, parameter);
  }
}

void check_operands(Call& call) {
  const Op& op = *call.op;
  const auto parameter =
      std::ranges::find(op.parameters, ParameterKind::operands, &Parameter::kind);
  for (std::size_t operand = 0; operand < call.operand_names.size(); ++operand) {
    const std::string_view name = call.operand_names[operand];
    if (parameter == op.parameters.end()) {
      op.refuse(fmt::format("takes no named operands, but got {}", quoted(name)));
    }
    if (!is_identifier(name)) {
      op.refuse(fmt::format("an operand is named {}, expected letters, digits and underscores",
                            quoted(name)));
    }
    const Slot slot = call.operand_slot(operand);
    if (std::ranges::count(call.operand_names, name) > 1) refuse(call, slot, "is given twice");
    check_input(call, slot, *parameter, ParameterKind::tensor_or_number);
  }
}

/// The slot of the first tensor to name each axis.
using Binders = InlineVector<std::optional<Slot>, max_axes>;

void bind_axes(Inference& inference, Slot slot, Binders& binders) {
  const Call& call = inference.call;
  const Parameter& parameter = call.op->parameters[slot];
  const ShapePattern pattern(*call.op, parameter.shape);
  const Extents& shape = call.tensor(slot).shape;
  const bool grouped = pattern.group != ShapePattern::no_group;
  const std::size_t fixed = pattern.axes.size() - (grouped ? 1 : 0);
  if (!pattern.fits(shape.size())) {
    if (pattern.is_open) return;
    refuse(call, slot, "has shape {}, expected {}{} {}: [{}]", to_string(shape),
           grouped ? "at least " : "", fixed, fixed == 1 ? "axis" : "axes", parameter.shape);
  }
  const std::int64_t* next = shape.data();
  for (std::size_t entry = 0; entry < pattern.axes.size(); ++entry) {
    const std::size_t axis = pattern.axes[entry];
    const Extents extents(std::span(next, entry == pattern.group ? shape.size() - fixed : 1));
    next += extents.size();
    Extents& bound = inference.axes[axis];
    std::optional<Slot>& binder = binders[axis];
    if (!binder) {
      binder = slot;
      bound = extents;
    } else if (bound != extents) {
      const std::string& name = call.op->axes[axis].name;
      if (entry == pattern.group || bound.size() != 1) {
        refuse(call, slot, "has {} = {}, expected {} as in {}", name, to_string(extents),
               to_string(bound), call.slot_name(*binder));
      }
      refuse(call, slot, "has {} elements along {}, expected {} as in {}", extents[0], name,
             bound[0], call.slot_name(*binder));
    }
  }
}

bool is_asked(const Call& call, const Result& result) {
  return result.only_if.empty() || call.get<bool>(call.op->slot_of(result.only_if));
}

/// Adds it if each of its axes `is_known`.
void derive_result(Inference& inference, const Result& result, const auto& is_known) {
  const Op& op = *inference.call.op;
  if (!is_asked(inference.call, result)) return;
  Extents shape;
  for (const std::size_t axis : ShapePattern(op, result.shape).axes) {
    if (!is_known(axis)) return;
    if (shape.size() + inference.axes[axis].size() > max_rank) {
      op.refuse(fmt::format("{} would have more than the limit of {} axes", result.name, max_rank));
    }
    for (const std::int64_t extent : inference.axes[axis]) shape.push_back(extent);
  }
  inference.results.push_back(Tensor::fake(shape, result_dtype(inference.call, result)));
}

void check_writable(const Call& call, Slot slot) {
  if (overlaps_itself(call.tensor(slot))) {
    refuse(call, slot, "is written, but its elements overlap each other: {}",
           to_string(call.tensor(slot)));
  }
}

}  // namespace

DType result_dtype(const Call& call, const Result& result) {
  const Op& op = *call.op;
  if (!result.dtype_parameter.empty() && call.has(op.slot_of(result.dtype_parameter))) {
    return call.get<DType>(op.slot_of(result.dtype_parameter));
  }
  return result.dtype_of.empty() ? result.dtype : call.tensor(op.slot_of(result.dtype_of)).dtype;
}

void check_inputs(Call& call) {
  const Op& op = *call.op;
  if (call.inputs.size() != op.parameters.size() + call.operand_names.size()) {
    op.refuse(fmt::format("got {} arguments, expected {}", call.inputs.size(),
                          op.parameters.size() + call.operand_names.size()));
  }
  for (Slot slot = 0; slot < op.parameters.size(); ++slot) {
    const Parameter& parameter = op.parameters[slot];
    if (!call.has(slot) && (parameter.optional || parameter.kind == ParameterKind::operands)) {
      continue;
    }
    check_input(call, slot, parameter, parameter.kind);
    if (parameter.mutated) check_writable(call, slot);
  }
  check_operands(call);
}

std::optional<Device> common_device(const Call& call) {
  std::optional<Slot> first;
  for (const Slot slot : call.tensor_slots()) {
    const Tensor& tensor = call.tensor(slot);
    if (tensor.is_fake()) continue;
    if (!first) first = slot;
    if (tensor.device != call.tensor(*first).device) {
      refuse(call, slot, "is on {}, expected {} as {} is", to_string(tensor.device),
             to_string(call.tensor(*first).device), call.slot_name(*first));
    }
  }
  return first ? std::optional(call.tensor(*first).device) : std::nullopt;
}

void infer_results(Inference& inference) {
  const Op& op = *inference.call.op;
  inference.axes.resize(op.axes.size());
  Binders binders;
  binders.resize(op.axes.size());
  for (Slot slot = 0; slot < op.parameters.size(); ++slot) {
    if (inference.call.find_tensor(slot) != nullptr) bind_axes(inference, slot, binders);
  }
  if (!op.variable_results) {
    const auto is_bound = [&](std::size_t axis) { return binders[axis].has_value(); };
    for (const Result& result : op.results) derive_result(inference, result, is_bound);
  }
  if (op.refine) op.refine(inference);
}

void derive_results(Inference& inference) {
  inference.results.clear();
  for (const Result& result : inference.call.op->results) {
    derive_result(inference, result, [](std::size_t /*axis*/) { return true; });
  }
}

void check_outputs(const Call& call, std::span<const Tensor> results) {
  if (call.outputs.size() != results.size()) {
    call.op->refuse(
        fmt::format("out has {} tensors, expected {}", call.outputs.size(), results.size()));
  }
  for (std::size_t result = 0; result < results.size(); ++result) {
    const Slot slot = result_slot(result);
    const Tensor& given = call.outputs[result];
    const Tensor& expected = results[result];
    if (const Status status = well_formed(given); !status) refuse(call, slot, "{}", status.error());
    if (given.shape != expected.shape) {
      refuse(call, slot, "has shape {}, expected {}", to_string(given.shape),
             to_string(expected.shape));
    }
    if (given.dtype != expected.dtype) {
      refuse(call, slot, "has dtype {}, expected {}", to_string(given.dtype),
             to_string(expected.dtype));
    }
    check_writable(call, slot);
  }
}

}  // namespace opkiln
