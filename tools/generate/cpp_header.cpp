#include <fmt/core.h>

#include <cmath>

#include "generate.hpp"
#include "wording.hpp"

namespace opkiln::generate {
namespace {

constexpr std::string_view header = R"(// The typed C++ API, generated from the op declarations.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <string_view>

#include "opkiln/plan.hpp"
#include "opkiln/registry.hpp"

namespace opkiln {{
// Inline, so that an op may share its name with the namespace of its folder.
inline namespace typed {{
{}
}}  // namespace typed
}}  // namespace opkiln
)";

constexpr std::string_view arguments_and_call = R"(
struct {type} {{
{fields}}};

/// The call without its outputs, for a Problem and from that a Plan.
inline Call make_call(const {type}& arguments) {{
  static const Op& op = registry().op("{op}");
  Call call(op);
{assignments}  return call;
}}
)";

constexpr std::string_view function = R"(
{doc}inline void {op}(
    const {type}& arguments,{outputs}
    const RunOptions& options = {{}}) {{
  Call call = make_call(arguments);
{assignments}  run(call, options);
}}
)";

std::string_view value_type(ParameterKind kind) {
  switch (kind) {
    case ParameterKind::tensor:
      return "Tensor";
    case ParameterKind::number:
      return "double";
    case ParameterKind::tensor_or_number:
      return "Argument";
    case ParameterKind::integer:
      return "std::int64_t";
    case ParameterKind::integers:
      return "Integers";
    case ParameterKind::flag:
      return "bool";
    case ParameterKind::text:
      return "std::string_view";
    case ParameterKind::dtype:
      return "DType";
    case ParameterKind::operands:
      return "InlineVector<Operand, max_operands>";
  }
  return {};
}

/// A required setting is an optional too: leaving it out must be an error, and not a silent zero.
bool is_held_as_optional(const Parameter& parameter) {
  using enum ParameterKind;
  if (parameter.kind == tensor_or_number || parameter.kind == operands) return false;
  return parameter.optional || (parameter.kind != tensor && !has_default(parameter));
}

std::string literal(const Argument& value) {
  if (std::holds_alternative<std::monostate>(value)) return "{}";
  if (const auto* flag = std::get_if<bool>(&value)) return *flag ? "true" : "false";
  if (const auto* integers = std::get_if<Integers>(&value)) {
    return fmt::format("Integers{{{}}}", with_commas(*integers));
  }
  if (const auto* dtype = std::get_if<DType>(&value)) {
    return fmt::format("DType::{}", *dtype == DType::boolean ? "boolean" : to_string(*dtype));
  }
  if (const auto* number = std::get_if<double>(&value); number && std::isinf(*number)) {
    return fmt::format("{}std::numeric_limits<double>::infinity()", *number < 0 ? "-" : "");
  }
  return python_literal(value);
}

std::string field(const Parameter& parameter) {
  std::string type(value_type(parameter.kind));
  if (is_held_as_optional(parameter)) type = fmt::format("std::optional<{}>", type);
  const bool required = is_required(parameter);
  return fmt::format("{}  {} {}{};\n",
                     wrap(join({describe(parameter), required ? "Required." : ""}, " "), "  /// "),
                     type, parameter.name,
                     required ? "" : " = " + literal(parameter.default_value));
}

std::string assignment(const Parameter& parameter, Slot slot) {
  const std::string value = "arguments." + parameter.name;
  if (parameter.kind == ParameterKind::operands) {
    return fmt::format("  for (const auto& [name, value] : {}) call.add_operand(name, value);\n",
                       value);
  }
  return fmt::format("  call.inputs[{}] = {};\n", slot,
                     is_held_as_optional(parameter) ? "argument_from(" + value + ")" : value);
}

std::string declare(const Op& op) {
  const std::string type = camel_case(op.name) + "Arguments";
  std::string fields;
  std::string inputs;
  std::string number_fields;
  for (Slot slot = 0; slot < op.parameters.size(); ++slot) {
    Parameter parameter = op.parameters[slot];
    // What is usually a tensor stays one, and a number in its place gets a field at the end.
    const bool has_twin =
        parameter.kind == ParameterKind::tensor_or_number && !has_default(parameter);
    if (has_twin) parameter.kind = ParameterKind::tensor;
    fields += field(parameter);
    inputs += assignment(parameter, slot);
    if (!has_twin) continue;
    number_fields += fmt::format("  /// Takes the place of {0}.\n  Argument {0}_number = {{}};\n",
                                 parameter.name);
    inputs += fmt::format(
        "  if (arguments.{0}_number.index() > 0) call.inputs[{1}] = arguments.{0}_number;\n",
        parameter.name, slot);
  }
  fields += number_fields;
  std::string text =
      fmt::format(arguments_and_call, fmt::arg("op", op.name), fmt::arg("type", type),
                  fmt::arg("fields", fields), fmt::arg("assignments", inputs));
  const auto add_function = [&](const std::string& doc, std::string_view outputs,
                                std::string_view assignments) {
    text +=
        fmt::format(function, fmt::arg("doc", doc), fmt::arg("op", op.name), fmt::arg("type", type),
                    fmt::arg("outputs", outputs), fmt::arg("assignments", assignments));
  };

  std::string doc = wrap(op.doc, "/// ");
  std::string list_doc = "/// The same, with one output for each result that the call asks for.\n";
  std::string outputs;
  std::string assignments;
  bool count_varies = op.variable_results;
  for (const Result& result : op.results) {
    const std::string line = result.name + ' ' + describe(op, result);
    if (result.only_if.empty()) {
      doc += wrap("@param " + line, "/// ", "  ");
      outputs += fmt::format("\n    const Tensor& {},", result.name);
      assignments += fmt::format("  call.add_output({});\n", result.name);
    } else {
      list_doc += wrap("- " + line, "/// ", "  ");
      count_varies = true;
    }
  }
  add_function(doc, outputs, assignments);
  if (count_varies) {
    add_function(list_doc, "\n    const InlineVector<Tensor, max_results>& outputs,",
                 "  call.outputs.assign(outputs);\n");
  }
  return text;
}

}  // namespace

std::string cpp_header(Ops ops) {
  std::string declarations;
  for (const Op* op : ops) declarations += declare(*op);
  return fmt::format(header, declarations);
}

}  // namespace opkiln::generate
