// Turns a weight's codes into float vectors, in registers. A slab of 16 rows is read in steps, each
// of which holds some columns of a pair of rows that are 8 apart.
//
// Highway compiles this once for each target, as it does "cpu/simd-inl.hpp".
#if defined(OPKILN_MATMUL_CPU_CODES_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef OPKILN_MATMUL_CPU_CODES_INL
#undef OPKILN_MATMUL_CPU_CODES_INL
#else
#define OPKILN_MATMUL_CPU_CODES_INL
#endif

#include "cpu/float8-inl.hpp"

#include <algorithm>
#include <array>
#include <bit>

#include "core/arithmetic.hpp"
#include "ops/matmul/cpu/tile.hpp"
#include "tile/product/int4_layout.cuh"

HWY_BEFORE_NAMESPACE();
namespace opkiln::matmul::HWY_NAMESPACE {

using namespace cpu::HWY_NAMESPACE;  // NOLINT(google-build-using-namespace)
using namespace int4;                // NOLINT(google-build-using-namespace)

inline constexpr int slab_pairs = slab_rows / 2;
inline constexpr int step_bytes = brick_bytes / slab_pairs;  ///< Of 4-bit codes.

/// The groups of a row, each with one scale, that some columns touch.
struct Groups {
  Groups(const Input& input, std::int64_t k, const Place& place)
      : size(input.format == Format::fp8 && input.scales.column_stride == 0
                 ? round_up(k, float8_run)
                 : input.block_k),
        total(ceil_div(k, size)),
        first(place.column / size),
        count(ceil_div(place.column + place.columns, size) - first),
        first_end(((first + 1) * size) - place.column) {}

  std::int64_t size;
  std::int64_t total;  ///< In the whole row.
  std::int64_t first;
  std::int64_t count;
  std::int64_t first_end;  ///< From the first of the columns.
};

/// The scales or zeros of up to a slab's rows, in float32.
class WideScales {
 public:
  /// `to` has room for wide_scales_floats, and groups.count is at most max_groups.
  void read(const Region& region, const Matrix& matrix, const Groups& groups, float* to) {
    const Place& place = region.place;
    const std::int64_t block_rows = region.input.block_rows;
    const std::int64_t top = place.row / block_rows;
    const std::int64_t rows = ceil_div(place.row + place.rows, block_rows) - top;
    // A partial vector is slow to load, so the scales beside the wanted ones fill it.
    const std::int64_t count = std::min(round_up(groups.count, lanes), groups.total);
    const std::int64_t first = std::min(groups.first, groups.total - count);
    const bool is_one_run = count == groups.total && matrix.row_stride == count &&
                            (matrix.column_stride == 1 || count == 1);
    with_scale_type(matrix.dtype, [&]<class T>(std::type_identity<T>) HWY_ATTR {
      const auto* from = reinterpret_cast<const T*>(region.at(matrix, top, first));
      row_bytes_ = matrix.row_stride * std::int64_t{sizeof(T)};
      next_ = reinterpret_cast<const std::byte*>(from) + (rows * row_bytes_);
      bytes_ = count * std::int64_t{sizeof(T)};
      if (is_one_run) return widen(from, 1, rows * count, to);
      for (std::int64_t row = 0; row < rows; ++row) {
        widen(from + (row * matrix.row_stride), matrix.column_stride, count, to + (row * count));
      }
    });
    const float* scales = to + (groups.first - first);
    for (std::int64_t i = 0, end = ((top + 1) * block_rows) - place.row; i < slab_rows; ++i) {
      if (i == end && i < place.rows) {
        scales += count;
        end += block_rows;
      }
      rows_[i] = scales;
    }
  }

  /// From the first of the groups on. Rows past the region's last repeat it.
  const float* operator[](std::int64_t row) const { return rows_[row]; }

  /// Prefetches two rows of those that follow the region's. All at once would stall the core.
  HWY_INLINE void prefetch_next(int pair) const {
    const std::byte* row = next_ + (2 * row_bytes_ * pair);
    for (std::int64_t i = 0; i < bytes_; i += per_cache_line<std::byte>) {
      prefetch_far(row + i);
      prefetch_far(row + row_bytes_ + i);
    }
  }

