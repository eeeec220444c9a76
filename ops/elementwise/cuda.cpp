// The host side of the CUDA kernels: which calls each takes, its source and its launch.
//
// Only the expression and the dtypes are compiled in. Which operands broadcast changes with the
// sizes, even within one plan, so the launch carries it.
#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "core/strided_axes.hpp"
#include "core/text.hpp"
#include "cuda/general.hpp"
#include "cuda/instantiate.hpp"
#include "expression/emit.hpp"
#include "ops/elementwise/declared.hpp"
#include "ops/elementwise/operands.hpp"
#include "ops/elementwise/parameters.cuh"

namespace opkiln::elementwise {
namespace {

static_assert(many_tensors == Layout::max_streams && max_numbers == max_operands);

int capacity_for(const Layout& layout) {
  return layout.streams.size() <= few_tensors ? few_tensors : many_tensors;
}

/// `function` is a member of Kernels.
KernelSource source_of(const Problem& problem, const KernelMetadata& metadata, int width,
                       const std::string& function, int resident_blocks = 0) {
  const Layout layout = flat_layout(problem);
  std::vector<std::string> inputs;
  std::vector<std::string> results;
  for (std::size_t s = 0; const Layout::Stream& stream : layout.streams) {
    (s < layout.input_count ? inputs : results)
        .push_back(cuda::templated("Stream", s, stream.place,
                                   stream.is_index() ? "void" : cuda::device_type(stream.dtype)));
    ++s;
  }
  const std::string kernels =
      cuda::templated("Kernels", "Expression", width, expression_of(problem).integer_inputs(),
                      cuda::templated("tile::TypeList", join(inputs)),
                      cuda::templated("tile::TypeList", join(results)));
  return cuda::instantiate(
      "ops/elementwise/kernels.cuh",
      {{.name = cuda::entry_name(metadata.op, metadata.name, {problem.results()[0].dtype}),
        .function = kernels + "::" + function,
        .parameters = cuda::templated("Parameters", capacity_for(layout)),
        .threads = block_threads,
        .resident_blocks = resident_blocks}},
      emit_device_code(expression_of(problem), "Expression"));
}

/// An item is `width` neighbouring elements.
template <int capacity>
void fill_parameters(Launch& launch, Layout& layout, int width) {
  auto& p = launch.parameters<Parameters<capacity>>();
  p.items = product_of(layout.shape) / width;
  p.tail = static_cast<int>(product_of(layout.shape) % width);
  // A single axis keeps its extent: dividing it down to 1 would drop the strides the tail needs.
  if (layout.shape.size() > 1) layout.shape.back() /= width;
  for (std::size_t s = 0; s < layout.streams.size(); ++s) {
    const Layout::Stream& stream = layout.streams[s];
    if (!stream.is_index()) {
      launch.bind_pointer(p.tensors[s], stream.slot, stream.start * size_of(stream.dtype));
    }
    if (layout.strides[s].back() == 0) p.repeated |= 1U << s;
    if (std::ranges::count(layout.strides[s], 0) == 0) p.streamed |= 1U << s;
    layout.strides[s].back() *= width;
  }
  if (p.items <= max_narrow_items) {
    p.narrow = strided_axes<decltype(p.narrow)>(layout.shape, std::span(layout.strides));
  } else {
    p.wide = strided_axes<decltype(p.wide)>(layout.shape, std::span(layout.strides));
  }
  for (const auto& [slot, place, is_whole] : layout.numbers) {
    is_whole ? launch.bind_integer(p.numbers[place].integer, slot)
             : launch.bind_number(p.numbers[place].real, slot);
  }
}

void add_launch(LaunchList& launches, const Problem& problem, int width, std::int64_t blocks) {
  Layout layout = flat_layout(problem);
  const auto fill = capacity_for(layout) == few_tensors ? fill_parameters<few_tensors>
                                                        : fill_parameters<many_tensors>;
  fill(cuda::add_launch(launches, blocks, block_threads), layout, width);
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
    // With four chunks, ptxas may spill to fit one more block on an SM unless told not to.
    return source_of(problem, metadata(), width_of(problem),
                     cuda::templated("map_chunks", thread_chunks_), thread_chunks_ > 2 ? 1 : 0);
  }

  void describe(const Problem& problem, const Target& /*target*/,
                LaunchList& launches) const override {
    const int width = width_of(problem);
    const int block_elements = block_threads * thread_chunks_ * width;
    add_launch(launches, problem, width, ceil_div(problem.results()[0].numel(), block_elements));
  }

 private:
  /// The most chunks that a thread holds over all tensors, and the most bytes of inputs. More would
  /// cost too many registers.
  static constexpr std::size_t max_held_chunks = many_tensors;
  static constexpr int max_held_bytes = 512;

  [[nodiscard]] int width_of(const Problem& problem) const {
    int size = 2;
    for (const Tensor& result : problem.results()) size = std::max(size, size_of(result.dtype));
    return chunk_bytes_ / size;
  }

  Status accepts(const Problem& problem, const Target& /*target*/) const override {
    const Layout layout = flat_layout(problem);
    const int width = width_of(problem);
    if (layout.streams.size() > max_held_chunks / thread_chunks_) {
      return decline("the call has {} tensors, needs at most {}", layout.streams.size(),
                     max_held_chunks / thread_chunks_);
    }
    if (const std::int64_t count = product_of(layout.shape); count / width > max_narrow_items) {
      return decline("out has {} elements, needs at most {}", count, max_narrow_items * width);
    }
    if (layout.shape.size() > 1 && layout.shape.back() % width != 0) {
      return decline("the tensors run evenly for {} elements, needs a multiple of {}",
                     layout.shape.back(), width);
    }
    int bytes = 0;
    for (std::size_t s = 0; s < layout.streams.size(); ++s) {
      if (layout.streams[s].is_index()) continue;
      if (s < layout.input_count)
        bytes += thread_chunks_ * width * size_of(layout.streams[s].dtype);
      if (Status status = accepts_tensor(problem, layout, s); !status) return status;
    }
    if (bytes <= max_held_bytes) return {};
    return decline("a thread would hold {} bytes, needs at most {}", bytes, max_held_bytes);
  }

  Status accepts_tensor(const Problem& problem, const Layout& layout, std::size_t stream) const {
    const Layout::Stream& own = layout.streams[stream];
    const Extents& strides = layout.strides[stream];
    if (strides.back() == 0) return {};
    if (strides.back() != 1) {
      return decline("{} has an innermost stride of {}, needs 1 or 0",
                     problem.call().slot_name(own.slot), strides.back());
    }
    if (layout.is_aligned(stream, leading(strides), width_of(problem))) return {};
    return decline("{} needs rows aligned to {} bytes", problem.call().slot_name(own.slot),
                   std::min(full_chunk_bytes, width_of(problem) * size_of(own.dtype)));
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
    return source_of(problem, metadata(), 1, "map_elements");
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
