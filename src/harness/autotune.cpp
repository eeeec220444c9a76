#include <algorithm>
#include <array>
#include <limits>

#include "core/environment.hpp"
#include "core/fail.hpp"
#include "cuda/disk_cache.hpp"
#include "deploy/tuning_store.hpp"
#include "harness/checker.hpp"
#include "harness/near_tie.hpp"
#include "harness/stopwatch.hpp"
#include "harness/workspace.hpp"
#include "opkiln/internal/interruption.hpp"
#include "opkiln/recorded_call.hpp"
#include "opkiln/registry.hpp"
#include "opkiln/selection.hpp"
#include "opkiln/tuning.hpp"
#include "runtime/eligibility.hpp"

namespace opkiln {
namespace {

using harness::Scratch;
using harness::Subject;

// A single launch finds its inputs cached and includes the host's delay, so it is only good enough
// to rule out a kernel that is far behind.
constexpr int trial_rounds = 3;
constexpr double far_behind_ratio = 1.5;
constexpr double launch_jitter_microseconds = 5;

bool is_far_behind(double microseconds, double best) {
  return microseconds > (best * far_behind_ratio) + launch_jitter_microseconds;
}

struct Candidate {
  Plan plan;
  double trial_microseconds = std::numeric_limits<double>::infinity();
  bool passed = false;
};

/// Best first by the cost model alone, so that an earlier result is not taken for the default.
std::vector<const Kernel*> untuned_ranking(const Subject& subject) {
  std::vector<const Kernel*> kernels = subject.candidates();
  const Target target = limited(subject.target);
  const auto& registered = registry().kernels(subject.problem.op(), target);
  std::ranges::sort(kernels, {}, [&](const Kernel* kernel) {
    return std::pair(subject.problem.is_empty() ? 0 : kernel->estimate(subject.problem, target),
                     std::ranges::find(registered, kernel) - registered.begin());
  });
  if (current_options().batch_invariant) {
    // The general kernel's bits may differ from those that the others give at other sizes.
    const Kernel* first = kernels.front();
    std::erase_if(kernels, [&](const Kernel* kernel) {
      return kernel->metadata().is_general() != first->metadata().is_general();
    });
  }
  return kernels;
}

std::vector<Candidate> plan_candidates(const Subject& subject,
                                       const std::vector<const Kernel*>& kernels,
                                       TuningReport& report) {
  harness::compile_side_by_side(subject.problem, subject.target, kernels);
  std::vector<Candidate> candidates;
  for (const Kernel* kernel : kernels) {
    try {
      candidates.push_back({subject.plan_for(kernel)});
    } catch (const Error& error) {
      if (!harness::is_kernels_fault(error)) throw;
      report.dropped.push_back({.kernel = kernel, .failure = error.what()});
    }
  }
  return candidates;
}

/// Times a few single launches of each candidate.
void run_trials(const Subject& subject, const Scratch& scratch,
                std::vector<Candidate>& candidates) {
  const Stream& stream = subject.stream;
  const Buffer memory(subject.device, scratch.arena.size());
  copy_bytes(subject.device, memory.data(), scratch.image.data(), memory.size(), stream.handle());
  const Call call = scratch.arena.bind(memory);
  double best = std::numeric_limits<double>::infinity();
  for (int round = 0; round < trial_rounds; ++round) {
    for (Candidate& candidate : candidates) {
      double& time = candidate.trial_microseconds;
      // The first round may include loading the code, so each gets a second.
      if (round > 1 && is_far_behind(time, 2 * best)) continue;
      Interruption::poll();
      const harness::GuardedWorkspace workspace(subject, candidate.plan);
      time =
          std::min(time, stream.time([&] { candidate.plan.run(call, workspace.run_options()); }));
      best = std::min(best, time);
    }
  }
}

/// Checks the default, and the others from the fastest down until they are far behind one that
/// passed. Returns those that passed, in the order given.
std::vector<Plan> check_contenders(const Subject& subject, const Scratch& scratch,
                                   std::vector<Candidate>& candidates, TuningReport& report,
                                   const TuningProgress& say) {
  std::vector<Candidate*> by_speed;
  for (Candidate& candidate : candidates) by_speed.push_back(&candidate);
  std::ranges::stable_sort(by_speed, {}, &Candidate::trial_microseconds);
  harness::Checker checker(subject, scratch);
  double best = std::numeric_limits<double>::infinity();
  for (Candidate* candidate : by_speed) {
    if (candidate != &candidates.front() && is_far_behind(candidate->trial_microseconds, best)) {
      continue;
    }
    say("checking " + candidate->plan.kernel().metadata().name);
    CheckReport checked = checker.check(candidate->plan);
    candidate->passed = checked.passed;
    if (checked.passed) {
      best = std::min(best, candidate->trial_microseconds);
    } else {
      report.dropped.push_back(std::move(checked));
    }
  }
  std::vector<Plan> plans;
  for (const Candidate& candidate : candidates) {
    if (candidate.passed) plans.push_back(candidate.plan);
  }
  return plans;
}

/// Completes the result, follows it in this process and stores it for others.
void remember(const Subject& subject, TuningReport& report) {
  TuningResult& result = report.result;
  const Target target = limited(subject.target);
  result.device = device_name(subject.device);
  result.target = to_string(target);
  result.sm_count = target.sm_count;
  result.op = kernel_owner(subject.problem.op());
  result.problem_class = problem_class(subject.problem);
  result.call = to_line({subject.problem, {.batch_invariant = current_options().batch_invariant}});
  std::shared_ptr<const Artifact> artifact;
  if (target.backend != Backend::cpu) {
    artifact = compile(*report.winner, subject.problem, subject.target);
    result.artifact = artifact->key;
  }
  follow_tuning_result(subject.problem, target, result);
  try {
    store_tuning_result(result);
  } catch (const Error& error) {
    report.not_stored = error.what();
    log_line("the tuning result lasts only for this process: {}", error.what());
  }
  // The process may hold an artifact that the disk has lost.
  if (artifact && !cuda::read_cached(artifact->recipe, artifact->compiler)) {
    cuda::write_cached(*artifact);
  }
}

}  // namespace

TuningReport tune(const Call& call, const HarnessOptions& options, const TuningProgress& progress) {
  const TuningProgress say = progress ? progress : [](const std::string&) {};
  const Subject subject(call, options, "autotune");
  const bool is_contest = options.kernel == nullptr && !subject.problem.is_empty();
  const std::vector<const Kernel*> kernels =
      options.kernel != nullptr ? subject.candidates() : untuned_ranking(subject);
  TuningReport report{.candidates = std::ssize(kernels)};

  say(fmt::format("compiling {} kernels", kernels.size()));
  std::vector<Candidate> candidates = plan_candidates(subject, kernels, report);
  say(fmt::format("trying {} kernels", candidates.size()));
  const Scratch scratch(subject);
  if (is_contest && candidates.size() > 1) run_trials(subject, scratch, candidates);
  const std::vector<Plan> plans = check_contenders(subject, scratch, candidates, report, say);
  if (plans.empty()) {
    const CheckReport& first = report.dropped.front();
    fail(ErrorCode::unsupported, "[{}] cannot autotune, as no kernel passes check; {}: {}",
         call.op->name, first.kernel->metadata().name, first.failure);
  }

  std::vector<double> times{0};
  if (is_contest) {
    say(fmt::format("timing {} kernels", plans.size()));
    times = time_plans(subject, scratch, plans);
    report.timed = std::ssize(plans);
  }
  std::size_t winner = harness::winner_among(times);
  if (winner != 0) {
    // The least of many noisy times is biased low, so the winner must beat the default once more.
    const auto rematch = time_plans(subject, scratch, std::array{plans.front(), plans[winner]});
    times.front() = rematch.front();
    times[winner] = rematch.back();
    if (harness::winner_among(rematch) == 0) winner = 0;
  }
  report.winner = &plans[winner].kernel();
  report.result = {
      .kernel = report.winner->metadata().name,
      .microseconds = times[winner],
      .default_kernel = kernels.front()->metadata().name,
      .default_microseconds = &plans.front().kernel() == kernels.front() ? times.front() : 0};
  if (is_contest) {
    remember(subject, report);
  } else {
    prefer_kernel(subject.problem, subject.target, *report.winner);
  }
  return report;
}

const Kernel& autotune(const Call& call, const HarnessOptions& options) {
  return *tune(call, options).winner;
}

}  // namespace opkiln
