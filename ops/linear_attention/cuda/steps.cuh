// Decode and drafts: a block holds some columns of one head's state in registers, and takes the
// tokens one at a time, in float32. The state is read once and written once.
#pragma once

#include "ops/linear_attention/cuda/operands.cuh"

namespace steps {

constexpr int vector_elements = 16 / sizeof(state_type);
constexpr int tiles = ceil_div(dv, step_columns);

// The tile lies as the state is stored, so that eight lanes read 128 bytes in either layout.
using State = Conditional<values_first, RowTile<step_columns, d, 8, vector_elements>,
                          RowTile<d, step_columns, 8, vector_elements>>;
using PerFeature = Conditional<values_first, State::PerColumn, State::PerRow>;
using PerValue = Conditional<values_first, State::PerRow, State::PerColumn>;

/// A block's share of the call. Those of one sequence and head are neighbours.
struct Task {
  TILE_DEVICE auto place_in(const Arguments& p, int row) const {
    const auto state = stored_state(p, row, head);
    return locate<State>(row >= 0 ? state : state.first_rows(0), values_first ? column : 0,
                         values_first ? 0 : column);
  }

  int sequence = blockIdx.x / (heads * tiles);
  int head = blockIdx.x / tiles % heads;
  int column = blockIdx.x % tiles * step_columns;
};

/// The inputs of a few tokens, ready to use. Each warp prepares one.
struct Tokens {
  using Features = RowTile<block_warps, d, warp_size, (d > 128 ? 8 : 4)>;
  using Values = RowTile<block_warps, step_columns, warp_size, step_columns / warp_size>;

  /// Where the tokens from `first` on lie.
  struct Places {
    template <class Tile, class Tensor>
    using In = decltype(locate<Tile>(Tensor()(whole, 0, whole).first_rows(0), 0, 0));

    TILE_DEVICE Places(const Arguments& p, const Task& task, int first, int end)
        : token(min<int>(first + threadIdx.x / warp_size, end - 1)),
          q(locate<Features>(p.q(whole, key_head_of(task.head), whole).first_rows(end), first, 0)),
          k(locate<Features>(p.k(whole, key_head_of(task.head), whole).first_rows(end), first, 0)),
          v(locate<Values>(p.v(whole, task.head, whole).first_rows(end), first, task.column)) {}

    int token;
    In<Features, decltype(Arguments::q)> q;
    In<Features, decltype(Arguments::k)> k;
    In<Values, decltype(Arguments::v)> v;
  };

  TILE_DEVICE void prepare(const Arguments& p, int head, int slot, const Places& from) {
    const auto q = load_packed(from.q);
    const auto k = load_packed(from.k);
    const auto v = load_packed(from.v);
    const Gates gates(p, from.token, head);
    const int own = threadIdx.x / warp_size;
    snapshot[own] = snapshot_row(p, from.token, slot);
    if constexpr (decays_per_feature) {
      const auto given = load<Features::PerColumn>(p.decay(from.token, head, whole));
      const auto bias = load<Features::PerColumn>(p.dt_bias(head, whole));
      const auto factor = [&](float, float given, float bias) {
        return fn::quick_exp2(gates.rule().logarithm(given, bias));
      };
      store(decay, map(factor, q, given, bias));
    } else {
      decay[own][0] = fn::quick_exp2(gates.log2_decay());
    }
    const auto factor_of = [](const auto& x) {
      return normalize ? inverse_norm(row_sum(x * x).value()) : 1;
    };
    const float q_factor = query_scale(p) * factor_of(q);
    const float k_factor = factor_of(k);
    overlap[own] = row_sum(q * k).value() * q_factor * k_factor;
    beta[own] = gates.beta();
    store(query, q * q_factor);
    store(key, k * k_factor);
    store(value, v);
    sync_block();
  }

