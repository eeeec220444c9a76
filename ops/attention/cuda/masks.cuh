// Which keys a tile's rows see: the causal mask, windows, spans, a mask tensor and missing slots.
#pragma once

#include "ops/attention/cuda/kv_loads.cuh"
#include "ops/attention/cuda/scores.cuh"

namespace opkiln::attention {

/// The keys of several queries, before any mask tensor.
struct SeenKeys {
  Range<int> by_any;
  Range<int> by_all;
};

/// By a whole warp: the keys of a sequence's queries from `first` to `last`.
template <Config config>
TILE_DEVICE SeenKeys seen_keys(const Batch& batch, const Sequence<int>& sequence, int first,
                               int last) {
  if constexpr (!config.masking.has_spans) {
    return {batch.visible_keys(sequence, first, last, config.masking),
            batch.visible_keys(sequence, last, first, config.masking)};
  } else {
    Range<int> any{sequence.kv_len, 0};
    Range<int> all{0, sequence.kv_len};
#pragma unroll 1
    for (int query = first + tile::lane_index(); query <= last; query += tile::warp_size) {
      const Range<int> own = batch.keys_of(sequence, query, config.masking);
      any = any.hull(own);
      all = all.within(own);
    }
    const auto least = [](int own) { return __reduce_min_sync(tile::all_lanes, own); };
    const auto most = [](int own) { return __reduce_max_sync(tile::all_lanes, own); };
    return {{least(any.begin), most(any.end)}, {most(all.begin), least(all.end)}};
  }
}

/// Where the keys that a mask tensor covers begin. It may be negative.
template <Config config>
TILE_DEVICE int first_masked_key(const Batch& batch, const Sequence<int>& sequence) {
  return sequence.kv_len - (config.has_mask() ? static_cast<int>(batch.mask_keys) : 0);
}

/// By a whole warp: a bit for each of the 32 keys from `first_key` on whose slot is none.
template <Config config>
TILE_DEVICE u32 missing_slots(const Batch& batch, const Sequence<int>& sequence, int first_key) {
  const KvLocator<tile::float16, config> slots(batch, sequence, 0, {});
  const int key = first_key + tile::lane_index();
  return __ballot_sync(tile::all_lanes, !slots.is_live(key, slots.entry_of(key)));
}

/// Masks the scores of a warp's `m_tiles` tiles of 16 rows. It keeps only the keys that all rows
/// see, and finds each row's own in the few blocks that reach past them.
template <Config config, int pack, int m_tiles = 1>
class RowMask {
 public:
  TILE_DEVICE RowMask(const Batch& batch, const Sequence<int>& sequence, const RowMap<pack>& rows)
      : batch_(batch), sequence_(sequence), rows_(rows) {
    if constexpr (is_banded) {
      common_.end =
          batch.visible_keys(sequence, rows.first_token, rows.first_token, config.masking).end;
    } else {
      common_ = seen_keys<config>(batch, sequence, token_of(0), token_of(16 * m_tiles - 1)).by_all;
    }
  }

  /// Whether apply() may change any score of the `keys` keys from `first_key` on.
  TILE_DEVICE bool touches(int first_key, int keys) const {
    const Range<int> common = common_keys(0, 16 * m_tiles - 1, first_key);
    return config.indexing.is_sparse || common.end < keys || common.begin > 0 ||
           reaches_mask(first_key + keys);
  }

  /// Masks the 16 rows from 16 * m_tile on. Most blocks reach no edge, and skip every loop.
  template <int count>
  TILE_DEVICE void apply(float (&scores)[count], int first_key, const ScoreScale<config>& scaling,
                         int m_tile = 0) const {
    const int lane = tile::lane_index();
    const int own_key = first_key + lane % 4 * 2;
    const auto own_row = [&](int h) { return 16 * m_tile + lane / 4 + 8 * h; };
    if constexpr (config.has_mask()) {
      if (reaches_mask(first_key + 2 * count)) {
#pragma unroll
        for (int h = 0; h < 2; ++h) apply_tensor(scores, h, 16 * m_tile, first_key, scaling);
      }
    }
    const Range<int> common = common_keys(16 * m_tile, 16 * m_tile + 15, first_key);
    if (common.end < 2 * count) {
      const int ends[2] = {keys_of(own_row(0), own_key).end, keys_of(own_row(1), own_key).end};
      hide_if(scores, [&](int h, int column) { return column >= ends[h]; });
    }
    if (common.begin > 0) {
      const int begins[2] = {keys_of(own_row(0), own_key).begin,
                             keys_of(own_row(1), own_key).begin};
      hide_if(scores, [&](int h, int column) { return column < begins[h]; });
    }
    if constexpr (config.indexing.is_sparse) {
#pragma unroll
      for (int first = 0; first < 2 * count; first += 32) {
        const u32 missing = missing_slots<config>(batch_, sequence_, first_key + first);
        hide_if(scores, [&](int /*h*/, int column) {
          return column / 32 == first / 32 && (missing >> lane % 4 * 2 & 1U << column % 32) != 0;
        });
      }
    }
  }

