// opkiln_request: everything off the launch path, answered in JSON.
#include <algorithm>
#include <string>
#include <utility>

#include "capi/boundary.hpp"
#include "capi/option_list.hpp"
#include "core/fork.hpp"
#include "core/per_thread.hpp"
#include "core/text.hpp"
#include "declare/declaration.hpp"
#include "opkiln/bundle.hpp"
#include "opkiln/definition.hpp"
#include "opkiln/doctor.hpp"
#include "opkiln/harness.hpp"
#include "opkiln/internal/json.hpp"
#include "opkiln/internal/kind_name.hpp"
#include "opkiln/options.hpp"
#include "opkiln/registry.hpp"
#include "opkiln/selection.hpp"

namespace opkiln::capi {
namespace {

Json json_of(const Argument& argument) {
  return std::visit([](const auto& value) { return Json(value); }, argument);
}

Json json_of(DTypeSet dtypes) {
  Json names = Json::List();
  for (const DType dtype : all_dtypes) {
    if (dtypes.contains(dtype)) names.push_back(dtype);
  }
  return names;
}

Json json_of(const Parameter& parameter) {
  return {{"name", parameter.name},
          {"kind", kind_name(parameter.kind)},
          {"shape", parameter.shape},
          {"dtypes", json_of(parameter.dtypes)},
          {"dtype_of", parameter.dtype_of},
          {"optional", parameter.optional},
          {"keyword_only", parameter.keyword_only},
          {"mutated", parameter.mutated},
          {"default", json_of(parameter.default_value)},
          {"minimum", parameter.minimum},  // JSON writes an infinity as null.
          {"choices", Json::list(parameter.choices)},
          {"doc", parameter.doc}};
}

Json json_of(const Result& result) {
  return {{"name", result.name},
          {"shape", result.shape},
          {"dtype_of", result.dtype_of},
          {"dtype", result.dtype_of.empty() ? Json(result.dtype) : Json()},
          {"only_if", result.only_if},
          {"may_be", Json::list(result.may_be)},
          {"doc", result.doc}};
}

Json json_of(const Axis& axis) {
  return {{"name", axis.name}, {"dynamic", axis.dynamic}, {"doc", axis.doc}};
}

Json json_of(const Artifact& artifact) {
  return {{"key", artifact.key},
          {"target", artifact.target},
          {"compiler", artifact.compiler},
          {"registers", artifact.registers},
          {"spill_bytes", artifact.spill_bytes},
          {"cubin_bytes", artifact.cubin.size()},
          {"module_source", artifact.module_source},
          {"device_source", artifact.device_source},
          {"log", artifact.log}};
}

Json json_of(const KernelMetadata& metadata, const Call& call) {
  Json needs = Json::Object();
  for (const OperandNeed& need : metadata.needs) {
    if (call.find_tensor(need.slot) == nullptr) continue;
    needs[call.slot_name(need.slot)] = {{"dtypes", json_of(need.dtypes)},
                                        {"contiguous_rows", need.contiguous_rows},
                                        {"row_alignment", need.row_alignment},
                                        {"row_multiple", need.row_multiple}};
  }
  return {{"name", metadata.name},
          {"op", metadata.op},
          {"targets", to_string(metadata.targets)},
          {"design", Json::object(metadata.design)},
          {"needs", needs},
          {"batch_invariant", metadata.batch_invariant}};
}

// ---- Requests about the library ----

Json answer_version(const OptionList& /*options*/) {
  return {{"version", version()}, {"abi_version", OPKILN_ABI_VERSION}};
}

Json answer_doctor(const OptionList& /*options*/) {
  return Json::list(doctor(), [](const Finding& finding) -> Json {
    return {{"subject", finding.subject},
            {"ok", finding.ok},
            {"state", finding.state},
            {"cure", finding.cure}};
  });
}

Json answer_stats(const OptionList& /*options*/) {
  const Stats counts = stats();
  return {{"compiles", counts.compiles}, {"cache_hits", counts.cache_hits}};
}

Json answer_ops(const OptionList& /*options*/) {
  return Json::list(registry().ops(), [](const Op* op) { return op->name; });
}

Json answer_op(const OptionList& options) {
  const Op& op = registry().op(options.required_text("op"));
  const auto describe = [](const auto& part) { return json_of(part); };
  return {
      {"name", op.name},
      {"doc", op.doc},
      {"axes", Json::list(op.axes, describe)},
      {"untuned_axes", op.declaration ? Json::list(op.declaration->untuned_axes) : Json::List()},
      {"parameters", Json::list(op.parameters, describe)},
      {"results", Json::list(op.results, describe)},
      {"variable_results", op.variable_results},
      {"workloads", Json::list(names_of(op.workloads))}};
}

Json answer_example(const OptionList& options) {
  const Op& op = registry().op(options.required_text("op"));
  Workload workload = op.workload(options.required_text("workload"));
  constexpr std::string_view prefix = "axes.";
  for (const std::string_view name : options.names_starting(prefix)) {
    const std::string& axis = op.axes[op.axis_of(name.substr(prefix.size()))].name;
    if (const auto extent = options.integer(name)) {
      std::erase_if(workload.axes, [&](const auto& entry) { return entry.first == axis; });
      workload.axes.emplace_back(axis, *extent);
    }
  }
  const Problem problem(example_call(op, workload));
  const Call& call = problem.call();
  Json arguments = Json::Object();
  for (Slot slot = 0; slot < op.parameters.size(); ++slot) {
    if (call.has(slot)) arguments[op.parameters[slot].name] = json_of(call.inputs[slot]);
  }
  Json operands = Json::Object();
  for (std::size_t i = 0; i < call.operand_names.size(); ++i) {
    operands[call.operand_names[i]] = json_of(call.inputs[call.operand_slot(i)]);
  }
  return {{"op", op.name},
          {"arguments", arguments},
          {"operands", operands},
          {"outputs", Json::list(call.outputs)}};
}

Json answer_target(const OptionList& options) {
  const Target target = parse_target(options.required_text("target"));
  return {{"name", to_string(target)},
          {"sm_count", target.sm_count},
          {"shared_memory_per_block", target.shared_memory_per_block},
          {"supports_pdl", target.supports_pdl()},
          {"supports_clusters", target.supports_clusters()}};
}

Json answer_artifact(const OptionList& options) {
  return json_of(Artifact::load(std::string(options.required_text("path"))));
}

Json answer_load_bundle(const OptionList& options) {
  load_bundle(std::string(options.required_text("path")));
  return {};
}

Json answer_define(const OptionList& options) {
  return {{"op", define_op(parse_op_definition(options.required_text("definition"))).name}};
}

Json answer_add_kernel(const OptionList& options) {
  add_kernel(registry().op(options.required_text("op")),
             parse_kernel_definition(options.required_text("definition")));
  return {};
}

Json answer_options(const OptionList& options) {
  Options settings = current_options();
  settings.batch_invariant = options.flag("batch_invariant").value_or(settings.batch_invariant);
  settings.jit = options.flag("jit").value_or(settings.jit);
  settings.pdl = options.flag("pdl").value_or(settings.pdl);
  const std::int64_t sm_limit = options.integer("sm_limit").value_or(settings.sm_limit);
  if (!std::in_range<int>(sm_limit)) {
    fail(ErrorCode::invalid_argument, "[options] sm_limit is {}, expected a count of SMs",
         sm_limit);
  }
  settings.sm_limit = static_cast<int>(sm_limit);
  constexpr std::string_view prefix = "kernels.";
  for (const std::string_view name : options.names_starting(prefix)) {
    const std::string& op = registry().op(name.substr(prefix.size())).name;
    settings.kernels.erase(op);
    if (const auto kernel = options.text(name)) settings.kernels.emplace(op, *kernel);
  }
  set_options(settings);
  return {{"kernels", Json::object(settings.kernels)},
          {"batch_invariant", settings.batch_invariant},
          {"jit", settings.jit},
          {"pdl", settings.pdl},
          {"sm_limit", settings.sm_limit}};
}

// ---- Requests about a call ----

Json answer_roofline(const Call& call, const OptionList& /*options*/) {
  const Cost cost = roofline(Problem(call));
  return {{"flops", cost.flops}, {"bytes", cost.bytes}};
}

Json answer_explain(const Call& call, const OptionList& options) {
  const Problem problem(call);
  const Target target = options.target(problem);
  return Json::list(explain(problem, target), [&](const Verdict& verdict) {
    Json entry = json_of(verdict.kernel->metadata(), problem.call());
    entry["supported"] = static_cast<bool>(verdict.status);
    if (verdict.status) {
      entry["estimated_microseconds"] = verdict.estimate;
      entry["workspace_size"] = verdict.kernel->workspace(problem, target).bytes;
    } else {
      entry["reason"] = verdict.status.error();
    }
    return entry;
  });
}

Json answer_compile(const Call& call, const OptionList& options) {
  const Problem problem(call);
  const Target target = options.target(problem);
  const Kernel* named = options.kernel(problem.op(), target);
  const auto artifact =
      compile(named != nullptr ? *named : select_kernel(problem, target), problem, target);
  if (const auto path = options.text("path")) artifact->save(std::string(*path));
  return json_of(*artifact);
}

HarnessOptions harness_options(const Call& call, const OptionList& options) {
  HarnessOptions harness{.stream = options.stream(),
                         .seed = static_cast<std::uint64_t>(options.integer("seed").value_or(0))};
  if (const auto device = options.text("device")) harness.device = parse_device(*device);
  if (options.text("kernel")) {
    const Target target =
        harness.device ? target_of(*harness.device) : default_target(Problem(call));
    harness.kernel = options.kernel(*call.op, target);
  }
  return harness;
}

Json answer_check(const Call& call, const OptionList& options) {
  const CheckReport report = check(call, harness_options(call, options));
  return {{"kernel", report.kernel->metadata().name},
          {"passed", report.passed},
          {"worst", report.worst},
          {"elements_compared", report.elements_compared},
          {"failure", report.failure}};
}

Json answer_profile(const Call& call, const OptionList& options) {
  const ProfileReport report = profile(call, harness_options(call, options));
  return {{"kernel", report.kernel->metadata().name},
          {"microseconds", report.microseconds},
          {"tflops", report.tflops},
          {"gigabytes_per_second", report.gigabytes_per_second},
          {"roofline_share", report.roofline_share}};
}

Json answer_autotune(const Call& call, const OptionList& options) {
  return {{"kernel", autotune(call, harness_options(call, options)).metadata().name}};
}

Json answer_fill_random(const Call& call, const OptionList& options) {
  const HarnessOptions harness = harness_options(call, options);
  fill_random(call, harness.seed, harness.stream);
  return {};
}

using AboutLibrary = Json (*)(const OptionList&);
using AboutCall = Json (*)(const Call&, const OptionList&);

struct Request {
  std::string_view name;
  std::variant<AboutLibrary, AboutCall> answer;
  std::vector<std::string_view> options;
};

const Request& find_request(std::string_view name) {
  const auto& requests = made_once([] {
    return std::vector<Request>{
        {"version", answer_version, {}},
        {"doctor", answer_doctor, {}},
        {"stats", answer_stats, {}},
        {"ops", answer_ops, {}},
        {"op", answer_op, {"op"}},
        {"example", answer_example, {"op", "workload", "axes.*"}},
        {"target", answer_target, {"target"}},
        {"artifact", answer_artifact, {"path"}},
        {"load_bundle", answer_load_bundle, {"path"}},
        {"define", answer_define, {"definition"}},
        {"add_kernel", answer_add_kernel, {"op", "definition"}},
        {"options", answer_options, {"batch_invariant", "jit", "pdl", "sm_limit", "kernels.*"}},
        {"roofline", answer_roofline, {}},
        {"explain", answer_explain, {"target"}},
        {"compile", answer_compile, {"target", "kernel", "path"}},
        {"check", answer_check, {"device", "kernel", "stream", "seed"}},
        {"profile", answer_profile, {"device", "kernel", "stream", "seed"}},
        {"autotune", answer_autotune, {"device", "stream", "seed"}},
        {"fill_random", answer_fill_random, {"stream", "seed"}}};
  });
  const auto found = std::ranges::find(requests, name, &Request::name);
  if (found != requests.end()) return *found;
  fail(ErrorCode::invalid_argument, "the request is {}, expected {}", quoted(name),
       one_of(names_of(requests)));
}

Json answer(const Request& request, const opkiln_call* call, const OptionList& options) {
  if (const auto* about_call = std::get_if<AboutCall>(&request.answer)) {
    return (*about_call)(to_call(call), options);
  }
  if (call != nullptr) fail(ErrorCode::invalid_argument, "[{}] takes no call", request.name);
  return std::get<AboutLibrary>(request.answer)(options);
}

}  // namespace
}  // namespace opkiln::capi

opkiln_status opkiln_request(const char* request, const opkiln_call* call,
                             const opkiln_value* options, size_t option_count, const char** json) {
  using namespace opkiln::capi;
  return guarded([&] {
    struct Reply {
      std::string text;
    };
    std::string& text = opkiln::per_thread<Reply>().text;
    if (json != nullptr) *json = nullptr;
    const Request& found = find_request(non_null(request, "request"));
    const OptionList given(found.name, options, option_count, found.options);
    text = answer(found, call, given).dump();
    if (json != nullptr) *json = text.c_str();
  });
}
