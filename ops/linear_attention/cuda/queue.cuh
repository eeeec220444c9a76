// The queue of a call's long sequences, which the first launch writes and the chunked one works off.
//
// If there are too few heads to fill the GPU, the tokens are cut at equal distances. The state after
// a piece is linear in the state before it: S' = S · transition + addition. A first round runs each
// sequence's first piece, and finds those two terms for its middle pieces by running them from the
// identity and from zeros. carry.cuh then gives the state at every cut, and a second round the rest.
#pragma once

#include "ops/linear_attention/cuda/operands.cuh"

/// The columns of the state that one block holds: the rows of a wgmma.
constexpr int job_columns = 64;
constexpr int piece_jobs = heads * piece_tiles;

/// Tokens of one sequence. `from` and `to` are cuts, whose states lie in the workspace, or these:
constexpr int in_pool = -1;
constexpr int zeros = -2;
constexpr int unknown = -3;  ///< As `from`: it gives no results, but its transition and addition.

struct alignas(16) Piece {
  int begin;
  int end;
  int slot;
  i16 from;
  i16 to;
};

struct Job {
  TILE_DEVICE bool finds_transition() const { return splits && tile >= value_tiles; }
  TILE_DEVICE bool gives_results() const { return !splits || piece.from != unknown; }
  TILE_DEVICE int column() const { return tile * job_columns; }

  Piece piece;
  int head;
  int tile;
};

/// Lies at the start of the workspace. A round's pieces follow those of the round before.
struct Queue {
  TILE_DEVICE void start_round(u32 first_piece, u32 end_piece) {
    first_job = first_piece * piece_jobs;
    taken = 0;
    end = end_piece;
  }

  u32 first_job;
  u32 taken;  ///< The jobs that blocks have taken, beyond their first.
  u32 end;
  u32 first_round;  ///< How many pieces it has.
  u32 all;
  Piece pieces[1];  ///< As many as there are.
};

TILE_DEVICE Queue& queue_of(const Arguments& p) { return *static_cast<Queue*>(p.workspace); }

/// Where a sequence is cut. Cut i lies before token (i + 1) * distance.
struct Cuts {
  TILE_DEVICE Cuts(const Arguments& p, int begin, int end) {
    if constexpr (splits) {
      distance = ceil_div(ceil_div(p.tokens, p.carried.size(0) + 1), 32) * 32;
      // Two rounds take as long as two pieces do, so a shorter sequence gains nothing.
      if ((end - begin) / 2 <= distance) return;
      first = begin / distance;
      count = (end - 1) / distance - first;
    }
  }
  TILE_DEVICE int token(int cut) const { return (cut + 1) * distance; }

  int distance = 0;
  int first = 0;
  int count = 0;
};

/// By one warp for each long sequence, and one for the padding. The longest go first, so that the
/// last jobs are short.
TILE_DEVICE void enqueue(const Arguments& p, int index, const Sequence& sequence) {
  const int length = sequence.is_live() ? sequence.end - sequence.begin : 0;
  // In the first round, a cut sequence has a piece for each cut. In the second, every one has.
  struct Counts {
    int first = 0;
    int second = 0;
  } before, all;
  scan_sequences(p, [&](const LaneSequence& other) {
    const int cuts = Cuts(p, other.begin, other.begin + other.length()).count;
    const int pieces = other.length() > most_steps ? max(cuts, 1) : 0;
    const bool precedes = other.length() > length || (other.length() == length && other.index < index);
    all = {all.first + cuts, all.second + pieces};
    if (precedes) before = {before.first + cuts, before.second + pieces};
    return true;
  });
  const auto sum = [](int own) { return __reduce_add_sync(all_lanes, own); };
  all = {sum(all.first), sum(all.second)};
  before = {sum(before.first), all.first + sum(before.second)};

  Queue& queue = queue_of(p);
  if (lane_index() > 0) return;
  if (length == 0) {
    queue.start_round(0, splits ? all.first : all.second);
    queue.first_round = all.first;
    queue.all = all.first + all.second;
    return;
  }
  const int begin = sequence.begin;
  const int end = sequence.end;
  const int slot = sequence.slot;
  const i16 start = sequence.is_fresh ? zeros : in_pool;
  const Cuts cuts(p, begin, end);
  if (cuts.count == 0) queue.pieces[before.second] = {begin, end, slot, start, in_pool};
  for (int i = 0; i < cuts.count; ++i) {
    const i16 cut = cuts.first + i;
    const int token = cuts.token(cut);
    const bool is_last = i + 1 == cuts.count;
    queue.pieces[before.first + i] = {i == 0 ? begin : token - cuts.distance, token, slot,
                                      i == 0 ? start : i16{unknown}, cut};
    queue.pieces[before.second + i] = {token, is_last ? end : token + cuts.distance, slot, cut,
                                       is_last ? i16{in_pool} : i16{unknown}};
  }
}
