// The host side of the kernels for every GPU: the tensor-core one, and the general one.
#include <algorithm>
#include <cmath>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "cuda/general.hpp"
#include "ops/matmul/cuda_support.hpp"

namespace opkiln::matmul {
namespace {

constexpr TargetRange every_gpu{Backend::cuda, oldest_architecture};

class PortableKernel final : public CudaKernel {
 public:
  /// `alignment` is what it needs of the inputs' rows, and copies at a time, in bytes.
  PortableKernel(const Op& op, Design design, int warps_m, int warps_n, int alignment = 16)
      : CudaKernel(tiled_metadata(op,
                                  fmt::format("mma_{}x{}{}", design.tile_m, design.tile_n,
                                              alignment < 16 ? fmt::format("_a{}", alignment) : ""),
                                  every_gpu, design)),
        design_(design),
        warps_m_(warps_m),
        warps_n_(warps_n),
        alignment_(alignment) {}

  // An A100's rates for one SM, in each microsecond. They also keep it behind the Hopper kernels.
  [[nodiscard]] double estimate(const Problem& problem, const Target& target) const override {
    constexpr double multiply_adds = 1.2e6;
    constexpr double loaded_bytes = 3e4;
    const Product product(problem);
    const double step = std::max(design_.tile_m * design_.tile_n * tile::tile_depth / multiply_adds,
                                 design_.stage_bytes() / loaded_bytes) *
                        std::sqrt(16.0 / alignment_);
    const std::int64_t rounds = ceil_div(grid_of(product).count, target.sm_count);
    const double busiest_sm =
        static_cast<double>(rounds) *
        (2 + (step * static_cast<double>(ceil_div(product.k, tile::tile_depth))));
    return 5 + busiest_sm + (roofline(problem).bytes / 1.5e6);
  }

  [[nodiscard]] KernelSource source(const Problem& problem,
                                    const Target& /*target*/) const override {
    const Product product(problem);
    return instantiate(
        problem, product,
        {"portable.cuh", metadata().name, fmt::format("{}, 1", threads()), "PortableParameters",
         fmt::format("multiply_portable<T, {}, {}, {}, {}, {}, {}, E>", to_source(design_),
                     warps_m_, warps_n_, alignment_, is_k_major(product.a, product),
                     is_k_major(product.b, product))});
  }

  void describe(const Problem& problem, const Target& /*target*/,
                LaunchList& launches) const override {
    const Product product(problem);
    Launch& launch = launches.emplace_back();
    auto& p = launch.parameters<PortableParameters<max_views>>();
    p.grid = grid_of(product);
    bind_view(launch, p.a, product.a);
    bind_view(launch, p.b, product.b);
    bind_epilogue(launch, p.views, product);
    launch.grid.x = p.grid.count;
    launch.block.x = static_cast<std::uint32_t>(threads());
    launch.shared_bytes = static_cast<std::size_t>(design_.ring_or_sums_bytes());
    launch.waits_for_predecessor = true;
  }

 private:
  [[nodiscard]] int threads() const { return warps_m_ * warps_n_ * tile::warp_size; }
  [[nodiscard]] TileGrid grid_of(const Product& product) const {
    return tile_grid(product, design_.tile_m, design_.tile_n, 2048);
  }

  Status accepts(const Problem& problem, const Target& target) const override {
    if (design_.ring_or_sums_bytes() > target.shared_memory_per_block) {
      return decline("it needs {} bytes of shared memory, and {} has {}",
                     design_.ring_or_sums_bytes(), to_string(target),
                     target.shared_memory_per_block);
    }
    return accepts_tiled(problem, Product(problem), design_, 1, alignment_);
  }

  Design design_;
  int warps_m_;
  int warps_n_;
  int alignment_;
};

class GeneralKernel final : public CudaKernel {
 public:
  explicit GeneralKernel(const Op& op)
      : CudaKernel({.name = "cuda_general",
                    .op = op.name,
                    .targets = every_gpu,
                    .design = {{"tile_m", general_tile}, {"tile_n", general_tile}},
                    .batch_invariant = true}) {}

  [[nodiscard]] double estimate(const Problem& problem, const Target& target) const override {
    const Product product(problem);
    const auto rounds = static_cast<double>(ceil_div(tile_count(product), target.sm_count));
    return 20 +
           (rounds *
            (5 + (0.05 * static_cast<double>(product.k * product.epilogue.accumulators)))) +
           (roofline(problem).bytes / 5e5);
  }

  [[nodiscard]] KernelSource source(const Problem& problem,
                                    const Target& /*target*/) const override {
    return instantiate(problem, Product(problem),
                       {"general.cuh", metadata().name, fmt::format("{}, 1", general_threads),
                        "GeneralParameters", "multiply_any<T, E>"});
  }

  void describe(const Problem& problem, const Target& /*target*/,
                LaunchList& launches) const override {
    const Product product(problem);
    Launch& launch = launches.emplace_back();
    auto& p = launch.parameters<GeneralParameters<max_views>>();
    p.m = product.m;
    p.n = product.n;
    p.k = product.k;
    p.tile_count = tile_count(product);
    std::ranges::reverse_copy(product.batch, p.batch);
    bind_view(launch, p.a, product.a);
    bind_view(launch, p.b, product.b);
    bind_scales(launch, p.a_scales, p.b_scales, product);
    bind_epilogue(launch, p.views, product);
    launch.grid.x = static_cast<std::uint32_t>(std::min<i64>(p.tile_count, cuda::max_grid));
    launch.block.x = general_threads;
    launch.waits_for_predecessor = true;
  }

 private:
  static std::int64_t tile_count(const Product& product) {
    return product.batch_count() * ceil_div(product.m, general_tile) *
           ceil_div(product.n, general_tile);
  }
};

}  // namespace

void provide_portable_kernels(const Op& op, const Target& /*target*/, KernelList& kernels) {
  if (!takes_float8(op)) {
    for (const int alignment : {16, 8, 4}) {
      kernels.push_back(std::make_unique<PortableKernel>(op, Design{16, 32, 12}, 1, 2, alignment));
      kernels.push_back(std::make_unique<PortableKernel>(op, Design{64, 64, 4}, 2, 2, alignment));
      kernels.push_back(std::make_unique<PortableKernel>(op, Design{128, 128, 3}, 2, 2, alignment));
    }
    kernels.push_back(std::make_unique<PortableKernel>(op, Design{128, 256, 3}, 2, 4));
  }
  kernels.push_back(std::make_unique<GeneralKernel>(op));
}

}  // namespace opkiln::matmul
