// The CPU kernel of the KV cache ops: formula.cuh, vectorised.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "cpu/simd_targets.hpp"
#include "ops/kv_cache/declared.hpp"
#include "ops/kv_cache/limits.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/kv_cache/cpu.cpp"
#include <hwy/foreach_target.h>

#include "cpu/float8-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace opkiln::kv_cache::HWY_NAMESPACE {
namespace {

using namespace cpu::HWY_NAMESPACE;  // NOLINT(google-build-using-namespace)

using tile::i64;

/// A row of any floating dtype, or of an fp8 cache. A call mixes up to five dtypes, too many to
/// compile each mix.
struct Row {
  std::byte* data = nullptr;
  DType dtype = DType::float32;
  i64 stride = 0;
  i64 element_size = sizeof(float);

  /// Converts a formula's row. An empty one gives null `data`.
  static Row of(const auto& row) {
    if (row.size == 0) return {};
    const Row first{static_cast<std::byte*>(row.tensor->data), dtype_of(*row.tensor), row.stride(),
                    row.tensor->elements.bytes};
    return first.moved(row.start);
  }
  /// The row `offset` elements further in memory.
  [[nodiscard]] Row moved(i64 offset) const {
    return {data + (offset * element_size), dtype, stride, element_size};
  }
  template <class T>
  [[nodiscard]] T* at(i64 column) const {
    return reinterpret_cast<T*>(data) + (column * stride);
  }
};

HWY_NOINLINE void gather(Row row, i64 column, i64 count, float* to) {
  with_element_type(row.dtype, [&]<class T>(std::type_identity<T>) HWY_ATTR {
    store(load(row.at<T>(column), count, row.stride), to);
  });
}

HWY_NOINLINE void scatter(const float* from, Row row, i64 column, i64 count) {
  with_stored_type(row.dtype, [&]<class T>(std::type_identity<T>) HWY_ATTR {
    store(load(from), row.at<T>(column), count, row.stride);
  });
}

HWY_INLINE Floats read(const Row& row, i64 column, i64 count) {
  if (HWY_UNLIKELY(count != lanes || row.stride != 1)) {
    float packed[lanes];
    gather(row, column, count, packed);
    return load(packed);
  }
  if (row.dtype == DType::bfloat16) return load(row.at<BFloat16>(column));
  return row.dtype == DType::float32 ? load(row.at<float>(column)) : load(row.at<Float16>(column));
}

HWY_INLINE void write(Floats value, const Row& row, i64 column, i64 count) {
  if (HWY_UNLIKELY(count != lanes || row.stride != 1)) {
    float packed[lanes];
    store(value, packed);
    return scatter(packed, row, column, count);
  }
  if (row.dtype == DType::bfloat16) return store(value, row.at<BFloat16>(column));
  if (row.dtype == DType::float32) return store(value, row.at<float>(column));
  if (row.dtype == DType::float16) return store(value, row.at<Float16>(column));
  store(value, row.at<Float8>(column));
}

/// A contiguous row of a known type, for the usual calls. The arithmetic on it is the same.
template <class T>
struct DenseRow {
  T* data;
};

template <class T>
HWY_INLINE Floats read(DenseRow<T> row, i64 column, i64 count) {
  return load(row.data + column, count);
}

template <class T>
HWY_INLINE void write(Floats value, DenseRow<T> row, i64 column, i64 count) {
  store(value, row.data + column, count);
}

/// One head, which is normalised as it is read and divided by its scale as it is written.
template <class R>
struct Head {
  R from;
  R to;
  bool is_normed = false;
  R weight;  ///< Without data, the offset is the whole weight.
  float weight_offset = 0;
  float norm_scale = 1;
  float divisor = 1;

