#include "cases.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <iterator>
#include <map>
#include <memory>
#include <string_view>
#include <utility>

#include "call_files.hpp"
#include "opkiln/device.hpp"
#include "opkiln/internal/call_identity.hpp"
#include "opkiln/registry.hpp"

namespace opkiln::cli {
namespace {

struct Assignment {
  std::string_view name;
  std::string_view value;
};

[[noreturn]] void refuse_value(const Op& op, const Assignment& given, std::string_view expected) {
  op.refuse(fmt::format("{} is \"{}\", expected {}", given.name, given.value, expected));
}

[[noreturn]] void refuse_name(const Op& op, std::string_view name) {
  std::string known;
  for (const Axis& axis : op.axes) known += axis.name + ", ";
  for (const Parameter& parameter : op.parameters) known += parameter.name + ", ";
  op.refuse(fmt::format("has no axis or parameter \"{}\"; expected {}or dtype", name, known));
}

template <class Number>
Number parse_number(const Op& op, const Assignment& given, std::string_view expected) {
  Number number{};
  const char* end = std::to_address(given.value.end());
  const auto parsed = std::from_chars(std::to_address(given.value.begin()), end, number);
  if (parsed.ec != std::errc() || parsed.ptr != end) refuse_value(op, given, expected);
  return number;
}

/// As in "1,128", or "[1, 128]" as lists are printed.
Integers parse_integers(const Op& op, const Assignment& given) {
  constexpr std::string_view expected = "at most 8 whole numbers with commas between them";
  std::string_view rest = given.value;
  if (rest.starts_with('[') && rest.ends_with(']')) rest = rest.substr(1, rest.size() - 2);
  Integers integers;
  while (true) {
    while (rest.starts_with(' ')) rest.remove_prefix(1);
    if (integers.size() == max_rank) refuse_value(op, given, expected);
    const char* begin = std::to_address(rest.begin());
    const auto parsed =
        std::from_chars(begin, std::to_address(rest.end()), integers.emplace_back());
    rest.remove_prefix(static_cast<std::size_t>(parsed.ptr - begin));
    if (parsed.ec == std::errc() && rest.empty()) return integers;
    if (parsed.ec != std::errc() || !rest.starts_with(',')) refuse_value(op, given, expected);
    rest.remove_prefix(1);
  }
}

DType parse_dtype_of(const Op& op, const Assignment& given) {
  try {
    return parse_dtype(given.value);
  } catch (const Error& error) {
    op.refuse(fmt::format("in {}={}: {}", given.name, given.value, error.what()));
  }
}

/// Where a number may stand in for a tensor, a dtype asks for the tensor.
bool names_a_tensor(const Parameter& parameter, const Assignment& given) {
  if (parameter.kind != ParameterKind::tensor_or_number)
    return parameter.kind == ParameterKind::tensor;
  return std::holds_alternative<std::monostate>(parameter.default_value) &&
         std::ranges::any_of(all_dtypes,
                             [&](DType dtype) { return to_string(dtype) == given.value; });
}

Argument parse_setting(const Op& op, const Parameter& parameter, const Assignment& given) {
  if (parameter.optional && given.value == "none") return {};
  switch (parameter.kind) {
    case ParameterKind::tensor_or_number:
      if (parameter.dtypes.contains(DType::int64)) {
        return parse_number<std::int64_t>(op, given, "a whole number");
      }
      [[fallthrough]];
    case ParameterKind::number:
      return parse_number<double>(op, given, "a number");
    case ParameterKind::integer:
      return parse_number<std::int64_t>(op, given, "a whole number");
    case ParameterKind::integers:
      return parse_integers(op, given);
    case ParameterKind::flag:
      if (given.value != "true" && given.value != "false") refuse_value(op, given, "true or false");
      return given.value == "true";
    case ParameterKind::text:
      return given.value;
    case ParameterKind::dtype:
      return parse_dtype_of(op, given);
    default:
      op.refuse(fmt::format("{} cannot be given on the command line", given.name));
  }
}

template <class T>
void put(std::vector<std::pair<std::string, T>>& entries, std::string_view name, const T& value) {
  const auto entry = std::ranges::find(entries, name, &std::pair<std::string, T>::first);
  if (entry == entries.end()) {
    entries.emplace_back(name, value);
  } else {
    entry->second = value;
  }
}

bool is_axis(const Op& op, std::string_view name) {
  return std::ranges::find(op.axes, name, &Axis::name) != op.axes.end();
}

Case make_case(const Op& op, Workload workload, const std::vector<Assignment>& assignments) {
  std::vector<std::pair<Slot, DType>> tensor_dtypes;
  bool resized = false;
  for (const Assignment& given : assignments) {
    const auto parameter = std::ranges::find(op.parameters, given.name, &Parameter::name);
    if (is_axis(op, given.name)) {
      constexpr std::string_view expected = "a whole number, zero or more";
      const auto extent = parse_number<std::int64_t>(op, given, expected);
      if (extent < 0) refuse_value(op, given, expected);
      put(workload.axes, given.name, extent);
      resized = true;
    } else if (parameter == op.parameters.end()) {
      if (given.name != "dtype") refuse_name(op, given.name);
      workload.dtype = parse_dtype_of(op, given);
    } else if (names_a_tensor(*parameter, given)) {
      std::erase(workload.optional_tensors, given.name);
      if (parameter->optional && given.value == "none") continue;
      if (parameter->optional) workload.optional_tensors.emplace_back(given.name);
      tensor_dtypes.emplace_back(op.slot_of(given.name), parse_dtype_of(op, given));
    } else {
      put(workload.settings, given.name, parse_setting(op, *parameter, given));
    }
  }
  Call call = example_call(op, workload);
  for (const auto& [slot, dtype] : tensor_dtypes) {
    if (Tensor* tensor = call.find_tensor(slot)) tensor->dtype = dtype;
  }
  const Problem validated(call);
  // Only now, since the op may complete its example by the name.
  if (resized) workload.name.clear();
  return {.call = call, .workload = std::move(workload)};
}

struct Words {
  explicit Words(const std::vector<std::string>& words) {
    for (const std::string_view word : words) {
      const std::size_t equals = word.find('=');
      if (equals != std::string_view::npos) {
        assignments.push_back({.name = word.substr(0, equals), .value = word.substr(equals + 1)});
      } else if (op == nullptr) {
        op = &registry().op(word);
      } else {
        refuse("\"{}\" follows the op {}, expected name=value", word, op->name);
      }
    }
  }

