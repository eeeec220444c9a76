// Finds keys and values in packed or paged memory, and gathers rows of them with cp.async.
#pragma once

#include "ops/attention/cuda/float8.cuh"
#include "ops/attention/cuda/parameters.cuh"
#include "tile/shared_tile.cuh"
#include "tile/tma.cuh"

namespace opkiln::attention {

inline constexpr int copied_rows = 16;

/// By one warp: starts copying `count` rows into `to`, from `row` on, which is a multiple of 8.
/// Lane `first_lane + i` has the source of row i in `own`, or null for zeros. Padding columns get
/// zeros.
template <bool once = false, int unrolling = 4, class Tile, class T>
TILE_DEVICE void copy_rows(Tile& to, int row, const T* own, int first_lane,
                           int count = copied_rows) {
  // Each instruction copies 128 bytes of each of four rows.
  const int own_row = tile::lane_index() / 8;
  const int own_column = tile::lane_index() % 8 * 8;
#pragma unroll unrolling
  for (int i = 0; i < count; i += 4) {
    const auto* from = reinterpret_cast<const T*>(
        __shfl_sync(tile::all_lanes, reinterpret_cast<tile::u64>(own), first_lane + i + own_row));
    const u32 address = to.panels[0].chunk_address(i % 8 + own_row, own_column) +
                        (row + i / 8 * 8) * tile::line_bytes;
#pragma unroll
    for (int panel = 0; panel < Tile::panel_count; ++panel) {
      const int column = panel * tile::tile_depth + own_column;
      const bool exists = Tile::columns % tile::tile_depth == 0 || column < Tile::columns;
      const int bytes = from != nullptr && exists ? 16 : 0;
      tile::copy_async<once>(address + panel * sizeof(to.panels[0]), from + column, bytes);
    }
  }
}

template <bool once = false, int unrolling = 4, int rows, int columns>
TILE_DEVICE void copy_rows(Float8Tile<rows, columns>& to, int row, const tile::float8_e4m3fn* own,
                           int first_lane, int count = copied_rows) {
  copy_rows<once, unrolling>(to.pairs, row, reinterpret_cast<const tile::float16*>(own), first_lane,
                             count);
}

/// The types that follow from the cache's dtype, where q's is T.
template <class T, bool is_float8>
struct Cache {
  using Element = T;
  using Operand = T;
  template <int rows, int columns>
  using Tile = tile::SharedTile<T, rows, columns>;
};
template <class T>
struct Cache<T, true> {
  using Element = tile::float8_e4m3fn;
  using Operand = tile::float16;
  template <int rows, int columns>
  using Tile = Float8Tile<rows, columns>;
};

/// The element type that the tensor cores multiply: T, or float16 with an fp8 cache.
template <class T, Config config>
using Operand = typename Cache<T, config.has_float8_cache>::Operand;

/// Flips the signs of the 16 rows of a tile from `first_row`, by one warp.
template <class Tile>
TILE_DEVICE void negate_rows(Tile& rows, int first_row) {
#pragma unroll 1
  for (int i = 0; i < 16 * Tile::panel_count; ++i) {
    auto* line = reinterpret_cast<u32*>(rows.panels[i / 16].from_row(first_row + i % 16));
    line[tile::lane_index()] ^= 0x80008000U;
  }
  __syncwarp();
}

/// Finds the keys and values of one KV head of one sequence. A key is live if any query sees it.
/// The values of dead keys must be loaded as zeros: their weights are 0, but 0 times NaN is NaN.
template <class T, Config config>
class KvLocator {
 public:
  using Element = typename Cache<T, config.has_float8_cache>::Element;

  TILE_DEVICE KvLocator(const Batch& batch, const Sequence<int>& sequence, int kv_head)
      : batch_(batch),
        live_(batch.visible_keys(sequence, 0, sequence.q_len - 1)),
        sequence_(sequence.index),
        begin_(sequence.kv_begin),
        kv_head_(kv_head) {}

  /// Loads the page table's entry for a key. It is clamped only at its use, so nothing stalls on
  /// the load here.
  TILE_DEVICE int entry_of(int key) const {
    if (!config.indexing.is_paged || key >= live_.end) return 0;
    const int entry = begin_ + static_cast<u32>(key) / page_size;
    return batch_.page_table.at_offset(sequence_ * static_cast<int>(batch_.table_row_stride) +
                                       entry * static_cast<int>(batch_.page_table.stride));
  }

  /// Whether `count` keys from `key` on are all live.
  TILE_DEVICE bool are_live(int key, int count = 1) const {
    return key >= live_.begin && key + count <= live_.end;
  }
  /// Where a key starts in `cache`, which is batch.k or batch.v; null if it is dead.
  TILE_DEVICE const Element* locate(const HeadTensor& cache, int key, int entry) const {
    const i64 offset = cache.offset(outer_of(entry), row_of(key), kv_head_);
    return are_live(key) ? static_cast<const Element*>(cache.data) + offset : nullptr;
  }
  /// A key's TMA coordinates, from `column` on.
  TILE_DEVICE tile::Coordinates coordinates(int key, int entry, int column) const {
    return {column, kv_head_, row_of(key), outer_of(entry)};
  }

 private:
  static constexpr u32 page_size = tile::max(config.page_size, 1);

  TILE_DEVICE int outer_of(int entry) const {
    if (!config.indexing.is_paged) return config.indexing.is_dense() ? sequence_ : 0;
    return tile::clamp(entry, 0, static_cast<int>(batch_.pages) - 1);
  }
  TILE_DEVICE int row_of(int key) const {
    return config.indexing.is_paged ? static_cast<u32>(key) % page_size : begin_ + key;
  }

  const Batch& batch_;
  Range<int> live_;
  int sequence_;
  int begin_;
  int kv_head_;
};

}  // namespace opkiln::attention
