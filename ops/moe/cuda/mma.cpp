// The host side of the grouped product on the portable main loop.
#include "ops/matmul/cuda/mma.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "ops/moe/cuda/kernel.hpp"

namespace opkiln::moe {
namespace {

/// A tile's shape for each kind of weight. One with no stages does not take that kind. `dense`
/// always has the tile's size.
struct Shapes {
  MmaConfig dense;
  MmaConfig fp8;
  MmaConfig packed;

  [[nodiscard]] const MmaConfig& of(const GroupedProduct& product) const {
    if (is_packed(product.b.format)) return packed;
    return product.is_fp8() ? fp8 : dense;
  }
};

/// No warps split k, so all give the same bits.
constexpr Shapes sorted_shapes[] = {
    {.dense = {16, 64, 4, 1, 4, 1, 128, 2}, .fp8 = {16, 64, 4, 1, 4, 1, 256, 2}},
    {.dense = {16, 128, 5, 1, 4, 1, 64, 2}, .packed = {16, 128, 4, 1, 4, 1, 128, 4}},
    {{32, 128, 4, 1, 4, 1, 64, 2}, {32, 128, 4, 1, 4, 1, 128, 2}, {32, 128, 4, 1, 4, 1, 128, 3}},
    {{64, 128, 3, 1, 4, 1, 64, 2}, {64, 128, 3, 1, 4, 1, 128, 2}, {64, 128, 3, 1, 4, 1, 128, 2}},
    {.dense = {128, 128, 3, 2, 2, 1, 64, 2}}};
/// So few picks give few tiles, so float8 splits k. For 4-bit weights there is few_picks.
constexpr Shapes unsorted_shapes{.dense = {16, 64, 4, 1, 4, 1, 128, 2},
                                 .fp8 = {16, 64, 4, 1, 2, 2, 128, 2}};
/// Where mma takes float8, it is twice as fast on rows that are quantised too.
constexpr Shapes quantizing_shapes{.dense = {64, 128}, .fp8 = {64, 128, 3, 1, 4, 1, 128, 2}};

std::int64_t rows_of_a(const GroupedProduct& product, const Steps& steps) {
  return product.gathers ? steps.routing.value().tokens : product.m;
}

class MmaKernel final : public GroupedKernel {
 public:
  enum class Rows : std::uint8_t { sorted, unsorted, quantized };

  MmaKernel(const Op& op, const Shapes& shapes, Rows rows, bool batch_invariant = false)
      : GroupedKernel(metadata_of(op, shapes.dense, rows, batch_invariant), rows != Rows::unsorted),
        shapes_(shapes),
        quantizes_(rows == Rows::quantized) {}

  [[nodiscard]] double estimate(const Problem& problem, const Target& target) const override {
    constexpr double sorting = 3;
    double time = sorts_ ? sorting : 0;
    for (const Steps steps = steps_of(problem); const GroupedProduct& product : steps.products) {
      const MmaConfig config = config_for(product);
      const auto rows = static_cast<double>(product.m);
      const auto groups = static_cast<double>(std::max<i64>(product.groups(), 1));
      // With rows spread at random, some groups have none, and a last tile is about half empty.
      const double draws = steps.routing ? static_cast<double>(steps.routing->tokens) : rows;
      const double share = std::min(rows / std::max(draws, 1.0) / groups, 1.0);
      const double read = sorts_ ? groups * (1 - std::pow(1 - share, draws)) : rows;
      const double row_tiles = std::max(read, (rows / config.tile_m) + (read / 2));
      const auto weight_bytes =
          static_cast<double>(product.b_rows() * product.k * config.b.bits) / 8;
      time += mma_microseconds(product, config, row_tiles, read * weight_bytes, target);
      if (quantizes_) time += sorting + (rows * static_cast<double>(product.k) / 1e6);
    }
    return matmul::hopper.contains(target) ? time * matmul::mma_handicap_on_hopper : time;
  }

