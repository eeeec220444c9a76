// What the host and the tensor-core kernels agree on: parameters, tile sizes and shared memory.
#pragma once

#include "ops/attention/batch.cuh"

namespace opkiln::attention {

/// A row in shared memory takes whole lines.
TILE_PORTABLE constexpr int row_bytes(int width, bool is_float8 = false) {
  return tile::ceil_div(is_float8 ? width : 2 * width, tile::line_bytes) * tile::line_bytes;
}

/// What the tensor-core kernels compile in.
struct Config {
  int d;
  int dv;
  int d_rope;     ///< The keys' last columns, if they have a cache of their own.
  int group;      ///< Query heads to a KV head.
  int page_size;  ///< 0 without pages.
  Indexing indexing;
  Masking masking;
  bool has_softcap;
  bool has_float8_cache;
  bool has_float8_queries;
  bool has_head_scales;  ///< Whether the scores' scale differs between KV heads.
  bool has_int64_slots;

  [[nodiscard]] TILE_PORTABLE constexpr bool has_mask() const {
    return masking.mask != MaskKind::none;
  }
  /// Whether a row's sums are too many for one warp, so that several share its columns.
  [[nodiscard]] TILE_PORTABLE constexpr bool is_wide() const { return tile::max(d, dv) > 256; }
  /// Whether the values may be the keys' first columns. Only the pointers can tell if they are.
  [[nodiscard]] TILE_PORTABLE constexpr bool is_latent() const { return is_wide() && dv < d; }

  /// How many heads of a GQA group are packed into one prefill tile, as rows of each token.
  [[nodiscard]] TILE_PORTABLE constexpr int pack() const {
    int heads = tile::min(group, is_wide() || indexing.is_sparse ? 32 : 8);
    while (group % heads != 0) --heads;
    return heads;
  }
  [[nodiscard]] TILE_PORTABLE constexpr int key_and_value_bytes() const {
    return row_bytes(d, has_float8_cache) + row_bytes(dv, has_float8_cache);
  }
};

/// The rows and keys that a block multiplies at once. In split_keys, each member has such a tile.
struct Tiling {
  int rows;
  int keys;
  int stages = 1;
  bool q_in_registers = false;
  int slices = 1;         ///< With mma.sync: the warps that share a row, by its columns.
  int early_weights = 0;  ///< With wgmma: the fragments of P that overlap the warpgroup's own P V.
  int q_stages = 1;       ///< With wgmma: a second lets a tile's queries load during the last tile.
  bool takes_turns = false;  ///< With wgmma: whether warpgroups ping-pong on the tensor cores.

  /// With mma.sync the queries are held in 16 bits, and the cache as it is. Slices add the partial
  /// scores that they exchange.
  [[nodiscard]] TILE_PORTABLE constexpr int mma_bytes(const Config& config) const {
    const int exchanged = slices > 1 ? slices * keys * int{sizeof(float)} : 0;
    return (rows * (row_bytes(config.d) + exchanged)) +
           (stages * keys * config.key_and_value_bytes());
  }
  /// With wgmma, fp8 is widened in shared memory unless both q and k have it.
  [[nodiscard]] TILE_PORTABLE constexpr int wgmma_bytes(const Config& config) const {
    return (((q_stages * rows) + (stages * keys)) *
            row_bytes(config.d, config.has_float8_queries)) +
           (stages * keys * row_bytes(config.dv));
  }
  [[nodiscard]] TILE_PORTABLE constexpr int wgmma_threads() const {
    return ((rows / tile::wgmma_rows) + 1) * tile::warpgroup_size;
  }
  /// The keys in one TMA box, which must divide a page. 0 if the keys cannot come by TMA.
  [[nodiscard]] TILE_PORTABLE constexpr int box_keys(const Config& config) const {
    int box = config.indexing.is_sparse ? 0 : keys;
    while (box > 0 && (keys % box != 0 || config.page_size % box != 0)) box -= 8;
    return box;
  }
};

/// What a prefill kernel adds to its tiles, for barriers and work tiles.
inline constexpr int bookkeeping_bytes = 1024;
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

/// A stream-k worker's fixed cost for each tile (prologue and epilogue), in steps. With few wide
/// heads it is 0, since that work overlaps the loads.
TILE_PORTABLE constexpr int start_cost(const Config& config) {
  if (config.is_wide()) return config.group < 64 ? 0 : 2;
  return config.has_float8_cache ? 3 : 2;
}

/// A wide head's partial results have many more rows and columns.
TILE_PORTABLE constexpr int combine_warps_per_partial(const Config& config) {
  return config.is_wide() ? 32 : 2;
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

TILE_PORTABLE constexpr Tiling wide_tiling(const Config& config) {
  return {.rows = 64, .keys = 64, .stages = config.dv > 256 ? 3 : 4, .q_in_registers = true};
}
inline constexpr int wide_threads = 3 * tile::warpgroup_size;

/// The heads in a TMA box of the wide kernel's queries: the most that divide a tile and a group.
TILE_PORTABLE constexpr int wide_box_heads(const Config& config) {
  int box = wide_tiling(config).rows;
  while (config.group % box != 0) box /= 2;
  return box;
}

/// How the blocks of the wide kernel share the work.
struct WidePlan {
  int cluster_size;  ///< Two blocks multicast their keys to each other.
  bool splits_keys;  ///< As stream-k workers. Otherwise each block takes whole tiles.
};

struct WideParameters {
  tile::TensorMap q;
  tile::TensorMap k;
  tile::TensorMap k_rope;
  tile::TensorMap v;
  SplitParameters split;  ///< With whole tiles, it has only `batch`, and `max_queries` to skip.
};

}  // namespace opkiln::attention
