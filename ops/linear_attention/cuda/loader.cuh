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
      const Job job(queue.pieces[index / piece_jobs], index);
      if (job.tile < piece_tiles) load_job(job);
      if (lane_index() == 0) index = queue.first_job + gridDim.x + atomicAdd(&queue.taken, 1);
      index = uniform(index);
    }
    for (int stage = 0; stage < Shared::stages; ++stage) {
      acquire();
      submit({}, 0);
    }
    if constexpr (uses_tma) wait_for_stores<0>();
  }

 private:
  /// Waits for the next stage, and stores the results in it.
  TILE_DEVICE Stage& acquire() {
    shared_.released[at_.stage].wait(at_.phase ^ 1);
    __syncwarp();
    Stage& stage = shared_.ring[at_.stage];
    if (!has_wrapped_) return stage;
    const Chunk chunk = stage.chunk;
    store_results(chunk, stage, p_.y(whole, chunk.job.head, whole));
    __syncwarp();
    return stage;
  }

  TILE_DEVICE void store_results(const Chunk& chunk, const Stage& stage, const auto& y) const {
    if constexpr (uses_tma) fence_async_proxy();
    if (!chunk.job.gives_results()) return;
    if constexpr (uses_tma) {
      if (chunk.count == chunk_tokens) {
        const Coordinates at = y.coordinates(chunk.token, chunk.job.column());
        if (lane_index() == 0) store_box(*y.map, at, &stage.v);
        return;
      }
    }
    store_by_warp(y.first_rows(chunk.token + chunk.count), stage.v, chunk.token,
                  chunk.job.column());
    if constexpr (uses_tma) fence_async_proxy();
  }

  /// The stage is loaded once its copies have landed.
  TILE_DEVICE void submit(const Chunk& chunk, [[maybe_unused]] u32 bytes) {
    Barrier& loaded = shared_.loaded[at_.stage];
    if (lane_index() == 0) shared_.ring[at_.stage].chunk = chunk;
    if constexpr (uses_tma) {
      loaded.arrive_expecting(lane_index() == 0 ? bytes : 0);
    } else {
      loaded.arrive_after_copies();
      loaded.arrive();
    }
    at_.advance();
    has_wrapped_ |= at_.stage == 0;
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

  TILE_DEVICE void load_chunk(const Chunk& chunk) {
    const Job& job = chunk.job;
    if (lane_index() < chunk.count) Gates::prefetch(p_, chunk.token + lane_index(), job.head);
    Stage& stage = acquire();
    const auto copy = [&](auto& tile, const auto& rows, int column) {
      if constexpr (!uses_tma) {
        start_copy_by_warp(tile, rows.first_rows(chunk.token + chunk.count), chunk.token, column);
      } else if (elect_lane()) {
#pragma unroll
        for (int i = 0; i < sizeof tile / sizeof tile.panels[0]; ++i) {
          load_box(&tile.panels[i], *rows.map,
                   rows.coordinates(chunk.token, column + i * tile_depth),
                   shared_.loaded[at_.stage]);
        }
      }
    };
    copy(stage.k(), p_.k(whole, key_head_of(job.head), whole), 0);
    copy(stage.q, p_.q(whole, key_head_of(job.head), whole), 0);
    if constexpr (uses_tma) {
      wait_for_stores<0>();
      __syncwarp();
    }
    copy(stage.v, p_.v(whole, job.head, whole), job.column());
    submit(chunk, 2 * sizeof stage.q + sizeof stage.v);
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
