// The host side of the grouped product on Hopper: what it takes, its source and its launch.
#include <algorithm>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "ops/moe/cuda/kernel.hpp"

namespace opkiln::moe {
namespace {

/// Float8 needs registers for a second set of sums, so its tallest tile is shorter.
constexpr TileConfig tall_fp8_config{192, 128, 5};
constexpr TileConfig tall_config{288, 128, 4};
constexpr TileConfig middle_config{128, 128, 6};
// More stages than these only make DRAM slower.
constexpr TileConfig short_config{32, 128, 3, 2};
constexpr TileConfig unsorted_config{16, 128, 3, 2};
/// The most lines of k that the ring of any config above holds.
constexpr int longest_ring = 6;

Status accepts_rows(const Problem& problem, const Matrix& matrix, std::int64_t width,
                    bool may_repeat = true) {
  // A gathered row's offset is a product of two 32-bit numbers.
  if (has_vector_rows(problem, matrix, width) && (may_repeat || matrix.row_stride != 0) &&
      matrix.row_stride * size_of(matrix.dtype) < std::int64_t{1} << 32) {
    return {};
  }
  return decline("{} needs contiguous rows that are aligned to 16 bytes and a multiple of 8 long",
                 matrix.in_workspace ? "each expert" : problem.call().slot_name(matrix.slot));
}

class HopperKernel final : public GroupedKernel {
 public:
  /// The `cluster_n` blocks of a cluster take the same rows of a.
  HopperKernel(const Op& op, const TileConfig& config, int cluster_n, bool sorts = true)
      : GroupedKernel(
            {.name = fmt::format("{}_{}x{}{}", sorts ? "grouped" : "unsorted", config.tile_m,
                                 config.tile_n, cluster_n > 1 ? "_n2" : ""),
             .op = op.name,
             .targets = matmul::hopper,
             .design = {{"tile_m", config.tile_m},
                        {"tile_n", config.tile_n},
                        {"stages", config.stages},
                        {"cluster_n", cluster_n}},
             .needs = {{.slot = CallView(op).a.slot,
                        .dtypes = {DType::bfloat16, DType::float16, DType::float8_e4m3fn}}},
             .batch_invariant = true},
            sorts),
        config_(config),
        cluster_n_(cluster_n) {}

  /// Routing is uneven, so a tile should hold well over the mean group.
  [[nodiscard]] double estimate(const Problem& problem, const Target&) const override {
    const Steps steps(problem);
    const GroupedProduct& product = steps.products[0];
    const double mean =
        static_cast<double>(product.m) / static_cast<double>(std::max<i64>(product.groups(), 1));
    const double rows = config_.tile_m;
    const Cost cost = roofline(problem);
    const double least = std::max(cost.bytes / 3e6, cost.flops / 7e8);
    if (!sorts_) {
      // Unsorted, an expert's weights are read again for each later token that picks it.
      const auto tokens = static_cast<double>(steps.routing.value().tokens);
      return least * (1 + (mean * (tokens - 1) / std::max(2 * tokens, 1.0)));
    }
    constexpr double sorting = 3;
    return sorting + (least * (1 + (rows / 8000) - (cluster_n_ / 1e3)) *
                      (1 + (std::max((1.5 * mean / rows) - 1, 0.0) / 4)));
  }

 private:
  [[nodiscard]] GroupedConfig config_for(const GroupedProduct& product) const {
    TileConfig config = specialized(config_, product, 1, 2);
    config.a.k_major = true;
    // A tile loads only the boxes that cover its group's rows, so short boxes waste less.
    config.a.box_rows = std::clamp(config.tile_m / 64 * 16, 16, 48);
    if (product.is_fp8()) {
      // Scales that do not vary along k are applied once, at a tile's end, if k is at least a ring
      // deep. Every config uses the same threshold, so that all give the same bits.
      const bool is_short = ceil_div(product.k, scale_block) < longest_ring;
      config.a.scales_each_step = is_short || product.a.scales.column_stride != 0;
      config.b.scales_each_step = is_short || product.b.scales.column_stride != 0;
      const bool has_blocks =
          product.b.block_rows > 1 && (config.parts == 1 || product.n % tile::wgmma_rows == 0);
      config.b.rows_per_scale = has_blocks ? tile::wgmma_rows : 1;
    }
    const auto groups = sorts_ ? round_up(product.groups(), tile::warp_size) : Picks::most_unsorted;
    return {config, static_cast<int>(groups)};
  }

