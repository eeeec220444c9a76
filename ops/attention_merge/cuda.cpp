// The host side of the CUDA merges: which calls each kernel takes, its source and its launch.
#include <algorithm>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "cuda/entry_name.hpp"
#include "cuda/general.hpp"
#include "cuda/source.hpp"
#include "opkiln/cuda_kernel.hpp"
#include "ops/attention_merge/merge.hpp"
#include "ops/attention_merge/parameters.cuh"

namespace opkiln::attention_merge {
namespace {

using cuda::max_grid;

KernelSource instantiate(const KernelMetadata& metadata, const Problem& problem,
                         std::string_view divisor, std::string_view body,
                         std::int64_t fixed_width = 0) {
  const auto type = [&](Role role) { return cuda::device_type(problem.tensor(role).dtype); };
  const std::string entry = cuda::entry_name(metadata.op, metadata.name,
                                             {problem.tensor(out_a).dtype}, {{"d", fixed_width}});
  return {fmt::format("#include \"ops/attention_merge/kernels.cuh\"\n"
                      "using namespace opkiln::attention_merge;\n"
                      "using R = Row<{}, {}, {}>;\n"
                      "extern \"C\" __global__ void __launch_bounds__(block_threads)\n"
                      "{}(const __grid_constant__ Parameters<{}> p) {{ {}(p); }}\n",
                      type(out_a), type(lse_a), type(lse_b), entry, divisor, body),
          {entry}};
}

template <class Divisor>
void add_launch(const Problem& problem, int row_threads, LaunchList& launches) {
  const Rows rows(problem);
  Launch& launch = launches.emplace_back();
  launch.grid.x = static_cast<std::uint32_t>(
      std::min(ceil_div(rows.count, block_threads / row_threads), max_grid));
  launch.block.x = block_threads;
  launch.waits_for_predecessor = true;

  auto& p = launch.parameters<Parameters<Divisor>>();
  launch.bind_pointer(p.out_a, slots[out_a]);
  launch.bind_pointer(p.lse_a, slots[lse_a]);
  launch.bind_pointer(p.out_b, slots[out_b]);
  launch.bind_pointer(p.lse_b, slots[lse_b]);
  launch.bind_pointer(p.output, slots[output]);
  launch.bind_pointer(p.lse, slots[lse]);
  const auto strides = [&](std::size_t axis) {
    const auto of = [&](Role role) { return rows.strides[role][axis]; };
    return PerTensor{of(out_a), of(lse_a), of(out_b), of(lse_b), of(output), of(lse)};
  };
  p.rows = static_cast<decltype(p.rows)>(rows.count);
  p.outer_strides = strides(0);
  for (std::size_t axis = rows.shape.size(); axis-- > 1;) {
    p.inner_axes[p.inner_axis_count++] = {Divisor::of(rows.shape[axis]), strides(axis)};
  }
  const auto step = [&](Role role) { return problem.tensor(slots[role]).stride(-1); };
  p.width = rows.width;
  p.column_strides = {.out_a = step(out_a), .out_b = step(out_b), .output = step(output)};
}

class ChunksKernel final : public CudaKernel {
 public:
  /// `thread_chunks` is how many chunks of each side a thread holds, if a warp is enough for that.
  ChunksKernel(const Op& op, int thread_chunks)
      : CudaKernel(describe_design(op, thread_chunks)), thread_chunks_(thread_chunks) {}

  [[nodiscard]] double estimate(const Problem& problem, const Target& target) const override {
    // More chunks add latency, but spread the cost of a row's shares and keep more loads in flight.
    const double moving = roofline(problem).bytes / (2.3e4 * target.sm_count);
    return 1 + (0.1 * thread_chunks_) + (moving * (1 + (0.1 / thread_chunks_)));
  }

  [[nodiscard]] KernelSource source(const Problem& problem,
                                    const Target& /*target*/) const override {
    return instantiate(
        metadata(), problem, "tile::Divisor",
        fmt::format("merge_chunks<R, {}, {}>", chunks_of(problem), row_threads(problem)),
        problem.tensor(out_a).size(-1));
  }

  void describe(const Problem& problem, const Target& /*target*/,
                LaunchList& launches) const override {
    add_launch<tile::Divisor>(problem, row_threads(problem), launches);
  }

 private:
  static constexpr int most_chunks = 8 * tile::warp_size;

  static KernelMetadata describe_design(const Op& op, int thread_chunks) {
    KernelMetadata metadata{.name = fmt::format("cuda_chunks_x{}", thread_chunks),
                            .op = op.name,
                            .targets = {Backend::cuda, oldest_architecture},
                            .design = {{"thread_chunks", thread_chunks}},
                            .batch_invariant = true};
    for (const Role role : {out_a, out_b, output}) {
      metadata.needs.push_back({.slot = slots[role],
                                .contiguous_rows = true,
                                .row_alignment = chunk_bytes,
                                .row_multiple = chunk_bytes});
    }
    return metadata;
  }

  static std::int64_t chunks_of(const Problem& problem) {
    const Tensor& values = problem.tensor(out_a);
    return ceil_div(values.size(-1) * size_of(values.dtype), chunk_bytes);
  }

  [[nodiscard]] int row_threads(const Problem& problem) const {
    const auto wanted = static_cast<int>(ceil_div(chunks_of(problem), thread_chunks_));
    return std::min(tile::ceil_power_of_two(wanted), tile::warp_size);
  }

  Status accepts(const Problem& problem, const Target& /*target*/) const override {
    if (chunks_of(problem) == 0 || chunks_of(problem) > most_chunks) {
      return decline("out_a has rows of {} elements, needs {} to {} bytes a row",
                     problem.tensor(out_a).size(-1), chunk_bytes, most_chunks * chunk_bytes);
    }
    if (const std::int64_t rows = problem.tensor(lse_a).numel(); rows > max_grid) {
      return decline("out_a has {} rows, needs at most {}", rows, max_grid);
    }
    return {};
  }

  int thread_chunks_;
};

}  // namespace

void provide_cuda_kernels(const Op& op, const Target& /*target*/, KernelList& kernels) {
  for (const int thread_chunks : {1, 2}) {
    kernels.push_back(std::make_unique<ChunksKernel>(op, thread_chunks));
  }
}

}  // namespace opkiln::attention_merge
