// Loads and stores between registers and global or shared memory, vectorised where possible.
#pragma once

#include "tile/exchange.cuh"
#include "tile/place.cuh"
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
         ((access.aligned && access.whole_chunks) || access.alignment >= bytes);
}

/// Transposes within each quad first, so that each lane stores 16 contiguous bytes.
template <class Tile, class View, class Values>
TILE_DEVICE void store_quad_transposed(const Place<Tile, View>& place, const Values& tile) {
  using T = typename View::Element;
  const int first = threadIdx.x % 4 * 8;
#pragma unroll
  for (int r = 0; r < Tile::Rows::slots; ++r) {
    T* start = place.address(r, first - Tile::Columns::at(0));
    // Makes each store a constant offset from `start`. Otherwise each address is recomputed.
    asm("" : "+l"(start));
#pragma unroll
    for (int c = 0; c < Tile::Columns::slots; c += 8) {
      auto vector = Vector<T, 8>::generate([&](int i) { return tile.slot(r, c + i); });
      transpose_in_quad(vector.words);
      store_vector_if(place.holds(r, first + 4 * c), start + 4 * c, vector);
    }
  }
}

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

/// The elements as they are in the tensor, with `filler` past its edges.
template <class Tile, class View>
TILE_DEVICE auto load_packed(const Place<Tile, View>& place, float filler = 0) {
  using T = typename View::Element;
  constexpr int run = Tile::Columns::run;
  Packed<T, Tile> tile(filler);
  if constexpr (detail::moves_runs<Tile, View>()) {
    if (place.first_column % run == 0) {
      place.template for_each<run>([&](int r, int c, const T* at, bool inside) {
        if (inside) tile.runs[r][c / run] = load_vector<run>(at);
      });
      return tile;
    }
  }
  place.template for_each<1>([&](int r, int c, const T* at, bool inside) {
    if (inside) tile.set(r, c, *at);
  });
  return tile;
}

/// Like load_packed(), but converts the elements to floats.
template <class Tile, class View>
TILE_DEVICE Tile load(const Place<Tile, View>& place, float filler = 0) {
  using T = typename View::Element;
  if constexpr (detail::moves_runs<Tile, View>()) {
    // Every load is in flight before the first use.
    if (place.first_column % Tile::Columns::run == 0) return unpack(load_packed(place, filler));
  }
  Tile tile;
  place.template for_each<1>([&](int r, int c, const T* at, bool inside) {
    const T element = inside ? *at : T{};
    tile.slot(r, c) = inside ? static_cast<float>(widen(element)) : filler;
  });
  return tile;
}

