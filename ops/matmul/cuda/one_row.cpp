// The host side of the Hopper kernel for a single row.
#include <algorithm>
#include <bit>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "ops/matmul/cuda/parameters.cuh"
#include "ops/matmul/cuda/support.hpp"

namespace opkiln::matmul {
namespace {

constexpr std::int64_t shortest_k = 1024;
constexpr std::int64_t longest_k = 32768;

OneRowConfig config_of(const Product& product) {
  constexpr int stage_bytes = 16 << 10;
  // The ring takes over half an SM, or two blocks would land on the first SMs to come free and
  // leave others idle. It fills while small kernels run before this one.
  constexpr int ring_bytes = 192 << 10;
  const int k = static_cast<int>(product.k);
  const auto element_bytes = static_cast<int>(size_of(product.b.dtype));
  const int row_bytes = k * element_bytes;
  const int together = product.is_fp8() ? 2 : 1;
  const int stage_rows = std::max(stage_bytes / (row_bytes * together), 1) * together;
  return {k, stage_rows, ring_bytes / (row_bytes * stage_rows), element_bytes};
}

/// Enough bytes in flight to saturate DRAM. More would only queue ahead of the previous kernel's
/// loads and of this kernel's load of a, which hurts most with a small weight.
int stages_in_flight(const Product& product, const Target& target) {
  const OneRowConfig config = config_of(product);
  const std::int64_t row_bytes = std::int64_t{config.k} * config.element_bytes;
  const bool is_small = product.b_rows() * row_bytes <= 28 << 20;
  const std::int64_t bytes = std::int64_t{is_small ? 4300 << 10 : 6400 << 10} / target.sm_count;
  return static_cast<int>(
      std::clamp<std::int64_t>(bytes / (config.stage_rows * row_bytes), 2, config.stages));
}

/// How a pass keeps a float8 weight's scales: `blocks` along k for each 2^`row_shift` rows.
struct ScaleTable {
  explicit ScaleTable(const Product& product)
      : blocks(product.b.scales.column_stride == 0 ? 1 : ceil_div(product.k, scale_block)),
        row_shift(std::countr_zero(static_cast<unsigned>(product.b.block_rows | scale_block))) {}

  [[nodiscard]] bool fits() const {
    return 8 * ((OneRowConfig::pass_sums >> row_shift) + 1) * blocks <= OneRowConfig::scale_bytes;
  }

  std::int64_t blocks;
  int row_shift;
};

/// The source text of the dot product class from one_row_dot.cuh.
std::string dot_source(const Product& product) {
  const auto [k, stage_rows, stages, element_bytes] = config_of(product);
  const std::string config =
      fmt::format("OneRowConfig{{{}, {}, {}, {}}}", k, stage_rows, stages, element_bytes);
  if (!product.is_fp8()) return templated("DenseDot", "T", config);
  const ScaleTable table(product);
  return templated("Fp8Dot", "T", product.a.scales.dtype, product.b.scales.dtype, config,
                   table.blocks, table.row_shift);
}

class OneRowKernel final : public CudaKernel {
 public:
  explicit OneRowKernel(const Op& op)
      : CudaKernel({.name = "one_row",
                    .op = op.name,
                    .targets = hopper,
                    .design = {{"tile_m", 1}},
                    .needs = tensor_core_needs(op)}) {}

  [[nodiscard]] double estimate(const Problem& problem, const Target& target) const override {
    // Bytes a microsecond, on the scale of cost.cpp.
    const double rate = std::min(3.15e6, 5e4 * target.sm_count);
    return 1.5 + (roofline(problem).bytes / rate);
  }

  [[nodiscard]] KernelSource source(const Problem& problem,
                                    const Target& /*target*/) const override {
    const Product product(problem);
    return instantiate(problem, product, "matmul", {"ops/matmul/cuda/one_row.cuh"},
                       {metadata().name, templated("OneRow", dot_source(product), "E") + "::run",
                        "OneRowParameters", threads, 1},
                       product.k);
  }

  void describe(const Problem& problem, const Target& target, LaunchList& launches) const override {
    const Product product(problem);
    Launch& launch = add_launch(launches, std::min<i64>(target.sm_count, ceil_div(product.n, 2)),
                                threads, config_of(product).shared_bytes());
    auto& p = launch.parameters<OneRowParameters<max_views>>();
    bind(launch, p.a, product.a);
    bind(launch, p.b, product.b);
    p.b_row_stride = product.b.row_stride;
    p.n = static_cast<int>(product.n);
    p.constant_b = product.constant_b;
    p.in_flight = stages_in_flight(product, target);
    bind(launch, p.a_scales, product.a);
    bind(launch, p.b_scales, product.b);
    bind_epilogue(launch, p.views, product);
  }

 private:
  static constexpr int threads = (OneRowConfig::consumer_warps + 1) * tile::warp_size;

  Status accepts(const Problem& problem, const Target& /*target*/) const override {
    const Product product(problem);
    if (product.m * product.batch_count() > 1) {
      return decline("{} has {} rows, needs 1", problem.call().slot_name(product.a.slot),
                     product.m * product.batch_count());
    }
    const std::int64_t chunk = 16 / size_of(product.b.dtype);
    if (product.k < shortest_k || product.k > longest_k || product.k % chunk != 0) {
      return decline("k is {}, needs a multiple of {} from {} to {}", product.k, chunk, shortest_k,
                     longest_k);
    }
    if (product.b_rows() > std::int64_t{1} << 30) return decline("needs at most 2^30 columns");
    for (const Input* input : {&product.a, &product.b}) {
      if (input->column_stride != 1 || problem.tensor(input->slot).alignment() < 16 ||
          (input == &product.b && input->row_stride % chunk != 0)) {
        return decline("{} needs to be contiguous along k, and aligned to 16 bytes",
                       problem.call().slot_name(input->slot));
      }
    }
    if (product.is_fp8() && !ScaleTable(product).fits()) {
      return decline("{} needs to be the same along k, or for more columns of the result",
                     problem.call().slot_name(product.b.scales.slot));
    }
    return accepts_scales(problem, product);
  }
};

}  // namespace

void provide_one_row_kernel(const Op& op, const Target& /*target*/, KernelList& kernels) {
  kernels.push_back(std::make_unique<OneRowKernel>(op));
}

}  // namespace opkiln::matmul
