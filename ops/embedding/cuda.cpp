// The host side of the CUDA embeddings: which calls each kernel takes, its source and its launch.
#include <algorithm>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "core/row_pairs.hpp"
#include "cuda/entry_name.hpp"
#include "opkiln/cuda_kernel.hpp"
#include "ops/embedding/embedding.hpp"
#include "ops/embedding/parameters.cuh"

namespace opkiln::embedding {
namespace {

/// The most blocks in a grid, and the most that a tile::Divisor divides.
constexpr std::int64_t max_count = 0x7fffffff;

KernelMetadata metadata_for(const Op& op, const char* name, std::vector<OperandNeed> needs) {
  return {.name = name,
          .op = op.name,
          .targets = {Backend::cuda, oldest_architecture},
          .design = {{"block_threads", block_threads}},
          .needs = std::move(needs),
          .batch_invariant = true};
}

KernelSource instantiate(const KernelMetadata& metadata, const Problem& problem,
                         std::string_view parameters, std::string_view body) {
  const auto bits = [&](Slot slot) { return 8 * size_of(problem.tensor(slot).dtype); };
  const std::string entry =
      cuda::entry_name(metadata.op, metadata.name, {}, {{"b", bits(table_slot)}});
  return {fmt::format("#include \"ops/embedding/kernels.cuh\"\n"
                      "using namespace opkiln::embedding;\n"
                      "extern \"C\" __global__ void __launch_bounds__(block_threads)\n"
                      "{}(const __grid_constant__ {} p) {{ {}<tile::u{}, tile::i{}>(p); }}\n",
                      entry, parameters, body, bits(table_slot), bits(ids_slot)),
          {entry}};
}

/// Fills in what both kernels' parameters have.
template <class Parameters, class Index>
Parameters& add_launch(const Problem& problem, std::int64_t threads, LaunchList& launches) {
  Launch& launch = launches.emplace_back();
  launch.grid.x = static_cast<std::uint32_t>(std::min(ceil_div(threads, block_threads), max_count));
  launch.block.x = block_threads;
  launch.waits_for_predecessor = true;
  auto& p = launch.parameters<Parameters>();
  const Tensor& table = problem.tensor(table_slot);
  p.operands = {
      .vocabulary = table.size(0), .width = table.size(1), .table_row_stride = table.stride(0)};
  launch.bind_pointer(p.operands.table, table_slot);
  launch.bind_pointer(p.operands.ids, ids_slot);
  launch.bind_pointer(p.operands.y, y_slot);
  p.axes = RowPairs(problem.tensor(ids_slot), problem.tensor(y_slot)).for_device<Index>();
  return p;
}

class ChunksKernel final : public CudaKernel {
 public:
  explicit ChunksKernel(const Op& op)
      : CudaKernel(metadata_for(op, "cuda_chunks", {in_chunks(table_slot), in_chunks(y_slot)})) {}

  [[nodiscard]] double estimate(const Problem& problem, const Target& target) const override {
    return 1 + (roofline(problem).bytes / (2.3e4 * target.sm_count));
  }

  [[nodiscard]] KernelSource source(const Problem& problem,
                                    const Target& /*target*/) const override {
    return instantiate(metadata(), problem, "ChunksParameters", "gather_chunks");
  }

  void describe(const Problem& problem, const Target& /*target*/,
                LaunchList& launches) const override {
    const std::int64_t threads = problem.tensor(ids_slot).numel() * row_threads(problem);
    auto& p = add_launch<ChunksParameters, tile::u32>(problem, threads, launches);
    p.threads = static_cast<tile::u32>(threads);
    p.row_threads = tile::Divisor::of(row_threads(problem));
  }

 private:
  static OperandNeed in_chunks(Slot slot) {
    return {.slot = slot,
            .contiguous_rows = true,
            .row_alignment = chunk_bytes,
            .row_multiple = chunk_bytes};
  }

  static std::int64_t row_chunks(const Problem& problem) {
    const Tensor& y = problem.tensor(y_slot);
    return y.size(-1) * size_of(y.dtype) / chunk_bytes;
  }

  /// Neighbours cover whole cache lines, where the row is that long.
  static std::int64_t row_threads(const Problem& problem) {
    const std::int64_t chunks = row_chunks(problem);
    return std::min(chunks,
                    round_up(ceil_div(chunks, thread_chunks), tile::line_bytes / chunk_bytes));
  }

  Status accepts(const Problem& problem, const Target& /*target*/) const override {
    const std::int64_t chunks = problem.tensor(ids_slot).numel() * row_chunks(problem);
    if (chunks <= max_count) return {};
    return decline("out has {} chunks of {} bytes, needs at most {}", chunks, chunk_bytes,
                   max_count);
  }
};

}  // namespace

void provide_cuda_kernels(const Op& op, const Target& /*target*/, KernelList& kernels) {
  kernels.push_back(std::make_unique<ChunksKernel>(op));
}

}  // namespace opkiln::embedding
