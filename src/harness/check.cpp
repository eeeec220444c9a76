#include "harness/checker.hpp"

namespace opkiln {

CheckReport check(const Call& call, const HarnessOptions& options) {
  const harness::Subject subject(call, options, "check");
  const Plan plan = subject.plan();
  const harness::Scratch scratch(subject);
  return harness::Checker(subject, scratch).check(plan);
}

std::vector<CheckReport> check_all(const Call& call, const HarnessOptions& options) {
  const harness::Subject subject(call, options, "check");
  const harness::Scratch scratch(subject);
  return harness::Checker(subject, scratch).check_candidates();
}

}  // namespace opkiln
