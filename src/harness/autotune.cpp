#include <algorithm>

#include "core/fail.hpp"
#include "harness/checker.hpp"
#include "harness/stopwatch.hpp"
#include "opkiln/selection.hpp"

namespace opkiln {
namespace {

/// A smaller lead over the default is noise, and would make the choice differ from run to run.
constexpr double near_tie = 0.02;

}  // namespace

const Kernel& autotune(const Call& call, const HarnessOptions& options) {
  const harness::Subject subject(call, options, "autotune");
  const harness::Scratch scratch(subject);
  const std::vector<CheckReport> reports = harness::Checker(subject, scratch).check_candidates();
  std::vector<Plan> plans;  // Best first, by selection's ranking.
  for (const CheckReport& report : reports) {
    if (report.passed) plans.push_back(subject.plan_for(report.kernel));
  }
  if (plans.empty()) {
    fail(ErrorCode::unsupported, "[{}] cannot autotune, as no kernel passes check; {}: {}",
         call.op->name, reports.front().kernel->metadata().name, reports.front().failure);
  }

  auto winner = plans.begin();
  if (plans.size() > 1 && !subject.problem.is_empty()) {
    const std::vector<double> times = time_plans(subject, scratch, plans);
    const auto fastest = std::ranges::min_element(times);
    if (times.front() > *fastest * (1 + near_tie)) winner += fastest - times.begin();
  }
  prefer_kernel(subject.problem, subject.target, winner->kernel());
  return winner->kernel();
}

}  // namespace opkiln
