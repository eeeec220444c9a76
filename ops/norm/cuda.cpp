// The host side of the CUDA norms: which calls each kernel takes, its source and its launch.
#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "cuda/source.hpp"
#include "opkiln/cuda_kernel.hpp"
#include "ops/norm/norm.hpp"
#include "ops/norm/parameters.cuh"

namespace opkiln::norm {
namespace {

constexpr int max_cluster_blocks = 8;
constexpr std::int64_t max_grid = 0x7fffffff;

RowCut cut_of(const Problem& problem) {
  const Tensor& x = problem.tensor(Roles().x);
  return RowCut::of(x.size(-1), size_of(x.dtype));
}

class NormKernel : public CudaKernel {
 public:
  NormKernel(const Op& op, KernelMetadata metadata)
      : CudaKernel(std::move(metadata)), roles_(roles_of(op)) {}

 protected:
  [[nodiscard]] const Roles& roles() const { return roles_; }

  [[nodiscard]] KernelSource instantiate(const Problem& problem, std::string_view header,
                                         std::string_view parameters, int threads,
                                         const std::string& body) const {
    const auto type = [&](Slot slot) {
      const Tensor* tensor = problem.call().find_tensor(slot);
      return tensor != nullptr ? cuda::device_type(tensor->dtype) : "void";
    };
    const std::string entry = fmt::format("opkiln_{}_{}", metadata().op, metadata().name);
    return {fmt::format("#include \"ops/norm/{}\"\n"
                        "using namespace opkiln::norm;\n"
                        "using F = Formula<{}, {}, {}, {}, {}>;\n"
                        "extern \"C\" __global__ void __launch_bounds__({})\n"
                        "{}(const __grid_constant__ {} p) {{ {}(p); }}\n",
                        header, type(roles_.x), type(roles_.weight), type(roles_.bias),
                        roles_.centered, roles_.adds(), threads, entry, parameters, body),
            {entry}};
  }

  /// Fills in what both kernels' parameters have.
  template <class Parameters, class MakeExtent>
  Parameters& start(Launch& launch, const Rows& rows, MakeExtent make_extent) const {
    launch.waits_for_predecessor = true;
    auto& p = launch.parameters<Parameters>();
    Operands& operands = p.operands;
    launch.bind_pointer(operands.x, roles_.x);
    launch.bind_pointer(operands.residual, roles_.residual);
    launch.bind_pointer(operands.weight, roles_.weight);
    launch.bind_pointer(operands.bias, roles_.bias);
    launch.bind_pointer(operands.y, roles_.y);
    launch.bind_pointer(operands.sum, roles_.sum);
    launch.bind_number(operands.eps, roles_.eps);
    if (roles_.weight_offset != no_slot) {
      launch.bind_number(operands.weight_offset, roles_.weight_offset);
    }
    const auto strides = [&](std::size_t axis) {
      return PerTensor{rows.strides[Rows::x][axis], rows.strides[Rows::residual][axis],
                       rows.strides[Rows::y][axis], rows.strides[Rows::sum][axis]};
    };
    p.rows = static_cast<decltype(p.rows)>(rows.count);
    p.outer_strides = strides(0);
    for (std::size_t axis = rows.shape.size(); axis-- > 1;) {
      p.inner_axes[p.inner_axis_count++] = {make_extent(rows.shape[axis]), strides(axis)};
    }
    return p;
  }

 private:
  Roles roles_;
};

struct RowsDesign {
  int thread_chunks;  ///< The most chunks that a thread should hold.
  int block_threads;  ///< The fewest threads of a block.
  int knobs;
};

class RowsKernel final : public NormKernel {
 public:
  RowsKernel(const Op& op, const std::string& name, RowsDesign design)
      : NormKernel(op, describe_design(op, name, design)), design_(design) {}

  [[nodiscard]] double estimate(const Problem& /*problem*/,
                                const Target& /*target*/) const override {
    return design_.thread_chunks == 2 ? 1 : 2;
  }

  [[nodiscard]] KernelSource source(const Problem& problem,
                                    const Target& /*target*/) const override {
    const auto [row_threads, block_rows] = block_for(cut_of(problem));
    return instantiate(
        problem, "rows.cuh", "RowsParameters", row_threads * block_rows,
        fmt::format("normalize_rows<F, {}, {}, {}, {}>", problem.tensor(roles().x).size(-1),
                    row_threads, block_rows, design_.knobs));
  }

  void describe(const Problem& problem, const Target& /*target*/,
                LaunchList& launches) const override {
    const Rows rows(problem, roles());
    const RowCut cut = cut_of(problem);
    const auto [row_threads, block_rows] = block_for(cut);
    Launch& launch = launches.emplace_back();
    launch.grid.x = static_cast<std::uint32_t>(ceil_div(rows.count, block_rows) * cut.segments);
    launch.block.x = static_cast<std::uint32_t>(row_threads * block_rows);
    launch.cluster.x = static_cast<std::uint32_t>(cut.segments);
    start<RowsParameters>(launch, rows, tile::Divisor::of);
  }

