// Rows too long to hold. Each block streams one segment of them, and each stage is a launch, which
// leaves the totals of its segments in the workspace for the later ones.
#pragma once

#include "ops/rowwise/cuda/tile.cuh"

namespace opkiln::rowwise {

/// A team's totals for one segment. They lie with no gaps, since reading a sector that was written
/// only in part waits for DRAM.
template <class Fold, class Tile>
TILE_DEVICE auto* partials(const auto& p, const Tile& own, i64 segment) {
  using Value = typename Fold::Value;
  struct alignas(tile::min<int>(Tile::split.rows * sizeof(Value), 16)) Totals {
    Value of[Tile::split.rows];
  };
  i64* const first = p.partials + Fold::index * p.segments * p.items * Tile::split.rows;
  return reinterpret_cast<Totals*>(first) + (segment * p.items + own.item);
}

template <class Fold, class Tile>
TILE_DEVICE void add_segment(const auto& p, Tile& own, int segment) {
  const auto partial = *partials<Fold>(p, own, segment);
#pragma unroll
  for (int r = 0; r < Tile::split.rows; ++r) {
    Fold::in(own.totals[r]) = Fold::combine(Fold::in(own.totals[r]), partial.of[r]);
  }
}

/// Gives the team the totals of the first `count` segments.
template <class Tile, class... Folds>
TILE_DEVICE void gather(const auto& p, Tile& own, tile::TypeList<Folds...> folds, int count) {
  if constexpr (sizeof...(Folds) > 0) {
#pragma unroll 4
    for (int segment = own.place.member(); segment < count; segment += Tile::split.members) {
      (add_segment<Folds>(p, own, segment), ...);
    }
    reduce<Tile::split>(folds, own.totals);
  }
}

template <class Tile, class... Folds>
TILE_DEVICE void leave(const auto& p, Tile& own, tile::TypeList<Folds...> folds, int segment) {
  reduce<Tile::split>(folds, own.totals);
  if (own.place.member() != 0 || own.place.rows == 0) return;
#pragma unroll
  for (int r = 0; r < Tile::split.rows; ++r) {
    ((partials<Folds>(p, own, segment)->of[r] = Folds::in(own.totals[r])), ...);
  }
}

/// Takes up what the stages before `stage` left. A scan starts from the segments before this one.
template <int stage, class Tile>
TILE_DEVICE void resume(const auto& p, Tile& own, int segment) {
  if constexpr (stage > 0) {
    resume<stage - 1>(p, own, segment);
    gather(p, own, typename Tile::template Reductions<stage - 1>(), p.segments);
    gather(p, own, typename Tile::template Scans<stage - 1>(), segment);
  }
  own.template begin<stage>(p);
  own.template reset_totals<stage>();
}

/// A bit for each stage before `stage` that has a scan.
template <class Tile, int stage>
TILE_DEVICE constexpr u32 scanning_stages() {
  if constexpr (stage == 0) {
    return 0;
  } else {
    constexpr bool scans =
        !tile::is_same<typename Tile::template Scans<stage - 1>, tile::TypeList<>>;
    return scanning_stages<Tile, stage - 1>() | (scans ? 1U << (stage - 1) : 0);
  }
}

/// Runs the scans of the stages before `stage` over the tile, since later ones use their elements.
template <int stage, class Tile>
TILE_DEVICE void scan_again(const auto& p, Tile& own) {
  if constexpr (stage > 0) {
    scan_again<stage - 1>(p, own);
    if constexpr (scanning_stages<Tile, stage>() >> (stage - 1) != 0) {
      own.template sweep<stage - 1>(p);
      scan<Tile::split>(typename Tile::template Scans<stage - 1>(), own.running, own.totals);
    }
  }
}

/// Calls `action(tile)` for each group of rows that this block has. Every block has one.
template <class Tile>
TILE_DEVICE void for_each_group(const auto& p, auto action) {
  using Index = decltype(p.items);
#pragma unroll 1
  for (Index group = blockIdx.x; group * Tile::split.lanes < p.items; group += gridDim.x) {
    Tile own(p, group);
    action(own);
    if (sizeof(Index) == 4) return;  // The grid has a block for each group.
    __syncthreads();
  }
}

template <class Tile, int stage>
TILE_DEVICE void run_segments(const auto& p) {
  constexpr u32 scanning = scanning_stages<Tile, stage>();
  using Reductions = typename Tile::template Reductions<stage>;
  using Scans = typename Tile::template Scans<stage>;
  for_each_group<Tile>(p, [&](Tile& own) {
    const i64 begin = blockIdx.y * p.segment_columns;
    const i64 end = tile::min(begin + p.segment_columns, p.n);
    const auto move_to = [&](i64 first) {
      own.place.first_column = first;
      own.place.columns = tile::min<i64>(end - first, Tile::split.tile_columns);
    };
    // Prefetch to L2 before the PDL wait, which then hides the DRAM latency.
    move_to(begin);
    own.template prefetch<1U << stage>(p);
    tile::wait_for_predecessor();
    tile::release_successor();
    resume<stage>(p, own, blockIdx.y);
#pragma unroll 1
    for (i64 first = begin; first < end; first += Tile::split.tile_columns) {
      move_to(first);
      own.template load<scanning | 1U << stage>(p);
      scan_again<stage>(p, own);
      own.template sweep<stage>(p);
      own.add_chunks(Reductions(), false);
      own.add_chunks(Scans(), false);
      if constexpr (scanning != 0) __syncthreads();  // The next tile reuses the shared memory.
    }
    leave(p, own, Reductions(), blockIdx.y);
    leave(p, own, Scans(), blockIdx.y);
  });
}

/// The results that are constant along the row. They come last, as one may replace an input.
template <class Tile>
TILE_DEVICE void finish_rows(const auto& p) {
  for_each_group<Tile>(p, [&](Tile& own) {
    tile::wait_for_predecessor();
    tile::release_successor();
    resume<Tile::last_stage>(p, own, 0);
    own.store_row_results(p);
  });
}

}  // namespace opkiln::rowwise
