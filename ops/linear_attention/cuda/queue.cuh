// The queue of a call's long sequences, which the first launch writes and the chunked one works
// off.
//
// If there are too few heads to fill the GPU, the tokens are cut at equal distances. The state
// after a piece is linear in the state before it: S' = S · transition + addition. A first round
// runs each sequence's first piece, and finds those two terms for its middle pieces by running them
// from the identity and from zeros. carry.cuh then gives the state at every cut, and a second round
// the rest.
#pragma once

#include "ops/linear_attention/cuda/operands.cuh"

/// The columns of the state that one block holds: the rows of a wgmma.
constexpr int job_columns = 64;
constexpr int piece_jobs = heads * value_tiles;

/// A piece's `from` and `to` are cuts, whose states lie in the workspace, or these.
constexpr i16 in_pool = -1;
constexpr i16 zeros = -2;
constexpr i16 nowhere = -2;
/// Such a piece gives its addition and no results. Its copies that count down from here give the
/// tiles of its transition.
constexpr i16 unknown = -3;

/// Tokens of one sequence.
struct alignas(16) Piece {
  int begin;
  int end;
  int slot;
  i16 from;
  i16 to;
};

/// One tile of one head, through a piece. The tiles of a transition follow those of the values.
struct Job {
  Job() = default;
  TILE_DEVICE Job(const Piece& piece, u32 index)
      : piece(piece), head(index / value_tiles % heads), tile(index % value_tiles) {
    if (!gives_results()) tile += (unknown - piece.from) * value_tiles;
  }

  TILE_DEVICE bool gives_results() const { return !splits || piece.from > unknown; }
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

/// A head's addition, and then its state, at a cut. Both are [dv, d], and the transition follows.
TILE_DEVICE auto carried_state(const Arguments& p, int cut, int head) {
  constexpr int rows = piece_tiles * job_columns;
  return Matrix<float, dense>{p.carried.data() + (i64{cut} * heads + head) * rows * d, rows, d, d,
                              1};
}

/// Where a sequence is cut. The call's first piece is the longest, since in the first round the
/// middle pieces have more jobs than there are SMs left, and so run in several waves.
struct Cuts {
  TILE_DEVICE Cuts(const Arguments& p, int begin, int end) {
    if constexpr (splits) {
      distance = ceil_div(ceil_div(p.tokens, p.carried.size(0) + first_waves), 32) * 32;
      // A sequence that takes no longer than both rounds gains nothing.
      if ((end - begin) / (first_waves + 1) <= distance) return;
      first = max(begin / distance + 1 - first_waves, 0);
      count = (end - 1) / distance + 1 - first_waves - first;
    }
  }
  /// The first token after a cut.
  TILE_DEVICE int token(int cut) const { return (cut + first_waves) * distance; }

  int distance = 0;
  int first = 0;
  int count = 0;
};

/// By one warp for each long sequence, and one for the padding. The longest go first, so that the
/// last jobs are short.
TILE_DEVICE void enqueue(const Arguments& p, int index, const Sequence& sequence) {
  const int length = sequence.is_live() ? sequence.end - sequence.begin : 0;
  // The pieces of each round.
  struct Counts {
    int first = 0;
    int second = 0;
  } before, all;
  scan_sequences(p, [&](const LaneSequence& other) {
    const int cuts = Cuts(p, other.begin, other.begin + other.length()).count;
    const int pieces = other.length() > most_steps ? max(cuts, 1) : 0;
    const bool precedes =
        other.length() > length || (other.length() == length && other.index < index);
    const int early = cuts > 0 ? 1 + (cuts - 1) * first_waves : 0;
    all = {all.first + early, all.second + pieces};
    if (precedes) before = {before.first + early, before.second + pieces};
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
    if (i == 0) queue.pieces[before.first++] = {begin, token, slot, start, cut};
    for (i16 from = unknown; i > 0 && from > unknown - first_waves; --from) {
      queue.pieces[before.first++] = {token - cuts.distance, token, slot, from, cut};
    }
    queue.pieces[before.second + i] = {token, is_last ? end : token + cuts.distance, slot, cut,
                                       is_last ? in_pool : nowhere};
  }
}
