#include "flashinfer.hpp"

#include <fmt/core.h>

#include <array>
#include <cerrno>
#include <charconv>
#include <cmath>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>

#include "opkiln/doctor.hpp"
#include "opkiln/registry.hpp"

namespace opkiln::cli::flashinfer {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::ordered_json;

constexpr std::size_t max_definition_bytes = std::size_t{1} << 20U;
constexpr int max_depth = 16;
constexpr int max_items = 4096;

template <class... Arguments>
[[noreturn]] void refuse(fmt::format_string<Arguments...> format, Arguments&&... arguments) {
  throw Error(ErrorCode::invalid_argument,
              fmt::format(format, std::forward<Arguments>(arguments)...));
}

/// For a message: escaped, and cut short.
std::string shown(const Json& value) {
  constexpr std::size_t longest = 80;
  const std::string text = value.dump(-1, ' ', true);
  return text.size() > longest ? text.substr(0, longest) + "..." : text;
}

Json parse(std::string_view text) {
  int items = 0;
  const auto guard = [&](int depth, Json::parse_event_t /*event*/, const Json& /*parsed*/) {
    if (depth > max_depth || ++items > max_items) {
      refuse("the JSON is past the limit of {} levels or {} items", max_depth, max_items);
    }
    return true;
  };
  try {
    return Json::parse(text, guard);
  } catch (const Json::exception& error) {
    const std::string_view cause = error.what();
    refuse("not valid JSON: {:.200}", cause.substr(cause.find("] ") + 2));
  }
}

const Json& member(const Json& object, std::string_view owner, const std::string& key,
                   Json::value_t type) {
  if (!object.contains(key)) refuse("{} lacks the key {}", owner, shown(key));
  const Json& value = object.at(key);
  if (value.type() == type) return value;
  refuse("{} of {} is {}, expected {}", shown(key), owner, shown(value),
         type == Json::value_t::number_unsigned ? "a whole number, zero or more"
                                                : fmt::format("a JSON {}", Json(type).type_name()));
}

const Json& object_in(const Json& object, std::string_view owner, const std::string& key) {
  return member(object, owner, key, Json::value_t::object);
}

std::string text_in(const Json& object, std::string_view owner, const std::string& key) {
  return member(object, owner, key, Json::value_t::string).get<std::string>();
}

std::int64_t size_in(const Json& object, std::string_view owner, const std::string& key) {
  const auto size = member(object, owner, key, Json::value_t::number_unsigned).get<std::uint64_t>();
  if (!std::in_range<std::int64_t>(size)) refuse("{} is {}, which is too large", shown(key), size);
  return static_cast<std::int64_t>(size);
}

std::string read_definition(const std::string& path) {
  std::string text(max_definition_bytes + 1, '\0');
  std::ifstream file(path, std::ios::binary);
  file.read(text.data(), std::ssize(text));
  if (!file.is_open() || file.bad()) {
    throw Error(ErrorCode::io, "cannot read it: " + std::generic_category().message(errno));
  }
  if (!file.eof()) refuse("it is past the limit of {} bytes", max_definition_bytes);
  text.resize(static_cast<std::size_t>(file.gcount()));
  return text;
}

/// Beside the Workload file, or where the FlashInfer Trace data set keeps it.
std::string find_definition(const std::string& workload_path, const std::string& name) {
  const fs::path file = fs::absolute(workload_path).lexically_normal();
  const fs::path folder = file.parent_path();
  const fs::path own = fs::path(file).replace_extension(".json");
  const fs::path named = name.empty() ? own.filename() : fs::path(name + ".json").filename();
  const fs::path in_data_set =
      folder.parent_path().parent_path() / "definitions" / folder.filename() / named;
  for (const fs::path& path : {folder / named, own, in_data_set}) {
    std::error_code ignored;
    if (path != file && fs::is_regular_file(path, ignored)) return path;
  }
  refuse(
      "this FlashInfer-Bench Workload needs its Definition, but there is no {}; "
      "name it with --definition",
      (folder / named).string());
}

/// An input or an output of a Definition.
struct Port {
  std::string name;
  std::vector<std::string> axes;
  std::string dtype;
};

std::vector<Port> ports_in(const Json& definition, const std::string& key) {
  std::vector<Port> ports;
  for (const auto& item : object_in(definition, "it", key).items()) {
    const std::string owner = shown(item.key());
    Port& port = ports.emplace_back(item.key());
    port.dtype = text_in(item.value(), owner, "dtype");
    if (item.value().value("shape", Json()).is_null()) continue;
    for (const Json& axis : member(item.value(), owner, "shape", Json::value_t::array)) {
      if (!axis.is_string()) refuse("{} has the axis {}, expected a name", owner, shown(axis));
      port.axes.push_back(axis.get<std::string>());
    }
  }
  return ports;
}

/// A Definition has no field for it, but states it in its reference code or its description.
std::optional<double> stated_epsilon(const Json& definition) {
  for (const auto& [key, lead] :
       {std::pair{"reference", "EPS = "}, std::pair{"description", "Epsilon is fixed at "}}) {
    const Json value = definition.value(key, Json());
    const std::string text = value.is_string() ? value.get<std::string>() : "";
    const std::size_t at = text.find(lead);
    if (at == std::string::npos) continue;
    double epsilon = 0;
    const char* start = text.data() + at + std::string_view(lead).size();
    if (std::from_chars(start, text.data() + text.size(), epsilon).ec == std::errc())
      return epsilon;
  }
  return std::nullopt;
}

Json figure(double value) {
  if (std::isfinite(value)) return value;
  return std::isnan(value) ? "NaN" : "Infinity";
}

std::string now() {
  const std::time_t seconds = std::time(nullptr);
  std::tm parts{};
  gmtime_r(&seconds, &parts);
  std::array<char, 32> text{};
  return {text.data(), std::strftime(text.data(), text.size(), "%FT%TZ", &parts)};
}

}  // namespace

