// rope and rope_append_kv for aligned heads of up to 512. The kernel is a few microseconds of
// memory latency, so it does all that it can before the PDL wait.
#pragma once

#include "ops/kv_cache/cuda/append.cuh"

namespace opkiln::kv_cache {

using tile::u64;

template <class T>
inline constexpr bool is_given = !tile::is_same<T, void>;

/// A NaN in each floating dtype.
inline constexpr u32 not_a_number_bits = 0xffffffffU;

/// Volatile, so that it stays on its side of the PDL wait and ahead of the loads that follow it.
template <class Index>
TILE_DEVICE i64 load_index(const Index* address) {
  Index index;
  if constexpr (sizeof(Index) == 4) {
    asm volatile("ld.global.b32 %0, [%1];" : "=r"(index) : "l"(address) : "memory");
  } else {
    asm volatile("ld.global.b64 %0, [%1];" : "=l"(index) : "l"(address) : "memory");
  }
  return index;
}

/// Pins an address's arithmetic here. The compiler would sink it to its use, after the PDL wait.
template <bool is_pinned, class T>
TILE_DEVICE T* computed_here(T* address) {
  if constexpr (is_pinned) asm volatile("" : "+l"(address));
  return address;
}

/// The sum over `lanes` neighbouring lanes, for each of them. The whole warp calls it.
template <int lanes>
TILE_DEVICE float sum_over(float term) {
#pragma unroll
  for (int half = lanes / 2; half > 0; half /= 2) {
    term += __shfl_xor_sync(tile::all_lanes, term, half);
  }
  return term;
}

/// The features of a head that one of its `lanes` holds. Each part is two runs of `lane_pairs`,
/// which rotate into each other. The features past r are cut in the same way, so every lane runs
/// the same loads and stores.
template <int d, int r, bool interleaved, int lanes>
struct LaneSlice {
  static constexpr int width = d;
  static constexpr int head_lanes = lanes;
  static constexpr int parts = d > lanes* lane_features ? 2 : 1;

  template <class T>
  using Features = tile::Vector<T, lane_features>[parts];
  using Floats = float[parts][lane_features];

  TILE_DEVICE bool in_head(int part) const {
    return (part + 1) * lanes * lane_features <= d || place(part) < d / lane_features;
  }
  TILE_DEVICE bool rotates(int part) const {
    return r == d ? in_head(part) : place(part) < r / lane_features;
  }
  TILE_DEVICE int place(int part) const { return part * lanes + lane; }
  TILE_DEVICE int column(int part = 0) const {
    if constexpr (interleaved) return place(part) * lane_features;
    return place(part) * lane_pairs + (r == d || rotates(part) ? 0 : r / 2);
  }
  /// The distance from the first run to the second.
  TILE_DEVICE int gap(int part) const { return r == d || rotates(part) ? r / 2 : (d - r) / 2; }

