// The host side of the CUDA kernels: which calls each takes, its source and its launch.
//
// Only the expression and the dtypes are compiled in. Which operands broadcast changes with the
// sizes, even within one plan, so the launch carries it.
#include <bit>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "core/strided_axes.hpp"
#include "cuda/general.hpp"
#include "cuda/instantiate.hpp"
#include "ops/elementwise/elementwise.hpp"
#include "ops/elementwise/parameters.cuh"

namespace opkiln::elementwise {
namespace {

static_assert(many_tensors == Layout::max_tensors && max_numbers == max_operands);

int capacity_for(const Layout& layout) {
  return layout.slots.size() <= few_tensors ? few_tensors : many_tensors;
}

/// `function` is a member of Kernels.
KernelSource source_of(const Problem& problem, const KernelMetadata& metadata, int chunk_bytes,
                       const std::string& function) {
  const Layout layout(problem);
  const DType dtype = problem.results()[0].dtype;
  std::string types(cuda::device_type(dtype));
  for (std::size_t t = 0; t < layout.operands.size(); ++t) {
    types += ", " + cuda::templated("TensorOperand", t, layout.operands[t],
                                    problem.tensor(layout.slots[t]).dtype);
  }
  return cuda::instantiate(
      "ops/elementwise/kernels.cuh",
      {{.name = cuda::entry_name(metadata.op, metadata.name, {dtype}),
        .function = cuda::templated("Kernels", "Expression", chunk_bytes, types) + "::" + function,
        .parameters = cuda::templated("Parameters", capacity_for(layout)),
        .threads = block_threads}},
      emit_device_code(expression_of(problem), "Expression"));
}

/// An item is `width` neighbouring elements.
template <int capacity>
void fill_parameters(Launch& launch, const Call& call, Layout& layout, int width) {
  auto& p = launch.parameters<Parameters<capacity>>();
  p.items = layout.count / width;
  p.tail = static_cast<int>(layout.count % width);
  // A single axis keeps its extent: dividing it down to 1 would drop the strides the tail needs.
  if (layout.shape.size() > 1) layout.shape.back() /= width;
  for (std::size_t t = 0; t < layout.slots.size(); ++t) {
    launch.bind_pointer(p.tensors[t], layout.slots[t], layout.displacements[t]);
    if (layout.strides[t].back() == 0) p.repeated |= 1U << t;
    if (std::ranges::count(layout.strides[t], 0) == 0) p.streamed |= 1U << t;
    layout.strides[t].back() *= width;
  }
  if (p.items <= max_narrow_items) {
    p.narrow = strided_axes<decltype(p.narrow)>(layout.shape, std::span(layout.strides));
  } else {
    p.wide = strided_axes<decltype(p.wide)>(layout.shape, std::span(layout.strides));
  }
  for (std::size_t operand = 0; operand < call.operand_names.size(); ++operand) {
    const Slot slot = call.operand_slot(operand);
    if (call.find_tensor(slot) == nullptr) launch.bind_number(p.numbers[operand], slot);
  }
}

void add_launch(LaunchList& launches, const Problem& problem, int width, std::int64_t blocks) {
  Layout layout(problem);
  const auto fill = capacity_for(layout) == few_tensors ? fill_parameters<few_tensors>
                                                        : fill_parameters<many_tensors>;
  fill(cuda::add_launch(launches, blocks, block_threads), problem.call(), layout, width);
}

class ChunksKernel final : public CudaKernel {
 public:
  ChunksKernel(const Op& op, const char* name, int chunk_bytes, int thread_chunks)
      : CudaKernel({.name = fmt::format("{}_x{}", name, thread_chunks),
                    .op = op.name,
                    .targets = {Backend::cuda, oldest_architecture},
                    .design = {{"block_threads", block_threads}, {"thread_chunks", thread_chunks}},
                    .batch_invariant = true}),
        chunk_bytes_(chunk_bytes),
        thread_chunks_(thread_chunks) {}

  /// Two chunks a thread saturate memory. Preferring that at every size saves compiling others.
  [[nodiscard]] double estimate(const Problem& problem, const Target& target) const override {
    return (chunk_bytes_ < full_chunk_bytes ? 1.5 : 1) + (0.05 * std::abs(thread_chunks_ - 2)) +
           (roofline(problem).bytes / (2.3e4 * target.sm_count));
  }

