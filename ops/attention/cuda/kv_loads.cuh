// Finds keys and values in packed, paged or sparse memory, and gathers rows of them with cp.async.
#pragma once

#include "ops/attention/cuda/epilogue.cuh"
#include "ops/attention/cuda/float8.cuh"
#include "tile/shared_tile.cuh"
#include "tile/tma.cuh"

namespace opkiln::attention {

inline constexpr int copied_rows = 16;

/// By one warp: starts copying `count` rows into `to`, from `row` on, which is a multiple of 4.
/// Lane `first_lane + i` has the source of row i in `own`, or null for zeros. Padding columns get
/// zeros.
template <bool once = false, class Tile, class T>
TILE_DEVICE void copy_rows(Tile& to, int row, const T* own, int first_lane,
                           int count = copied_rows) {
  // Each instruction copies 128 bytes of each of four rows.
  const int own_row = tile::lane_index() / 8;
  const int own_column = tile::lane_index() % 8 * 8;
#pragma unroll 4
  for (int i = 0; i < count; i += 4) {
    const auto* from = reinterpret_cast<const T*>(
        __shfl_sync(tile::all_lanes, reinterpret_cast<tile::u64>(own), first_lane + i + own_row));
    const u32 first = row + i;
    const u32 address = to.panels[0].chunk_address(first % 8 + own_row, own_column) +
                        first / 8 * 8 * tile::line_bytes;
#pragma unroll
    for (int panel = 0; panel < Tile::panel_count; ++panel) {
      const int column = panel * tile::tile_depth + own_column;
      const bool exists = Tile::columns % tile::tile_depth == 0 || column < Tile::columns;
      const int bytes = from != nullptr && exists ? 16 : 0;
      tile::copy_async<once>(address + panel * sizeof(to.panels[0]), from + column, bytes);
    }
  }
}

template <bool once = false, int rows, int columns>
TILE_DEVICE void copy_rows(Float8Tile<rows, columns>& to, int row, const tile::float8_e4m3fn* own,
                           int first_lane, int count = copied_rows) {
  copy_rows<once>(to.pairs, row, reinterpret_cast<const tile::float16*>(own), first_lane, count);
}

template <bool once = false, int rows, int columns>
TILE_DEVICE void copy_rows(tile::SharedTile<tile::float8_e4m3fn, rows, columns>& to, int row,
                           const tile::float8_e4m3fn* own, int first_lane, int count) {
  copy_rows<once>(reinterpret_cast<Float8Tile<rows, columns>&>(to), row, own, first_lane, count);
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

/// Where rows of an Element land in a tile of wider ones, for widen_in_place(); else the tile.
template <class Element, class Tile>
TILE_DEVICE auto& landing_in(Tile& to) {
  if constexpr (sizeof(Element) < sizeof(typename Tile::Element)) {
    return bytes_in(to);
  } else {
    return to;
  }
}

/// The start of the query in a row of `rows`, or null for padding.
template <class T, Config config, int pack>
TILE_DEVICE auto* query_at(const Batch& batch, const Sequence<int>& sequence,
                           const RowMap<pack>& rows, u32 row) {
  using Element = typename Cache<T, config.has_float8_queries>::Element;
  row += rows.first_row;
  const int token = rows.first_token + row / pack;
  const i64 offset =
      batch.q.offset(sequence.index, sequence.q_begin + token, rows.first_head + row % pack);
  return token < rows.end_token ? static_cast<const Element*>(batch.q.data) + offset : nullptr;
}

/// Whether v is separate memory, and not the first columns of k. The host plans without pointers,
/// so only the device can tell.
template <Config config>
TILE_DEVICE bool has_own_values(const Batch& batch) {
  const HeadTensor& k = batch.k;
  const HeadTensor& v = batch.v;
  if (!config.is_latent() || config.dv > config.d - config.d_rope) return true;
  return (k.data != v.data) | (k.outer != v.outer) | (k.row != v.row) | (k.head != v.head);
}

/// Flips the signs of the 16 rows of a tile from `first_row`, by one warp.
template <class Tile>
TILE_DEVICE void negate_rows(Tile& rows, int first_row) {
#pragma unroll 1
  for (int i = 0; i < 16 * Tile::panel_count; ++i) {
    auto* line = reinterpret_cast<u32*>(rows.panels[i / 16].from_row(first_row + i % 16));
    line[tile::lane_index()] ^= sizeof(typename Tile::Element) == 1 ? 0x80808080U : 0x80008000U;
  }
  __syncwarp();
}

/// Finds the keys and values of one KV head of one sequence. The live keys run from the first that
/// any query sees to the last.
/// The values of dead keys must be loaded as zeros: their weights are 0, but 0 times NaN is NaN.
template <class T, Config config>
class KvLocator {
 public:
  using Element = typename Cache<T, config.has_float8_cache>::Element;

  /// With spans, `spanned` is the live keys. Otherwise they follow from the sequence.
  TILE_DEVICE KvLocator(const Batch& batch, const Sequence<int>& sequence, int kv_head,
                        const Range<int>& spanned)
      : batch_(batch),
        live_(config.masking.has_spans
                  ? spanned
                  : batch.visible_keys(sequence, 0, sequence.q_len - 1, config.masking)),
        sequence_(sequence.index),
        begin_(sequence.kv_begin),
        kv_head_(kv_head) {}

  /// Loads a key's entry of the page table, or its slot. It is checked only at its use, so nothing
  /// stalls on the load here.
  TILE_DEVICE int entry_of(int key) const {
    if (!(config.indexing.is_paged || is_sparse) || key >= live_.end) return 0;
    const int entry = is_sparse ? key : begin_ + static_cast<u32>(key) / page_size;
    const int offset = sequence_ * static_cast<int>(batch_.table_row_stride) +
                       entry * static_cast<int>(batch_.page_table.stride);
    if (config.has_int64_slots && batch_.page_table.at_offset(offset + 1) != 0) return -1;
    return batch_.page_table.at_offset(offset);
  }

  /// Whether `count` keys from `key` on are all live, if they have slots.
  TILE_DEVICE bool are_live(int key, int count = 1) const {
    return key >= live_.begin && key + count <= live_.end;
  }
  TILE_DEVICE bool is_live(int key, int entry) const {
    return are_live(key) &&
           (!is_sparse || static_cast<u32>(entry) < static_cast<u32>(batch_.pages) * page_size);
  }
  /// Whether TMA would bring dead keys among these. Past a dense sequence's end it brings zeros.
  TILE_DEVICE bool brings_dead(int key, int count) const {
    const int stored = static_cast<int>(batch_.kv_rows) - key;
    return !are_live(key, config.indexing.is_dense() ? tile::min(count, stored) : count);
  }
  /// By one warp: zeroes the dead ones among some rows of a tile of values from `first_key` on.
  template <class Tile>
  TILE_DEVICE void clear_dead(Tile& values, int first_key, Range<int> rows) const {
    const u32 lane = tile::fresh_lane_index();
#pragma unroll 1
    for (int first = rows.begin; first < rows.end; first += 4) {
      const int row = first + lane / 8;
      if (are_live(first_key + row)) continue;
#pragma unroll
      for (auto& panel : values.panels)
        reinterpret_cast<uint4*>(panel.from_row(row))[lane % 8] = {};
    }
    __syncwarp();
  }

  /// Where a key starts in `cache`, which is one of the batch's; null if it is dead.
  TILE_DEVICE const Element* locate(const HeadTensor& cache, int key, int entry) const {
    const i64 offset = cache.offset(outer_of(entry), row_of(key, entry), kv_head_);
    return is_live(key, entry) ? static_cast<const Element*>(cache.data) + offset : nullptr;
  }
  /// copy_rows() of whole keys, where each lane has found one.
  template <bool once = false, class Tile>
  TILE_DEVICE void copy_keys(Tile& to, int row, int key, int entry, int first_lane,
                             int count) const {
    if constexpr (config.d_rope == 0) {
      copy_rows<once>(to, row, locate(batch_.k, key, entry), first_lane, count);
    } else {
      using Tiles = Cache<T, config.has_float8_cache>;
      struct Parts {
        typename Tiles::template Tile<Tile::rows, config.d - config.d_rope> first;
        typename Tiles::template Tile<Tile::rows, config.d_rope> rope;
      };
      static_assert(sizeof(Parts) == sizeof(Tile));
      auto& parts = reinterpret_cast<Parts&>(to);
      copy_rows<once>(parts.first, row, locate(batch_.k, key, entry), first_lane, count);
      copy_rows<once>(parts.rope, row, locate(batch_.k_rope, key, entry), first_lane, count);
    }
  }
  /// By a whole warp: prefetches every `step`-th key from each lane's `key` on, with its value. L2
  /// never goes stale, so this is safe while the previous kernel may still be writing the cache.
  TILE_DEVICE void prefetch(int key, int end_key, int step) const {
#pragma unroll 1
    for (; key < end_key; key += step) {
      if (!are_live(key)) continue;
      const int entry = entry_of(key);
      const auto prefetch_row = [&](const HeadTensor& cache, int width) {
        const Element* row = locate(cache, key, entry);
#pragma unroll
        for (int column = 0; column < width; column += tile::line_bytes / int{sizeof(Element)})
          tile::prefetch_to_l2(row + column);
      };
      prefetch_row(batch_.k, config.d - config.d_rope);
      prefetch_row(batch_.k_rope, config.d_rope);
      if (has_own_values<config>(batch_)) prefetch_row(batch_.v, config.dv);
    }
    __syncwarp();
  }
  /// A key's TMA coordinates, from `column` on.
  TILE_DEVICE tile::Coordinates coordinates(int key, int entry, int column) const {
    return {column, kv_head_, row_of(key, entry), outer_of(entry)};
  }

 private:
  static constexpr u32 page_size = tile::max(config.page_size, 1);
  static constexpr bool is_sparse = config.indexing.is_sparse;

  TILE_DEVICE int outer_of(int entry) const {
    if (is_sparse) return static_cast<u32>(entry) / page_size;
    if (!config.indexing.is_paged) return config.indexing.is_dense() ? sequence_ : 0;
    return tile::clamp(entry, 0, static_cast<int>(batch_.pages) - 1);
  }
  TILE_DEVICE int row_of(int key, int entry) const {
    if (is_sparse) return static_cast<u32>(entry) % page_size;
    return config.indexing.is_paged ? static_cast<u32>(key) % page_size : begin_ + key;
  }

  const Batch& batch_;
  Range<int> live_;
  int sequence_;
  int begin_;
  int kv_head_;
};

}  // namespace opkiln::attention
