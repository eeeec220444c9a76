// From a row's softmax state and sums to its output and log-sum-exp.
#pragma once

#include "ops/attention/cuda/parameters.cuh"
#include "tile/online_softmax.cuh"

namespace opkiln::attention {

TILE_DEVICE float read(const FloatTensor& tensor, i64 index = 0) {
  using Kind = FloatTensor::Kind;
  if (tensor.kind == Kind::number) return tensor.number;
  index *= tensor.stride;
  if (tensor.kind == Kind::float32) return static_cast<const float*>(tensor.data)[index];
  const tile::u16 bits = static_cast<const tile::u16*>(tensor.data)[index];
  return tensor.kind == Kind::bfloat16 ? tile::to_float(tile::bfloat16{bits})
                                       : tile::to_float(tile::float16{bits});
}

TILE_DEVICE float reciprocal_or_zero(float sum) {
  return tile::fn::quick_reciprocal(sum == 0 ? tile::infinity : sum);
}

/// The position of one head of one query in the output and the log-sum-exp.
struct ResultRow {
  template <class T>
  TILE_DEVICE T* out(const Batch& batch) const {
    return static_cast<T*>(batch.out.data) + batch.out.offset(sequence, token, head);
  }

  /// Adds the sink, stores the log-sum-exp if asked, and returns what normalises the row's sums.
  TILE_DEVICE float finish(const Batch& batch, tile::SoftmaxState state, bool stores_lse) const {
    if (!batch.has_slow_epilogue) return reciprocal_or_zero(state.sum);
    float factor = 1;
    if (batch.sinks.kind != FloatTensor::Kind::number) {
      const float sink = read(batch.sinks, head) * tile::fn::log2_e;
      factor = state.raise_max(fmaxf(state.max, sink));
      state.sum += tile::fn::quick_exp2(sink - state.max);
    }
    if (stores_lse && batch.has_lse) {
      static_cast<float*>(batch.lse.data)[batch.lse.offset(sequence, token, head)] =
          (state.max + tile::fn::quick_log2(state.sum)) * 0.6931471806F;
    }
    return factor * reciprocal_or_zero(state.sum);
  }

  i64 sequence;
  i64 token;
  i64 head;
};

/// Which queries a warp's rows are, with `pack` heads of a GQA group packed into the rows: row r is
/// token first_token + r / pack of head first_head + r % pack. Rows from `end_token` on are
/// padding.
template <int pack>
struct RowMap {
  /// These are for row h, 0 or 1, of the two that a lane holds.
  TILE_DEVICE u32 row(int h) const { return first_row + tile::lane_index() / 4 + 8 * h; }
  TILE_DEVICE int token(int h) const { return first_token + row(h) / pack; }
  TILE_DEVICE int head(int h) const { return first_head + row(h) % pack; }
  TILE_DEVICE bool is_live(int h) const { return token(h) < end_token; }
  TILE_DEVICE ResultRow result(const Sequence<int>& sequence, int h) const {
    return {sequence.index, sequence.q_begin + token(h), head(h)};
  }

  int first_token;
  int end_token;
  int first_head;
  int first_row;  ///< The warp's first row within the tile.
};

/// Normalises and stores `width` columns of a warp's 16 rows. Work that needs no sums runs before
/// `wait_for_sums()`.
template <class T, Config config, int width, tile::ColumnOrder order = tile::ColumnOrder::pairs,
          int pack, int count, class Wait>
TILE_DEVICE void store_results(const Batch& batch, const Sequence<int>& sequence,
                               const RowMap<pack>& rows, const tile::OnlineSoftmax& softmax,
                               float (&sums)[count], tile::PromotedSums<count>& promoted,
                               Wait wait_for_sums, int first_column = 0) {
  const int quad_lane = tile::lane_index() % 4;
  // The even lanes finish the first row while the odd ones finish the second.
  const int own = quad_lane % 2;
  const tile::SoftmaxState states[2] = {softmax.state(0), softmax.state(1)};
  const tile::SoftmaxState own_state{own == 0 ? states[0].max : states[1].max,
                                     own == 0 ? states[0].sum : states[1].sum};
  float own_factor = batch.v_scale.number * reciprocal_or_zero(own_state.sum);
  T* const outs[2] = {rows.result(sequence, 0).template out<T>(batch) + first_column,
                      rows.result(sequence, 1).template out<T>(batch) + first_column};
  wait_for_sums();
  // The rare cases share one branch, which the usual call skips.
  if (batch.has_slow_epilogue || !promoted.is_empty()) {
    promoted.restore(sums);
    const bool stores_lse = quad_lane < 2 && rows.is_live(own) && first_column == 0;
    own_factor = read(batch.v_scale, rows.first_head / config.group) *
                 rows.result(sequence, own).finish(batch, own_state, stores_lse);
  }
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const bool is_live = rows.is_live(h);
    const float factor = __shfl_sync(tile::all_lanes, own_factor, h, 4);
    tile::store_row<width, order>(outs[h], is_live, factor, sums, h);
  }
}

}  // namespace opkiln::attention
