// Attention for few rows, whose time is that of reading the keys and values: so those are read
// once, where they lie. A block of keys is finished for all of the task's KV heads before the
// next, since a key's heads are usually neighbours in memory.
#include <algorithm>

#include "cpu/simd_targets.hpp"
#include "ops/attention/cpu_task.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/attention/cpu_few_rows.cpp"
#include <hwy/foreach_target.h>

#include "ops/attention/cpu_steps-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace opkiln::attention::HWY_NAMESPACE {
namespace {

/// Short, so that two blocks of all the task's heads stay in the second cache.
constexpr i64 block_keys = floats_per_cache_line;
/// The keys, or the vectors of a value, that are read side by side.
constexpr int abreast = 4;
/// The most rows whose sums fit in the registers then.
constexpr int most_rows = vector_registers == 32 ? 6 : 3;

/// Places in the scratch, in floats.
struct Layout {
  explicit Layout(const View& view)
      : rows(std::min(max_streamed_rows, view.q_rows * view.heads)),
        sums(rows * pitch_of(view.d)),
        totals(sums + (rows * pitch_of(view.dv))),
        peaks(totals + (rows * floats_per_cache_line)),
        scores(peaks + max_streamed_rows),
        widened(scores + (max_few_rows * block_keys)),
        end(widened + (block_keys * pitch_of(std::max(view.d, view.dv)))) {}

  i64 rows;
  i64 queries = 0;
  i64 sums;
  i64 totals;  ///< A vector for each row, whose lanes are summed at the end.
  i64 peaks;
  i64 scores;
  i64 widened;
  i64 end;
};

/// One head of a block's keys or values, `offset` elements after each start.
template <class T>
struct Lines {
  const T* const* starts;
  i64 offset;

  HWY_INLINE const T* operator[](i64 key) const { return starts[key] + offset; }
};

#if HWY_TARGET != HWY_SCALAR
/// Adds up the groups of four lanes.
template <class Tag>
HWY_INLINE void store_folded(Tag /*tag*/, hn::Vec<Tag> values, float* to) {
  if constexpr (hn::MaxLanes(Tag()) == abreast) {
    hn::StoreU(values, Tag(), to);
  } else {
    const hn::Half<Tag> half;
    store_folded(half, hn::Add(hn::LowerHalf(half, values), hn::UpperHalf(half, values)), to);
  }
}
#endif

/// The sum of the lanes of each of four vectors.
HWY_INLINE void store_sums(Floats a, Floats b, Floats c, Floats d, float* to) {
#if HWY_TARGET == HWY_SCALAR
  for (const Floats sum : {a, b, c, d}) *to++ = hn::GetLane(sum);
#else
  const auto mix = [](Floats x, Floats y) HWY_ATTR {
    return hn::Add(hn::InterleaveLower(f32, x, y), hn::InterleaveUpper(f32, x, y));
  };
  store_folded(f32, mix(mix(a, c), mix(b, d)), to);
#endif
}

/// The scores of up to `Rows` rows with the four keys from `key` on. `width` is whole vectors.
template <class T, int Rows>
HWY_NOINLINE void score(const float* queries, i64 rows, i64 width, Lines<T> keys, i64 key,
                        float* scores) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return score<T, Rows - 1>(queries, rows, width, keys, key, scores);
  }
  const i64 pitch = pitch_of(width);
  const T* lines[abreast];
  for (int i = 0; i < abreast; ++i) lines[i] = keys[key + i];
  Floats sums[Rows * abreast];
#pragma GCC unroll 32
  for (int i = 0; i < Rows * abreast; ++i) sums[i] = hn::Zero(f32);
  for (i64 column = 0; column < width; column += lanes) {
    Floats query[Rows];
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row) query[row] = load(queries + (row * pitch) + column);
#pragma GCC unroll 8
    for (int i = 0; i < abreast; ++i) {
      const Floats elements = load(lines[i] + column);
#pragma GCC unroll 8
      for (int row = 0; row < Rows; ++row) {
        Floats& sum = sums[(row * abreast) + i];
        sum = hn::MulAdd(query[row], elements, sum);
      }
    }
  }
#pragma GCC unroll 8
  for (int row = 0; row < Rows; ++row) {
    const int at = row * abreast;
    store_sums(sums[at], sums[at + 1], sums[at + 2], sums[at + 3],
               scores + (row * block_keys) + key);
  }
}

/// Some rows' weights for a block, and their sums, of which `kept` is to stay.
struct Weighted {
  const float* weights;
  const float* kept;
  float* sums;
  i64 pitch;
  i64 rows;
  i64 keys;
};

