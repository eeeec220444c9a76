#include <algorithm>

#include "declare/tile_kernel.hpp"
#include "harness/checker.hpp"
#include "opkiln/options.hpp"
#include "opkiln/selection.hpp"
#include "user/definitions.hpp"

namespace opkiln {
namespace {

/// The CPU cannot run a user's kernels, and for a defined op it compares the reference with itself.
/// So that such a check means something, it compiles the best `most` of them and fails on an error.
std::vector<CheckReport> compile_failures(const harness::Subject& subject, std::size_t most) {
  if (subject.device != Device::cpu() || subject.options.kernel != nullptr) return {};
  const Problem& problem = subject.problem;
  if (problem.is_empty() || user::definitions_digest(problem.op()).empty()) return {};
  const Target target = Target::cuda(90);
  // An override names a kernel of the CPU.
  Options options = current_options();
  options.kernels.clear();
  const ScopedOptions unnamed(options);
  std::vector<const Kernel*> defined = kernels(problem, target);
  std::erase_if(defined, [](const Kernel* kernel) { return !declare::is_users_kernel(*kernel); });
  defined.resize(std::min(defined.size(), most));
  harness::compile_side_by_side(problem, target, defined);
  std::vector<CheckReport> failures;
  for (const Kernel* kernel : defined) {
    try {
      compile(*kernel, problem, target);
    } catch (const Error& error) {
      if (!harness::is_kernels_fault(error)) throw;
      failures.push_back({.kernel = kernel, .failure = error.what()});
    }
  }
  return failures;
}

}  // namespace

CheckReport check(const Call& call, const HarnessOptions& options) {
  const harness::Subject subject(call, options, "check");
  if (const auto failures = compile_failures(subject, 1); !failures.empty())
    return failures.front();
  const Plan plan = subject.plan();
  const harness::Scratch scratch(subject);
  return harness::Checker(subject, scratch).check(plan);
}

std::vector<CheckReport> check_all(const Call& call, const HarnessOptions& options) {
  const harness::Subject subject(call, options, "check");
  const harness::Scratch scratch(subject);
  std::vector<CheckReport> reports = harness::Checker(subject, scratch).check_candidates();
  std::ranges::move(compile_failures(subject, SIZE_MAX), std::back_inserter(reports));
  return reports;
}

}  // namespace opkiln
