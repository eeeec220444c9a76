#include "runtime/loaded_kernel.hpp"

#include "core/fail.hpp"
#include "cuda/artifact_cache.hpp"
#include "opkiln/options.hpp"
#include "opkiln/selection.hpp"
#include "runtime/eligibility.hpp"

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

void require_compiling_allowed(const Problem& problem, const Target& target, StreamHandle stream) {
  if (!current_options().jit) {
    fail(ErrorCode::unavailable,
         "it is not cached, and compiling is off (OPKILN_JIT=0 or jit=false), for {}",
         to_string(problem));
  }
  if (target.device_index >= 0 && cuda::is_capturing(target.device_index, stream)) {
    fail(ErrorCode::capturing,
         "it would have to be compiled during graph capture. Warm up first: before the "
         "capture, run or plan {} once",
         to_string(problem));
  }
}

std::shared_ptr<const Artifact> artifact_for(const CudaKernel& kernel, const Problem& problem,
                                             const Target& target, StreamHandle stream) {
  const KernelSource source = kernel.source(problem, target);
  return naming(kernel, [&] {
    return cuda::obtain_artifact(cuda::Recipe(source, target),
                                 [&] { require_compiling_allowed(problem, target, stream); });
  });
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

LoadedKernel::LoadedKernel(const Kernel& kernel, const Problem& problem, const Target& target,
                           const PlanOptions& options)
    : kernel_(&kernel),
      on_cpu_(dynamic_cast<const CpuKernel*>(&kernel)),
      on_gpu_(dynamic_cast<const CudaKernel*>(&kernel)),
      pdl_(current_options().pdl) {
  // Even `assume_supported` must not hand host pointers to a GPU, or the reverse.
  if (target.backend == Backend::cpu ? on_cpu_ == nullptr : on_gpu_ == nullptr) {
    fail(ErrorCode::unsupported, "[{}] kernel {} cannot run on {}", problem.op().name,
         kernel.metadata().name, to_string(target));
  }
  if (on_gpu_ == nullptr) {
    if (options.artifact != nullptr) problem.op().refuse("artifact is given for a CPU kernel");
  } else if (options.artifact != nullptr) {
    require_own_artifact(*options.artifact, *on_gpu_, problem, target);
    module_ = &cuda::load_module(target.device_index, *options.artifact);
  } else if (!problem.is_empty()) {
    module_ = &cuda::load_module(target.device_index,
                                 *artifact_for(*on_gpu_, problem, target, options.stream));
  }
}

void LoadedKernel::describe(const Problem& problem, const Target& target,
                            LaunchList& launches) const {
  if (on_gpu_ == nullptr || problem.is_empty()) return;
  on_gpu_->describe(problem, target, launches);
  naming(*kernel_, [&] {
    for (const Launch& launch : launches) cuda::check_launch(*module_, launch, target);
  });
}

void LoadedKernel::run(const Problem& problem, std::span<const Launch> launches,
                       const Bindings& bindings, StreamHandle stream) const {
  if (on_cpu_ != nullptr && !problem.is_empty()) on_cpu_->run(problem, bindings);
  naming(*kernel_, [&] {
    for (const Launch& launch : launches) cuda::perform(*module_, launch, bindings, pdl_, stream);
  });
}

}  // namespace opkiln
