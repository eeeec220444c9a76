// Builds a bundle: runs selection over every size of its calls, and compiles what is chosen.
#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <set>

#include "core/fail.hpp"
#include "cpu/thread_pool.hpp"
#include "cuda/artifact_cache.hpp"
#include "deploy/tuning_store.hpp"
#include "opkiln/bundle.hpp"
#include "opkiln/doctor.hpp"
#include "opkiln/selection.hpp"
#include "runtime/eligibility.hpp"
#include "runtime/size_sweep.hpp"

namespace opkiln {
namespace {

struct Wanted {
  const Kernel* kernel;
  Target target;
  KernelSource source;
};

/// The kernels and tuning results of one target.
class Gatherer {
 public:
  Gatherer(const Target& target, const std::vector<TuningResult>& tuning) : target_(target) {
    for (const TuningResult& result : tuning) {
      if (result.target == to_string(target)) {
        tuning_.insert({{result.op, result.problem_class}, {result}});
      }
    }
  }

  /// What selection would choose, untuned and tuned, under this thread's options.
  void add_choices(const Problem& problem) {
    if (const Kernel* named = overriding_kernel(problem.op(), target_)) {
      if (eligibility(*named, problem, target_)) add(*named, problem);
      return;
    }
    const std::vector<Verdict> verdicts = estimate_kernels(problem, target_);
    if (verdicts.empty() || !verdicts.front().status) return;
    const Kernel& best = *verdicts.front().kernel;
    add(best, problem);
    add_winners(problem, verdicts);
    // A plan up to this size keeps the general kernel in reserve.
    for (const Verdict& verdict : verdicts) {
      if (verdict.status && verdict.kernel->metadata().is_general()) add(*verdict.kernel, problem);
    }
    // A small sm_limit rules out some kernels.
    Target least = target_;
    least.sm_count = 1;
    if (!best.supports(problem, least)) {
      const std::vector<Verdict> limited = estimate_kernels(problem, least);
      if (limited.front().status) add(*limited.front().kernel, problem);
    }
  }

  /// Appends to the lists, which all the targets share.
  void finish(std::vector<Wanted>& wanted, std::vector<TuningResult>& tuning) {
    for (auto& [recipe, one] : wanted_) wanted.push_back(std::move(one));
    for (const auto& [key, tuned] : tuning_) {
      if (tuned.is_used) tuning.push_back(tuned.result);
    }
  }

 private:
  struct Tuned {
    TuningResult result;
    bool is_used = false;
  };

  /// Returns the recipe's hash.
  const std::string& add(const Kernel& kernel, const Problem& problem) {
    KernelSource source = dynamic_cast<const CudaKernel&>(kernel).source(problem, target_);
    // Hashing a recipe takes all its headers, so it is done once for each source.
    std::string& recipe = recipes_[{&kernel, source.module}];
    if (recipe.empty()) {
      recipe = cuda::Recipe(source, target_).hash;
      wanted_.insert({recipe, {&kernel, target_, std::move(source)}});
    }
    return recipe;
  }

  void add_winners(const Problem& problem, const std::vector<Verdict>& verdicts) {
    if (tuning_.empty()) return;
    const auto [first, last] =
        tuning_.equal_range({kernel_owner(problem.op()), problem_class(problem)});
    for (auto entry = first; entry != last; ++entry) {
      Tuned& tuned = entry->second;
      for (const Verdict& verdict : verdicts) {
        if (!verdict.status || verdict.kernel->metadata().name != tuned.result.kernel) continue;
        const std::string& recipe = add(*verdict.kernel, problem);
        // The key is completed once the compiler is known.
        if (!std::exchange(tuned.is_used, true)) tuned.result.artifact = recipe;
      }
    }
  }

