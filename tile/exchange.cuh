// How values pass between the warps of a block, and between the blocks of a cluster.
#pragma once

#include "tile/message.cuh"
#include "tile/packed_tile.cuh"

namespace tile {
namespace detail {

/// Neighbours in a row that move to or from shared memory together.
template <class T, int count>
struct alignas(count * sizeof(T)) Neighbours {
  T elements[count];
};

/// Static shared scratch. All callers with the same `count` share it, so sync before writing it.
template <int count>
TILE_DEVICE float* scratch_floats() {
  alignas(16) __shared__ float floats[count];
  return floats;
}

/// Each thread gives `own(i)` for each i below `count`. Then `visit(i, of)` is called in order of
/// i, where `of(warp)` is that warp's value for this thread's line (see layouts.cuh).
template <class Axis, int count, class Own, class Visit>
TILE_DEVICE void across_warps(Own own, Visit visit) {
  // Many values take several passes, since static shared memory is scarce.
  constexpr int most_floats = 2048;
  constexpr int pass = min(count, most_floats / (Axis::warps * Axis::lines));
  float* const scratch = scratch_floats<Axis::warps * pass * Axis::lines>();
  const auto at = [&](int warp, int i) -> float& {
    return scratch[(warp * pass + i) * Axis::lines + Axis::line()];
  };
#pragma unroll
  for (int first = 0; first < count; first += pass) {
    sync_block();
#pragma unroll
    for (int i = 0; i < pass; ++i) {
      if (first + i < count) at(Axis::warp(), i) = own(first + i);
    }
    sync_block();
#pragma unroll
    for (int i = 0; i < pass; ++i) {
      if (first + i < count) visit(first + i, [&](int warp) { return at(warp, i); });
    }
  }
}

// Exchanges are double-buffered, and so need no barrier before a write: a warp writes for turn t +
// 2 only after it has every warp's message of turn t + 1, by when all have read turn t.
//
// The turns are counted in PTX registers that the kernel's entry declares, since C++ has no
// variable that every function sees and each thread owns. Outside loops, ptxas turns them into
// constants.

TILE_DEVICE Barrier& cluster_barrier(u32 turn) {
  __shared__ Barrier barriers[2];
  return barriers[turn % 2];
}

/// Every thread calls it at the start of the kernel. In a cluster, cluster_wait() must follow.
TILE_DEVICE void start_exchanges() {
  asm volatile(
      ".reg .u32 tile_block_turn, tile_cluster_turn;\n"
      "mov.u32 tile_block_turn, 0; mov.u32 tile_cluster_turn, 0;");
  if constexpr (cluster_blocks > 1) {
    if (threadIdx.x == 0) {
      cluster_barrier(0).initialize(1);
      cluster_barrier(1).initialize(1);
      fence_barrier_init();
    }
    cluster_arrive_relaxed();
  }
}

template <int blocks>
TILE_DEVICE u32 take_turn() {
  u32 turn;
  if constexpr (blocks == 1) {
    asm volatile("mov.u32 %0, tile_block_turn; add.u32 tile_block_turn, %0, 1;" : "=r"(turn));
  } else {
    asm volatile("mov.u32 %0, tile_cluster_turn; add.u32 tile_cluster_turn, %0, 1;" : "=r"(turn));
  }
  return turn;
}

/// All-gathers the messages of the warps that share a row. The result is [row slot][line][part].
template <class Columns, int rows, int count>
TILE_DEVICE const auto& exchange(const Message<count> (&own)[rows]) {
  __shared__ Message<count> buffers[2][rows][Columns::lines][Columns::blocks * Columns::warps];
  const u32 turn = take_turn<Columns::blocks>();
  auto& buffer = buffers[turn % 2];
  if constexpr (Columns::blocks == 1) {
#pragma unroll
    for (int row = 0; row < rows; ++row) {
      if (Columns::lane() == 0) buffer[row][Columns::line()][Columns::warp()] = own[row];
    }
    sync_block();
  } else {
    Barrier& barrier = cluster_barrier(turn);
    // Unlike block_rank(), cluster_rank() is read at its use, so it holds no register earlier.
    const int part = cluster_rank() * Columns::warps + Columns::warp();
    if (threadIdx.x == 0) barrier.arrive_expecting(sizeof(buffer));
#pragma unroll
    for (int row = 0; row < rows; ++row) {
      if (lane_index() >= Columns::blocks) continue;
      own[row].send(buffer[row][Columns::line()][part], barrier, lane_index());
    }
    // Each block waits here for all its incoming messages, so no barrier is needed before exit.
    barrier.wait(turn / 2 % 2);
  }
  return buffer;
}

template <class Tile>
struct TilePair {
  Tile first;
  Tile second;
};

}  // namespace detail

/// The number of parts in a row of `Tile`. A part is the columns of a row that one warp holds.
template <class Tile>
inline constexpr int parts_of = Tile::Columns::warps * Tile::Columns::blocks;

/// All-gathers one or two PerRow of per-part values, each into a tile with a column for each part.
/// It costs one barrier, and reducing those tiles needs no more.
template <class Tile, class... PerRow>
TILE_DEVICE auto gather_parts(const PerRow&... values) {
  constexpr int count = sizeof...(PerRow);
  static_assert((count == 1 || count == 2) && (is_same<PerRow, typename Tile::PerRow> && ...),
                "gather_parts<Tile>() takes one or two of Tile::PerRow");
  using Columns = typename Tile::Columns;
  using Parts = Registers<typename Tile::Rows, detail::PartColumns<Columns>>;
  detail::Message<count> own[Tile::Rows::slots];
#pragma unroll
  for (int row = 0; row < Tile::Rows::slots; ++row) own[row] = {{values.slot(row, 0)...}};
  Parts parts[count];
  const auto take = [&](auto message) {
    Parts::for_each_slot([&](int row, int column) {
      const detail::Message<count> taken = message(row, column);
#pragma unroll
      for (int i = 0; i < count; ++i) parts[i].slot(row, column) = taken.values[i];
    });
  };
  if constexpr (parts_of<Tile> == 1) {
    take([&](int row, int) { return own[row]; });
  } else {
    const auto& all = detail::exchange<Columns>(own);
    take([&](int row, int column) {
      const int part = Parts::Columns::holds(column) ? Parts::Columns::at(column) : 0;
      return all[row][Columns::line()][part];
    });
  }
  if constexpr (count == 1) {
    return parts[0];
  } else {
    return detail::TilePair<Parts>{parts[0], parts[1]};
  }
}

}  // namespace tile
