// The host side of the grouped product on Hopper: what it takes, its source and its launch.
#include <algorithm>
#include <span>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "expression/emit.hpp"
#include "ops/moe/cuda/kernel.hpp"

namespace opkiln::moe {
namespace {

// The tiles for each kind of weight. More stages than the short ones have only make DRAM slower.
constexpr TileConfig dense_configs[] = {
    {16, 128, 3, 2}, {32, 128, 3, 2}, {128, 128, 6}, {288, 128, 4}};
// The others need registers for a second set of sums or for decoding, so theirs are shorter.
constexpr TileConfig fp8_configs[] = {{16, 128, 3, 2}, {32, 128, 3, 2}, {128, 128, 6},
                                      {192, 128, 5},   {128, 256, 4},   {256, 128, 4, 1, 2}};
constexpr TileConfig packed_configs[] = {
    {16, 128, 8, 2}, {32, 128, 6, 2}, {128, 128, 9}, {192, 128, 7}};

/// Whether a is on wgmma's 64-row side, as in float8's two largest tiles.
constexpr bool is_unswapped(const TileConfig& config) {
  return config.waves > 1 || config.tile_n > 128;
}

std::span<const TileConfig> configs_for(const GroupedProduct& product) {
  if (is_packed(product.b.format)) return packed_configs;
  if (product.is_fp8()) return fp8_configs;
  return dense_configs;
}

/// The most lines of k that the ring of any float8 config holds.
constexpr int longest_ring = 6;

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
             .batch_invariant = !is_unswapped(config)},
            sorts),
        config_(config),
        cluster_n_(cluster_n) {}

  /// Routing is uneven, so a tile should hold well over the mean group.
  [[nodiscard]] double estimate(const Problem& problem, const Target&) const override {
    const Steps steps(problem);
    const GroupedProduct& product = steps.products[0];
    const double mean = steps.mean_rows();
    constexpr double sorting = 3;
    const double rows = config_.tile_m;
    const Cost cost = roofline(problem);
    const double reading = cost.bytes / 3e6;
    double least = std::max(reading, cost.flops / 7e8);
    if (product.is_fp8() && sorts_) {
      // A group's last tile wastes rows, and the more so the faster its kernel.
      const double wasted = is_unswapped(config_) ? (config_.waves > 1 ? 128 : 48) : 8;
      const double rate = is_unswapped(config_) ? (config_.waves > 1 ? 1.3e9 : 1.2e9) : 8e8;
      const double summing = cost.flops / rate * (1 + (wasted / std::max(mean, 1.0)));
      least = std::max(reading, summing) + (std::min(reading, summing) / 4);
      if (is_unswapped(config_)) return sorting + (least * (1.03 - (cluster_n_ / 1e3)));
    }
    if (!sorts_) return least * steps.rereading();
    return sorting + (least * (1 + (rows / 8000) - (cluster_n_ / 1e3)) *
                      (1 + (std::max((1.5 * mean / rows) - 1, 0.0) / 4)));
  }

  [[nodiscard]] Assumptions assumptions(const Problem& problem, const Target&) const override {
    const bool has_row_scales = matmul::has_row_scales(steps_of(problem).products[0].a);
    return {.exact = is_unswapped(config_) && has_row_scales ? 1U : 0U};
  }

 private:
  /// This kernel's tile among those for the product's format, or null.
  [[nodiscard]] const TileConfig* own_config(const GroupedProduct& product) const {
    for (const TileConfig& config : configs_for(product)) {
      if (config.tile_m == config_.tile_m && config.tile_n == config_.tile_n) return &config;
    }
    return nullptr;
  }

  [[nodiscard]] GroupedConfig config_for(const GroupedProduct& product) const {
    TileConfig config = *own_config(product);
    config.scales_in_ring = product.is_fp8() && !is_unswapped(config);
    config = specialized(config, product, 1, 2);
    config.a.k_major = true;
    // A tile loads only the boxes that cover its group's rows, so short boxes waste less.
    config.a.box_rows = std::clamp(config.tile_m / 64 * 16, 16, 48);
    if (is_unswapped(config)) config.a.box_rows = 64;
    if (config.scales_in_ring && !is_unswapped(config)) {
      // Scales that do not vary along k are applied once, at a tile's end, if k is at least a ring
      // deep. Every config uses the same threshold, so that all give the same bits.
      const bool is_short = ceil_div(product.k, scale_block) < longest_ring;
      config.a.scales_each_step = is_short || product.a.scales.column_stride != 0;
      config.b.scales_each_step = is_short || product.b.scales.column_stride != 0;
      const bool has_blocks = product.b.block_rows % tile::wgmma_rows == 0 &&
                              (config.parts == 1 || product.n % tile::wgmma_rows == 0);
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
    if (Status status = accepts_steps(problem, steps); !status) return status;
    for (const GroupedProduct& product : steps.products) {
      Status status =
          is_packed(product.b.format)
              ? accepts_packed(problem, product)
              : accepts_input(problem, product, product.b, product.b_rows(), tile::wgmma_rows);
      if (!status) return status;
    }
    return {};
  }

  Status accepts_format(const Problem& problem, const GroupedProduct& product) const {
    // For a few picks, 4-bit weights have a kernel of their own.
    const bool suits_shortest = config_.tile_m > 16 || sorts_ == is_packed(product.b.format);
    if (own_config(product) == nullptr || !suits_shortest)
      return decline("its tile is for weights of another format");
    if (is_unswapped(config_) && config_for(product).loop.scales_in_ring) {
      return decline("its registers hold at most four of a weight's scales for each 128 of k");
    }
    if (product.source_of_a && product.source_of_a->format == matmul::Format::fp8 &&
        product.source_of_a->block_k % scale_block != 0) {
      return decline("x_scale needs at most one scale for each 128 of k");
    }
    return accepts_scales(problem, product);
  }

  [[nodiscard]] KernelSource empty_module(const GroupedProduct& product) const override {
    return matmul::module_of(
        {decoder_header(product), "ops/moe/cuda/hopper.cuh", "ops/moe/cuda/picks.cuh"});
  }

  [[nodiscard]] std::string product_types(const Problem& problem, const GroupedProduct& product,
                                          const Target& /*target*/,
                                          std::string_view epilogue) const override {
    const GroupedConfig config = config_for(product);
    const std::string decoder = fmt::format("using {}Decoder = {};\n", epilogue,
                                            decoder_source(problem, product, config.loop));
    if (!config.is_swapped()) return decoder + epilogue_source(problem, product, epilogue);
    const auto type_of = [](const std::optional<Matrix>& given) {
      return given ? cuda::device_type(given->dtype) : "void";
    };
    const expression::Expression& activation = product.activation->expression;
    const bool is_plain = activation.operation_count() == 0 && activation.uses(0);
    const std::string name = is_plain ? "void" : fmt::format("{}Activation", epilogue);
    return decoder +
           fmt::format("{1}using {0} = {2};\n", epilogue,
                       is_plain ? "" : emit_device_code(activation, name),
                       cuda::templated("ExpertEpilogue", product.results[0].dtype,
                                       type_of(product.gain), type_of(product.bias), name));
  }

  [[nodiscard]] cuda::Entry product_entry(const GroupedProduct& product, std::string_view name,
                                          std::string_view epilogue) const override {
    const GroupedConfig config = config_for(product);
    return {cuda::entry_name(name, fmt::format("{}x{}", config_.tile_m, config_.tile_n),
                             {product.b.dtype, product.results[0].dtype}),
            cuda::templated("HopperProduct", fmt::format("{}Decoder", epilogue), epilogue,
                            config.groups, sorts_, product.gathers) +
                "::run",
            "HopperParameters", GroupedConfig::threads, config.blocks_per_sm()};
  }

  void add_product(LaunchList& launches, const GroupedProduct& product, const Steps& steps,
                   const Target& target) const override {
    const GroupedConfig config = config_for(product);
    const int blocks = product.gathers ? 1 : cluster_n_;
    const std::int64_t tiles = most_row_tiles(product, config_.tile_m) *
                               ceil_div(product.b_rows(), std::int64_t{config_.tile_n} * blocks);
    Launch& launch = matmul::add_launch(
        launches, std::min<i64>(tiles, target.sm_count * config.blocks_per_sm() / blocks) * blocks,
        GroupedConfig::threads, config.shared_bytes());
    auto& p = launch.parameters<HopperParameters>();
    bind_loop(launch, p.inputs, product, config.loop, {.n = blocks}, !product.gathers);
    if (product.gathers) bind(launch, p.a, product.a);
    config.is_swapped() ? bind(launch, p.views[0], product.results[0])
                        : bind_epilogue(launch, p.views, product);
    if (product.gain) bind(launch, p.gain, *product.gain);
    if (product.bias) bind(launch, p.bias, *product.bias);
    bind_groups(launch, p.groups, product, steps);
    if (!sorts_) bind_picks(launch, p.picks, steps);
  }

  TileConfig config_;
  int cluster_n_;
};

}  // namespace

void provide_hopper_kernels(const Op& op, const Target& target, KernelList& kernels) {
  if (target.backend != Backend::cuda) return;
  if (CallView(op).has_ids) {
    for (const bool sorts : {false, true}) {
      kernels.push_back(std::make_unique<HopperKernel>(op, dense_configs[0], 1, sorts));
    }
  }
  kernels.push_back(std::make_unique<HopperKernel>(op, dense_configs[1], 1));
  for (const TileConfig& config :
       {dense_configs[2], dense_configs[3], fp8_configs[3], fp8_configs[4], fp8_configs[5]}) {
    // The tallest tile has no registers for the scales of both gate and up.
    if (config.waves > 1 && CallView(op).has_ids) continue;
    for (const int cluster_n : {1, 2}) {
      kernels.push_back(std::make_unique<HopperKernel>(op, config, cluster_n));
    }
  }
}

}  // namespace opkiln::moe