  /// Calls `visit(part, address)` for each part in the head. `first` is that of `column()`.
  template <class T>
  TILE_DEVICE void each_part(T* first, auto visit) const {
#pragma unroll
    for (int part = 0; part < parts; ++part) {
      if (in_head(part)) visit(part, first + (column(part) - column()));
    }
  }
  template <class T>
  TILE_DEVICE void prefetch(const T* first) const {
    each_part(first, [&](int part, const T* from) {
      tile::prefetch_to_l2(from);
      if constexpr (!interleaved) tile::prefetch_to_l2(from + gap(part));
    });
  }
  template <class T>
  TILE_DEVICE void load(Features<T>& features, const T* first) const {
    each_part(first, [&](int part, const T* from) {
      if constexpr (interleaved) {
        features[part] = tile::load_vector<lane_features>(from);
      } else {
        const auto low = tile::load_vector<lane_pairs>(from);
        const auto high = tile::load_vector<lane_pairs>(from + gap(part));
#pragma unroll
        for (int i = 0; i < low.word_count; ++i) {
          features[part].words[i] = low.words[i];
          features[part].words[low.word_count + i] = high.words[i];
        }
      }
    });
  }
  template <class T>
  static TILE_DEVICE void widen(Floats& x, const Features<T>& features) {
    each_feature([&](int part, int i) { x[part][i] = features[part][i]; });
  }
  static TILE_DEVICE void each_feature(auto visit) {
#pragma unroll
    for (int i = 0; i < parts * lane_features; ++i) visit(i / lane_features, i % lane_features);
  }
  template <class T>
  TILE_DEVICE void store(T* first, const Floats& x) const {
    each_part(first, [&](int part, T* to) {
      using Run = tile::Vector<T, interleaved ? lane_features : lane_pairs>;
      tile::store_vector(to, Run::generate([&](int i) { return x[part][i]; }));
      if constexpr (!interleaved) {
        tile::store_vector(to + gap(part),
                           Run::generate([&](int i) { return x[part][lane_pairs + i]; }));
      }
    });
  }
  TILE_DEVICE void rotate(Floats& x, const auto& angles) const {
#pragma unroll
    for (int part = 0; part < parts; ++part) {
      // A lane outside the head stores nothing, so it may as well rotate.
      if (r != d && !rotates(part)) continue;
#pragma unroll
      for (int i = 0; i < lane_pairs; ++i) {
        float& first = x[part][interleaved ? 2 * i : i];
        float& second = x[part][interleaved ? 2 * i + 1 : lane_pairs + i];
        const float cosine = angles.cos[part][i];
        const float sine = angles.sin[part][i];
        const float rotated_first = fmaf(first, cosine, -(second * sine));
        second = fmaf(second, cosine, first * sine);
        first = rotated_first;
      }
    }
  }

  int lane;
};

/// One lane's part of a head's RMSNorm. If `Weight` is void, the offset is the whole weight.
template <class Weight, class Slice>
struct HeadNorm {
  TILE_DEVICE HeadNorm(const void* weights, const Slice& slice) {
    if constexpr (is_given<Weight>) {
      source = static_cast<const Weight*>(weights) + slice.column();
      slice.prefetch(source);
    }
  }
  TILE_DEVICE void load(const Slice& slice) {
    if constexpr (is_given<Weight>) slice.load(weight, source);
  }
  TILE_DEVICE void apply(typename Slice::Floats& x, float eps, float offset) const {
    float squares = 0;
    Slice::each_feature([&](int part, int i) { squares = fmaf(x[part][i], x[part][i], squares); });
    squares = sum_over<Slice::head_lanes>(squares);
    const float scale = rsqrtf(fmaf(squares, 1.0F / tile::max(Slice::width, 1), eps));
    Slice::each_feature([&](int part, int i) {
      x[part][i] = x[part][i] * scale * (is_given<Weight> ? weight[part][i] + offset : offset);
    });
  }

  const Weight* source = nullptr;
  typename Slice::template Features<tile::Conditional<is_given<Weight>, Weight, float>> weight = {};
};

/// The cosines and sines of one lane's pairs, under multimodal rope. Lane i of the warp loads the
/// position on axis i, and the pairs get theirs by shuffle, so pair_axes adds no trip to memory.
template <class Position, class PairAxis, class Table, class Slice, int r, bool is_early>
struct LaneAngles {
  static constexpr u32 no_row = ~0U;

  TILE_DEVICE LaneAngles(const RopeParameters& p, u32 token, const Slice& slice) : slice(slice) {
    const u32 axis = tile::min<u32>(threadIdx.x % tile::warp_size, p.axes.count - 1);
    position_source =
        computed_here<is_early>(static_cast<const Position*>(p.rope.positions) +
                                token * p.rope.position_stride + axis * p.axes.axis_stride);
    each_pair([&](int part, int i) {
      axis_sources[part][i] = computed_here<is_early>(
          static_cast<const PairAxis*>(p.axes.pair_axes) + pair(part, i) * p.axes.pair_stride);
    });
  }
  TILE_DEVICE int pair(int part, int i) const { return slice.place(part) * lane_pairs + i; }
  static TILE_DEVICE void each_pair(auto visit) {
#pragma unroll
    for (int i = 0; i < Slice::parts * lane_pairs; ++i) visit(i / lane_pairs, i % lane_pairs);
  }

