// Tensors in global memory. Every access is bounds-checked: out of bounds, a read gives a fill
// value and a write does nothing.
#pragma once

#include "tile/strided_axes.cuh"
#include "tile/tma.cuh"

namespace tile {

/// An extent that is known only at run time.
inline constexpr int dynamic = -1;

/// Keeps an axis whole when a tensor is indexed.
struct Whole {};
inline constexpr Whole whole;

/// What was known of a tensor when the kernel was compiled.
struct Access {
  bool present = true;
  bool contiguous = false;    ///< The last axis has stride 1.
  bool aligned = false;       ///< It is contiguous, and every row starts on 16 bytes.
  bool whole_chunks = false;  ///< The last extent is a multiple of 8.
  int tiled_axis = -1;        ///< The axis that the rows of its shared tiles run along.
  bool mapped = false;        ///< It has a TMA descriptor.
  int alignment = 1;          ///< If above 1, it divides each row's start and length, in bytes.
  int group_axis = -1;        ///< The "..." axis, if its own axes do not merge into one stride.
  int box_rows = 64;          ///< Those that one TMA copy moves.
};

/// Two axes of a tensor. `access` describes the view, and its `tiled_axis` counts from the right.
template <class T, Access access_>
struct Matrix {
  using Element = Unqualified<T>;
  static constexpr Access access = access_;
  static constexpr bool is_writable = is_same<T, Element>;
  static constexpr int rank = 2;

  TILE_DEVICE bool holds(int row, int column) const {
    return static_cast<u32>(row) < static_cast<u32>(rows) &&
           static_cast<u32>(column) < static_cast<u32>(columns);
  }
  /// Call it only once for each row: it divides if the row index spans several axes.
  TILE_DEVICE T* row_address(int row) const {
    if constexpr (access.group_axis >= 0) return data + row_axes->locate(row)[0];
    return data + row * row_stride;
  }
  TILE_DEVICE T* address(int row, int column) const {
    return row_address(row) + column * column_stride;
  }
  /// Ends the matrix after `count` rows, as a sequence ends within a packed batch.
  TILE_DEVICE auto first_rows(int count) const {
    // A TMA descriptor knows only the tensor's own end.
    constexpr Access cut = [] {
      Access copy = access;
      copy.mapped = false;
      return copy;
    }();
    return Matrix<T, cut>{data, min(rows, count), columns, row_stride, column_stride, row_axes};
  }
  TILE_DEVICE Coordinates coordinates(int row, int column) const {
    constexpr int axis = access.tiled_axis;
    return {column, axis == 1 ? row : origin.y, axis == 2 ? row : origin.z,
            axis == 3 ? row : origin.w};
  }

  T* data;
  int rows;
  int columns;
  i64 row_stride;
  i64 column_stride;
  const GroupAxes* row_axes;
  const TensorMap* map;
  Coordinates origin;
};

/// The same memory, with its rows and columns exchanged.
template <class T, Access access>
TILE_DEVICE auto transposed(const Matrix<T, access>& m) {
  static_assert(access.group_axis < 0, "with any_layout, a '...' axis runs along a tile's rows");
  return Matrix<T, Access{}>{m.data, m.columns, m.rows, m.column_stride, m.row_stride};
}

/// One axis of a tensor.
template <class T, Access access>
struct Line {
  static constexpr int rank = 1;

  TILE_DEVICE auto as_row() const {
    static_assert(access.group_axis < 0, "with any_layout, a '...' axis runs along a tile's rows");
    return Matrix<T, access>{data, 1, size, 0, stride};
  }
  TILE_DEVICE auto as_column() const {
    return Matrix<T, Access{.group_axis = access.group_axis}>{data, size, 1, stride, 0, axes};
  }

  T* data;
  int size;
  i64 stride;
  const GroupAxes* axes;
};

namespace detail {

template <class T, int rank, bool mapped, bool grouped>
struct GlobalFields {
  T* data;
  i64 strides[rank];
  i64 extents[rank];
};
template <class T, int rank>
struct GlobalFields<T, rank, false, true> : GlobalFields<T, rank, false, false> {
  GroupAxes group;
};
template <class T, int rank>
struct GlobalFields<T, rank, true, false> {
  TensorMap map;
  T* data;
  i64 strides[rank];
  i64 extents[rank];
};

/// The position of the nth `whole` among the indices.
template <class... Indices>
TILE_PORTABLE constexpr int kept_axis(int nth) {
  int axis = 0;
  int found = -1;
  ((is_same<Indices, Whole>&& nth-- == 0 ? found = axis++ : axis++), ...);
  return found;
}

TILE_DEVICE i64 index_value(Whole) { return 0; }
TILE_DEVICE i64 index_value(i64 index) { return index; }

}  // namespace detail

/// A tensor of the call. T is const unless the op writes it.
template <class T, Access access, int... known_extents>
struct Global {
  using Element = Unqualified<T>;
  static constexpr int rank = sizeof...(known_extents);
  static constexpr bool is_present = access.present;
  static constexpr bool is_mapped = access.mapped;

  TILE_DEVICE int size(int axis) const {
    constexpr int known[] = {known_extents...};
    if (!access.present) return 0;
    return known[axis] == dynamic ? static_cast<int>(fields.extents[axis]) : known[axis];
  }
  /// In elements.
  TILE_DEVICE i64 stride(int axis) const {
    return access.contiguous && axis == rank - 1 ? 1 : fields.strides[axis];
  }
  TILE_DEVICE T* data() const { return fields.data; }

