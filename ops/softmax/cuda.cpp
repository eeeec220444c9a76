// The host side of the CUDA softmax: which calls each kernel takes, its source and its launch.
#include <algorithm>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "core/row_pairs.hpp"
#include "cuda/entry_name.hpp"
#include "cuda/general.hpp"
#include "cuda/source.hpp"
#include "opkiln/cuda_kernel.hpp"
#include "ops/softmax/parameters.cuh"
#include "ops/softmax/softmax.hpp"

namespace opkiln::softmax {
namespace {

using cuda::max_grid;
constexpr int least_block_threads = 128;

int element_bytes(const Problem& problem) { return size_of(problem.tensor(x_slot).dtype); }

Deal deal_of(const Problem& problem) {
  return Deal::of(std::max<std::int64_t>(width_of(problem), 1), element_bytes(problem));
}

/// The threads of one block that share a row, and the rows in a block.
struct Block {
  explicit Block(int threads_in_group)
      : group_threads(threads_in_group), rows(std::max(least_block_threads / group_threads, 1)) {}

  [[nodiscard]] int threads() const { return group_threads * rows; }

  int group_threads;
  int rows;
};

KernelMetadata metadata_for(const Op& op, const char* name, std::vector<OperandNeed> needs) {
  return {.name = name,
          .op = op.name,
          .targets = {Backend::cuda, oldest_architecture},
          .needs = std::move(needs),
          .batch_invariant = true};
}

KernelSource instantiate(const KernelMetadata& metadata, const Problem& problem,
                         std::string_view header, std::string_view parameters,
                         const std::string& launch_bounds, const std::string& body,
                         std::int64_t fixed_width = 0) {
  const std::string entry = cuda::entry_name(metadata.op, metadata.name,
                                             {problem.tensor(x_slot).dtype}, {{"n", fixed_width}});
  return {fmt::format("#include \"ops/softmax/{}\"\n"
                      "using namespace opkiln::softmax;\n"
                      "extern \"C\" __global__ void __launch_bounds__({})\n"
                      "{}(const __grid_constant__ {} p) {{ {}(p); }}\n",
                      header, launch_bounds, entry, parameters, body),
          {entry}};
}

/// Fills in what both kernels' parameters have.
template <class Parameters>
Parameters& add_launch(const Problem& problem, Block block, int cluster, LaunchList& launches) {
  Launch& launch = launches.emplace_back();
  launch.grid.x = static_cast<std::uint32_t>(
      std::min(ceil_div(rows_of(problem), block.rows) * cluster, max_grid));
  launch.block.x = static_cast<std::uint32_t>(block.threads());
  launch.cluster.x = static_cast<std::uint32_t>(cluster);
  launch.waits_for_predecessor = true;
  auto& p = launch.parameters<Parameters>();
  launch.bind_pointer(p.x, x_slot);
  launch.bind_pointer(p.y, y_slot);
  using Index = decltype(p.rows);
  p.rows = static_cast<Index>(rows_of(problem));
  p.axes = RowPairs(problem.tensor(x_slot), problem.tensor(y_slot)).for_device<Index>();
  return p;
}

class RowsKernel final : public CudaKernel {
 public:
  /// `packed` holds the 16-bit inputs in place of their exponentials.
  RowsKernel(const Op& op, bool packed)
      : CudaKernel(metadata_for(op, packed ? "cuda_rows_packed" : "cuda_rows",
                                {{.slot = x_slot, .contiguous_rows = true},
                                 {.slot = y_slot, .contiguous_rows = true}})),
        packed_(packed) {}

  [[nodiscard]] double estimate(const Problem& problem, const Target& target) const override {
    const double moving = roofline(problem).bytes / (2.3e4 * target.sm_count);
    const int cluster = cluster_of(problem, target);
    // An SM takes about 28,000 exponentials a microsecond.
    const double computing =
        static_cast<double>(width_of(problem)) / cluster * (packed_ ? 2 : 1) / 2.8e4;
    // The loads of a block pause while it computes, and only the SM's other blocks fill the gap.
    return 1.5 + computing + (moving * (1 + (0.3 / resident_blocks(problem, target))));
  }