  TILE_DEVICE void prefetch_indices() const {
    tile::prefetch_to_l2(position_source);
    if (slice.rotates(0)) tile::prefetch_to_l2(axis_sources[0][0]);
  }
  TILE_DEVICE void load_indices() {
    position = load_index(position_source);
    each_pair([&](int part, int i) {
      axes[part][i] = slice.rotates(part) ? load_index(axis_sources[part][i]) : -1;
    });
  }
  /// The whole warp calls it.
  TILE_DEVICE void locate(const RopeParameters& p) {
    const u32 own_row = position < static_cast<u64>(p.rope.table_shape[0]) ? position : no_row;
    each_pair([&](int part, int i) {
      const u32 row = __shfl_sync(tile::all_lanes, own_row, axes[part][i] % tile::warp_size);
      is_found[part][i] = axes[part][i] < p.axes.count && row != no_row;
      sources[part][i] =
          static_cast<const Table*>(p.rope.table) + row * p.rope.table_strides[0] + pair(part, i);
    });
  }
  TILE_DEVICE void prefetch() const {
    each_pair([&](int part, int i) {
      if (!is_found[part][i]) return;
      tile::prefetch_to_l2(sources[part][i]);
      tile::prefetch_to_l2(sources[part][i] + r / 2);
    });
  }
  TILE_DEVICE void load() {
    each_pair([&](int part, int i) {
      cos[part][i] = sin[part][i] = __uint_as_float(not_a_number_bits);
      if (!is_found[part][i]) return;
      cos[part][i] = tile::to_float(sources[part][i][0]);
      sin[part][i] = tile::to_float(sources[part][i][r / 2]);
    });
  }

  Slice slice;
  const Position* position_source;
  const PairAxis* axis_sources[Slice::parts][lane_pairs];
  // The indices are unsigned, so that one comparison rejects negative ones too.
  u64 position;
  u64 axes[Slice::parts][lane_pairs];
  bool is_found[Slice::parts][lane_pairs];
  const Table* sources[Slice::parts][lane_pairs];
  float cos[Slice::parts][lane_pairs];
  float sin[Slice::parts][lane_pairs];
};

/// With one position for the token, a lane's angles are neighbours in one row of the table.
template <class Position, class Table, class Slice, int r, bool is_early>
struct LaneAngles<Position, void, Table, Slice, r, is_early> {
  TILE_DEVICE LaneAngles(const RopeParameters& p, u32 token, const Slice& slice)
      : slice(slice),
        position_source(computed_here<is_early>(static_cast<const Position*>(p.rope.positions) +
                                                token * p.rope.position_stride)),
        source(computed_here<is_early>(static_cast<const Table*>(p.rope.table) +
                                       slice.lane * lane_pairs)) {}
  TILE_DEVICE void each_part(auto visit) const {
#pragma unroll
    for (int part = 0; part < Slice::parts; ++part) {
      if (slice.rotates(part) && is_found)
        visit(part, source + part * Slice::head_lanes * lane_pairs);
    }
  }

  TILE_DEVICE void prefetch_indices() const { tile::prefetch_to_l2(position_source); }
  TILE_DEVICE void load_indices() { position = load_index(position_source); }
  TILE_DEVICE void locate(const RopeParameters& p) {
    is_found = position < static_cast<u64>(p.rope.table_shape[0]);
    source += static_cast<u32>(position) * p.rope.table_strides[0];
  }
  TILE_DEVICE void prefetch() const {
    each_part([](int, const Table* from) {
      tile::prefetch_to_l2(from);
      tile::prefetch_to_l2(from + r / 2);
    });
  }
  TILE_DEVICE void load() {
#pragma unroll
    for (int part = 0; part < Slice::parts; ++part) {
#pragma unroll
      for (u32& word : cos[part].words) word = not_a_number_bits;
      sin[part] = cos[part];
    }
    each_part([&](int part, const Table* from) {
      cos[part] = tile::load_vector<lane_pairs>(from);
      sin[part] = tile::load_vector<lane_pairs>(from + r / 2);
    });
  }

