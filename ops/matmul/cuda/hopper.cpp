// The host side of the two tiled Hopper kernels. The cluster shape is set at launch, so kernels
// that differ only in it share one compiled artifact.
#include <algorithm>
#include <array>
#include <span>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "ops/matmul/cuda/support.hpp"

namespace opkiln::matmul {
namespace {

// With one_row, these are thirteen compiled artifacts. Over all row counts, the cost model picks at
// most twelve of them for one weight.
constexpr TileConfig stream_configs[] = {{16, 64, 10, 2}, {32, 64, 4, 2}, {96, 64, 5, 2}};
constexpr TileConfig persistent_configs[] = {{64, 64, 6, 2}, {128, 64, 8},  {128, 96, 7},
                                             {128, 128, 6},  {128, 160, 5}, {192, 128, 5},
                                             {128, 224, 4},  {128, 256, 4}, {192, 192, 4}};

// Float8 needs registers for a second set of sums, and shared memory for scales.
constexpr TileConfig fp8_stream_configs[] = {
    {16, 64, 10, 2}, {32, 64, 4, 2}, {64, 64, 6, 2}, {96, 64, 5, 2}};
constexpr TileConfig fp8_persistent_configs[] = {{64, 64, 6, 2},  {64, 128, 4, 2},    {128, 64, 8},
                                                 {128, 96, 3, 2}, {128, 128, 6},      {128, 192, 5},
                                                 {128, 256, 4},   {256, 128, 4, 1, 2}};

/// Float8 wgmma needs both inputs in float8, so 16-bit rows are quantised first.
struct HopperProduct : Product {
  explicit HopperProduct(const Problem& problem) : Product(problem) {
    if (is_fp8() && a.format == Format::dense) workspace_bytes = quantize_a();
  }

  void add_quantizing(LaunchList& launches) const {
    if (!source_of_a) return;
    Launch& launch = add_quantizing_launch(launches, *this);
    bind(launch, launch.parameters<QuantizedRows>(), *this);
  }
  [[nodiscard]] double quantizing_microseconds() const {
    if (!source_of_a) return 0;
    const double rows_and_weight =
        static_cast<double>((3 * m) + (m <= most_unquantized_rows ? b_rows() : 0));
    return (m <= most_unquantized_rows ? 10 : 2) +
           (rows_and_weight * static_cast<double>(k) / 2.5e6);
  }

  std::int64_t workspace_bytes = 0;
};

class HopperKernel : public CudaKernel {
 public:
  HopperKernel(const Op& op, std::string_view kind, const TileConfig& config, Cluster cluster)
      : CudaKernel(metadata_of(op, kind, config, cluster)), config_(config), cluster_(cluster) {}

  [[nodiscard]] WorkspaceNeed workspace(const Problem& problem, const Target&) const override {
    return {.bytes = static_cast<std::size_t>(HopperProduct(problem).workspace_bytes)};
  }

 protected:
  Status accepts(const Problem& problem, const Target& /*target*/) const override {
    const HopperProduct product(problem);
    if (const auto& rows = product.source_of_a;
        rows && (!product.batch.empty() || product.k % 16 != 0 || product.k > 1 << 25 ||
                 !has_vector_rows(problem, *rows, product.k))) {
      return decline(
          "x needs evenly spaced, contiguous rows that are aligned to 16 bytes, and a k "
          "that is a multiple of 16 up to 2^25");
    }
    const int step_bytes = config_.stage_lines * tile::line_bytes;
    if (cluster_.k > 1 && ceil_div(product.k * size_of(product.a.dtype), step_bytes) < cluster_.k) {
      return decline("k is {}, too short to split {} ways", product.k, cluster_.k);
    }
    return accepts_tiled(problem, product, config_, cluster_.k);
  }

  TileConfig config_;
  Cluster cluster_;