  const Op* op = nullptr;
  std::vector<Assignment> assignments;
};

std::vector<Case> cases_of_one_op(const Words& words, const std::string& workload) {
  const Op& op = *words.op;
  const bool resized = std::ranges::any_of(
      words.assignments, [&](const Assignment& given) { return is_axis(op, given.name); });
  std::vector<Case> cases;
  if (workload.empty() && !resized && !op.workloads.empty()) {
    for (const Workload& each : op.workloads)
      cases.push_back(make_case(op, each, words.assignments));
    return cases;
  }
  const Workload first = op.workloads.empty() ? Workload() : op.workloads.front();
  cases.push_back(
      make_case(op, workload.empty() ? first : op.workload(workload), words.assignments));
  cases.back().singled_out = true;
  return cases;
}

std::vector<Case> cases_of_every_op(const Words& words, const std::string& workload) {
  for (const Assignment& given : words.assignments) {
    if (given.name != "dtype") refuse("{}={} needs an op", given.name, given.value);
  }
  std::vector<Case> cases;
  for (const Op* op : registry().ops()) {
    for (const Workload& each : op->workloads) {
      if (!workload.empty() && each.name != workload) continue;
      cases.push_back(make_case(*op, each, words.assignments));
      cases.back().singled_out = !workload.empty();
    }
  }
  if (cases.empty()) {
    refuse("no op has a workload \"{}\"; `opkiln list OP` names them", workload);
  }
  return cases;
}

/// An op's name wins over a file's. A missing file counts too, so that the error says so.
bool names_a_file(const std::string& word) {
  if (std::ranges::count(registry().ops(), word, &Op::name) > 0) return false;
  std::error_code ignored;
  return std::filesystem::exists(word, ignored) ||
         (word.find('=') == std::string::npos && word.find_first_of("./") != std::string::npos);
}

/// The axes that the op's workloads go by, less those that say nothing about this call.
Sizes telling_axes(const Problem& problem) {
  const Op& op = problem.op();
  Sizes sizes;
  for (std::size_t axis = 0; axis < op.axes.size(); ++axis) {
    const std::string& name = op.axes[axis].name;
    const auto has_axis = [&](const Workload& workload) {
      return std::ranges::count(workload.axes, name, &Sizes::value_type::first) > 0;
    };
    if (op.workloads.empty() || has_axis(op.workloads.front()) ||
        (problem.axis(axis) != 1 && std::ranges::any_of(op.workloads, has_axis))) {
      sizes.emplace_back(name, problem.axis(axis));
    }
  }
  return sizes;
}

Case recorded_case(const RecordedCall& call, const std::string& path) {
  const auto recorded = std::make_shared<const RecordedCall>(call);
  const Problem& problem = recorded->problem;
  const std::string file = std::filesystem::path(path).filename();
  return {.call = problem.call(),
          .workload = {.name = fmt::format("{}:{}", file, call.line),
                       .axes = telling_axes(problem),
                       .dtype = problem.tensor(problem.call().tensor_slots()[0]).dtype},
          .singled_out = true,
          .recorded = recorded};
}

std::vector<Case> cases_of_files(const Request& request) {
  if (!request.workload.empty()) refuse("--workload names a shape of an op, not a call of a file");
  for (const std::string& word : request.words) {
    if (names_a_file(word)) continue;
    refuse("\"{}\" follows a file of calls, expected another file", word);
  }
  std::vector<Case> cases;
  std::map<std::string, std::size_t> place_of;
  for (const std::string& path : request.words) {
    CallFile file = read_call_file(path, request);
    for (const RecordedCall& call : file.calls) {
      const auto [place, is_new] = place_of.emplace(identity_of(call), cases.size());
      if (is_new) cases.push_back(recorded_case(call, path));
      std::ranges::move(file.origins[place->first],
                        std::back_inserter(cases[place->second].origins));
    }
  }
  return cases;
}

std::vector<Case> cases_named_by(const Request& request) {
  if (!request.words.empty() && names_a_file(request.words.front())) return cases_of_files(request);
  const Words words(request.words);
  if (words.op != nullptr) return cases_of_one_op(words, request.workload);
  if (!request.kernel.empty()) refuse("--kernel {} needs an op", request.kernel);
  return cases_of_every_op(words, request.workload);
}

}  // namespace

std::vector<Case> cases_of(const Request& request) {
  std::vector<Case> cases = cases_named_by(request);
  const auto has_origin = [](const Case& one) { return !one.origins.empty(); };
  if (!request.definition.empty() && std::ranges::none_of(cases, has_origin)) {
    refuse("--definition needs a FlashInfer-Bench Workload file");
  }
  if (!request.trace.empty() && !std::ranges::all_of(cases, has_origin)) {
    refuse("--trace needs FlashInfer-Bench Workloads, since a Trace record names a Definition");
  }
  return cases;
}

Options options_of(const Case& one, const Target& target) {
  return one.recorded ? options_for(*one.recorded, target) : current_options();
}

Target requested_target(const Request& request) {
  return request.target.empty() ? target_of(best_device()) : parse_target(request.target);
}

}  // namespace opkiln::cli
