// The argument types of a formula (an op's portable definition), for the host and the GPU. The
// library fills them in as raw bytes, so every member's size is a multiple of 8.
#pragma once

#include "tile/strided_axes.cuh"
#ifdef __CUDACC__
#include "tile/numeric.cuh"
#else
#include <math.h>  // NOLINT(modernize-deprecated-headers): a formula calls exp(), as on a GPU
#endif

namespace tile {

#ifdef __CUDACC__

/// How a tensor's elements are read and written. On a GPU their type is compiled in.
template <class Element>
struct alignas(8) Elements {
  template <class Value>
  TILE_DEVICE Value load(const void* data, i64 offset) const {
    return static_cast<Value>(widen(static_cast<const Element*>(data)[offset]));
  }
  template <class Value>
  TILE_DEVICE void store(void* data, i64 offset, i64 /*index*/, Value value) const {
    static_cast<Element*>(data)[offset] = narrow<Element>(value);
  }
  TILE_DEVICE float rounded(float value) const { return widen(narrow<Element>(value)); }
};

#else

inline constexpr float infinity = __builtin_inff();

inline float widen_float16(u32 bits) {
  const u32 sign = (bits & 0x8000) << 16;
  const u32 magnitude = (bits & 0x7fff) << 13;
  if (magnitude >= 0x7c00 << 13) return bit_cast<float>(sign | magnitude | 0x7f800000);
  // A float32 subnormal would be slow, or flushed to zero.
  const float value = magnitude < 0x400 << 13 ? static_cast<float>(bits & 0x3ff) * 0x1P-24F
                                              : bit_cast<float>(magnitude + (112 << 23));
  return bit_cast<float>(sign | bit_cast<u32>(value));
}

/// How a tensor's elements are read and written. The host has one formula for every dtype.
struct HostElements {
  enum class Format : u8 { float32, bfloat16, float16, uint8, int32, int64, other };

  template <class Value>
  [[nodiscard]] Value load(const void* data, i64 offset) const {
    switch (format) {
      case Format::float32:
        return static_cast<Value>(static_cast<const float*>(data)[offset]);
      case Format::bfloat16:
        return static_cast<Value>(
            bit_cast<float>(u32{static_cast<const u16*>(data)[offset]} << 16));
      case Format::float16:
        return static_cast<Value>(widen_float16(static_cast<const u16*>(data)[offset]));
      case Format::uint8:
        return static_cast<Value>(static_cast<const u8*>(data)[offset]);
      case Format::int32:
        return static_cast<Value>(static_cast<const i32*>(data)[offset]);
      case Format::int64:
        return static_cast<Value>(static_cast<const long*>(data)[offset]);
      default:
        return static_cast<Value>(load_any(static_cast<const u8*>(data) + (offset * bytes), dtype));
    }
  }
  template <class Value>
  void store(void* data, i64 offset, i64 index, Value value) const {
    if (exact != nullptr) {
      report(exact, slot, dtype, index, static_cast<double>(value));
    } else if (format == Format::float32) {
      static_cast<float*>(data)[offset] = static_cast<float>(value);
    } else if (format == Format::uint8 && value >= 0 && value <= 255) {
      static_cast<u8*>(data)[offset] = static_cast<u8>(value);
    } else if (format == Format::int64) {
      static_cast<long*>(data)[offset] = static_cast<long>(value);
    } else {
      store_any(static_cast<u8*>(data) + (offset * bytes), dtype, static_cast<double>(value));
    }
  }
  [[nodiscard]] float rounded(float value) const {
    i64 element = 0;
    store_any(&element, dtype, value);
    return static_cast<float>(load_any(&element, dtype));
  }

  Format format;
  u8 dtype;  ///< As an opkiln::DType.
  u8 bytes;
  u8 slot;
  double (*load_any)(const void* address, u8 dtype);
  void (*store_any)(void* address, u8 dtype, double value);
  /// When the formula runs as the reference, stores go unrounded to `report(exact, ...)` instead.
  void* exact;
  void (*report)(void* exact, u8 slot, u8 dtype, i64 index, double value);
};

#endif

/// The most negative finite float.
inline constexpr float lowest = -0x1.fffffeP127F;

template <class T>
struct StridedPointer {
  [[nodiscard]] TILE_PORTABLE T* at(i64 i) const { return first + (i * stride); }

  T* first;
  i64 stride;
};

/// The last axis of a tensor. It is empty if one of the other indices was outside.
template <class Tensor>
struct Row {
  /// Reads element i, or 0 outside the row.
  [[nodiscard]] TILE_PORTABLE auto get(i64 i) const {
    return holds(i) ? (*this)[i] : tensor->outside();
  }
  /// Reads element i with no bounds check, for an inner loop.
  TILE_PORTABLE auto operator[](i64 i) const {
    return tensor->elements.template load<typename Tensor::Value>(tensor->data, offset_of(i));
  }
  /// Writes element i. Outside the row it does nothing.
  template <class Value>
  TILE_PORTABLE void set(Value value, i64 i) const {
    static_assert(Tensor::is_written,
                  "this tensor is an input: mark it 'mut' in the signature to write to it");
    if (holds(i)) tensor->elements.store(tensor->data, offset_of(i), first_index + i, value);
  }

