#include <fmt/core.h>

#include <algorithm>

#include "batch.hpp"
#include "opkiln/selection.hpp"

namespace opkiln::cli {
namespace {

std::string reason_for(const Verdict& verdict, const Verdict& first) {
  if (!verdict.status) return verdict.status.error();
  if (&verdict == &first) return "ranks first";
  if (verdict.estimate <= first.estimate) return "predicted no slower, but ranks later";
  return fmt::format("predicted {:.3g}% slower", 100 * ((verdict.estimate / first.estimate) - 1));
}

std::vector<Column> verdict_columns() {
  return {{"kernel"}, {"verdict"}, {"estimate_microseconds", "estimate (us)"}, {"reason"}};
}

std::vector<Value> verdict_row(const Verdict& verdict, const std::vector<Verdict>& verdicts,
                               bool runs) {
  const char* if_supported = runs && &verdict == verdicts.data() ? "chosen" : "supported";
  return {verdict.kernel->metadata().name, verdict.status ? if_supported : "refused",
          verdict.status ? Value(verdict.estimate) : Value(),
          reason_for(verdict, verdicts.front())};
}

Report explain_one(const Problem& problem, const Target& target) {
  const std::vector<Verdict> verdicts = explain(problem, target);
  Table table{.key = "kernels", .columns = verdict_columns()};
  for (const Verdict& verdict : verdicts)
    table.rows.push_back(verdict_row(verdict, verdicts, true));
  return {.ok = !verdicts.empty() && verdicts.front().status,
          .facts = {{{"problem"}, to_string(problem)}, {{"target"}, to_string(target)}},
          .tables = {table}};
}

/// People get a line for each kernel of one call, or a line for each of several calls.
Report explain_recorded(const std::vector<Case>& cases, const Target& target) {
  const bool several = cases.size() > 1;
  Report report{.facts = {{{"target"}, to_string(target)}}};
  Table calls{.key = "cases",
              .columns = case_columns({{"kernel"},
                                       {"estimate_microseconds", "estimate (us)"},
                                       {"supported"},
                                       {.key = "problem", .json_only = true}}),
              .json_only = !several};
  Table kernels{.key = "kernels", .columns = case_columns(verdict_columns()), .json_only = several};
  for (const Case& one : cases) {
    const ScopedOptions recorded(options_of(one, target));
    const Problem problem(one.call);
    std::vector<Verdict> verdicts;
    const Kernel* chosen = nullptr;
    try {
      verdicts = explain(problem, target);
      chosen = &select_kernel(problem, target);
    } catch (const Error& error) {
      report.ok = false;
      report.notes.push_back(fmt::format("{}: {}", one.workload.name, error.what()));
    }
    const bool runs = chosen != nullptr;
    for (const Verdict& verdict : verdicts) {
      kernels.rows.push_back(case_row(one, verdict_row(verdict, verdicts, runs)));
    }
    const std::int64_t supported =
        std::ranges::count_if(verdicts, [](const Verdict& each) { return bool(each.status); });
    calls.rows.push_back(case_row(
        one, {runs ? Value(chosen->metadata().name) : Value(),
              runs ? Value(verdicts.front().estimate) : Value(), supported, to_string(problem)}));
  }
  report.tables = {calls, kernels};
  return report;
}

}  // namespace

Report explain_command(const Request& request) {
  const std::vector<Case> cases = cases_of(request);
  if (cases.front().recorded) return explain_recorded(cases, requested_target(request));
  if (cases.front().call.op != cases.back().call.op) {
    refuse("explain needs an op; `opkiln list` names them");
  }
  return explain_one(Problem(cases.front().call), requested_target(request));
}

}  // namespace opkiln::cli