/// Adds `Vectors` vectors of each value, from `column` on, to the sums of up to `Rows` rows.
template <class T, int Rows, int Vectors>
HWY_NOINLINE void add_values(const Weighted& to, Lines<T> values, i64 column) {
  if constexpr (Rows > 1) {
    if (to.rows < Rows) return add_values<T, Rows - 1, Vectors>(to, values, column);
  }
  const float* const weights = to.weights;
  Floats sums[Rows * Vectors];
#pragma GCC unroll 32
  for (int i = 0; i < Rows * Vectors; ++i) sums[i] = hn::Zero(f32);
  for (i64 key = 0; key < to.keys; ++key) {
    const T* line = values[key] + column;
    Floats weight[Rows];
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row) weight[row] = all(weights[(row * block_keys) + key]);
#pragma GCC unroll 8
    for (int i = 0; i < Vectors; ++i) {
      const Floats elements = load(line + (i * lanes));
#pragma GCC unroll 8
      for (int row = 0; row < Rows; ++row) {
        Floats& sum = sums[(row * Vectors) + i];
        sum = hn::MulAdd(weight[row], elements, sum);
      }
    }
  }
  const Weighted own = to;  // No store can alias a copy.
#pragma GCC unroll 32
  for (int i = 0; i < Rows * Vectors; ++i) {
    float* place = own.sums + (i / Vectors * own.pitch) + column + (i % Vectors * lanes);
    store(hn::MulAdd(load(place), all(own.kept[i / Vectors]), sums[i]), place);
  }
}

/// Turns a row's scores into weights, and returns how much of its earlier sums to keep.
HWY_INLINE float weigh(float* scores, float* peak, float* totals) {
  const Floats earlier = all(*peak);
  Floats highest = earlier;
  for (i64 i = 0; i < block_keys; i += lanes) highest = hn::Max(highest, load(scores + i));
  highest = hn::MaxOfLanes(f32, highest);
  const Floats base = base_of(highest);
  Floats total = hn::Zero(f32);
  for (i64 i = 0; i < block_keys; i += lanes) {
    const Floats weight = weight_of(hn::Sub(load(scores + i), base));
    store(weight, scores + i);
    total = hn::Add(total, weight);
  }
  const Floats kept = weight_of(hn::Sub(earlier, base));
  store(hn::MulAdd(load(totals), kept, total), totals);
  *peak = hn::GetLane(highest);
  return hn::GetLane(kept);
}

template <class T>
class Stream {
 public:
  Stream(const Task& task, DType dtype)
      : task_(task),
        view_(task.view),
        dtype_(dtype),
        at_(view_),
        rows_(task.rows.size()),
        passes_(ceil_div(rows_, most_rows)),
        rows_per_pass_(ceil_div(rows_, passes_)),
        next_keys_(view_.k, task.kv_heads.size(), view_.d),
        next_values_(view_.v, task.kv_heads.size(), view_.dv) {}

  void run() {
    start();
    const Range seen = task_.seen_by(task_.rows);
    const i64 heads = task_.kv_heads.size();
    Block blocks[2];
    Block* block = &blocks[0];
    Block* next = &blocks[1];
    for (find(seen.begin, seen.end, *block); block->keys.size() > 0; std::swap(block, next)) {
      find(block->keys.end, seen.end, *next);
      next_keys_.aim_at(next->key_starts, next->keys.size());
      next_values_.aim_at(next->value_starts, next->keys.size());
      for (i64 head = 0; head < heads; ++head) attend(*block, head);
    }
    for (i64 index = 0; index < heads * rows_; ++index) {
      const Softmax softmax{*peak(index), sum_of_lanes(load(totals(index)))};
      deliver(task_, dtype_, kv_head_at(index), row_at(index), softmax, sums(index));
    }
  }

 private:
  /// A short block repeats its last key.
  struct Block {
    Range keys;
    const T* key_starts[block_keys];
    const T* value_starts[block_keys];
  };

  // An index counts the task's rows, KV head by KV head.
  [[nodiscard]] i64 kv_head_at(i64 index) const { return task_.kv_heads.begin + (index / rows_); }
  [[nodiscard]] i64 row_at(i64 index) const { return task_.rows.begin + (index % rows_); }
  [[nodiscard]] float* query(i64 index) const {
    return task_.scratch + at_.queries + (index * pitch_of(view_.d));
  }
  [[nodiscard]] float* sums(i64 index) const {
    return task_.scratch + at_.sums + (index * pitch_of(view_.dv));
  }
  [[nodiscard]] float* totals(i64 index) const {
    return task_.scratch + at_.totals + (index * lanes);
  }
  [[nodiscard]] float* peak(i64 index) const { return task_.scratch + at_.peaks + index; }
  [[nodiscard]] float* scores(i64 row) const {
    return task_.scratch + at_.scores + (row * block_keys);
  }

  void start() {
    const i64 count = task_.kv_heads.size() * rows_;
    const float scale = score_scale(view_);
    for (i64 index = 0; index < count; ++index) {
      read_query(task_, dtype_, kv_head_at(index), row_at(index), scale, query(index));
    }
    std::fill(sums(0), sums(count), 0.0F);
    std::fill(totals(0), totals(count), 0.0F);
    std::fill(peak(0), peak(count), hidden_score);
    for (i64 row = 0; row < rows_; ++row)
      seen_[row] = task_.seen_by({row_at(row), row_at(row) + 1});
  }

