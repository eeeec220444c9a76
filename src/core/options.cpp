#include "core/options.hpp"

#include "core/environment.hpp"
#include "core/fail.hpp"
#include "core/per_thread.hpp"
#include "opkiln/registry.hpp"

namespace opkiln {
namespace {

/// `jit` is left out: it decides whether a plan can be made, not which.
std::uint64_t fingerprint_of(const Options& options) {
  std::string text =
      fmt::format("{} {} {}", options.batch_invariant, options.pdl, options.sm_limit);
  for (const auto& [op, kernel] : options.kernels) {
    text += fmt::format(" {} {}:{}", op, kernel.size(), kernel);
  }
  return std::hash<std::string>()(text);
}

struct ThreadOptions {
  Options options{.jit = !says_off(environment("OPKILN_JIT"))};
  std::uint64_t fingerprint = fingerprint_of(options);
};

ThreadOptions& thread_options() { return per_thread<ThreadOptions>(); }

}  // namespace

const Options& current_options() { return thread_options().options; }
std::uint64_t options_fingerprint() { return thread_options().fingerprint; }

Target limited(Target target) {
  const int limit = current_options().sm_limit;
  if (limit > 0) target.sm_count = std::min(target.sm_count, limit);
  return target;
}

Status eligibility(const Kernel& kernel, const Problem& problem, const Target& target) {
  if (current_options().batch_invariant && !kernel.metadata().batch_invariant) {
    return decline("it is not batch-invariant");
  }
  return kernel.supports(problem, target);
}

void set_options(Options options) {
  for (const auto& [op, kernel] : options.kernels) static_cast<void>(registry().op(op));
  if (options.sm_limit < 0) {
    fail(ErrorCode::invalid_argument, "sm_limit is {}, expected 0 or more", options.sm_limit);
  }
  thread_options().fingerprint = fingerprint_of(options);
  thread_options().options = std::move(options);
}

}  // namespace opkiln