 private:
  std::array<const float*, slab_rows> rows_{};
  const std::byte* next_ = nullptr;
  std::int64_t row_bytes_ = 0;
  std::int64_t bytes_ = 0;
};

/// The groups that a step's four quarters lie in.
struct StepGroups {
  /// A shuffle of bytes, from the four floats at `first` to one for each quarter.
  alignas(16) std::array<std::uint32_t, 4> shuffle;
  std::int64_t first;
};

/// Fills in the steps that cover `place`. Columns past its end count as in its last group.
inline void find_groups(const Groups& groups, const Place& place, int step_columns,
                        StepGroups* step) {
  std::int64_t group = 0;
  std::int64_t end = groups.first_end;
  for (std::int64_t column = 0; column < place.columns; ++step) {
    for (int quarter = 0; quarter < 4; ++quarter, column += step_columns / 4) {
      if (column == end && column < place.columns) {
        ++group;
        end += groups.size;
      }
      if (quarter == 0) step->first = group;
      step->shuffle[quarter] =
          0x03020100U + (0x04040404U * static_cast<std::uint32_t>(group - step->first));
    }
  }
}

/// Some steps of a slab's codes. Strides count bytes.
struct Piece {
  const std::uint8_t* data;
  std::int64_t pair_stride;
  std::int64_t step_stride;
};

/// float8_e4m3fn codes, whose groups are whole steps.
template <int StepColumns>
struct Fp8Codes {
  static constexpr int step_columns = StepColumns;
  static_assert(step_columns % float8_run == 0);
  static constexpr bool has_zeros = false;
  /// What a decoded 1 stands for.
  static constexpr float unit = float8_run_unit;

  /// The region's codes: in place, or copied to `spare` and padded if it ends inside a step or
  /// slab.
  static Piece piece_of(const Region& region, std::uint8_t* spare) {
    const Input& input = region.input;
    const Place& place = region.place;
    const auto* codes =
        reinterpret_cast<const std::uint8_t*>(region.at(input, place.row, place.column));
    if (place.rows == slab_rows && place.columns % step_columns == 0) {
      return {codes, input.row_stride, step_columns};
    }
    const std::int64_t width = round_up(place.columns, step_columns);
    std::fill_n(spare, slab_rows * width, 0);
    for (std::int64_t row = 0; row < place.rows; ++row) {
      std::copy_n(codes + (row * input.row_stride), place.columns, spare + (row * width));
    }
    return {spare, width, step_columns};
  }

  /// Prefetches the codes that lie `ahead` of a step's. `count` steps of the piece came before.
  static HWY_INLINE void prefetch(const Piece& piece, const std::uint8_t* step,
                                  std::int64_t /*count*/, std::int64_t ahead) {
    prefetch_far(step + ahead);
    prefetch_far(step + ahead + (slab_pairs * piece.pair_stride));
  }

  /// Calls `body(position, upper, lower)` for each vector of the step's two rows.
  template <class Body>
  HWY_INLINE void decode(const Piece& piece, const std::uint8_t* step, const Body& body) const {
#pragma GCC unroll 2
    for (int run = 0; run < step_columns; run += float8_run) {
      const auto* codes = reinterpret_cast<const Float8*>(step + run);
      Floats upper[float8_run / lanes];
      Floats lower[float8_run / lanes];
      load_run(codes, upper);
      load_run(codes + (slab_pairs * piece.pair_stride), lower);
#pragma GCC unroll 8
      for (int i = 0; i < float8_run / lanes; ++i) body(run + (i * lanes), upper[i], lower[i]);
    }
  }

  /// A row's scales for the vector at a position of a step.
  static HWY_INLINE Floats spread(const float* scales, const StepGroups& step, int /*position*/) {
    return hn::Set(f32, scales[step.first]);
  }
};

/// 4-bit codes: int4 ones if they have zeros, and otherwise e2m1. A step is a brick's columns in
/// the order of order_as_bricks, where position p lies in the quarter p % 4.
template <bool HasZeros>
class PackedCodes {
 public:
  static constexpr int step_columns = brick_columns;
  static constexpr bool has_zeros = HasZeros;
  static constexpr float unit = 1;

