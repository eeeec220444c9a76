// The host side of the tuned CUDA norms. Those that end in fp8 have a kernel of their own, and the
// others run their expression on the kernels of rowwise.
#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "cuda/general.hpp"
#include "cuda/instantiate.hpp"
#include "ops/norm/arithmetic.cuh"
#include "ops/norm/norm.hpp"
#include "ops/rowwise/cuda/kernels.hpp"

namespace opkiln::norm {
namespace {

constexpr int max_cluster_blocks = 8;
constexpr int least_block_threads = 128;
/// Up to this size of x, a kernel lets the next one launch before its own PDL wait.
constexpr std::int64_t tiny_bytes = 256 << 10;

RowSplit split_of(const Tensor& x) { return RowSplit::of(x.size(-1), size_of(x.dtype)); }

std::vector<OperandNeed> needs_of(const CallView& op) {
  std::vector<OperandNeed> needs;
  for (const TensorArgument& tensor : {op.x, op.residual, op.y, op.sum, op.weight, op.bias}) {
    if (tensor.slot == no_slot) continue;
    const bool is_codes = op.has_scales && tensor.slot == op.y.slot;
    needs.push_back({.slot = tensor.slot,
                     .contiguous_rows = true,
                     .row_alignment = is_codes ? chunk_bytes / 2 : chunk_bytes,
                     .row_multiple = tensor.slot == op.x.slot ? chunk_bytes : 1});
  }
  return needs;
}

Status fits_segments(const Tensor& x, int most, const Target& target) {
  if (split_of(x).segments <= most) return {};
  return decline("x has rows of {} elements, needs at most {} KiB a row on {}", x.size(-1),
                 most * max_segment_chunks * chunk_bytes / 1024, to_string(target));
}

/// Takes only the rows that rowwise splits as RowSplit does, so that every kernel has the same
/// bits.
class ExpressionKernel final : public rowwise::HeldKernel {
 public:
  ExpressionKernel(const Op& op, int thread_chunks)
      : HeldKernel(op, thread_chunks, needs_of(CallView(op))), x_(CallView(op).x.slot) {}

 private:
  Status accepts(const Problem& problem, const Target& target) const override {
    const Status status = fits_segments(
        problem.tensor(x_), target.supports_clusters() ? max_cluster_blocks : 1, target);
    return status ? HeldKernel::accepts(problem, target) : status;
  }

  Slot x_;
};

class QuantizingKernel final : public CudaKernel {
 public:
  /// `thread_chunks` is the most chunks that a thread should hold.
  QuantizingKernel(const Op& op, int thread_chunks)
      : CudaKernel({.name = fmt::format("cuda_rows_x{}", thread_chunks),
                    .op = op.name,
                    .targets = {Backend::cuda, oldest_architecture},
                    .design = {{"thread_chunks", thread_chunks}},
                    .needs = needs_of(CallView(op)),
                    .batch_invariant = true}),
        op_(op),
        thread_chunks_(thread_chunks) {}

  [[nodiscard]] double estimate(const Problem& problem, const Target& target) const override {
    const Tensor& x = problem.tensor(op_.x.slot);
    const int row_threads = block_for(split_of(x)).row_threads;
    const double moving = roofline(problem).bytes / (2.3e4 * target.sm_count);
    // A kernel that leaves half the threads of the GPU free lets the next one prefetch beside it.
    const bool overlaps = row_count(x) * row_threads <= std::int64_t{1024} * target.sm_count;
    // Latency comes from a thread's own chunks and from summing across warps; past eight warps
    // that takes a second barrier, and too few rows share an SM to hide it.
    const int warps = tile::ceil_div(row_threads, tile::warp_size);
    const double latency = (0.08 * thread_chunks_) + (overlaps ? 0.025 * warps : 0.8);
    return 0.7 + latency + (moving * (warps > 8 ? 1.15 : 1));
  }

