// The host side of moe's kernel for very few picks and 4-bit weights.
#include <algorithm>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "ops/matmul/cuda/few_rows.hpp"
#include "ops/moe/cuda/kernel.hpp"

namespace opkiln::moe {
namespace {

using matmul::FewRowsConfig;

constexpr FewRowsConfig shape{1, 8, 256, 16};

class FewPicksKernel final : public GroupedKernel {
 public:
  explicit FewPicksKernel(const Op& op)
      : GroupedKernel({.name = "few_picks",
                       .op = op.name,
                       .targets = matmul::every_gpu,
                       .design = {{"tile_m", 1}},
                       .needs = {{.slot = CallView(op).a.slot, .dtypes = half_dtypes}}},
                      false) {}

  [[nodiscard]] double estimate(const Problem& problem, const Target&) const override {
    const Steps steps(problem);
    double weights = 0;
    for (const GroupedProduct& product : steps.products) {
      weights += static_cast<double>(product.m * product.b_rows() * product.k);
    }
    return weights / 5.9e6 * steps.rereading();
  }

 private:
  static FewRowsConfig config_for(const GroupedProduct& product, const Target& target) {
    return specialized(shape, product, std::min(target.shared_memory_per_block, 195 << 10));
  }

  Status accepts(const Problem& problem, const Target& target) const override {
    const Steps steps = steps_of(problem);
    if (!is_packed(steps.products[0].b.format)) return decline("it needs 4-bit weights");
    for (const GroupedProduct& product : steps.products) {
      if (product.k == 0 || std::max(product.k, product.b_rows()) > std::int64_t{1} << 22) {
        return decline("the products need a k from 1 to 2^22, and at most that many columns");
      }
      if (Status status = accepts_packed(problem, product); !status) return status;
      if (config_for(product, target).stages() < FewRowsConfig::producer_warps) {
        return decline("{} has too little shared memory", to_string(target));
      }
    }
    return accepts_steps(problem, steps);
  }

  [[nodiscard]] KernelSource empty_module(const GroupedProduct&) const override {
    return matmul::module_of({"ops/moe/cuda/few_picks.cuh", "ops/moe/cuda/picks.cuh"});
  }

  [[nodiscard]] std::string product_types(const Problem& problem, const GroupedProduct& product,
                                          const Target& target,
                                          std::string_view epilogue) const override {
    return fmt::format("{}using {}Rows = {};\n", epilogue_source(problem, product, epilogue),
                       epilogue,
                       few_rows_source(problem, product, config_for(product, target), epilogue));
  }

  [[nodiscard]] cuda::Entry product_entry(const GroupedProduct& product, std::string_view name,
                                          std::string_view epilogue) const override {
    return {cuda::entry_name(name, metadata().name, {product.a.dtype}, {{"k", product.k}}),
            cuda::templated("multiply_pick", fmt::format("{}Rows", epilogue), product.gathers),
            fmt::format("PickParameters<{}::view_count>", epilogue), shape.threads(), 1};
  }

  void add_product(LaunchList& launches, const GroupedProduct& product, const Steps& steps,
                   const Target& target) const override {
    const FewRowsConfig config = config_for(product, target);
    Launch& launch = add_few_rows_launch(launches, product, config, target);
    auto& p = launch.parameters<PickParameters<max_views>>();
    bind_picks(launch, p.picks, steps);
    bind(launch, p.product, product, config, target);
  }
};

}  // namespace

void provide_few_picks_kernel(const Op& op, const Target& target, KernelList& kernels) {
  if (target.backend == Backend::cuda) kernels.push_back(std::make_unique<FewPicksKernel>(op));
}

}  // namespace opkiln::moe
