// What the host and the softmax kernels agree on.
#pragma once

#include "tile/leading_axes.cuh"

namespace opkiln::softmax {

/// How a row is dealt out: thread t takes chunks t, t + threads, and so on. It follows from the
/// width and dtype alone and fixes the order of the arithmetic, so every kernel gives the same
/// bits.
struct Deal {
  static constexpr int usual_elements = 32;  ///< For each thread.
  static constexpr int max_elements = 64;    ///< That a thread can hold in registers.
  static constexpr int max_cluster_blocks = 8;
  static constexpr int usual_cluster_threads = 256;  ///< For each block.
  static constexpr int max_block_threads = 1024;

  /// Elements. A row is whole chunks, so all the rows of a dense tensor are aligned to one.
  int chunk_size;
  /// A power of two, or a multiple of a warp for each block of the largest cluster.
  int threads;

  static TILE_PORTABLE constexpr Deal of(tile::i64 width, int element_bytes) {
    int chunk_size = 16 / element_bytes;
    while (width % chunk_size != 0) chunk_size /= 2;
    const auto needed = [&](tile::i64 elements_each) {
      return static_cast<int>(tile::min<tile::i64>(
          tile::ceil_div(width, elements_each), tile::i64{max_cluster_blocks} * max_block_threads));
    };
    constexpr int usual_cluster = max_cluster_blocks * usual_cluster_threads;
    if (needed(usual_elements) > usual_cluster) {
      constexpr int step = max_cluster_blocks * tile::warp_size;
      return {chunk_size,
              tile::max(usual_cluster, tile::ceil_div(needed(max_elements), step) * step)};
    }
    // Lanes are cheap to combine, so a narrow row takes more: enough that neighbours cover 64
    // contiguous bytes, the least that DRAM serves well.
    const int covering = tile::min(64 / (chunk_size * element_bytes), needed(chunk_size));
    const int lanes = tile::min(tile::max(covering, needed(usual_elements / 2)), tile::warp_size);
    return {chunk_size, tile::ceil_power_of_two(tile::max(lanes, needed(usual_elements)))};
  }
};

struct RowsParameters {
  const void* x;
  void* y;
  tile::u32 rows;
  tile::LeadingAxes<tile::u32> axes;
};

}  // namespace opkiln::softmax
