// Reductions of a tile in registers along its rows or its columns. The whole block calls them
// together, and the order of combining is fixed.
#pragma once

#include "tile/exchange.cuh"

namespace tile {
namespace detail {

/// Reduces over the lanes that the axis is spread over.
template <class Axis, class Combine>
TILE_DEVICE float across_lanes(float value, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < Axis::lanes; distance *= 2) {
    value = combine(value, __shfl_xor_sync(all_lanes, value, distance * Axis::lane_stride));
  }
  return value;
}

/// Reduces `term(0)` to `term(count - 1)`, in four independent chains to hide latency.
template <int count, class Term, class Combine>
TILE_DEVICE float fold(Term term, Combine combine) {
  constexpr int chains = count >= 8 ? 4 : 1;
  float partial[chains];
#pragma unroll
  for (int i = 0; i < count; ++i) {
    partial[i % chains] = i < chains ? term(i) : combine(partial[i % chains], term(i));
  }
  if constexpr (chains == 1) {
    return partial[0];
  } else {
    return combine(combine(partial[0], partial[1]), combine(partial[2], partial[3]));
  }
}

/// Reduces the elements of a row that this thread holds.
template <class Tile, class Combine>
TILE_DEVICE float fold_row(const Tile& tile, int row, float identity, Combine combine) {
  static_assert(!is_per_row<Tile>, "a PerRow has no columns to reduce");
  const auto term = [&](int column) {
    return Tile::Columns::holds(column) ? tile.slot(row, column) : identity;
  };
  return fold<Tile::Columns::slots>(term, combine);
}

template <class Tile>
TILE_DEVICE float thread_max(const Tile& tile, int row, float least) {
  return fmaxf(least, fold_row(tile, row, least, [](float a, float b) { return fmaxf(a, b); }));
}

/// Compares two 16-bit elements at a time, without widening them.
template <class T, class Tile>
  requires(sizeof(T) == 2 && has_pairs<Tile>)
TILE_DEVICE float thread_max(const Packed<T, Tile>& tile, int row, float least) {
  constexpr int run = Tile::Columns::run;
  const u32 none = is_same<T, bfloat16> ? 0xff80ff80U : 0xfc00fc00U;  // Two -inf.
  Vector<T, 2> pair{none};
#pragma unroll
  for (int column = 0; column < Tile::Columns::slots; column += 2) {
    const u32 word =
        !Tile::Columns::holds(column) ? none : tile.runs[row][column / run].words[column % run / 2];
    if constexpr (is_same<T, bfloat16>) {
      asm("max.bf16x2 %0, %0, %1;" : "+r"(pair.words[0]) : "r"(word));
    } else {
      asm("max.f16x2 %0, %0, %1;" : "+r"(pair.words[0]) : "r"(word));
    }
  }
  return fmaxf(fmaxf(least, pair[0]), pair[1]);
}

/// One redux instruction instead of five shuffles. No value may be NaN.
TILE_DEVICE float warp_max(float value) {
  // Flipping the magnitude of a negative float makes it sort as an integer does.
  const auto flip = [](int bits) { return bits ^ ((bits >> 31) & 0x7fffffff); };
  int key = flip(__float_as_int(value));
  asm volatile("redux.sync.max.s32 %0, %0, 0xffffffff;" : "+r"(key));
  return __int_as_float(flip(key));
}

}  // namespace detail

/// Reduces each row within each warp, with no barrier. gather_parts() combines the warps' results.
template <class Tile, class Combine>
TILE_DEVICE auto reduce_parts(const Tile& tile, float identity, Combine combine) {
  typename Tile::PerRow result;
#pragma unroll
  for (int row = 0; row < Tile::Rows::slots; ++row) {
    result.slot(row, 0) = detail::across_lanes<typename Tile::Columns>(
        detail::fold_row(tile, row, identity, combine), combine);
  }
  return result;
}

/// Sums each row within each warp. A single chain takes the fewest registers while terms are made.
template <class Tile>
TILE_DEVICE auto part_sum(const Tile& tile) {
  static_assert(!detail::is_per_row<Tile>, "a PerRow has no columns to reduce");
  using Columns = typename Tile::Columns;
  typename Tile::PerRow result;
#pragma unroll
  for (int row = 0; row < Tile::Rows::slots; ++row) {
    float sum = Columns::holds(0) ? tile.slot(row, 0) : 0;
#pragma unroll
    for (int column = 1; column < Columns::slots; ++column) {
      if (Columns::holds(column)) sum += tile.slot(row, column);
    }
    result.slot(row, 0) =
        detail::across_lanes<Columns>(sum, [](float a, float b) { return a + b; });
  }
  return result;
}

/// Each row's maximum within each warp. It is at least `least`, and never NaN.
template <class Tile>
TILE_DEVICE auto part_max(const Tile& tile, float least = -infinity) {
  using Columns = typename Tile::Columns;
  typename Tile::PerRow result;
#pragma unroll
  for (int row = 0; row < Tile::Rows::slots; ++row) {
    const float own = detail::thread_max(tile, row, least);
    if constexpr (Columns::lanes > 1 && Columns::row_lanes == warp_size) {
      result.slot(row, 0) = detail::warp_max(own);
    } else {
      result.slot(row, 0) =
          detail::across_lanes<Columns>(own, [](float a, float b) { return fmaxf(a, b); });
    }
  }
  return result;
}