  [[nodiscard]] KernelSource source(const Problem& problem,
                                    const Target& /*target*/) const override {
    const CallView call(problem);
    const auto [row_threads, block_rows] = block_for(split_of(*call.x));
    const int threads = row_threads * block_rows;
    return cuda::instantiate(
        "ops/norm/quantizing.cuh",
        {{.name =
              cuda::entry_name(metadata().op, metadata().name, {call.x->dtype}, {{"n", call.n}}),
          .function =
              cuda::templated("normalize_rows", call.x->dtype, call.weight.tensor,
                              call.has_residual, call.block[1], call.n, row_threads, block_rows),
          .parameters = "Parameters",
          .threads = threads,
          // Unless told that one is enough, ptxas may spill to fit two large blocks on an SM.
          .resident_blocks = threads > 512 ? 1 : 0}});
  }

  void describe(const Problem& problem, const Target& /*target*/,
                LaunchList& launches) const override {
    const Tensor& x = problem.tensor(op_.x.slot);
    const std::int64_t rows = row_count(x);
    const RowSplit split = split_of(x);
    const auto [row_threads, block_rows] = block_for(split);
    Launch& launch =
        cuda::add_launch(launches, ceil_div(rows, block_rows), row_threads * block_rows);
    auto& p = launch.parameters<Parameters>();
    const auto bind = [&](auto*& pointer, TensorArgument tensor) {
      if (tensor.slot != no_slot) launch.bind_pointer(pointer, tensor.slot);
    };
    bind(p.x, op_.x);
    bind(p.residual, op_.residual);
    bind(p.weight, op_.weight);
    bind(p.codes, op_.y);
    bind(p.sum, op_.sum);
    launch.bind_number(p.eps, op_.eps.slot);
    launch.bind_number(p.weight_offset, op_.weight_offset.slot);
    p.rows = static_cast<tile::u32>(rows);
    p.releases_early = rows * split.chunks * chunk_bytes <= tiny_bytes;
    p.axes = row_axes_of<tile::u32>(problem, op_);
    bind(p.scales, op_.scales);
    p.scale_stride = problem.tensor(op_.scales.slot).stride(-1);
  }

 private:
  struct Block {
    int row_threads;
    int rows;
  };

  [[nodiscard]] Block block_for(const RowSplit& split) const {
    const int chunks = split.segment_chunks;
    // At least a warp for a row, so that the 128 elements of a scale block lie in adjacent lanes.
    const int threads =
        std::min(std::clamp(tile::ceil_power_of_two(tile::ceil_div(chunks, thread_chunks_)),
                            tile::warp_size, 1024),
                 static_cast<int>(round_up(chunks, tile::warp_size)));
    return {threads, std::max(least_block_threads / threads, 1)};
  }

  Status accepts(const Problem& problem, const Target& target) const override {
    const Tensor& x = problem.tensor(op_.x.slot);
    const RowSplit split = split_of(x);
    if (Status status = fits_segments(x, 1, target); !status) return status;
    // For narrow rows, 8 chunks a thread gain nothing and would be one more kernel to compile.
    if (thread_chunks_ > 4 && split.segment_chunks <= 1024) {
      return decline("x has rows of {} elements, needs more than 16 KiB a row", x.size(-1));
    }
    if (row_count(x) <= cuda::max_grid) return {};
    return decline("x has {} rows, needs at most {}", row_count(x), cuda::max_grid);
  }

  CallView op_;
  int thread_chunks_;
};

}  // namespace

void provide_cuda_kernels(const Op& op, const Target& /*target*/, KernelList& kernels) {
  for (const int thread_chunks : {1, 2, 4, 8}) {
    if (CallView(op).has_scales) {
      kernels.push_back(std::make_unique<QuantizingKernel>(op, thread_chunks));
    } else {
      kernels.push_back(std::make_unique<ExpressionKernel>(op, thread_chunks));
    }
  }
}

}  // namespace opkiln::norm