 private:
  static KernelMetadata metadata_of(const Op& op, const MmaConfig& shape, Rows rows,
                                    bool batch_invariant) {
    constexpr std::array suffixes{"", "_unsorted", "_quantizing"};
    return {.name = fmt::format("mma_{}x{}{}", shape.tile_m, shape.tile_n,
                                suffixes[static_cast<std::size_t>(rows)]),
            .op = op.name,
            .targets = matmul::every_gpu,
            .design = {{"tile_m", shape.tile_m}, {"tile_n", shape.tile_n}},
            .needs = {{.slot = CallView(op).a.slot,
                       .dtypes = rows == Rows::quantized
                                     ? half_dtypes
                                     : half_dtypes | DTypeSet{DType::float8_e4m3fn}}},
            .batch_invariant = batch_invariant};
  }

  [[nodiscard]] bool may_quantize() const override { return quantizes_; }

  [[nodiscard]] MmaConfig config_for(const GroupedProduct& product) const {
    return matmul::specialized(shapes_.of(product), product);
  }

  Status accepts(const Problem& problem, const Target& target) const override {
    const Steps steps = steps_of(problem);
    if (shapes_.of(steps.products[0]).stages == 0) {
      return decline("its tile is for weights of another format");
    }
    if (Status status = accepts_steps(problem, steps); !status) return status;
    for (GroupedProduct product : steps.products) {
      product.m = rows_of_a(product, steps);
      if (Status status = accepts_mma(problem, product, config_for(product), target); !status) {
        return status;
      }
    }
    return {};
  }

  [[nodiscard]] KernelSource empty_module(const GroupedProduct& product) const override {
    return matmul::module_of(
        {mma_decoder_header(product), "ops/moe/cuda/mma.cuh", "ops/moe/cuda/picks.cuh"});
  }

  [[nodiscard]] std::string product_types(const Problem& problem, const GroupedProduct& product,
                                          const Target&, std::string_view epilogue) const override {
    return fmt::format("{}using {}Decoder = {};\n", epilogue_source(problem, product, epilogue),
                       epilogue, mma_decoder_source(problem, product, config_for(product)));
  }

  [[nodiscard]] cuda::Entry product_entry(const GroupedProduct& product, std::string_view name,
                                          std::string_view epilogue) const override {
    const MmaConfig config = config_for(product);
    const auto groups = sorts_ ? round_up(std::max<i64>(product.groups(), 1), tile::warp_size)
                               : Picks::most_unsorted;
    return {cuda::entry_name(name, metadata().name, {product.b.dtype, product.results[0].dtype}),
            cuda::templated("multiply_groups_by_mma", fmt::format("{}Decoder", epilogue), epilogue,
                            groups, sorts_, product.gathers),
            fmt::format("GroupedMmaParameters<{}::view_count>", epilogue), config.threads(),
            config.blocks};
  }

  void add_product(LaunchList& launches, const GroupedProduct& product, const Steps& steps,
                   const Target& target) const override {
    const MmaConfig config = config_for(product);
    const std::int64_t row_tiles = most_row_tiles(product, config.tile_m);
    // A block for each tile balances the SMs best, but a shard of the experts has far fewer tiles
    // than that bound, and each idle block takes time.
    constexpr std::int64_t most_waves = 16;
    const std::int64_t blocks = std::min(row_tiles * ceil_div(product.b_rows(), config.tile_n),
                                         most_waves * config.blocks * target.sm_count);
    Launch& launch = matmul::add_mma_launch(launches, blocks, config, target);
    auto& p = launch.parameters<GroupedMmaParameters<max_views>>();
    bind_mma(launch, p.inputs, product, config, rows_of_a(product, steps));
    bind_groups(launch, p.groups, product, steps);
    if (!sorts_) bind_picks(launch, p.picks, steps);
  }

  Shapes shapes_;
  bool quantizes_;
};

}  // namespace

void provide_mma_kernels(const Op& op, const Target& target, KernelList& kernels) {
  if (target.backend != Backend::cuda) return;
  using Rows = MmaKernel::Rows;
  // Hopper's own kernels round at other places.
  const bool batch_invariant = !matmul::hopper.contains(target);
  for (const Shapes& shapes : sorted_shapes) {
    kernels.push_back(std::make_unique<MmaKernel>(op, shapes, Rows::sorted, batch_invariant));
  }
  if (!CallView(op).has_ids) return;
  kernels.push_back(std::make_unique<MmaKernel>(op, unsorted_shapes, Rows::unsorted));
  kernels.push_back(std::make_unique<MmaKernel>(op, quantizing_shapes, Rows::quantized));
}

}  // namespace opkiln::moe