  SharedVector<d> query[block_warps];
  SharedVector<d> key[block_warps];
  SharedVector<step_columns> value[block_warps];
  SharedVector<decays_per_feature ? d : 1> decay[block_warps];
  float overlap[block_warps];  ///< query · key.
  float beta[block_warps];
  int snapshot[block_warps];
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

/// Returns y. It follows from the state before the update, so one reduction serves both.
TILE_DEVICE PerValue step(State& state, const Tokens& tokens, int i, float skip) {
  if constexpr (decays_per_feature) {
    state *= load<PerFeature>(tokens.decay[i]);
  } else if constexpr (has_decay) {
    state *= tokens.decay[i][0];
  }
  const auto query = load<PerFeature>(tokens.query[i]);
  const auto key = load<PerFeature>(tokens.key[i]);
  const auto value = load<PerValue>(tokens.value[i]);
  PerValue y;
  PerValue update = value;
  if constexpr (delta) {
    const auto sums = dots(state, query, key);
    y = sums.of[0];
    update -= sums.of[1];
  } else {
    y = dots(state, query).of[0];
  }
  update *= tokens.beta[i];
  state = map(fmaf, key, update, state);
  y = map(fmaf, update, tokens.overlap[i], y);
  return has_skip ? map(fmaf, value, skip, y) : y;
}

/// One warp calls `defer(index, sequence)` for each sequence that is left to the chunks, and for
/// the padding.
template <class Defer>
TILE_DEVICE void run(const Arguments& p, Predecessor& predecessor, Defer defer) {
  __shared__ Tokens tokens;
  const Task task;
  // The slot may still change, so before the wait it is only a guess.
  const auto slot_now = [&]() -> int {
    const i64 slot = has_slots ? p.slots.get(task.sequence) : task.sequence;
    return slot >= 0 && slot < p.pool && task.sequence < sequence_count(p) ? slot : -1;
  };
  const int guess = slot_now();
  const auto home = task.place_in(p, guess);
  Tokens::Places places(p, task, task.sequence, min(task.sequence + 1, p.tokens));
  // Only the first wave starts early.
  if (guess >= 0 && blockIdx.x < 1024) {
    prefetch_tile(home);
    if (!has_offsets && threadIdx.x < warp_size) {
      prefetch_tile(places.q);
      prefetch_tile(places.k);
      prefetch_tile(places.v);
      Gates::prefetch(p, task.sequence, task.head);
    }
  }
  predecessor.wait();

  // A fresh sequence's row is read too, so that the loads need not wait for anything.
  auto stored = load_packed(home);
  const Sequence sequence = find_sequence(p, task.sequence, WarpTeam());
  const int end = sequence.end;
  if (sequence.slot < 0) clear_idle_tokens(p, task, sequence);
  if (!sequence.is_live() || (has_chunks && end - sequence.begin > most_steps)) {
    const bool is_wanted = sequence.is_live() || task.sequence == sequence_count(p);
    if (is_wanted && task.head + task.column + warp_index() == 0) defer(task.sequence, sequence);
    return;
  }
  if (has_slots && sequence.slot != guess) stored = load_packed(task.place_in(p, sequence.slot));
  const float skip = to_float(element_of(p.skip, task.head));
  if constexpr (has_offsets) places = {p, task, static_cast<int>(sequence.begin), end};
  tokens.prepare(p, task.head, sequence.slot, places);
  State state = unpack(stored);
  if (sequence.is_fresh) state = State(0);

  for (int at = sequence.begin, turn = 0;;) {
    const PerValue y = step(state, tokens, turn, skip);
    store(p.y(at, task.head, whole), y, task.column);
    if (has_snapshots && tokens.snapshot[turn] >= 0) {
      store(task.place_in(p, tokens.snapshot[turn]), state);
    }
    if (!has_offsets || ++at == end) break;
    turn = (turn + 1) % block_warps;
    if (turn > 0) continue;
    sync_block();
    tokens.prepare(p, task.head, sequence.slot, {p, task, at, end});
  }
  store(task.place_in(p, opaque(sequence.slot)), state);
}

}  // namespace steps
