// Attention for few rows (decode). It is bound by memory, so keys and values are read once, in
// place. A block of keys is finished for all of the task's KV heads before the next, since a key's
// heads are usually adjacent in memory.

HWY_BEFORE_NAMESPACE();
namespace opkiln::attention::HWY_NAMESPACE::few_rows {

/// Short, so that two blocks of all the task's heads stay in L2.
constexpr i64 block_keys = floats_per_cache_line;
/// How many keys, or vectors of one value, an inner loop takes at once.
constexpr int unrolling = 4;
/// The most rows that an inner loop takes, so that its sums stay in registers.
constexpr int max_pass_rows = vector_registers == 32 ? 6 : 3;

/// Where each array starts in a thread's scratch, in floats.
struct Scratch {
  explicit Scratch(const Batch& batch)
      : rows(std::min(max_task_few_rows, batch.q_rows * batch.heads)),
        sums(rows * pitch_of(batch.d)),
        weight_sums(sums + (rows * pitch_of(batch.dv))),
        maxima(weight_sums + (rows * floats_per_cache_line)),
        scores(maxima + max_task_few_rows),
        widened(scores + (max_few_rows * block_keys)),
        end(widened + (block_keys * pitch_of(std::max(batch.d, batch.dv)))) {}

  i64 rows;
  i64 queries = 0;
  i64 sums;
  i64 weight_sums;  ///< A vector for each row, whose lanes are summed at the end.
  i64 maxima;
  i64 scores;
  i64 widened;
  i64 end;
};

/// One head of a block's keys or values. Row `key` begins at starts[key] + offset.
template <class T>
struct Lines {
  const T* const* starts;
  i64 offset;

  HWY_INLINE const T* operator[](i64 key) const { return starts[key] + offset; }
};

#if HWY_TARGET != HWY_SCALAR
/// Adds a vector's groups of four lanes together, and stores the four sums.
template <class Tag>
HWY_INLINE void store_folded(Tag /*tag*/, hn::Vec<Tag> values, float* to) {
  if constexpr (hn::MaxLanes(Tag()) == unrolling) {
    hn::StoreU(values, Tag(), to);
  } else {
    const hn::Half<Tag> half;
    store_folded(half, hn::Add(hn::LowerHalf(half, values), hn::UpperHalf(half, values)), to);
  }
}
#endif

/// Stores the sum of the lanes of each of four vectors.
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
  const T* lines[unrolling];
  for (int i = 0; i < unrolling; ++i) lines[i] = keys[key + i];
  Floats sums[Rows * unrolling];
#pragma GCC unroll 32
  for (int i = 0; i < Rows * unrolling; ++i) sums[i] = hn::Zero(f32);
  for (i64 column = 0; column < width; column += lanes) {
    Floats query[Rows];
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row) query[row] = load(queries + (row * pitch) + column);
#pragma GCC unroll 8
    for (int i = 0; i < unrolling; ++i) {
      const Floats elements = load(lines[i] + column);
#pragma GCC unroll 8
      for (int row = 0; row < Rows; ++row) {
        Floats& sum = sums[(row * unrolling) + i];
        sum = hn::MulAdd(query[row], elements, sum);
      }
    }
  }
#pragma GCC unroll 8
  for (int row = 0; row < Rows; ++row) {
    const int at = row * unrolling;
    store_sums(sums[at], sums[at + 1], sums[at + 2], sums[at + 3],
               scores + (row * block_keys) + key);
  }
}

/// The operands of P V for some rows: sums = sums * corrections + weights * values.
struct Weighted {
  const float* weights;
  const float* corrections;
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
  const Weighted own = to;  // A local copy cannot alias the stores, so it stays in registers.
#pragma GCC unroll 32
  for (int i = 0; i < Rows * Vectors; ++i) {
    float* place = own.sums + (i / Vectors * own.pitch) + column + (i % Vectors * lanes);
    store(hn::MulAdd(load(place), all(own.corrections[i / Vectors]), sums[i]), place);
  }
}

