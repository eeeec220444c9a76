// One thread's piece of an attention call on the CPU, and the two ways of working it out.
//
// A row is one query of one head. The rows that share a KV head are counted token by token, and
// within a token head by head, so a run of rows reads each key once for all of them.
#pragma once

#include <algorithm>

#include "core/arithmetic.hpp"
#include "ops/attention/attention.hpp"

namespace opkiln::attention {

/// No vector is longer.
inline constexpr i64 floats_per_cache_line = 16;

/// Floats between rows of this width. An odd number of cache lines spreads them over the cache.
constexpr i64 pitch_of(i64 width) {
  return round_up(width, floats_per_cache_line) | floats_per_cache_line;
}

struct Range {
  i64 begin;
  i64 end;

  [[nodiscard]] i64 size() const { return end - begin; }
};

/// A row's softmax so far. With it go sums of values, each weighted by exp(score - peak).
struct Softmax {
  float peak;
  float total;
};

/// Floats that one row of one part leaves for the merge: its sums, then its Softmax.
constexpr i64 partial_floats(i64 dv) { return round_up(dv + 2, floats_per_cache_line); }

struct Task {
  const View& view;
  Sequence<i64> sequence;
  Range kv_heads;
  Range rows;
  Range keys;  ///< The sequence's keys are cut into `parts`, and these are those of `part`.
  i64 part;
  i64 parts;
  float* partials;  ///< The sequence's, if it has several parts.
  float* scratch;   ///< Starts on a cache line.

  [[nodiscard]] i64 group() const { return view.heads / view.kv_heads; }

  /// The task's keys that any row of a run sees. They may be inverted.
  [[nodiscard]] Range seen_by(Range run) const {
    const Keys<i64> seen = view.seen_by(sequence, run.begin / group(), (run.end - 1) / group());
    return {std::max(seen.begin, keys.begin), std::min(seen.end, keys.end)};
  }

  [[nodiscard]] i64 head_of(i64 kv_head, i64 row) const {
    return (kv_head * group()) + (row % group());
  }

  /// Where a row lies in q, the output or the log-sum-exp, in elements.
  [[nodiscard]] i64 offset_in(const Heads& tensor, i64 kv_head, i64 row) const {
    return tensor.offset(sequence.index, sequence.q_begin + (row / group()), head_of(kv_head, row));
  }
};

// Many rows of one KV head, one in each lane. A row's bits do not depend on the others.

inline constexpr i64 max_tile_rows = 256;
/// Tiles start at multiples of this, which whole panels fill on every instruction set.
inline constexpr i64 tile_row_step = 2 * floats_per_cache_line;
i64 many_rows_scratch_floats(const View& view);
void attend_many_rows(const Task& task, DType dtype);

// Few rows of each of several KV heads, with the keys and values read where they lie.

inline constexpr i64 max_few_rows = 15;
/// Over all the KV heads of a task.
inline constexpr i64 max_streamed_rows = 64;
i64 few_rows_scratch_floats(const View& view);
void attend_few_rows(const Task& task, DType dtype);

/// Writes a row's results, or keeps them for the merge. The last vector of `sums` is read whole.
void deliver(const Task& task, DType dtype, i64 kv_head, i64 row, Softmax softmax,
             const float* sums);
/// Joins all the parts of the task's rows, in order, and writes the results.
void merge_parts(const Task& task, DType dtype);

}  // namespace opkiln::attention
