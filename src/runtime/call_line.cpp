// One call to and from one line of JSON. docs/formats.md describes the format.
#include <cmath>

#include "core/call_key.hpp"
#include "core/fail.hpp"
#include "core/json_field.hpp"
#include "core/text.hpp"
#include "opkiln/internal/call_identity.hpp"
#include "opkiln/recorded_call.hpp"
#include "opkiln/registry.hpp"
#include "runtime/call_line.hpp"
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
  Numbers numbers;

  Json operator()(std::monostate /*none*/) const { return nullptr; }
  Json operator()(bool flag) const { return flag; }
  Json operator()(std::int64_t integer) const { return integer; }
  Json operator()(std::string_view text) const { return text; }
  Json operator()(DType dtype) const { return to_string(dtype); }
  Json operator()(double number) const {
    if (numbers == Numbers::zeroed) return 0;
    if (std::isnan(number)) return "nan";
    if (std::isinf(number)) return number > 0 ? "inf" : "-inf";
    return number;
  }
  Json operator()(const Integers& integers) const {
    return Json::array_t(integers.begin(), integers.end());
  }
  Json operator()(const Tensor& tensor) const {
    const Encoder& list = *this;
    Json object{{"dtype", to_string(tensor.dtype)}, {"shape", list(tensor.shape)}};
    if (!tensor.is_contiguous()) object["strides"] = list(canonical_strides(tensor));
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
  const Encoder encoder{numbers};
  Json line{{"version", format_version}, {"op", op.name}, {"arguments", Json::object()}};
  for (Slot slot = 0; slot < op.parameters.size(); ++slot) {
    if (is_default(call.inputs[slot], op.parameters[slot], numbers)) continue;
    line["arguments"][op.parameters[slot].name] = std::visit(encoder, call.inputs[slot]);
  }
  for (std::size_t operand = 0; operand < call.operand_names.size(); ++operand) {
    line["operands"].push_back(
        Json{{"name", call.operand_names[operand]},
             {"value", std::visit(encoder, call.inputs[call.operand_slot(operand)])}});
  }
  if (!std::ranges::all_of(call.outputs, is_usual)) {
    for (const Tensor& output : call.outputs) line["outputs"].push_back(encoder(output));
  }
  for (const auto& [name, kernel] : recorded.options.kernels) {
    line["options"]["kernels"][name] = kernel;
  }
  if (recorded.options.batch_invariant) line["options"]["batch_invariant"] = true;
  if (!op.definition.empty()) line["definitions"]["op"] = Json::parse(op.definition);
  for (const std::string& kernel : user::added_kernels(op)) {
    line["definitions"]["kernels"].push_back(Json::parse(kernel));
  }
  return line.dump(-1, ' ', false, Json::error_handler_t::replace);
}

Argument decode_argument(const Field& field, ParameterKind kind) {
  if (field.json().is_null()) return {};
  switch (kind) {
    case ParameterKind::tensor:
      return field.tensor();
    case ParameterKind::number:
      return field.number();
    case ParameterKind::tensor_or_number:
      return field.json().is_structured() ? Argument(field.tensor()) : Argument(field.number());
    case ParameterKind::integer:
      return field.integer();
    case ParameterKind::flag:
      return field.flag();
    case ParameterKind::text:
      return field.text();
    case ParameterKind::dtype:
      return field.dtype();
    case ParameterKind::integers:
      return field.extents();
    case ParameterKind::operands:
      break;
  }
  field.refuse(R"(named operands under the line's key "operands")");
}

void restore_definitions(const Field& line) {
  const Field definitions = line["definitions"];
  definitions.allow_only({"op", "kernels"});
  if (definitions.has("op")) user::restore_op(definitions["op"].json().dump());
  if (!definitions.has("kernels")) return;
  const Op& op = registry().op(line["op"].text());
  for (const Field& kernel : definitions["kernels"].items(max_added_kernels)) {
    add_kernel(op, parse_kernel_definition(kernel.json().dump()));
  }
}

Problem decode_problem(const Field& line) {
  const Op& op = registry().op(line["op"].text());
  Call call(op);
  const Field arguments = line["arguments"];
  for (const auto& [name, value] : arguments.members()) {
    const Slot slot = op.slot_of(name);
    call.inputs[slot] = decode_argument(arguments[name], op.parameters[slot].kind);
  }
  if (line.has("operands")) {
    for (const Field& operand : line["operands"].items(max_operands)) {
      operand.allow_only({"name", "value"});
      call.add_operand(operand["name"].text(),
                       decode_argument(operand["value"], ParameterKind::tensor_or_number));
    }
  }
  if (line.has("outputs")) {
    for (const Field& output : line["outputs"].items(max_results)) call.add_output(output.tensor());
  }
  return Problem(call);
}

Options decode_options(const Field& field) {
  field.allow_only({"kernels", "batch_invariant"});
  Options options;
  if (field.has("batch_invariant")) options.batch_invariant = field["batch_invariant"].flag();
  if (!field.has("kernels")) return options;
  const Field kernels = field["kernels"];
  for (const auto& [name, kernel] : kernels.members()) {
    const Op& op = registry().op(name);
    options.kernels[op.name] = kernels[name].text();
  }
  return options;
}

Json parse_json(std::string_view line) {
  check_line_length(line.size());
  try {
    return Json::parse(line, ParseGuard("the line"));
  } catch (const Json::parse_error& error) {
    if (error.byte > line.size()) {
      fail(ErrorCode::invalid_argument,
           "the JSON is cut short, expected one whole call on each line");
    }
    fail(ErrorCode::invalid_argument, "not valid JSON at column {}, after {}", error.byte,
         opkiln::quoted(line.substr(error.byte - std::min<std::size_t>(error.byte, 30),
                                    std::min<std::size_t>(error.byte, 30))));
  } catch (const Json::out_of_range&) {
    fail(ErrorCode::invalid_argument, "a number is too large for float64");
  }
}

}  // namespace

void check_line_length(std::size_t bytes) {
  if (bytes > max_line_bytes) {
    fail(ErrorCode::invalid_argument, "the line is past the limit of {} bytes", max_line_bytes);
  }
}

bool is_unfinished_line(std::string_view text) {
  const std::string start = fmt::format(R"({{"version":{},"op":")", format_version);
  if (!text.starts_with(start)) return start.starts_with(text);
  try {
    return Json::parse(text, ParseGuard("the line")).is_discarded();
  } catch (const Json::parse_error& error) {
    return error.byte > text.size();
  } catch (const std::exception&) {
    return false;
  }
}

bool looks_like_call(std::string_view line) try {
  return Json::parse(line, ParseGuard("the line")).contains("op");
} catch (const std::exception&) {
  return false;
}

std::string identity_of_line(std::string_view line) {
  Json json = parse_json(line);
  if (!json.contains("definitions")) return identity_of(parse_call(line));
  // Its op may not be this process's. The numbers are the only values that are not whole.
  if (json.contains("arguments") && json["arguments"].is_object()) {
    Json kept = Json::object();
    for (const auto& [name, value] : json["arguments"].items()) {
      if (!value.is_number_float()) kept[name] = value;
    }
    json["arguments"] = kept;
  }
  return json.dump();
}

std::string to_line(const RecordedCall& call) { return encode(call, Numbers::kept); }
std::string internal::identity_of(const RecordedCall& call) {
  return encode(call, Numbers::zeroed);
}

RecordedCall parse_call(std::string_view line) {
  const Json json = parse_json(line);
  const Field root(json, "");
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
