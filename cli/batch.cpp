#include "batch.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "opkiln/registry.hpp"
#include "opkiln/selection.hpp"

namespace opkiln::cli {
namespace {

/// Keeps a run of every workload short on a CPU, which would take minutes over a large matmul.
constexpr double cpu_gigaflop_budget = 4;

/// Gives the case the kernel that `--kernel` names, or says why it cannot have it.
Status use_kernel(const std::string& name, Case& one, const Target& target) {
  one.kernel = registry().kernel(*one.call.op, target, name);
  if (one.kernel == nullptr) return Status::refused("the op has no kernel " + name);
  if (current_options().batch_invariant && !one.kernel->metadata().batch_invariant) {
    return Status::refused("it is not batch-invariant");
  }
  return one.kernel->supports(Problem(one.call), target);
}

/// Gives the case the kernel that its recorded override names, if it has one.
void use_override(Case& one, const Target& target) {
  const Op& op = *one.call.op;
  const auto& overrides = current_options().kernels;
  if (!overrides.contains(op.name) && !overrides.contains(op.built_on)) return;
  try {
    one.kernel = &select_kernel(Problem(one.call), target);
  } catch (const Error& error) {
    throw Error(error.code(), fmt::format("{}: {}", one.workload.name, error.what()));
  }
}

}  // namespace

Batch::Batch(const Request& request) {
  std::vector<Case> wanted = cases_of(request);
  const Device device = request.device.empty() ? best_device() : parse_device(request.device);
  target = target_of(device);
  options = {.device = device, .seed = request.seed};
  const auto has_kernel = [&](const Case& one) {
    return registry().kernel(*one.call.op, target, request.kernel) != nullptr;
  };
  if (!request.kernel.empty() && std::ranges::none_of(wanted, has_kernel)) {
    // Throws, with the names that there are.
    find_kernel(*wanted.front().call.op, target, request.kernel);
  }
  report.facts = {{{"device"}, to_string(device)}, {{"device_name", "name"}, device_name(device)}};

  std::int64_t over_budget = 0;
  std::int64_t foreign_overrides = 0;
  for (Case& one : wanted) {
    const ScopedOptions recorded(options_of(one, target));
    if (one.recorded && one.recorded->options.kernels != current_options().kernels) {
      ++foreign_overrides;
    }
    if (request.kernel.empty()) use_override(one, target);
    const Problem problem(one.call);
    const Status status =
        request.kernel.empty() ? Status() : use_kernel(request.kernel, one, target);
    if (!status) {
      report.notes.push_back(fmt::format("Skipped {}: {}", label_of(one), status.error()));
    } else if (device == Device::cpu() && !one.singled_out &&
               roofline(problem).flops > cpu_gigaflop_budget * 1e9) {
      ++over_budget;
    } else {
      cases.push_back(std::move(one));
    }
  }
  if (over_budget != 0) {
    report.notes.push_back(fmt::format(
        "Skipped {} workload(s) above the CPU's budget of {} GFLOP; --workload NAME runs one.",
        over_budget, cpu_gigaflop_budget));
  }
  if (foreign_overrides != 0) {
    report.notes.push_back(fmt::format(
        "{} call(s) name a kernel of the other back end, so selection chose.", foreign_overrides));
  }
  report.ok = !cases.empty();
}

HarnessOptions Batch::options_for(const Case& one) const {
  HarnessOptions with_kernel = options;
  with_kernel.kernel = one.kernel;
  return with_kernel;
}

std::string label_of(const Case& one) {
  const std::string label = fmt::format("{} {} dtype={}", one.call.op->name,
                                        to_text(one.workload.axes), to_string(one.workload.dtype));
  return one.recorded ? fmt::format("{} ({})", label, one.workload.name) : label;
}

std::vector<Column> case_columns(const std::vector<Column>& others) {
  std::vector<Column> columns{{"op"}, {"workload"}, {"axes"}, {"dtype"}};
  columns.insert(columns.end(), others.begin(), others.end());
  return columns;
}

std::vector<Value> case_row(const Case& one, const std::vector<Value>& others) {
  const Workload& workload = one.workload;
  std::vector<Value> row{one.call.op->name, workload.name, workload.axes,
                         std::string(to_string(workload.dtype))};
  row.insert(row.end(), others.begin(), others.end());
  return row;
}

}  // namespace opkiln::cli
