// Prefill. A block holds 64 columns of a head's state in registers, transposed, so that it is the
// left side of every product and never passes through shared memory. See stage.cuh for a chunk.
#include "ops/linear_attention/cuda/carry.cuh"
#include "ops/linear_attention/cuda/loader.cuh"
#include "ops/linear_attention/cuda/prepare.cuh"
#include "ops/linear_attention/cuda/steps.cuh"

using State = MmaTile<job_columns, d>;
using Values = MmaTile<job_columns, chunk_tokens>;

/// The first launch takes the short sequences, and queues the others.
TILE_DEVICE void kernel(const Arguments& p, Predecessor& predecessor) {
  steps::run(p, predecessor,
             [&](int index, const Sequence& sequence) { enqueue(p, index, sequence); });
}

/// Which tokens a later launch reads first is not known until the queue is.
TILE_DEVICE void prefetch(const Arguments& p) {
  if (threadIdx.x == block_threads) prefetch_descriptors(p.q, p.k, p.v, p.y);
}

TILE_DEVICE void produce(const Arguments& p, Shared& shared) {
  const int warp = warp_index() - block_warps;
  if (warp == Shared::preparing_warps) return Loader(p, shared).run();
  for (u32 turn = warp;; turn = (turn + Shared::preparing_warps) % (2 * Shared::stages)) {
    const auto at = Position::after(turn);
    // A parity tells only two phases apart, and copies land in any order. Without this, the stage's
    // last chunk might still be loading, and pass for this one.
    shared.released[at.stage].wait(at.phase ^ 1);
    shared.loaded[at.stage].wait(at.phase);
    Stage& stage = shared.ring[at.stage];
    if (stage.chunk.count == 0) return;
    prepare(p, stage);
    if constexpr (is_hopper) fence_async_proxy();
    shared.prepared[at.stage].arrive();
    shared.released[at.stage].arrive();
  }
}

TILE_DEVICE auto pool_state(const Arguments& p, int row, int head) {
  if constexpr (values_first) {
    return stored_state(p, row, head);
  } else {
    return transposed(stored_state(p, row, head));
  }
}

TILE_DEVICE State first_state(const Arguments& p, const Job& job) {
  if (job.piece.from == in_pool) {
    return load<State>(pool_state(p, job.piece.slot, job.head), job.column(), 0);
  }
  if constexpr (splits) {
    if (job.piece.from >= 0) {
      return load<State>(carried_state(p, job.piece.from, job.head), job.column(), 0);
    }
    if (job.tile >= value_tiles) {
      // Counting from this thread's first element leaves constants, which take no registers.
      const auto row = [](int slot) { return State::Rows::at(slot) - State::Rows::at(0); };
      const auto column = [](int slot) { return State::Columns::at(slot) - State::Columns::at(0); };
      const int diagonal = opaque(job.column() - value_tiles * job_columns + State::Rows::at(0) -
                                  State::Columns::at(0));
      State start;
      State::for_each_slot(
          [&](int r, int c) { start.slot(r, c) = !delta || column(c) - row(r) == diagonal; });
      return start;
    }
  }
  return State(0);
}

/// Starts the state's products with the reading keys and with q. A wide state leaves registers for
/// only half of its rounded copy at a time.
template <int first>
TILE_DEVICE void start_reading(Stage& stage, const State& state, Values& recalled, Values& y) {
  constexpr int count = tile::min(d - first, 128);
  const auto held = rounded<Element>(columns_of<first, count>(state));
  const auto start = [&](Values& sums, const Features& rows) {
    const auto part = columns_of<first, count>(rows);
    first == 0 ? start_product(sums, held, transposed(part))
               : start_mma(sums, held, transposed(part));
  };
  if constexpr (delta) start(recalled, stage.reading_keys());
  start(y, stage.q);
  if constexpr (first + count < d) {
    finish_mma();
    start_reading<first + count>(stage, state, recalled, y);
  }
}

TILE_DEVICE void apply(Stage& stage, State& state, float skip) {
  // Nothing is pending. But ptxas loses track of that around the loop, and would add a later wait.
  finish_mma(state);
  Values recalled;
  Values y;
  start_reading<0>(stage, state, recalled, y);
  if constexpr (decays_per_feature) {
    state *= load<State::PerColumn>(stage.decay);
  } else if constexpr (has_decay) {
    state *= stage.decay[0];
  }
  const auto v = load<Values>(transposed(stage.v));
  const auto factors = load<Values::PerColumn>(stage.recall_or_write);
  const auto add_own_tokens = [&](const auto& values, const Values::PerColumn& read) {
    y *= read;
    if constexpr (has_skip) y = map(fmaf, v, skip, y);
    start_mma(y, values, transposed(columns_of<chunk_tokens, chunk_tokens>(stage.mixers)));
  };

  if constexpr (delta) {
    finish_mma<1>(recalled);
    const auto residual = rounded<Element>(map(fmaf, recalled, -factors, v));
    const auto read = load<Values::PerColumn>(stage.read);
    Values update;
    start_product(update, residual, transposed(columns_of<0, chunk_tokens>(stage.mixers)));
    finish_mma<1>(y);
    add_own_tokens(residual, read);
    finish_mma<1>(update);
    start_mma(state, update, stage.k());
  } else {
    const auto update = rounded<Element>(v * factors);
    const auto read = load<Values::PerColumn>(stage.read);
    finish_mma(y);
    add_own_tokens(v, read);
    start_mma(state, update, stage.k());
  }
  finish_mma<1>(y);
  store_transposed(stage.v, y);
  finish_mma(state);
}

TILE_DEVICE void run_jobs(const Arguments& p, Shared& shared) {
  for (Position at;;) {
    shared.loaded[at.stage].wait(at.phase);
    if (shared.ring[at.stage].chunk.count == 0) return;
    const Job job = shared.ring[at.stage].chunk.job;
    State state = first_state(p, job);
    const float skip = p.skip.get(job.head);
    const auto save = [&](int row) {
      store(pool_state(p, row, opaque(job.head)), state, opaque(job.column()), 0);
    };
    for (int left = job.piece.end - job.piece.begin; left > 0; at.advance()) {
      shared.loaded[at.stage].wait(at.phase);
      shared.prepared[at.stage].wait(at.phase);
      Stage& stage = shared.ring[at.stage];
      left -= has_snapshots ? stage.chunk.count : chunk_tokens;
      const int snapshot = has_snapshots ? stage.chunk.snapshot : -1;
      apply(stage, state, skip);
      shared.released[at.stage].arrive();
      if (snapshot >= 0) save(snapshot);
    }
    if (!splits || job.piece.to == in_pool) {
      save(job.piece.slot);
    } else if (job.piece.to >= 0) {
      store(carried_state(p, job.piece.to, opaque(job.head)), state, opaque(job.column()), 0);
    }
  }
}
