// What the host sides of many ops' CUDA kernels have in common.
#pragma once

#include <cstdint>

#include "opkiln/kernel.hpp"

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

}  // namespace opkiln::cuda