  [[nodiscard]] KernelSource source(const Problem& problem,
                                    const Target& /*target*/) const override {
    return source_of(problem, metadata(), chunk_bytes_,
                     cuda::templated("map_chunks", thread_chunks_));
  }

  void describe(const Problem& problem, const Target& /*target*/,
                LaunchList& launches) const override {
    const int width = width_of(problem);
    const int block_elements = block_threads * thread_chunks_ * width;
    add_launch(launches, problem, width, ceil_div(problem.results()[0].numel(), block_elements));
  }

 private:
  /// The most chunks that a thread holds over all tensors. More would cost too many registers.
  static constexpr std::size_t max_held_chunks = many_tensors;

  [[nodiscard]] int width_of(const Problem& problem) const {
    return chunk_bytes_ / size_of(problem.results()[0].dtype);
  }

  Status accepts(const Problem& problem, const Target& /*target*/) const override {
    const Layout layout(problem);
    const int width = width_of(problem);
    if (layout.slots.size() > max_held_chunks / thread_chunks_) {
      return decline("the call has {} tensors, needs at most {}", layout.slots.size(),
                     max_held_chunks / thread_chunks_);
    }
    if (layout.count / width > max_narrow_items) {
      return decline("out has {} elements, needs at most {}", layout.count,
                     max_narrow_items * width);
    }
    if (layout.shape.size() > 1 && layout.shape.back() % width != 0) {
      return decline("the tensors run evenly for {} elements, needs a multiple of {}",
                     layout.shape.back(), width);
    }
    for (std::size_t t = 0; t < layout.slots.size(); ++t) {
      if (Status status = accepts_tensor(problem, layout, t); !status) return status;
    }
    return {};
  }

  Status accepts_tensor(const Problem& problem, const Layout& layout, std::size_t tensor) const {
    const Slot slot = layout.slots[tensor];
    const Extents& strides = layout.strides[tensor];
    if (strides.back() == 0) return {};
    if (strides.back() != 1) {
      return decline("{} has an innermost stride of {}, needs 1 or 0",
                     problem.call().slot_name(slot), strides.back());
    }
    Tensor rows = problem.tensor(slot);
    rows.strides = strides;
    rows.shape = layout.shape;
    const auto start = static_cast<std::uint64_t>(layout.displacements[tensor] | rows.alignment());
    rows.fake_alignment = static_cast<std::uint8_t>(1U << std::countr_zero(start));
    const int needed = std::min(full_chunk_bytes, width_of(problem) * size_of(rows.dtype));
    if (rows.row_alignment() >= needed) return {};
    return decline("{} has rows aligned to {} bytes, needs {}", problem.call().slot_name(slot),
                   rows.row_alignment(), needed);
  }

  int chunk_bytes_;
  int thread_chunks_;
};

class GeneralKernel final : public CudaKernel {
 public:
  explicit GeneralKernel(const Op& op) : CudaKernel(cuda::general_metadata(op, block_threads)) {}

  [[nodiscard]] double estimate(const Problem& problem, const Target& target) const override {
    return 2 + (roofline(problem).bytes / (6e3 * target.sm_count));
  }

  [[nodiscard]] KernelSource source(const Problem& problem,
                                    const Target& /*target*/) const override {
    return source_of(problem, metadata(), full_chunk_bytes, "map_elements");
  }

  void describe(const Problem& problem, const Target& target, LaunchList& launches) const override {
    // Enough blocks to even out the SMs' finishing times. A grid-stride loop covers the rest.
    constexpr std::int64_t blocks_per_sm = 64;
    add_launch(launches, problem, 1,
               std::min(ceil_div(problem.results()[0].numel(), block_threads),
                        blocks_per_sm * target.sm_count));
  }
};

}  // namespace

void provide_cuda_kernels(const Op& op, const Target& /*target*/, KernelList& kernels) {
  for (const int count : {1, 2, 4}) {
    kernels.push_back(std::make_unique<ChunksKernel>(op, "cuda_chunks", full_chunk_bytes, count));
  }
  kernels.push_back(
      std::make_unique<ChunksKernel>(op, "cuda_half_chunks", full_chunk_bytes / 2, 2));
  kernels.push_back(std::make_unique<GeneralKernel>(op));
}

}  // namespace opkiln::elementwise
