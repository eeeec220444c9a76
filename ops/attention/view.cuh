// One view of a dense, packed or paged attention call, for the host and the device alike. Whatever
// its index tensors hold, every place that it gives lies inside its tensor.
#pragma once

#include "tile/portable.cuh"

namespace opkiln::attention {

using tile::i64;
using tile::u32;

/// Rows of heads. `outer` steps over a dense batch or over pages, and is 0 for packed rows.
struct Heads {
  void* data;
  i64 outer;
  i64 row;
  i64 head;
  i64 column;

  [[nodiscard]] TILE_PORTABLE i64 offset(i64 outer_index, i64 row_index, i64 head_index) const {
    return (outer_index * outer) + (row_index * row) + (head_index * head);
  }
};

/// An int32 or int64 tensor.
struct Indices {
  const void* data;
  i64 stride;  ///< In 32-bit words, as are offsets.
  bool is_wide;

  /// As an int, an int64 gives its low half, which holds every value that is valid there.
  template <class Int>
  [[nodiscard]] TILE_PORTABLE Int at_offset(Int offset) const {
    const int* word = static_cast<const int*>(data) + offset;
    return sizeof(Int) == 8 && is_wide ? static_cast<Int>(*reinterpret_cast<const i64*>(word))
                                       : *word;
  }
  /// Held to [0, most].
  template <class Int>
  [[nodiscard]] TILE_PORTABLE Int at(Int index, Int most) const {
    const Int offset = index * static_cast<Int>(stride);
    const Int value = at_offset(offset);
    if (sizeof(Int) == 8) return tile::clamp<Int>(value, 0, most);
    const int high = is_wide ? static_cast<const int*>(data)[offset + 1] : value;
    if (high < 0) return 0;
    return is_wide && high > 0
               ? most
               : static_cast<Int>(tile::min(static_cast<u32>(value), static_cast<u32>(most)));
  }
};

/// A small floating tensor, or the number that stands for all its elements.
struct Numbers {
  enum class Kind : tile::u8 { number, float32, bfloat16, float16 };

  const void* data;
  i64 stride;
  float number;
  Kind kind;
};

/// With pages, kv_begin counts entries of the page table; otherwise it counts rows.
template <class Int>
struct Sequence {
  Int index;
  Int q_begin;
  Int q_len;
  Int kv_begin;
  Int kv_len;
};

/// The highest offsets up to a sequence's first, its own included.
template <class Int>
struct Floors {
  Int q = 0;
  Int kv = 0;
};

/// Keys [begin, end), which may be empty or inverted.
template <class Int>
struct Keys {
  Int begin;
  Int end;
};

/// The tensors that a call describes its sequences by. A dense call has none.
struct Form {
  bool has_q_offsets;
  bool has_kv_offsets;
  bool is_paged;

  [[nodiscard]] TILE_PORTABLE constexpr bool is_dense() const {
    return !has_q_offsets && !is_paged;
  }
  [[nodiscard]] TILE_PORTABLE constexpr bool has_packed_keys() const {
    return has_kv_offsets && !is_paged;
  }
};

struct View {
  Heads q;
  Heads k;
  Heads v;
  Heads out;
  Heads lse;
  Indices q_offsets;
  Indices kv_offsets;  ///< Of rows when packed, and of a flat page table's entries.
  Indices kv_lens;
  Indices page_table;
  i64 table_row_stride;  ///< In 32-bit words; 0 for a flat table.
  Numbers sinks;         ///< -inf if there are none.
  Numbers k_scale;
  Numbers v_scale;
  float scale;
  float softcap;  ///< See caps_scores().

  i64 batch;
  i64 q_rows;   ///< Of one sequence if dense, and otherwise of all.
  i64 kv_rows;  ///< The same; with pages, the entries that a sequence could use.
  i64 pages;
  i64 page_size;
  i64 heads;
  i64 kv_heads;
  i64 d;
  i64 dv;
  i64 window;  ///< No limit is as long as any sequence can be.
  Form form;
  bool causal;
  bool has_lse;
  bool has_extras;        ///< An lse, sinks, or a v_scale in a tensor.
  bool has_float8_cache;  ///< Otherwise the keys and values have the dtype of q.

