// The product for many rows. For each block of k, the tile's rows of a are packed to stay in L2,
// and b is packed a strip at a time. The micro-kernel keeps one panel of the strip in L1.
#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>

#include "core/arithmetic.hpp"
#include "cpu/simd_targets.hpp"
#include "ops/matmul/cpu/tile.hpp"
#include "tile/product/int4_layout.cuh"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/matmul/cpu/packed.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace opkiln::matmul::HWY_NAMESPACE {
namespace {

using namespace cpu::HWY_NAMESPACE;  // NOLINT(google-build-using-namespace)
using Step = MicroKernel::Step;

/// Sized so that two accumulators a row, two vectors of b and one of a fill the registers.
constexpr int height = vector_registers == 32 ? 12 : 6;
constexpr int tail_height = height / 3;

template <int Height>
HWY_NOINLINE void multiply_rows(const Step& step, std::int64_t first_row) {
  const float* a = step.a + (first_row * packed_a_stride);
  const float* b = step.b;
  float* const corner = step.sums + (first_row * packed_sums_stride);
  Floats sums[2 * Height];
#pragma GCC unroll 32
  for (int i = 0; i < 2 * Height; ++i) {
    sums[i] = hn::Zero(f32);
    __builtin_prefetch(corner + (i / 2 * packed_sums_stride) + (i % 2 * lanes));
  }
  const float* const end = a + step.cells;
#pragma GCC unroll 2
  for (; a != end; ++a, b += 2 * lanes) {
    const Floats left = hn::Load(f32, b);
    const Floats right = hn::Load(f32, b + lanes);
#pragma GCC unroll 16
    for (int row = 0; row < Height; ++row) {
      const Floats value = hn::Set(f32, a[row * packed_a_stride]);
      sums[2 * row] = hn::MulAdd(value, left, sums[2 * row]);
      sums[(2 * row) + 1] = hn::MulAdd(value, right, sums[(2 * row) + 1]);
    }
  }
  const bool first = step.first;
#pragma GCC unroll 32
  for (int i = 0; i < 2 * Height; ++i) {
    float* to = corner + (i / 2 * packed_sums_stride) + (i % 2 * lanes);
    hn::Store(first ? sums[i] : hn::Add(sums[i], hn::Load(f32, to)), f32, to);
  }
}

void multiply(const Step& step) {
  if (step.rows > height - tail_height) return multiply_rows<height>(step, 0);
  for (std::int64_t row = 0; row < step.rows; row += tail_height) {
    multiply_rows<tail_height>(step, row);
  }
}

constexpr MicroKernel vector_micro_kernel{.rows = height,
                                          .row_multiple = tail_height,
                                          .columns = 2 * lanes,
                                          .pairs = false,
                                          .multiply = multiply};

using Square = Floats[lanes];

/// Equal runs of memory that are needed soon.
struct Runs {
  /// Prefetches part `share` of `shares` equal parts of them to L2.
  void prefetch(std::int64_t share, std::int64_t shares) const {
    if (count == 0) return;
    const std::int64_t end = count * (share + 1) / shares;
    for (std::int64_t run = count * share / shares; run < end; ++run) {
      const std::byte* start = static_cast<const std::byte*>(data) + (run * stride_bytes);
      for (std::int64_t i = 0; i < bytes; i += per_cache_line<std::byte>) prefetch_far(start + i);
    }
  }

  const void* data = nullptr;
  std::int64_t count = 0;
  std::int64_t stride_bytes = 0;
  std::int64_t bytes = 0;
};

/// The runs of a matrix with elements of `size` bytes, or none if neither axis is contiguous.
Runs runs_of(const Rows& rows, std::int64_t depth, std::int64_t size) {
  if (rows.k_stride == 1) return {rows.data, rows.count, rows.row_stride * size, depth * size};
  if (rows.row_stride == 1) return {rows.data, depth, rows.k_stride * size, rows.count * size};
  return {};
}

/// Part of a or b, seen as cells of `PerCell` elements, with zeros past its ends.
template <class T, int PerCell>
class Block {
 public:
  /// Up to `count` rows from `row` on, and up to a block's depth from `k` on.
  Block(const Rows& rows, std::int64_t row, std::int64_t count, std::int64_t k, std::int64_t k_end)
      : data_(static_cast<const T*>(rows.data) + (row * rows.row_stride) + (k * rows.k_stride)),
        rows_(std::min(count, rows.count - row)),
        depth_(std::min(block_depth * PerCell, k_end - k)),
        row_stride_(rows.row_stride),
        k_stride_(rows.k_stride) {}

