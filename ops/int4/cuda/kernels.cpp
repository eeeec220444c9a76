// The host side of the CUDA kernels: which calls each takes, its source and its launch.
#include <algorithm>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "cuda/general.hpp"
#include "ops/int4/cuda/parameters.cuh"
#include "ops/int4/declared.hpp"
#include "ops/matmul/cuda/support.hpp"

namespace opkiln::int4 {
namespace {

using matmul::Product;

// The numbers in the estimates are fitted to Llama 3.1 8B's products on an H100 SXM.

double reading_microseconds(const Product& product) {
  constexpr double weights_per_microsecond = 6e6;
  return static_cast<double>(product.b_rows() * product.k) / weights_per_microsecond;
}

/// What both tensor-core kernels need of a call.
class TensorCoreKernel : public CudaKernel {
 public:
  TensorCoreKernel(const Op& op, std::string name, TargetRange targets,
                   std::vector<std::pair<std::string, std::int64_t>> design, bool batch_invariant)
      : CudaKernel(
            {.name = std::move(name),
             .op = op.name,
             .targets = targets,
             .design = std::move(design),
             .needs = {{.slot = CallView(op).a.slot,
                        .dtypes = half_dtypes,
                        .contiguous_rows = true,
                        .row_alignment = 16},
                       {.slot = CallView(op).b.slot, .contiguous_rows = true, .row_alignment = 16}},
             .batch_invariant = batch_invariant}) {}

 protected:
  Status accepts(const Problem& problem, const Target& /*target*/) const override {
    const Product product(problem);
    if (product.k == 0) return decline("k is 0, needs at least one group");
    if (!product.batch.empty()) return decline("the leading axes need to merge into one");
    if (product.k > brick_columns && product.b.column_stride != brick_bytes) {
      return decline("codes has strides {}, needs each slab to be contiguous",
                     to_string(problem.tensor(product.b.slot).strides));
    }
    if (product.epilogue.accumulators > 1 && product.n % slab_rows != 0) {
      return decline("the halves of a gated weight have {} rows, need a multiple of {}", product.n,
                     slab_rows);
    }
    if (std::max({product.m, product.b_rows(), product.k}) > std::int64_t{1} << 22) {
      return decline("the product needs sizes of at most 2^22");
    }
    return {};
  }
};

class FewRowsKernel final : public TensorCoreKernel {
 public:
  FewRowsKernel(const Op& op, const FewRowsConfig& config, bool batch_invariant)
      : TensorCoreKernel(op, fmt::format("rows_{}", config.rows), matmul::every_gpu,
                         {{"tile_m", config.rows}, {"warps", config.warps}}, batch_invariant),
        config_(config) {}

  [[nodiscard]] double estimate(const Problem& problem, const Target& target) const override {
    const Product product(problem);
    const int rows = config_.rows;
    const std::int64_t slabs = block_slabs(product, target) * product.epilogue.accumulators;
    const std::int64_t passes = ceil_div(slabs, config_for(product, target).pass_slabs);
    const std::int64_t rounds = ceil_div(ceil_div(product.m, rows), target.sm_count);
    const double per_slab = rows > 8 ? 3.35e-4 : 2.25e-4;
    const double per_pass = 3e-5 * rows;
    const double busiest_sm =
        static_cast<double>(rounds * product.k) *
        ((per_slab * static_cast<double>(slabs)) + (per_pass * static_cast<double>(passes)));
    const double rereading = product.m > rows ? 1.3 : 1;
    return 2.4 + (0.07 * rows) + (rereading * std::max(busiest_sm, reading_microseconds(product)));
  }

  [[nodiscard]] KernelSource source(const Problem& problem, const Target& target) const override {
    const Product product(problem);
    const FewRowsConfig config = config_for(product, target);
    const auto [rows, warps, span, pass_slabs, k, group, budget] = config;
    const std::string fields = fmt::format("FewRowsConfig{{{}, {}, {}, {}, {}, {}, {}}}", rows,
                                           warps, span, pass_slabs, k, group, budget);
    return instantiate(
        problem, product, "int4", {"ops/int4/cuda/few_rows.cuh"},
        {metadata().name,
         cuda::templated("FewRows", "T", product.b.scales.dtype, fields, "E") + "::run",
         "FewRowsParameters", config.threads(), 1},
        k);
  }

