// Attention for many rows of one KV head. Rows lie along the lanes, in panels two vectors wide, so
// the softmax never sums across lanes and keys and values need no turning. Each block of keys is
// widened once, and then meets every panel that sees it.
#include <algorithm>

#include "cpu/simd_targets.hpp"
#include "ops/attention/cpu_task.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/attention/cpu_many_rows.cpp"
#include <hwy/foreach_target.h>

#include "ops/attention/cpu_steps-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace opkiln::attention::HWY_NAMESPACE {
namespace {

/// Blocks start at multiples of this in their sequence, so a row sums the same keys together in
/// any tile.
constexpr i64 block_keys = 96;
constexpr i64 panel_rows = 2 * lanes;
/// Two vectors of sums for each line, two of the panel and one of a line fill the registers.
constexpr int height = vector_registers == 32 ? 12 : 6;

/// Enough for a lone panel of a usual width to fetch the next block.
constexpr i64 fetches_per_step = height / 2;

/// Places in the scratch, in floats. A panel holds, for each column, one float from each row.
struct Layout {
  explicit Layout(const View& view)
      : rows(std::min<i64>(max_tile_rows,
                           round_up(view.q_rows * (view.heads / view.kv_heads), tile_row_step))),
        sums(rows * view.d),
        peaks(sums + (rows * view.dv)),
        totals(peaks + rows),
        scores(totals + rows),
        keys(scores + (block_keys * tile_row_step)),
        values(keys + (block_keys * pitch_of(view.d))),
        row(values + (block_keys * pitch_of(view.dv))),
        end(row + pitch_of(std::max(view.d, view.dv))) {}

  i64 rows;
  i64 queries = 0;
  i64 sums;
  i64 peaks;
  i64 totals;
  i64 scores;
  i64 keys;
  i64 values;
  i64 row;
  i64 end;
};

/// A block times a panel. With keys, the block's rows are the lines of the result and the product
/// replaces it. With values, its columns are, and the product joins the result times `kept`.
struct Product {
  const float* block;
  i64 pitch;
  const float* panel;
  i64 depth;
  float* result;
  const float* kept;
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
  const float* const kept = product.kept;
#pragma GCC unroll 32
  for (int i = 0; i < 2 * Lines; ++i) {
    if constexpr (Operand == With::values) {
      sums[i] = hn::MulAdd(load(result + (i * lanes)), load(kept + (i % 2 * lanes)), sums[i]);
    }
    store(sums[i], result + (i * lanes));
  }
}

/// Calls `between()` before each step.
template <With Operand, class Between>
HWY_INLINE void multiply(const Product& product, i64 lines, const Between& between) {
  for (i64 line = 0; line < lines;) {
    // The last two steps share what is left, since a very short one waits on its own sums.
    const i64 left = lines - line;
    const i64 count = left <= height ? left : std::min<i64>(height, ceil_div(left, 2));
    between();
    multiply_lines<Operand, height>(product, line, count);
    line += count;
  }
}

/// Turns a panel's scores into weights, and says how much of its earlier sums to keep.
void weigh(float* scores, i64 keys, float* peaks, float* totals, float* kept) {
  Floats peak[2] = {load(peaks), load(peaks + lanes)};
  for (i64 key = 0; key < keys; ++key) {
    for (int half = 0; half < 2; ++half) {
      peak[half] = hn::Max(peak[half], load(scores + (key * panel_rows) + (half * lanes)));
    }
  }
  for (int half = 0; half < 2; ++half) {
    const i64 at = half * lanes;
    const Floats base = base_of(peak[half]);
    Floats total = hn::Zero(f32);
#pragma GCC unroll 2
    for (i64 key = 0; key < keys; ++key) {
      float* const place = scores + (key * panel_rows) + at;
      const Floats weight = weight_of(hn::Sub(load(place), base));
      store(weight, place);
      total = hn::Add(total, weight);
    }
    const Floats share = weight_of(hn::Sub(load(peaks + at), base));
    store(share, kept + at);
    store(hn::MulAdd(load(totals + at), share, total), totals + at);
    store(peak[half], peaks + at);
  }
}

template <class T>
class Tile {
 public:
  Tile(const Task& task, DType dtype) : task_(task), view_(task.view), dtype_(dtype), at_(view_) {}

  void run() {
    const Range seen = task_.seen_by(task_.rows);
    const auto block_from = [&](i64 key) {
      return Range{key, std::min<i64>(seen.end, round_up(key + 1, block_keys))};
    };
    find(block_from(seen.begin));
    start();
    for (Range block = block_from(seen.begin); block.size() > 0; block = block_from(block.end)) {
      widen_found();
      find(block_from(block.end));
      for (i64 row = task_.rows.begin; row < task_.rows.end; row += panel_rows) {
        attend({row, std::min(row + panel_rows, task_.rows.end)}, block);
      }
    }
    finish();
  }

 private:
  [[nodiscard]] float* scratch(i64 place) const { return task_.scratch + place; }
  /// The first of a row's floats, in panels of this many columns.
  [[nodiscard]] float* in_panels(i64 place, i64 columns, i64 row) const {
    const i64 index = row - task_.rows.begin;
    return scratch(place) + ((index - (index % panel_rows)) * columns) + (index % panel_rows);
  }