/// Turns a row's scores into weights, and returns the correction of its earlier sums.
HWY_INLINE float softmax_step(float* scores, float* max, float* weight_sums) {
  const Floats earlier = all(*max);
  Floats highest = earlier;
  for (i64 i = 0; i < block_keys; i += lanes) highest = hn::Max(highest, load(scores + i));
  highest = hn::MaxOfLanes(f32, highest);
  const Floats shift = shift_of(highest);
  Floats total = hn::Zero(f32);
  for (i64 i = 0; i < block_keys; i += lanes) {
    const Floats weight = exp_nonpositive(hn::Sub(load(scores + i), shift));
    store(weight, scores + i);
    total = hn::Add(total, weight);
  }
  const Floats correction = exp_nonpositive(hn::Sub(earlier, shift));
  store(hn::MulAdd(load(weight_sums), correction, total), weight_sums);
  *max = hn::GetLane(highest);
  return hn::GetLane(correction);
}

template <class T>
class Worker {
 public:
  explicit Worker(const Task& task)
      : task_(task),
        batch_(task.batch),
        at_(batch_),
        rows_(task.rows.size()),
        passes_(ceil_div(rows_, max_pass_rows)),
        rows_per_pass_(ceil_div(rows_, passes_)),
        next_keys_(batch_.k, task.kv_heads.size(), batch_.d),
        next_values_(batch_.v, task.kv_heads.size(), batch_.dv),
        visible_(task) {}

  HWY_NOINLINE void run() {
    start();
    const i64 heads = task_.kv_heads.size();
    Block blocks[2];
    Block* block = &blocks[0];
    Block* next = &blocks[1];
    for (find(0, *block); block->keys.size() > 0; std::swap(block, next)) {
      find(block->keys.end, *next);
      next_keys_.start(next->key_starts, next->count);
      next_values_.start(next->value_starts, next->count);
      if (block->count == 0) continue;
      for (i64 head = 0; head < heads; ++head) attend(*block, head);
    }
    for (i64 index = 0; index < heads * rows_; ++index) {
      const SoftmaxState state{*max(index), sum_of_lanes(load(weight_sums(index)))};
      finish_row(task_, kv_head_at(index), row_at(index), state, sums(index));
    }
  }

 private:
  /// Where a block's keys and values lie. A short block is padded with its last key.
  struct Block {
    Range<i64> keys;
    i64 count;  ///< Of those that locate() found.
    const T* key_starts[block_keys];
    const T* value_starts[block_keys];
  };

  // `index` numbers all of the task's rows, KV head by KV head.
  [[nodiscard]] i64 kv_head_at(i64 index) const { return task_.kv_heads.begin + (index / rows_); }
  [[nodiscard]] i64 row_at(i64 index) const { return task_.rows.begin + (index % rows_); }
  [[nodiscard]] float* query(i64 index) const {
    return task_.scratch + at_.queries + (index * pitch_of(batch_.d));
  }
  [[nodiscard]] float* sums(i64 index) const {
    return task_.scratch + at_.sums + (index * pitch_of(batch_.dv));
  }
  [[nodiscard]] float* weight_sums(i64 index) const {
    return task_.scratch + at_.weight_sums + (index * lanes);
  }
  [[nodiscard]] float* max(i64 index) const { return task_.scratch + at_.maxima + index; }
  [[nodiscard]] float* scores(i64 row) const {
    return task_.scratch + at_.scores + (row * block_keys);
  }

  void start() {
    const i64 count = task_.kv_heads.size() * rows_;
    for (i64 index = 0; index < count; ++index) {
      read_query(task_, kv_head_at(index), row_at(index), query(index));
    }
    std::fill(sums(0), sums(count), 0.0F);
    std::fill(weight_sums(0), weight_sums(count), 0.0F);
    std::fill(max(0), max(count), masked_score);
  }

