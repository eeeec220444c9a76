// What the host and the tensor-core kernels agree on: parameters, tile sizes and shared memory.
#pragma once

#include "ops/attention/batch.cuh"

namespace opkiln::attention {

/// What the tensor-core kernels compile in.
struct Config {
  int d;
  int dv;
  int group;      ///< Query heads to a KV head.
  int page_size;  ///< 0 without pages.
  Indexing indexing;
  bool has_softcap;
  bool has_float8_cache = false;

  /// How many heads of a GQA group are packed into one prefill tile, as rows of each token.
  [[nodiscard]] TILE_PORTABLE constexpr int pack() const {
    int heads = tile::min(group, 8);
    while (group % heads != 0) --heads;
    return heads;
  }
  /// This config with a 16-bit cache: the wgmma prefill kernel widens fp8 in shared memory.
  [[nodiscard]] TILE_PORTABLE constexpr Config widened() const {
    Config wide = *this;
    wide.has_float8_cache = false;
    return wide;
  }
  [[nodiscard]] TILE_PORTABLE constexpr int q_row_bytes() const {
    return tile::ceil_div(d, tile::tile_depth) * tile::line_bytes;
  }
  [[nodiscard]] TILE_PORTABLE constexpr int key_and_value_bytes() const {
    const int line = has_float8_cache ? tile::line_bytes : tile::tile_depth;
    return (tile::ceil_div(d, line) + tile::ceil_div(dv, line)) * tile::line_bytes;
  }
};

/// The rows and keys that a block multiplies at once. In split_keys, each warp has such a tile.
struct Tiling {
  int rows;
  int keys;
  int stages = 1;
  bool q_in_registers = false;

  [[nodiscard]] TILE_PORTABLE constexpr int tile_bytes(const Config& config) const {
    return (rows * config.q_row_bytes()) + (stages * keys * config.key_and_value_bytes());
  }
  /// A prefill kernel adds a kilobyte for its barriers and work tiles.
  [[nodiscard]] TILE_PORTABLE constexpr int shared_bytes(const Config& config) const {
    return tile_bytes(config) + 1024;
  }
  [[nodiscard]] TILE_PORTABLE constexpr int wgmma_threads() const {
    return ((rows / tile::wgmma_rows) + 1) * tile::warpgroup_size;
  }
  /// The keys in one TMA box, which must divide a page. 0 if the keys cannot come by TMA.
  [[nodiscard]] TILE_PORTABLE constexpr int box_keys(const Config& config) const {
    int box = config.has_float8_cache ? 0 : keys;
    while (box > 0 && (keys % box != 0 || config.page_size % box != 0)) box -= 8;
    return box;
  }
};

inline constexpr int mma_warps = 4;

struct PrefillParameters {
  Batch batch;
  int split_queries;  ///< Sequences with no more queries than this are left to split_keys.
};

struct WgmmaParameters {
  tile::TensorMap q;
  tile::TensorMap k;
  tile::TensorMap v;
  PrefillParameters prefill;
};

inline constexpr int split_warps = 4;
inline constexpr int combine_threads = 256;

/// A stream-k worker's fixed cost for each tile (prologue and epilogue), in steps. With few latent
/// heads it is 0, since that work overlaps the loads.
TILE_PORTABLE constexpr int start_cost(const Config& config) {
  if (config.dv > 256) return config.group < 64 ? 0 : 2;
  return config.has_float8_cache ? 3 : 2;
}

/// The latent head's partial results have many more rows and columns.
TILE_PORTABLE constexpr int combine_warps_per_partial(const Config& config) {
  return config.dv > 256 ? 32 : 2;
}

/// A step is about 8 KiB. More than two in flight for each warp only lengthen DRAM's queues.
TILE_PORTABLE constexpr Tiling split_tiling(const Config& config, int m_tiles) {
  return {.rows = 16 * m_tiles, .keys = config.key_and_value_bytes() <= 256 ? 32 : 16, .stages = 2};
}

/// Describes a partial result: one tile of rows over the keys that one stream-k worker took.
struct alignas(16) Partial {
  u32 workers;  ///< How many workers split the tile's keys. 0 if this partial is unused.
  u32 rank;     ///< Which of them wrote this one.
  u32 vectors;  ///< The tile's size, in vectors of four columns.
  u32 run;      ///< How many vectors each warp of the combine kernel takes.
  int sequence;
  int q_begin;
  int first_head;
  int first_row;  ///< Among the rows that share a KV head in the sequence.
};

/// A row of a partial result is its sums and then its softmax state, in whole 32-byte sectors.
TILE_PORTABLE constexpr int partial_row_floats(const Config& config) { return config.dv + 8; }

struct SplitParameters {
  Batch batch;
  /// Two for each member of a worker: [0] for a tile that an earlier worker began, and [1] for a
  /// tile that this worker begins and a later one ends. Each has `partial_rows` rows in `sums`.
  Partial* partials;
  float* sums;
  tile::Divisor workers;
  int partial_rows;
  int team_shift;   ///< log2 of the members (warps or blocks) in a worker.
  int max_queries;  ///< Longer sequences are left to a prefill kernel.
  bool constant_indices;
};

inline constexpr int latent_d = 576;
inline constexpr int latent_dv = 512;
inline constexpr Tiling latent_tiling{.rows = 64, .keys = 64, .stages = 3, .q_in_registers = true};
inline constexpr int latent_threads = 3 * tile::warpgroup_size;
inline constexpr int latent_bytes = tile::hopper_shared_bytes;

/// The rows of a TMA box: the most that divide both a stage and `run`, which is the keys of a page
/// or the heads of a group.
TILE_PORTABLE constexpr int latent_box_rows(int run) {
  int box = latent_tiling.keys;
  while (run % box != 0) box /= 2;
  return box;
}

struct LatentParameters {
  tile::TensorMap q;
  tile::TensorMap k;
  tile::TensorMap v;
  SplitParameters split;
};

}  // namespace opkiln::attention
