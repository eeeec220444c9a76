// Attention for many rows of one KV head. Each row has a lane of its own, in panels two vectors
// wide, so the softmax never sums across lanes, keys and values need no transpose, and a row's bits
// do not depend on the others. Each block of keys is widened to float32 once, for all the panels.

HWY_BEFORE_NAMESPACE();
namespace opkiln::attention::HWY_NAMESPACE::many_rows {

/// Blocks start at multiples of this in their sequence, so a row sums the same keys together in
/// any tile.
constexpr i64 block_keys = 96;
constexpr i64 panel_rows = 2 * lanes;
/// The micro-kernel's result lines. Each takes two accumulator registers, and three more registers
/// hold inputs.
constexpr int height = vector_registers == 32 ? 12 : 6;

/// Enough to prefetch the whole next block even during a single panel, at usual widths.
constexpr i64 fetches_per_step = height / 2;

/// Where each array starts in a thread's scratch, in floats. A panel holds its rows column by
/// column.
struct Scratch {
  explicit Scratch(const Batch& batch)
      : rows(std::min<i64>(max_tile_rows,
                           round_up(batch.q_rows * (batch.heads / batch.kv_heads), tile_row_step))),
        sums(rows * batch.d),
        maxima(sums + (rows * batch.dv)),
        weight_sums(maxima + rows),
        scores(weight_sums + rows),
        keys(scores + (block_keys * tile_row_step)),
        values(keys + (block_keys * pitch_of(batch.d)) + floats_per_cache_line),
        row(values + (block_keys * pitch_of(batch.dv))),
        end(row + pitch_of(std::max(batch.d, batch.dv))) {}

  i64 rows;
  i64 queries = 0;
  i64 sums;
  i64 maxima;
  i64 weight_sums;
  i64 scores;
  i64 keys;  ///< With a spare line, since the padding of a key's second piece may pass its pitch.
  i64 values;
  i64 row;
  i64 end;
};

/// A block times a panel. In K Q^T each key gives a line of the result, which is overwritten. In
/// V^T P each column of the values gives one, which is added to the result times `corrections`.
struct Product {
  const float* block;
  i64 pitch;
  const float* panel;
  i64 depth;
  float* result;
  const float* corrections;
};

enum class With : tile::u8 { keys, values };

template <With Operand, int Lines>
HWY_NOINLINE void multiply_lines(const Product& product, i64 first, i64 count) {
  if constexpr (Lines > 1) {
    if (count < Lines) return multiply_lines<Operand, Lines - 1>(product, first, count);
  }
  const i64 line_stride = Operand == With::keys ? product.pitch : 1;
  const i64 depth_stride = Operand == With::keys ? 1 : product.pitch;
  const float* block = product.block + (first * line_stride);
  const float* panel = product.panel;
  const float* const end = panel + (product.depth * panel_rows);
  Floats sums[2 * Lines];
#pragma GCC unroll 32
  for (int i = 0; i < 2 * Lines; ++i) sums[i] = hn::Zero(f32);
#pragma GCC unroll 2
  for (; panel != end; block += depth_stride, panel += panel_rows) {
    const Floats left = hn::Load(f32, panel);
    const Floats right = hn::Load(f32, panel + lanes);
#pragma GCC unroll 16
    for (int line = 0; line < Lines; ++line) {
      const Floats value = all(block[line * line_stride]);
      sums[2 * line] = hn::MulAdd(value, left, sums[2 * line]);
      sums[(2 * line) + 1] = hn::MulAdd(value, right, sums[(2 * line) + 1]);
    }
  }
  float* const result = product.result + (first * panel_rows);
  const float* const corrections = product.corrections;
#pragma GCC unroll 32
  for (int i = 0; i < 2 * Lines; ++i) {
    if constexpr (Operand == With::values) {
      sums[i] =
          hn::MulAdd(load(result + (i * lanes)), load(corrections + (i % 2 * lanes)), sums[i]);
    }
    store(sums[i], result + (i * lanes));
  }
}

/// Runs the micro-kernel over all the lines, and calls `between()` before each run.
template <With Operand, class Between>
HWY_INLINE void multiply(const Product& product, i64 lines, const Between& between) {
  for (i64 line = 0; line < lines;) {
    // The last two runs split what is left evenly, since a very short one is bound by FMA latency.
    const i64 left = lines - line;
    const i64 count = left <= height ? left : std::min<i64>(height, ceil_div(left, 2));
    between();
    multiply_lines<Operand, height>(product, line, count);
    line += count;
  }
}

/// Turns a panel's scores into weights, and gives the corrections of its earlier sums.
void softmax_step(float* scores, i64 keys, float* maxima, float* weight_sums, float* corrections) {
  Floats max[2] = {load(maxima), load(maxima + lanes)};
  for (i64 key = 0; key < keys; ++key) {
    for (int half = 0; half < 2; ++half) {
      max[half] = hn::Max(max[half], load(scores + (key * panel_rows) + (half * lanes)));
    }
  }
  for (int half = 0; half < 2; ++half) {
    const i64 at = half * lanes;
    const Floats shift = shift_of(max[half]);
    Floats total = hn::Zero(f32);
#pragma GCC unroll 2
    for (i64 key = 0; key < keys; ++key) {
      float* const place = scores + (key * panel_rows) + at;
      const Floats weight = exp_nonpositive(hn::Sub(load(place), shift));
      store(weight, place);
      total = hn::Add(total, weight);
    }
    const Floats correction = exp_nonpositive(hn::Sub(load(maxima + at), shift));
    store(correction, corrections + at);
    store(hn::MulAdd(load(weight_sums + at), correction, total), weight_sums + at);
    store(max[half], maxima + at);
  }
}

template <class T>
class Worker {
 public:
  explicit Worker(const Task& task)
      : task_(task), batch_(task.batch), at_(batch_), visible_(task) {}

