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
    return locate<State>(stored_state(p, row, head), values_first ? column : 0,
                         values_first ? 0 : column);
  }

  /// The blocks of a head take equal runs of its bytes, if those are contiguous.
  TILE_DEVICE void prefetch_state([[maybe_unused]] const Arguments& p,
                                  [[maybe_unused]] int row) const {
#if __CUDA_ARCH__ >= 900
    constexpr int share = d * dv / tiles / vector_elements * vector_elements;
    const auto state = stored_state(p, row, head);
    if (threadIdx.x > 0 || state.row_stride != state.columns) return;
    prefetch_bytes(state.data + column / step_columns * share, share * sizeof(state_type));
#endif
  }

  int sequence = blockIdx.x / (heads * tiles);
  int head = blockIdx.x / tiles % heads;
  int column = blockIdx.x % tiles * step_columns;
};

// Each warp takes one of a few tokens.
using Features = RowTile<block_warps, d, warp_size, (d > 128 ? 8 : 4)>;
using Values = RowTile<block_warps, step_columns, warp_size, step_columns / warp_size>;

/// Where the tokens from `first` on lie. A warp past the last one repeats it.
struct Places {
  template <class Tile, class Tensor>
  using In = decltype(locate<typename Tile::PerColumn>(Tensor()(0, 0, whole), 0));

  TILE_DEVICE Places(const Arguments& p, const Task& task, int first, int end)
      : token(min<int>(first + threadIdx.x / warp_size, end - 1)),
        q(locate<Features::PerColumn>(p.q(token, key_head_of(task.head), whole), 0)),
        k(locate<Features::PerColumn>(p.k(token, key_head_of(task.head), whole), 0)),
        v(locate<Values::PerColumn>(p.v(token, task.head, whole), task.column)) {}

  int token;
  In<Features, decltype(Arguments::q)> q;
  In<Features, decltype(Arguments::k)> k;
  In<Values, decltype(Arguments::v)> v;
};

/// Making this starts all the loads of a warp's token.
struct Inputs {
  template <class T, class Tile = Features>
  using Row = Packed<T, typename Tile::PerColumn>;

  Inputs() = default;
  TILE_DEVICE Inputs(const Arguments& p, int head, const Places& from)
      : q(load_packed(from.q)),
        k(load_packed(from.k)),
        v(load_packed(from.v)),
        gates(p, from.token, head),
        token(from.token) {
    if constexpr (!decays_per_feature) return;
    decay = load_packed<Features::PerColumn>(p.decay(token, head, whole));
    bias = load_packed<Features::PerColumn>(p.dt_bias(head, whole));
  }

  Row<q_type> q;
  Row<k_type> k;
  Row<v_type, Values> v;
  Gates gates;
  int token;
  Row<decay_type> decay;
  Row<dt_bias_type> bias;
};

/// A few tokens in shared memory, ready to use.
struct Tokens {
  TILE_DEVICE void prepare(const Arguments& p, int slot, const Inputs& inputs) {
    const auto& [q, k, v, gates, token, given, bias] = inputs;
    const int own = threadIdx.x / warp_size;
    if constexpr (has_snapshots) snapshot[own] = snapshot_row(p, token, slot);
    if constexpr (decays_per_feature) {
      const auto factor = [&](float element, float added) {
        return fn::quick_exp2(inputs.gates.rule().logarithm(element, added));
      };
      store(decay[own], map(factor, given, bias));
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
    store(query[own], q * q_factor);
    store(key[own], k * k_factor);
    store(value[own], v);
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
#pragma unroll 1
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
  const int guess =
      clamp<i64>(has_slots ? p.slots.get(task.sequence) : task.sequence, 0, p.pool - 1);
  // In a call of several waves, prefetching only disturbs the stream.
  const bool prefetches = gridDim.x <= 256;
  if (prefetches) task.prefetch_state(p, guess);
  const auto home = task.place_in(p, guess);
  const Places only(p, task, task.sequence, task.sequence + 1);
  if (!has_offsets && prefetches && threadIdx.x < warp_size) {
    prefetch_tile(only.q);
    prefetch_tile(only.k);
    prefetch_tile(only.v);
    Gates::prefetch(p, task.sequence, task.head);
  }
  predecessor.wait();

  // Loads start as soon as their addresses are known, and so even a fresh sequence's row is read.
  Inputs inputs;
  if constexpr (!has_offsets) inputs = {p, task.head, only};
  Packed<state_type, State> stored;
  if constexpr (!has_chunks) stored = load_packed(home);
  const Sequence sequence = find_sequence(p, task.sequence, WarpTeam());
  const int end = sequence.end;
  if (!sequence.is_live() || (has_chunks && end - sequence.begin > most_steps)) {
    if (sequence.slot < 0) clear_idle_tokens(p, task, sequence);
    const bool is_wanted = sequence.is_live() || task.sequence == sequence_count(p);
    const bool is_first_warp = task.head == 0 && task.column == 0 && warp_index() == 0;
    if (is_wanted && is_first_warp) defer(task.sequence, sequence);
    return;
  }
  if (has_chunks || (has_slots && sequence.slot != guess))
    stored = load_packed(task.place_in(p, sequence.slot));
  const float skip = to_float(element_of(p.skip, task.head));
  State state = map([&](float x) { return sequence.is_fresh ? 0 : x; }, stored);

  for (int at = sequence.begin, turn = 0;; turn = (turn + 1) % block_warps) {
    if (turn == 0) {
      if constexpr (has_offsets) {
        inputs = {p, task.head, Places(p, task, at, end)};
        sync_block();
      }
      tokens.prepare(p, sequence.slot, inputs);
    }
    const PerValue y = step(state, tokens, turn, skip);
    store(p.y(at, task.head, whole), y, task.column);
    if (has_snapshots && tokens.snapshot[turn] >= 0) {
      store(task.place_in(p, tokens.snapshot[turn]), state);
    }
    if (!has_offsets || ++at == end) break;
  }
  store(task.place_in(p, sequence.slot), state);
}

}  // namespace steps
