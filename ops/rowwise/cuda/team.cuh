// Reductions and scans across the threads of a team. The whole block calls them together.
//
// A reduction takes a block's chunks in the order of tile/tree_sum.cuh, so any power-of-two number
// of members gives the same bits. The blocks of a cluster then combine from left to right.
#pragma once

#include "ops/rowwise/cuda/parameters.cuh"
#include "tile/message.cuh"
#include "tile/scalar.cuh"
#include "tile/tree_sum.cuh"

namespace opkiln::rowwise {

using tile::Scalar;

/// The steps of one fold, which barriers separate. Each fold has shared memory of its own, so that
/// those of a stage share the barriers.
template <class Fold, Split split>
struct Exchange {
  using Value = typename Fold::Value;
  static constexpr int warps = split.warps();
  static constexpr int warp_span = tile::min(split.span(), tile::warp_size);

  template <int count, int use>
  static TILE_DEVICE Value* shared() {
    __shared__ Value values[count];
    return values;
  }
  static TILE_DEVICE Value* terms(int row) {
    return shared<split.rows * split.threads(), 0>() + row * split.threads();
  }
  /// The totals of each warp of this thread's team, `split.lanes` apart.
  static TILE_DEVICE Value* warp_totals(int chunk, int row) {
    constexpr int each = warps * split.lanes;
    return shared<split.chunks * split.rows * split.spans * each, 1>() +
           ((chunk * split.rows + row) * split.spans + threadIdx.x / split.span()) * each +
           threadIdx.x % split.lanes;
  }
  static TILE_DEVICE Value* block_totals() { return shared<split.blocks, 2>(); }
  /// Counts the totals that have reached this block. It is used only once.
  static TILE_DEVICE tile::Barrier& arrivals() {
    __shared__ tile::Barrier barrier;
    return barrier;
  }

  /// One thread calls it, before the cluster first synchronises.
  static TILE_DEVICE void expect_totals() {
    arrivals().initialize(1);
    arrivals().arrive_expecting(split.blocks * sizeof(Value));
  }
  /// Gives this block's total to every block of the cluster.
  static TILE_DEVICE void relay(Value total) {
    if (threadIdx.x >= split.blocks) return;
    if constexpr (split.blocks == 1) {
      *block_totals() = total;
    } else {
      using Message = tile::detail::Message<sizeof(Value) / 4>;
      tile::bit_cast<Message>(total).send(
          reinterpret_cast<Message&>(block_totals()[tile::cluster_rank()]), arrivals(),
          threadIdx.x);
    }
  }
  /// Of the cluster's first `count` blocks.
  static TILE_DEVICE Value relayed(int count) {
    if constexpr (split.blocks > 1) arrivals().wait(0);
    Value total = count > 0 ? block_totals()[0] : Fold::identity();
#pragma unroll
    for (int block = 1; block < split.blocks; ++block) {
      if (block < count) total = Fold::combine(total, block_totals()[block]);
    }
    return total;
  }

  static TILE_DEVICE void post(auto& totals) {
#pragma unroll
    for (int r = 0; r < split.rows; ++r) terms(r)[threadIdx.x] = Fold::in(totals[r]);
  }

  static TILE_DEVICE void reduce_block(auto& totals) {
    if (split.relays() && threadIdx.x >= tile::warp_size) return;
#pragma unroll
    for (int r = 0; r < split.rows; ++r) {
      Value& total = Fold::in(totals[r]);
      if constexpr (warps > 1) {
        const int first = threadIdx.x / split.span() * split.span() + tile::lane_index();
        Value column[warps];
#pragma unroll
        for (int w = 0; w < warps; ++w) column[w] = terms(r)[first + w * tile::warp_size];
        total = tile::tree_reduce(column, Fold());
      }
#pragma unroll
      for (int half = warp_span / 2; half >= split.lanes; half /= 2) {
        total = Fold::combine(total, __shfl_xor_sync(tile::all_lanes, total, half));
      }
      if constexpr (split.relays()) relay(total);
    }
  }

  /// Turns each chunk's total into that of the chunks before it in its warp.
  static TILE_DEVICE void scan_warps(auto& running) {
    const int lane = threadIdx.x % warp_span;
#pragma unroll
    for (int c = 0; c < split.chunks; ++c) {
#pragma unroll
      for (int r = 0; r < split.rows; ++r) {
        Value total = Fold::in(running[c][r]);
#pragma unroll
        for (int step = split.lanes; step < warp_span; step *= 2) {
          const Value before = __shfl_up_sync(tile::all_lanes, total, step);
          if (lane >= step) total = Fold::combine(before, total);
        }
        if (lane >= warp_span - split.lanes) {
          warp_totals(c, r)[threadIdx.x % split.span() / tile::warp_size * split.lanes] = total;
        }
        const Value before = __shfl_up_sync(tile::all_lanes, total, split.lanes % tile::warp_size);
        Fold::in(running[c][r]) = lane >= split.lanes ? before : Fold::identity();
      }
    }
  }

  /// Adds what lies before each warp's chunks. `totals` starts as what lies before the tile, and
  /// takes in the tile.
  static TILE_DEVICE void scan_block(auto& running, auto& totals) {
    const int warp = threadIdx.x % split.span() / tile::warp_size;
#pragma unroll
    for (int r = 0; r < split.rows; ++r) {
      Value& total = Fold::in(totals[r]);
#pragma unroll
      for (int c = 0; c < split.chunks; ++c) {
        Value before = total;
#pragma unroll
        for (int w = 0; w < warps; ++w) {
          if (w == warp) before = total;
          total = Fold::combine(total, warp_totals(c, r)[w * split.lanes]);
        }
        Fold::in(running[c][r]) = Fold::combine(before, Fold::in(running[c][r]));
      }
      if constexpr (split.blocks > 1) relay(total);
    }
  }

  static TILE_DEVICE void scan_cluster(auto& running) {
    const Value before = relayed(blockIdx.x % split.blocks);
#pragma unroll
    for (int c = 0; c < split.chunks; ++c) {
      Fold::in(running[c][0]) = Fold::combine(before, Fold::in(running[c][0]));
    }
  }
};

template <Split split, class... Folds>
TILE_DEVICE void expect_totals(tile::TypeList<Folds...>) {
  (Exchange<Folds, split>::expect_totals(), ...);
}

/// `totals[row]` has a term from each member, and gets the team's total.
template <Split split, class... Folds>
TILE_DEVICE void reduce(tile::TypeList<Folds...>, auto& totals) {
  if constexpr (sizeof...(Folds) > 0) {
    if constexpr (split.warps() > 1) {
      (Exchange<Folds, split>::post(totals), ...);
      __syncthreads();
    }
    (Exchange<Folds, split>::reduce_block(totals), ...);
    if constexpr (split.relays()) {
      if constexpr (split.blocks == 1) __syncthreads();
      ((Folds::in(totals[0]) = Exchange<Folds, split>::relayed(split.blocks)), ...);
    }
  }
}

/// `running[chunk][row]` has each chunk's total, and gets that of all before the chunk.
template <Split split, class... Folds>
TILE_DEVICE void scan(tile::TypeList<Folds...>, auto& running, auto& totals) {
  if constexpr (sizeof...(Folds) > 0) {
    (Exchange<Folds, split>::scan_warps(running), ...);
    split.warps() > 1 ? __syncthreads() : __syncwarp();
    (Exchange<Folds, split>::scan_block(running, totals), ...);
    if constexpr (split.blocks > 1) (Exchange<Folds, split>::scan_cluster(running), ...);
  }
}

}  // namespace opkiln::rowwise
