// Any attention call as one batch of sequences, for the host and the device. Offsets, lengths,
// spans and page ids are clamped, so no value in them leads outside a tensor.
#pragma once

#include "tile/portable.cuh"

namespace opkiln::attention {

using tile::i64;
using tile::u32;

/// A tensor as [outer, row, head, column], by its strides. `outer` steps over a dense batch or over
/// pages, and is 0 for packed rows.
struct HeadTensor {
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
struct IndexTensor {
  const void* data;
  i64 stride;  ///< In 32-bit words, like the offset that at_offset() takes.
  bool is_int64;

  /// Does not clamp. If Int is int, an int64 gives its low half, which holds every valid value.
  template <class Int>
  [[nodiscard]] TILE_PORTABLE Int at_offset(Int offset) const {
    const int* word = static_cast<const int*>(data) + offset;
    return sizeof(Int) == 8 && is_int64 ? static_cast<Int>(*reinterpret_cast<const i64*>(word))
                                        : *word;
  }
  /// Reads entry `index`, clamped to [0, most].
  template <class Int>
  [[nodiscard]] TILE_PORTABLE Int at(Int index, Int most) const {
    return clamped_at(index * static_cast<Int>(stride), most);
  }
  template <class Int>
  [[nodiscard]] TILE_PORTABLE Int clamped_at(Int offset, Int most) const {
    const Int value = at_offset(offset);
    if (sizeof(Int) == 8) return tile::clamp<Int>(value, 0, most);
    const int high = is_int64 ? static_cast<const int*>(data)[offset + 1] : value;
    if (high < 0) return 0;
    return is_int64 && high > 0
               ? most
               : static_cast<Int>(tile::min(static_cast<u32>(value), static_cast<u32>(most)));
  }
};

/// A small tensor of any floating dtype, or one number in its place.
struct FloatTensor {
  enum class Kind : tile::u8 { number, float32, bfloat16, float16 };

  const void* data;
  i64 stride;
  float number;
  Kind kind;
};

/// One sequence's rows of q, and its keys. With pages, `kv_begin` counts entries of the page table.
template <class Int>
struct Sequence {
  Int index;
  Int q_begin;
  Int q_len;
  Int kv_begin;
  Int kv_len;
};

/// The least offsets that a sequence may start at: the running maxima of those so far.
template <class Int>
struct MinOffsets {
  Int q = 0;
  Int kv = 0;
};

/// [begin, end), which is empty if it is inverted.
template <class Int>
struct Range {
  [[nodiscard]] TILE_PORTABLE Int size() const { return end - begin; }
  [[nodiscard]] TILE_PORTABLE Range within(Range other) const {
    return {tile::max(begin, other.begin), tile::min(end, other.end)};
  }
  /// The least range that holds both.
  [[nodiscard]] TILE_PORTABLE Range hull(Range other) const {
    if (other.end <= other.begin) return *this;
    return end <= begin ? other : Range{tile::min(begin, other.begin), tile::max(end, other.end)};
  }

  Int begin;
  Int end;
};

/// Which index tensors describe a call's sequences. A dense call has none.
struct Indexing {
  bool has_q_offsets;
  bool has_kv_offsets;
  bool is_paged;
  /// Each query is a sequence of its own, and `page_table` has the slot of each of its keys.
  bool is_sparse;

  [[nodiscard]] TILE_PORTABLE constexpr bool is_dense() const {
    return !has_q_offsets && !is_paged && !is_sparse;
  }
  /// Whether all sequences have the same lengths, which follow from shapes.
  [[nodiscard]] TILE_PORTABLE constexpr bool is_uniform() const { return is_dense() || is_sparse; }
  [[nodiscard]] TILE_PORTABLE constexpr bool has_packed_keys() const {
    return has_kv_offsets && !is_paged;
  }
};

enum class MaskKind : tile::u8 { none, boolean, float32, bfloat16, float16 };

/// What hides keys, besides a causal mask and its window.
struct Masking {
  bool is_two_sided;  ///< A window without a causal mask.
  bool has_spans;
  MaskKind mask;
};

struct Batch {
  HeadTensor q;
  HeadTensor k;
  HeadTensor k_rope;  ///< The keys' last `d_rope` columns. `k` has the rest.
  HeadTensor v;
  HeadTensor out;
  HeadTensor lse;
  IndexTensor q_offsets;
  IndexTensor kv_offsets;  ///< Into the rows of k and v, or into a flat page table.
  IndexTensor kv_lens;
  IndexTensor page_table;
  i64 table_row_stride;  ///< In 32-bit words; 0 for a flat table.
  IndexTensor spans;     ///< Its stride leads from a span's begin to its end.
  i64 span_outer_stride;
  i64 span_row_stride;
  HeadTensor mask;
  FloatTensor sinks;  ///< -inf if there are none.
  /// These three are indexed by KV head.
  FloatTensor q_scale;
  FloatTensor k_scale;
  FloatTensor v_scale;
  float scale;
  float softcap;  ///< 0 for none. See caps_scores().

