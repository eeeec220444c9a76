// The innermost loop of a packed product, and the layouts that it works on.
//
// Packed data is made of 32-bit cells: a float32, or two bfloat16 that are neighbours along k. A
// block of a has its cells along each row. A panel of b has, for each cell of k, one cell from each
// of its columns. Whatever pads either is zero.
#pragma once

#include <cstdint>

namespace opkiln::matmul {

inline constexpr std::int64_t floats_per_cache_line = 16;

/// Every micro-kernel's columns and row_multiple divide this.
inline constexpr std::int64_t tile_step = 32;
inline constexpr std::int64_t max_packed_columns = 256;
/// The cells of k in a block. Each block is summed on its own, which keeps long sums accurate.
inline constexpr std::int64_t block_depth = 256;
/// A block's cells are padded to a multiple of this.
inline constexpr std::int64_t depth_step = 16;
// One more cache line keeps the rows from sharing a cache set.
inline constexpr std::int64_t packed_a_stride = block_depth + floats_per_cache_line;
inline constexpr std::int64_t packed_sums_stride = max_packed_columns + floats_per_cache_line;

struct MicroKernel {
  /// Up to `rows` rows of a block of a, times one panel of b.
  struct Step {
    const float* a;
    const float* b;
    float* sums;
    std::int64_t rows;
    std::int64_t cells;
    bool first;  ///< The sums hold nothing yet.
  };

  std::int64_t rows;
  std::int64_t row_multiple;  ///< It works on a step's rows rounded up to this.
  std::int64_t columns;
  bool pairs;  ///< Cells are pairs of bfloat16.
  void (*multiply)(const Step& step);
  /// Called by the thread before and after its steps, if they are set.
  void (*enter)() = nullptr;
  void (*leave)() = nullptr;
};

// Each is null if the CPU or the OS lacks it. Both flush subnormal numbers to zero.

/// AVX-512's bfloat16 dot product.
const MicroKernel* bfloat16_dot_micro_kernel();
/// Whether that dot product is faster than float32 multiply-adds on this CPU.
bool bfloat16_dot_is_fast();
/// AMX's bfloat16 tiles. The first call asks Linux to let this process use them.
const MicroKernel* amx_micro_kernel();

}  // namespace opkiln::matmul