  /// 0 is no cap. Nor is one near the end of float32's range, infinity included.
  [[nodiscard]] TILE_PORTABLE bool caps_scores() const {
    return softcap != 0 && softcap < 0x1P100F;
  }

  /// Packed rows after the last sequence, and before the first, count as two more with no keys.
  [[nodiscard]] TILE_PORTABLE i64 sequence_count() const {
    return form.is_dense() ? batch : batch + 2;
  }

  /// For a walk through the sequences in order, from `floors` of zero.
  [[nodiscard]] TILE_PORTABLE Sequence<i64> next_sequence(i64 index, Floors<i64>& floors) const {
    const Sequence<i64> given = given_sequence(index, form);
    floors = {tile::max(floors.q, given.q_begin), tile::max(floors.kv, given.kv_begin)};
    return held_to(floors, given, form);
  }

  /// Holds a sequence's offsets to those before it, so that no two sequences share a row. Only
  /// the starts in a flat page table may come in any order.
  template <class Int>
  [[nodiscard]] TILE_PORTABLE Sequence<Int> held_to(Floors<Int> floors, Sequence<Int> sequence,
                                                    Form known) const {
    const auto hold = [](Int floor, Int& begin, Int& length) {
      length = tile::max<Int>(begin + length - floor, 0);
      begin = floor;
    };
    if (known.has_q_offsets && sequence.index <= static_cast<Int>(batch)) {
      hold(floors.q, sequence.q_begin, sequence.q_len);
    }
    if (known.has_packed_keys()) hold(floors.kv, sequence.kv_begin, sequence.kv_len);
    return sequence;
  }

  /// By its own offsets alone. A kernel knows the form as it compiles, and may know that ints are
  /// enough.
  template <class Int>
  [[nodiscard]] TILE_PORTABLE Sequence<Int> given_sequence(Int index, Form known) const {
    const auto count = static_cast<Int>(batch);
    const auto queries = static_cast<Int>(q_rows);
    const auto keys = static_cast<Int>(kv_rows);
    if (known.is_dense()) return {index, 0, queries, 0, keys};
    const auto q_offset = [&](Int i) { return known.has_q_offsets ? q_offsets.at(i, queries) : i; };
    const bool is_real = index < count;
    const Int begin = q_offset(tile::min(index, count));
    const Int end = q_offset(is_real ? index + 1 : 0);
    const Int q_begin = index > count ? 0 : begin;
    const Int q_end = index == count ? queries : end;
    const Int kv_begin = is_real && known.has_kv_offsets ? kv_offsets.at(index, keys) : 0;
    Int kv_len = 0;
    if (is_real && known.is_paged) {
      kv_len = kv_lens.at(index, (keys - kv_begin) * static_cast<Int>(page_size));
    } else if (is_real) {
      kv_len = tile::max<Int>(kv_offsets.at(index + 1, keys) - kv_begin, 0);
    }
    return {index, q_begin, tile::max<Int>(q_end - q_begin, 0), kv_begin, kv_len};
  }

  /// The keys that any of the queries from `first` to `last` of a sequence sees. Those that none
  /// of its queries sees may hold anything.
  template <class Int>
  [[nodiscard]] TILE_PORTABLE Keys<Int> seen_by(const Sequence<Int>& sequence, Int first,
                                                Int last) const {
    if (!causal) return {0, sequence.kv_len};
    const Int lead = sequence.kv_len - sequence.q_len + 1;
    const Int reach = static_cast<Int>(window);
    return {tile::max(first + lead, reach) - reach, last + lead};
  }

  /// Where a key that is below kv_len lies in `k` or `v`, in elements.
  [[nodiscard]] TILE_PORTABLE i64 key_offset(const Heads& cache, const Sequence<i64>& sequence,
                                             i64 key, i64 kv_head) const {
    if (!form.is_paged) return cache.offset(sequence.index, sequence.kv_begin + key, kv_head);
    const i64 entry = (sequence.index * table_row_stride) +
                      ((sequence.kv_begin + (key / page_size)) * page_table.stride);
    return cache.offset(tile::clamp<i64>(page_table.at_offset(entry), 0, pages - 1),
                        key % page_size, kv_head);
  }
};

}  // namespace opkiln::attention
