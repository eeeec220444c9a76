// The host side of the CUDA kernels: which calls each takes, its source and its launch.
#include <algorithm>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "cuda/general.hpp"
#include "opkiln/options.hpp"
#include "ops/int4/declared.hpp"
#include "ops/matmul/cuda/few_rows.hpp"

namespace opkiln::int4 {
namespace {

using namespace tile::gemm;        // NOLINT(google-build-using-namespace)
using namespace tile::gemm::int4;  // NOLINT(google-build-using-namespace)
using matmul::Cluster;
using matmul::Product;
using tile::i64;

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
      : CudaKernel({.name = std::move(name),
                    .op = op.name,
                    .targets = targets,
                    .design = std::move(design),
                    .needs = {{.slot = CallView(op).a.slot,
                               .dtypes = half_dtypes,
                               .contiguous_rows = true,
                               .row_alignment = 16}},
                    .batch_invariant = batch_invariant}) {}

 protected:
  Status accepts(const Problem& problem, const Target& /*target*/) const override {
    const Product product(problem);
    if (product.k == 0) return decline("k is 0, needs at least one group");
    if (!product.batch.empty()) return decline("the leading axes need to merge into one");
    if (std::max({product.m, product.b_rows(), product.k}) > std::int64_t{1} << 22) {
      return decline("the product needs sizes of at most 2^22");
    }
    return accepts_packed(problem, product);
  }
};

constexpr FewRowsConfig few_rows_configs[] = {
    {1, 8, 256, 16}, {4, 8, 256, 16}, {8, 8, 256, 16}, {16, 8, 128, 14}};

class FewRowsKernel final : public TensorCoreKernel {
 public:
  FewRowsKernel(const Op& op, const FewRowsConfig& config, bool batch_invariant)
      : TensorCoreKernel(op, fmt::format("rows_{}", config.rows), matmul::every_gpu,
                         {{"tile_m", config.rows}, {"warps", config.warps}}, batch_invariant),
        config_(config) {}

  [[nodiscard]] double estimate(const Problem& problem, const Target& target) const override {
    const Product product(problem);
    const int rows = config_.rows;
    const std::int64_t slabs =
        block_slabs(product, config_, target) * product.epilogue.accumulators;
    const std::int64_t passes = ceil_div(slabs, config_for(config_, product, target).pass_slabs);
    const std::int64_t rounds = ceil_div(ceil_div(product.m, rows), target.sm_count);
    const double per_slab = rows > 8 ? 3.35e-4 : 2.25e-4;
    const double per_pass = 3e-5 * rows;
    const double busiest_sm =
        static_cast<double>(rounds * product.k) *
        ((per_slab * static_cast<double>(slabs)) + (per_pass * static_cast<double>(passes)));
    // e2m1 codes take twice the instructions of int4's.
    const double decoding = product.b.format == matmul::Format::fp4 ? 1.08 : 1;
    const double rereading = product.m > rows ? 1.3 : 1;
    return 2.4 + (0.07 * rows) +
           (rereading * decoding * std::max(busiest_sm, reading_microseconds(product)));
  }

  [[nodiscard]] KernelSource source(const Problem& problem, const Target& target) const override {
    const Product product(problem);
    const FewRowsConfig config = config_for(config_, product, target);
    return instantiate(problem, product, "int4", {"tile/product/few_rows.cuh"},
                       {metadata().name, few_rows_source(problem, product, config, "E") + "::run",
                        "tile::gemm::int4::FewRowsParameters", config.threads(), 1},
                       config.k);
  }

  void describe(const Problem& problem, const Target& target, LaunchList& launches) const override {
    const Product product(problem);
    const FewRowsConfig config = config_for(config_, product, target);
    Launch& launch = add_few_rows_launch(launches, product, config, target);
    bind(launch, launch.parameters<FewRowsParameters<max_views>>(), product, config, target);
  }

 private:
  static FewRowsConfig config_for(FewRowsConfig config, const Product& product,
                                  const Target& target) {
    int budget = target.shared_memory_per_block;
    // A long x is streamed too. A deep ring would delay its loads, and it needs shared memory.
    const bool is_long = product.k > 8192;
    if (config.rows == 1) budget = std::min(budget, (is_long ? 160 : 195) << 10);
    if (config.rows > 8 && is_long && target.architecture == 90 &&
        product.b_rows() <= std::int64_t{4} * slab_rows * target.sm_count) {
      config.pass_slabs = 4;
    }
    return specialized(config, product, budget);
  }