  /// Finds the first block from `key` on.
  void find(i64 key, Block& block) const {
    const Range<i64> left = visible_.from(key);
    block.keys = {left.begin, std::min(left.begin + block_keys, left.end)};
    const i64 count = block.count = locate(task_, batch_.k, block.keys, block.key_starts);
    if (count == 0) return;
    locate(task_, batch_.v, block.keys, block.value_starts);
    std::fill(block.key_starts + count, block.key_starts + block_keys, block.key_starts[count - 1]);
    std::fill(block.value_starts + count, block.value_starts + block_keys,
              block.value_starts[count - 1]);
  }

  /// Calls `use` with rows readable by whole vectors: `lines`, or else a padded float32 copy.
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
    const i64 count = block.count;
    as_vectors({block.key_starts, head * batch_.k.head}, batch_.d, batch_.k.column,
               [&](auto keys) HWY_ATTR { score_block(first, count, keys); });
    float corrections[max_few_rows];
    for (i64 row = 0; row < rows_; ++row) {
      float* const own = scores(row);
      const auto place_of = [&](i64 key) {
        return own + std::clamp<i64>(key - block.keys.begin, 0, count);
      };
      cap_scores(own, count, batch_);
      if (batch_.mask_keys > 0) {
        add_mask<block_keys>(task_, task_.kv_heads.begin + head, task_.rows.begin + row, block.keys,
                             own, 1);
      }
      const Range<i64> visible = visible_.of(task_.rows.begin + row);
      std::fill(own, place_of(visible.begin), masked_score);
      std::fill(place_of(visible.end), own + block_keys, masked_score);
      corrections[row] = softmax_step(own, max(first + row), weight_sums(first + row));
    }
    as_vectors({block.value_starts, head * batch_.v.head}, batch_.dv, batch_.v.column,
               [&](auto values) HWY_ATTR { add_block(first, count, corrections, values); });
  }

  template <class U>
  void score_block(i64 first, i64 count, Lines<U> keys) {
    const i64 share = ceil_div(unrolling, passes_);
    for (i64 key = 0; key < count; key += unrolling) {
      for (i64 row = 0; row < rows_; row += rows_per_pass_) {
        next_keys_.fetch(share);
        score<U, max_pass_rows>(query(first + row), std::min(rows_per_pass_, rows_ - row),
                                round_up(batch_.d, lanes), keys, key, scores(row));
      }
    }
  }

  template <class U>
  void add_block(i64 first, i64 count, const float* corrections, Lines<U> values) {
    const i64 width = round_up(batch_.dv, lanes);
    const i64 steps = (width / (unrolling * lanes)) + (width / lanes % unrolling);
    const i64 share = ceil_div(block_keys, std::max<i64>(steps, 1) * passes_);
    i64 column = 0;
    const auto add_columns = [&]<int Vectors>() HWY_ATTR {
      for (; column + (Vectors * lanes) <= width; column += Vectors * lanes) {
        for (i64 row = 0; row < rows_; row += rows_per_pass_) {
          next_values_.fetch(share);
          add_values<U, max_pass_rows, Vectors>({.weights = scores(row),
                                                 .corrections = corrections + row,
                                                 .sums = sums(first + row),
                                                 .pitch = pitch_of(batch_.dv),
                                                 .rows = std::min(rows_per_pass_, rows_ - row),
                                                 .keys = count},
                                                values, column);
        }
      }
    };
    add_columns.template operator()<unrolling>();
    add_columns.template operator()<1>();
  }

  const Task& task_;
  const Batch& batch_;
  Scratch at_;
  i64 rows_;  ///< The task's rows of each KV head.
  i64 passes_;
  i64 rows_per_pass_;
  Prefetcher<T> next_keys_;
  Prefetcher<T> next_values_;
  Visibility visible_;
};

}  // namespace opkiln::attention::HWY_NAMESPACE::few_rows
HWY_AFTER_NAMESPACE();
