// The steps that the few_rows and many_rows loops share. task.cpp includes all three files once for
// each SIMD target, so they have no include guards.
#include "cpu/float8-inl.hpp"
#include "expression/simd-inl.hpp"
#include "ops/attention/cpu/task.hpp"

HWY_BEFORE_NAMESPACE();
namespace opkiln::attention::HWY_NAMESPACE {

using namespace cpu::HWY_NAMESPACE;  // NOLINT(google-build-using-namespace)
namespace fn = expression::HWY_NAMESPACE::fn;
using fn::all;

inline constexpr float masked_score = -fn::infinity;

/// exp(x) for x <= 0, in half the steps of the general one. Exact at 0, and NaN stays NaN.
HWY_INLINE Floats exp_nonpositive(Floats x) {
  // 2^f on [-0.5, 0.5], with a relative error of 1e-7.
  static constexpr float exp2[] = {0.00132647273F, 0.00967151299F, 0.0555073358F,
                                   0.240222424F,   0.693147004F,   1};
  const Floats log2e = all(std::numbers::log2e_v<float>);
  // Adding this leaves a whole number in the lowest bits, with float32's exponent bias.
  const Floats rounder = all(0x1.8p23F + 127);
  const Floats biased = hn::MulAdd(x, log2e, rounder);
  const Floats fraction = hn::MulSub(x, log2e, hn::Sub(biased, rounder));
  const Floats power =
      hn::BitCast(f32, hn::ShiftLeft<23>(hn::BitCast(hn::DFromV<Words>(), biased)));
  // Zero stands in for subnormal weights, which are slow.
  return hn::IfThenZeroElse(hn::Lt(x, all(-87)), hn::Mul(fn::polynomial(exp2, fraction), power));
}

/// What is subtracted from scores before exp: their max, or 0 in a row that has seen no key.
HWY_INLINE Floats shift_of(Floats max) {
  return hn::IfThenZeroElse(hn::Eq(max, all(masked_score)), max);
}

/// Applies the softcap, to `count` rounded up to whole vectors.
HWY_INLINE void cap_scores(float* scores, i64 count, const Batch& batch) {
  if (!batch.caps_scores()) return;
  const Floats cap = all(batch.softcap);
  for (i64 i = 0; i < count; i += lanes) {
    store(hn::Mul(cap, fn::tanh(hn::Div(load(scores + i), cap))), scores + i);
  }
}

/// Adds a row's mask to its scores of up to `MostKeys` keys, which lie `stride` apart.
template <i64 MostKeys>
HWY_NOINLINE void add_mask(const Task& task, i64 kv_head, i64 row, Range<i64> keys, float* scores,
                           i64 stride) {
  const Batch& batch = task.batch;
  const i64 first = std::max(keys.begin, task.sequence.kv_len - batch.mask_keys);
  const i64 count = keys.end - first;
  if (count <= 0) return;
  const i64 column = batch.mask.column;
  const i64 offset =
      batch.mask_offset(task.sequence, row / task.group(), task.head_of(kv_head, row)) +
      (first * column);
  scores += (first - keys.begin) * stride;
  if (batch.masking.mask == MaskKind::boolean) {
    // A table, since a branch on a model's own mask would often be mispredicted.
    static constexpr float biases[] = {masked_score, 0};
    const auto* seen = static_cast<const std::uint8_t*>(batch.mask.data) + offset;
    for (i64 i = 0; i < count; ++i) scores[i * stride] += biases[seen[i * column] != 0 ? 1 : 0];
    return;
  }
  float biases[MostKeys];
  with_element_type(task.dtypes.mask, [&]<class T>(std::type_identity<T>) HWY_ATTR {
    widen(static_cast<const T*>(batch.mask.data) + offset, column, count, biases);
  });
  for (i64 i = 0; i < count; ++i) scores[i * stride] += biases[i];
}

/// Which of a task's keys each of its rows sees, whatever the mask.
class Visibility {
 public:
  explicit Visibility(const Task& task)
      : rows_(task.rows), has_gaps_(task.batch.masking.has_spans) {
    for (i64 row = rows_.begin; row < rows_.end; ++row) {
      ranges_[row - rows_.begin] =
          task.batch.keys_of(task.sequence, row / task.group(), task.batch.masking)
              .within(task.keys);
    }
    all_ = among(task.keys, rows_);
  }

  [[nodiscard]] Range<i64> of(i64 row) const { return ranges_[row - rows_.begin]; }

  /// From the first to the last of `keys` that any of `rows` sees.
  [[nodiscard]] Range<i64> among(Range<i64> keys, Range<i64> rows) const {
    Range<i64> seen{};
    for (i64 row = rows.begin; row < rows.end; ++row) seen = seen.hull(of(row).within(keys));
    return seen;
  }

  /// The keys that each of `rows` sees.
  [[nodiscard]] Range<i64> common_to(Range<i64> rows) const {
    Range<i64> common = all_;
    for (i64 row = rows.begin; row < rows.end; ++row) common = common.within(of(row));
    return common;
  }

  /// The keys that are left from `key` on. They start at one that some row sees.
  [[nodiscard]] Range<i64> from(i64 key) const {
    const Range<i64> left{std::max(key, all_.begin), all_.end};
    return has_gaps_ ? among(left, rows_) : left;
  }