  [[nodiscard]] std::int64_t rows() const { return rows_; }
  [[nodiscard]] std::int64_t cells() const { return ceil_div(depth_, PerCell); }

  void pack_rows(float* to, std::int64_t row_multiple) const {
    pack<true>(row_multiple, packed_a_stride, [=](std::int64_t row, std::int64_t cell) {
      return to + (row * packed_a_stride) + cell;
    });
  }
  /// `columns` is a power of two.
  void pack_panels(float* to, std::int64_t columns) const {
    pack<false>(columns, columns, [=](std::int64_t row, std::int64_t cell) {
      const std::int64_t column = row & (columns - 1);
      return to + ((row - column) * block_depth) + (cell * columns) + column;
    });
  }

  [[nodiscard]] std::array<Runs, 1> memory() const {
    return {runs_of({data_, rows_, row_stride_, k_stride_}, depth_, sizeof(T))};
  }

 private:
  /// Packs squares of cells, read along the contiguous axis and transposed if needed. A square's
  /// vectors run along k if `AlongK`, and are stored `pitch` apart from `place(row, cell)` on.
  template <bool AlongK, class Place>
  HWY_INLINE void pack(std::int64_t row_multiple, std::int64_t pitch, const Place& place) const {
    const Block block = *this;  // No store can alias a copy, so it stays in registers.
    const std::int64_t rows = round_up(rows_, row_multiple);
    const std::int64_t cells = round_up(this->cells(), depth_step);
    if (k_stride_ == 1 || (row_stride_ != 1 && std::abs(k_stride_) <= std::abs(row_stride_))) {
      for (std::int64_t row = 0; row < rows; row += lanes) {
        for (std::int64_t cell = 0; cell < cells; cell += lanes) {
          block.move_square<true, !AlongK>(row, cell, place(row, cell), pitch);
        }
      }
    } else {
      for (std::int64_t cell = 0; cell < cells; cell += lanes) {
        for (std::int64_t row = 0; row < rows; row += lanes) {
          block.move_square<false, AlongK>(row, cell, place(row, cell), pitch);
        }
      }
    }
  }

  template <bool ReadAlongK, bool Turn>
  HWY_INLINE void move_square(std::int64_t row, std::int64_t cell, float* to,
                              std::int64_t pitch) const {
    const bool plain = (ReadAlongK ? k_stride_ : row_stride_) == 1 && row + lanes <= rows_ &&
                       (cell + lanes) * PerCell <= depth_;
    const T* from = data_ + (row * row_stride_) + (cell * PerCell * k_stride_);
    std::int64_t stride = ReadAlongK ? row_stride_ : k_stride_;
    T gathered[lanes * lanes * PerCell];
    if (HWY_UNLIKELY(!plain)) {
      gather<ReadAlongK>(*this, row, cell * PerCell, gathered);
      from = gathered;
      stride = ReadAlongK ? lanes * PerCell : lanes;
    }
    Square square;
#pragma GCC unroll 16
    for (int i = 0; i < lanes; ++i) {
      if constexpr (PerCell == 1) {
        square[i] = load(from + (i * stride));
      } else if constexpr (ReadAlongK) {
        square[i] = load(reinterpret_cast<const float*>(from + (i * stride)));
      } else {
        const Words low =
            hn::ShiftRight<16>(hn::BitCast(hn::DFromV<Words>(), load(from + (2 * i * stride))));
        square[i] = hn::Or(hn::BitCast(f32, low), load(from + (((2 * i) + 1) * stride)));
      }
    }
    if constexpr (Turn) transpose_lanes(square);
#pragma GCC unroll 16
    for (int i = 0; i < lanes; ++i) hn::Store(square[i], f32, to + (i * pitch));
  }

  /// Copies a square that is strided or crosses an edge into a contiguous, zero-padded buffer.
  template <bool AlongK>
  static HWY_NOINLINE void gather(Block block, std::int64_t row, std::int64_t k, T* to) {
    constexpr std::int64_t whole_depth = lanes * PerCell;
    std::fill_n(to, lanes * whole_depth, T{});
    const std::int64_t rows = std::min(lanes, block.rows_ - row);
    const std::int64_t depth = std::min(whole_depth, block.depth_ - k);
    for (std::int64_t i = 0; i < rows && depth > 0; ++i) {
      const T* from = block.data_ + ((row + i) * block.row_stride_) + (k * block.k_stride_);
      copy_strided(from, block.k_stride_, to + (AlongK ? i * whole_depth : i), AlongK ? 1 : lanes,
                   depth);
    }
  }

