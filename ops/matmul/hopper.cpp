// The host side of the two Hopper kernels, and the configurations that are generated from them.
#include <algorithm>
#include <array>
#include <span>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "ops/matmul/cuda_support.hpp"
#include "ops/matmul/hopper_cost.hpp"

namespace opkiln::matmul {
namespace {

constexpr TargetRange hopper{Backend::cuda, 90, 90};

/// The rows of a that stay in L2 while the columns of b pass.
constexpr int group_rows = 2048;

// With one_row, these are thirteen artifacts. The cost model never gives one weight more than
// twelve.
constexpr std::array stream_designs{Design{16, 64, 10, 2}, Design{32, 64, 4, 2},
                                    Design{96, 64, 5, 2}};
constexpr std::array persistent_designs{
    Design{64, 64, 6, 2}, Design{128, 64, 8},  Design{128, 96, 7},
    Design{128, 128, 6},  Design{128, 160, 5}, Design{192, 128, 5},
    Design{128, 224, 4},  Design{128, 256, 4}, Design{192, 192, 4}};

// Float8 needs registers for a second set of sums, and shared memory for scales.
constexpr std::array float8_stream_designs{Design{16, 64, 10, 2}, Design{32, 64, 4, 2},
                                           Design{64, 64, 6, 2}, Design{96, 64, 5, 2}};
constexpr std::array float8_persistent_designs{
    Design{64, 64, 6, 2},   Design{64, 128, 4, 2}, Design{128, 64, 4, 2}, Design{128, 96, 3, 2},
    Design{128, 128, 3, 2}, Design{128, 192, 5},   Design{128, 256, 4}};

/// A matrix as four axes: its contiguous one, the other, and the two batch axes. A broadcast batch
/// axis has one entry, and its coordinate is always 0.
TensorMapSpec map_of(const Product& product, const Matrix& matrix, std::int64_t rows,
                     std::int64_t columns, bool row_major, int box_lines) {
  TensorMapSpec spec{
      .dtype = matrix.dtype,
      .box = {static_cast<int>(tile::line_bytes / size_of(matrix.dtype)), box_lines, 1, 1},
      .swizzle_bytes = tile::line_bytes};
  const auto add = [&](std::int64_t extent, std::int64_t stride) {
    // Even the stride of an axis with one entry has to be a multiple of 16 bytes.
    spec.shape.push_back(stride == 0 ? 1 : extent);
    spec.strides.push_back(stride == 0 ? 16 : stride);
  };
  add(row_major ? columns : rows, 1);
  add(row_major ? rows : columns, row_major ? matrix.row_stride : matrix.column_stride);
  for (std::size_t axis = product.batch.size(); axis-- > 0;) {
    add(product.batch[axis], matrix.batch_strides[axis]);
  }
  while (spec.shape.size() < spec.box.size()) add(1, 0);
  return spec;
}

class HopperKernel : public CudaKernel {
 public:
  HopperKernel(const Op& op, std::string_view family, const Design& design, const Cluster& cluster)
      : CudaKernel(describe_design(op, family, design, cluster)),
        family_(family),
        design_(design),
        cluster_(cluster) {}

 protected:
  [[nodiscard]] const Design& design() const { return design_; }
  /// With the shared memory that the product's scales take.
  [[nodiscard]] Design design(const Product& product) const {
    if (!product.is_scaled()) return design_;
    const auto [a, b] = scale_forms(product, design_);
    return with_scales(design_, a, b);
  }
  [[nodiscard]] const Cluster& cluster() const { return cluster_; }

  /// The boxes that a k-major tile of a, and of b, is loaded in.
  [[nodiscard]] virtual std::pair<int, int> box_counts(const Product& product) const = 0;

  [[nodiscard]] Status accepts_product(const Problem& problem, const Product& product) const {
    const int step_depth = design_.stage_tiles * line_depth(problem.op());
    if (cluster_.k > 1 && ceil_div(product.k, step_depth) < cluster_.k) {
      return decline("k is {}, too short to split {} ways", product.k, cluster_.k);
    }
    return accepts_tiled(problem, product, design_, cluster_.k);
  }

  /// Clusters are set at launch, so kernels that differ only in theirs share an artifact.
  [[nodiscard]] KernelSource source_of(const Problem& problem, std::string_view header,
                                       std::string launch_bounds, std::string_view parameters,
                                       std::string_view function) const {
    const Product product(problem);
    return instantiate(problem, product,
                       {header, fmt::format("{}_{}x{}", family_, design_.tile_m, design_.tile_n),
                        std::move(launch_bounds), parameters,
                        fmt::format("{}<{}, E>", function, loop_of(product))});
  }