  [[nodiscard]] KernelSource source(const Problem& problem, const Target& target) const override {
    const Block block = block_of(problem, target);
    const std::string_view holding = packed_ ? "packed" : "exponentials";
    return instantiate(metadata(), problem, "rows.cuh", "RowsParameters",
                       fmt::format("{}, {}", block.threads(), resident_blocks(problem, target)),
                       fmt::format("softmax_rows<{}, Holding::{}, {}, {}, {}>",
                                   cuda::device_type(problem.tensor(x_slot).dtype),
                                   wants_log(problem) ? "inputs_for_log" : holding,
                                   width_of(problem), cluster_of(problem, target), block.rows),
                       width_of(problem));
  }

  void describe(const Problem& problem, const Target& target, LaunchList& launches) const override {
    add_launch<RowsParameters>(problem, block_of(problem, target), cluster_of(problem, target),
                               launches);
  }

 private:
  static int cluster_of(const Problem& problem, const Target& target) {
    // Up to here, several blocks share an SM without one.
    constexpr int most_threads_alone = 512;
    const int threads = deal_of(problem).threads;
    if (threads <= most_threads_alone || !target.supports_clusters()) return 1;
    return std::min(threads / Deal::usual_cluster_threads, Deal::max_cluster_blocks);
  }

  static Block block_of(const Problem& problem, const Target& target) {
    return Block(deal_of(problem).threads / cluster_of(problem, target));
  }

  static bool has_pairs(const Problem& problem) {
    return element_bytes(problem) == 2 && deal_of(problem).chunk_size > 1;
  }

  static std::int64_t thread_elements(const Problem& problem) {
    const auto [chunk_size, threads] = deal_of(problem);
    return round_up(ceil_div(width_of(problem), threads), chunk_size);
  }

  /// On one SM, as its registers allow. Zero if a block would spill.
  [[nodiscard]] int resident_blocks(const Problem& problem, const Target& target) const {
    constexpr int working_registers = 16;
    // An SM has four files of registers, and a warp's are all in one.
    constexpr int files = 4;
    constexpr int file_rows = 512;
    constexpr int most_warps = 48;
    const bool holds_pairs = has_pairs(problem) && (packed_ || wants_log(problem));
    const std::int64_t registers =
        round_up(std::max<std::int64_t>(thread_elements(problem) / (holds_pairs ? 2 : 1), 16) +
                     working_registers,
                 8);
    const auto warps = std::min<std::int64_t>(file_rows / registers * files, most_warps);
    return static_cast<int>(warps * tile::warp_size / block_of(problem, target).threads());
  }

  Status accepts(const Problem& problem, const Target& target) const override {
    const int cluster = cluster_of(problem, target);
    if (packed_ && (wants_log(problem) || !has_pairs(problem) || cluster == 1)) {
      return decline(
          "it is for the probabilities of 16-bit rows of even width that need a cluster");
    }
    if (thread_elements(problem) > Deal::max_elements ||
        block_of(problem, target).threads() > Deal::max_block_threads ||
        resident_blocks(problem, target) == 0) {
      return decline("x has rows of {} elements, too many for the registers of {}",
                     width_of(problem), to_string(target));
    }
    const int chunk_bytes = deal_of(problem).chunk_size * element_bytes(problem);
    for (const Slot slot : {x_slot, y_slot}) {
      const int alignment = problem.tensor(slot).row_alignment();
      if (alignment >= chunk_bytes) continue;
      return decline("{} has rows aligned to {} bytes, needs {}", problem.call().slot_name(slot),
                     alignment, chunk_bytes);
    }
    if (rows_of(problem) > max_grid / cluster) {
      return decline("x has {} rows, needs at most {}", rows_of(problem), max_grid / cluster);
    }
    return {};
  }

  bool packed_;
};

}  // namespace

void provide_cuda_kernels(const Op& op, const Target& /*target*/, KernelList& kernels) {
  for (const bool packed : {false, true})
    kernels.push_back(std::make_unique<RowsKernel>(op, packed));
}

}  // namespace opkiln::softmax
