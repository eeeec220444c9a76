// Decode and drafts: a block holds some columns of one head's state in registers, and takes the
// tokens one at a time, in float32. The state is read once and written once.
#pragma once

#include "ops/linear_attention/cuda/operands.cuh"

namespace steps {

constexpr int run = 16 / sizeof(state_type);
constexpr int tiles = ceil_div(dv, step_columns);

// The tile lies as the state is stored, so that eight lanes read 128 bytes in either layout.
using State = Conditional<values_first, RowTile<step_columns, d, 8, run>,
                          RowTile<d, step_columns, 8, run>>;
using PerFeature = Conditional<values_first, State::PerColumn, State::PerRow>;
using PerValue = Conditional<values_first, State::PerRow, State::PerColumn>;

template <class Tile>
TILE_DEVICE PerValue sum_over_features(const Tile& tile) {
  if constexpr (values_first) {
    return row_sum(tile);
  } else {
    return column_sum(tile);
  }
}

/// A block's share of the call. Those of one sequence and head are neighbours.
struct Task {
  TILE_DEVICE auto place_in(const Arguments& p, int row) const {
    return locate<State>(stored_state(p, row, head), values_first ? column : 0,
                         values_first ? 0 : column);
  }

  int sequence = blockIdx.x / (heads * tiles);
  int head = blockIdx.x / tiles % heads;
  int column = blockIdx.x % tiles * step_columns;
};

/// A token's inputs, ready to use.
struct Token {
  /// By one warp.
  TILE_DEVICE void prepare(const Arguments& p, const Task& task, int token, int slot) {
    constexpr int count = ceil_div(d, warp_size);
    constexpr int value_count = step_columns / warp_size;
    const auto at = [](int i) { return i * warp_size + lane_index(); };
    const DecayRule rule(p, task.head);
    const Gates gates(p, token, task.head);
    const int row = snapshot_row(p, token, slot);
    float q[count], k[count], given[count], bias[count], v[value_count];
#pragma unroll
    for (int i = 0; i < count; ++i) {
      q[i] = p.q.get(token, key_head_of(task.head), at(i));
      k[i] = p.k.get(token, key_head_of(task.head), at(i));
      given[i] = p.decay.get(token, task.head, at(i));
      bias[i] = p.dt_bias.get(task.head, at(i));
    }
#pragma unroll
    for (int i = 0; i < value_count; ++i) v[i] = p.v.get(token, task.head, task.column + at(i));

    const float q_factor = query_scale(p) * inverse_norm_of(q);
    const float k_factor = inverse_norm_of(k);
#pragma unroll
    for (int i = 0; i < count; ++i) {
      if (at(i) >= d) continue;
      query[at(i)] = q[i] * q_factor;
      key[at(i)] = k[i] * k_factor;
      if (decays_per_feature) decay[at(i)] = fn::quick_exp2(rule.logarithm(given[i], bias[i]));
    }
#pragma unroll
    for (int i = 0; i < value_count; ++i) value[at(i)] = v[i];
    if (lane_index() > 0) return;
    if (!decays_per_feature) decay[0] = fn::quick_exp2(gates.log2_decay());
    beta = gates.beta();
    snapshot = row;
  }

  SharedVector<d> query;
  SharedVector<d> key;
  SharedVector<step_columns> value;
  SharedVector<decays_per_feature ? d : 1> decay;
  float beta;
  int snapshot;

 private:
  template <int count>
  static TILE_DEVICE float inverse_norm_of(const float (&own)[count]) {
    if constexpr (!normalize) return 1;
    float squares = 0;
#pragma unroll
    for (const float x : own) squares = fmaf(x, x, squares);
#pragma unroll
    for (int step = 1; step < warp_size; step *= 2) {
      squares += __shfl_xor_sync(all_lanes, squares, step);
    }
    return inverse_norm(squares);
  }
};

TILE_DEVICE void clear_idle_tokens(const Arguments& p, const Task& task, const Sequence& sequence) {
  using Rows = RowTile<16, step_columns>;
  const auto clear = [&](int begin, int end) {
    const auto y = p.y(whole, task.head, whole).first_rows(end);
    for (int token = begin; token < end; token += Rows::rows) store(y, Rows(0), token, task.column);
  };
  clear(0, sequence.leading);
  clear(sequence.begin, sequence.end);
}

/// Does the PDL wait, and returns the block's sequence.
TILE_DEVICE Sequence start(const Arguments& p, const Task& task, Predecessor& predecessor) {
  // Only the first wave starts early. The slot may still change, so here it is only a hint.
  if (blockIdx.x < 1024) {
    const i64 hint = has_slots ? p.slots.get(task.sequence) : task.sequence;
    if (hint >= 0 && hint < p.pool) prefetch_tile(task.place_in(p, hint));
  }
  predecessor.wait();
  const Sequence sequence = find_sequence(p, task.sequence, WarpTeam());
  if (sequence.slot < 0) clear_idle_tokens(p, task, sequence);
  return sequence;
}

TILE_DEVICE void take_tokens(const Arguments& p, const Task& task, const Sequence& sequence) {
  __shared__ Token tokens[block_warps];
  const int end = sequence.end;
  const auto home = task.place_in(p, sequence.slot);
  // A fresh sequence's row is read too, so that the load need not wait for the flag.
  const auto stored = load_packed(home);
  const float skip = p.skip.get(task.head);
  const auto prepare = [&](int first) {
    const int token = first + warp_index();
    if (token < end) tokens[warp_index()].prepare(p, task, token, sequence.slot);
    sync_block();
  };
  prepare(sequence.begin);
  State state = map([&](float x) { return sequence.is_fresh ? 0 : x; }, stored);

  for (int at = sequence.begin, turn = 0;;) {
    const Token& token = tokens[turn];
    if constexpr (decays_per_feature) {
      state *= load<PerFeature>(token.decay);
    } else if constexpr (has_decay) {
      state *= token.decay[0];
    }
    const auto key = load<PerFeature>(token.key);
    const auto value = load<PerValue>(token.value);
    const auto update = (delta ? value - sum_over_features(state * key) : value) * token.beta;
    state = map(fmaf, key, update, state);
    if (has_snapshots && token.snapshot >= 0) store(task.place_in(p, token.snapshot), state);
    if (at + 1 == end) store(home, state);
    const auto y = sum_over_features(state * load<PerFeature>(token.query));
    store(p.y(at, task.head, whole), has_skip ? y + value * skip : y, task.column);

    if (!has_offsets || ++at == end) return;
    turn = (turn + 1) % block_warps;
    if (turn > 0) continue;
    sync_block();
    prepare(at);
  }
}

}  // namespace steps