  void bind_inputs(Launch& launch, HopperInputs& in, const Product& product) const {
    const auto [a_rows, b_rows] = box_rows(product);
    const auto bind = [&](Input& maps, const Matrix& input, std::int64_t parts,
                          std::int64_t part_rows, int lines) {
      const bool k_major = is_k_major(input, product);
      const auto bind_map = [&](tile::TensorMap& map, int box_lines) {
        launch.bind_tensor_map(
            map, input.slot,
            map_of(product, input, parts * part_rows, product.k, k_major, box_lines));
      };
      if (!k_major || part_rows >= lines) bind_map(maps.whole, lines);
      if (k_major && part_rows % lines != 0) {
        bind_map(maps.edge, static_cast<int>(part_rows % lines));
      }
      const std::size_t axes = product.batch.size();
      for (std::size_t axis = 0; axis < tiled_batch_axes; ++axis) {
        maps.batch_steps[axis] = axis < axes && input.batch_strides[axes - 1 - axis] != 0 ? 1 : 0;
      }
    };
    bind(in.a, product.a, 1, product.m, a_rows);
    bind(in.b, product.b, product.epilogue.accumulators, product.n, b_rows);

    bind_scales(launch, in.a_scales, in.b_scales, product);

    in.grid =
        tile_grid(product, design_.tile_m * cluster_.m, design_.tile_n * cluster_.n, group_rows);
    in.constant_b = product.epilogue.constant_b;
    if (in.grid.tiles_m == 1 && product.batch.empty()) in.b.mode = LoadMode::once;
    if (cluster_.n > 1) in.a.mode = LoadMode::multicast;
    if (cluster_.m > 1) in.b.mode = LoadMode::multicast;
    in.cluster_m = static_cast<tile::u8>(cluster_.m);
    in.cluster_n = static_cast<tile::u8>(cluster_.n);
    in.cluster_k = static_cast<tile::u8>(cluster_.k);
    launch.cluster.x = static_cast<std::uint32_t>(cluster_.blocks());
    launch.waits_for_predecessor = true;
  }

 private:
  static KernelMetadata describe_design(const Op& op, std::string_view family, const Design& design,
                                        const Cluster& cluster) {
    std::string name = fmt::format("{}_{}x{}", family, design.tile_m, design.tile_n);
    if (cluster.blocks() > 1) {
      name += fmt::format("_{}{}", cluster.k > 1 ? 'k' : "nm"[cluster.m - 1], cluster.blocks());
    }
    KernelMetadata metadata = tiled_metadata(op, std::move(name), hopper, design);
    metadata.design.insert(
        metadata.design.end(),
        {{"cluster_m", cluster.m}, {"cluster_n", cluster.n}, {"cluster_k", cluster.k}});
    metadata.batch_invariant = cluster.k == 1;
    return metadata;
  }

  [[nodiscard]] std::string loop_of(const Product& product) const {
    const auto [a_rows, b_rows] = box_rows(product);
    if (!product.is_scaled()) {
      return fmt::format("HopperLoop<T, {}, {}, {}, {}, {}>", to_source(design_),
                         is_k_major(product.a, product), a_rows, is_k_major(product.b, product),
                         b_rows);
    }
    const auto [a, b] = scale_forms(product, design_);
    return fmt::format("ScaledLoop<{}, {}, {}, ScaleForm{{{}, {}}}, ScaleForm{{{}, {}}}>",
                       to_source(design(product)), a_rows, b_rows, a.run, a.each_step, b.run,
                       b.each_step);
  }

  /// A box that is not k-major is always one line wide and 64 lines deep.
  [[nodiscard]] std::pair<int, int> box_rows(const Product& product) const {
    const auto [a_boxes, b_boxes] = box_counts(product);
    return {is_k_major(product.a, product) ? design_.tile_m / a_boxes : tile::tile_depth,
            is_k_major(product.b, product) ? design_.tile_n / b_boxes : tile::tile_depth};
  }

  std::string_view family_;
  Design design_;
  Cluster cluster_;
};

class StreamKernel final : public HopperKernel {
 public:
  StreamKernel(const Op& op, const Design& design, int split)
      : HopperKernel(op, "stream", design, {.k = split}) {}

  [[nodiscard]] double estimate(const Problem& problem, const Target& target) const override {
    return streaming_microseconds(Product(problem), design(), cluster(), target);
  }