 private:
  /// Whether a row's keys follow from the first row's: they are the same, or move with its token.
  static constexpr bool is_banded = !config.masking.is_two_sided && !config.masking.has_spans;

  /// `hides(h, column)` gets the column as counted from this lane's first.
  template <int count, class Hides>
  static TILE_DEVICE void hide_if(float (&scores)[count], Hides hides) {
#pragma unroll
    for (int i = 0; i < count; ++i) {
      if (hides(i / 2 % 2, i / 4 * 8 + i % 2)) scores[i] = -tile::infinity;
    }
  }

  /// A padding row counts as the last query.
  TILE_DEVICE int token_of(u32 row) const {
    return tile::min<int>(rows_.first_token + (rows_.first_row + row) / pack, rows_.end_token - 1);
  }
  /// A row's keys, counted from `origin`.
  TILE_DEVICE Range<int> keys_of(u32 row, int origin) const {
    if constexpr (is_banded) {
      const int end = common_.end - origin +
                      static_cast<int>(batch_.causal ? (rows_.first_row + row) / pack : 0);
      return {end - static_cast<int>(batch_.window), end};
    } else {
      const Range<int> keys = batch_.keys_of(sequence_, token_of(row), config.masking);
      return {keys.begin - origin, keys.end - origin};
    }
  }
  /// Keys that all of these rows see, counted from `origin`.
  TILE_DEVICE Range<int> common_keys(u32 first_row, u32 last_row, int origin) const {
    if (!is_banded) return {common_.begin - origin, common_.end - origin};
    return {keys_of(last_row, origin).begin, keys_of(first_row, origin).end};
  }

  TILE_DEVICE bool reaches_mask(int end_key) const {
    return config.has_mask() && end_key > first_masked_key<config>(batch_, sequence_);
  }

  template <int count>
  TILE_DEVICE void apply_tensor(float (&scores)[count], int h, int first_row, int first_key,
                                const ScoreScale<config>& scaling) const {
    constexpr MaskKind kind = config.masking.mask;
    using Half = tile::Conditional<kind == MaskKind::bfloat16, tile::bfloat16, tile::float16>;
    using Entry = tile::Conditional<kind == MaskKind::boolean, tile::u8,
                                    tile::Conditional<kind == MaskKind::float32, float, Half>>;
    // With a fresh lane, these addresses are not kept in registers through the main loop.
    const u32 lane = tile::fresh_lane_index();
    const u32 row = first_row + lane / 4 + 8 * h;
    const int own_key = first_key + lane % 4 * 2;
    const int head = rows_.first_head + (rows_.first_row + row) % pack;
    const Entry* entries = static_cast<const Entry*>(batch_.mask.data) +
                           batch_.mask_offset(sequence_, token_of(row), head) + own_key;
    const u32 own_place = own_key - first_masked_key<config>(batch_, sequence_);
    const u32 covered = batch_.mask_keys;
    const auto apply_entry = [&](int i, Entry entry) {
      float& score = scores[i / 2 * 4 + 2 * h + i % 2];
      if constexpr (kind == MaskKind::boolean) {
        if (entry == 0) score = -tile::infinity;
      } else {
        score = scaling.with_bias(score, tile::to_float(entry));
      }
    };
    struct alignas(2 * sizeof(Entry)) Pair {
      Entry first, second;
    };
    // Inside an aligned mask, a load takes two entries and needs no test.
    const bool is_inside = own_place < covered && own_place + 2 * count - 7 < covered &&
                           reinterpret_cast<tile::u64>(entries) % sizeof(Pair) == 0;
    if (__all_sync(tile::all_lanes, is_inside)) {
#pragma unroll
      for (int i = 0; i < count / 2; i += 2) {
        const Pair pair = *reinterpret_cast<const Pair*>(entries + 4 * i);
        apply_entry(i, pair.first);
        apply_entry(i + 1, pair.second);
      }
      // prefill_wgmma and prefill_mma run backward, and read the block before this one next.
      const int ahead = static_cast<int>(lane % 4) * (count / 2) - 2 * count;
      if (own_place + ahead < covered) tile::prefetch_to_l1(entries + ahead);
      return;
    }
#pragma unroll
    for (int i = 0; i < count / 2; ++i) {
      const int column = i / 2 * 8 + i % 2;
      apply_entry(
          i, own_place + column < covered ? entries[column] : Entry{kind == MaskKind::boolean});
    }
  }

  const Batch& batch_;
  const Sequence<int>& sequence_;
  RowMap<pack> rows_;
  Range<int> common_;  ///< If banded, just the end of the keys of `rows_.first_token`.
};

}  // namespace opkiln::attention