/// A Definition, matched to an op.
class Definition {
 public:
  explicit Definition(const Json& json) : name_(text_in(json, "it", "name")) {
    const std::string op_type = text_in(json, "it", "op_type");
    if (op_type != "rmsnorm" && op_type != "gemm") {
      refuse("its op type is {}, expected rmsnorm (plain or with a fused add) or gemm",
             shown(op_type));
    }
    for (const auto& item : object_in(json, "it", "axes").items()) {
      const std::string owner = "the axis " + shown(item.key());
      if (text_in(item.value(), owner, "type") == "const") {
        constants_[item.key()] = size_in(item.value(), owner, "value");
      } else {
        variables_.push_back(item.key());
      }
    }
    outputs_ = ports_in(json, "outputs");
    const std::vector<Port> inputs = ports_in(json, "inputs");
    if (op_type == "gemm") {
      match_gemm(inputs);
    } else {
      match_norm(inputs, stated_epsilon(json));
    }
  }

  [[nodiscard]] const std::string& name() const { return name_; }

  [[nodiscard]] Problem problem_for(const Json& workload) const {
    const Axes axes = axes_of(object_in(workload, "the workload", "axes"));
    Call call(registry().op(op_));
    for (const auto& [parameter, port] : tensors_) call.set(parameter, tensor_of(port, axes));
    for (const auto& [parameter, value] : settings_) call.set(parameter, value);
    if (const Json::json_pointer given("/inputs/eps/value");
        takes_eps_ && workload.contains(given)) {
      if (!workload[given].is_number())
        refuse("eps is {}, expected a number", shown(workload[given]));
      call.set("eps", workload[given].get<double>());
    }
    Problem problem(call);
    for (std::size_t index = 0; index < outputs_.size(); ++index) {
      const std::string wanted = to_string(tensor_of(outputs_[index], axes));
      const std::string got =
          index < problem.results().size() ? to_string(problem.results()[index]) : "no such result";
      if (wanted == got) continue;
      refuse("the Definition's output {} is {}, but {} gives {}", shown(outputs_[index].name),
             wanted, op_, got);
    }
    return problem;
  }

 private:
  using Axes = std::map<std::string, std::int64_t>;

  /// Inputs are told apart by shape, since their names vary.
  void match_norm(const std::vector<Port>& inputs, std::optional<double> epsilon) {
    for (const Port& port : inputs) {
      if (port.axes.empty() && port.name == "eps") {
        takes_eps_ = true;
        continue;
      }
      const char* rows = tensors_.contains("x") ? "residual" : "x";
      if (port.axes.empty() ||
          !tensors_.emplace(port.axes.size() == 1 ? "weight" : rows, port).second) {
        refuse("it has the input {}, expected only rows, a residual, a weight and eps",
               shown(port.name));
      }
    }
    op_ = tensors_.contains("residual") ? "add_rms_norm" : "rms_norm";
    if (epsilon) settings_["eps"] = *epsilon;
    if (name_.starts_with("gemma_")) settings_["weight_offset"] = 1.0;
  }