  Target target_;
  std::multimap<std::pair<std::string, std::string>, Tuned> tuning_;  ///< By op and class.
  std::map<std::pair<const Kernel*, std::string>, std::string> recipes_;
  std::map<std::string, Wanted> wanted_;  ///< By recipe.
};

void check_options(const std::vector<RecordedCall>& calls, const BundleOptions& options) {
  const auto [least, most] = options.tokens;
  if (least < 1 || least > most || most > TokenRange::limit) {
    fail(ErrorCode::invalid_argument, "tokens is {}:{}, expected a range within 1:{}", least, most,
         TokenRange::limit);
  }
  if (calls.empty()) fail(ErrorCode::invalid_argument, "a bundle needs at least one call");
  if (options.targets.empty()) {
    fail(ErrorCode::invalid_argument, "a bundle needs a target, such as sm_90");
  }
  for (const Target& target : options.targets) {
    if (target.backend == Backend::cuda) continue;
    fail(ErrorCode::invalid_argument,
         "target is cpu, whose kernels are built in. A bundle is for GPUs, such as sm_90");
  }
}

/// Refuses a call that no target can run, which would otherwise be left out unnoticed. An op that
/// has only CPU kernels needs nothing from a bundle, and passes.
void require_a_kernel(const RecordedCall& call, const std::vector<Target>& targets) {
  std::string reasons;
  for (const Target& target : targets) {
    const ScopedOptions defaults({});
    const ScopedOptions recorded(options_for(call, target));
    for (const Verdict& verdict : estimate_kernels(call.problem, target)) {
      if (verdict.status) return;
      reasons += fmt::format("\n  {} on {}: {}", verdict.kernel->metadata().name, to_string(target),
                             verdict.status.error());
    }
  }
  if (reasons.empty()) return;
  fail(ErrorCode::unsupported, "[{}] no kernel for the bundle's targets supports {}{}",
       call.problem.op().name, to_string(call.problem), reasons);
}

void gather(Gatherer& gatherer, const std::map<std::string, const RecordedCall*>& calls,
            const Target& target, TokenRange tokens) {
  std::set<std::string> swept;
  for (const auto& [line, call] : calls) {
    const ScopedOptions defaults({});
    const ScopedOptions recorded(options_for(*call, target));
    const Problem& problem = call->problem;
    if (!problem.is_empty()) {
      if (const Kernel* named = overriding_kernel(problem.op(), target)) {
        require_eligible(*named, problem, target);
      }
      gatherer.add_choices(problem);
    }
    if (swept.insert(sweep_key(*call)).second) {
      sweep_sizes(problem, tokens, [&](const Problem& sized) { gatherer.add_choices(sized); });
    }
  }
}

/// ptxas says how long it took, which would make every build differ.
std::string without_timings(std::string log) {
  for (std::size_t at = 0; (at = log.find("Compile time", at)) != std::string::npos;) {
    const std::size_t start = log.rfind('\n', at) + 1;
    log.erase(start, std::min(log.find('\n', at), log.size() - 1) + 1 - start);
    at = start;
  }
  return log;
}

std::vector<BundledKernel> compile_all(const std::vector<Wanted>& wanted,
                                       const BundleOptions& options) {
  std::vector<BundledKernel> kernels(wanted.size());
  std::atomic<std::size_t> next = 0;
  std::mutex reporting;
  cpu::parallel_for(cpu::thread_count(), 1, [&](std::int64_t, std::int64_t, int) {
    for (std::size_t index = next++; index < wanted.size(); index = next++) {
      const auto& [kernel, target, source] = wanted[index];
      const KernelMetadata& metadata = kernel->metadata();
      if (options.progress) {
        const std::scoped_lock lock(reporting);
        options.progress(wanted.size(), metadata.op + ' ' + metadata.name);
      }
      Artifact artifact = *cuda::obtain_artifact(cuda::Recipe(source, target));
      artifact.device_source.clear();
      artifact.log = without_timings(std::move(artifact.log));
      kernels[index] = {metadata.op, metadata.name, std::move(artifact)};
    }
  });
  return kernels;
}

}  // namespace

Bundle Bundle::build(const std::vector<RecordedCall>& calls, const BundleOptions& options) {
  check_options(calls, options);
  for (const RecordedCall& call : calls) require_a_kernel(call, options.targets);
  // Sorted, since threads record their calls in any order.
  std::map<std::string, const RecordedCall*> sorted;
  for (const RecordedCall& call : calls) sorted.emplace(to_line(call), &call);
  std::map<std::string, Target> targets;
  for (const Target& target : options.targets) {
    targets.emplace(to_string(target), Target::cuda(target.architecture));
  }

  Bundle bundle{.release = version(), .tokens = options.tokens};
  for (const auto& [line, call] : sorted) bundle.calls.push_back(line);
  std::vector<Wanted> wanted;
  for (const auto& [name, target] : targets) {
    bundle.targets.push_back(name);
    Gatherer gatherer(target, options.tuning);
    gather(gatherer, sorted, target, options.tokens);
    gatherer.finish(wanted, bundle.tuning);
  }
  bundle.kernels = compile_all(wanted, options);
  for (TuningResult& result : bundle.tuning) {
    for (const BundledKernel& held : bundle.kernels) {
      if (held.artifact.recipe == result.artifact) result.artifact = held.artifact.key;
    }
  }
  std::ranges::sort(bundle.kernels, {}, [](const BundledKernel& held) {
    return std::tie(held.artifact.target, held.op, held.kernel, held.artifact.key);
  });
  return bundle;
}

}  // namespace opkiln
