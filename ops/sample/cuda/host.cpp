// The host side of the CUDA samplers: which calls each kernel takes, its source and its launch.
#include <algorithm>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "cuda/general.hpp"
#include "cuda/instantiate.hpp"
#include "ops/sample/cuda/parameters.cuh"
#include "ops/sample/declared.hpp"
#include "ops/sample/draw.cuh"

namespace opkiln::sample {
namespace {

/// The most threads of a staged kernel that an SM has registers for without spilling.
constexpr int resident_threads = 768;
/// The largest vocabulary whose ids and padding fit an int, and whose ids fit an exchanged word.
constexpr std::int64_t most_narrow_ids = 1 << 30;

bool is_whole(const Problem& problem, const auto& setting) {
  return std::holds_alternative<std::int64_t>(problem.call().inputs[setting.slot]);
}

/// The call's SettingTensors.
std::string setting_types(const Problem& problem) {
  const CallView call(problem);
  const auto type_of = [&](const NumberArgument& setting) -> std::string_view {
    if (setting.tensor != nullptr) return cuda::device_type(setting.tensor->dtype);
    if (!problem.call().has(setting.slot)) return "void";
    return is_whole(problem, setting) ? "Number<i64>" : "Number<float>";
  };
  return cuda::templated("SettingTensors", type_of(call.seeds), type_of(call.offsets),
                         type_of(call.temperature), type_of(call.top_k), type_of(call.top_p),
                         type_of(call.min_p));
}

/// Fills in all but how a row is shared among blocks.
Parameters& bind_call(Launch& launch, const Problem& problem, std::int64_t thread_chunks) {
  const CallView call(problem);
  auto& p = launch.parameters<Parameters>();
  p = {.batch = call.batch,
       .vocabulary = call.vocab,
       .column_stride = call.logits->stride(1),
       .thread_chunks = thread_chunks,
       .fixed_one = fixed_one_for(call.vocab)};
  const auto bind = [&](PerRow& field, const auto& argument) {
    if (argument.tensor != nullptr) {
      launch.bind_pointer(field.data, argument.slot);
      field.stride = argument.tensor->stride(0);
    } else if (is_whole(problem, argument)) {
      launch.bind_integer(field.integer, argument.slot);
    } else if (problem.call().has(argument.slot)) {
      launch.bind_number(field.number, argument.slot);
    }
  };
  bind(p.logits, call.logits);
  bind(p.seeds, call.seeds);
  bind(p.offsets, call.offsets);
  bind(p.temperature, call.temperature);
  bind(p.top_k, call.top_k);
  bind(p.top_p, call.top_p);
  bind(p.min_p, call.min_p);
  bind(p.tokens, call.tokens);
  return p;
}

/// How a row is shared among the blocks of a cluster and their threads.
struct RowSplit {
  int log2_blocks;
  int blocks;
  std::int64_t thread_chunks;
  std::int64_t block_elements;
  std::int64_t staged_bytes;  ///< Of one block.
};

class SampleKernel final : public CudaKernel {
 public:
  /// A row spreads over more blocks of a cluster until each holds at most `block_bytes` of it in
  /// shared memory, or the cluster is full. 0 gives the general kernel, which uses none for logits.
  SampleKernel(const Op& op, int threads, int block_bytes)
      : CudaKernel(metadata_of(op, threads, block_bytes)),
        threads_(threads),
        block_bytes_(block_bytes) {}