/// One value for each row. `combine` is associative and commutative, with this identity.
template <class Tile, class Combine>
TILE_DEVICE auto reduce_rows(const Tile& tile, float identity, Combine combine) {
  using Rows = typename Tile::Rows;
  using Columns = typename Tile::Columns;
  static_assert(!detail::is_per_row<Tile>, "a PerRow has no columns to reduce");
  if constexpr (Columns::blocks > 1) {
    return reduce_parts(gather_parts<Tile>(reduce_parts(tile, identity, combine)), identity,
                        combine);
  } else if constexpr (Columns::warps > 1) {
    // Within a block, each thread reads every warp's partial result, which beats more shuffles. The
    // first barrier protects the previous use of `parts`; placed this early, its latency is hidden.
    alignas(16) __shared__ float parts[Rows::slots][Columns::lines][Columns::warps];
    sync_block();
    auto result = reduce_parts(tile, identity, combine);
#pragma unroll
    for (int row = 0; row < Rows::slots; ++row) {
      parts[row][Columns::line()][Columns::warp()] = result.slot(row, 0);
    }
    sync_block();
#pragma unroll
    for (int row = 0; row < Rows::slots; ++row) {
      const auto part = [&](int warp) { return parts[row][Columns::line()][warp]; };
      result.slot(row, 0) = detail::fold<Columns::warps>(part, combine);
    }
    return result;
  } else {
    return reduce_parts(tile, identity, combine);
  }
}

/// One value for each column.
template <class Tile, class Combine>
TILE_DEVICE auto reduce_columns(const Tile& tile, float identity, Combine combine) {
  using Rows = typename Tile::Rows;
  using Columns = typename Tile::Columns;
  static_assert(!detail::is_per_column<Tile>, "a PerColumn has no rows to reduce");
  static_assert(!detail::is_per_row<Tile>, "reduce the columns of a whole tile");
  typename Tile::PerColumn result;
#pragma unroll
  for (int column = 0; column < Columns::slots; ++column) {
    const auto term = [&](int row) { return Rows::holds(row) ? tile.slot(row, column) : identity; };
    result.slot(0, column) =
        detail::across_lanes<Rows>(detail::fold<Rows::slots>(term, combine), combine);
  }
  if constexpr (Rows::warps > 1) {
    detail::across_warps<Rows, Columns::slots>([&](int column) { return result.slot(0, column); },
                                               [&](int column, auto of) {
                                                 result.slot(0, column) =
                                                     detail::fold<Rows::warps>(of, combine);
                                               });
  }
  return result;
}

template <class Tile, int count>
struct Several {
  Tile of[count];
};

/// The products of a tile with one or more vectors, in float32 and with at most one barrier. Each
/// PerColumn gives a PerRow, and each PerRow a PerColumn.
template <class Tile, class First, class... Others>
TILE_DEVICE auto dots(const Tile& tile, const First& first, const Others&... others) {
  constexpr bool along_rows = detail::is_per_column<First>;
  using Summed = Conditional<along_rows, typename Tile::Columns, typename Tile::Rows>;
  using Kept = Conditional<along_rows, typename Tile::Rows, typename Tile::Columns>;
  using Result = Conditional<along_rows, typename Tile::PerRow, typename Tile::PerColumn>;
  static_assert(detail::is_full<Tile> && !detail::is_full<First> && Summed::blocks == 1,
                "dots() takes a whole tile of one block, and then its PerRows or its PerColumns");
  constexpr int count = 1 + sizeof...(Others);
  constexpr int values = count * Kept::slots;
  const First vectors[] = {first, others...};
  const auto add = [](float a, float b) { return a + b; };
  detail::Neighbours<float, 4> sums[ceil_div(values, 4)] = {};
#pragma unroll
  for (int i = 0; i < values; ++i) {
    float sum = 0;
#pragma unroll
    for (int j = 0; j < Summed::slots; ++j) {
      const int k = i % Kept::slots;
      const float element = along_rows ? tile.slot(k, j) : tile.slot(j, k);
      if (Summed::holds(j)) sum = fmaf(element, vectors[i / Kept::slots].slot(j, j), sum);
    }
    sums[i / 4].elements[i % 4] = detail::across_lanes<Summed>(sum, add);
  }
  if constexpr (Summed::warps > 1) {
    __shared__ detail::Neighbours<float, 4> buffers[2][ceil_div(values, 4)][Summed::warps]
                                                   [Summed::lines];
    auto& buffer = buffers[detail::take_turn<1>() % 2];
#pragma unroll
    for (int i = 0; i < ceil_div(values, 4); ++i) {
      if (Summed::lane() == 0) buffer[i][Summed::warp()][Summed::line()] = sums[i];
    }
    sync_block();
#pragma unroll
    for (int i = 0; i < ceil_div(values, 4); ++i) {
      sums[i] = buffer[i][0][Summed::line()];
#pragma unroll
      for (int warp = 1; warp < Summed::warps; ++warp) {
        const auto part = buffer[i][warp][Summed::line()];
#pragma unroll
        for (int e = 0; e < 4; ++e) sums[i].elements[e] += part.elements[e];
      }
    }
  }
  Several<Result, count> results;
#pragma unroll
  for (int i = 0; i < values; ++i) {
    const int k = i % Kept::slots;
    results.of[i / Kept::slots].slot(k, k) = sums[i / 4].elements[i % 4];
  }
  return results;
}

#define TILE_REDUCTIONS(name, identity, combined)                                     \
  template <class Tile>                                                               \
  TILE_DEVICE auto row_##name(const Tile& tile) {                                     \
    return reduce_rows(tile, identity, [](float a, float b) { return combined; });    \
  }                                                                                   \
  template <class Tile>                                                               \
  TILE_DEVICE auto column_##name(const Tile& tile) {                                  \
    return reduce_columns(tile, identity, [](float a, float b) { return combined; }); \
  }
TILE_REDUCTIONS(sum, 0, a + b)
TILE_REDUCTIONS(max, -infinity, fmaxf(a, b))
TILE_REDUCTIONS(min, infinity, fminf(a, b))
#undef TILE_REDUCTIONS

}  // namespace tile