  void find(i64 first, i64 end, Block& block) const {
    block.keys = {first, std::min(first + block_keys, end)};
    const i64 count = block.keys.size();
    if (count <= 0) return;
    locate(task_, view_.k, block.keys, block.key_starts);
    locate(task_, view_.v, block.keys, block.value_starts);
    std::fill(block.key_starts + count, block.key_starts + block_keys, block.key_starts[count - 1]);
    std::fill(block.value_starts + count, block.value_starts + block_keys,
              block.value_starts[count - 1]);
  }

  /// Calls `use` with lines that are whole vectors: these if they are, else a copy.
  template <class Use>
  HWY_INLINE void as_vectors(Lines<T> lines, i64 width, i64 stride, const Use& use) const {
    if (stride == 1 && width % lanes == 0) return use(lines);
    const float* starts[block_keys];
    for (i64 key = 0; key < block_keys; ++key) {
      float* copy = task_.scratch + at_.widened + (key * pitch_of(width));
      widen(lines[key], stride, width, copy);
      starts[key] = copy;
    }
    use(Lines<float>{starts, 0});
  }

  void attend(const Block& block, i64 head) {
    const i64 first = head * rows_;
    const i64 count = block.keys.size();
    as_vectors({block.key_starts, head * view_.k.head}, view_.d, view_.k.column,
               [&](auto keys) HWY_ATTR { score_block(first, count, keys); });
    float kept[max_few_rows];
    for (i64 row = 0; row < rows_; ++row) {
      float* const own = scores(row);
      const auto place_of = [&](i64 key) {
        return own + std::clamp<i64>(key - block.keys.begin, 0, count);
      };
      cap_scores(own, count, view_);
      std::fill(own, place_of(seen_[row].begin), hidden_score);
      std::fill(place_of(seen_[row].end), own + block_keys, hidden_score);
      kept[row] = weigh(own, peak(first + row), totals(first + row));
    }
    as_vectors({block.value_starts, head * view_.v.head}, view_.dv, view_.v.column,
               [&](auto values) HWY_ATTR { add_block(first, count, kept, values); });
  }

  template <class U>
  void score_block(i64 first, i64 count, Lines<U> keys) {
    const i64 share = ceil_div(abreast, passes_);
    for (i64 key = 0; key < count; key += abreast) {
      for (i64 row = 0; row < rows_; row += rows_per_pass_) {
        next_keys_.fetch(share);
        score<U, most_rows>(query(first + row), std::min(rows_per_pass_, rows_ - row),
                            round_up(view_.d, lanes), keys, key, scores(row));
      }
    }
  }

  template <class U>
  void add_block(i64 first, i64 count, const float* kept, Lines<U> values) {
    const i64 width = round_up(view_.dv, lanes);
    const i64 steps = (width / (abreast * lanes)) + (width / lanes % abreast);
    const i64 share = ceil_div(block_keys, std::max<i64>(steps, 1) * passes_);
    i64 column = 0;
    const auto add_columns = [&]<int Vectors>() HWY_ATTR {
      for (; column + (Vectors * lanes) <= width; column += Vectors * lanes) {
        for (i64 row = 0; row < rows_; row += rows_per_pass_) {
          next_values_.fetch(share);
          add_values<U, most_rows, Vectors>({.weights = scores(row),
                                             .kept = kept + row,
                                             .sums = sums(first + row),
                                             .pitch = pitch_of(view_.dv),
                                             .rows = std::min(rows_per_pass_, rows_ - row),
                                             .keys = count},
                                            values, column);
        }
      }
    };
    add_columns.template operator()<abreast>();
    add_columns.template operator()<1>();
  }

  const Task& task_;
  const View& view_;
  DType dtype_;
  Layout at_;
  i64 rows_;  ///< Of each KV head.
  i64 passes_;
  i64 rows_per_pass_;
  Prefetcher<T> next_keys_;
  Prefetcher<T> next_values_;
  Range seen_[max_few_rows];
};

}  // namespace

i64 stream_scratch_floats(const View& view) { return Layout(view).end; }

void attend_stream(const Task& task, DType dtype) {
  with_stored_type(cached_dtype(task.view, dtype),
                   [&]<class T>(std::type_identity<T>) HWY_ATTR { Stream<T>(task, dtype).run(); });
}

}  // namespace opkiln::attention::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace opkiln::attention {

HWY_EXPORT(stream_scratch_floats);
HWY_EXPORT(attend_stream);

i64 few_rows_scratch_floats(const View& view) {
  return HWY_DYNAMIC_DISPATCH(stream_scratch_floats)(view);
}

void attend_few_rows(const Task& task, DType dtype) {
  HWY_DYNAMIC_DISPATCH(attend_stream)(task, dtype);
}

}  // namespace opkiln::attention
#endif