  const T* data_ = nullptr;
  std::int64_t rows_ = 0;
  std::int64_t depth_ = 0;
  std::int64_t row_stride_ = 0;
  std::int64_t k_stride_ = 0;
};

/// As Block, for the inputs of a product with a quantised b. A few rows at a time are decoded to
/// `spare`, and packed from there as `T`.
template <class T, int PerCell>
class DecodedBlock {
 public:
  DecodedBlock(const Region& region, float* spare) : region_(region), spare_(spare) {}

  [[nodiscard]] std::int64_t rows() const { return region_.place.rows; }
  [[nodiscard]] std::int64_t cells() const { return ceil_div(depth(), PerCell); }

  void pack_rows(float* to, std::int64_t row_multiple) const {
    if constexpr (PerCell == 1) {
      decode_to_multiply(region_, to, packed_a_stride);
      std::fill(to + (rows() * packed_a_stride),
                to + (round_up(rows(), row_multiple) * packed_a_stride), 0.0F);
    } else {
      for (std::int64_t row = 0; row < rows(); row += tile_step) {
        decoded(row, tile_step).pack_rows(to + (row * packed_a_stride), row_multiple);
      }
    }
  }
  void pack_panels(float* to, std::int64_t columns) const {
    const std::int64_t step = std::max<std::int64_t>(columns, int4::slab_rows);
    for (std::int64_t row = 0; row < rows(); row += step) {
      decoded(row, step).pack_panels(to + (row * block_depth), columns);
    }
  }

  /// The values, and the scales and zeros where each row has its own.
  [[nodiscard]] std::array<Runs, 3> memory() const {
    const Input& input = region_.input;
    const Place& place = region_.place;
    const auto of = [&](const Matrix& matrix, std::int64_t block_k) {
      return runs_of({region_.at(matrix, place.row, place.column / block_k), place.rows,
                      matrix.row_stride, matrix.column_stride},
                     ceil_div(place.columns, block_k), size_of(matrix.dtype));
    };
    std::array<Runs, 3> all{};
    if (is_packed(input.format)) {
      all[0] = {region_.at(input, place.row / int4::slab_rows, place.column / int4::brick_columns),
                ceil_div(place.rows, int4::slab_rows), input.row_stride,
                depth() / int4::brick_columns * int4::brick_bytes};
    } else {
      all[0] = of(input, 1);
    }
    if (input.format != Format::dense && input.block_rows == 1)
      all[1] = of(input.scales, input.block_k);
    if (input.format == Format::int4) all[2] = of(input.zeros, input.block_k);
    return all;
  }

 private:
  /// A brick's columns are out of order, so all of them are multiplied.
  [[nodiscard]] std::int64_t depth() const {
    return round_up(region_.place.columns,
                    is_packed(region_.product.b.format) ? int4::brick_columns : 1);
  }

  [[nodiscard]] Block<T, PerCell> decoded(std::int64_t row, std::int64_t count) const {
    constexpr std::int64_t stride = (block_depth * PerCell) + floats_per_cache_line;
    Region part = region_;
    part.place.row += row;
    part.place.rows = count = std::min(count, rows() - row);
    decode_to_multiply(part, spare_, stride);
    if constexpr (PerCell > 1) {
      for (float* values = spare_; values < spare_ + (count * stride); values += stride) {
        narrow(values, round_up(depth(), lanes), reinterpret_cast<T*>(values), 1);
      }
    }
    return {{spare_, count, stride * PerCell, 1}, 0, count, 0, depth()};
  }