  Status accepts(const Problem& problem, const Target& target) const override {
    if (Status status = TensorCoreKernel::accepts(problem, target); !status) return status;
    const Product product(problem);
    const std::int64_t most_rows = std::int64_t{65535} * config_.rows;
    if (product.m > most_rows) {
      return decline("x has {} rows, needs at most {}", product.m, most_rows);
    }
    const auto fits = [&](const FewRowsConfig& config) {
      return config_for(config, product, target).stages() >= FewRowsConfig::producer_warps;
    };
    if (!fits(config_)) return decline("{} has too little shared memory", to_string(target));
    // Each of these kernels sums in an order of its own, so only one may take a weight.
    if (const FewRowsConfig& widest = std::end(few_rows_configs)[-1];
        current_options().batch_invariant && config_.rows < widest.rows && fits(widest)) {
      return decline("under batch_invariant, rows_{} takes this weight", widest.rows);
    }
    return {};
  }

  FewRowsConfig config_;
};

/// What the two Hopper kernels of tile/product/ share, with the 4-bit decoder.
class HopperKernel : public TensorCoreKernel {
 public:
  HopperKernel(const Op& op, std::string_view kind, const TileConfig& config, Cluster cluster)
      : TensorCoreKernel(op,
                         fmt::format("{}_{}x{}{}{}", kind, config.tile_m, config.tile_n,
                                     cluster.n > 1 ? "_n2" : "",
                                     cluster.k > 1 ? fmt::format("_k{}", cluster.k) : ""),
                         matmul::hopper,
                         {{"tile_m", config.tile_m},
                          {"tile_n", config.tile_n},
                          {"tile_k", config.stage_lines * brick_columns},
                          {"stages", config.stages},
                          {"cluster_n", cluster.n},
                          {"cluster_k", cluster.k}},
                         cluster.k <= 2),
        config_(config),
        cluster_(cluster) {
    config_.is_batched = false;
    config_.b.row_bytes = brick_bytes / slab_rows;
  }

 protected:
  [[nodiscard]] std::int64_t steps(const Product& product) const {
    return ceil_div(product.k, std::int64_t{config_.stage_lines} * brick_columns);
  }

  TileConfig config_;
  Cluster cluster_;

 private:
  /// Kernels that split k alike give the same bits. A narrow weight needs the split for few rows,
  /// so it is split for any number of them.
  [[nodiscard]] int invariant_split(const Product& product) const {
    return product.b_rows() <= 8192 && steps(product) >= 8 ? 2 : 1;
  }

  Status accepts(const Problem& problem, const Target& target) const override {
    if (Status status = TensorCoreKernel::accepts(problem, target); !status) return status;
    const Product product(problem);
    if (steps(product) < cluster_.k) {
      return decline("k is {}, too short to split {} ways", product.k, cluster_.k);
    }
    if (current_options().batch_invariant && cluster_.k != invariant_split(product)) {
      return decline("under batch_invariant, this weight's k is summed in {} part(s)",
                     invariant_split(product));
    }
    if (target.sm_count < cluster_.n) {
      return decline("its cluster needs {} SMs, and sm_limit is {}", cluster_.n, target.sm_count);
    }
    if (ceil_div(product.m, config_.tile_m) * ceil_div(product.b_rows(), config_.tile_n) >
        std::int64_t{1} << 26) {
      return decline("the product needs at most 2^26 tiles");
    }
    return accepts_input(problem, product, product.a, product.m, config_.tile_m);
  }
};

class StreamKernel final : public HopperKernel {
 public:
  StreamKernel(const Op& op, const TileConfig& config, int split)
      : HopperKernel(op, "tiles", config, {.k = split}) {}