  void match_gemm(const std::vector<Port>& inputs) {
    const auto is_matrix = [](const Port& port) { return port.axes.size() == 2; };
    if (inputs.size() != 2 || outputs_.size() != 1 || !std::ranges::all_of(inputs, is_matrix)) {
      refuse("it has {} inputs and {} outputs, expected the matrices of C = A @ B.T or A @ B",
             inputs.size(), outputs_.size());
    }
    const Port& a = inputs[0];
    const Port& b = inputs[1];
    if (b.axes[1] == a.axes[1]) {
      op_ = "linear";
      tensors_ = {{"x", a}, {"weight", b}};
    } else {
      op_ = "matmul";
      tensors_ = {{"a", a}, {"b", b}};
    }
    if (outputs_[0].dtype != a.dtype) settings_["out_dtype"] = parse_dtype(outputs_[0].dtype);
  }

  [[nodiscard]] Axes axes_of(const Json& given) const {
    Axes axes = constants_;
    for (const std::string& axis : variables_) axes[axis] = size_in(given, "\"axes\"", axis);
    for (const auto& item : given.items()) {
      const auto known = axes.find(item.key());
      if (known == axes.end()) refuse("the Definition has no axis {}", shown(item.key()));
      if (item.value() != known->second) {
        refuse("the axis {} is {}, but the Definition fixes it at {}", shown(item.key()),
               shown(item.value()), known->second);
      }
    }
    return axes;
  }

  static Tensor tensor_of(const Port& port, const Axes& axes) {
    Extents shape;
    for (const std::string& axis : port.axes) {
      if (!axes.contains(axis)) {
        refuse("{} has the axis {}, which the Definition lacks", shown(port.name), shown(axis));
      }
      shape.push_back(axes.at(axis));
    }
    return Tensor::fake(shape, parse_dtype(port.dtype));
  }

  std::string name_;
  Axes constants_;
  std::vector<std::string> variables_;
  std::vector<Port> outputs_;
  std::string op_;
  std::map<std::string, Port> tensors_;  ///< By the op's parameter.
  std::map<std::string, Argument> settings_;
  bool takes_eps_ = false;
};

const Definition& WorkloadReader::definition_named(const std::string& name) {
  std::shared_ptr<const Definition>& definition = definitions_[name];
  if (definition) return *definition;
  const std::string path =
      definition_path_.empty() ? find_definition(path_, name) : definition_path_;
  read_.push_back(path);
  try {
    definition = std::make_shared<const Definition>(parse(read_definition(path)));
    if (!name.empty() && definition->name() != name) {
      refuse("it is named {}, but the workload is for {}", shown(definition->name()), shown(name));
    }
  } catch (const Error& error) {
    throw Error(error.code(), fmt::format("the Definition {}: {}", path, error.what()));
  }
  return *definition;
}

std::optional<WorkloadCall> WorkloadReader::read(std::string_view line) {
  // Spares a recorded call a second parse.
  const auto mentions = [&](std::string_view key) { return line.find(key) != line.npos; };
  if (!mentions("\"workload\"") && !mentions("\"axes\"")) return std::nullopt;
  const Json record = parse(line);
  if (!record.is_object() || record.contains("op")) return std::nullopt;
  // A bare Workload, outside a Trace, does not name its Definition.
  const bool bare = record.contains("axes");
  const Json& workload = bare ? record : object_in(record, "the line", "workload");
  const Definition& definition =
      definition_named(bare ? "" : text_in(record, "the line", "definition"));
  return WorkloadCall{.call = {.problem = definition.problem_for(workload)},
                      .origin = {.definition = definition.name(), .workload = workload.dump()}};
}

std::string trace_record(const Origin& origin, const Evaluation& evaluation) {
  const CheckReport& check = evaluation.check;
  const KernelMetadata& kernel = check.kernel->metadata();
  std::string log = fmt::format(
      "{} kernel {} on random inputs, compared with opkiln's float64 reference. "
      "The Definition's reference was not run.",
      kernel.op, kernel.name);
  if (!check.passed) log += " " + check.failure;
  Json result{{"status", check.passed ? "PASSED" : "INCORRECT_NUMERICAL"},
              {"environment",
               {{"hardware", device_name(evaluation.device)}, {"libs", {{"opkiln", version()}}}}},
              {"timestamp", now()},
              {"log", log},
              {"correctness",
               {{"max_relative_error", figure(check.max_relative_error)},
                {"max_absolute_error", figure(check.max_absolute_error)},
                {"extra",
                 {{"elements_compared", check.elements_compared},
                  {"share_of_tolerance", figure(check.worst)}}}}},
              {"performance", nullptr}};
  if (check.passed) result["performance"]["latency_ms"] = evaluation.timing.microseconds / 1000;
  const Json record{{"definition", origin.definition},
                    {"solution", evaluation.solution},
                    {"workload", Json::parse(origin.workload)},
                    {"evaluation", result}};
  return record.dump(-1, ' ', false, Json::error_handler_t::replace) + '\n';
}

}  // namespace opkiln::cli::flashinfer
