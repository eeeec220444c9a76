// Compiles every CUDA kernel, with no GPU, and fails if a tuned one spills or serialises wgmma.
// An NVRTC that `doctor` calls slow only has to compile them.
//
// A kernel has a variant for each width and dtype. Each kernel is compiled at least once for each
// target, and the rest of the budget is shared evenly among them.
#include <fmt/core.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <random>
#include <set>
#include <thread>

#include "opkiln/cuda_kernel.hpp"
#include "opkiln/doctor.hpp"
#include "opkiln/registry.hpp"
#include "opkiln/selection.hpp"

namespace {

using namespace opkiln;

constexpr std::size_t default_budget = 300;

struct Variant {
  const Kernel* kernel = nullptr;
  const Problem* problem = nullptr;
  Target target;
};

std::string name_of(const Kernel& kernel) {
  return kernel.metadata().op + '/' + kernel.metadata().name;
}

/// Each workload of each op, in each floating dtype that it allows.
std::vector<Problem> workload_problems(const std::vector<const Op*>& ops) {
  std::vector<Problem> problems;
  for (const Op* op : ops) {
    for (const Workload& workload : op->workloads) {
      problems.emplace_back(example_call(*op, workload));
      for (const DType dtype : {DType::bfloat16, DType::float16, DType::float32}) {
        if (dtype == workload.dtype) continue;
        Workload changed = workload;
        changed.dtype = dtype;
        try {
          problems.emplace_back(example_call(*op, changed));
        } catch (const Error& error) {
          if (error.code() != ErrorCode::invalid_argument) throw;
        }
      }
    }
  }
  return problems;
}

struct Survey {
  std::map<std::string, std::vector<Variant>> variants;  ///< By kernel and target.
  std::map<std::string, bool> reached;                   ///< By kernel.
  std::size_t variant_count = 0;
};

Survey survey_kernels(const std::vector<const Op*>& ops, const std::vector<Problem>& problems,
                      const std::vector<Target>& targets) {
  Survey survey;
  for (const Target& target : targets) {
    for (const Op* op : ops) {
      for (const Kernel* kernel : registry().kernels(*op, target)) {
        survey.reached.try_emplace(name_of(*kernel), false);
      }
    }
    std::set<std::string> modules;
    for (const Problem& problem : problems) {
      for (const Kernel* kernel : kernels(problem, target)) {
        survey.reached[name_of(*kernel)] = true;
        const KernelSource source =
            dynamic_cast<const CudaKernel&>(*kernel).source(problem, target);
        if (!modules.insert(source.module).second) continue;
        survey.variants[name_of(*kernel) + to_string(target)].push_back({kernel, &problem, target});
        ++survey.variant_count;
      }
    }
  }
  return survey;
}

/// One variant of each kernel in turn. A fixed shuffle spreads them over widths and dtypes.
std::vector<Variant> choose_variants(Survey& survey, std::size_t budget) {
  std::mt19937 random;
  for (auto& [name, variants] : survey.variants) std::ranges::shuffle(variants, random);
  const std::size_t count = std::clamp(budget, survey.variants.size(), survey.variant_count);
  std::vector<Variant> chosen;
  for (std::size_t round = 0; chosen.size() < count; ++round) {
    for (const auto& [name, variants] : survey.variants) {
      if (round < variants.size() && chosen.size() < count) chosen.push_back(variants[round]);
    }
  }
  return chosen;
}

/// What is wrong with the compiled variant; empty if nothing is.
std::string fault_of(const Variant& variant, bool needs_speed) try {
  const auto artifact = compile(*variant.kernel, *variant.problem, variant.target);
  if (!needs_speed || variant.kernel->metadata().is_general()) return {};
  if (artifact->spill_bytes != 0) return fmt::format("spills {} bytes", artifact->spill_bytes);
  return artifact->serializes_wgmma() ? "serialises wgmma:\n" + artifact->log : "";
} catch (const std::exception& error) {
  return error.what();
}

std::size_t count_faults(const std::vector<Variant>& variants, bool needs_speed) {
  std::atomic<std::size_t> next = 0;
  std::atomic<std::size_t> faults = 0;
  const auto work = [&] {
    for (std::size_t index = next++; index < variants.size(); index = next++) {
      const Variant& variant = variants[index];
      const std::string fault = fault_of(variant, needs_speed);
      if (fault.empty()) continue;
      ++faults;
      fmt::print("FAILED {} on {} for {}: {}\n", name_of(*variant.kernel),
                 to_string(variant.target), to_string(*variant.problem), fault);
    }
  };
  std::vector<std::jthread> threads(std::max(1U, std::thread::hardware_concurrency()));
  for (std::jthread& thread : threads) thread = std::jthread(work);
  threads.clear();
  return faults;
}

}  // namespace

int main(int argc, char** argv) try {
  const std::string_view budget = argc > 1 ? argv[1] : "";
  if (budget.find_first_not_of("0123456789") != std::string_view::npos) {
    throw std::runtime_error(
        "usage: opkiln_compile_kernels [NUMBER OF VARIANTS [OP or TARGET...]]");
  }
  std::vector<const Op*> ops;
  std::vector<Target> targets;
  for (int i = 2; i < argc; ++i) {
    if (std::string_view(argv[i]).starts_with("sm_")) {
      targets.push_back(parse_target(argv[i]));
    } else {
      ops.push_back(&registry().op(argv[i]));
    }
  }
  const bool has_every_target = targets.empty();
  if (has_every_target) targets = {Target::cuda(80), Target::cuda(90)};
  if (ops.empty()) ops = registry().ops();
  const std::vector<Problem> problems = workload_problems(ops);
  Survey survey = survey_kernels(ops, problems, targets);
  std::size_t faults = 0;
  for (const auto& [name, reached] : survey.reached) {
    if (reached || !has_every_target) continue;
    fmt::print("FAILED {}: no workload reaches it\n", name);
    ++faults;
  }
  const std::vector<Variant> chosen =
      choose_variants(survey, budget.empty() ? default_budget : std::stoul(argv[1]));
  const std::vector<Finding> findings = doctor();
  const Finding& compiler = *std::ranges::find(findings, "nvrtc", &Finding::subject);
  faults += count_faults(chosen, compiler.cure.empty());
  fmt::print("Compiled {} of {} variants with {}; {} failed\n", chosen.size(), survey.variant_count,
             compiler.state, faults);
  return faults == 0 && !chosen.empty() ? 0 : 1;
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
