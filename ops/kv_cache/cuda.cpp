// The host side of the CUDA appends: which calls each kernel takes, its source and its launch.
#include <algorithm>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "cuda/source.hpp"
#include "opkiln/cuda_kernel.hpp"
#include "ops/kv_cache/kv_cache.hpp"
#include "ops/kv_cache/parameters.cuh"

namespace opkiln::kv_cache {
namespace {

/// The most blocks in a grid, and the most that a tile::Divisor divides.
constexpr std::int64_t max_count = 0x7fffffff;

constexpr Part keys = append_roles.keys;
constexpr Part values = append_roles.values;

KernelSource instantiate(const KernelMetadata& metadata, const Problem& problem,
                         std::string_view parameters, std::string_view body) {
  const auto type = [&](Slot slot) {
    const Tensor* tensor = problem.call().find_tensor(slot);
    return tensor != nullptr ? cuda::device_type(tensor->dtype) : "void";
  };
  const std::string entry = fmt::format("opkiln_{}_{}", metadata.op, metadata.name);
  return {fmt::format("#include \"ops/kv_cache/kernels.cuh\"\n"
                      "using namespace opkiln::kv_cache;\n"
                      "extern \"C\" __global__ void __launch_bounds__(block_threads)\n"
                      "{}(const __grid_constant__ {} p) {{ {}<{}, {}, {}, {}, {}>(p); }}\n",
                      entry, parameters, body, type(keys.rows), type(keys.target),
                      type(append_roles.places), type(keys.scale), type(values.scale)),
          {entry}};
}

void bind_half(Launch& launch, HalfOperands& operands, const Problem& problem, const Part& half) {
  const Tensor& rows = problem.tensor(half.rows);
  const Tensor& cache = problem.tensor(half.target);
  launch.bind_pointer(operands.rows, half.rows);
  launch.bind_pointer(operands.cache, half.target);
  if (problem.call().find_tensor(half.scale) != nullptr) {
    launch.bind_pointer(operands.scale_tensor, half.scale);
  } else {
    launch.bind_number(operands.scale_number, half.scale);
  }
  operands.width = rows.size(2);
  operands.row_strides = {rows.stride(0), rows.stride(1), rows.stride(2)};
  operands.cache_strides = {cache.stride(0), cache.stride(1), cache.stride(2), cache.stride(3)};
}

/// Fills in what both kernels' parameters have. The caches keep a call with no tokens from being
/// an empty problem, so it gets one idle block.
template <class Parameters>
Parameters& add_launch(const Problem& problem, std::int64_t blocks, LaunchList& launches) {
  Launch& launch = launches.emplace_back();
  launch.grid.x = static_cast<std::uint32_t>(std::clamp<std::int64_t>(blocks, 1, max_count));
  launch.block.x = block_threads;
  launch.waits_for_predecessor = true;
  auto& p = launch.parameters<Parameters>();
  bind_half(launch, p.operands.keys, problem, keys);
  bind_half(launch, p.operands.values, problem, values);
  launch.bind_pointer(p.operands.places, append_roles.places);
  p.operands.place_stride = problem.tensor(append_roles.places).stride(0);
  p.operands.capacity = capacity_of(problem);
  return p;
}

class ChunksKernel final : public CudaKernel {
 public:
  explicit ChunksKernel(const Op& op) : CudaKernel(describe_design(op)) {}

  [[nodiscard]] double estimate(const Problem& problem, const Target& target) const override {
    return 1 + (roofline(problem).bytes / (2.3e4 * target.sm_count));
  }

  [[nodiscard]] KernelSource source(const Problem& problem,
                                    const Target& /*target*/) const override {
    return instantiate(metadata(), problem, "ChunksParameters", "append_chunks");
  }

  void describe(const Problem& problem, const Target& /*target*/,
                LaunchList& launches) const override {
    const Tensor& k = problem.tensor(keys.rows);
    const std::int64_t threads = k.size(0) * k.size(1) * head_chunks(problem);
    auto& p = add_launch<ChunksParameters>(problem, ceil_div(threads, block_threads), launches);
    p.threads = static_cast<tile::u32>(threads);
    p.head_chunks = tile::Divisor::of(head_chunks(problem));
    p.heads = tile::Divisor::of(k.size(1));
    p.page_size = tile::Divisor::of(problem.tensor(keys.target).size(1));
  }

 private:
  static KernelMetadata describe_design(const Op& op) {
    KernelMetadata metadata{.name = "cuda_chunks",
                            .op = op.name,
                            .targets = {Backend::cuda, oldest_architecture},
                            .design = {{"block_threads", block_threads}},
                            .batch_invariant = true};
    for (const Slot slot : {keys.rows, values.rows, keys.target, values.target}) {
      metadata.needs.push_back({.slot = slot,
                                .contiguous_rows = true,
                                .row_alignment = chunk_bytes,
                                .row_multiple = chunk_bytes});
    }
    return metadata;
  }

  static std::int64_t head_chunks(const Problem& problem) {
    const Tensor& k = problem.tensor(keys.rows);
    return ceil_div(std::max(k.size(2), problem.tensor(values.rows).size(2)),
                    chunk_size_of(size_of(k.dtype), size_of(problem.tensor(keys.target).dtype)));
  }

  Status accepts(const Problem& problem, const Target& /*target*/) const override {
    const Tensor& k = problem.tensor(keys.rows);
    if (capacity_of(problem) > max_count) {
      return decline("k_cache has {} slots, needs at most {}", capacity_of(problem), max_count);
    }
    const std::int64_t chunks =
        std::max<std::int64_t>(k.size(0), 1) * k.size(1) * head_chunks(problem);
    if (chunks > max_count) {
      return decline("k or v has {} chunks of {} bytes, needs at most {}", chunks, chunk_bytes,
                     max_count);
    }
    return {};
  }
};

class GeneralKernel final : public CudaKernel {
 public:
  explicit GeneralKernel(const Op& op)
      : CudaKernel({.name = "cuda_general",
                    .op = op.name,
                    .targets = {Backend::cuda, oldest_architecture},
                    .design = {{"block_threads", block_threads}},
                    .batch_invariant = true}) {}

  [[nodiscard]] double estimate(const Problem& problem, const Target& target) const override {
    return 5 + (roofline(problem).bytes / (5e3 * target.sm_count));
  }

  [[nodiscard]] KernelSource source(const Problem& problem,
                                    const Target& /*target*/) const override {
    return instantiate(metadata(), problem, "GeneralParameters", "append_any");
  }

  void describe(const Problem& problem, const Target& /*target*/,
                LaunchList& launches) const override {
    const Tensor& k = problem.tensor(keys.rows);
    const std::int64_t blocks = ceil_div(k.size(0) * k.size(1), block_threads / tile::warp_size);
    auto& p = add_launch<GeneralParameters>(problem, blocks, launches);
    p.tokens = k.size(0);
    p.heads = k.size(1);
    p.page_size = problem.tensor(keys.target).size(1);
  }
};

}  // namespace

void provide_append_cuda_kernels(const Op& op, const Target& /*target*/, KernelList& kernels) {
  kernels.push_back(std::make_unique<ChunksKernel>(op));
  kernels.push_back(std::make_unique<GeneralKernel>(op));
}

}  // namespace opkiln::kv_cache
