// The host side of the CUDA top_k: which calls each kernel takes, its source and its launch.
#include <cmath>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "core/strided_axes.hpp"
#include "cuda/general.hpp"
#include "cuda/instantiate.hpp"
#include "ops/top_k/cuda/parameters.cuh"
#include "ops/top_k/declared.hpp"

namespace opkiln::top_k {
namespace {

constexpr int most_threads = 1024;
constexpr int vector_bytes = 16;

/// What a sample of a row says about a bound. Counts of samples vary as Poisson's do.
struct Sampling {
  Sampling(const CallView& call, int threads) {
    const double spacing =
        static_cast<double>(std::max(call.n, call.k)) / (thread_samples * threads);
    const double expected = static_cast<double>(call.k) / spacing;
    const double room = thread_candidates * threads / spacing;
    const double least = expected + (3.5 * std::sqrt(expected)) + 3;
    // Neighbours that are alike make the counts vary more, so spare room goes to a wider margin.
    rank = std::ceil(std::max(least, std::min(2 * expected, std::sqrt(expected * room))));
    fits = (1.125 * rank) + 1 + (3.5 * std::sqrt(rank)) <= room;
  }

  double rank;  ///< Among the samples, of one that k elements of the row almost surely reach.
  bool fits;    ///< Whether all that reach it almost surely find room.
};

void bind(Launch& launch, Indices& indices, const TensorArgument& given) {
  if (!given) return;
  indices.bytes = size_of(given->dtype);
  launch.bind_pointer(indices.data, given.slot);
}

/// A cluster of `blocks` for each row.
Launch& add_row_launch(LaunchList& launches, const CallView& call, int threads, int blocks) {
  Launch& launch =
      cuda::add_launch(launches, std::min(call.rows * blocks, cuda::max_grid), threads, blocks);
  launch.grid.y = static_cast<std::uint32_t>(ceil_div(call.rows * blocks, cuda::max_grid));
  const Extents shape = leading(call.x->shape);
  // An absent tensor borrows strides that keep no axes from merging.
  const auto row_strides = [&](const TensorArgument& given) {
    return given ? given->strides : leading(call.x->strides);
  };
  auto& p = launch.parameters<Parameters>();
  p = {.page_size = tile::Divisor::of(call.page_size),
       .rows = call.rows,
       .n = static_cast<u32>(call.n),
       .k = static_cast<u32>(call.k),
       .sample_rank = static_cast<u32>(Sampling(call, threads).rank),
       .blocks = static_cast<u32>(blocks),
       .column_strides = {call.x->stride(-1), call.values->stride(-1), call.ids->stride(-1)},
       .axes = strided_axes<decltype(p.axes)>(
           shape, std::array{leading(call.x->strides), leading(call.values->strides),
                             leading(call.ids->strides), row_strides(call.lengths),
                             row_strides(call.sequences)})};
  for (int axis = 0; call.page_table && axis < 2; ++axis) {
    p.table_shape[axis] = call.page_table->size(axis);
    p.table_strides[axis] = call.page_table->stride(axis);
  }
  launch.bind_pointer(p.x, call.x.slot);
  launch.bind_pointer(p.values, call.values.slot);
  launch.bind_pointer(p.ids, call.ids.slot);
  bind(launch, p.lengths, call.lengths);
  bind(launch, p.sequences, call.sequences);
  bind(launch, p.page_table, call.page_table);
  return launch;
}

int resident_blocks(const Target& target, int threads) {
  return target.sm_count * (most_threads / threads);
}

/// A few long rows spread over clusters, while each block has `least_share` elements and all run at
/// once.
int row_blocks(const CallView& call, const Target& target, int threads, int least_share) {
  int blocks = 1;
  while (target.supports_clusters() && blocks < most_row_blocks &&
         call.n >= std::int64_t{2} * blocks * least_share) {
    // A cluster lies within one GPC, so those of more than two blocks leave some SMs over.
    const int room = resident_blocks(target, threads) * (blocks > 1 ? 7 : 8) / 8;
    if (call.rows * 2 * blocks > room) break;
    blocks *= 2;
  }
  return blocks;
}

class SelectKernel final : public CudaKernel {
 public:
  SelectKernel(const Op& op, int threads, bool is_general)
      : CudaKernel(metadata_of(op, threads, is_general)), threads_(threads) {}

  [[nodiscard]] double estimate(const Problem& problem, const Target& target) const override {
    const CallView call(problem);
    const int blocks = blocks_for(call, target);
    const std::int64_t waves = ceil_div(call.rows * blocks, resident_blocks(target, threads_));
    // A thread's loads take about a microsecond for each 64 bytes, if memory keeps up.
    const double bytes = static_cast<double>(call.n) * size_of(call.x->dtype);
    const double streaming =
        std::max(static_cast<double>(waves) * bytes / (64.0 * threads_ * blocks),
                 roofline(problem).bytes / (2.3e4 * target.sm_count));
    const double ranking = (call.n <= capacity() ? 2 : 4) + (1e-3 * threads_) + (0.3 * blocks) +
                           (0.5 * static_cast<double>(call.k) / threads_) + (call.sorted ? 0 : 8);
    return (streaming + (static_cast<double>(waves) * ranking)) * (metadata().is_general() ? 2 : 1);
  }

