// The product for few rows. It is bound by reading b, so b is read once, in place, unpacked.
#include <algorithm>
#include <array>
#include <cstdint>

#include "core/arithmetic.hpp"
#include "cpu/simd_targets.hpp"
#include "ops/matmul/cpu/tile.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/matmul/cpu/streaming.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace opkiln::matmul::HWY_NAMESPACE {
namespace {

using namespace cpu::HWY_NAMESPACE;  // NOLINT(google-build-using-namespace)

/// How far ahead of position `at` to prefetch, in a run of b that is `length` long. Near the run's
/// end, the prefetch moves on to the following run, which starts `next` elements after this one.
template <class T>
HWY_INLINE std::int64_t lookahead(std::int64_t at, std::int64_t length, std::int64_t next) {
  const std::int64_t distance = std::min(12 * per_cache_line<T>, length);
  return at + distance < length ? distance : next + distance - length;
}

void clear(const Tile& tile, float* sums) {
  const std::int64_t columns = round_up(tile.parts[0].b.count, tile_step);
  for (std::int64_t row = 0; row < tile.a.count; ++row) {
    std::fill_n(sums + (row * tile.sums_stride), columns, 0.0F);
  }
}

/// Zeroes the sums, then calls `add(b, depth, part)` for each block of k and each part, with that
/// block of a in the scratch as float32. Summing by blocks keeps long sums accurate.
template <class T, class Add>
HWY_INLINE void for_each_block(const Tile& tile, const Add& add) {
  const Rows& a = tile.a;
  for (const Tile::Part& part : tile.parts) clear(tile, part.sums);
  for (std::int64_t k = 0; k < tile.product.k; k += stream_depth) {
    const std::int64_t depth = std::min(stream_depth, tile.product.k - k);
    for (std::int64_t row = 0; row < a.count; ++row) {
      widen(static_cast<const T*>(a.data) + (row * a.row_stride) + (k * a.k_stride), a.k_stride,
            depth, tile.scratch + (row * stream_stride));
    }
    for (const Tile::Part& part : tile.parts) {
      add(static_cast<const T*>(part.b.data) + (k * part.b.k_stride), depth, part);
    }
  }
}

/// `group` rows of b are read side by side. Then `most_rows` rows of a fit in the registers.
constexpr int group = 4;
constexpr int most_rows = vector_registers == 32 ? 6 : 3;

/// Adds the dot products of up to `Height` rows of a with a group of rows of b. The next group
/// is `next` elements on.
template <class T, int Height>
HWY_NOINLINE void add_dot_products(const float* a, std::int64_t rows, std::array<const T*, group> b,
                                   std::int64_t next, std::int64_t depth, float* sums,
                                   std::int64_t sums_stride) {
  if constexpr (Height > 1) {
    if (rows < Height)
      return add_dot_products<T, Height - 1>(a, rows, b, next, depth, sums, sums_stride);
  }
  Floats partial[Height * group];
#pragma GCC unroll 32
  for (int i = 0; i < Height * group; ++i) partial[i] = hn::Zero(f32);
  const auto add = [&](std::int64_t k, const auto& read) HWY_ATTR __attribute__((always_inline)) {
    Floats values[Height];
#pragma GCC unroll 8
    for (int row = 0; row < Height; ++row)
      values[row] = hn::Load(f32, a + (row * stream_stride) + k);
#pragma GCC unroll 8
    for (int column = 0; column < group; ++column) {
      const Floats weights = read(column);
#pragma GCC unroll 8
      for (int row = 0; row < Height; ++row) {
        Floats& sum = partial[(row * group) + column];
        sum = hn::MulAdd(values[row], weights, sum);
      }
    }
  };

  // The partial vector at the end goes first: loading it later would spill the accumulators.
  const std::int64_t whole = depth - (depth % lanes);
  if (whole < depth) {
    Floats ends[group];
    for (int i = 0; i < group; ++i) ends[i] = load(b[i] + whole, depth - whole);
    add(whole, [&](int column) HWY_ATTR { return ends[column]; });
  }
  for (std::int64_t k = 0; k < whole; k += lanes) {
    if (k % per_cache_line<T> == 0) {
      const std::int64_t later = k + lookahead<T>(k, depth, next);
      for (const T* line : b) prefetch_far(line + later);
    }
    add(k, [&](int column) HWY_ATTR { return load(b[column] + k); });
  }
#pragma GCC unroll 32
  for (int i = 0; i < Height * group; ++i) {
    sums[(i / group * sums_stride) + (i % group)] += sum_of_lanes(partial[i]);
  }
}

template <class T>
void stream_along_k(const Tile& tile) {
  const std::int64_t rows = tile.a.count;
  for_each_block<T>(tile, [&](const T* b, std::int64_t depth, const Tile::Part& part) HWY_ATTR {
    const std::int64_t stride = part.b.row_stride;
    for (std::int64_t column = 0; column < part.b.count; column += group) {
      // A short last group repeats its last row, into sums that nothing reads.
      std::array<const T*, group> lines;
      for (int i = 0; i < group; ++i) {
        lines[i] = b + (std::min(column + i, part.b.count - 1) * stride);
      }
      for (std::int64_t row = 0; row < rows; row += most_rows) {
        add_dot_products<T, most_rows>(
            tile.scratch + (row * stream_stride), rows - row, lines, group * stride, depth,
            part.sums + (row * tile.sums_stride) + column, tile.sums_stride);
      }
    }
  });
}

/// How many values of k are accumulated for each load and store of a sum.
constexpr int run = 8;

/// sums[j] += a[i] * b[i][j], over `Run` values of i.
template <int Run, class T>
HWY_INLINE void add_scaled_rows(const float* a, const T* b, std::int64_t stride,
                                std::int64_t columns, float* sums) {
  Floats scales[Run];
  for (int i = 0; i < Run; ++i) scales[i] = hn::Set(f32, a[i]);
  for_each_vector(columns, [&](std::int64_t j, std::int64_t count) HWY_ATTR {
    if (j % per_cache_line<T> == 0) {
      const T* later = b + j + lookahead<T>(j, columns, Run * stride);
      for (int i = 0; i < Run; ++i) prefetch_far(later + (i * stride));
    }
    Floats sum = hn::Mul(scales[0], load(b + j, count));
#pragma GCC unroll 8
    for (int i = 1; i < Run; ++i)
      sum = hn::MulAdd(scales[i], load(b + (i * stride) + j, count), sum);
    hn::Store(hn::Add(sum, hn::Load(f32, sums + j)), f32, sums + j);
  });
}

template <class T>
void stream_along_n(const Tile& tile) {
  const std::int64_t rows = tile.a.count;
  float* const partial = tile.scratch + (rows * stream_stride);
  for_each_block<T>(tile, [&](const T* b, std::int64_t depth, const Tile::Part& part) HWY_ATTR {
    const std::int64_t stride = part.b.k_stride;
    std::int64_t k = 0;
    const auto add_runs = [&]<int Run>() HWY_ATTR {
      for (; k + Run <= depth; k += Run) {
        for (std::int64_t row = 0; row < rows; ++row) {
          add_scaled_rows<Run>(tile.scratch + (row * stream_stride) + k, b + (k * stride), stride,
                               part.b.count, partial + (row * tile.sums_stride));
        }
      }
    };
    clear(tile, partial);
    add_runs.template operator()<run>();
    add_runs.template operator()<1>();
    for (std::int64_t row = 0; row < rows; ++row) {
      const std::int64_t start = row * tile.sums_stride;
      for (std::int64_t i = start; i < start + part.b.count; ++i) part.sums[i] += partial[i];
    }
  });
}

}  // namespace

void stream_k(const Tile& tile) {
  with_element_type(tile.product.a.dtype,
                    [&]<class T>(std::type_identity<T>) HWY_ATTR { stream_along_k<T>(tile); });
}

void stream_n(const Tile& tile) {
  with_element_type(tile.product.a.dtype,
                    [&]<class T>(std::type_identity<T>) HWY_ATTR { stream_along_n<T>(tile); });
}

}  // namespace opkiln::matmul::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace opkiln::matmul {

HWY_EXPORT(stream_k);
HWY_EXPORT(stream_n);

void sum_streaming_k(const Tile& tile) { HWY_DYNAMIC_DISPATCH(stream_k)(tile); }
void sum_streaming_n(const Tile& tile) { HWY_DYNAMIC_DISPATCH(stream_n)(tile); }

}  // namespace opkiln::matmul
#endif