  void describe(const Problem& problem, const Target& target, LaunchList& launches) const override {
    const Product product(problem);
    const FewRowsConfig config = config_for(product, target);
    const std::int64_t slabs = block_slabs(product, target);
    Launch& launch = matmul::add_launch(launches, ceil_div(product.n, slabs * slab_rows),
                                        config.threads(), config.shared_bytes());
    launch.grid.y = static_cast<u32>(ceil_div(product.m, config.rows));
    auto& p = launch.parameters<FewRowsParameters<max_views>>();
    p.x_row_stride = product.a.row_stride;
    p.m = static_cast<int>(product.m);
    p.n = static_cast<int>(product.n);
    p.block_slabs = static_cast<int>(slabs);
    p.codes = {nullptr, product.b.row_stride, brick_bytes, 1};
    p.constant_weight = product.constant_b;
    bind(launch, p.x, product.a);
    bind(launch, p.codes.data, product.b);
    bind(launch, p.scales, product.b.scales);
    bind(launch, p.zeros, product.b.zeros);
    bind_epilogue(launch, p.views, product);
  }

 private:
  /// How many slabs (16 result columns each) one block computes.
  [[nodiscard]] std::int64_t block_slabs(const Product& product, const Target& target) const {
    const auto blocks_across =
        std::max<i64>(target.sm_count / ceil_div(product.m, config_.rows), 1);
    return std::max<i64>(ceil_div(product.n, slab_rows * blocks_across), 1);
  }

  /// A block fills an SM's shared memory, or two would land on the first SMs to come free.
  [[nodiscard]] FewRowsConfig config_for(const Product& product, const Target& target) const {
    FewRowsConfig config = config_;
    config.k = static_cast<int>(product.k);
    config.group = static_cast<int>(product.b.block_k);
    config.budget = target.shared_memory_per_block;
    // A long x is streamed too. A deep ring would delay its loads, and it needs shared memory.
    const bool is_long = config.k > 8192;
    if (config.rows == 1) config.budget = std::min(config.budget, (is_long ? 160 : 195) << 10);
    if (config.rows > 8 && is_long && target.architecture == 90 &&
        product.b_rows() <= std::int64_t{4} * slab_rows * target.sm_count) {
      config.pass_slabs = 4;
    }
    // Halve the span if k is short, or if groups are small: each group takes registers.
    if (config.k <= config.chunk() / 2 || config.group == 32) config.span = 128;
    while (config.stages() < 5 && config.pass_slabs > 2) config.pass_slabs -= 2;
    return config;
  }

  Status accepts(const Problem& problem, const Target& target) const override {
    if (Status status = TensorCoreKernel::accepts(problem, target); !status) return status;
    const Product product(problem);
    const std::int64_t most_rows = std::int64_t{65535} * config_.rows;
    if (product.m > most_rows) {
      return decline("x has {} rows, needs at most {}", product.m, most_rows);
    }
    if (config_for(product, target).stages() < FewRowsConfig::producer_warps) {
      return decline("{} has too little shared memory", to_string(target));
    }
    return {};
  }

  FewRowsConfig config_;
};

/// The streaming kernel of tile/product/, with the int4 decoder.
class TileKernel final : public TensorCoreKernel {
 public:
  TileKernel(const Op& op, int tile_m, int tile_n, int stages, int split)
      : TensorCoreKernel(op,
                         fmt::format("tiles_{}x{}{}", tile_m, tile_n,
                                     split > 1 ? fmt::format("_k{}", split) : ""),
                         matmul::hopper,
                         {{"tile_m", tile_m},
                          {"tile_n", tile_n},
                          {"tile_k", depth},
                          {"stages", stages},
                          {"cluster_k", split}},
                         split == 1),
        config_{.tile_m = tile_m,
                .tile_n = tile_n,
                .stages = stages,
                .stage_lines = depth / brick_columns,
                .is_batched = false,
                .b = {.row_bytes = brick_bytes / slab_rows}},
        split_(split) {}

