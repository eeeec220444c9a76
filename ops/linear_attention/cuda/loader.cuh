// The warp that takes jobs from the queue, cuts them into chunks, and starts their copies. It
// also stores the results that it finds in a stage before it fills that again.
#pragma once

#include "ops/linear_attention/cuda/stage.cuh"

class Loader {
 public:
  TILE_DEVICE Loader(const Arguments& p, Shared& shared) : p_(p), shared_(shared) {}

  TILE_DEVICE void run() {
    Queue& queue = queue_of(p_);
    const u32 pieces = queue.end;
    // Each block starts on a job of its own, which saves it a trip to the counter.
    for (u32 index = blockIdx.x + queue.first_job; index / piece_jobs < pieces;) {
      const Job job{queue.pieces[index / piece_jobs], static_cast<int>(index / piece_tiles % heads),
                    static_cast<int>(index % piece_tiles)};
      if (!job.finds_transition() || !job.gives_results()) load_job(job);
      if (lane_index() == 0) index = queue.first_job + gridDim.x + atomicAdd(&queue.taken, 1);
      index = uniform(index);
    }
    for (int stage = 0; stage < Shared::stages; ++stage) {
      push([](Stage& stage) {
 if (lane_index() == 0) stage.chunk.count = 0;
 });
    }
  }

 private:
  template <class Fill>
  TILE_DEVICE void push(Fill fill) {
    shared_.prepared.wait_until_free(at_);
    Stage& stage = shared_.ring[at_.stage];
    if (has_wrapped_) store_results(stage);
    fill(stage);
    shared_.loaded[at_.stage].await_copies();
    __syncwarp();
    if (lane_index() == 0) shared_.loaded[at_.stage].arrive();
    at_.advance();
    has_wrapped_ |= at_.stage == 0;
  }

  TILE_DEVICE void store_results(const Stage& stage) const {
    const Chunk chunk = stage.chunk;
    const int end = chunk.job.gives_results() ? chunk.token + chunk.count : 0;
    store_by_warp(p_.y(whole, chunk.job.head, whole).first_rows(end), stage.v, chunk.token,
                  chunk.job.column());
    __syncwarp();
  }

  TILE_DEVICE void load_job(const Job& job) {
    const Piece& piece = job.piece;
    if (piece.from == in_pool) prefetch_state(job);
    const auto snapshot_from = [&](int first) -> int {
      const int token = first + lane_index();
      return token < piece.end && job.gives_results() ? snapshot_row(p_, token, piece.slot) : -1;
    };
    int next_rows = snapshot_from(piece.begin);
    for (int first = piece.begin, end = first; end < piece.end; first = end) {
      end = first + min(chunk_tokens, piece.end - first);
      const int rows = next_rows;
      next_rows = snapshot_from(end);
      u32 wanted = has_snapshots ? __ballot_sync(all_lanes, rows >= 0) : 0;
      for (int token = first; token < end; wanted &= wanted - 1) {
        const int stop = wanted != 0 ? first + __ffs(wanted) : end;
        const int row = has_snapshots ? __shfl_sync(all_lanes, rows, stop - 1 - first) : -1;
        load_chunk({job, token, stop - token, row});
        token = stop;
      }
    }
  }

  /// Rows past the chunk's end are zeros, so that no other sequence's NaN reaches this one.
  TILE_DEVICE void load_chunk(const Chunk& chunk) {
    const Job& job = chunk.job;
    const int end = chunk.token + chunk.count;
    const auto rows = [&](const auto& tensor, int head) {
      return tensor(whole, head, whole).first_rows(end);
    };
    push([&](Stage& stage) {
      start_copy_by_warp(stage.k(), rows(p_.k, key_head_of(job.head)), chunk.token, 0);
      start_copy_by_warp(stage.q, rows(p_.q, key_head_of(job.head)), chunk.token, 0);
      start_copy_by_warp(stage.v, rows(p_.v, job.head), chunk.token, job.column());
      if (lane_index() == 0) stage.chunk = chunk;
      if (lane_index() < chunk.count) Gates::prefetch(p_, chunk.token + lane_index(), job.head);
    });
  }

  TILE_DEVICE void prefetch_state(const Job& job) const {
    constexpr int step = 64 / sizeof(state_type);
    constexpr int row_steps = ceil_div(values_first ? d : job_columns, step);
    const auto state = stored_state(p_, job.piece.slot, job.head);
#pragma unroll 1
    for (int i = lane_index(); i < (values_first ? job_columns : d) * row_steps; i += warp_size) {
      const int row = i / row_steps + (values_first ? job.column() : 0);
      const int column = i % row_steps * step + (values_first ? 0 : job.column());
      if (state.holds(row, column)) prefetch_to_l2(state.address(row, column));
    }
  }

  const Arguments& p_;
  Shared& shared_;
  Position at_;
  bool has_wrapped_ = false;
};
