#include "opkiln/options.hpp"

#include "core/environment.hpp"
#include "core/fail.hpp"
#include "cuda/artifact_cache.hpp"
#include "opkiln/registry.hpp"
#include "runtime/revision.hpp"

namespace opkiln {

void register_builtin_ops(Registry& registry);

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
  Options options{.jit = environment("OPKILN_JIT") != "0"};
  std::uint64_t fingerprint = fingerprint_of(options);
};

ThreadOptions& thread_options() {
  thread_local ThreadOptions options;
  return options;
}

}  // namespace

Registry& registry() {
  // Never destroyed: plans and threads that outlive main still point into it.
  static Registry* const instance = [] {
    auto* made = new Registry;
    register_builtin_ops(*made);
    return made;
  }();
  return *instance;
}

const Options& current_options() { return thread_options().options; }
std::uint64_t options_fingerprint() { return thread_options().fingerprint; }

void set_options(Options options) {
  for (const auto& [op, kernel] : options.kernels) static_cast<void>(registry().op(op));
  if (options.sm_limit < 0) {
    fail(ErrorCode::invalid_argument, "sm_limit is {}, expected 0 or more", options.sm_limit);
  }
  thread_options().fingerprint = fingerprint_of(options);
  thread_options().options = std::move(options);
}

Stats stats() noexcept { return cuda::cache_stats(); }

}  // namespace opkiln