  /// The region's codes: in place, or copied to `spare` if a brick's bytes lie apart.
  static Piece piece_of(const Region& region, std::uint8_t* spare) {
    const Input& input = region.input;
    const Place& place = region.place;
    const auto* codes = reinterpret_cast<const std::uint8_t*>(
        region.at(input, place.row / slab_rows, place.column / brick_columns));
    if (input.byte_stride == 1) return {codes, step_bytes, input.column_stride};
    for (std::int64_t brick = 0; brick * brick_columns < place.columns; ++brick) {
      copy_strided(codes + (brick * input.column_stride), input.byte_stride,
                   spare + (brick * brick_bytes), 1, brick_bytes);
    }
    return {spare, step_bytes, brick_bytes};
  }

  /// A pair's steps lie apart, so this goes in the order of memory instead.
  static HWY_INLINE void prefetch(const Piece& piece, const std::uint8_t* /*step*/,
                                  std::int64_t count, std::int64_t ahead) {
    prefetch_far(piece.data + ahead + (count * step_bytes));
  }

  template <class Body>
  HWY_INLINE void decode(const Piece& /*piece*/, const std::uint8_t* step, const Body& body) const {
#if HWY_TARGET == HWY_SCALAR
    for (int byte = 0; byte < step_bytes; ++byte) {
      body((byte % 4 * words) + (byte / 4), hn::Set(f32, values[step[byte] & 15]),
           hn::Set(f32, values[step[byte] >> 4]));
    }
#elif HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
    // A vector holds all 16 values, and the lookup ignores all but the low four bits of an index.
    const Words codes = hn::BitCast(u32, hn::LoadU(u8, step));
    const Floats table = hn::LoadU(f32, values.data());
    const auto at = [&](Words index) HWY_ATTR {
      return hn::TableLookupLanes(table, hn::Indices512<float>{index.raw});
    };
    body(0, at(codes), at(hn::ShiftRight<4>(codes)));
    body(words, at(hn::ShiftRight<8>(codes)), at(hn::ShiftRight<12>(codes)));
    body(2 * words, at(hn::ShiftRight<16>(codes)), at(hn::ShiftRight<20>(codes)));
    body(3 * words, at(hn::ShiftRight<24>(codes)), at(hn::ShiftRight<28>(codes)));
#else
#pragma GCC unroll 4
    for (int word = 0; word < words; word += lanes) {
      const Bytes codes = hn::LoadU(u8, step + (4 * word));
      const auto at_byte = [&](int byte, Floats upper, Floats lower) HWY_ATTR
          __attribute__((always_inline)) { body((byte * words) + word, upper, lower); };
      HasZeros ? convert(codes, at_byte) : look_up(codes, at_byte);
    }
#endif
  }

  /// As in Fp8Codes. They are the same at every position, unless a vector has under four lanes.
  static HWY_INLINE Floats spread(const float* scales, const StepGroups& step,
                                  [[maybe_unused]] int position) {
#if HWY_TARGET == HWY_SCALAR
    return hn::Set(f32, scales[step.first + (step.shuffle[position % 4] % 16 / 4)]);
#else
    const Words four = hn::BitCast(u32, hn::LoadDup128(f32, scales + step.first));
    return hn::BitCast(f32, hn::TableLookupBytes(four, hn::LoadDup128(u32, step.shuffle.data())));
#endif
  }

 private:
  static constexpr int words = step_bytes / 4;
#if HWY_TARGET != HWY_SCALAR
  static constexpr hn::Repartition<std::uint8_t, decltype(f32)> u8{};
  using Bytes = hn::Vec<hn::Repartition<std::uint8_t, decltype(f32)>>;

  /// Calls `body(byte, upper, lower)` with the int4 codes in each byte of the words.
  template <class Body>
  static HWY_INLINE void convert(Bytes codes, const Body& body) {
    alignas(16) static constexpr std::uint32_t middle_bytes[2][4] = {
        {0x80808001, 0x80808005, 0x80808009, 0x8080800D},
        {0x80808002, 0x80808006, 0x8080800A, 0x8080800E}};
    const Words upper = hn::BitCast(u32, hn::And(codes, hn::Set(u8, 15)));
    const Words lower = hn::BitCast(u32, hn::ShiftRight<4>(codes));
    const auto value = [](Words four, int byte) HWY_ATTR __attribute__((always_inline)) {
      if (byte == 0) {
        four = hn::And(four, hn::Set(u32, 0xFF));
      } else if (byte == 3) {
        four = hn::ShiftRight<24>(four);
      } else {
        four = hn::TableLookupBytesOr0(four, hn::LoadDup128(u32, middle_bytes[byte - 1]));
      }
      return hn::ConvertTo(f32, hn::BitCast(i32, four));
    };
#pragma GCC unroll 4
    for (int byte = 0; byte < 4; ++byte) body(byte, value(upper, byte), value(lower, byte));
  }

