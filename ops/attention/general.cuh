// The kernel for float32, any strides and any sizes. A warp takes one head of one query: its lanes
// score 32 keys, one each, and then add those values, each lane its own columns.
#pragma once

#include "ops/attention/finish.cuh"
#include "ops/attention/walk.cuh"

namespace opkiln::attention {

inline constexpr int lane_columns = 8;

/// Makes the columns of one row from `first_column` on, as many as a warp holds.
template <class T, class Cached, bool capped>
TILE_DEVICE void attend_row(const View& view, const Sequence<i64>& sequence, i64 token, i64 head,
                            i64 first_column) {
  const int lane = tile::lane_index();
  const Scaling<capped> scaling(view);
  const ResultRow row{sequence.index, sequence.q_begin + token, head};
  const i64 kv_head = head / (view.heads / view.kv_heads);
  const T* q = static_cast<const T*>(view.q.data) + view.q.offset(row.sequence, row.token, head);
  const Keys<i64> keys = view.seen_by(sequence, token, token);
  const auto column_of = [&](int i) { return first_column + i * tile::warp_size + lane; };

  Mass mass{no_peak, 0};
  float sums[lane_columns] = {};
  for (i64 first = keys.begin; first < keys.end; first += tile::warp_size) {
    const int count = tile::min<i64>(keys.end - first, tile::warp_size);
    float score = -infinity;
    i64 v_offset = 0;
    if (lane < count) {
      const Cached* k = static_cast<const Cached*>(view.k.data) +
                        view.key_offset(view.k, sequence, first + lane, kv_head);
      v_offset = view.key_offset(view.v, sequence, first + lane, kv_head);
      float product = 0;
#pragma unroll 8
      for (i64 i = 0; i < view.d; ++i) {
        product = fmaf(tile::to_float(q[i * view.q.column]), tile::to_float(k[i * view.k.column]),
                       product);
      }
      float products[] = {scaling.negates_q ? -product : product};
      scaling.cap(products);
      score = products[0] * scaling.factor;
    }
    float peak = fmaxf(mass.peak, score);
#pragma unroll
    for (int step = 1; step < tile::warp_size; step *= 2) {
      peak = fmaxf(peak, __shfl_xor_sync(tile::all_lanes, peak, step));
    }
    const float correction = raise(mass, peak);
    const float own_weight = tile::fn::quick_exp2(score - peak);
    mass.sum += own_weight;

    // Summed apart first, so that a long row's error grows with its blocks and not its keys.
    float block[lane_columns] = {};
#pragma unroll 2
    for (int key = 0; key < count; ++key) {
      const float weight = __shfl_sync(tile::all_lanes, own_weight, key);
      const Cached* v =
          static_cast<const Cached*>(view.v.data) + __shfl_sync(tile::all_lanes, v_offset, key);
#pragma unroll
      for (int i = 0; i < lane_columns; ++i) {
        if (column_of(i) >= view.dv) break;
        block[i] = fmaf(weight, tile::to_float(v[column_of(i) * view.v.column]), block[i]);
      }
    }
#pragma unroll
    for (int i = 0; i < lane_columns; ++i) sums[i] = fmaf(sums[i], correction, block[i]);
  }

#pragma unroll
  for (int step = 1; step < tile::warp_size; step *= 2) {
    mass.sum += __shfl_xor_sync(tile::all_lanes, mass.sum, step);
  }
  const float factor = read(view.v_scale) * row.finish(view, mass, column_of(0) == 0);
#pragma unroll
  for (int i = 0; i < lane_columns; ++i) {
    if (column_of(i) >= view.dv) break;
    row.out<T>(view)[column_of(i) * view.out.column] = tile::from_float<T>(sums[i] * factor);
  }
}

template <class T, class Cached, bool capped>
TILE_DEVICE void attend_any(const View& view) {
  constexpr int warps = general_threads / tile::warp_size;
  tile::wait_for_predecessor();
  tile::release_successor();
  const auto count_rows = [&](const Sequence<i64>& sequence) {
    return sequence.q_len * view.heads;
  };
  Window<i64, i64> window;
  Walk walk(view, view.form, window, count_rows);
  Sequence<i64> sequence;
  i64 row;
  for (i64 at = i64{blockIdx.x} * warps + tile::warp_index(); walk.seek(at, sequence, row);
       at += i64{gridDim.x} * warps) {
    // At least once, for the log-sum-exp.
    i64 column = 0;
    do {
      attend_row<T, Cached, capped>(view, sequence, row / view.heads, row % view.heads, column);
      column += lane_columns * tile::warp_size;
    } while (column < view.dv);
  }
}

}  // namespace opkiln::attention