  void start() {
    const i64 rows = round_up(task_.rows.size(), panel_rows);
    std::fill_n(scratch(at_.queries) + ((rows - panel_rows) * view_.d), panel_rows * view_.d, 0.0F);
    std::fill_n(scratch(at_.sums), rows * view_.dv, 0.0F);
    std::fill_n(scratch(at_.peaks), rows, hidden_score);
    std::fill_n(scratch(at_.totals), rows, 0.0F);
    const float scale = score_scale(view_);
    for (i64 row = task_.rows.begin; row < task_.rows.end; ++row) {
      read_query(task_, dtype_, task_.kv_heads.begin, row, scale, scratch(at_.row));
      copy_strided(scratch(at_.row), 1, in_panels(at_.queries, view_.d, row), panel_rows, view_.d);
    }
  }

  void finish() {
    for (i64 row = task_.rows.begin; row < task_.rows.end; ++row) {
      copy_strided(in_panels(at_.sums, view_.dv, row), panel_rows, scratch(at_.row), 1, view_.dv);
      const Softmax softmax{*in_panels(at_.peaks, 1, row), *in_panels(at_.totals, 1, row)};
      deliver(task_, dtype_, task_.kv_heads.begin, row, softmax, scratch(at_.row));
    }
  }

  void find(Range block) {
    locate(task_, view_.k, block, found_keys_);
    locate(task_, view_.v, block, found_values_);
    found_ = block.size();
    next_keys_.aim_at(found_keys_, found_);
    next_values_.aim_at(found_values_, found_);
  }

  void widen_found() {
    for (i64 i = 0; i < found_; ++i) {
      widen(found_keys_[i], view_.k.column, view_.d, scratch(at_.keys) + (i * pitch_of(view_.d)));
      widen(found_values_[i], view_.v.column, view_.dv,
            scratch(at_.values) + (i * pitch_of(view_.dv)));
    }
  }

  void attend(Range panel, Range block) {
    const Range seen = task_.seen_by(panel);
    const Range keys{std::max(seen.begin, block.begin), std::min(seen.end, block.end)};
    if (keys.size() <= 0) return;
    const i64 skipped = keys.begin - block.begin;
    float* const scores = scratch(at_.scores);
    const auto between = [this]() HWY_ATTR {
      next_keys_.fetch(fetches_per_step);
      next_values_.fetch(fetches_per_step);
    };
    multiply<With::keys>({.block = scratch(at_.keys) + (skipped * pitch_of(view_.d)),
                          .pitch = pitch_of(view_.d),
                          .panel = in_panels(at_.queries, view_.d, panel.begin),
                          .depth = view_.d,
                          .result = scores},
                         keys.size(), between);
    cap_scores(scores, keys.size() * panel_rows, view_);
    hide_unseen(panel, keys, scores);
    HWY_ALIGN float kept[panel_rows];
    weigh(scores, keys.size(), in_panels(at_.peaks, 1, panel.begin),
          in_panels(at_.totals, 1, panel.begin), kept);
    multiply<With::values>({.block = scratch(at_.values) + (skipped * pitch_of(view_.dv)),
                            .pitch = pitch_of(view_.dv),
                            .panel = scores,
                            .depth = keys.size(),
                            .result = in_panels(at_.sums, view_.dv, panel.begin),
                            .kept = kept},
                           view_.dv, between);
  }

  void hide_unseen(Range panel, Range keys, float* scores) const {
    const auto seen_by = [&](i64 row) { return task_.seen_by({row, row + 1}); };
    if (seen_by(panel.end - 1).begin <= keys.begin && seen_by(panel.begin).end >= keys.end) return;
    for (i64 row = panel.begin; row < panel.end; ++row) {
      const Range seen = seen_by(row);
      const auto hide = [&](i64 begin, i64 end) {
        for (i64 key = begin; key < end; ++key) {
          scores[((key - keys.begin) * panel_rows) + row - panel.begin] = hidden_score;
        }
      };
      hide(keys.begin, std::min(seen.begin, keys.end));
      hide(std::max(seen.end, keys.begin), keys.end);
    }
  }

  const Task& task_;
  const View& view_;
  DType dtype_;
  Layout at_;
  // The block that is widened next.
  const T* found_keys_[block_keys];
  const T* found_values_[block_keys];
  i64 found_ = 0;
  Prefetcher<T> next_keys_{view_.k, 1, view_.d};
  Prefetcher<T> next_values_{view_.v, 1, view_.dv};
};

}  // namespace

i64 tile_scratch_floats(const View& view) { return Layout(view).end; }

void attend_tile(const Task& task, DType dtype) {
  with_stored_type(cached_dtype(task.view, dtype),
                   [&]<class T>(std::type_identity<T>) HWY_ATTR { Tile<T>(task, dtype).run(); });
}

}  // namespace opkiln::attention::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace opkiln::attention {

HWY_EXPORT(tile_scratch_floats);
HWY_EXPORT(attend_tile);

i64 many_rows_scratch_floats(const View& view) {
  return HWY_DYNAMIC_DISPATCH(tile_scratch_floats)(view);
}

void attend_many_rows(const Task& task, DType dtype) {
  HWY_DYNAMIC_DISPATCH(attend_tile)(task, dtype);
}

}  // namespace opkiln::attention
#endif