  i64 sequences;
  i64 q_rows;   ///< The queries of one sequence if dense, and otherwise of all sequences.
  i64 kv_rows;  ///< The same for keys. With pages, the length of the page table's last axis.
  i64 pages;
  i64 page_size;
  i64 heads;
  i64 kv_heads;
  i64 d;
  i64 d_rope;
  i64 dv;
  i64 window;  ///< Without a window, the most keys that a sequence could have.
  i64 mask_keys;
  Indexing indexing;
  Masking masking;
  bool causal;
  bool has_lse;
  bool has_slow_epilogue;  ///< Whether the epilogue has an lse, sinks, or a tensor for v_scale.
  bool has_float8_cache;   ///< Otherwise the keys and values have the dtype of q.

  /// A softcap of 0 means no cap, as does one near the end of float32's range, or infinite.
  [[nodiscard]] TILE_PORTABLE bool caps_scores() const {
    return softcap != 0 && softcap < 0x1P100F;
  }

  /// The most keys that a sequence could have.
  [[nodiscard]] TILE_PORTABLE i64 most_keys() const {
    return indexing.is_paged ? kv_rows * page_size : kv_rows;
  }

  /// Unless uniform, the rows of q after and before all sequences count as two more, with no keys.
  [[nodiscard]] TILE_PORTABLE i64 padded_sequences() const {
    return indexing.is_uniform() ? sequences : sequences + 2;
  }

  /// Reads sequence `index`, clamped. Call it in order of index, with `least` starting at zero.
  [[nodiscard]] TILE_PORTABLE Sequence<i64> next_sequence(i64 index, MinOffsets<i64>& least) const {
    const Sequence<i64> given = read_sequence(index, indexing);
    least = {tile::max(least.q, given.q_begin), tile::max(least.kv, given.kv_begin)};
    return clamped(least, given, indexing);
  }

  /// Moves a sequence's start up to `least`, so that no two sequences share a row even where
  /// offsets decrease. Only the starts in a flat page table may come in any order.
  template <class Int>
  [[nodiscard]] TILE_PORTABLE Sequence<Int> clamped(MinOffsets<Int> least, Sequence<Int> sequence,
                                                    Indexing known) const {
    const auto move_up = [](Int start, Int& begin, Int& length) {
      length = tile::max<Int>(begin + length - start, 0);
      begin = start;
    };
    if (known.has_q_offsets && sequence.index <= static_cast<Int>(sequences)) {
      move_up(least.q, sequence.q_begin, sequence.q_len);
    }
    if (known.has_packed_keys()) move_up(least.kv, sequence.kv_begin, sequence.kv_len);
    return sequence;
  }

  /// Reads a sequence, not yet clamped(). `known` is `indexing`, as a kernel's compile-time value.
  template <class Int>
  [[nodiscard]] TILE_PORTABLE Sequence<Int> read_sequence(Int index, Indexing known) const {
    const auto count = static_cast<Int>(sequences);
    const auto queries = static_cast<Int>(q_rows);
    const auto keys = static_cast<Int>(kv_rows);
    if (known.is_dense()) return {index, 0, queries, 0, keys};
    if (known.is_sparse) return {index, index, 1, 0, keys};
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

  /// The keys that the causal mask and the window leave to any of a sequence's queries from `first`
  /// to `last`. Those that they leave to none of its queries may hold garbage.
  template <class Int>
  [[nodiscard]] TILE_PORTABLE Range<Int> visible_keys(const Sequence<Int>& sequence, Int first,
                                                      Int last, Masking known) const {
    if (!causal && !known.is_two_sided) return {0, sequence.kv_len};
    const Int lead = sequence.kv_len - sequence.q_len + 1;
    const Int reach = static_cast<Int>(window);
    const Int begin = tile::max(first + lead, reach) - reach;
    if (!known.is_two_sided) return {begin, last + lead};
    return {begin, tile::min(last + lead - 1, sequence.kv_len - reach) + reach};
  }

  /// The visible_keys() of one query that also lie in its span.
  template <class Int>
  [[nodiscard]] TILE_PORTABLE Range<Int> keys_of(const Sequence<Int>& sequence, Int query,
                                                 Masking known) const {
    const Range<Int> keys = visible_keys(sequence, query, query, known);
    if (!known.has_spans) return keys;
    const Int at = (sequence.index * static_cast<Int>(span_outer_stride)) +
                   ((sequence.q_begin + query) * static_cast<Int>(span_row_stride));
    return keys.within({spans.clamped_at(at, sequence.kv_len),
                        spans.clamped_at(at + static_cast<Int>(spans.stride), sequence.kv_len)});
  }

  /// Where the mask would have a query's entry for key 0, in elements. It covers the keys from
  /// kv_len - mask_keys on.
  template <class Int>
  [[nodiscard]] TILE_PORTABLE i64 mask_offset(const Sequence<Int>& sequence, Int query,
                                              Int head) const {
    return mask.offset(sequence.index, sequence.q_begin + query, head) +
           ((mask_keys - sequence.kv_len) * mask.column);
  }

  /// Where a key that is below kv_len lies in `k` or `v`, in elements.
  [[nodiscard]] TILE_PORTABLE i64 key_offset(const HeadTensor& cache, const Sequence<i64>& sequence,
                                             i64 key, i64 kv_head) const {
    if (!indexing.is_paged) return cache.offset(sequence.index, sequence.kv_begin + key, kv_head);
    const i64 entry = (sequence.index * table_row_stride) +
                      ((sequence.kv_begin + (key / page_size)) * page_table.stride);
    return cache.offset(tile::clamp<i64>(page_table.at_offset(entry), 0, pages - 1),
                        key % page_size, kv_head);
  }
};

}  // namespace opkiln::attention