  [[nodiscard]] double estimate(const Problem& problem, const Target& target) const override {
    const Product product(problem);
    const int rows = config_.tile_m;
    const std::int64_t tiles = tile_grid(product, config_).count;
    const int blocks_per_sm = spreads(tiles, target) ? 1 : config_.stream_blocks_per_sm();
    const std::int64_t rounds =
        ceil_div(tiles, matmul::resident_clusters(target, cluster_.k) * blocks_per_sm);
    // Decoding is bound by its instructions' latency, until an SM has more than two warpgroups.
    const int warpgroups = config_.tile_n / tile::wgmma_rows * blocks_per_sm;
    const double step =
        (0.27 + (0.0035 * rows)) * std::max(0.85 + (0.075 * warpgroups), 0.46 * warpgroups);
    const auto share = static_cast<double>(ceil_div(steps(product), cluster_.k));
    const double ends = 2.4 + (1.2e-4 * rows * config_.tile_n) + (0.5 * (cluster_.k - 1));
    return ends + std::max(reading_microseconds(product),
                           (static_cast<double>(rounds) * (ends + (share * step))) - ends);
  }
  [[nodiscard]] KernelSource source(const Problem& problem, const Target&) const override {
    return stream_source(problem, Product(problem), config_, "int4", "tiles");
  }
  void describe(const Problem& problem, const Target& target, LaunchList& launches) const override {
    const Product product(problem);
    describe_stream(product, config_, cluster_.k, launches);
    if (Launch& launch = launches.back(); spreads(tile_grid(product, config_).count, target)) {
      launch.shared_bytes =
          std::max<std::size_t>(launch.shared_bytes, cuda::over_half_an_sm(target));
    }
  }

 private:
  /// Blocks land on SMs in pairs even while others are idle, unless each asks for over half of one.
  [[nodiscard]] bool spreads(std::int64_t tiles, const Target& target) const {
    return tiles <= matmul::resident_clusters(target, cluster_.k);
  }
};

class PersistentKernel final : public HopperKernel {
 public:
  PersistentKernel(const Op& op, const TileConfig& config, int cluster_n)
      : HopperKernel(op, "persistent", config, {.n = cluster_n}) {}

  [[nodiscard]] double estimate(const Problem& problem, const Target& target) const override {
    const Product product(problem);
    const std::int64_t tiles = tile_grid(product, config_, cluster_).count;
    const std::int64_t resident = std::max(target.sm_count / cluster_.n, 1);
    const std::int64_t halved = matmul::halved_tiles(tiles, resident);
    const auto rounds = static_cast<double>(ceil_div(tiles - halved, resident));
    const double step = std::max(0.75, 0.0051 * config_.tile_m);
    const double last_step = halved > 0 ? std::max(0.6, 0.55 * step) : 0;
    // Over several rounds the power limit decides, and multicast saves some.
    const double pairing = cluster_.n == 1 ? 1 : (rounds >= 3 ? 0.94 : 1.02);
    const double busiest_sm = static_cast<double>(steps(product)) * ((rounds * step) + last_step);
    return 3.5 + std::max(reading_microseconds(product), (busiest_sm * pairing) + rounds);
  }
  [[nodiscard]] KernelSource source(const Problem& problem, const Target&) const override {
    return persistent_source(problem, Product(problem), config_, "int4");
  }
  void describe(const Problem& problem, const Target& target, LaunchList& launches) const override {
    describe_persistent(problem, Product(problem), config_, cluster_, target, launches);
  }
};

constexpr TileConfig stream_configs[] = {{16, 64, 12, 2}, {16, 128, 8, 2}, {32, 128, 6, 2},
                                         {64, 128, 8, 2}, {64, 256, 7, 2}, {128, 128, 5, 2}};
constexpr TileConfig persistent_configs[] = {{128, 128, 5, 2}, {192, 128, 3, 2}, {256, 128, 3, 2}};

}  // namespace

void provide_cuda_kernels(const Op& op, const Target& target, KernelList& kernels) {
  // A few-rows kernel is the batch-invariant choice only where the tiled kernels cannot run.
  const bool has_tiles = matmul::hopper.contains(target);
  for (const FewRowsConfig& config : few_rows_configs) {
    kernels.push_back(std::make_unique<FewRowsKernel>(op, config, !has_tiles && config.rows >= 8));
  }
  for (const TileConfig& config : stream_configs) {
    for (const int split : {1, 2, 3, 4}) {
      kernels.push_back(std::make_unique<StreamKernel>(op, config, split));
    }
  }
  for (const TileConfig& config : persistent_configs) {
    for (const int cluster_n : {1, 2}) {
      kernels.push_back(std::make_unique<PersistentKernel>(op, config, cluster_n));
    }
  }
}

}  // namespace opkiln::int4
