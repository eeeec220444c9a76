// What the host sides of many ops' CUDA kernels have in common.
#pragma once

#include <cstdint>

#include "opkiln/cuda_kernel.hpp"

namespace opkiln::cuda {

/// The most blocks along a grid's first axis.
inline constexpr std::int64_t max_grid = 0x7fffffff;

/// TMA takes strides below 2^40 bytes. This many elements of any dtype stay within that.
inline constexpr std::int64_t map_stride_limit = std::int64_t{1} << 37;

/// The metadata of an op's `cuda_general`, for one that is batch-invariant.
inline KernelMetadata general_metadata(const Op& op, int block_threads) {
  return {.name = "cuda_general",
          .op = op.name,
          .targets = {Backend::cuda, oldest_architecture},
          .design = {{"block_threads", block_threads}},
          .batch_invariant = true};
}

/// So much shared memory that no two such blocks fit on one SM.
inline int over_half_an_sm(const Target& target) {
  return (target.shared_memory_per_block / 2) + 1024;
}

/// Of a function that waits for the kernel before it, as every built-in one does.
inline Launch& add_launch(LaunchList& launches, std::int64_t blocks, int threads,
                          int cluster_blocks = 1) {
  Launch& launch = launches.emplace_back();
  launch.grid.x = static_cast<std::uint32_t>(blocks);
  launch.block.x = static_cast<std::uint32_t>(threads);
  launch.cluster.x = static_cast<std::uint32_t>(cluster_blocks);
  launch.waits_for_predecessor = true;
  return launch;
}

}  // namespace opkiln::cuda
