// Between registers and global or shared memory. Vectors are used wherever the layout allows.
#pragma once

#include "tile/global_view.cuh"
#include "tile/packed_tile.cuh"
#include "tile/shared_tile.cuh"

namespace tile {
namespace detail {

/// Whether a run of the tile's columns is one vector, wholly inside the matrix or wholly outside.
template <class Tile, class View>
TILE_PORTABLE constexpr bool moves_runs() {
  using T = typename View::Element;
  constexpr Access access = View::access;
  constexpr int run = Tile::Columns::run;
  constexpr int bytes = run * sizeof(T);
  return is_packable<T> && run > 1 && bytes >= 4 && Tile::columns % run == 0 &&
         (access.aligned && access.whole_chunks);
}

/// Calls `visit(row slot, column slot, address, is inside)` for every `step`-th column.
template <class Tile, int step, class View, class Visit>
TILE_DEVICE void for_each_address(const View& matrix, int first_row, int first_column,
                                  Visit visit) {
  using Rows = typename Tile::Rows;
  using Columns = typename Tile::Columns;
#pragma unroll
  for (int r = 0; r < Rows::slots; ++r) {
    const int row = first_row + Rows::at(r);
    const auto first = matrix.address(row, first_column + Columns::at(0));
#pragma unroll
    for (int c = 0; c < Columns::slots; c += step) {
      // As a constant from the row's first, each address costs no register.
      visit(
          r, c, first + (Columns::at(c) - Columns::at(0)) * matrix.column_stride,
          Rows::holds(r) && Columns::holds(c) && matrix.holds(row, first_column + Columns::at(c)));
    }
  }
}

template <class Tile, class View>
TILE_DEVICE auto load_packed_matrix(const View& matrix, int row, int column, float filler) {
  using T = typename View::Element;
  using Result = Packed<T, Tile>;
  constexpr int run = Tile::Columns::run;
  Result tile(filler);
  if constexpr (moves_runs<Tile, View>()) {
    if (column % run == 0) {
      for_each_address<Tile, run>(matrix, row, column, [&](int r, int c, const T* at, bool inside) {
        if (inside) tile.runs[r][c / run] = load_vector<run>(at);
      });
      return tile;
    }
  }
  for_each_address<Tile, 1>(matrix, row, column, [&](int r, int c, const T* at, bool inside) {
    if (inside) tile.set(r, c, *at);
  });
  return tile;
}

template <class Tile, class View>
TILE_DEVICE Tile load_matrix(const View& matrix, int row, int column, float filler) {
  using T = typename View::Element;
  if constexpr (moves_runs<Tile, View>()) {
    // Every load is in flight before the first use.
    if (column % Tile::Columns::run == 0) {
      return unpack(load_packed_matrix<Tile>(matrix, row, column, filler));
    }
  }
  Tile tile;
  for_each_address<Tile, 1>(matrix, row, column, [&](int r, int c, const T* at, bool inside) {
    const T element = inside ? *at : T{};
    tile.slot(r, c) = inside ? static_cast<float>(widen(element)) : filler;
  });
  return tile;
}

/// The four lanes of a row trade their pairs, so that each stores 16 bytes.
template <class Tile, class View>
TILE_DEVICE void store_traded(const View& matrix, const Tile& tile, int first_row,
                              int first_column) {
  using T = typename View::Element;
#pragma unroll
  for (int r = 0; r < Tile::Rows::slots; ++r) {
    const int row = first_row + Tile::Rows::at(r);
    const int column = first_column + threadIdx.x % 4 * 8;
    T* const start = matrix.address(row, column);
#pragma unroll
    for (int c = 0; c < Tile::Columns::slots; c += 8) {
      auto vector = Vector<T, 8>::generate([&](int i) { return tile.slot(r, c + i); });
      transpose_in_quad(vector.words);
      store_vector_if(matrix.holds(row, column + 4 * c), start + 4 * c, vector);
    }
  }
}

template <class Tile, class View>
TILE_DEVICE void store_matrix(const View& matrix, const Tile& tile, int row, int column) {
  static_assert(View::is_writable,
                "this tensor is an input: mark it 'mut' in the signature to write to it");
  using T = typename View::Element;
  constexpr int run = Tile::Columns::run;
  constexpr bool keeps_bits = is_packed_as<T, Tile>;
  if constexpr (moves_runs<Tile, View>()) {
    if (column % (Tile::Columns::is_mma ? 8 : run) == 0) {
      if constexpr (Tile::slab_rows == 2 && Tile::Columns::warps == 1 && sizeof(T) == 2 &&
                    Tile::columns % 32 == 0 && View::access.aligned && View::access.whole_chunks) {
        store_traded(matrix, tile, row, column);
      } else {
        for_each_address<Tile, run>(matrix, row, column, [&](int r, int c, T* at, bool inside) {
          if (!inside) return;
          if constexpr (keeps_bits) {
            store_vector(at, tile.runs[r][c / run]);
          } else {
            store_vector(at, Vector<T, run>::generate([&](int i) { return tile.slot(r, c + i); }));
          }
        });
      }
      return;
    }
  }
  for_each_address<Tile, 1>(matrix, row, column, [&](int r, int c, T* at, bool inside) {
    if constexpr (keeps_bits) {
      if (inside) *at = tile.element(r, c);
    } else {
      if (inside) *at = narrow<T>(tile.slot(r, c));
    }
  });
}

/// Calls `function(matrix, row, column)` for the place of a PerRow or a PerColumn along one axis.
template <class Tile, class View, class Function>
TILE_DEVICE auto along_axis(const View& view, int first, Function function) {
  if constexpr (is_per_row<Tile>) {
    return function(view_of<1>(view).as_column(), first, 0);
  } else {
    return function(view_of<1>(view).as_row(), 0, first);
  }
}

/// Neighbours in a row that move to or from shared memory together.
template <class T, int count>
struct alignas(count * sizeof(T)) Neighbours {
  T elements[count];
};

/// Calls `visit(row slot, column slot, first element)` for each `count` neighbours.
template <class Tile, int count, class Shared, class Visit>
TILE_DEVICE void for_each_shared(Shared& shared, int row, int column, Visit visit) {
  static_assert(is_full<Tile> && Tile::rows <= Shared::rows && Tile::columns <= Shared::columns,
                "this needs a whole tile in registers that is no larger than the shared tile");
  Tile::for_each_slot([&](int r, int c) {
    if (c % count == 0 && Tile::Rows::holds(r) && Tile::Columns::holds(c)) {
      visit(r, c, shared.at(row + Tile::Rows::at(r), column + Tile::Columns::at(c)));
    }
  });
}

template <class Tile, class Shared>
TILE_DEVICE void check_same_size() {
  static_assert(Tile::rows == Shared::rows && Tile::columns == Shared::columns,
                "the tile in registers and the shared tile need the same rows and columns, unless "
                "you give a first row and a first column");
}

}  // namespace detail

// ---- Global memory ----

/// The tile of a matrix that starts at (row, column), with `filler` past the edges.
template <class Tile, class View>
  requires(detail::is_full<Tile> && !is_shared<View>)
TILE_DEVICE Tile load(const View& view, int row, int column, float filler = 0) {
  return detail::load_matrix<Tile>(view_of<2>(view), row, column, filler);
}

/// A PerRow or a PerColumn, from one axis.
template <class Tile, class View>
  requires(!detail::is_full<Tile> && !is_shared<View>)
TILE_DEVICE Tile load(const View& view, int first = 0, float filler = 0) {
  return detail::along_axis<Tile>(view, first, [&](const auto& matrix, int row, int column) {
    return detail::load_matrix<Tile>(matrix, row, column, filler);
  });
}

/// The same two, with the elements left as they are in the tensor.
template <class Tile, class View>
  requires detail::is_full<Tile>
TILE_DEVICE auto load_packed(const View& view, int row, int column, float filler = 0) {
  return detail::load_packed_matrix<Tile>(view_of<2>(view), row, column, filler);
}
template <class Tile, class View>
  requires(!detail::is_full<Tile>)
TILE_DEVICE auto load_packed(const View& view, int first = 0, float filler = 0) {
  return detail::along_axis<Tile>(view, first, [&](const auto& matrix, int row, int column) {
    return detail::load_packed_matrix<Tile>(matrix, row, column, filler);
  });
}

/// Brings to L2 what `load` would read.
template <class Tile, class View>
TILE_DEVICE void prefetch_tile(const View& view, int row, int column) {
  detail::for_each_address<Tile, Tile::Columns::run>(view_of<2>(view), row, column,
                                                     [](int, int, const auto* at, bool inside) {
                                                       if (inside) prefetch_to_l2(at);
                                                     });
}
template <class Tile, class View>
TILE_DEVICE void prefetch_tile(const View& view, int first = 0) {
  detail::along_axis<Tile>(view, first, [](const auto& matrix, int row, int column) {
    prefetch_tile<Tile>(matrix, row, column);
  });
}

/// Rounds to the tensor's dtype. What lies past the edges is dropped.
template <class View, class Tile>
TILE_DEVICE void store(const View& view, const Tile& tile, int row, int column) {
  static_assert(detail::is_full<Tile>, "store a PerRow or a PerColumn with one index, not two");
  detail::store_matrix(view_of<2>(view), tile, row, column);
}

/// Every thread that holds a value writes it.
template <class View, class Tile>
TILE_DEVICE void store(const View& view, const Tile& tile, int first) {
  static_assert(!detail::is_full<Tile>, "store a whole tile with its first row and first column");
  detail::along_axis<Tile>(view, first, [&](const auto& matrix, int row, int column) {
    detail::store_matrix(matrix, tile, row, column);
  });
}

// ---- Shared memory ----

/// The part of a shared tile, or of transposed() of one, from (row, column). `column` is even.
template <class Tile, class Shared>
  requires is_shared<Shared>
TILE_DEVICE Tile load(const Shared& shared, int row, int column) {
  using T = typename Shared::Element;
  constexpr int count = detail::has_pairs<Tile> && Shared::k_major ? 2 : 1;
  Tile tile(0);
  detail::for_each_shared<Tile, count>(shared, row, column, [&](int r, int c, const T& first) {
    if constexpr (count == 2 && sizeof(T) == 2) {
      const auto pair = reinterpret_cast<const Vector<T, 2>&>(first);
      tile.slot(r, c) = pair[0];
      tile.slot(r, c + 1) = pair[1];
    } else {
      const auto loaded = reinterpret_cast<const detail::Neighbours<T, count>&>(first);
#pragma unroll
      for (int i = 0; i < count; ++i) tile.slot(r, c + i) = to_float(loaded.elements[i]);
    }
  });
  return tile;
}
template <class Tile, class Shared>
  requires is_shared<Shared>
TILE_DEVICE Tile load(const Shared& shared) {
  detail::check_same_size<Tile, Shared>();
  return load<Tile>(shared, 0, 0);
}

/// Waits for the block before and after, so that the tile can be used at once. `column` is even.
template <class T, int rows, int columns, class Tile>
TILE_DEVICE void store(SharedTile<T, rows, columns>& shared, const Tile& tile, int row,
                       int column) {
  constexpr int count = detail::has_pairs<Tile> ? 2 : 1;
  sync_block();
  detail::for_each_shared<Tile, count>(shared, row, column, [&](int r, int c, T& first) {
    if constexpr (count == 1) {
      first = from_float<T>(tile.slot(r, c));
    } else if constexpr (sizeof(T) == 1) {
      reinterpret_cast<u16&>(first) = pack_float8_pair(tile.slot(r, c), tile.slot(r, c + 1));
    } else if constexpr (sizeof(T) == 2) {
      reinterpret_cast<u32&>(first) = pack_pair<T>(tile.slot(r, c), tile.slot(r, c + 1));
    } else {
      reinterpret_cast<detail::Neighbours<T, 2>&>(first) = {tile.slot(r, c), tile.slot(r, c + 1)};
    }
  });
  if constexpr (is_hopper) publish_to_copy_engine();
  sync_block();
}
template <class T, int rows, int columns, class Tile>
TILE_DEVICE void store(SharedTile<T, rows, columns>& shared, const Tile& tile) {
  detail::check_same_size<Tile, SharedTile<T, rows, columns>>();
  store(shared, tile, 0, 0);
}

}  // namespace tile