  [[nodiscard]] HWY_INLINE Floats get(i64 column, i64 count) const {
    const Floats x = read(from, column, count);
    if (!is_normed) return x;
    Floats factor = hn::Set(f32, weight_offset);
    if (weight.data != nullptr) factor = hn::Add(read(weight, column, count), factor);
    return hn::Mul(hn::Mul(x, hn::Set(f32, norm_scale)), factor);
  }
  HWY_INLINE void put(Floats value, i64 column, i64 count) const {
    write(divisor == 1 ? value : hn::Div(value, hn::Set(f32, divisor)), to, column, count);
  }
};

/// Sums in float32 within a block and float64 across them, so the error does not grow with the row.
template <class R>
HWY_INLINE float norm_scale_of(const R& row, i64 width, float eps) {
  constexpr i64 block_size = 1024;
  double total = 0;
  for (i64 begin = 0; begin < width; begin += block_size) {
    Floats sum = hn::Zero(f32);
    for_each_vector(std::min(block_size, width - begin), [&](i64 i, i64 count) HWY_ATTR {
      const Floats x = read(row, begin + i, count);
      sum = hn::MulAdd(x, x, sum);
    });
    total += sum_of_lanes(sum);
  }
  return 1 / std::sqrt(static_cast<float>(total / static_cast<double>(width)) + eps);
}

/// Moves the columns that are not rotated, as bits if nothing changes them.
void copy_columns(const Head<Row>& head, i64 begin, i64 end) {
  const i64 size = end - begin;
  if (head.is_normed || head.divisor != 1 || head.from.dtype != head.to.dtype) {
    return for_each_vector(size, [&](i64 i, i64 count) HWY_ATTR {
      head.put(head.get(begin + i, count), begin + i, count);
    });
  }
  if (size == 0 || head.from.data == head.to.data) return;
  with_element_type(head.from.dtype, [&]<class T>(std::type_identity<T>) HWY_ATTR {
    const T* from = head.from.at<T>(begin);
    T* to = head.to.at<T>(begin);
    if (head.from.stride == 1 && head.to.stride == 1) {
      std::memcpy(static_cast<void*>(to), from, static_cast<std::size_t>(size) * sizeof(T));
    } else {
      copy_strided(from, head.from.stride, to, head.to.stride, size);
    }
  });
}

/// Rotates `count` of a head's `pairs`, from `pair` on.
template <class Angles>
HWY_INLINE void rotate(Floats& first, Floats& second, const Angles& angles, i64 pairs, i64 pair,
                       i64 count) {
  const Floats cos = read(angles, pair, count);
  const Floats sin = read(angles, pairs + pair, count);
  const Floats rotated_first = hn::MulSub(first, cos, hn::Mul(second, sin));
  second = hn::MulAdd(second, cos, hn::Mul(first, sin));
  first = rotated_first;
}

template <class R, class Angles>
HWY_INLINE void rotate_halves(const Head<R>& head, const Angles& angles, i64 pairs) {
  for_each_vector(pairs, [&](i64 pair, i64 count) HWY_ATTR {
    Floats first = head.get(pair, count);
    Floats second = head.get(pairs + pair, count);
    rotate(first, second, angles, pairs, pair, count);
    head.put(first, pair, count);
    head.put(second, pairs + pair, count);
  });
}

template <class R, class Angles>
HWY_INLINE void rotate_neighbours(const Head<R>& head, const Angles& angles, i64 pairs) {
  for_each_vector(pairs, [&](i64 pair, i64 count) HWY_ATTR {
    const i64 low = std::min<i64>(2 * count, lanes);
    const i64 high = (2 * count) - low;
    float features[2 * lanes];
    store(head.get(2 * pair, low), features);
    store(high > 0 ? head.get((2 * pair) + lanes, high) : hn::Zero(f32), features + lanes);
    Floats first;
    Floats second;
    hn::LoadInterleaved2(f32, features, first, second);
    rotate(first, second, angles, pairs, pair, count);
    hn::StoreInterleaved2(first, second, f32, features);
    head.put(load(features), 2 * pair, low);
    if (high > 0) head.put(load(features + lanes), (2 * pair) + lanes, high);
  });
}

/// Writes the rotated features, and returns the norm's scale for the rest.
template <class R, class Angles>
HWY_INLINE float rotate_head(const Arguments& p, Head<R> head, const Angles angles) {
  if (head.is_normed) head.norm_scale = norm_scale_of(head.from, p.d, p.eps);
  p.interleaved ? rotate_neighbours(head, angles, p.r / 2) : rotate_halves(head, angles, p.r / 2);
  return head.norm_scale;
}

float rotate_any_head(const Arguments& p, const Head<Row>& head, const Row& angles) {
  return rotate_head(p, head, angles);
}

template <class T>
float rotate_dense_head(const Arguments& p, const Head<Row>& head, const Row& angles) {
  const Head<DenseRow<T>> dense{.from = {head.from.at<T>(0)},
                                .to = {head.to.at<T>(0)},
                                .is_normed = head.is_normed,
                                .weight = {head.weight.at<T>(0)},
                                .weight_offset = head.weight_offset,
                                .divisor = head.divisor};
  return rotate_head(p, dense, DenseRow<float>{angles.at<float>(0)});
}

auto choose_rotation(const Head<Row>& head, const Row& angles) {
  const DType dtype = head.from.dtype;
  const auto is_dense = [](const Row& row, DType of) { return row.stride == 1 && row.dtype == of; };
  auto* chosen = &rotate_any_head;
  if (is_dense(head.from, dtype) && is_dense(head.to, dtype) && is_dense(angles, DType::float32) &&
      (head.weight.data == nullptr || is_dense(head.weight, dtype))) {
    with_element_type(dtype,
                      [&]<class T>(std::type_identity<T>) { chosen = &rotate_dense_head<T>; });
  }
  return chosen;
}

/// The heads [begin, end) of a token's queries, keys or values. `from` and `to` are the rows of its
/// first head. Values have no `angles`.
void write_heads(const Arguments& p, const auto& to, const auto& from, bool is_normed,
                 const auto& weight, const auto& divisor_of, const Row* angles, i64 begin,
                 i64 end) {
  if (from.size == 0) return;
  const Head<Row> first{Row::of(from), Row::of(to), is_normed, Row::of(weight.row()),
                        weight.number + p.weight_offset};
  const i64 rotated = angles != nullptr ? p.r : 0;
  const auto rotate_one = rotated > 0 ? choose_rotation(first, *angles) : nullptr;
  Head<Row> head = first;
  for (i64 index = begin; index < end; ++index) {
    head.from = first.from.moved(index * from.tensor->strides[1]);
    head.to = first.to.moved(index * to.tensor->strides[to.tensor->rank - 2]);
    head.divisor = divisor_of(index);
    if (rotated > 0) {
      head.norm_scale = rotate_one(p, head, *angles);
    } else if (is_normed) {
      head.norm_scale = norm_scale_of(head.from, from.size, p.eps);
    }
    if (rotated < from.size) copy_columns(head, rotated, from.size);
  }
}

/// A token's row of the table. With pair_axes it comes from several rows, and lies in `gathered`.
Row angles_of(const Arguments& p, i64 token, float* gathered) {
  constexpr float not_a_number = std::numeric_limits<float>::quiet_NaN();
  const auto row_for = [&](i64 axis) {
    const auto positions = p.positions.row(axis);
    return p.cos_sin.row(positions.size > 0 ? positions[token] : -1);
  };
  auto* const bytes = reinterpret_cast<std::byte*>(gathered);
  if (!p.has_pair_axes) {
    if (const auto row = row_for(0); row.size > 0) return Row::of(row);
    *gathered = not_a_number;
    return {.data = bytes, .stride = 0};
  }
  for (i64 pair = 0; pair < p.pairs; ++pair) {
    const auto row = row_for(p.pair_axes.get(pair));
    for (const i64 i : {pair, p.pairs + pair}) gathered[i] = row.size > 0 ? row[i] : not_a_number;
  }
  return {.data = bytes, .stride = 1};
}

/// The tasks [begin, end) of one token.
void run_token(const Arguments& p, i64 token, i64 begin, i64 end) {
  float gathered[2 * max_gathered_pairs];
  const Row angles = angles_of(p, token, gathered);
  const auto unscaled = [](i64 /*head*/) { return 1.0F; };
  write_heads(p, p.y.row(token, 0), p.q.row(token, 0), p.has_q_norm, p.q_norm, unscaled, &angles,
              begin, std::min(end, p.q_heads));

  const i64 slot = p.slots.get(token);
  if (slot < 0 || slot >= p.pages * p.page_size) return;
  const i64 page = slot / p.page_size;
  const i64 offset = slot % p.page_size;
  const i64 first = std::max<i64>(begin - p.q_heads, 0);
  const auto each_head = [](const auto& scales) {
    return [&scales](i64 head) { return scales.get(scales.size(0) > 1 ? head : 0); };
  };
  write_heads(p, p.k_cache.row(page, offset, 0), p.k.row(token, 0), p.has_k_norm, p.k_norm,
              each_head(p.k_scale), &angles, first, end - p.q_heads);
  write_heads(p, p.v_cache.row(page, offset, 0), p.v.row(token, 0), p.has_v_norm, p.v_norm,
              each_head(p.v_scale), nullptr, first, end - p.q_heads);
}

}  // namespace

void run_tasks(const Arguments& p, i64 begin, i64 end) {
  const i64 heads = p.q_heads + p.heads;
  for (i64 token = begin / std::max<i64>(heads, 1); token * heads < end; ++token) {
    run_token(p, token, std::max<i64>(begin - (token * heads), 0),
              std::min(end - (token * heads), heads));
  }
}

}  // namespace opkiln::kv_cache::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace opkiln::kv_cache {

HWY_EXPORT(run_tasks);

void run_on_cpu(const Arguments& p, std::int64_t begin, std::int64_t end) {
  HWY_DYNAMIC_DISPATCH(run_tasks)(p, begin, end);
}

}  // namespace opkiln::kv_cache
#endif
