// One thread's piece of an attention call on the CPU.
//
// A row is one query of one head. The rows that share a KV head are counted token by token, and
// within a token head by head, so a run of rows reads each key once for all of them.
#pragma once

#include <algorithm>

#include "core/arithmetic.hpp"
#include "ops/attention/batch.hpp"

namespace opkiln::attention {

/// No target's vector is longer than this.
inline constexpr i64 floats_per_cache_line = 16;

/// Floats between rows of this width. An odd number of cache lines spreads them over the cache.
constexpr i64 pitch_of(i64 width) {
  return round_up(width, floats_per_cache_line) | floats_per_cache_line;
}

/// A many_rows task has one KV head, and up to this many of its rows.
inline constexpr i64 max_tile_rows = 256;
/// Its tiles start at multiples of this, which is a whole number of panels on every SIMD target.
inline constexpr i64 tile_row_step = 2 * floats_per_cache_line;
/// A few_rows task has up to max_few_rows for each KV head, and max_task_few_rows in all.
inline constexpr i64 max_few_rows = 15;
inline constexpr i64 max_task_few_rows = 64;

/// One row's softmax so far: `sum` adds up exp(score - max).
struct SoftmaxState {
  float max;
  float sum;
};

/// The size of one row's partial result over a split of its keys: its sums, then its SoftmaxState.
constexpr i64 partial_floats(i64 dv) { return round_up(dv + 2, floats_per_cache_line); }

inline SoftmaxState& state_in(float* partial, i64 dv) {
  return reinterpret_cast<SoftmaxState*>(partial + partial_floats(dv))[-1];
}

struct DTypes {
  DType q;
  DType cache;
  DType mask;
  DType out;
};

struct Task {
  const Batch& batch;
  DTypes dtypes;
  Sequence<i64> sequence;
  Range<i64> kv_heads;
  Range<i64> rows;
  Range<i64> keys;  ///< Split number `split` of the `splits` that the sequence's keys are cut into.
  i64 split;
  i64 splits;
  bool has_few_rows;
  float* partials;  ///< The sequence's partial results, if it has several splits.
  float* scratch;   ///< Starts on a cache line.

  [[nodiscard]] i64 group() const { return batch.heads / batch.kv_heads; }

  [[nodiscard]] i64 head_of(i64 kv_head, i64 row) const {
    return (kv_head * group()) + (row % group());
  }

  /// Where a row lies in q, the output or the log-sum-exp, in elements.
  [[nodiscard]] i64 offset_in(const HeadTensor& tensor, i64 kv_head, i64 row) const {
    return tensor.offset(sequence.index, sequence.q_begin + (row / group()), head_of(kv_head, row));
  }

  [[nodiscard]] float* partial(i64 kv_head, i64 row, i64 of_split) const {
    const i64 index = (((kv_head * sequence.q_len * group()) + row) * splits) + of_split;
    return partials + (index * partial_floats(batch.dv));
  }
};

/// The floats of scratch that one thread needs for any task of the batch.
i64 scratch_floats(const Batch& batch, bool may_have_few_rows);
/// Writes the results of the task's rows, or their partial results if the keys are split.
void attend(const Task& task);
/// Combines the partial results of the task's rows, in order, and writes the results.
void merge_splits(const Task& task);

}  // namespace opkiln::attention