  [[nodiscard]] double estimate(const Problem& problem, const Target& target) const override {
    const CallView call(problem);
    const RowSplit split = split_of(call, target);
    // Large clusters leave some SMs idle.
    const int sm_count = target.sm_count - (split.blocks > 2 ? target.sm_count / 11 : 0);
    const std::int64_t per_sm = ceil_div(call.batch * split.blocks, sm_count);
    if (!is_staged())
      return static_cast<double>(per_sm) * (5 + (8e-4 * static_cast<double>(call.vocab)));
    const std::int64_t fitting =
        target.shared_memory_per_block / (split.staged_bytes + scratch_bytes);
    const auto resident =
        std::clamp<std::int64_t>(std::min(per_sm, fitting), 1, resident_threads / threads_);
    // The blocks that are resident together hide each other's barriers, but share the arithmetic.
    const double arithmetic = 2e-4 * static_cast<double>(per_sm * split.block_elements);
    const auto waves = static_cast<double>(ceil_div(per_sm, resident));
    return ((3 + (3e-4 * threads_)) * waves) + (arithmetic * (resident * threads_ < 512 ? 1.5 : 1));
  }

  [[nodiscard]] KernelSource source(const Problem& problem, const Target& target) const override {
    const CallView call(problem);
    const DType dtype = call.logits->dtype;
    const std::string settings = setting_types(problem);
    const char* id = call.vocab <= most_narrow_ids ? "int" : "i64";
    const std::string function = is_staged()
                                     ? cuda::templated("sample_staged", dtype, settings, threads_,
                                                       target.supports_clusters())
                                     : cuda::templated("sample_any", dtype, settings, threads_, id);
    return cuda::instantiate("ops/sample/cuda/kernels.cuh",
                             {{cuda::entry_name(metadata().op, metadata().name, {dtype}), function,
                               "Parameters", threads_, std::max(resident_threads / threads_, 1)}});
  }

  void describe(const Problem& problem, const Target& target, LaunchList& launches) const override {
    const CallView call(problem);
    const RowSplit split = split_of(call, target);
    Launch& launch = cuda::add_launch(launches, std::min(call.batch * split.blocks, cuda::max_grid),
                                      threads_, split.blocks);
    launch.shared_bytes = static_cast<std::size_t>(split.staged_bytes);
    bind_call(launch, problem, split.thread_chunks).log2_row_blocks = split.log2_blocks;
  }

 private:
  static KernelMetadata metadata_of(const Op& op, int threads, int block_bytes) {
    KernelMetadata metadata = cuda::general_metadata(op, threads);
    if (block_bytes == 0) return metadata;
    metadata.name = fmt::format("cuda_staged_t{}", threads);
    metadata.design.emplace_back("block_bytes", block_bytes);
    return metadata;
  }

  [[nodiscard]] bool is_staged() const { return block_bytes_ > 0; }

  [[nodiscard]] RowSplit split_of(const CallView& call, const Target& target) const {
    for (int log2_blocks = 0;; ++log2_blocks) {
      const int blocks = 1 << log2_blocks;
      const std::int64_t chunks = ceil_div(call.vocab, (chunk_size * threads_) << log2_blocks);
      const std::int64_t elements = chunks * threads_ * chunk_size;
      const std::int64_t bytes = is_staged() ? elements * size_of(call.logits->dtype) : 0;
      if (bytes <= block_bytes_ || blocks == most_row_blocks(Link::cluster) ||
          !target.supports_clusters()) {
        return {log2_blocks, blocks, chunks, elements, bytes};
      }
    }
  }

  Status accepts(const Problem& problem, const Target& target) const override {
    if (!is_staged()) return {};
    const CallView call(problem);
    const RowSplit split = split_of(call, target);
    const int room = target.shared_memory_per_block - scratch_bytes;
    if (split.staged_bytes > room) {
      return decline("logits has rows of {} elements, needs them to fit in {} KiB on {}",
                     call.vocab, split.blocks * room / 1024, to_string(target));
    }
    if (const std::int64_t most = cuda::max_grid / split.blocks; call.batch > most) {
      return decline("logits has {} rows, needs at most {}", call.batch, most);
    }
    return {};
  }

  int threads_;
  int block_bytes_;
};

/// Needs no clusters and little shared memory. The rows share out the SMs, and the blocks of a row
/// meet in the workspace.
class SpreadKernel final : public CudaKernel {
 public:
  explicit SpreadKernel(const Op& op) : CudaKernel(metadata_of(op)) {}

