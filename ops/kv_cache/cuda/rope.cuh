// rope and rope_append_kv for aligned heads that fit a warp. The kernel is a few microseconds of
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
template <class T>
TILE_DEVICE T* computed_here(T* address) {
  asm volatile("" : "+l"(address));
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

/// The features of a head that one lane holds: two runs of `lane_pairs`, which rotate into each
/// other. The features past r are cut in the same way, so every lane runs the same loads and
/// stores.
template <int d, int r, bool interleaved>
struct LaneSlice {
  template <class T>
  using Features = tile::Vector<T, lane_features>;

  TILE_DEVICE explicit LaneSlice(int lane)
      : in_head(d == head_lanes_of(d) * lane_features || lane < d / lane_features),
        rotates(r == d ? in_head : lane < r / lane_features),
        column(interleaved ? lane * lane_features
                           : lane * lane_pairs + (r == d || rotates ? 0 : r / 2)),
        gap(interleaved         ? lane_pairs
            : r == d || rotates ? r / 2
                                : (d - r) / 2) {}

  /// `from` and `to` point at this lane's column.
  template <class T>
  TILE_DEVICE void prefetch(const T* from) const {
    tile::prefetch_to_l2(from);
    if constexpr (!interleaved) tile::prefetch_to_l2(from + gap);
  }
  template <class T>
  TILE_DEVICE Features<T> load(const T* from) const {
    if constexpr (interleaved) {
      return tile::load_vector<lane_features>(from);
    } else {
      const auto first = tile::load_vector<lane_pairs>(from);
      const auto second = tile::load_vector<lane_pairs>(from + gap);
      Features<T> both;
#pragma unroll
      for (int i = 0; i < first.word_count; ++i) {
        both.words[i] = first.words[i];
        both.words[first.word_count + i] = second.words[i];
      }
      return both;
    }
  }
  template <class T>
  TILE_DEVICE void store(T* to, const float (&x)[lane_features]) const {
    if constexpr (interleaved) {
      tile::store_vector(to, Features<T>::generate([&](int i) { return x[i]; }));
    } else {
      using Run = tile::Vector<T, lane_pairs>;
      tile::store_vector(to, Run::generate([&](int i) { return x[i]; }));
      tile::store_vector(to + gap, Run::generate([&](int i) { return x[lane_pairs + i]; }));
    }
  }
  template <class Angles>
  TILE_DEVICE void rotate(float (&x)[lane_features], const Angles& cos, const Angles& sin) const {
    // A lane outside the head stores nothing, so it may as well rotate.
    if (r != d && !rotates) return;
#pragma unroll
    for (int i = 0; i < lane_pairs; ++i) {
      float& first = x[interleaved ? 2 * i : i];
      float& second = x[interleaved ? 2 * i + 1 : lane_pairs + i];
      const float cosine = cos[i];
      const float sine = sin[i];
      const float rotated_first = fmaf(first, cosine, -(second * sine));
      second = fmaf(second, cosine, first * sine);
      first = rotated_first;
    }
  }

  bool in_head;
  bool rotates;
  int column;
  int gap;  ///< The distance from the first run to the second.
};

/// One lane's part of a head's RMSNorm.
template <class Weight, int d>
struct HeadNorm {
  TILE_DEVICE HeadNorm(const void* weights, const auto& slice)
      : source(static_cast<const Weight*>(weights) + slice.column) {
    if (slice.in_head) slice.prefetch(source);
  }
  TILE_DEVICE void load(const auto& slice) {
    if (slice.in_head) weight = slice.load(source);
  }
  TILE_DEVICE void apply(float (&x)[lane_features], const RopeOperands& rope) const {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < lane_features; ++i) squares = fmaf(x[i], x[i], squares);
    const float scale = rsqrtf(fmaf(sum_over<head_lanes_of(d)>(squares), 1.0F / d, rope.eps));
#pragma unroll
    for (int i = 0; i < lane_features; ++i) x[i] = x[i] * scale * (weight[i] + rope.weight_offset);
  }

  const Weight* source;
  tile::Vector<Weight, lane_features> weight = {};
};

/// Without a weight there is no norm.
template <int d>
struct HeadNorm<void, d> {
  TILE_DEVICE HeadNorm(const void*, const auto&) {}
  TILE_DEVICE void load(const auto&) {}
  TILE_DEVICE void apply(float (&)[lane_features], const RopeOperands&) const {}
};

/// The types are the tensors' elements, each void if the call has no such tensor.
template <class T, class Position, class Table, class QueryNorm, class KeyNorm, class Stored,
          class Slot, class KeyScale, class ValueScale, int d, int r, int dv, int lane_heads,
          bool interleaved, bool constant_indices>