  [[nodiscard]] KernelSource source(const Problem& problem,
                                    const Target& /*target*/) const override {
    const CallView call(problem);
    const DType dtype = call.x->dtype;
    const int width = takes_vectors(problem) ? vector_bytes / size_of(dtype) : 1;
    return cuda::instantiate(
        "ops/top_k/cuda/select.cuh",
        {{cuda::entry_name(metadata().op, metadata().name, {dtype}),
          cuda::templated("select", dtype, threads_, width, !is_contiguous(problem), call.sorted),
          "Parameters", threads_, most_threads / threads_}});
  }

  [[nodiscard]] Assumptions assumptions(const Problem& problem,
                                        const Target& /*target*/) const override {
    return {.needed = (takes_vectors(problem) ? 1U : 0U) | (is_contiguous(problem) ? 2U : 0U)};
  }

  void describe(const Problem& problem, const Target& target, LaunchList& launches) const override {
    const CallView call(problem);
    add_row_launch(launches, call, threads_, blocks_for(call, target)).shared_bytes =
        static_cast<std::size_t>(shared_bytes(threads_));
  }

 private:
  static KernelMetadata metadata_of(const Op& op, int threads, bool is_general) {
    KernelMetadata metadata = cuda::general_metadata(op, threads);
    if (!is_general) metadata.name = fmt::format("cuda_select_t{}", threads);
    return metadata;
  }

  /// Each thread keeps several rounds of loads.
  [[nodiscard]] int blocks_for(const CallView& call, const Target& target) const {
    return row_blocks(call, target, threads_, 8 * threads_);
  }
  [[nodiscard]] int capacity() const { return thread_candidates * threads_; }

  [[nodiscard]] bool is_contiguous(const Problem& problem) const {
    return !metadata().is_general() && CallView(problem).x->stride(-1) == 1;
  }

  [[nodiscard]] bool takes_vectors(const Problem& problem) const {
    const Tensor& x = *CallView(problem).x;
    return is_contiguous(problem) && x.row_alignment() >= vector_bytes &&
           x.size(-1) * size_of(x.dtype) % vector_bytes == 0;
  }

  Status accepts(const Problem& problem, const Target& /*target*/) const override {
    const CallView call(problem);
    if (threads_ == most_threads || call.n <= capacity() || Sampling(call, threads_).fits)
      return {};
    return decline("k is {} of {} elements, too many for {} candidates", call.k, call.n,
                   capacity());
  }

  int threads_;
};

class RadixKernel final : public CudaKernel {
 public:
  RadixKernel(const Op& op, int threads)
      : CudaKernel({.name = fmt::format("cuda_radix_t{}", threads),
                    .op = op.name,
                    .targets = {Backend::cuda, oldest_architecture},
                    .design = {{"block_threads", threads}},
                    .needs = {{.slot = CallView(op).x.slot,
                               .contiguous_rows = true,
                               .row_alignment = vector_bytes,
                               .row_multiple = vector_bytes}},
                    .batch_invariant = true}),
        threads_(threads) {}

  [[nodiscard]] double estimate(const Problem& problem, const Target& target) const override {
    const CallView call(problem);
    const int blocks = blocks_for(call, target);
    const std::int64_t waves = ceil_div(call.rows * blocks, resident_blocks(target, threads_));
    // With PDL, blocks fill up the SMs that are free first.
    const std::int64_t sm_blocks = std::min(waves * (most_threads / threads_), call.rows);
    // The lengths of a decode step seldom fill their rows.
    const std::int64_t elements =
        sm_blocks * call.n / blocks / (call.lengths && waves == 1 ? 2 : 1);
    return (4.5 * static_cast<double>(waves)) + (static_cast<double>(elements) / 2.5e3);
  }

  [[nodiscard]] KernelSource source(const Problem& problem,
                                    const Target& /*target*/) const override {
    const DType dtype = CallView(problem).x->dtype;
    return cuda::instantiate("ops/top_k/cuda/radix.cuh",
                             {{cuda::entry_name(metadata().op, metadata().name, {dtype}),
                               cuda::templated("radix_select", dtype, threads_), "Parameters",
                               threads_, most_threads / threads_}});
  }

  void describe(const Problem& problem, const Target& target, LaunchList& launches) const override {
    const CallView call(problem);
    add_row_launch(launches, call, threads_, blocks_for(call, target));
  }

 private:
  [[nodiscard]] int blocks_for(const CallView& call, const Target& target) const {
    return row_blocks(call, target, threads_, 4096);
  }

  Status accepts(const Problem& problem, const Target& /*target*/) const override {
    return CallView(problem).sorted ? decline("it does not sort, and needs sorted=false")
                                    : Status();
  }

  int threads_;
};

}  // namespace

void provide_cuda_kernels(const Op& op, const Target& /*target*/, KernelList& kernels) {
  for (const int threads : {32, 128, 256, 512, most_threads}) {
    kernels.push_back(std::make_unique<SelectKernel>(op, threads, false));
  }
  for (const int threads : {most_threads, 512, 256}) {
    kernels.push_back(std::make_unique<RadixKernel>(op, threads));
  }
  kernels.push_back(std::make_unique<SelectKernel>(op, most_threads, true));
}

}  // namespace opkiln::top_k