  HWY_NOINLINE void run() {
    find(0);
    start();
    while (next_.size() > 0) {
      const Range<i64> block{next_.begin, next_.begin + found_};
      widen_found();
      find(next_.end);
      for (i64 i = 0; i < panel_count_; ++i) attend(panels_[i], block);
    }
    finish();
  }

 private:
  struct Panel {
    Range<i64> rows;
    Range<i64> seen_by_any;
    Range<i64> seen_by_all;
  };

  [[nodiscard]] float* scratch(i64 place) const { return task_.scratch + place; }
  /// A row's first float in the scratch array at offset `place`, of `columns` floats a row.
  [[nodiscard]] float* in_panels(i64 place, i64 columns, i64 row) const {
    const i64 index = row - task_.rows.begin;
    return scratch(place) + ((index - (index % panel_rows)) * columns) + (index % panel_rows);
  }

  void start() {
    for (i64 row = task_.rows.begin; row < task_.rows.end; row += panel_rows) {
      const Range<i64> own{row, std::min(row + panel_rows, task_.rows.end)};
      panels_[panel_count_++] = {own, visible_.among(task_.keys, own), visible_.common_to(own)};
    }
    const i64 rows = round_up(task_.rows.size(), panel_rows);
    std::fill_n(scratch(at_.queries) + ((rows - panel_rows) * batch_.d), panel_rows * batch_.d,
                0.0F);
    std::fill_n(scratch(at_.sums), rows * batch_.dv, 0.0F);
    std::fill_n(scratch(at_.maxima), rows, masked_score);
    std::fill_n(scratch(at_.weight_sums), rows, 0.0F);
    for (i64 row = task_.rows.begin; row < task_.rows.end; ++row) {
      read_query(task_, task_.kv_heads.begin, row, scratch(at_.row));
      copy_strided(scratch(at_.row), 1, in_panels(at_.queries, batch_.d, row), panel_rows,
                   batch_.d);
    }
  }

  void finish() {
    for (i64 row = task_.rows.begin; row < task_.rows.end; ++row) {
      copy_strided(in_panels(at_.sums, batch_.dv, row), panel_rows, scratch(at_.row), 1, batch_.dv);
      const SoftmaxState state{*in_panels(at_.maxima, 1, row), *in_panels(at_.weight_sums, 1, row)};
      finish_row(task_, task_.kv_heads.begin, row, state, scratch(at_.row));
    }
  }

