// The host side of the tuned CUDA norm: which calls it takes, its source and its launch.
#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "cuda/general.hpp"
#include "cuda/instantiate.hpp"
#include "ops/norm/arithmetic.cuh"
#include "ops/norm/norm.hpp"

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

class RowsKernel final : public CudaKernel {
 public:
  /// `thread_chunks` is the most chunks that a thread should hold.
  RowsKernel(const Op& op, int thread_chunks)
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
    const bool overlaps =
        row_count(x) * split_of(x).segments * row_threads <= std::int64_t{1024} * target.sm_count;
    // Latency comes from a thread's own chunks and from summing across warps; past eight warps
    // that takes a second barrier, and too few rows share an SM to hide it.
    const int warps = tile::ceil_div(row_threads, tile::warp_size);
    const double latency =
        ((op_.has_scales ? 0.08 : 0.04) * thread_chunks_) + (overlaps ? 0.025 * warps : 0.8);
    return 0.7 + latency + (moving * (warps > 8 ? 1.15 : 1));
  }

  [[nodiscard]] KernelSource source(const Problem& problem,
                                    const Target& /*target*/) const override {
    const CallView call(problem);
    const auto [row_threads, block_rows] = block_for(split_of(*call.x));
    const int threads = row_threads * block_rows;
    return cuda::instantiate(
        "ops/norm/rows.cuh",
        {{.name =
              cuda::entry_name(metadata().op, metadata().name, {call.x->dtype}, {{"n", call.n}}),
          .function =
              cuda::templated("normalize_rows", call.x->dtype, call.weight.tensor, call.bias.tensor,
                              call.centered, call.has_residual, call.has_scales ? call.block[1] : 0,
                              call.n, row_threads, block_rows),
          .parameters = cuda::templated("Parameters", call.has_scales),
          .threads = threads,
          // Unless told that one is enough, ptxas may spill to fit two large blocks on an SM.
          .resident_blocks = threads > 512 ? 1 : 0}});
  }

  void describe(const Problem& problem, const Target& /*target*/,
                LaunchList& launches) const override {
    op_.has_scales ? add_launch<true>(problem, launches) : add_launch<false>(problem, launches);
  }

 private:
  struct Block {
    int row_threads;
    int rows;
  };

  [[nodiscard]] Block block_for(const RowSplit& split) const {
    const int chunks = split.segment_chunks;
    int threads = tile::ceil_power_of_two(tile::ceil_div(chunks, thread_chunks_));
    // Four neighbours cover 64 contiguous bytes, the least that DRAM serves well.
    threads = std::clamp(threads, std::min(4, tile::ceil_power_of_two(chunks)), 1024);
    // At least a warp for a row, so that the 128 elements of a scale block lie in adjacent lanes.
    if (op_.has_scales) threads = std::max(threads, tile::warp_size);
    threads = std::min(threads, static_cast<int>(round_up(chunks, tile::warp_size)));
    return {threads, split.segments > 1 ? 1 : std::max(least_block_threads / threads, 1)};
  }

  template <bool quantizes>
  void add_launch(const Problem& problem, LaunchList& launches) const {
    const Tensor& x = problem.tensor(op_.x.slot);
    const std::int64_t rows = row_count(x);
    const RowSplit split = split_of(x);
    const auto [row_threads, block_rows] = block_for(split);
    Launch& launch = cuda::add_launch(launches, ceil_div(rows, block_rows) * split.segments,
                                      row_threads * block_rows, static_cast<int>(split.segments));
    auto& p = launch.parameters<Parameters<quantizes>>();
    const auto bind = [&](auto*& pointer, TensorArgument tensor) {
      if (tensor.slot != no_slot) launch.bind_pointer(pointer, tensor.slot);
    };
    bind(p.x, op_.x);
    bind(p.residual, op_.residual);
    bind(p.weight, op_.weight);
    bind(p.bias, op_.bias);
    bind(p.y, op_.y);
    bind(p.sum, op_.sum);
    launch.bind_number(p.eps, op_.eps.slot);
    if (op_.has_weight_offset) launch.bind_number(p.weight_offset, op_.weight_offset.slot);
    p.rows = static_cast<tile::u32>(rows);
    p.releases_early = rows * split.chunks * chunk_bytes <= tiny_bytes;
    p.axes = row_axes_of<tile::u32, quantizes>(problem, op_);
    if constexpr (quantizes) {
      bind(p.scales, op_.scales);
      p.scale_stride = problem.tensor(op_.scales.slot).stride(-1);
    }
  }

  Status accepts(const Problem& problem, const Target& target) const override {
    const Tensor& x = problem.tensor(op_.x.slot);
    const RowSplit split = split_of(x);
    const int most = target.supports_clusters() && !op_.has_scales ? max_cluster_blocks : 1;
    if (split.segments > most) {
      return decline("x has rows of {} elements, needs at most {} KiB a row on {}", x.size(-1),
                     most * max_segment_chunks * chunk_bytes / 1024, to_string(target));
    }
    // For narrow rows, 8 chunks a thread gain nothing and would be one more kernel to compile.
    if (thread_chunks_ > 4 && split.segment_chunks <= 1024) {
      return decline("x has rows of {} elements, needs more than 16 KiB a row", x.size(-1));
    }
    const std::int64_t most_rows = cuda::max_grid / split.segments;
    if (row_count(x) <= most_rows) return {};
    return decline("x has {} rows, needs at most {}", row_count(x), most_rows);
  }

  CallView op_;
  int thread_chunks_;
};

}  // namespace

void provide_cuda_kernels(const Op& op, const Target& /*target*/, KernelList& kernels) {
  for (const int thread_chunks : {1, 2, 4, 8}) {
    kernels.push_back(std::make_unique<RowsKernel>(op, thread_chunks));
  }
}

}  // namespace opkiln::norm
