// The host side of the tensor-core kernel for every GPU.
#include <algorithm>
#include <cmath>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "ops/matmul/cuda/parameters.cuh"
#include "ops/matmul/cuda/support.hpp"

namespace opkiln::matmul {
namespace {

class MmaKernel final : public CudaKernel {
 public:
  /// `alignment` is both the alignment that the inputs' rows need and the cp.async size, in bytes.
  MmaKernel(const Op& op, TileConfig config, int warps_m, int warps_n, int alignment = 16)
      : CudaKernel(tiled_metadata(op,
                                  fmt::format("mma_{}x{}{}", config.tile_m, config.tile_n,
                                              alignment < 16 ? fmt::format("_a{}", alignment) : ""),
                                  every_gpu, config)),
        config_(config),
        warps_m_(warps_m),
        warps_n_(warps_n),
        alignment_(alignment) {}

  // The rates are for one SM of an A100, per microsecond. On Hopper they also rank this kernel
  // behind the wgmma ones.
  [[nodiscard]] double estimate(const Problem& problem, const Target& target) const override {
    constexpr double multiply_adds = 1.2e6;
    constexpr double loaded_bytes = 3e4;
    const Product product(problem);
    const double step = std::max(config_.tile_m * config_.tile_n * tile::tile_depth / multiply_adds,
                                 config_.stage_bytes() / loaded_bytes) *
                        std::sqrt(16.0 / alignment_);
    const std::int64_t rounds = ceil_div(tile_grid(product, config_).count, target.sm_count);
    const double busiest_sm =
        static_cast<double>(rounds) *
        (2 + (step * static_cast<double>(ceil_div(product.k, tile::tile_depth))));
    return 5 + busiest_sm + (roofline(problem).bytes / 1.5e6);
  }

  [[nodiscard]] KernelSource source(const Problem& problem,
                                    const Target& /*target*/) const override {
    const Product product(problem);
    return instantiate(problem, product, "matmul", {"ops/matmul/cuda/mma.cuh"},
                       {metadata().name,
                        templated("multiply_mma", "T", to_source(specialized(config_, product)),
                                  warps_m_, warps_n_, alignment_, "E"),
                        "MmaParameters", threads(), 1});
  }

  void describe(const Problem& problem, const Target& /*target*/,
                LaunchList& launches) const override {
    const Product product(problem);
    const TileGrid grid = tile_grid(product, config_);
    Launch& launch = add_launch(launches, grid.count, threads(), config_.ring_or_sums_bytes());
    auto& p = launch.parameters<MmaParameters<max_views>>();
    p.grid = grid;
    bind(launch, p.a, product.a);
    bind(launch, p.b, product.b);
    bind_epilogue(launch, p.views, product);
  }

 private:
  [[nodiscard]] int threads() const { return warps_m_ * warps_n_ * tile::warp_size; }

  Status accepts(const Problem& problem, const Target& target) const override {
    if (config_.ring_or_sums_bytes() > target.shared_memory_per_block) {
      return decline("it needs {} bytes of shared memory, and {} has {}",
                     config_.ring_or_sums_bytes(), to_string(target),
                     target.shared_memory_per_block);
    }
    return accepts_tiled(problem, Product(problem), config_, 1, alignment_);
  }

  TileConfig config_;
  int warps_m_;
  int warps_n_;
  int alignment_;
};

}  // namespace

void provide_mma_kernels(const Op& op, const Target& /*target*/, KernelList& kernels) {
  for (const int alignment : {16, 8, 4}) {
    kernels.push_back(std::make_unique<MmaKernel>(op, TileConfig{16, 32, 12}, 1, 2, alignment));
    kernels.push_back(std::make_unique<MmaKernel>(op, TileConfig{64, 64, 4}, 2, 2, alignment));
    kernels.push_back(std::make_unique<MmaKernel>(op, TileConfig{128, 128, 3}, 2, 2, alignment));
  }
  kernels.push_back(std::make_unique<MmaKernel>(op, TileConfig{128, 256, 3}, 2, 4));
}

}  // namespace opkiln::matmul
