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
  i64 stride;
  bool is_given;
  bool is_wide;

  /// The element this many elements past the first, held to [0, most].
  [[nodiscard]] TILE_PORTABLE i64 at_offset(i64 offset, i64 most) const {
    const i64 value =
        is_wide ? static_cast<const i64*>(data)[offset] : static_cast<const int*>(data)[offset];
    return tile::max<i64>(tile::min(value, most), 0);
  }
  [[nodiscard]] TILE_PORTABLE i64 at(i64 index, i64 most) const {
    return at_offset(index * stride, most);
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

/// Keys [begin, end), which may be empty or inverted.
template <class Int>
struct Keys {
  Int begin;
  Int end;
};

struct View {
  enum class Form : tile::u8 { dense, packed, paged };

  Heads q;
  Heads k;
  Heads v;
  Heads out;
  Heads lse;
  Indices q_offsets;
  Indices kv_offsets;  ///< Of rows when packed, and of a flat page table's entries.
  Indices kv_lens;
  Indices page_table;
  i64 table_row_stride;  ///< 0 for a flat table.
  Numbers sinks;         ///< -inf if there are none.
  Numbers k_scale;
  Numbers v_scale;
  float scale;
  float softcap;  ///< 0 if there is none.

  i64 batch;
  i64 q_rows;   ///< Of one sequence if dense, and otherwise of all.
  i64 kv_rows;  ///< The same; with pages, the length of the table's last axis.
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

  /// Packed rows after the last sequence, and before the first, count as two more with no keys.
  [[nodiscard]] TILE_PORTABLE i64 sequence_count() const {
    return form == Form::dense ? batch : batch + 2;
  }

  template <class Int = i64>
  [[nodiscard]] TILE_PORTABLE Sequence<Int> sequence(i64 index) const {
    i64 q_begin = 0;
    i64 q_end = q_rows;
    i64 kv_begin = 0;
    i64 kv_len = kv_rows;
    if (form != Form::dense) {
      const auto q_offset = [&](i64 i) { return q_offsets.is_given ? q_offsets.at(i, q_rows) : i; };
      if (index <= batch) q_begin = q_offset(index);
      if (index != batch) q_end = q_offset(index < batch ? index + 1 : 0);
      if (index < batch && kv_offsets.is_given) kv_begin = kv_offsets.at(index, kv_rows);
      if (index >= batch) {
        kv_len = 0;
      } else if (form == Form::packed) {
        kv_len = tile::max<i64>(kv_offsets.at(index + 1, kv_rows) - kv_begin, 0);
      } else {
        kv_len = kv_lens.at(index, pages == 0 ? 0 : (kv_rows - kv_begin) * page_size);
      }
    }
    return {static_cast<Int>(index), static_cast<Int>(q_begin),
            static_cast<Int>(tile::max<i64>(q_end - q_begin, 0)), static_cast<Int>(kv_begin),
            static_cast<Int>(kv_len)};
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
    if (form != Form::paged) return cache.offset(sequence.index, sequence.kv_begin + key, kv_head);
    const i64 entry = (sequence.index * table_row_stride) +
                      ((sequence.kv_begin + (key / page_size)) * page_table.stride);
    return cache.offset(page_table.at_offset(entry, pages - 1), key % page_size, kv_head);
  }
};

}  // namespace opkiln::attention
