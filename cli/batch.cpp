#include "batch.hpp"

#include <fmt/core.h>

#include <utility>

#include "opkiln/selection.hpp"

namespace opkiln::cli {
namespace {

/// Keeps a run of every workload short on a CPU, which would take minutes over a large matmul.
constexpr double cpu_gigaflop_budget = 4;

}  // namespace

Batch::Batch(const Request& request) {
  std::vector<Case> wanted = cases_of(request);
  const Device device = request.device.empty() ? best_device() : parse_device(request.device);
  const Target target = target_of(device);
  options = {.device = device, .seed = request.seed};
  if (!request.kernel.empty()) {
    options.kernel = &find_kernel(*wanted.front().call.op, target, request.kernel);
  }
  report.facts = {{{"device"}, to_string(device)}, {{"device_name", "name"}, device_name(device)}};

  std::int64_t over_budget = 0;
  for (Case& one : wanted) {
    const Problem problem(one.call);
    const Status status = options.kernel ? options.kernel->supports(problem, target) : Status();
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
  report.ok = !cases.empty();
}

std::string label_of(const Case& one) {
  return fmt::format("{} {} dtype={}", one.call.op->name, to_text(one.workload.axes),
                     to_string(one.workload.dtype));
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