 private:
  struct Block {
    int row_threads;
    int rows;
  };

  static KernelMetadata describe_design(const Op& op, const std::string& name, RowsDesign design) {
    KernelMetadata metadata{.name = name,
                            .op = op.name,
                            .targets = {Backend::cuda, oldest_architecture},
                            .design = {{"thread_chunks", design.thread_chunks},
                                       {"block_threads", design.block_threads}},
                            .batch_invariant = true};
    const Roles roles = roles_of(op);
    for (const Slot slot :
         {roles.x, roles.residual, roles.y, roles.sum, roles.weight, roles.bias}) {
      if (slot == no_slot) continue;
      metadata.needs.push_back({.slot = slot,
                                .contiguous_rows = true,
                                .row_alignment = chunk_bytes,
                                .row_multiple = slot == roles.x ? chunk_bytes : 1});
    }
    return metadata;
  }

  [[nodiscard]] Block block_for(const RowCut& cut) const {
    int threads =
        tile::ceil_power_of_two(tile::ceil_div(cut.segment_chunks, design_.thread_chunks));
    // Four neighbours cover 64 contiguous bytes, the least that DRAM serves well.
    threads = std::clamp(threads, std::min(4, tile::ceil_power_of_two(cut.segment_chunks)), 1024);
    threads = std::min(threads, static_cast<int>(round_up(cut.segment_chunks, tile::warp_size)));
    return {threads, cut.segments > 1 ? 1 : std::max(design_.block_threads / threads, 1)};
  }

  Status accepts(const Problem& problem, const Target& target) const override {
    const std::int64_t segments = cut_of(problem).segments;
    const int most = target.supports_clusters() ? max_cluster_blocks : 1;
    if (segments > most) {
      return decline("x has rows of {} elements, needs at most {} KiB a row on {}",
                     problem.tensor(roles().x).size(-1),
                     most * max_segment_chunks * chunk_bytes / 1024, to_string(target));
    }
    if (problem.axis(rows_axis) > max_grid / segments) {
      return decline("x has {} rows, needs at most {}", problem.axis(rows_axis),
                     max_grid / segments);
    }
    return {};
  }

  RowsDesign design_;
};

class GeneralKernel final : public NormKernel {
 public:
  explicit GeneralKernel(const Op& op)
      : NormKernel(op, {.name = "cuda_general",
                        .op = op.name,
                        .targets = {Backend::cuda, oldest_architecture},
                        .design = {{"block_threads", general_block_threads}},
                        .batch_invariant = true}) {}

  [[nodiscard]] double estimate(const Problem& problem, const Target& /*target*/) const override {
    return 5 + (roofline(problem).bytes / 5e5);
  }

  [[nodiscard]] KernelSource source(const Problem& problem,
                                    const Target& /*target*/) const override {
    return instantiate(problem, "general.cuh", "GeneralParameters", general_block_threads,
                       fmt::format("normalize_any<F, {}>", row_threads(problem)));
  }

  void describe(const Problem& problem, const Target& /*target*/,
                LaunchList& launches) const override {
    const Rows rows(problem, roles());
    Launch& launch = launches.emplace_back();
    const std::int64_t blocks = ceil_div(rows.count, general_block_threads / row_threads(problem));
    launch.grid.x = static_cast<std::uint32_t>(std::min(blocks, max_grid));
    launch.block.x = general_block_threads;
    auto& p = start<GeneralParameters>(launch, rows, std::identity());
    const auto stride = [&](Slot slot) {
      const Tensor* tensor = problem.call().find_tensor(slot);
      return tensor != nullptr ? tensor->stride(-1) : 0;
    };
    p.width = rows.width;
    p.cut = cut_of(problem);
    p.column_strides = {stride(roles().x), stride(roles().residual), stride(roles().y),
                        stride(roles().sum)};
    p.weight_stride = stride(roles().weight);
    p.bias_stride = stride(roles().bias);
  }

 private:
  static int row_threads(const Problem& problem) {
    return std::min(tile::ceil_power_of_two(cut_of(problem).segment_chunks), general_block_threads);
  }
};

}  // namespace

void provide_cuda_kernels(const Op& op, const Target& /*target*/, KernelList& kernels) {
  if (std::getenv("OPKILN_EXPERIMENT")) {
    for (int v : {1, 2, 4, 8})
      for (int b : {32, 128, 256, 512})
        for (int k = 0; k < 32; ++k)
          kernels.push_back(std::make_unique<RowsKernel>(op, fmt::format("x_v{}_b{}_k{}", v, b, k),
                                                         RowsDesign{v, b, k}));
  }
  kernels.push_back(std::make_unique<RowsKernel>(op, "cuda_rows_few", RowsDesign{2, 128, 3}));
  kernels.push_back(std::make_unique<RowsKernel>(op, "cuda_rows_many", RowsDesign{4, 256, 0}));
  kernels.push_back(std::make_unique<GeneralKernel>(op));
}

}  // namespace opkiln::norm
