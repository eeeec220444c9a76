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

bool is_whole(const Problem& problem, const auto& setting) {
  return std::holds_alternative<std::int64_t>(problem.call().inputs[setting.slot]);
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
    const auto type_of = [&](const NumberArgument& setting) -> std::string_view {
      if (setting.tensor != nullptr) return cuda::device_type(setting.tensor->dtype);
      if (!problem.call().has(setting.slot)) return "void";
      return is_whole(problem, setting) ? "Number<i64>" : "Number<float>";
    };
    const std::string settings = cuda::templated(
        "SettingTensors", type_of(call.seeds), type_of(call.offsets), type_of(call.temperature),
        type_of(call.top_k), type_of(call.top_p), type_of(call.min_p));
    const char* id = call.vocab <= 1 << 30 ? "int" : "i64";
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
    auto& p = launch.parameters<Parameters>();
    p = {.batch = call.batch,
         .vocabulary = call.vocab,
         .column_stride = call.logits->stride(1),
         .thread_chunks = split.thread_chunks,
         .log2_row_blocks = split.log2_blocks,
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
      if (bytes <= block_bytes_ || blocks == most_row_blocks || !target.supports_clusters()) {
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

}  // namespace

void provide_cuda_kernels(const Op& op, const Target& /*target*/, KernelList& kernels) {
  kernels.push_back(std::make_unique<SampleKernel>(op, 256, 64 << 10));
  kernels.push_back(std::make_unique<SampleKernel>(op, 512, 16 << 10));
  kernels.push_back(std::make_unique<SampleKernel>(op, 1024, 0));
}

}  // namespace opkiln::sample