/// Rounds to the tensor's dtype, unless the values are already packed in it. What lies past the
/// edges is dropped. Every thread that holds a value of a PerRow or a PerColumn writes it.
template <class Tile, class View, class Values>
TILE_DEVICE void store(const Place<Tile, View>& place, const Values& tile) {
  static_assert(View::is_writable,
                "this tensor is an input: mark it 'mut' in the signature to write to it");
  static_assert(is_same<detail::Unpacked<Values>, Tile>, "this place is for another kind of tile");
  using T = typename View::Element;
  using Columns = typename Tile::Columns;
  constexpr int run = Columns::run;
  constexpr bool keeps_bits = is_same<Values, Packed<T, Tile>>;
  if constexpr (detail::moves_runs<Tile, View>()) {
    if (place.first_column % (Columns::is_mma ? 8 : run) == 0) {
      if constexpr (Values::slab_rows == 2 && Columns::warps == 1 && sizeof(T) == 2 &&
                    Tile::columns % 32 == 0 && View::access.aligned && View::access.whole_chunks) {
        detail::store_quad_transposed(place, tile);
      } else {
        place.template for_each<run>([&](int r, int c, T* at, bool inside) {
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
  place.template for_each<1>([&](int r, int c, T* at, bool inside) {
    if constexpr (keeps_bits) {
      if (inside) *at = tile.element(r, c);
    } else {
      if (inside) *at = narrow<T>(tile.slot(r, c));
    }
  });
}

namespace detail {
/// Stands for a tile whose elements are worked out only when they are read.
template <class Tile, class Slot>
struct Deferred {
  using Rows = typename Tile::Rows;
  using Columns = typename Tile::Columns;
  static constexpr int slab_rows = Tile::slab_rows;
  Slot slot;
};
}  // namespace detail

/// Stores map(function, values...), each run as soon as it is ready. So it never needs registers
/// for the whole result.
template <class Tile, class View, class Function, class... Values>
TILE_DEVICE void store_map(const Place<Tile, View>& place, Function function,
                           const Values&... values) {
  const auto slot = [&](int r, int c) { return function(detail::value_at(values, r, c)...); };
  store(place, detail::Deferred<typename detail::Joined<Values...>::Tile, decltype(slot)>{slot});
}

/// Brings to L2 what `load` would read.
template <class Tile, class View>
TILE_DEVICE void prefetch_tile(const Place<Tile, View>& place) {
  using Columns = typename Tile::Columns;
  // One request for every 16 bytes is enough. If runs are shorter, the threads spread out, so that
  // each request covers several runs.
  constexpr int run_bytes = Columns::run * sizeof(typename View::Element);
  constexpr bool is_dense = View::access.aligned || View::access.alignment > 1;
  constexpr int spread = is_dense && !Columns::is_mma ? max(16 / run_bytes, 1) : 1;
  place.template for_each<Columns::run * spread>([&](int r, int c, const auto* at, bool inside) {
    if constexpr (spread > 1) {
      const int further = Columns::at(0) * (spread - 1);
      const int column = Columns::at(c) + further;
      inside = column < Tile::columns && place.holds(r, column);
      at += further;
    }
    if (inside) prefetch_to_l2(at);
  });
}

// Overloads that take the arguments of locate() instead of a Place.

template <class Tile, class View>
  requires(detail::is_full<Tile> && !is_shared<View>)
TILE_DEVICE Tile load(const View& view, int row, int column, float filler = 0) {
  return load(detail::place_of<Tile>(view, row, column), filler);
}
template <class Tile, class View>
  requires(!detail::is_full<Tile> && !is_shared<View>)
TILE_DEVICE Tile load(const View& view, int first = 0, float filler = 0) {
  return load(detail::place_of<Tile>(view, first), filler);
}
template <class Tile, class View>
  requires detail::is_full<Tile>
TILE_DEVICE auto load_packed(const View& view, int row, int column, float filler = 0) {
  return load_packed(detail::place_of<Tile>(view, row, column), filler);
}
template <class Tile, class View>
  requires(!detail::is_full<Tile>)
TILE_DEVICE auto load_packed(const View& view, int first = 0, float filler = 0) {
  return load_packed(detail::place_of<Tile>(view, first), filler);
}
template <class Tile, class View, class... Indices>
TILE_DEVICE void prefetch_tile(const View& view, Indices... first) {
  prefetch_tile(detail::place_of<Tile>(view, first...));
}
template <class View, class Tile, class... Indices>
  requires(!is_shared<View>)
TILE_DEVICE void store(const View& view, const Tile& tile, int first, Indices... column) {
  store(detail::place_of<detail::Unpacked<Tile>>(view, first, column...), tile);
}

// ---- Shared memory ----

/// Loads from a shared tile, or transposed() of one, starting at (row, column). `column` is even.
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
  using T = typename Shared::Element;
  if constexpr (Tile::slab_rows == 2 && Tile::Columns::warps == 1 && Tile::columns % 16 == 0 &&
                is_half<T>) {
    Tile tile;
#pragma unroll
    for (int slab = 0; slab < Tile::Rows::slots / 2; ++slab) {
      const int row = (slab * Tile::Rows::warps + Tile::Rows::warp()) * 16;
#pragma unroll
      for (int column = 0; column < Tile::columns; column += 16) {
        const auto elements = bit_cast<Vector<T, 8>>(shared.fragment(Side::left, row, column));
#pragma unroll
        for (int i = 0; i < 8; ++i) tile.slabs[slab][column / 2 + i] = elements[i];
      }
    }
    return tile;
  } else {
    return load<Tile>(shared, 0, 0);
  }
}

/// Floats in shared memory, one for each row or column of a tile.
template <int size_>
struct alignas(16) SharedVector {
  static constexpr int size = size_;

  TILE_DEVICE float& operator[](int i) { return values[i]; }
  TILE_DEVICE float operator[](int i) const { return values[i]; }

  float values[size];
};

namespace detail {

/// Calls `visit(first slot, neighbours)` for each run of a PerRow or a PerColumn.
template <class Tile, class Vector, class Visit>
TILE_DEVICE void for_each_run_in(Vector& vector, Visit visit) {
  using Axis = Conditional<is_per_row<Tile>, typename Tile::Rows, typename Tile::Columns>;
  static_assert(!is_full<Tile> && Axis::size == Vector::size,
                "a SharedVector goes with a PerRow or a PerColumn of its own size");
  constexpr int count = Axis::size % Axis::run == 0 ? min(Axis::run, 4) : 1;
#pragma unroll
  for (int slot = 0; slot < Axis::slots; slot += count) {
    if (!Axis::holds(slot)) continue;
    visit(slot, (Neighbours<float, count>&)vector.values[Axis::at(slot)]);
  }
}

}  // namespace detail

/// Loads a PerRow or a PerColumn, with no barrier.
template <class Tile, int size>
TILE_DEVICE Tile load(const SharedVector<size>& vector) {
  Tile tile(0);
  detail::for_each_run_in<Tile>(vector, [&](int slot, auto run) {
#pragma unroll
    for (const float element : run.elements) tile.slot(slot, slot) = element, ++slot;
  });
  return tile;
}

/// The reverse, with no barrier either.
template <class Tile, int size>
TILE_DEVICE void store(SharedVector<size>& vector, const Tile& tile) {
  detail::for_each_run_in<Tile>(vector, [&](int slot, auto& to) {
    auto run = to;
#pragma unroll
    for (float& element : run.elements) element = tile.slot(slot, slot), ++slot;
    to = run;
  });
}

/// Each warp stores its rows of an MmaTile as columns of `shared`, with no barrier.
template <class T, int rows, int columns, class Tile>
TILE_DEVICE void store_transposed(SharedTile<T, rows, columns>& shared, const Tile& tile) {
  static_assert(Tile::slab_rows == 2 && Tile::Columns::warps == 1 && is_half<T>,
                "this needs an MmaTile with 16 rows for each warp, and 16-bit elements");
  detail::check_same_size<Tile, Transposed<SharedTile<T, rows, columns>>>();
#pragma unroll
  for (int slab = 0; slab < Tile::Rows::slots / 2; ++slab) {
    const int row = (slab * Tile::Rows::warps + Tile::Rows::warp()) * 16;
#pragma unroll
    for (int column = 0; column < Tile::columns; column += 16) {
      const auto& panel = shared.panels[row / tile_depth];
      store_transposed_fragment(panel.fragment_address(Side::right, column, row % tile_depth),
                                rounded_fragment<T>(tile.slabs[slab], column));
    }
  }
}

/// Syncs the block before and after, so that the tile can be used at once. `column` is even.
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
  if constexpr (is_hopper) fence_async_proxy();
  sync_block();
}
template <class T, int rows, int columns, class Tile>
TILE_DEVICE void store(SharedTile<T, rows, columns>& shared, const Tile& tile) {
  detail::check_same_size<Tile, SharedTile<T, rows, columns>>();
  store(shared, tile, 0, 0);
}

}  // namespace tile