  [[nodiscard]] double estimate(const Problem& problem, const Target& target) const override {
    const CallView call(problem);
    const Split split = split_of(call, target);
    const auto per_sm = static_cast<double>(ceil_div(call.batch * split.blocks, target.sm_count));
    // Where the two are close, a cluster is better: it takes one launch and no workspace.
    const double start = target.supports_clusters() ? 7 : 5.3;
    return start +
           (4e-4 * per_sm * static_cast<double>(split.thread_chunks * threads * chunk_size));
  }

  /// A batch too large to share its rows asks for one too, so that its plan serves smaller ones.
  [[nodiscard]] WorkspaceNeed workspace(const Problem& problem,
                                        const Target& target) const override {
    const auto rows = std::min<std::int64_t>(CallView(problem).batch, target.sm_count / 2);
    return {.bytes = static_cast<std::size_t>(rows) * sizeof(Exchange)};
  }

  [[nodiscard]] KernelSource source(const Problem& problem,
                                    const Target& /*target*/) const override {
    const DType dtype = CallView(problem).logits->dtype;
    const std::string spread = cuda::templated("Spread", dtype, setting_types(problem), threads);
    const auto entry = [&](const std::string& step) {
      return cuda::Entry{cuda::entry_name(metadata().op, metadata().name + "_" + step, {dtype}),
                         spread + "::" + step, "Parameters", threads, 1};
    };
    return cuda::instantiate("ops/sample/cuda/kernels.cuh", {entry("start"), entry("finish")});
  }

  void describe(const Problem& problem, const Target& target, LaunchList& launches) const override {
    const CallView call(problem);
    const Split split = split_of(call, target);
    for (std::size_t entry = split.blocks > 1 ? 0 : 1; entry < 2; ++entry) {
      Launch& launch = cuda::add_launch(launches, call.batch * split.blocks, threads);
      launch.entry = entry;
      Parameters& p = bind_call(launch, problem, split.thread_chunks);
      p.row_blocks = tile::Divisor::of(split.blocks);
      if (split.blocks > 1) launch.bind_workspace(p.exchanges);
    }
  }

 private:
  static constexpr int threads = 512;

  struct Split {
    std::int64_t blocks;
    std::int64_t thread_chunks;  ///< Even, as a thread takes at least two at a time.
  };

  static KernelMetadata metadata_of(const Op& op) {
    KernelMetadata metadata = cuda::general_metadata(op, threads);
    metadata.name = "cuda_spread";
    return metadata;
  }

  /// Rows are shared only as far as each block has an SM, so that all can run at once.
  static Split split_of(const CallView& call, const Target& target) {
    const auto most_blocks = std::clamp<std::int64_t>(
        target.sm_count / std::max<std::int64_t>(call.batch, 1), 1, Exchange::blocks);
    const std::int64_t steps =
        std::max<std::int64_t>(ceil_div(call.vocab, chunk_size * threads), 1);
    const std::int64_t thread_chunks = round_up(ceil_div(steps, most_blocks), 2);
    return {ceil_div(steps, thread_chunks), thread_chunks};
  }

  Status accepts(const Problem& problem, const Target& /*target*/) const override {
    const CallView call(problem);
    if (call.vocab > most_narrow_ids) {
      return decline("logits has rows of {} elements, needs at most {}", call.vocab,
                     most_narrow_ids);
    }
    if (call.batch > cuda::max_grid) {
      return decline("logits has {} rows, needs at most {}", call.batch, cuda::max_grid);
    }
    return {};
  }
};

}  // namespace

void provide_cuda_kernels(const Op& op, const Target& /*target*/, KernelList& kernels) {
  kernels.push_back(std::make_unique<SampleKernel>(op, 256, 64 << 10));
  kernels.push_back(std::make_unique<SampleKernel>(op, 512, 16 << 10));
  kernels.push_back(std::make_unique<SpreadKernel>(op));
  kernels.push_back(std::make_unique<SampleKernel>(op, 1024, 0));
}

}  // namespace opkiln::sample