  /// One element: a float, or an integer if the tensor holds those. Outside the bounds, 0.
  template <class... Indices>
  TILE_DEVICE auto get(Indices... indices) const {
    static_assert(sizeof...(Indices) == rank, "get() needs one index for each axis of the tensor");
    const Place place = locate(indices...);
    return widen(place.is_inside ? *place.address : Element{});
  }
  template <class Value, class... Indices>
  TILE_DEVICE void set(Value value, Indices... indices) const {
    static_assert(sizeof...(Indices) == rank,
                  "set() needs the value, then one index for each axis of the tensor");
    static_assert(is_same<T, Element>,
                  "this tensor is an input: mark it 'mut' in the signature to write to it");
    const Place place = locate(indices...);
    if (place.is_inside) *place.address = narrow<Element>(value);
  }

  /// The Matrix or Line that the axes given as `whole` make. It is empty if an index is outside.
  template <class... Indices>
  TILE_DEVICE auto operator()(Indices... indices) const {
    static_assert(sizeof...(Indices) == rank, "a view needs an index or 'whole' for each axis");
    constexpr int kept = (int{is_same<Indices, Whole>} + ...);
    static_assert(kept == 1 || kept == 2,
                  "a view keeps one or two axes: give 'whole' for those, or use get() and set()");
    constexpr int first = detail::kept_axis<Indices...>(0);
    constexpr int last = detail::kept_axis<Indices...>(kept - 1);
    constexpr bool ends_last = last == rank - 1;
    constexpr bool is_tiled = ends_last && kept == 2 && first == access.tiled_axis;
    constexpr Access viewed{.aligned = ends_last && access.aligned,
                            .whole_chunks = ends_last && access.whole_chunks,
                            .tiled_axis = is_tiled ? rank - 1 - first : -1,
                            .mapped = is_tiled && access.mapped,
                            .alignment = ends_last ? access.alignment : 1,
                            .group_axis = first == access.group_axis ? 0 : -1,
                            .box_rows = access.box_rows};
    static_assert(kept == 1 || last != access.group_axis,
                  "with any_layout, a '...' axis runs along a tile's rows");
    const GroupAxes* axes = nullptr;
    if constexpr (viewed.group_axis >= 0) axes = &fields.group;
    Place place{fields.data, access.present};
    if constexpr (kept < rank) place = locate(indices...);
    const int length = place.is_inside ? size(first) : 0;
    if constexpr (kept == 1) {
      return Line<T, viewed>{place.address, length, stride(first), axes};
    } else {
      Matrix<T, viewed> matrix{place.address, length,       size(last),
                               stride(first), stride(last), axes};
      if constexpr (viewed.mapped) {
        const int at[] = {0, 0, 0, static_cast<int>(detail::index_value(indices))...};
        matrix.map = &fields.map;
        matrix.origin = {0, at[rank + 1], at[rank], at[rank - 1]};
      }
      return matrix;
    }
  }

  detail::GlobalFields<T, rank, access.mapped, access.group_axis >= 0> fields;

 private:
  struct Place {
    T* address;
    bool is_inside;
  };

  TILE_DEVICE i64 offset(int axis, i64 index) const {
    if constexpr (access.group_axis >= 0) {
      if (axis == access.group_axis) return fields.group.locate(index)[0];
    }
    return index * stride(axis);
  }

  template <class... Indices>
  TILE_DEVICE Place locate(Indices... indices) const {
    constexpr bool is_kept[] = {is_same<Indices, Whole>...};
    const i64 at[] = {detail::index_value(indices)...};
    Place place{fields.data, access.present};
#pragma unroll
    for (int axis = 0; axis < rank; ++axis) {
      if (is_kept[axis]) continue;
      place.address += offset(axis, at[axis]);
      place.is_inside &= static_cast<u64>(at[axis]) < static_cast<u64>(size(axis));
    }
    return place;
  }
};

/// Fetches the TMA descriptors of the tensors that have one. It is safe before the PDL wait.
template <class... Tensors>
TILE_DEVICE void prefetch_descriptors(const Tensors&... tensors) {
  const auto fetch = []<class Tensor>(const Tensor& tensor) {
    if constexpr (Tensor::is_mapped) prefetch_descriptor(tensor.fields.map);
  };
  (fetch(tensors), ...);
}

template <class T>
inline constexpr bool is_global = false;
template <class T, Access access, int... extents>
inline constexpr bool is_global<Global<T, access, extents...>> = true;

/// Passes a view through, and turns a tensor of `rank` axes into a view of all of it.
template <int rank, class View>
TILE_DEVICE auto view_of(const View& view) {
  static_assert(rank != 2 || View::rank == 2,
                "this needs a matrix: index the tensor, with 'whole' for the two axes to keep");
  static_assert(rank != 1 || View::rank == 1,
                "this needs one axis: index the tensor, with 'whole' for the axis to keep");
  if constexpr (!is_global<View>) {
    return view;
  } else if constexpr (rank == 1) {
    return view(whole);
  } else {
    return view(whole, whole);
  }
}

}  // namespace tile