  Region region_;
  float* spare_;
};

/// `a_at(k)` and `b_at(part, column, k)` give the blocks, which are `depth` deep.
template <class A, class B>
void sum_blocks(const Tile& tile, const MicroKernel& micro, std::int64_t depth, const A& a_at,
                const B& b_at) {
  float* const strip = tile.scratch + (tile_step * decoded_stride);
  float* const packed_a = strip + (strip_width * block_depth);
  const std::int64_t rows = tile.place.rows;
  const std::int64_t strips_per_part = ceil_div(tile.place.columns, strip_width);
  const std::int64_t strips = strips_per_part * std::ssize(tile.parts);
  const auto column_of = [&](std::int64_t index) { return index % strips_per_part * strip_width; };
  const auto strip_at = [&](std::int64_t index, std::int64_t k)
                            HWY_ATTR { return b_at(index / strips_per_part, column_of(index), k); };

  for (std::int64_t k = 0; k < tile.product.k; k += depth) {
    const auto a = a_at(k);
    using Memory = decltype(a.memory());
    const bool goes_on = k + depth < tile.product.k;
    a.pack_rows(packed_a, micro.row_multiple);
    for (std::int64_t index = 0; index < strips; ++index) {
      const auto b = strip_at(index, k);
      Memory next_a{};
      Memory next_b{};
      if (index + 1 < strips) {
        next_b = strip_at(index + 1, k).memory();
      } else if (goes_on) {
        next_a = a_at(k + depth).memory();
        next_b = strip_at(0, k + depth).memory();
      }
      b.pack_panels(strip, micro.columns);

      float* const sums = tile.parts[index / strips_per_part].sums + column_of(index);
      const std::int64_t steps = ceil_div(b.rows(), micro.columns) * ceil_div(rows, micro.rows);
      std::int64_t step = 0;
      for (std::int64_t column = 0; column < b.rows(); column += micro.columns) {
        for (std::int64_t row = 0; row < rows; row += micro.rows, ++step) {
          // Prefetch what is packed next, so that it arrives during the arithmetic.
          for (const Runs& runs : next_b) runs.prefetch(step, steps);
          for (const Runs& runs : next_a) runs.prefetch(step, steps);
          micro.multiply({.a = packed_a + (row * packed_a_stride),
                          .b = strip + (column * block_depth),
                          .sums = sums + (row * packed_sums_stride) + column,
                          .rows = std::min(micro.rows, rows - row),
                          .cells = a.cells(),
                          .first = k == 0});
        }
      }
    }
  }
}

template <class T, int PerCell>
void sum_dense(const Tile& tile, const MicroKernel& micro) {
  using Source = Block<T, PerCell>;
  const std::int64_t end = tile.product.k;
  sum_blocks(
      tile, micro, block_depth * PerCell,
      [&](std::int64_t k) HWY_ATTR { return Source(tile.a, 0, tile.a.count, k, end); },
      [&](std::int64_t part, std::int64_t column, std::int64_t k)
          HWY_ATTR { return Source(tile.parts[part].b, column, strip_width, k, end); });
}

template <class T, int PerCell>
void sum_decoded(const Tile& tile, const MicroKernel& micro) {
  constexpr std::int64_t depth = block_depth * PerCell;
  const Product& product = tile.product;
  const Place& place = tile.place;
  const auto block = [&](const Input& input, std::int64_t row, std::int64_t rows,
                         std::int64_t k) HWY_ATTR {
    return DecodedBlock<T, PerCell>(
        tile.region(input, row, rows, k, std::min(depth, product.k - k)), tile.scratch);
  };
  sum_blocks(
      tile, micro, depth,
      [&](std::int64_t k) HWY_ATTR { return block(product.a, place.row, place.rows, k); },
      [&](std::int64_t part, std::int64_t column, std::int64_t k) HWY_ATTR {
        return block(product.b, (part * product.n) + place.column + column,
                     std::min(strip_width, place.columns - column), k);
      });
}

}  // namespace

void pack_and_sum(const Tile& tile, const MicroKernel* chosen) {
  const MicroKernel& micro = chosen != nullptr ? *chosen : vector_micro_kernel;
  if (micro.enter != nullptr) micro.enter();
  if (tile.product.b.format != Format::dense) {
    micro.pairs ? sum_decoded<BFloat16, 2>(tile, micro) : sum_decoded<float, 1>(tile, micro);
  } else if (micro.pairs) {
    sum_dense<BFloat16, 2>(tile, micro);
  } else {
    with_element_type(tile.product.a.dtype, [&]<class T>(std::type_identity<T>)
                                                HWY_ATTR { sum_dense<T, 1>(tile, micro); });
  }
  if (micro.leave != nullptr) micro.leave();
}

}  // namespace opkiln::matmul::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace opkiln::matmul {

HWY_EXPORT(pack_and_sum);

void sum_packed(const Tile& tile, const MicroKernel* micro_kernel) {
  HWY_DYNAMIC_DISPATCH(pack_and_sum)(tile, micro_kernel);
}

bool may_sum_in_bfloat16(const Product& product) {
  // A finer result would show the rounding of a float8 weight, which only 4-bit products allow.
  return product.a.dtype == DType::bfloat16 &&
         (!product.is_fp8() || finest_dtype(product.results) == DType::bfloat16);
}

}  // namespace opkiln::matmul
#endif