 private:
  static KernelMetadata metadata_of(const Op& op, std::string_view kind, const TileConfig& config,
                                    Cluster cluster) {
    std::string name = fmt::format("{}_{}x{}", kind, config.tile_m, config.tile_n);
    if (cluster.blocks() > 1) {
      name += fmt::format("_{}{}", cluster.k > 1 ? 'k' : "nm"[cluster.m - 1], cluster.blocks());
    }
    KernelMetadata metadata = tiled_metadata(op, std::move(name), hopper, config);
    metadata.design.insert(
        metadata.design.end(),
        {{"cluster_m", cluster.m}, {"cluster_n", cluster.n}, {"cluster_k", cluster.k}});
    metadata.batch_invariant = cluster.k == 1;
    return metadata;
  }
};

class StreamKernel final : public HopperKernel {
 public:
  StreamKernel(const Op& op, const TileConfig& config, int split)
      : HopperKernel(op, "stream", config, {.k = split}) {}

  [[nodiscard]] double estimate(const Problem& problem, const Target& target) const override {
    const HopperProduct product(problem);
    return product.quantizing_microseconds() +
           streaming_microseconds(product, config_, cluster_, target);
  }
  [[nodiscard]] KernelSource source(const Problem& problem, const Target&) const override {
    return stream_source(problem, HopperProduct(problem), config_, "matmul", "stream");
  }
  void describe(const Problem& problem, const Target&, LaunchList& launches) const override {
    const HopperProduct product(problem);
    product.add_quantizing(launches);
    describe_stream(product, config_, cluster_.k, launches);
  }
};

class PersistentKernel final : public HopperKernel {
 public:
  PersistentKernel(const Op& op, const TileConfig& config, Cluster cluster)
      : HopperKernel(op, "persistent", config, cluster) {}

  [[nodiscard]] double estimate(const Problem& problem, const Target& target) const override {
    const HopperProduct product(problem);
    return product.quantizing_microseconds() +
           persistent_microseconds(product, config_, cluster_, target);
  }

  [[nodiscard]] KernelSource source(const Problem& problem, const Target&) const override {
    return persistent_source(problem, HopperProduct(problem), config_, "matmul");
  }
  [[nodiscard]] Assumptions assumptions(const Problem& problem, const Target&) const override {
    return {.exact = has_row_scales(HopperProduct(problem).a) ? 1U : 0U};
  }
  void describe(const Problem& problem, const Target& target, LaunchList& launches) const override {
    const HopperProduct product(problem);
    product.add_quantizing(launches);
    describe_persistent(problem, product, config_, cluster_, target, launches);
  }

 private:
  Status accepts(const Problem& problem, const Target& target) const override {
    const HopperProduct product(problem);
    if (target.sm_count < cluster_.blocks()) {
      return decline("its cluster needs {} SMs, and sm_limit is {}", cluster_.blocks(),
                     target.sm_count);
    }
    const TileConfig config = for_persistent(config_, product);
    if (config.waves > 1 && config.scales_in_ring) {
      return decline("its registers hold at most four of b's scales for each 128 of k");
    }
    if (PersistentBlock(config).boxes_per_warp < 1) {
      return decline("the scales need more shared memory than it has left");
    }
    if (config_.tile_m > 128 && config_.tile_n > 128 && product.results.size() > 1) {
      return decline("its sums leave registers for only one result");
    }
    return HopperKernel::accepts(problem, target);
  }
};

}  // namespace

void provide_hopper_kernels(const Op& op, const Target& /*target*/, KernelList& kernels) {
  using Configs = std::span<const TileConfig>;
  const bool fp8 = CallView(op).has_a_scale;
  for (const TileConfig& config : fp8 ? Configs(fp8_stream_configs) : stream_configs) {
    for (const int split : {1, 2, 3, 4, 8}) {
      kernels.push_back(std::make_unique<StreamKernel>(op, config, split));
    }
  }
  for (const TileConfig& config : fp8 ? Configs(fp8_persistent_configs) : persistent_configs) {
    for (const Cluster cluster : {Cluster{}, Cluster{.m = 2}, Cluster{.n = 2}, Cluster{.k = 2},
                                  Cluster{.k = 3}, Cluster{.k = 4}}) {
      kernels.push_back(std::make_unique<PersistentKernel>(op, config, cluster));
    }
  }
}

}  // namespace opkiln::matmul
