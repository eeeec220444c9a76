// The CUDA kernels of the attention ops, and the host side of the general one.
#include <algorithm>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "cuda/entry_name.hpp"
#include "cuda/general.hpp"
#include "cuda/source.hpp"
#include "ops/attention/cuda/support.hpp"

namespace opkiln::attention {
namespace {

class GeneralKernel final : public CudaKernel {
 public:
  explicit GeneralKernel(const Op& op)
      : CudaKernel(cuda::general_metadata(op, general_threads)), roles_(op) {}

  [[nodiscard]] double estimate(const Problem& problem, const Target& /*target*/) const override {
    const Cost cost = roofline(problem);
    return 100 + (cost.flops / 1e6) + (cost.bytes / 1e5) + mean_kv_len(shape_of(problem, roles_));
  }

  [[nodiscard]] KernelSource source(const Problem& problem,
                                    const Target& /*target*/) const override {
    const DType dtype = problem.tensor(q_slot).dtype;
    const DType cached = problem.tensor(k_slot).dtype;
    const std::string entry = cuda::entry_name("attention", metadata().name, {dtype, cached});
    return {fmt::format("#include \"ops/attention/cuda/general.cuh\"\n"
                        "using namespace opkiln::attention;\n"
                        "extern \"C\" __global__ void __launch_bounds__({})\n"
                        "{}(const __grid_constant__ Batch batch) {{\n"
                        "  attend_any<{}, {}, {}>(batch);\n"
                        "}}\n",
                        general_threads, entry, cuda::device_type(dtype), cuda::device_type(cached),
                        problem.call().has(roles_.softcap)),
            {entry}};
  }

  void describe(const Problem& problem, const Target& target, LaunchList& launches) const override {
    const Job job(problem, target);
    Launch& launch = launches.emplace_back();
    job.bind_batch(launch, launch.parameters<Batch>());
    launch.grid.x = static_cast<std::uint32_t>(
        std::min(ceil_div(result_rows(job.batch), general_threads / tile::warp_size),
                 std::int64_t{64} * target.sm_count));
    launch.block.x = general_threads;
  }

 private:
  Roles roles_;
};

}  // namespace

void provide_cuda_kernels(const Op& op, const Target& target, KernelList& kernels) {
  provide_prefill_kernels(op, target, kernels);
  provide_decode_kernels(op, kernels);
  kernels.push_back(std::make_unique<GeneralKernel>(op));
}

}  // namespace opkiln::attention