  Slice slice;
  const Position* position_source;
  const Table* source;
  u64 position;
  bool is_found;
  tile::Vector<Table, lane_pairs> cos[Slice::parts];
  tile::Vector<Table, lane_pairs> sin[Slice::parts];
};

/// The types are the tensors' elements, each void if the call has no such tensor.
template <class T, class Position, class PairAxis, class Table, class QueryNorm, class KeyNorm,
          class ValueNorm, class Stored, class Slot, class KeyScale, class ValueScale, int d, int r,
          int dv, int lane_queries, int lane_keys, bool has_value_norm, bool interleaved,
          bool constant_indices>
struct Rope {
  /// With several heads a lane, throughput matters more, and early addresses would cost registers.
  static constexpr bool is_early = lane_queries == 1;

  static TILE_DEVICE void run(const RopeParameters& p) {
    if (p.releases_early) tile::release_successor();
    const u32 warp = blockIdx.x * (rope_threads / tile::warp_size) + tile::warp_index();
    if (warp >= p.warps) return tile::wait_for_predecessor();
    const u32 token = p.token_warps.quotient(warp);
    const u32 warp_of_token = warp - token * p.token_warps.value;
    if constexpr (is_given<Stored>) {
      if (warp_of_token >= p.query_warps) {
        const u32 key_warp = warp_of_token - p.query_warps;
        // Scales of 1 get a path of their own, which has no division after the wait.
        const bool is_scaled = is_given<KeyScale> || is_given<ValueScale> ||
                               p.append.keys.scale_number != 1 || p.append.values.scale_number != 1;
        return is_scaled ? run_warp<Stored, KeyNorm, true, true>(p, token, key_warp)
                         : run_warp<Stored, KeyNorm, true, false>(p, token, key_warp);
      }
    }
    run_warp<T, QueryNorm, false, false>(p, token, warp_of_token);
  }

