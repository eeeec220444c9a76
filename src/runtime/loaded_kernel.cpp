#include "runtime/loaded_kernel.hpp"

#include "core/fail.hpp"
#include "core/nvtx.hpp"
#include "cuda/artifact_cache.hpp"
#include "cuda/compiler.hpp"
#include "deploy/loaded_bundles.hpp"
#include "opkiln/options.hpp"
#include "opkiln/selection.hpp"
#include "runtime/eligibility.hpp"
#include "runtime/slow_paths.hpp"

namespace opkiln {
namespace {

/// The back end knows neither the op nor the kernel, so its errors get their names here.
template <class Action>
auto naming(const Kernel& kernel, const Action& action) {
  try {
    return action();
  } catch (const Error& error) {
    fail(error.code(), "[{}] kernel {}: {}", kernel.metadata().op, kernel.metadata().name,
         error.what());
  }
}

/// Leaves the artifact's lock before the miss is explained, which takes other locks, even Python's.
struct CannotCompile : std::exception {};

void require_compiling_allowed(const Problem& problem, const Target& target, StreamHandle stream) {
  if (!current_options().jit || (has_bundles() && !cuda::compiler_finding().ok)) {
    throw CannotCompile();
  }
  if (target.device_index >= 0 && cuda::is_capturing(target.device_index, stream)) {
    fail(ErrorCode::capturing,
         "it would have to be compiled during graph capture. Warm up first: before the "
         "capture, run or plan {} once",
         to_string(problem));
  }
}

/// The recorded call that would make a bundle hold this kernel.
RecordedCall call_choosing(const Kernel& kernel, const Problem& problem, const Target& target) {
  RecordedCall call{problem, {.batch_invariant = current_options().batch_invariant}};
  const std::vector<Verdict> verdicts = explain(problem, target);
  if (overriding_kernel(problem.op(), target) != nullptr || verdicts.front().kernel != &kernel) {
    call.options.kernels[problem.op().name] = kernel.metadata().name;
  }
  return call;
}

std::shared_ptr<const Artifact> artifact_for(const CudaKernel& kernel, const Problem& problem,
                                             const Target& target, StreamHandle stream) {
  load_environment_bundle();
  const KernelSource source = kernel.source(problem, target);
  auto artifact = naming(kernel, [&] {
    try {
      return cuda::obtain_artifact(cuda::Recipe(source, target),
                                   [&] { require_compiling_allowed(problem, target, stream); });
    } catch (const CannotCompile&) {
      fail(ErrorCode::unavailable, "it is not cached or bundled, and {}, for {}. {}",
           current_options().jit ? "there is no NVRTC to compile it"
                                 : "compiling is off (OPKILN_JIT=0 or jit=false)",
           to_string(problem), explain_miss(call_choosing(kernel, problem, target), target));
    }
  });
  warn_of_old_compiler(kernel, *artifact);
  return artifact;
}

void require_own_artifact(const Artifact& artifact, const CudaKernel& kernel,
                          const Problem& problem, const Target& target) {
  const KernelSource source = kernel.source(problem, target);
  if (artifact.recipe != cuda::Recipe(source, target).hash) {
    problem.op().refuse(fmt::format(
        "artifact {} for {} was compiled for another call or kernel than {} of {} on {}",
        artifact.key, artifact.target, kernel.metadata().name, to_string(problem),
        to_string(target)));
  }
}

}  // namespace

std::shared_ptr<const Artifact> compile(const Kernel& kernel, const Problem& problem,
                                        const Target& target, StreamHandle stream) {
  require_eligible(kernel, problem, limited(target));
  const auto* on_gpu = dynamic_cast<const CudaKernel*>(&kernel);
  if (on_gpu == nullptr) {
    fail(ErrorCode::unsupported, "[{}] kernel {} is built into the library and has no artifact",
         problem.op().name, kernel.metadata().name);
  }
  return artifact_for(*on_gpu, problem, limited(target), stream);
}

Assumptions assumptions_of(const Kernel& kernel, const Problem& problem, const Target& target) {
  const auto* on_gpu = dynamic_cast<const CudaKernel*>(&kernel);
  return on_gpu != nullptr ? on_gpu->assumptions(problem, target) : Assumptions{};
}

LoadedKernel::LoadedKernel(const Kernel& kernel, const Problem& problem, const Target& target,
                           const PlanOptions& options)
    : kernel_(&kernel),
      on_cpu_(dynamic_cast<const CpuKernel*>(&kernel)),
      on_gpu_(dynamic_cast<const CudaKernel*>(&kernel)),
      pdl_(current_options().pdl),
      range_name_(nvtx::range_name({problem.op().name, kernel.metadata().name})) {
  const nvtx::Range loading(nvtx::range_name({"load", range_name_}));
  // Even `assume_supported` must not hand host pointers to a GPU, or the reverse.
  if (target.backend == Backend::cpu ? on_cpu_ == nullptr : on_gpu_ == nullptr) {
    fail(ErrorCode::unsupported, "[{}] kernel {} cannot run on {}", problem.op().name,
         kernel.metadata().name, to_string(target));
  }
  if (on_gpu_ == nullptr) {
    if (options.artifact != nullptr) problem.op().refuse("artifact is given for a CPU kernel");
    naming(kernel, [&] { on_cpu_->prepare(current_options().jit); });
  } else if (options.artifact != nullptr) {
    require_own_artifact(*options.artifact, *on_gpu_, problem, target);
    load(*options.artifact, problem, target);
  } else if (!problem.is_empty()) {
    load(*artifact_for(*on_gpu_, problem, target, options.stream), problem, target);
  }
}

void LoadedKernel::load(const Artifact& artifact, const Problem& problem, const Target& target) {
  module_ = &cuda::load_module(target.device_index, artifact);
  block_shapes_ = cuda::block_shapes_of(artifact);
  assumptions_ = on_gpu_->assumptions(problem, target);
}

bool LoadedKernel::suits(const Problem& sized, const Target& target) const {
  return on_gpu_ == nullptr || assumptions_.hold_for(on_gpu_->assumptions(sized, target));
}

Status LoadedKernel::supports(const Problem& smaller, const Target& target) const {
  Status status = kernel_->supports(smaller, target);
  if (status && !suits(smaller, target)) {
    return decline(
        "it was compiled for rows with another alignment or multiple than those of {}, which needs "
        "a plan of its own",
        to_string(smaller));
  }
  return status;
}

void LoadedKernel::describe(const Problem& problem, const Target& target,
                            LaunchList& launches) const {
  if (on_gpu_ == nullptr || problem.is_empty()) return;
  on_gpu_->describe(problem, target, launches);
  cuda::apply(block_shapes_, launches);
  naming(*kernel_, [&] {
    for (const Launch& launch : launches) cuda::check_launch(*module_, launch, target);
  });
}

void LoadedKernel::run(const Problem& problem, std::span<const Launch> launches,
                       const Bindings& bindings, StreamHandle stream) const {
  const nvtx::Range running(range_name_);
  if (on_cpu_ != nullptr && !problem.is_empty()) on_cpu_->run(problem, bindings);
  naming(*kernel_, [&] {
    for (const Launch& launch : launches) cuda::perform(*module_, launch, bindings, pdl_, stream);
  });
}

}  // namespace opkiln