  [[nodiscard]] TILE_PORTABLE bool holds(i64 i) const {
    return static_cast<u64>(i) < static_cast<u64>(size);
  }
  [[nodiscard]] TILE_PORTABLE i64 offset_of(i64 i) const {
    if constexpr (Tensor::may_end_in_group) {
      return start + tensor->offset_along(Tensor::rank - 1, i);
    } else {
      return start + (i * stride());
    }
  }
  /// A raw pointer, for a kernel that knows the dtype. The axis must not be a "name..." group.
  template <class T>
  [[nodiscard]] TILE_PORTABLE StridedPointer<T> pointer() const {
    return {static_cast<T*>(tensor->data) + start, stride()};
  }
  [[nodiscard]] TILE_PORTABLE i64 stride() const { return tensor->strides[Tensor::rank - 1]; }

  const Tensor* tensor;
  i64 start;
  i64 first_index;  ///< The row-major index of the row's first element.
  i64 size;
};

template <bool grouped>
struct GroupOf {
  i64 unused;
};
template <>
struct GroupOf<true> {
  StridedAxes<i64> axes;
};

/// A tensor of any strides and size. Each "name..." group of axes is one axis; an absent tensor is
/// empty. `group_places` has a bit for each axis that may be a group, with bit 0 for the last axis.
/// Indexing a group takes divisions, while any other axis takes one multiply.
template <class Value_, class Elements, int rank_, unsigned group_places, bool is_written_>
struct Strided {
  using Value = Value_;
  static constexpr int rank = rank_;
  static constexpr bool is_written = is_written_;
  static constexpr bool may_end_in_group = (group_places & 1) != 0;

  template <class... Indices>
  [[nodiscard]] TILE_PORTABLE Row<Strided> row(Indices... indices) const {
    static_assert(sizeof...(Indices) == rank - 1,
                  "row() needs an index for each axis but the last");
    const i64 at[] = {static_cast<i64>(indices)..., 0};
    return row_at(at);
  }
  template <class... Indices>
  [[nodiscard]] TILE_PORTABLE Value get(Indices... indices) const {
    static_assert(sizeof...(Indices) == rank, "get() needs one index for each axis of the tensor");
    const i64 at[] = {static_cast<i64>(indices)...};
    return row_at(at).get(at[rank - 1]);
  }
  template <class Given, class... Indices>
  TILE_PORTABLE void set(Given value, Indices... indices) const {
    static_assert(sizeof...(Indices) == rank,
                  "set() needs the value, then one index for each axis of the tensor");
    const i64 at[] = {static_cast<i64>(indices)...};
    row_at(at).set(value, at[rank - 1]);
  }
  [[nodiscard]] TILE_PORTABLE i64 size(int axis) const { return extents[axis]; }
  template <class Other>
  [[nodiscard]] TILE_PORTABLE bool has_dtype_of([[maybe_unused]] const Other& other) const {
#ifdef __CUDACC__
    return is_same<Elements, decltype(other.elements)>;
#else
    return elements.dtype == other.elements.dtype;
#endif
  }
  /// Rounds `value` to the tensor's dtype.
  [[nodiscard]] TILE_PORTABLE float rounded(float value) const { return elements.rounded(value); }

  [[nodiscard]] TILE_PORTABLE i64 offset_along(int axis, i64 index) const {
    if constexpr (group_places != 0) {
      const bool may_be_group = (group_places >> (rank - 1 - axis) & 1) != 0;
      if (may_be_group && axis == group_axis) return group.axes.locate(index)[0];
    }
    return index * strides[axis];
  }
  [[nodiscard]] TILE_PORTABLE Row<Strided> row_at(const i64* at) const {
    i64 start = 0;
    i64 index = 0;
    for (int axis = 0; axis < rank - 1; ++axis) {
      if (static_cast<u64>(at[axis]) >= static_cast<u64>(extents[axis])) return {this, 0, 0, 0};
      start += offset_along(axis, at[axis]);
      index = (index + at[axis]) * extents[axis + 1];
    }
    return {this, start, index, extents[rank - 1]};
  }

  /// What an index outside the tensor reads.
  [[nodiscard]] TILE_PORTABLE Value outside() const {
    const bool is_whole = Value(1) / 2 == 0;
    return is_whole && number != 0 ? static_cast<Value>(integer) : static_cast<Value>(number);
  }

  union {
    void* data;
    i64 integer;  ///< `number` exactly, if the tensor would have held integers.
  };
  float number;    ///< The value of every element, if the call gives a number for the tensor.
  int group_axis;  ///< The group whose axes do not merge into one stride, or -1.
  i64 extents[rank];
  i64 strides[rank];
  GroupOf<group_places != 0> group;
  Elements elements;
};

/// A text setting, which a formula compares with the choices that it knows.
struct Text {
  static TILE_PORTABLE constexpr Text of(const char* text, u64 size) {
    u64 hash = 0xcbf29ce484222325;
    for (u64 i = 0; i < size; ++i) hash = (hash ^ static_cast<u8>(text[i])) * 0x100000001b3;
    return {hash};
  }
  template <int size>
  TILE_PORTABLE constexpr bool operator==(const char (&choice)[size]) const {
    return hash == of(choice, size - 1).hash;
  }

  u64 hash;
};

struct IntegerList {
  TILE_PORTABLE i64 operator[](i64 i) const { return i >= 0 && i < size ? items[i] : 0; }

  i64 size;
  i64 items[8];
};

}  // namespace tile
