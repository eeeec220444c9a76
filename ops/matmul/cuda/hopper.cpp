// The host side of the two tiled Hopper kernels. The cluster shape is set at launch, so kernels
// that differ only in it share one compiled artifact.
#include <algorithm>
#include <array>
#include <span>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "ops/matmul/cuda/parameters.cuh"
#include "ops/matmul/cuda/support.hpp"

namespace opkiln::matmul {
namespace {

static_assert(max_result_maps == expression::max_results);

// With one_row, these are thirteen compiled artifacts. Over all row counts, the cost model picks at
// most twelve of them for one weight.
constexpr TileConfig stream_configs[] = {{16, 64, 10, 2}, {32, 64, 4, 2}, {96, 64, 5, 2}};
constexpr TileConfig persistent_configs[] = {{64, 64, 6, 2}, {128, 64, 8},  {128, 96, 7},
                                             {128, 128, 6},  {128, 160, 5}, {192, 128, 5},
                                             {128, 224, 4},  {128, 256, 4}, {192, 192, 4}};

// Float8 needs registers for a second set of sums, and shared memory for scales.
constexpr TileConfig fp8_stream_configs[] = {
    {16, 64, 10, 2}, {32, 64, 4, 2}, {64, 64, 6, 2}, {96, 64, 5, 2}};
constexpr TileConfig fp8_persistent_configs[] = {{64, 64, 6, 2},  {64, 128, 4, 2},  {128, 64, 4, 2},
                                                 {128, 96, 3, 2}, {128, 128, 3, 2}, {128, 192, 5},
                                                 {128, 256, 4}};

class HopperKernel : public CudaKernel {
 public:
  HopperKernel(const Op& op, std::string_view kind, const TileConfig& config, Cluster cluster)
      : CudaKernel(metadata_of(op, kind, config, cluster)), config_(config), cluster_(cluster) {}

 protected:
  Status accepts(const Problem& problem, const Target& /*target*/) const override {
    const Product product(problem);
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
    return streaming_microseconds(Product(problem), config_, cluster_, target);
  }
  [[nodiscard]] KernelSource source(const Problem& problem, const Target&) const override {
    return stream_source(problem, config_, "matmul", "stream");
  }
  void describe(const Problem& problem, const Target&, LaunchList& launches) const override {
    describe_stream(problem, config_, cluster_.k, launches);
  }
};

class PersistentKernel final : public HopperKernel {
 public:
  PersistentKernel(const Op& op, const TileConfig& config, Cluster cluster)
      : HopperKernel(op, "persistent", config, cluster) {}

  [[nodiscard]] double estimate(const Problem& problem, const Target& target) const override {
    return persistent_microseconds(Product(problem), config_, cluster_, target);
  }

  [[nodiscard]] KernelSource source(const Problem& problem, const Target&) const override {
    const Product product(problem);
    const TileConfig config = config_for(product);
    return instantiate(problem, product, "matmul",
                       {decoder_header(product), "ops/matmul/cuda/persistent.cuh"},
                       {fmt::format("persistent_{}x{}", config.tile_m, config.tile_n),
                        templated("multiply_persistent", decoder_source(product, config), "E"),
                        "PersistentParameters", PersistentBlock(config).threads, 1});
  }

  void describe(const Problem& problem, const Target& target, LaunchList& launches) const override {
    const Product product(problem);
    const TileConfig config = config_for(product);
    const PersistentBlock block(config);
    // A cluster that splits k computes only one tile, so its grid is not persistent.
    std::int64_t clusters = tile_grid(product, config, cluster_).count;
    if (cluster_.k == 1) clusters = std::min<i64>(clusters, target.sm_count / cluster_.blocks());
    Launch& launch =
        add_launch(launches, clusters * cluster_.blocks(), block.threads, block.shared_bytes);
    auto& p = launch.parameters<PersistentParameters<max_views>>();
    bind_loop(launch, p.inputs, product, config, cluster_);
    bind_epilogue(launch, p.views, product);
    const bool are_halves = std::ranges::all_of(
        product.results, [](const Matrix& result) { return half_dtypes.contains(result.dtype); });
    if (stores_by_boxes(has_packed_results(problem, product), are_halves, config.columns())) {
      for (tile::TensorMap* map = p.results; const Matrix& result : product.results) {
        bind_map(launch, *map++, product, result, product.m, product.n, 16);
      }
    }
  }

 private:
  /// A tile is loaded in halves, so that each block of a cluster can load one.
  [[nodiscard]] TileConfig config_for(const Product& product) const {
    return specialized(config_, product, 2, 2);
  }

  Status accepts(const Problem& problem, const Target& target) const override {
    const Product product(problem);
    if (target.sm_count < cluster_.blocks()) {
      return decline("its cluster needs {} SMs, and sm_limit is {}", cluster_.blocks(),
                     target.sm_count);
    }
    if (PersistentBlock(config_for(product)).boxes_per_warp < 1) {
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
