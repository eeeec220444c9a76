// Moves a matrix of any floating dtype and strides to and from rows of floats.
//
// Highway compiles this once for each target, as it does "cpu/simd-inl.hpp".
#if defined(OPKILN_CPU_MATRIX_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef OPKILN_CPU_MATRIX_INL
#undef OPKILN_CPU_MATRIX_INL
#else
#define OPKILN_CPU_MATRIX_INL
#endif

#include "cpu/simd-inl.hpp"

#include <cstddef>
#include <initializer_list>

HWY_BEFORE_NAMESPACE();
namespace opkiln::cpu::HWY_NAMESPACE {

/// Memory to ask for a little at a time, so that it arrives during other work.
struct Lookahead {
  HWY_INLINE void advance(std::int64_t bytes) {
    if (done >= size) return;
    for (std::int64_t i = 0; i < bytes; i += 64) prefetch_far(first + done + i);
    done += bytes;
  }
  /// For a loop that moves this many floats. Three such loops ask for about as many as one moves.
  HWY_INLINE void pass(std::int64_t floats) { advance(floats * 3 / 2); }

  const std::byte* first = nullptr;
  std::int64_t size = 0;
  std::int64_t done = 0;
};

struct Matrix {
  struct Axis {
    std::int64_t size;
    std::int64_t stride;
  };

  /// The part of a formula's tensor that starts at the indices `first`.
  static Matrix in(const auto& tensor, std::initializer_list<std::int64_t> first, int row_axis,
                   std::int64_t rows, int column_axis, std::int64_t columns) {
    std::int64_t offset = 0;
    for (int axis = 0; const std::int64_t index : first) offset += index * tensor.strides[axis++];
    return {.data = static_cast<std::byte*>(tensor.data) + (offset * tensor.elements.bytes),
            .dtype = static_cast<DType>(tensor.elements.dtype),
            .rows = {rows, tensor.strides[row_axis]},
            .columns = {columns, tensor.strides[column_axis]}};
  }

  /// Empty unless the matrix has that row, and it is contiguous.
  [[nodiscard]] Lookahead lookahead(std::int64_t row) const {
    if (row >= rows.size || columns.stride != 1) return {};
    const std::int64_t bytes = dtype == DType::float32 ? 4 : 2;
    return {static_cast<std::byte*>(data) + (row * rows.stride * bytes), columns.size * bytes};
  }

  void* data = nullptr;
  DType dtype = DType::float32;
  Axis rows{};
  Axis columns{};
};

namespace detail {

/// Both counts are multiples of `lanes`, and describe `from`.
template <class From, class To>
void transpose(const From* from, std::int64_t from_pitch, std::int64_t rows, std::int64_t columns,
               To* to, std::int64_t to_pitch, Lookahead& ahead) {
  for (std::int64_t row = 0; row < rows; row += lanes) {
    for (std::int64_t column = 0; column < columns; column += lanes) {
      ahead.pass(lanes * lanes);
      Floats tile[lanes];
#pragma GCC unroll 16
      for (int i = 0; i < lanes; ++i) tile[i] = load(from + ((row + i) * from_pitch) + column);
      transpose_lanes(tile);
#pragma GCC unroll 16
      for (int i = 0; i < lanes; ++i) store(tile[i], to + ((column + i) * to_pitch) + row);
    }
  }
}

inline bool is_transposed(const Matrix& matrix) {
  return matrix.rows.stride == 1 && matrix.columns.stride != 1 && matrix.rows.size % lanes == 0 &&
         matrix.columns.size % lanes == 0;
}

/// Two to four rows whose elements alternate in memory.
inline bool is_interleaved(const Matrix& matrix) {
  return matrix.rows.stride == 1 && matrix.columns.stride == matrix.rows.size &&
         matrix.rows.size >= 2 && matrix.rows.size <= 4 && matrix.columns.size % lanes == 0;
}

template <class T>
void widen_interleaved(const T* from, std::int64_t rows, std::int64_t columns, float* to,
                       std::int64_t pitch) {
  for (std::int64_t column = 0; column < columns; column += lanes) {
    HWY_ALIGN float mixed[4 * lanes];
    Floats v[4] = {};
    for (int i = 0; i < rows; ++i)
      store(load(from + (column * rows) + (i * lanes)), &mixed[i * lanes]);
    if (rows == 2) hn::LoadInterleaved2(f32, mixed, v[0], v[1]);
    if (rows == 3) hn::LoadInterleaved3(f32, mixed, v[0], v[1], v[2]);
    if (rows == 4) hn::LoadInterleaved4(f32, mixed, v[0], v[1], v[2], v[3]);
    for (int i = 0; i < rows; ++i) store(v[i], to + (i * pitch) + column);
  }
}

template <class T>
void narrow_interleaved(const float* from, std::int64_t pitch, std::int64_t rows,
                        std::int64_t columns, T* to) {
  for (std::int64_t column = 0; column < columns; column += lanes) {
    HWY_ALIGN float mixed[4 * lanes];
    const auto row = [&](int i) HWY_ATTR { return load(from + (i * pitch) + column); };
    if (rows == 2) hn::StoreInterleaved2(row(0), row(1), f32, mixed);
    if (rows == 3) hn::StoreInterleaved3(row(0), row(1), row(2), f32, mixed);
    if (rows == 4) hn::StoreInterleaved4(row(0), row(1), row(2), row(3), f32, mixed);
    for (int i = 0; i < rows; ++i)
      store(load(&mixed[i * lanes]), to + (column * rows) + (i * lanes));
  }
}

}  // namespace detail

/// Into rows of floats that lie `pitch` apart. Zeros fill the rest of each one's last vector.
/// Returns what is left of `ahead`.
HWY_NOINLINE HWY_FLATTEN inline Lookahead widen(const Matrix from, float* to, std::int64_t pitch,
                                                Lookahead ahead = {}) {
  with_element_type(from.dtype, [&]<class T>(std::type_identity<T>) HWY_ATTR {
    const T* const data = static_cast<const T*>(from.data);
    if (detail::is_transposed(from)) {
      detail::transpose(data, from.columns.stride, from.columns.size, from.rows.size, to, pitch,
                        ahead);
    } else if (detail::is_interleaved(from)) {
      detail::widen_interleaved(data, from.rows.size, from.columns.size, to, pitch);
    } else {
      for (std::int64_t row = 0; row < from.rows.size; ++row) {
        ahead.pass(from.columns.size);
        widen(data + (row * from.rows.stride), from.columns.stride, from.columns.size,
              to + (row * pitch));
      }
    }
  });
  return ahead;
}

/// Rounds rows of floats that lie `pitch` apart. The last vector of each is read whole.
/// Returns what is left of `ahead`.
HWY_NOINLINE HWY_FLATTEN inline Lookahead narrow(const float* from, std::int64_t pitch,
                                                 const Matrix to, Lookahead ahead = {}) {
  with_element_type(to.dtype, [&]<class T>(std::type_identity<T>) HWY_ATTR {
    T* const data = static_cast<T*>(to.data);
    if (detail::is_transposed(to)) {
      detail::transpose(from, pitch, to.rows.size, to.columns.size, data, to.columns.stride, ahead);
    } else if (detail::is_interleaved(to)) {
      detail::narrow_interleaved(from, pitch, to.rows.size, to.columns.size, data);
    } else {
      for (std::int64_t row = 0; row < to.rows.size; ++row) {
        ahead.pass(to.columns.size);
        narrow(from + (row * pitch), to.columns.size, data + (row * to.rows.stride),
               to.columns.stride);
      }
    }
  });
  return ahead;
}

}  // namespace opkiln::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
