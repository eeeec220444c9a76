#include <fmt/core.h>

#include "cases.hpp"
#include "opkiln/selection.hpp"

namespace opkiln::cli {
namespace {

std::string reason_for(const Verdict& verdict, const Verdict& first) {
  if (!verdict.status) return verdict.status.error();
  if (&verdict == &first) return "ranks first";
  if (verdict.estimate <= first.estimate) return "predicted no slower, but ranks later";
  return fmt::format("predicted {:.3g}% slower", 100 * ((verdict.estimate / first.estimate) - 1));
}

}  // namespace

Report explain_command(const Request& request) {
  const std::vector<Case> cases = cases_of(request);
  if (cases.front().call.op != cases.back().call.op) {
    throw Error(ErrorCode::invalid_argument, "explain needs an op; `opkiln list` names them");
  }
  const Problem problem(cases.front().call);
  const Target target = requested_target(request);
  const std::vector<Verdict> verdicts = explain(problem, target);

  Table table{
      .key = "kernels",
      .columns = {{"kernel"}, {"verdict"}, {"estimate_microseconds", "estimate (us)"}, {"reason"}}};
  for (const Verdict& verdict : verdicts) {
    const char* if_supported = &verdict == verdicts.data() ? "chosen" : "supported";
    table.rows.push_back({verdict.kernel->metadata().name,
                          verdict.status ? if_supported : "refused",
                          verdict.status ? Value(verdict.estimate) : Value(),
                          reason_for(verdict, verdicts.front())});
  }
  return {.ok = !verdicts.empty() && verdicts.front().status,
          .facts = {{{"problem"}, to_string(problem)}, {{"target"}, to_string(target)}},
          .tables = {table}};
}

}  // namespace opkiln::cli