  [[nodiscard]] KernelSource source(const Problem& problem,
                                    const Target& /*target*/) const override {
    return source_of(
        problem, "stream.cuh",
        fmt::format("{}, {}", design(Product(problem)).stream_threads(), blocks_per_sm(design())),
        "StreamParameters", "multiply_streaming");
  }

  void describe(const Problem& problem, const Target& /*target*/,
                LaunchList& launches) const override {
    const Product product(problem);
    Launch& launch = launches.emplace_back();
    auto& p = launch.parameters<StreamParameters<max_views>>();
    bind_inputs(launch, p.inputs, product);
    bind_epilogue(launch, p.views, product);
    launch.grid.x = p.inputs.grid.count * launch.cluster.x;
    launch.block.x = static_cast<std::uint32_t>(design(product).stream_threads());
    launch.shared_bytes = static_cast<std::size_t>(design(product).stream_bytes());
  }

 private:
  [[nodiscard]] std::pair<int, int> box_counts(const Product& product) const override {
    return {1, product.epilogue.accumulators};
  }

  Status accepts(const Problem& problem, const Target& /*target*/) const override {
    return accepts_product(problem, Product(problem));
  }
};

class PersistentKernel final : public HopperKernel {
 public:
  PersistentKernel(const Op& op, const Design& design, const Cluster& cluster)
      : HopperKernel(op, "persistent", design, cluster) {}

  [[nodiscard]] double estimate(const Problem& problem, const Target& target) const override {
    return persistent_microseconds(Product(problem), design(), cluster(), target);
  }

  [[nodiscard]] KernelSource source(const Problem& problem,
                                    const Target& /*target*/) const override {
    return source_of(problem, "persistent.cuh", fmt::format("{}, 1", design().persistent_threads()),
                     "PersistentParameters", "multiply_persistent");
  }

  void describe(const Problem& problem, const Target& target, LaunchList& launches) const override {
    const Product product(problem);
    Launch& launch = launches.emplace_back();
    auto& p = launch.parameters<PersistentParameters<max_views>>();
    bind_inputs(launch, p.inputs, product);
    bind_epilogue(launch, p.views, product);
    if (stores_by_boxes(has_packed_results(problem, product), size_of(product.results[0].dtype),
                        design().tile_n / product.epilogue.accumulators)) {
      tile::TensorMap* map = p.results;
      for (const Matrix& result : product.results) {
        launch.bind_tensor_map(*map++, result.slot,
                               map_of(product, result, product.m, product.n, true, 16));
      }
    }
    // A cluster that splits k makes only one tile.
    const u32 tiles = p.inputs.grid.count;
    const auto resident = static_cast<u32>(target.sm_count / cluster().blocks());
    launch.grid.x = (cluster().k > 1 ? tiles : std::min(tiles, resident)) * launch.cluster.x;
    launch.block.x = static_cast<std::uint32_t>(design().persistent_threads());
    launch.shared_bytes = static_cast<std::size_t>(design(product).persistent_bytes());
  }

 private:
  // Halves, so that each block of a cluster can load one.
  [[nodiscard]] std::pair<int, int> box_counts(const Product& /*product*/) const override {
    return {2, 2};
  }

  Status accepts(const Problem& problem, const Target& target) const override {
    const Product product(problem);
    if (target.sm_count < cluster().blocks()) {
      return decline("its cluster needs {} SMs, and sm_limit is {}", cluster().blocks(),
                     target.sm_count);
    }
    if (design(product).boxes_per_warp() < 1)
      return decline("the scales need more shared memory than it has left");
    if (design().tile_m > 128 && design().tile_n > 128 && product.results.size() > 1)
      return decline("its sums leave registers for only one result");
    return accepts_product(problem, product);
  }
};

}  // namespace

void provide_hopper_kernels(const Op& op, const Target& /*target*/, KernelList& kernels) {
  using Designs = std::span<const Design>;
  const bool float8 = takes_float8(op);
  for (const Design& design : float8 ? Designs(float8_stream_designs) : stream_designs) {
    for (const int split : {1, 2, 3, 4, 8}) {
      kernels.push_back(std::make_unique<StreamKernel>(op, design, split));
    }
  }
  for (const Design& design : float8 ? Designs(float8_persistent_designs) : persistent_designs) {
    for (const Cluster cluster : {Cluster{}, Cluster{.m = 2}, Cluster{.n = 2}, Cluster{.k = 2},
                                  Cluster{.k = 3}, Cluster{.k = 4}}) {
      kernels.push_back(std::make_unique<PersistentKernel>(op, design, cluster));
    }
  }
}

}  // namespace opkiln::matmul