  [[nodiscard]] double estimate(const Problem& problem, const Target& target) const override {
    const Product product(problem);
    const int rows = config_.tile_m;
    const int blocks_per_sm = config_.stream_blocks_per_sm();
    const std::int64_t row_tiles = std::max<i64>(ceil_div(product.m, rows), 1);
    const std::int64_t rounds = ceil_div(row_tiles * ceil_div(product.b_rows(), config_.tile_n),
                                         matmul::resident_clusters(target, split_) * blocks_per_sm);
    // Two small blocks land on one SM even while others are idle.
    const double step =
        config_.tile_n * blocks_per_sm > 128
            ? 0.6 + (0.0045 * rows)
            : std::max(0.41 + (0.0013 * rows), 0.0047 * rows) + (rows == 128 ? 0.07 : 0);
    const auto steps = static_cast<double>(ceil_div(product.k, std::int64_t{depth} * split_));
    const auto sums = static_cast<double>(ceil_div(product.m, row_tiles) * config_.tile_n);
    const double ends = 2 + (1.2e-4 * sums) + (0.9 * (split_ - 1));
    return ends + std::max(reading_microseconds(product),
                           (static_cast<double>(rounds) * (ends + (steps * step))) - ends);
  }
  [[nodiscard]] KernelSource source(const Problem& problem, const Target&) const override {
    return matmul::stream_source(problem, config_, "int4", "tiles");
  }
  void describe(const Problem& problem, const Target&, LaunchList& launches) const override {
    matmul::describe_stream(problem, config_, split_, launches);
  }

 private:
  static constexpr int depth = 2 * brick_columns;  ///< The k of one stage.

  Status accepts(const Problem& problem, const Target& target) const override {
    if (Status status = TensorCoreKernel::accepts(problem, target); !status) return status;
    const Product product(problem);
    if (ceil_div(product.k, depth) < split_) {
      return decline("k is {}, too short to split {} ways", product.k, split_);
    }
    const auto steps_forward = [](bool has_steps, std::int64_t stride) {
      return !has_steps || (stride > 0 && stride < cuda::map_stride_limit);
    };
    if (!steps_forward(product.m > 1, product.a.row_stride) ||
        !steps_forward(product.b_rows() > slab_rows, product.b.row_stride)) {
      return decline("x and codes need positive strides between their rows");
    }
    if (ceil_div(product.m, config_.tile_m) * ceil_div(product.b_rows(), config_.tile_n) >
        std::int64_t{1} << 26) {
      return decline("the product needs at most 2^26 tiles");
    }
    return {};
  }

  TileConfig config_;
  int split_;
};

constexpr FewRowsConfig few_rows_configs[] = {
    {1, 8, 256, 16}, {4, 8, 256, 16}, {8, 8, 256, 16}, {16, 8, 128, 14}};
constexpr TileConfig tile_configs[] = {
    {32, 128, 6}, {64, 128, 8}, {64, 256, 7}, {128, 128, 5}, {256, 128, 3}};

}  // namespace

void provide_cuda_kernels(const Op& op, const Target& target, KernelList& kernels) {
  // Each few-rows kernel sums in a different order, so only one can be the batch-invariant choice.
  // It is needed only where the tiled kernels cannot run.
  const bool has_tiles = matmul::hopper.contains(target);
  for (const FewRowsConfig& config : few_rows_configs) {
    kernels.push_back(std::make_unique<FewRowsKernel>(op, config, !has_tiles && config.rows == 16));
  }
  for (const TileConfig& config : tile_configs) {
    for (const int split : {1, 2, 3, 4}) {
      kernels.push_back(
          std::make_unique<TileKernel>(op, config.tile_m, config.tile_n, config.stages, split));
    }
  }
}

}  // namespace opkiln::int4
