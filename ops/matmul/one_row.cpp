// The host side of the Hopper kernel for a single row.
#include <algorithm>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "ops/matmul/cuda_support.hpp"

namespace opkiln::matmul {
namespace {

constexpr std::int64_t shortest_k = 1024;
constexpr std::int64_t longest_k = 32768;

OneRowDesign design_of(const Product& product) {
  constexpr int stage_bytes = 16 << 10;
  // Over half an SM, or two blocks would land on the first SMs to come free and leave others idle.
  // It fills while small kernels run before this one.
  constexpr int ring_bytes = 192 << 10;
  const int k = static_cast<int>(product.k);
  const int stage_rows = std::max(stage_bytes / (2 * k), 1);
  return {.k = k, .stage_rows = stage_rows, .stages = ring_bytes / (2 * k * stage_rows)};
}

class OneRowKernel final : public CudaKernel {
 public:
  explicit OneRowKernel(const Op& op)
      : CudaKernel({.name = "one_row",
                    .op = op.name,
                    .targets = {Backend::cuda, 90, 90},
                    .design = {{"tile_m", 1}},
                    .needs = {{.slot = a_slot, .dtypes = half_dtypes},
                              {.slot = b_slot, .dtypes = half_dtypes}}}) {}

  [[nodiscard]] double estimate(const Problem& problem, const Target& target) const override {
    // Bytes a microsecond, on the scale of hopper_cost.cpp.
    const double rate = std::min(3.15e6, 5e4 * target.sm_count);
    return 1.5 + (roofline(problem).bytes / rate);
  }

  [[nodiscard]] KernelSource source(const Problem& problem,
                                    const Target& /*target*/) const override {
    const Product product(problem);
    const auto [k, stage_rows, stages] = design_of(product);
    return instantiate(
        problem, product,
        {"one_row.cuh", "opkiln_matmul_one_row", fmt::format("{}, 1", threads), "OneRowParameters",
         fmt::format("OneRow<T, OneRowDesign{{{}, {}, {}}}, E>::run", k, stage_rows, stages)});
  }

  void describe(const Problem& problem, const Target& target, LaunchList& launches) const override {
    const Product product(problem);
    Launch& launch = launches.emplace_back();
    auto& p = launch.parameters<OneRowParameters<max_views>>();
    launch.bind_pointer(p.a, a_slot);
    launch.bind_pointer(p.b, b_slot);
    p.b_row_stride = product.b.row_stride;
    p.n = static_cast<int>(product.n);
    p.constant_b = product.epilogue.constant_b;
    bind_epilogue(launch, p.views, product);
    launch.grid.x =
        static_cast<std::uint32_t>(std::min<std::int64_t>(target.sm_count, ceil_div(product.n, 2)));
    launch.block.x = threads;
    launch.shared_bytes = static_cast<std::size_t>(design_of(product).shared_bytes());
    launch.waits_for_predecessor = true;
  }

 private:
  static constexpr int threads = (OneRowDesign::consumer_warps + 1) * tile::warp_size;

  Status accepts(const Problem& problem, const Target& /*target*/) const override {
    const Product product(problem);
    if (product.m * product.batch_count() > 1) {
      return decline("{} has {} rows, needs 1", problem.call().slot_name(a_slot),
                     product.m * product.batch_count());
    }
    if (product.k < shortest_k || product.k > longest_k || product.k % 8 != 0) {
      return decline("k is {}, needs a multiple of 8 from {} to {}", product.k, shortest_k,
                     longest_k);
    }
    if (product.b_rows() > std::int64_t{1} << 30) return decline("needs at most 2^30 columns");
    for (const Matrix* input : {&product.a, &product.b}) {
      if (input->column_stride != 1 || problem.tensor(input->slot).alignment() < 16 ||
          (input == &product.b && input->row_stride % 8 != 0)) {
        return decline("{} needs to be contiguous along k, and aligned to 16 bytes",
                       problem.call().slot_name(input->slot));
      }
    }
    return {};
  }
};

}  // namespace

void provide_one_row_kernel(const Op& op, const Target& /*target*/, KernelList& kernels) {
  kernels.push_back(std::make_unique<OneRowKernel>(op));
}

}  // namespace opkiln::matmul
