// What the host and the portable tensor-core kernels agree on: parameters, and shared memory.
#pragma once

#include "tile/product/parameters.cuh"

namespace tile::gemm {

template <int view_count>
struct MmaParameters {
  TileGrid grid;
  StridedInput a;
  StridedInput b;
  /// The bytes from the first scale of a matrix to the end of the one at the highest address.
  int a_scale_reach;
  int b_scale_reach;
  int zero_reach;
  bool constant_b;  ///< b may be read before the PDL wait.
  View views[view_count];
};

/// How an input is stored.
struct MmaInput {
  int bits = 16;  ///< Of an element.
  bool k_major = true;
  bool has_whole_chunks = true;  ///< No 16 bytes of a tile lie partly outside it.
  bool has_scales = false;
  int scale_block = 0;  ///< The k that a stored scale covers, or 0 if it does not vary along k.
  bool scales_fill_words = true;  ///< The tensors of its scales and zeros end on a whole word.

  [[nodiscard]] TILE_PORTABLE constexpr bool scales_vary() const { return scale_block > 0; }
};

/// What a portable kernel compiles in. The host sets `parts` and later fields for each call.
struct MmaConfig {
  int tile_m = 0;  ///< Rows of a.
  int tile_n = 0;  ///< Rows of b.
  int stages = 0;
  int warps_m = 1;
  int warps_n = 1;
  int warps_k = 1;
  int span = tile_depth;  ///< The k that a warp takes of each stage.
  int blocks = 1;         ///< That the registers of an SM must hold.
  int alignment = 16;     ///< Of the inputs' rows, and so the size of a copy, in bytes.
  int parts = 1;          ///< 2 if gated: half of the tile's rows come from each half of b.
  MmaInput a;
  MmaInput b;
  bool has_zeros = false;
  int scale_depth = 0;  ///< The k that a scale covers in shared memory. It divides every block.
  int scale_run = 1;    ///< Neighbouring scales of a row that come in one copy.
  int shared_rows = 1;  ///< Rows of b that are known to share a float8 scale.

  [[nodiscard]] TILE_PORTABLE constexpr int threads() const {
    return warps_m * warps_n * warps_k * warp_size;
  }
  /// The tile's width in the result.
  [[nodiscard]] TILE_PORTABLE constexpr int columns() const { return tile_n / parts; }
  /// The k of a stage.
  [[nodiscard]] TILE_PORTABLE constexpr int depth() const { return warps_k * span; }
  [[nodiscard]] TILE_PORTABLE constexpr int stage_bytes() const {
    return ((tile_m * a.bits) + (tile_n * b.bits)) * depth() / 8;
  }
  /// The copies of scales that a row of the input needs for a stage, of a word each.
  [[nodiscard]] TILE_PORTABLE constexpr int scale_runs(MmaInput input) const {
    return input.scales_vary() ? depth() / (scale_depth * scale_run) : 1;
  }
  /// The steps whose scales lie in shared memory together. Those of float8 are still read after
  /// their stage is refilled, which saves holding them in registers.
  [[nodiscard]] TILE_PORTABLE constexpr int scale_slots(MmaInput input) const {
    return input.scales_vary() ? stages + (input.bits == 8 ? 1 : 0) : 1;
  }
  [[nodiscard]] TILE_PORTABLE constexpr int scale_bytes(MmaInput input, int rows) const {
    if (!input.has_scales) return 0;
    const int words = scale_slots(input) * rows * scale_runs(input) * 4;
    if (input.bits > 4) return words;
    // Two stages of Dequantizers, each of which serves two rows.
    const int ready = rows * (depth() / scale_depth) * (has_zeros ? 12 : 4);
    return (words * (has_zeros ? 2 : 1)) + ready;
  }
  /// The epilogue stages the sums where the ring was.
  [[nodiscard]] TILE_PORTABLE constexpr int shared_bytes() const {
    const int ring = (stages * stage_bytes()) + scale_bytes(a, tile_m) + scale_bytes(b, tile_n);
    return ceil_div(max(ring, warps_k * tile_m * sums_pitch(tile_n) * 4), 1024) * 1024;
  }
};

}  // namespace tile::gemm
