#include "runtime/slow_paths.hpp"

#include <algorithm>
#include <cctype>

#include "core/fail.hpp"
#include "core/text.hpp"
#include "core/warning.hpp"
#include "cuda/compiler.hpp"
#include "opkiln/selection.hpp"
#include "runtime/eligibility.hpp"

namespace opkiln {
namespace {

/// A call below both of these is too short for a general kernel's slowness to matter.
constexpr Cost large_call{.flops = 0x1P28, .bytes = 0x1P24};
constexpr std::size_t most_reasons = 4;

struct Refusal {
  std::string reason;
  std::vector<std::string> kernels;
};

/// The commonest first. Empty if any fast kernel could run the call.
std::vector<Refusal> refusals_of(const Problem& problem, const Target& target) {
  std::vector<Refusal> refusals;
  for (const Verdict& verdict : estimate_kernels(problem, limited(target))) {
    if (verdict.kernel->metadata().is_general()) continue;
    if (verdict.status) return {};
    auto same = std::ranges::find(refusals, verdict.status.error(), &Refusal::reason);
    if (same == refusals.end()) same = refusals.insert(same, {verdict.status.error()});
    same->kernels.push_back(verdict.kernel->metadata().name);
  }
  std::ranges::stable_sort(refusals, std::greater(),
                           [](const Refusal& each) { return each.kernels.size(); });
  refusals.resize(std::min(refusals.size(), most_reasons));
  return refusals;
}

void warn_of_general_kernel(const Kernel& kernel, const Problem& problem, const Target& target) {
  std::vector<std::string> reasons;
  for (const auto& [reason, kernels] : refusals_of(problem, target)) {
    const std::size_t others = kernels.size() - 1;
    reasons.push_back(fmt::format("{}{}: {}", kernels.front(),
                                  others > 0 ? fmt::format(" and {} more", others) : "", reason));
  }
  if (reasons.empty()) return;
  // Digits are dropped, so that the same reasons at another count of tokens do not warn again.
  std::string subject = problem.op().name + join(reasons);
  std::erase_if(subject, [](unsigned char letter) { return std::isdigit(letter) != 0; });
  warn_of_speed(subject,
                fmt::format("[{}] a large call runs on {}, which can be many times slower: {}. The "
                            "fast kernels declined it:\n  {}",
                            problem.op().name, kernel.metadata().name, to_string(problem),
                            join(reasons, "\n  ")));
}

}  // namespace

const Kernel& select_or_warn(const Problem& problem, const Target& target) {
  const Kernel& kernel = select_kernel(problem, target);
  if (target.backend == Backend::cpu || !kernel.metadata().is_general() ||
      overriding_kernel(problem.op(), target) != nullptr) {
    return kernel;
  }
  const Cost cost = roofline(problem);
  if (cost.flops >= large_call.flops || cost.bytes >= large_call.bytes) {
    warn_of_general_kernel(kernel, problem, target);
  }
  return kernel;
}

void warn_of_old_compiler(const Kernel& kernel, const Artifact& artifact) {
  if (!artifact.serializes_wgmma() || artifact.compiler != cuda::compiler_name()) return;
  const std::string& cure = cuda::compiler_finding().cure;
  if (cure.empty()) return;
  warn_of_speed(artifact.compiler,
                fmt::format("[{}] {} serialised the products of kernel {}. {}",
                            kernel.metadata().op, artifact.compiler, kernel.metadata().name, cure));
}

}  // namespace opkiln