 private:
  Range<i64> rows_;
  bool has_gaps_;
  Range<i64> all_;
  Range<i64> ranges_[max_tile_rows];
};

/// The factor that q is multiplied by, so that its dot products with the keys are the scores.
inline float score_scale(const Batch& batch, i64 kv_head) {
  return batch.scale * number_at(batch.q_scale, kv_head) * number_at(batch.k_scale, kv_head);
}

/// Reads a row of q times its score_scale() into `to`, and pads it with zeros to a whole vector.
inline void read_query(const Task& task, i64 kv_head, i64 row, float* to) {
  const HeadTensor& q = task.batch.q;
  const float scale = score_scale(task.batch, kv_head);
  with_stored_type(task.dtypes.q, [&]<class T>(std::type_identity<T>) HWY_ATTR {
    const T* from = static_cast<const T*>(q.data) + task.offset_in(q, kv_head, row);
    for_each_vector(task.batch.d, [&](i64 i, i64 count) HWY_ATTR {
      const Floats values = load(from + (i * q.column), count, q.column);
      store(keep_first(hn::Mul(values, all(scale)), count), to + i);
    });
  });
}

/// The factor that rescales the sums when their max rises. Both maxima may be infinite.
inline float correction_for(float from, float to) { return from == to ? 1 : std::exp(from - to); }

/// Adds the sink, and writes a row's output and log-sum-exp. It reads `sums` by whole vectors.
inline void write_results(const Task& task, i64 kv_head, i64 row, SoftmaxState state,
                          const float* sums) {
  const Batch& batch = task.batch;
  const float sink = number_at(batch.sinks, task.head_of(kv_head, row));
  const float max = std::max(state.max, sink);
  const float correction = correction_for(state.max, max);
  const float sum = (state.sum * correction) + (sink != masked_score ? std::exp(sink - max) : 0);
  if (batch.has_lse) {
    static_cast<float*>(batch.lse.data)[task.offset_in(batch.lse, kv_head, row)] =
        max + std::log(sum);
  }
  // A row that sees no key is zero, even beside rows whose values are NaN.
  const bool sees_keys = state.sum != 0;
  const Floats scale = all(sees_keys ? correction / sum * number_at(batch.v_scale, kv_head) : 0);
  with_element_type(task.dtypes.out, [&]<class T>(std::type_identity<T>) HWY_ATTR {
    T* to = static_cast<T*>(batch.out.data) + task.offset_in(batch.out, kv_head, row);
    const i64 stride = batch.out.column;
    for_each_vector(batch.dv, [&](i64 i, i64 count) HWY_ATTR {
      const Floats values = sees_keys ? hn::Mul(load(sums + i), scale) : hn::Zero(f32);
      store(values, to + (i * stride), count, stride);
    });
  });
}

/// Writes a row's results, or its partial result if the keys are split.
HWY_NOINLINE inline void finish_row(const Task& task, i64 kv_head, i64 row, SoftmaxState state,
                                    const float* sums) {
  if (task.splits == 1) return write_results(task, kv_head, row, state, sums);
  float* partial = task.partial(kv_head, row, task.split);
  widen(sums, 1, task.batch.dv, partial);
  state_in(partial, task.batch.dv) = state;
}

/// Writes the address in `cache` of each of `keys` to `starts`, for the task's first KV head, and
/// counts them. Slots outside the caches are dropped, as no mask needs the positions of the rest.
template <class T>
i64 locate(const Task& task, const HeadTensor& cache, Range<i64> keys, const T** starts) {
  const Batch& batch = task.batch;
  const auto* const data = static_cast<const T*>(cache.data);
  const i64 kv_head = task.kv_heads.begin;
  i64 count = 0;
  if (batch.indexing.is_sparse) {
    for (i64 key = keys.begin; key < keys.end; ++key) {
      const i64 slot = batch.page_table.at_offset((task.sequence.index * batch.table_row_stride) +
                                                  (key * batch.page_table.stride));
      if (slot < 0 || slot >= batch.pages * batch.page_size) continue;
      starts[count++] =
          data + cache.offset(slot / batch.page_size, slot % batch.page_size, kv_head);
    }
    return count;
  }
  const bool paged = batch.indexing.is_paged;
  while (count < keys.size()) {
    const i64 key = keys.begin + count;
    const T* first = data + batch.key_offset(cache, task.sequence, key, kv_head);
    const i64 left = keys.end - key;
    const i64 run = paged ? std::min(left, batch.page_size - (key % batch.page_size)) : left;
    for (i64 i = 0; i < run; ++i) starts[count++] = first + (i * cache.row);
  }
  return count;
}

/// Prefetches the next block of keys or values a little at a time, so that it arrives during the
/// arithmetic. It goes in memory order, whatever order the block is later read in.
template <class T>
class Prefetcher {
 public:
  Prefetcher(const HeadTensor& cache, i64 heads, i64 width)
      : heads_(heads),
        head_stride_(cache.head),
        width_(cache.column == 1 ? width : 0),
        heads_are_inner_(std::abs(cache.head) < std::abs(cache.row)) {}

  /// `starts` are from locate().
  void start(const T* const* starts, i64 keys) {
    starts_ = starts;
    keys_ = keys;
    key_ = head_ = 0;
  }

  /// Prefetches up to `count` more rows, each one head of one key.
  HWY_INLINE void fetch(i64 count) {
    for (; count > 0 && key_ < keys_ && head_ < heads_; --count) {
      const T* line = starts_[key_] + (head_ * head_stride_);
      for (i64 i = 0; i < width_; i += per_cache_line<T>) prefetch_far(line + i);
      if (heads_are_inner_) {
        advance(head_, heads_, key_);
      } else {
        advance(key_, keys_, head_);
      }
    }
  }

 private:
  static void advance(i64& inner, i64 inner_count, i64& outer) {
    if (++inner < inner_count) return;
    inner = 0;
    ++outer;
  }

  i64 heads_;
  i64 head_stride_;
  i64 width_;
  bool heads_are_inner_;
  const T* const* starts_ = nullptr;
  i64 keys_ = 0;
  i64 key_ = 0;
  i64 head_ = 0;
};

}  // namespace opkiln::attention::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