  /// The same for any values. Two lookups give the bytes of each one's bfloat16.
  template <class Body>
  static HWY_INLINE void look_up(Bytes codes, const Body& body) {
    // Interleaving those bytes moves codes between words, which this undoes beforehand.
    alignas(16) static constexpr std::uint8_t order[] = {0, 1, 4, 5, 8,  9,  12, 13,
                                                         2, 3, 6, 7, 10, 11, 14, 15};
    codes = hn::TableLookupBytes(codes, hn::LoadDup128(u8, order));
    const auto table = [](int byte, Bytes nibbles) HWY_ATTR {
      return hn::TableLookupBytes(hn::LoadDup128(u8, bytes_of_values[byte].data()), nibbles);
    };
    const auto split = [&](int byte, Bytes upper, Bytes lower) HWY_ATTR
        __attribute__((always_inline)) {
          const Words above = hn::BitCast(u32, upper);
          const Words below = hn::BitCast(u32, lower);
          const Words high = hn::Set(u32, 0xFFFF0000U);
          body(byte, hn::BitCast(f32, hn::ShiftLeft<16>(above)),
               hn::BitCast(f32, hn::ShiftLeft<16>(below)));
          body(byte + 1, hn::BitCast(f32, hn::And(above, high)),
               hn::BitCast(f32, hn::And(below, high)));
        };
    const Bytes upper = hn::And(codes, hn::Set(u8, 15));
    const Bytes lower = hn::ShiftRight<4>(codes);
    split(0, hn::InterleaveLower(u8, table(0, upper), table(1, upper)),
          hn::InterleaveLower(u8, table(0, lower), table(1, lower)));
    split(2, hn::InterleaveUpper(u8, table(0, upper), table(1, upper)),
          hn::InterleaveUpper(u8, table(0, lower), table(1, lower)));
  }
#endif

  static constexpr auto values = [] {
    std::array<float, 16> all{};
    for (int code = 0; code < 16; ++code) {
      all[code] = HasZeros ? static_cast<float>(code) : e2m1_value(code);
    }
    return all;
  }();
  alignas(16) static constexpr auto bytes_of_values = [] {
    std::array<std::array<std::uint8_t, 16>, 2> all{};
    for (int code = 0; code < 16; ++code) {
      all[0][code] = static_cast<std::uint8_t>(std::bit_cast<std::uint32_t>(values[code]) >> 16);
      all[1][code] = static_cast<std::uint8_t>(std::bit_cast<std::uint32_t>(values[code]) >> 24);
    }
    return all;
  }();
};

/// Puts each 64 columns of a row in the order that PackedCodes gives: first those in byte 0 of each
/// word of a step, then those in byte 1, and so on.
inline void order_as_bricks(float* row, std::int64_t columns) {
  constexpr int words = step_bytes / 4;
  for (const float* end = row + columns; row < end; row += brick_columns) {
#if HWY_TARGET == HWY_SCALAR
    std::array<float, brick_columns> was;
    std::copy_n(row, brick_columns, was.begin());
    for (int byte = 0; byte < step_bytes; ++byte) {
      row[(byte % 4 * words) + (byte / 4)] = was[column_of(byte)];
    }
#else
    HWY_ALIGN float mixed[brick_columns];  // Column c of quarter q is at 4 c + q.
    for (int c = 0; c < 16; c += lanes) {
      hn::StoreInterleaved4(load(row + c), load(row + 16 + c), load(row + 32 + c),
                            load(row + 48 + c), f32, mixed + (4 * c));
    }
#pragma GCC unroll 16
    for (int byte = 0; byte < 4 * 4; ++byte) {
      const int first = (byte / 4 * 16) + (byte % 4);
      std::memcpy(row + (first % 4 * words) + (first / 4), mixed + (4 * column_of(first)),
                  4 * sizeof(float));
    }
#endif
  }
}

}  // namespace opkiln::matmul::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