  /// Finds the first block from `key` on.
  void find(i64 key) {
    const Range<i64> left = visible_.from(key);
    next_ = {left.begin, std::min<i64>(left.end, round_up(left.begin + 1, block_keys))};
    found_ = locate(task_, batch_.k, next_, found_keys_);
    next_keys_.start(found_keys_, found_);
    next_values_.start(found_values_, locate(task_, batch_.v, next_, found_values_));
    if (batch_.d_rope > 0) {
      next_ropes_.start(found_ropes_, locate(task_, batch_.k_rope, next_, found_ropes_));
    }
  }

  void widen_found() {
    for (i64 i = 0; i < found_; ++i) {
      float* const key = scratch(at_.keys) + (i * pitch_of(batch_.d));
      widen(found_keys_[i], batch_.k.column, dk_, key);
      if (batch_.d_rope > 0) widen(found_ropes_[i], batch_.k_rope.column, batch_.d_rope, key + dk_);
      widen(found_values_[i], batch_.v.column, batch_.dv,
            scratch(at_.values) + (i * pitch_of(batch_.dv)));
    }
  }

  void attend(const Panel& panel, Range<i64> block) {
    const Range<i64> keys = block.within(panel.seen_by_any);
    if (keys.size() <= 0) return;
    const i64 first_row = panel.rows.begin;
    const i64 skipped = keys.begin - block.begin;
    float* const scores = scratch(at_.scores);
    const auto between = [this]() HWY_ATTR {
      next_keys_.fetch(fetches_per_step);
      next_ropes_.fetch(fetches_per_step);
      next_values_.fetch(fetches_per_step);
    };
    multiply<With::keys>({.block = scratch(at_.keys) + (skipped * pitch_of(batch_.d)),
                          .pitch = pitch_of(batch_.d),
                          .panel = in_panels(at_.queries, batch_.d, first_row),
                          .depth = batch_.d,
                          .result = scores},
                         keys.size(), between);
    cap_scores(scores, keys.size() * panel_rows, batch_);
    if (batch_.mask_keys > 0 || keys.within(panel.seen_by_all).size() < keys.size()) {
      apply_mask(panel.rows, keys, scores);
    }
    HWY_ALIGN float corrections[panel_rows];
    softmax_step(scores, keys.size(), in_panels(at_.maxima, 1, first_row),
                 in_panels(at_.weight_sums, 1, first_row), corrections);
    multiply<With::values>({.block = scratch(at_.values) + (skipped * pitch_of(batch_.dv)),
                            .pitch = pitch_of(batch_.dv),
                            .panel = scores,
                            .depth = keys.size(),
                            .result = in_panels(at_.sums, batch_.dv, first_row),
                            .corrections = corrections},
                           batch_.dv, between);
  }

  void apply_mask(Range<i64> panel, Range<i64> keys, float* scores) const {
    for (i64 row = panel.begin; row < panel.end; ++row) {
      float* const own = scores + (row - panel.begin);
      if (batch_.mask_keys > 0) {
        add_mask<block_keys>(task_, task_.kv_heads.begin, row, keys, own, panel_rows);
      }
      const Range<i64> visible = visible_.of(row);
      const auto hide = [&](i64 begin, i64 end) {
        for (i64 key = begin; key < end; ++key) own[(key - keys.begin) * panel_rows] = masked_score;
      };
      hide(keys.begin, std::min(visible.begin, keys.end));
      hide(std::max(visible.end, keys.begin), keys.end);
    }
  }

  const Task& task_;
  const Batch& batch_;
  Scratch at_;
  Visibility visible_;
  Panel panels_[max_tile_rows / panel_rows];
  i64 panel_count_ = 0;
  i64 dk_ = batch_.d - batch_.d_rope;
  // The next block, and the addresses of its keys and values, which are not yet widened.
  Range<i64> next_{};
  const T* found_keys_[block_keys];
  const T* found_ropes_[block_keys];
  const T* found_values_[block_keys];
  i64 found_ = 0;
  Prefetcher<T> next_keys_{batch_.k, 1, dk_};
  Prefetcher<T> next_ropes_{batch_.k_rope, 1, batch_.d_rope};
  Prefetcher<T> next_values_{batch_.v, 1, batch_.dv};
};

}  // namespace opkiln::attention::HWY_NAMESPACE::many_rows
HWY_AFTER_NAMESPACE();
