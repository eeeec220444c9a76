#include "opkiln/selection.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "core/text.hpp"
#include "deploy/loaded_bundles.hpp"
#include "deploy/tuning_store.hpp"
#include "opkiln/options.hpp"
#include "opkiln/registry.hpp"
#include "runtime/eligibility.hpp"

namespace opkiln {
namespace {

/// Moves to the front the best kernel that a bundle holds. The general one does not count, or a
/// miss would pass unnoticed and run slowly.
void prefer_bundled(std::vector<Verdict>& verdicts, const Problem& problem, const Target& target) {
  if (!has_bundles() || problem.is_empty()) return;
  for (auto verdict = verdicts.begin(); verdict != verdicts.end() && verdict->status; ++verdict) {
    const Kernel& kernel = *verdict->kernel;
    const bool counts = verdict == verdicts.begin() || !kernel.metadata().is_general();
    if (counts && is_bundled(kernel, problem, target)) {
      std::rotate(verdicts.begin(), verdict, verdict + 1);
      return;
    }
  }
}

}  // namespace

const Kernel* overriding_kernel(const Op& op, const Target& target) {
  const auto& names = current_options().kernels;
  auto named = names.find(op.name);
  if (named == names.end()) named = names.find(op.built_on);
  return named != names.end() ? &find_kernel(op, target, named->second) : nullptr;
}

void require_eligible(const Kernel& kernel, const Problem& problem, const Target& target) {
  if (const Status status = eligibility(kernel, problem, target); !status) {
    fail(ErrorCode::unsupported, "[{}] kernel {} cannot run this call: {}", problem.op().name,
         kernel.metadata().name, status.error());
  }
}

std::uint64_t selection_revision() {
  return registry().revision() + tuning_revision() + bundles_revision();
}

Target default_target(const Problem& problem) { return target_of(device_for(problem, {})); }

Device device_for(const Problem& problem, const std::optional<Target>& target) {
  std::optional<Device> device = problem.device();
  if (!target) return device ? *device : best_device();
  if (!device && target->backend == Backend::cpu) device = Device::cpu();
  if (!device)
    device = target->device_index >= 0 ? Device::cuda(target->device_index) : current_gpu();
  const Target actual = target_of(*device);
  if (actual.backend != target->backend || actual.architecture != target->architecture) {
    problem.op().refuse(fmt::format("target is {}, but the plan is for {}, which is {}",
                                    to_string(*target), to_string(*device), to_string(actual)));
  }
  return *device;
}

WorkspaceNeed workspace_need(const Kernel& kernel, const Problem& problem, const Target& target) {
  require_eligible(kernel, problem, limited(target));
  return problem.is_empty() ? WorkspaceNeed{} : kernel.workspace(problem, limited(target));
}

std::vector<Verdict> estimate_kernels(const Problem& problem, const Target& target) {
  std::vector<Verdict> verdicts;
  for (const Kernel* kernel : registry().kernels(problem.op(), target)) {
    Status status = eligibility(*kernel, problem, target);
    const double estimate = status && !problem.is_empty() ? kernel->estimate(problem, target) : 0;
    verdicts.push_back({kernel, std::move(status), estimate});
  }
  std::ranges::stable_sort(verdicts, {}, [](const Verdict& verdict) {
    return std::pair(!verdict.status, verdict.estimate);
  });
  return verdicts;
}

std::vector<Verdict> explain(const Problem& problem, const Target& whole_target) {
  load_environment_bundle();
  const Target target = limited(whole_target);
  std::vector<Verdict> verdicts = estimate_kernels(problem, target);
  const auto put_first = [&](std::string_view name) {
    std::ranges::stable_partition(verdicts, [&](const Verdict& verdict) {
      return verdict.status && verdict.kernel->metadata().name == name;
    });
  };
  put_first(tuned_kernel(problem, target));
  prefer_bundled(verdicts, problem, target);
  if (const Kernel* named = overriding_kernel(problem.op(), target)) {
    put_first(named->metadata().name);
  }
  return verdicts;
}

std::vector<const Kernel*> kernels(const Problem& problem, const Target& target,
                                   const KernelFilter& where) {
  std::vector<const Kernel*> found;
  for (const Verdict& verdict : explain(problem, target)) {
    if (verdict.status && (!where || where(verdict.kernel->metadata()))) {
      found.push_back(verdict.kernel);
    }
  }
  return found;
}

const Kernel& select_kernel(const Problem& problem, const Target& target) {
  if (const Kernel* named = overriding_kernel(problem.op(), target)) {
    require_eligible(*named, problem, limited(target));
    return *named;
  }
  const std::vector<Verdict> verdicts = explain(problem, target);
  if (!verdicts.empty() && verdicts.front().status) return *verdicts.front().kernel;
  std::string reasons;
  for (const Verdict& verdict : verdicts) {
    reasons += fmt::format("\n  {}: {}", verdict.kernel->metadata().name, verdict.status.error());
  }
  fail(ErrorCode::unsupported, "[{}] no kernel for {} supports {}{}", problem.op().name,
       to_string(target), to_string(problem), reasons);
}

const Kernel& find_kernel(const Op& op, const Target& target, std::string_view name) {
  if (const Kernel* kernel = registry().kernel(op, target, name)) return *kernel;
  std::vector<std::string> names;
  for (const Kernel* each : registry().kernels(op, target)) names.push_back(each->metadata().name);
  op.refuse(fmt::format("there is no kernel {} for {}, expected {}", quoted(name),
                        to_string(target), one_of(names)));
}

std::optional<TuningResult> find_tuning_result(const Problem& problem, const Target& target) {
  const std::optional<TuningResult> result = local_tuning_result(problem, limited(target));
  return result && registry().kernel(problem.op(), target, result->kernel) ? result : std::nullopt;
}

void prefer_kernel(const Problem& problem, const Target& target, const Kernel& kernel) {
  require_eligible(kernel, problem, limited(target));
  set_preferred_kernel(problem, limited(target),
                       find_kernel(problem.op(), target, kernel.metadata().name).metadata().name);
}

}  // namespace opkiln
