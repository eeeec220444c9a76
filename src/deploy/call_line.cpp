// One call to and from one line of JSON. docs/formats.md describes the format.
#include <cmath>

#include "core/call_key.hpp"
#include "core/fail.hpp"
#include "core/text.hpp"
#include "deploy/call_line.hpp"
#include "opkiln/internal/call_identity.hpp"
#include "opkiln/internal/json.hpp"
#include "opkiln/recorded_call.hpp"
#include "opkiln/registry.hpp"
#include "user/definitions.hpp"

namespace opkiln {
namespace {

constexpr int format_version = 1;
constexpr std::size_t max_added_kernels = 256;

enum class Numbers : bool { kept, zeroed };

/// An axis of one element may have any stride. It gets the one that steps over the later axes.
Extents canonical_strides(const Tensor& tensor) {
  Extents strides = tensor.strides;
  std::int64_t span = 1;
  for (std::size_t axis = tensor.rank(); axis-- > 0;) {
    if (tensor.shape[axis] == 1) strides[axis] = span;
    span = std::max(span, tensor.shape[axis] * std::abs(strides[axis]));
  }
  return strides;
}

bool is_usual(const Tensor& tensor) {
  return tensor.is_contiguous() && tensor.alignment() == max_alignment;
}

struct Encoder {
  Json operator()(const auto& setting) const { return setting; }
  Json operator()(double number) const {
    if (std::isnan(number)) return "nan";
    if (std::isinf(number)) return number > 0 ? "inf" : "-inf";
    return number;
  }
  Json operator()(const Tensor& tensor) const {
    Json object{{"dtype", tensor.dtype}, {"shape", tensor.shape}};
    if (!tensor.is_contiguous()) object["strides"] = canonical_strides(tensor);
    if (tensor.alignment() < max_alignment) object["alignment"] = tensor.alignment();
    return object;
  }
};

bool is_default(const Argument& argument, const Parameter& parameter, Numbers numbers) {
  const auto* number = std::get_if<double>(&argument);
  if (number != nullptr && numbers == Numbers::kept) {
    return number_in(parameter.default_value) == *number;
  }
  return same_setting(parameter.default_value, argument);
}

std::string encode(const RecordedCall& recorded, Numbers numbers) {
  const Call& call = recorded.problem.call();
  const Op& op = *call.op;
  const auto value_at = [&](Slot slot) {
    const bool is_zeroed = numbers == Numbers::zeroed && holds_number(call, slot);
    const bool is_whole = std::holds_alternative<std::int64_t>(call.inputs[slot]);
    if (is_zeroed) return is_whole ? Json("whole") : Json(0);
    return std::visit(Encoder(), call.inputs[slot]);
  };
  Json line{{"version", format_version}, {"op", op.name}, {"arguments", Json::Object()}};
  for (Slot slot = 0; slot < op.parameters.size(); ++slot) {
    if (is_default(call.inputs[slot], op.parameters[slot], numbers)) continue;
    line["arguments"][op.parameters[slot].name] = value_at(slot);
  }
  for (std::size_t operand = 0; operand < call.operand_names.size(); ++operand) {
    line["operands"].push_back(Json{{"name", call.operand_names[operand]},
                                    {"value", value_at(call.operand_slot(operand))}});
  }
  if (!std::ranges::all_of(call.outputs, is_usual)) {
    for (const Tensor& output : call.outputs) line["outputs"].push_back(Encoder()(output));
  }
  for (const auto& [name, kernel] : recorded.options.kernels) {
    line["options"]["kernels"][name] = kernel;
  }
  if (recorded.options.batch_invariant) line["options"]["batch_invariant"] = true;
  if (!op.definition.empty())
    line["definitions"]["op"] = Json::parse(op.definition, "the definition");
  for (const std::string& kernel : user::added_kernels(op)) {
    line["definitions"]["kernels"].push_back(Json::parse(kernel, "the definition"));
  }
  return line.dump();
}

Tensor decode_tensor(const JsonField& field) {
  if (field.json().is<Json::Object>()) field.allow_only({"dtype", "shape", "strides", "alignment"});
  return field.tensor();
}

double decode_number(const JsonField& field) {
  if (const auto number = field.json().number()) return *number;
  const auto* text = field.json().get_if<std::string>();
  if (text != nullptr && (*text == "inf" || *text == "-inf" || *text == "nan"))
    return std::stod(*text);
  field.refuse(R"(a number, "inf", "-inf" or "nan")");
}

Argument decode_argument(const JsonField& field, ParameterKind kind) {
  if (field.json().is_null()) return {};
  switch (kind) {
    case ParameterKind::tensor:
      return decode_tensor(field);
    case ParameterKind::number:
      return decode_number(field);
    case ParameterKind::tensor_or_number:
      if (field.json().is<std::int64_t>()) return field.integer();
      return field.json().is<Json::Object>() ? Argument(decode_tensor(field))
                                             : decode_number(field);
    case ParameterKind::integer:
      return field.integer();
    case ParameterKind::flag:
      return field.flag();
    case ParameterKind::text:
      return std::string_view(field.text());
    case ParameterKind::dtype:
      return field.dtype();
    case ParameterKind::integers:
      return field.extents();
    case ParameterKind::operands:
      break;
  }
  field.refuse(R"(named operands under the line's key "operands")");
}

void restore_definitions(const JsonField& line) {
  const JsonField definitions = line["definitions"];
  definitions.allow_only({"op", "kernels"});
  if (definitions.has("op")) user::restore_op(definitions["op"].json().dump());
  if (!definitions.has("kernels")) return;
  const Op& op = registry().op(line["op"].text());
  for (const JsonField& kernel : definitions["kernels"].items(max_added_kernels)) {
    add_kernel(op, parse_kernel_definition(kernel.json().dump()));
  }
}

Problem decode_problem(const JsonField& line) {
  const Op& op = registry().op(line["op"].text());
  Call call(op);
  const JsonField arguments = line["arguments"];
  for (const std::string& name : arguments.keys()) {
    const Slot slot = op.slot_of(name);
    call.inputs[slot] = decode_argument(arguments[name], op.parameters[slot].kind);
  }
  if (line.has("operands")) {
    for (const JsonField& operand : line["operands"].items(max_operands)) {
      operand.allow_only({"name", "value"});
      call.add_operand(operand["name"].text(),
                       decode_argument(operand["value"], ParameterKind::tensor_or_number));
    }
  }
  if (line.has("outputs")) {
    for (const JsonField& output : line["outputs"].items(max_results))
      call.add_output(decode_tensor(output));
  }
  return Problem(call);
}

Options decode_options(const JsonField& field) {
  field.allow_only({"kernels", "batch_invariant"});
  Options options;
  if (field.has("batch_invariant")) options.batch_invariant = field["batch_invariant"].flag();
  if (!field.has("kernels")) return options;
  const JsonField kernels = field["kernels"];
  for (const std::string& name : kernels.keys()) {
    const Op& op = registry().op(name);
    options.kernels[op.name] = kernels[name].text();
  }
  return options;
}

}  // namespace

bool is_unfinished_line(std::string_view text) {
  const std::string start = fmt::format(R"({{"version":{},"op":")", format_version);
  return text.starts_with(start) ? Json::is_cut_short(text) : start.starts_with(text);
}

bool looks_like_call(std::string_view line) try {
  return Json::parse(line, "the line").find("op") != nullptr;
} catch (const Error&) {
  return false;
}

std::string identity_of_line(std::string_view line) {
  Json json = Json::parse(line, "the line");
  if (json.find("definitions") == nullptr) return identity_of(parse_call(line));
  // Its op may not be this process's. The numbers are the only values that are not whole.
  if (const auto* arguments = json["arguments"].get_if<Json::Object>()) {
    Json::Object kept = *arguments;
    std::erase_if(kept, [](const Json::Member& each) { return each.value.is<double>(); });
    json["arguments"] = std::move(kept);
  }
  return json.dump();
}

std::string to_line(const RecordedCall& call) { return encode(call, Numbers::kept); }
std::string internal::identity_of(const RecordedCall& call) {
  return encode(call, Numbers::zeroed);
}

RecordedCall parse_call(std::string_view line) {
  const Json json = Json::parse(line, "the line");
  const JsonField root(json, "the line");
  // The version comes first, since a newer one may have keys that this one would refuse.
  const std::int64_t version = root["version"].integer();
  if (version > format_version) {
    fail(ErrorCode::invalid_argument,
         "the call has format {}, from a newer opkiln; this one reads up to {}", version,
         format_version);
  }
  if (version < 1) root["version"].refuse("1 or more");
  root.allow_only({"version", "op", "arguments", "operands", "outputs", "options", "definitions"});
  if (root.has("definitions")) restore_definitions(root);
  return {.problem = decode_problem(root),
          .options = root.has("options") ? decode_options(root["options"]) : Options()};
}

}  // namespace opkiln
