#include "opkiln/doctor.hpp"

#include "core/fail.hpp"
#include "cpu/processor.hpp"
#include "cpu/thread_pool.hpp"
#include "cuda/compiler.hpp"
#include "cuda/disk_cache.hpp"
#include "cuda/gpu.hpp"
#include "deploy/loaded_bundles.hpp"

namespace opkiln {
namespace {

Finding cpu_finding() {
  try {
    return {"cpu", true,
            fmt::format("{}, {}, {} threads", cpu::processor_name(), cpu::simd_name(),
                        cpu::thread_count())};
  } catch (const Error& error) {
    return {"cpu", false, error.what(),
            "Set OPKILN_NUM_THREADS to a positive number, or unset it."};
  }
}

Finding gpu_finding(int index) {
  const Target target = cuda::device_target(index);
  Finding finding{
      to_string(Device::cuda(index)), target.architecture >= oldest_architecture,
      fmt::format("{}, {}, {} SMs", cuda::device_name(index), to_string(target), target.sm_count)};
  if (!finding.ok)
    finding.cure = "opkiln needs sm_80 (Ampere) or later. Use the CPU or another GPU.";
  return finding;
}

}  // namespace

const char* version() noexcept { return OPKILN_VERSION; }

std::vector<Finding> doctor() {
  std::vector<Finding> findings{cpu_finding(), cuda::driver_finding()};
  for (int index = 0; index < cuda::device_count(); ++index) findings.push_back(gpu_finding(index));
  findings.push_back(cuda::compiler_finding());
  findings.push_back(cuda::cache_finding());
  for (Finding& finding : bundle_findings()) findings.push_back(std::move(finding));
  return findings;
}

}  // namespace opkiln
