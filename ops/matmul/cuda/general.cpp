// The host side of the product that takes every call, with a weight of any format.
#include <algorithm>

#include "core/arithmetic.hpp"
#include "ops/matmul/cuda/support.hpp"

namespace opkiln::matmul {
namespace {

std::int64_t tile_count(const Product& product) {
  return product.batch_count() * ceil_div(product.m, general_tile) *
         ceil_div(product.n, general_tile);
}

class GeneralKernel final : public CudaKernel {
 public:
  using CudaKernel::CudaKernel;

  [[nodiscard]] double estimate(const Problem& problem, const Target& target) const override {
    const Product product(problem);
    const auto rounds = static_cast<double>(ceil_div(tile_count(product), target.sm_count));
    const auto depth = static_cast<double>(product.k * product.epilogue.accumulators);
    return 20 + (rounds * (5 + (0.05 * depth))) + (roofline(problem).bytes / 5e5);
  }

  [[nodiscard]] KernelSource source(const Problem& problem, const Target&) const override {
    const Product product(problem);
    return instantiate(
        problem, product, is_packed(product.b.format) ? "int4" : "matmul",
        {"tile/product/general.cuh"},
        {metadata().name,
         templated("multiply_general", reader_source(product.a), reader_source(product.b), "E"),
         "GeneralParameters", general_threads, 1});
  }

  void describe(const Problem& problem, const Target&, LaunchList& launches) const override {
    const Product product(problem);
    Launch& launch = add_launch(launches, tile_count(product), general_threads);
    auto& p = launch.parameters<GeneralParameters<max_views>>();
    bind_general(launch, p, product);
    p.tile_count = tile_count(product);
    std::ranges::reverse_copy(product.batch, p.batch);
  }
};

}  // namespace

void provide_general_kernel(const Op& op, const Target& /*target*/, KernelList& kernels) {
  kernels.push_back(std::make_unique<GeneralKernel>(
      KernelMetadata{.name = "cuda_general",
                     .op = op.name,
                     .targets = every_gpu,
                     .design = {{"tile_m", general_tile}, {"tile_n", general_tile}},
                     .batch_invariant = true}));
}

}  // namespace opkiln::matmul