  /// One warp's heads of one token: queries, or keys with their values. Each lane takes the same
  /// features of `lane_heads` heads, so that it loads their angles once.
  template <class Target, class Norm, bool is_key, bool is_scaled>
  static TILE_DEVICE void run_warp(const RopeParameters& p, u32 token, u32 warp) {
    constexpr int lane_heads = is_key ? lane_keys : lane_queries;
    constexpr u32 head_lanes = head_lanes_of(is_key ? tile::max(d, dv) : d);
    constexpr u32 side_by_side = tile::warp_size / head_lanes;
    using Slice = LaneSlice<d, r, interleaved, head_lanes>;
    using ValueSlice = LaneSlice<dv, 0, true, head_lanes>;
    const RopeOperands& rope = p.rope;
    const RowOperands& rows = is_key ? p.append.keys : rope.queries;
    const RowOperands& values = p.append.values;
    const auto early = [](auto* address) { return computed_here<is_early>(address); };

    // Find this lane's features. Past the last head it loads that one again, and stores nothing.
    const int lane = threadIdx.x % head_lanes;
    const Slice slice{lane};
    const ValueSlice value_slice{lane};
    const u32 heads = is_key ? p.key_heads : p.query_heads;
    const u32 first_head =
        warp * (lane_heads * side_by_side) + threadIdx.x % tile::warp_size / head_lanes;
    const auto head_of = [&](int c) { return tile::min(first_head + c * side_by_side, heads - 1); };
    const T* sources[lane_heads];
    const T* value_sources[lane_heads];
    Target* targets[lane_heads];
    Target* value_targets[lane_heads];
#pragma unroll
    for (int c = 0; c < lane_heads; ++c) {
      const u32 head = head_of(c);
      sources[c] = early(source_row<T>(rows, token, head) + slice.column());
      targets[c] = early(cache_row<Target>(rows, is_key ? 0 : token, 0, head) + slice.column());
      if constexpr (is_key) {
        value_sources[c] = early(source_row<T>(values, token, head) + value_slice.column());
        value_targets[c] = early(cache_row<Target>(values, 0, 0, head) + value_slice.column());
      }
    }
    LaneAngles<Position, PairAxis, Table, Slice, r, is_early> angles(p, token, slice);
    const Slot* slot_source = nullptr;
    if constexpr (is_key) {
      slot_source = early(static_cast<const Slot*>(p.append.slots) + token * p.append.slot_stride);
    }

    // Prefetch to L2 before the PDL wait, which then hides the DRAM latency.
    HeadNorm<Norm, Slice> norm(is_key ? rope.key_norm : rope.query_norm, slice);
    HeadNorm<tile::Conditional<is_key, ValueNorm, void>, ValueSlice> value_norm(rope.value_norm,
                                                                                value_slice);
#pragma unroll
    for (int c = 0; c < lane_heads; ++c) {
      slice.prefetch(sources[c]);
      if constexpr (is_key) value_slice.prefetch(value_sources[c]);
    }

    // A skipped token is loaded too: checking its slot first would take another trip to memory.
    typename Slice::template Features<T> features[lane_heads] = {};
    typename ValueSlice::template Features<T> value_features[lane_heads] = {};
    float key_scales[lane_heads];
    float value_scales[lane_heads];
    const auto load_rows = [&] {
#pragma unroll
      for (int c = 0; c < lane_heads; ++c) {
        slice.load(features[c], sources[c]);
        if constexpr (is_key) value_slice.load(value_features[c], value_sources[c]);
      }
      norm.load(slice);
      value_norm.load(value_slice);
#pragma unroll
      for (int c = 0; c < lane_heads; ++c) {
        key_scales[c] = is_scaled ? scale_of<KeyScale>(rows, head_of(c)) : 1;
        value_scales[c] = is_scaled ? scale_of<ValueScale>(values, head_of(c)) : 1;
      }
    };

    if constexpr (!constant_indices) {
      angles.prefetch_indices();
      if constexpr (is_key) tile::prefetch_to_l2(slot_source);
      tile::wait_for_predecessor();
      tile::release_successor();
    }
    angles.load_indices();
    // Unsigned, so that one comparison rejects a negative slot too.
    u64 slot = 0;
    if constexpr (is_key) slot = load_index(slot_source);
    if constexpr (!constant_indices) load_rows();
    angles.locate(p);
    if constexpr (!constant_indices) angles.load();

    const bool is_kept = !is_key || slot < static_cast<u64>(p.append.capacity);
    if constexpr (is_key) {
      const u32 page = p.page_size.quotient(static_cast<u32>(slot));
      const u32 offset = static_cast<u32>(slot) - page * p.page_size.value;
#pragma unroll
      for (int c = 0; c < lane_heads; ++c) {
        targets[c] = early(targets[c] + slot_offset(rows, page, offset));
        value_targets[c] = early(value_targets[c] + slot_offset(values, page, offset));
      }
    }

    if constexpr (constant_indices) {
      // With the indices read already, one trip to memory is left after the wait instead of two.
      angles.prefetch();
      tile::wait_for_predecessor();
      tile::release_successor();
      load_rows();
      angles.load();
    }

#pragma unroll
    for (int c = 0; c < lane_heads; ++c) {
      const bool stores = is_kept && first_head + c * side_by_side < heads;
      if constexpr (is_key && has_value_norm) {
        typename ValueSlice::Floats v;
        value_slice.widen(v, value_features[c]);
        value_norm.apply(v, rope.eps, rope.value_weight + rope.weight_offset);
        value_slice.each_feature([&](int part, int i) { v[part][i] /= value_scales[c]; });
        if (stores) value_slice.store(value_targets[c], v);
      } else if (is_key && stores) {
        value_slice.each_part(value_targets[c], [&](int part, Target* to) {
          tile::store_vector(to, to_stored<Target>(value_features[c][part], value_scales[c]));
        });
      }
      typename Slice::Floats x;
      slice.widen(x, features[c]);
      if constexpr (is_given<Norm>) norm.apply(x, rope.eps, rope.weight_offset);
      slice.rotate(x, angles);
      slice.each_feature([&](int part, int i) { x[part][i] /= key_scales[c]; });
      if (stores) slice.store(targets[c], x);
    }
  }
};

}  // namespace opkiln::kv_cache