struct Rope {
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
    using Features = tile::Vector<T, lane_features>;
    constexpr u32 head_lanes = head_lanes_of(d);
    constexpr u32 side_by_side = tile::warp_size / head_lanes;
    const RopeOperands& rope = p.rope;
    const RowOperands& rows = is_key ? p.append.keys : rope.queries;
    const RowOperands& values = p.append.values;
    // With several heads a lane, throughput matters more, and early addresses would cost registers.
    const auto early = [](auto* address) {
      return lane_heads == 1 ? computed_here(address) : address;
    };

    // Find this lane's features. Past the last head it loads that one again, and stores nothing.
    const int lane = threadIdx.x % head_lanes;
    const LaneSlice<d, r, interleaved> slice(lane);
    const bool in_value = is_key && (dv == head_lanes * lane_features || lane < dv / lane_features);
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
      sources[c] = early(source_row<T>(rows, token, head) + slice.column);
      targets[c] = early(cache_row<Target>(rows, is_key ? 0 : token, 0, head) + slice.column);
      if constexpr (is_key) {
        value_sources[c] = early(source_row<T>(values, token, head) + lane * lane_features);
        value_targets[c] = early(cache_row<Target>(values, 0, 0, head) + lane * lane_features);
      }
    }
    const auto* position_source =
        early(static_cast<const Position*>(rope.positions) + token * rope.position_stride);
    const Slot* slot_source = nullptr;
    if constexpr (is_key) {
      slot_source = early(static_cast<const Slot*>(p.append.slots) + token * p.append.slot_stride);
    }
    const Table* angles = early(static_cast<const Table*>(rope.table) + lane * lane_pairs);

    // Prefetch to L2 before the PDL wait, which then hides the DRAM latency.
    HeadNorm<Norm, d> norm(is_key ? rope.key_norm : rope.query_norm, slice);
#pragma unroll
    for (int c = 0; c < lane_heads; ++c) {
      if (slice.in_head) slice.prefetch(sources[c]);
      if (in_value) tile::prefetch_to_l2(value_sources[c]);
    }

    // A skipped token is loaded too: checking its slot first would take another trip to memory.
    Features features[lane_heads] = {};
    Features value_features[lane_heads] = {};
    float key_scales[lane_heads];
    float value_scales[lane_heads];
    const auto load_rows = [&] {
#pragma unroll
      for (int c = 0; c < lane_heads; ++c) {
        if (slice.in_head) features[c] = slice.load(sources[c]);
        if (in_value) value_features[c] = tile::load_vector<lane_features>(value_sources[c]);
      }
      norm.load(slice);
#pragma unroll
      for (int c = 0; c < lane_heads; ++c) {
        key_scales[c] = is_scaled ? scale_of<KeyScale>(rows, head_of(c)) : 1;
        value_scales[c] = is_scaled ? scale_of<ValueScale>(values, head_of(c)) : 1;
      }
    };

    if constexpr (!constant_indices) {
      tile::prefetch_to_l2(position_source);
      if constexpr (is_key) tile::prefetch_to_l2(slot_source);
      tile::wait_for_predecessor();
      tile::release_successor();
    }
    // Unsigned, so that one comparison rejects negative indices too.
    const u64 position = load_index(position_source);
    u64 slot = 0;
    if constexpr (is_key) slot = load_index(slot_source);
    if constexpr (!constant_indices) load_rows();
    const bool has_angles = slice.rotates && position < static_cast<u64>(rope.table_shape[0]);
    angles += static_cast<u32>(position) * rope.table_strides[0];
    tile::Vector<Table, lane_pairs> cos;
    tile::Vector<Table, lane_pairs> sin;
#pragma unroll
    for (int i = 0; i < cos.word_count; ++i) cos.words[i] = sin.words[i] = not_a_number_bits;
    const auto load_angles = [&] {
      if (!has_angles) return;
      cos = tile::load_vector<lane_pairs>(angles);
      sin = tile::load_vector<lane_pairs>(angles + r / 2);
    };
    if constexpr (!constant_indices) load_angles();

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
      if (has_angles) {
        tile::prefetch_to_l2(angles);
        tile::prefetch_to_l2(angles + r / 2);
      }
      tile::wait_for_predecessor();
      tile::release_successor();
      load_rows();
      load_angles();
    }

#pragma unroll
    for (int c = 0; c < lane_heads; ++c) {
      const bool stores = is_kept && first_head + c * side_by_side < heads;
      if (stores && in_value) {
        tile::store_vector(value_targets[c], to_stored<Target>(value_features[c], value_scales[c]));
      }
      float x[lane_features];
#pragma unroll
      for (int i = 0; i < lane_features; ++i) x[i] = features[c][i];
      norm.apply(x, rope);
      slice.rotate(x, cos, sin);
      if constexpr (is_scaled) {
#pragma unroll
        for (int i = 0; i < lane_features; ++i) x[i] /= key_scales[c];
      }
      if (stores && slice.in_head) slice.store(targets[c], x);
    }
  }
};

}  // namespace opkiln::kv_cache
