#include "flashinfer.hpp"

#include <fmt/core.h>

#include <array>
#include <charconv>
#include <cmath>
#include <ctime>
#include <filesystem>

#include "commands.hpp"
#include "opkiln/doctor.hpp"
#include "opkiln/internal/json.hpp"
#include "opkiln/internal/replacement.hpp"
#include "opkiln/registry.hpp"

namespace opkiln::cli::flashinfer {
namespace {

namespace fs = std::filesystem;

std::string shown(const Json& value) { return value.shown(); }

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

std::vector<Port> ports_in(const JsonField& ports) {
  std::vector<Port> found;
  for (const std::string& name : ports.keys()) {
    const JsonField port = ports[name];
    const bool is_scalar = !port.has("shape") || port["shape"].json().is_null();
    found.push_back({.name = name, .dtype = port["dtype"].text()});
    if (!is_scalar) found.back().axes = port["shape"].texts();
  }
  return found;
}

/// A Definition has no field for it, but states it in its reference code or its description.
std::optional<double> stated_epsilon(const Json& definition) {
  for (const auto& [key, lead] :
       {std::pair{"reference", "EPS = "}, std::pair{"description", "Epsilon is fixed at "}}) {
    const Json* value = definition.find(key);
    if (value == nullptr || !value->is<std::string>()) continue;
    const std::string& text = *value->get_if<std::string>();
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
  explicit Definition(const JsonField& json) : name_(json["name"].text()) {
    const std::string op_type = json["op_type"].text();
    if (op_type != "rmsnorm" && op_type != "gemm") {
      refuse("its op type is {}, expected rmsnorm (plain or with a fused add) or gemm",
             shown(op_type));
    }
    for (const std::string& name : json["axes"].keys()) {
      if (const JsonField axis = json["axes"][name]; axis["type"].text() == "const") {
        constants_[name] = axis["value"].count();
      } else {
        variables_.push_back(name);
      }
    }
    outputs_ = ports_in(json["outputs"]);
    const std::vector<Port> inputs = ports_in(json["inputs"]);
    if (op_type == "gemm") {
      match_gemm(inputs);
    } else {
      match_norm(inputs, stated_epsilon(json.json()));
    }
  }

  [[nodiscard]] const std::string& name() const { return name_; }

  [[nodiscard]] Problem problem_for(const JsonField& workload) const {
    const Axes axes = axes_of(workload["axes"]);
    Call call(registry().op(op_));
    for (const auto& [parameter, port] : tensors_) call.set(parameter, tensor_of(port, axes));
    for (const auto& [parameter, value] : settings_) call.set(parameter, value);
    if (takes_eps_ && workload.has("inputs") && workload["inputs"].has("eps")) {
      const JsonField eps = workload["inputs"]["eps"];
      if (eps.has("value")) call.set("eps", eps["value"].number());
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

  [[nodiscard]] Axes axes_of(const JsonField& given) const {
    Axes axes = constants_;
    for (const std::string& axis : variables_) axes[axis] = given[axis].count();
    for (const std::string& axis : given.keys()) {
      if (!axes.contains(axis)) refuse("the Definition has no axis {}", shown(axis));
      if (given[axis].count() == axes[axis]) continue;
      refuse("the axis {} is {}, but the Definition fixes it at {}", shown(axis),
             given[axis].count(), axes[axis]);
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
    const Json json = Json::parse(read_file(path, Json::max_bytes), "it");
    definition = std::make_shared<const Definition>(JsonField(json, "it"));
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
  const Json json = Json::parse(line, "the line");
  if (!json.is<Json::Object>() || json.find("op") != nullptr) return std::nullopt;
  const JsonField record(json, "the line");
  // A bare Workload, outside a Trace, does not name its Definition.
  const bool bare = record.has("axes");
  const JsonField workload = bare ? record : record["workload"];
  const Definition& definition = definition_named(bare ? "" : record["definition"].text());
  return WorkloadCall{
      .call = {.problem = definition.problem_for(workload)},
      .origin = {.definition = definition.name(), .workload = workload.json().dump()}};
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
              {"performance", Json()}};
  if (check.passed) result["performance"]["latency_ms"] = evaluation.timing.microseconds / 1000;
  const Json record{{"definition", origin.definition},
                    {"solution", evaluation.solution},
                    {"workload", Json::parse(origin.workload, "the workload")},
                    {"evaluation", result}};
  return record.dump() + '\n';
}

}  // namespace opkiln::cli::flashinfer
