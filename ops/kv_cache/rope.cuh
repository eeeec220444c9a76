// rope and rope_append_kv on the GPU.
//
// `Form` names a call's types: Element, Position, Table, QueryNorm, KeyNorm, Stored, Place,
// KeyScale and ValueScale, each void if the call has no such tensor. It also has `interleaved`.
#pragma once

#include "ops/kv_cache/append.cuh"

namespace opkiln::kv_cache {

using tile::u64;

template <class T>
inline constexpr bool is_given = !tile::is_same<T, void>;

/// A NaN in each floating dtype.
inline constexpr u32 not_a_number_bits = 0xffffffffU;

/// Volatile, so that it stays on its side of the wait and ahead of the loads that follow it.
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

/// Keeps the compiler from putting off an address's arithmetic until its use, after the wait.
template <class T>
TILE_DEVICE T* computed_here(T* address) {
  asm volatile("" : "+l"(address));
  return address;
}

TILE_DEVICE void rotate(float& first, float& second, float cos, float sin) {
  const float turned_first = fmaf(first, cos, -(second * sin));
  second = fmaf(second, cos, first * sin);
  first = turned_first;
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

/// Which of a head's features one lane holds: two runs of `lane_pairs`, which turn into each other.
/// The features past r are cut in the same way, so every lane runs the same loads and stores.
template <int d, int r, bool interleaved>
struct Share {
  template <class T>
  using Features = tile::Vector<T, lane_features>;

  TILE_DEVICE explicit Share(int lane)
      : in_head(d == head_lanes_of(d) * lane_features || lane < d / lane_features),
        turns(r == d ? in_head : lane < r / lane_features),
        column(interleaved ? lane * lane_features
                           : lane * lane_pairs + (r == d || turns ? 0 : r / 2)),
        gap(interleaved       ? lane_pairs
            : r == d || turns ? r / 2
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
  TILE_DEVICE void turn(float (&x)[lane_features], const Angles& cos, const Angles& sin) const {
    // A lane outside the head stores nothing, so it may as well turn.
    if (r != d && !turns) return;
#pragma unroll
    for (int i = 0; i < lane_pairs; ++i) {
      rotate(x[interleaved ? 2 * i : i], x[interleaved ? 2 * i + 1 : lane_pairs + i], cos[i],
             sin[i]);
    }
  }

  bool in_head;
  bool turns;
  int column;
  int gap;  ///< From the first run to the second.
};

/// One lane's share of a norm. Without a weight it does nothing.
template <class Weight, int d>
struct HeadNorm {
  template <class Share>
  TILE_DEVICE HeadNorm(const void* weights, const Share& share)
      : source(static_cast<const Weight*>(weights) + share.column) {
    if (share.in_head) share.prefetch(source);
  }
  template <class Share>
  TILE_DEVICE void load(const Share& share) {
    if (share.in_head) weight = share.load(source);
  }
  TILE_DEVICE void apply(float (&x)[lane_features], const TurnOperands& turn) const {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < lane_features; ++i) squares = fmaf(x[i], x[i], squares);
    const float scale = rsqrtf(fmaf(sum_over<head_lanes_of(d)>(squares), 1.0F / d, turn.eps));
#pragma unroll
    for (int i = 0; i < lane_features; ++i) x[i] = x[i] * scale * (weight[i] + turn.weight_offset);
  }

  const Weight* source;
  tile::Vector<Weight, lane_features> weight = {};
};

template <int d>
struct HeadNorm<void, d> {
  template <class Share>
  TILE_DEVICE HeadNorm(const void*, const Share&) {}
  template <class Share>
  TILE_DEVICE void load(const Share&) {}
  TILE_DEVICE void apply(float (&)[lane_features], const TurnOperands&) const {}
};

template <class Form, bool is_key>
struct PartTypes {
  using Target = typename Form::Element;
  using Norm = typename Form::QueryNorm;
  using Place = void;
};

template <class Form>
struct PartTypes<Form, true> {
  using Target = typename Form::Stored;
  using Norm = typename Form::KeyNorm;
  using Place = typename Form::Place;
};

/// One warp's heads of one token: queries, or keys with their values. Each lane takes the same
/// features of `count` heads, so that it loads their angles once.
template <class Form, HeadsShape shape, bool is_key, bool is_scaled>
TILE_DEVICE void turn_heads_of(const HeadsParameters& p, u32 token, u32 warp) {
  using T = typename Form::Element;
  using Table = typename Form::Table;
  using Types = PartTypes<Form, is_key>;
  using Target = typename Types::Target;
  using Features = tile::Vector<T, lane_features>;
  constexpr int count = shape.count;
  constexpr u32 head_lanes = head_lanes_of(shape.d);
  constexpr u32 side_by_side = tile::warp_size / head_lanes;
  const TurnOperands& turn = p.turn;
  const HalfOperands& part = is_key ? p.operands.keys : turn.queries;
  const HalfOperands& values = p.operands.values;
  // Several heads a lane are for throughput, which needs the registers more.
  const auto early = [](auto* address) { return count == 1 ? computed_here(address) : address; };

  // Find this lane's features. Past the last head it loads that one again, and stores nothing.
  const int lane = threadIdx.x % head_lanes;
  const Share<shape.d, shape.r, Form::interleaved> share(lane);
  const bool in_value =
      is_key && (shape.dv == head_lanes * lane_features || lane < shape.dv / lane_features);
  const u32 heads = is_key ? p.key_heads : p.query_heads;
  const u32 first_head = warp * (count * side_by_side) + threadIdx.x % tile::warp_size / head_lanes;
  const T* sources[count];
  const T* value_sources[count];
  Target* targets[count];
  Target* value_targets[count];
#pragma unroll
  for (int c = 0; c < count; ++c) {
    const u32 head = tile::min(first_head + c * side_by_side, heads - 1);
    sources[c] = early(source_row<T>(part, token, head) + share.column);
    targets[c] = early(cache_row<Target>(part, is_key ? 0 : token, 0, head) + share.column);
    if constexpr (is_key) {
      value_sources[c] = early(source_row<T>(values, token, head) + lane * lane_features);
      value_targets[c] = early(cache_row<Target>(values, 0, 0, head) + lane * lane_features);
    }
  }
  const auto* position_source = early(static_cast<const typename Form::Position*>(turn.positions) +
                                      token * turn.position_stride);
  const typename Types::Place* place_source = nullptr;
  if constexpr (is_key) {
    place_source = early(static_cast<const typename Types::Place*>(p.operands.places) +
                         token * p.operands.place_stride);
  }
  const Table* angles = early(static_cast<const Table*>(turn.table) + lane * lane_pairs);

  // Spend the wait for the previous kernel on the trip from DRAM to L2.
  HeadNorm<typename Types::Norm, shape.d> norm(is_key ? turn.key_norm : turn.query_norm, share);
#pragma unroll
  for (int c = 0; c < count; ++c) {
    if (share.in_head) share.prefetch(sources[c]);
    if (in_value) tile::prefetch_to_l2(value_sources[c]);
  }

  // A skipped token is loaded too: asking first would take another trip to memory.
  Features features[count] = {};
  Features value_features[count] = {};
  float key_scale = 1;
  float value_scale = 1;
  const auto load_rows = [&] {
#pragma unroll
    for (int c = 0; c < count; ++c) {
      if (share.in_head) features[c] = share.load(sources[c]);
      if (in_value) value_features[c] = tile::load_vector<lane_features>(value_sources[c]);
    }
    norm.load(share);
    if constexpr (is_scaled) {
      key_scale = scale_of<typename Form::KeyScale>(part);
      value_scale = scale_of<typename Form::ValueScale>(values);
    }
  };

  if constexpr (!shape.constant_indices) {
    tile::prefetch_to_l2(position_source);
    if constexpr (is_key) tile::prefetch_to_l2(place_source);
    tile::wait_for_predecessor();
    tile::release_successor();
  }
  // As unsigned numbers, negative indices are too large as well.
  const u64 position = load_index(position_source);
  u64 place = 0;
  if constexpr (is_key) place = load_index(place_source);
  if constexpr (!shape.constant_indices) load_rows();
  const bool has_angles = share.turns && position < static_cast<u64>(turn.table_rows);
  angles += static_cast<u32>(position) * turn.table_strides.position;
  tile::Vector<Table, lane_pairs> cos;
  tile::Vector<Table, lane_pairs> sin;
#pragma unroll
  for (int i = 0; i < cos.word_count; ++i) cos.words[i] = sin.words[i] = not_a_number_bits;
  const auto load_angles = [&] {
    if (!has_angles) return;
    cos = tile::load_vector<lane_pairs>(angles);
    sin = tile::load_vector<lane_pairs>(angles + shape.r / 2);
  };
  if constexpr (!shape.constant_indices) load_angles();

  const bool is_kept = !is_key || place < static_cast<u64>(p.operands.capacity);
  if constexpr (is_key) {
    const u32 page = p.page_size.quotient(static_cast<u32>(place));
    const u32 offset = static_cast<u32>(place) - page * p.page_size.value;
#pragma unroll
    for (int c = 0; c < count; ++c) {
      targets[c] = early(targets[c] + slot_offset(part, page, offset));
      value_targets[c] = early(value_targets[c] + slot_offset(values, page, offset));
    }
  }

  if constexpr (shape.constant_indices) {
    // That leaves one trip to memory after the wait, instead of two.
    if (has_angles) {
      tile::prefetch_to_l2(angles);
      tile::prefetch_to_l2(angles + shape.r / 2);
    }
    tile::wait_for_predecessor();
    tile::release_successor();
    load_rows();
    load_angles();
  }

#pragma unroll
  for (int c = 0; c < count; ++c) {
    const bool stores = is_kept && first_head + c * side_by_side < heads;
    if (stores && in_value) {
      tile::store_vector(value_targets[c], to_stored<Target>(value_features[c], value_scale));
    }
    float x[lane_features];
#pragma unroll
    for (int i = 0; i < lane_features; ++i) x[i] = features[c][i];
    norm.apply(x, turn);
    share.turn(x, cos, sin);
    if constexpr (is_scaled) {
#pragma unroll
      for (int i = 0; i < lane_features; ++i) x[i] /= key_scale;
    }
    if (stores && share.in_head) share.store(targets[c], x);
  }
}

/// For aligned heads that fit a warp. A token's warps take its queries, then its keys.
template <class Form, HeadsShape shape>
TILE_DEVICE void turn_heads(const HeadsParameters& p) {
  if (p.releases_at_once) tile::release_successor();
  const u32 warp = blockIdx.x * (heads_block_threads / tile::warp_size) + tile::warp_index();
  if (warp >= p.warps) return tile::wait_for_predecessor();
  const u32 token = p.token_warps.quotient(warp);
  const u32 warp_of_token = warp - token * p.token_warps.value;
  if constexpr (is_given<typename Form::Stored>) {
    if (warp_of_token >= p.query_warps) {
      // Decided before the wait, so that no division lies in the way of the usual call after it.
      const u32 key_warp = warp_of_token - p.query_warps;
      const bool is_scaled =
          is_given<typename Form::KeyScale> || is_given<typename Form::ValueScale> ||
          p.operands.keys.scale_number != 1 || p.operands.values.scale_number != 1;
      return is_scaled ? turn_heads_of<Form, shape, true, true>(p, token, key_warp)
                       : turn_heads_of<Form, shape, true, false>(p, token, key_warp);
    }
  }
  turn_heads_of<Form, shape, false, false>(p, token, warp_of_token);
}

/// One head, by one warp.
template <class Form, class Norm, class Target>
TILE_DEVICE void turn_any_head(const TurnOperands& turn, const HalfOperands& part,
                               const void* weights, i64 weight_stride, i64 token, i64 head,
                               Target* to, float divisor) {
  const int lane = tile::lane_index();
  const auto* from = source_row<typename Form::Element>(part, token, head);
  const auto read = [&](i64 column) {
    return tile::to_float(from[column * part.row_strides.column]);
  };
  float scale = 1;
  if constexpr (is_given<Norm>) {
    float squares = 0;
#pragma unroll 1
    for (i64 column = lane; column < part.width; column += tile::warp_size) {
      const float x = read(column);
      squares = fmaf(x, x, squares);
    }
    scale = rsqrtf(sum_over<tile::warp_size>(squares) / static_cast<float>(part.width) + turn.eps);
    __syncwarp();  // In place, other lanes now overwrite what this one has read.
  }
  const auto get = [&](i64 column) {
    if constexpr (is_given<Norm>) {
      const Norm weight = static_cast<const Norm*>(weights)[column * weight_stride];
      return read(column) * scale * (tile::to_float(weight) + turn.weight_offset);
    } else {
      return read(column);
    }
  };
  const auto put = [&](i64 column, float value) {
    to[column * part.cache_strides.column] = tile::from_float<Target>(value / divisor);
  };

  const i64 position =
      static_cast<const typename Form::Position*>(turn.positions)[token * turn.position_stride];
  const auto angle = [&](i64 column) {
    if (position < 0 || position >= turn.table_rows) return __uint_as_float(not_a_number_bits);
    const i64 offset = position * turn.table_strides.position + column * turn.table_strides.column;
    return tile::to_float(static_cast<const typename Form::Table*>(turn.table)[offset]);
  };
#pragma unroll 1
  for (i64 pair = lane; pair < turn.pairs; pair += tile::warp_size) {
    const i64 first_column = Form::interleaved ? 2 * pair : pair;
    const i64 second_column = first_column + (Form::interleaved ? 1 : turn.pairs);
    float first = get(first_column);
    float second = get(second_column);
    rotate(first, second, angle(pair), angle(turn.pairs + pair));
    put(first_column, first);
    put(second_column, second);
  }
#pragma unroll 1
  for (i64 column = 2 * turn.pairs + lane; column < part.width; column += tile::warp_size) {
    put(column, get(column));
  }
}

/// For any strides, alignment and size. A warp takes one query, or one key with its value.
template <class Form>
TILE_DEVICE void turn_any(const GeneralTurnParameters& p) {
  using T = typename Form::Element;
  using Stored = typename Form::Stored;
  constexpr int block_rows = block_threads / tile::warp_size;
  const auto& [keys, values, places, place_stride, capacity] = p.operands;
  const TurnOperands& turn = p.turn;
  const i64 token_rows = p.query_heads + p.key_heads;

  tile::wait_for_predecessor();
  tile::release_successor();

  for (i64 row = i64{blockIdx.x} * block_rows + threadIdx.x / tile::warp_size;
       row < p.tokens * token_rows; row += i64{gridDim.x} * block_rows) {
    const i64 token = row / token_rows;
    const i64 head = row % token_rows;
    if (head < p.query_heads) {
      turn_any_head<Form, typename Form::QueryNorm>(turn, turn.queries, turn.query_norm,
                                                    turn.query_norm_stride, token, head,
                                                    cache_row<T>(turn.queries, token, 0, head), 1);
    } else if constexpr (is_given<Stored>) {
      const i64 place = static_cast<const typename Form::Place*>(places)[token * place_stride];
      if (place < 0 || place >= capacity) continue;
      const i64 key_head = head - p.query_heads;
      const auto target = [&](const HalfOperands& half) {
        return cache_row<Stored>(half, place / p.page_size, place % p.page_size, key_head);
      };
      turn_any_head<Form, typename Form::KeyNorm>(turn, keys, turn.key_norm, turn.key_norm_stride,
                                                  token, key_head, target(keys),
                                                  scale_of<typename Form::KeyScale>(keys));
      append_row(values, source_row<T>(values, token, key_head), target(values),
                 scale_of<typename Form::ValueScale>(values));
    }
  }
}

}  // namespace opkiln::kv_cache
