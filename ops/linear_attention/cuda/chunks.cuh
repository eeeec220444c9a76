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
  const steps::Task task;
  const Sequence sequence = steps::start(p, task, predecessor);
  if (sequence.is_live() && sequence.end - sequence.begin <= most_steps) {
    steps::take_tokens(p, task, sequence);
  } else if (task.head == 0 && task.column == 0 && warp_index() == 0) {
    if (sequence.is_live() || task.sequence == sequence_count(p)) enqueue(p, task.sequence, sequence);
  }
}

/// What a later launch reads first is not known until the queue is.
TILE_DEVICE void prefetch(const Arguments&) {}

TILE_DEVICE void produce(const Arguments& p, Shared& shared) {
  const int warp = warp_index() - block_warps;
  if (warp == Shared::preparing_warps) return Loader(p, shared).run();
  for (u32 turn = warp;; turn = (turn + Shared::preparing_warps) % (2 * Shared::stages)) {
    const auto at = Position::after(turn);
    shared.loaded[at.stage].wait(at.phase);
    Stage& stage = shared.ring[at.stage];
    const bool is_last = stage.chunk.count == 0;
    if (!is_last) prepare(p, stage);
    if constexpr (is_hopper) fence_async_proxy();
    __syncwarp();
    if (lane_index() == 0) shared.prepared.full(at.stage).arrive();
    if (is_last) return;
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
      return load<State>(p.carried(job.piece.from, job.head, whole, whole), job.column(), 0);
    }
    if (job.finds_transition()) {
      const int first = job.column() - value_tiles * job_columns;
      return map_at([&](int row, int column, float) { return !delta || first + row == column; },
                    State(0));
    }
  }
  return State(0);
}

TILE_DEVICE void apply(const Arguments& p, Stage& stage, State& state, float skip) {
  // Nothing is pending. But ptxas loses track of that around the loop, and would add a later wait.
  finish_mma(state);
  const auto held = rounded<Element>(state);
  Values recalled;
  Values y;
  if constexpr (delta) start_product(recalled, held, transposed(stage.reading_keys()));
  start_product(y, held, transposed(stage.q));
  if constexpr (decays_per_feature) {
    state *= load<State::PerColumn>(stage.decay);
  } else if constexpr (has_decay) {
    state *= stage.decay[0];
  }
  // A wide state leaves no registers for anything else until those products are done.
  if constexpr (d > 128) finish_mma();
  const auto v = load<Values>(transposed(stage.v));
  const auto factors = load<Values::PerColumn>(stage.recall_or_write);
  const auto read = [&] {
    y *= load<Values::PerColumn>(stage.read);
    if constexpr (has_skip) y = map(fmaf, v, skip, y);
  };
  const auto mixer = columns_of<chunk_tokens, chunk_tokens>(stage.mixers);

  if constexpr (delta) {
    finish_mma<1>(recalled);
    const auto residual = rounded<Element>(map(fmaf, recalled, -factors, v));
    Values update;
    start_product(update, residual, transposed(columns_of<0, chunk_tokens>(stage.mixers)));
    finish_mma<1>(y);
    read();
    start_mma(y, residual, transposed(mixer));
    finish_mma<1>(update);
    start_mma(state, update, stage.k());
  } else {
    const auto update = rounded<Element>(v * factors);
    finish_mma(y);
    read();
    start_mma(y, v, transposed(mixer));
    start_mma(state, update, stage.k());
  }

  const Chunk& chunk = stage.chunk;
  const int end = chunk.job.gives_results() ? chunk.token + chunk.count : 0;
  const auto results = transposed(p.y(whole, chunk.job.head, whole).first_rows(end));
  finish_mma<1>(y);
  store(results, y, chunk.job.column(), chunk.token);
  finish_mma(state);
}

TILE_DEVICE void run_jobs(const Arguments& p, Shared& shared) {
  State state(0);
  float skip = 0;
  for (Position at;; at.advance()) {
    shared.prepared.wait(at);
    Stage& stage = shared.ring[at.stage];
    if (stage.chunk.count == 0) return;
    if (stage.chunk.token == stage.chunk.job.piece.begin) {
      state = first_state(p, stage.chunk.job);
      skip = p.skip.get(stage.chunk.job.head);
    }
    apply(p, stage, state, skip);
    const Chunk chunk = stage.chunk;
    const Job& job = chunk.job;
    __syncwarp();
    shared.prepared.release(at.stage);

    const bool is_last = chunk.token + chunk.count == job.piece.end;
    // A loop, so that the stores are compiled once.
    int row = chunk.snapshot;
    for (int next = is_last && job.piece.to == in_pool ? job.piece.slot : -1; (row & next) >= 0;
         row = next, next = -1) {
      if (row >= 0) store(pool_state(p, row, job.head), state, job.column(), 0);
    }
    if constexpr (splits) {
      if (!is_last || job.piece.to < 0) continue;
      store(p.carried(job.piece.to, job.head, whole, whole), state, job.column(), 0);
    }
  }
}
