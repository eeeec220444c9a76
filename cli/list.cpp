#include <fmt/core.h>

#include "cases.hpp"
#include "opkiln/internal/kind_name.hpp"
#include "opkiln/registry.hpp"

namespace opkiln::cli {
namespace {

std::string type_of(const Parameter& parameter) {
  switch (parameter.kind) {
    case ParameterKind::tensor:
      return fmt::format("tensor[{}]", parameter.shape);
    case ParameterKind::tensor_or_number:
      return fmt::format("tensor[{}] or number", parameter.shape);
    case ParameterKind::operands:
      return "named operands";
    default:
      return kind_name(parameter.kind);
  }
}

Value default_of(const Parameter& parameter) {
  if (!std::holds_alternative<std::monostate>(parameter.default_value)) {
    return to_string(parameter.default_value);
  }
  return parameter.optional ? Value("none") : Value();
}

Report overview(const Target& target) {
  Table table{.key = "ops", .columns = {{"name", "op"}, {"workloads"}, {"kernels"}, {"summary"}}};
  for (const Op* op : registry().ops()) {
    table.rows.push_back({op->name, std::ssize(op->workloads),
                          std::ssize(registry().kernels(*op, target)),
                          op->doc.substr(0, op->doc.find("\n\n"))});
  }
  return {.facts = {{{"target"}, to_string(target)}}, .tables = {table}};
}

Report details(const Op& op, const Target& target) {
  Table parameters{"parameters", {{"name", "parameter"}, {"type"}, {"default"}, {"doc"}}};
  for (const Parameter& each : op.parameters) {
    parameters.rows.push_back({each.name, type_of(each), default_of(each), each.doc});
  }
  Table results{"results", {{"name", "result"}, {"shape"}, {"doc"}}};
  for (const Result& each : op.results) results.rows.push_back({each.name, each.shape, each.doc});
  Table axes{"axes", {{"name", "axis"}, {"dynamic"}, {"doc"}}};
  for (const Axis& each : op.axes) axes.rows.push_back({each.name, each.dynamic, each.doc});
  Table workloads{"workloads", {{"name", "workload"}, {"axes"}, {"dtype"}}};
  for (const Workload& each : op.workloads) {
    workloads.rows.push_back({each.name, each.axes, std::string(to_string(each.dtype))});
  }
  Table kernels{
      "kernels",
      {{"name", "kernel"}, {"targets"}, {"batch_invariant", "batch invariant"}, {"design"}}};
  for (const Kernel* kernel : registry().kernels(op, target)) {
    const KernelMetadata& each = kernel->metadata();
    kernels.rows.push_back({each.name, to_string(each.targets), each.batch_invariant, each.design});
  }
  return {.facts = {{{"op"}, op.name}, {{"target"}, to_string(target)}, {{"doc"}, op.doc}},
          .tables = {parameters, results, axes, workloads, kernels}};
}

}  // namespace

Report list_command(const Request& request) {
  const Target target = requested_target(request);
  if (request.words.empty()) return overview(target);
  return details(registry().op(request.words.front()), target);
}

}  // namespace opkiln::cli
