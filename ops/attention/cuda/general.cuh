// The kernel for float32, any strides and any sizes. A warp takes one head of one query: its lanes
// score 32 keys, one each, and then add those values, each lane its own columns.
#pragma once

#include "ops/attention/cuda/scores.cuh"
#include "ops/attention/cuda/work_scan.cuh"

namespace opkiln::attention {

inline constexpr int lane_columns = 8;

/// Makes the columns of one row from `first_column` on, as many as a warp holds.
template <class T, class Cached, bool has_softcap>
TILE_DEVICE void attend_row(const Batch& batch, const Sequence<i64>& sequence, i64 token, i64 head,
                            i64 first_column) {
  const int lane = tile::lane_index();
  const ScoreScale<has_softcap> scaling(batch);
  const ResultRow row{sequence.index, sequence.q_begin + token, head};
  const i64 kv_head = head / (batch.heads / batch.kv_heads);
  const T* q = static_cast<const T*>(batch.q.data) + batch.q.offset(row.sequence, row.token, head);
  const Range<i64> keys = batch.visible_keys(sequence, token, token);
  const auto column_of = [&](int i) { return first_column + i * tile::warp_size + lane; };

  tile::SoftmaxState state{tile::lowest_max, 0};
  float sums[lane_columns] = {};
  for (i64 first = keys.begin; first < keys.end; first += tile::warp_size) {
    const int count = tile::min<i64>(keys.end - first, tile::warp_size);
    float score = -tile::infinity;
    i64 v_offset = 0;
    if (lane < count) {
      const Cached* k = static_cast<const Cached*>(batch.k.data) +
                        batch.key_offset(batch.k, sequence, first + lane, kv_head);
      v_offset = batch.key_offset(batch.v, sequence, first + lane, kv_head);
      float product = 0;
#pragma unroll 8
      for (i64 i = 0; i < batch.d; ++i) {
        product = fmaf(tile::to_float(q[i * batch.q.column]), tile::to_float(k[i * batch.k.column]),
                       product);
      }
      float products[] = {scaling.negates_q ? -product : product};
      scaling.cap(products);
      score = products[0] * scaling.factor;
    }
    float max = fmaxf(state.max, score);
#pragma unroll
    for (int step = 1; step < tile::warp_size; step *= 2) {
      max = fmaxf(max, __shfl_xor_sync(tile::all_lanes, max, step));
    }
    const float correction = state.raise_max(max);
    const float own_weight = tile::fn::quick_exp2(score - max);
    state.sum += own_weight;

    // Summed apart first, so that a long row's error grows with its blocks and not its keys.
    float block[lane_columns] = {};
#pragma unroll 2
    for (int key = 0; key < count; ++key) {
      const float weight = __shfl_sync(tile::all_lanes, own_weight, key);
      const Cached* v =
          static_cast<const Cached*>(batch.v.data) + __shfl_sync(tile::all_lanes, v_offset, key);
#pragma unroll
      for (int i = 0; i < lane_columns; ++i) {
        if (column_of(i) >= batch.dv) break;
        block[i] = fmaf(weight, tile::to_float(v[column_of(i) * batch.v.column]), block[i]);
      }
    }
#pragma unroll
    for (int i = 0; i < lane_columns; ++i) sums[i] = fmaf(sums[i], correction, block[i]);
  }

#pragma unroll
  for (int step = 1; step < tile::warp_size; step *= 2) {
    state.sum += __shfl_xor_sync(tile::all_lanes, state.sum, step);
  }
  const float factor = read(batch.v_scale) * row.finish(batch, state, column_of(0) == 0);
#pragma unroll
  for (int i = 0; i < lane_columns; ++i) {
    if (column_of(i) >= batch.dv) break;
    row.out<T>(batch)[column_of(i) * batch.out.column] = tile::from_float<T>(sums[i] * factor);
  }
}

template <class T, class Cached, bool has_softcap>
TILE_DEVICE void attend_any(const Batch& batch) {
  constexpr int warps = general_threads / tile::warp_size;
  tile::wait_for_predecessor();
  tile::release_successor();
  const auto count_rows = [&](const Sequence<i64>& sequence) {
    return sequence.q_len * batch.heads;
  };
  ScanState<i64, i64> scan_state;
  WorkScan scan(batch, batch.indexing, scan_state, count_rows);
  Sequence<i64> sequence;
  i64 row;
  for (i64 at = i64{blockIdx.x} * warps + tile::warp_index(); scan.seek(at, sequence, row);
       at += i64{gridDim.x} * warps) {
    // At least once, for the log-sum-exp.
    i64 column = 0;
    do {
      attend_row<T, Cached, has_softcap>(batch, sequence, row / batch.heads, row % batch.heads,
                                         column);
      column += lane_columns * tile::warp_size;
    } while (column < batch.dv);
  }
}

}  // namespace opkiln::attention