  Status accepts(const Problem& problem, const Target& target) const override {
    const Steps steps = steps_of(problem);
    // An empty call launches nothing, but its kernel may still be compiled.
    for (const GroupedProduct& product : steps.products) {
      if (Status status = accepts_format(problem, product); !status) return status;
    }
    if (problem.is_empty()) return {};
    if (target.sm_count < cluster_n_) {
      return decline("its cluster needs {} SMs, and sm_limit is {}", cluster_n_, target.sm_count);
    }
    if (steps.routing) {
      const GroupedProduct& down = steps.products[1];
      if (!sorts_ && down.m > Picks::most_unsorted) {
        return decline("there are {} picks, needs at most {}", down.m, Picks::most_unsorted);
      }
      for (const Matrix& rows : {Matrix(steps.routing->x), steps.routing->y}) {
        if (Status status = accepts_rows(problem, rows, down.n); !status) return status;
      }
    }
    for (const GroupedProduct& product : steps.products) {
      if (Status status = accepts_product(problem, product); !status) return status;
    }
    return {};
  }

  Status accepts_format(const Problem& problem, const GroupedProduct& product) const {
    constexpr int most = tall_fp8_config.tile_m;
    if (!product.is_fp8()) {
      return config_.tile_m == most ? decline("its tile is for float8") : Status{};
    }
    if (config_.tile_m > most) return decline("float8 needs a tile of at most {} rows", most);
    return accepts_scales(problem, product);
  }

  static Status accepts_product(const Problem& problem, const GroupedProduct& product) {
    constexpr std::int64_t limit = std::int64_t{1} << 29;
    const auto [least, most] = std::minmax({product.m, product.n, product.k, product.groups()});
    if (least == 0 || most > limit || product.k > limit / 16 ||
        (ceil_div(product.m, 16) + product.groups()) * ceil_div(product.n, 64) > limit) {
      return decline(
          "the product needs sizes from 1 to 2^29, no more tiles than that, and k up to 2^25");
    }
    if (product.groups() > GroupedConfig::max_groups) {
      return decline("there are {} groups, needs at most {}", product.groups(),
                     GroupedConfig::max_groups);
    }
    Status status = accepts_rows(problem, product.a, product.k, product.gathers || product.m == 1);
    if (status) status = accepts_rows(problem, product.results[0], product.n);
    return status ? accepts_input(problem, product, product.b, product.b_rows(), tile::wgmma_rows)
                  : status;
  }

  [[nodiscard]] KernelSource empty_module(const GroupedProduct& product) const override {
    return matmul::module_of(
        {decoder_header(product), "ops/moe/cuda/hopper.cuh", "ops/moe/cuda/picks.cuh"});
  }

  [[nodiscard]] cuda::Entry product_entry(const GroupedProduct& product, std::string_view name,
                                          std::string_view epilogue) const override {
    const GroupedConfig config = config_for(product);
    return {cuda::entry_name(name, fmt::format("{}x{}", config_.tile_m, config_.tile_n),
                             {product.b.dtype, product.results[0].dtype}),
            cuda::templated("HopperProduct", decoder_source(product, config.loop), epilogue,
                            config.groups, sorts_, product.gathers) +
                "::run",
            "HopperParameters", GroupedConfig::threads, 1};
  }

  void add_product(LaunchList& launches, const GroupedProduct& product, const Steps& steps,
                   const Target& target) const override {
    const GroupedConfig config = config_for(product);
    const int blocks = product.gathers ? 1 : cluster_n_;
    // At the most, each group adds one tile that is nearly empty.
    const std::int64_t tiles =
        (sorts_ ? std::min(product.m, (product.m / config_.tile_m) + product.groups())
                : product.m) *
        ceil_div(product.b_rows(), std::int64_t{config_.tile_n} * blocks);
    Launch& launch =
        matmul::add_launch(launches, std::min<i64>(tiles, target.sm_count / blocks) * blocks,
                           GroupedConfig::threads, config.shared_bytes());
    auto& p = launch.parameters<HopperParameters>();
    bind_loop(launch, p.inputs, product, config.loop, {.n = blocks}, !product.gathers);
    if (product.gathers) bind(launch, p.a, product.a);
    bind(launch, p.out, product.results[0]);
    bind_groups(launch, p.groups, product, steps);
    if (!sorts_) bind_picks(launch, p.picks, steps);
  }

  TileConfig config_;
  int cluster_n_;
};

}  // namespace

void provide_hopper_kernels(const Op& op, const Target& target, KernelList& kernels) {
  if (target.backend != Backend::cuda) return;
  if (CallView(op).has_ids)
    kernels.push_back(std::make_unique<HopperKernel>(op, unsorted_config, 1, false));
  kernels.push_back(std::make_unique<HopperKernel>(op, short_config, 1));
  for (const TileConfig& config : {middle_config, tall_fp8_config, tall_config}) {
    for (const int cluster_n : {1, 2}) {
      kernels.push_back(std::make_unique<HopperKernel>(op, config, cluster_n));
    }
  }
}

}  // namespace opkiln::moe
