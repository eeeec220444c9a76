// The tensor-core kernel for sm_80 and later: a ring filled by cp.async, and mma.sync.
#pragma once

#include "ops/matmul/cuda/parameters.cuh"
#include "tile/product/epilogue.cuh"
#include "tile/shared_tile.cuh"

namespace opkiln::matmul {

/// One thread's share of copying an input's tiles, in chunks of 8 contiguous elements. The rows of
/// a tile are `parts` runs, each `part_stride` rows of the input after the last.
template <class T, class Tile, int parts, int threads, int alignment>
class TileCopier {
 public:
  TILE_DEVICE TileCopier(const View& view, const int (&batch)[tiled_batch_axes], int first_row,
                         int rows, int depth)
      : stride_(Tile::k_major ? view.row_stride : view.column_stride),
        part_stride_(rows * view.row_stride),
        rows_left_(rows - first_row),
        depth_left_(depth),
        next_(view.row_at<T>(batch, first_row + own_row()) + own_k() * view.column_stride) {}

  /// Starts copying the next tile along k. Whatever lies outside the input becomes zero.
  TILE_DEVICE void copy_next(const Tile& to) {
    if (rows_left_ >= part_rows && depth_left_ >= tile::tile_depth) {
#pragma unroll
      for (int line = 0; line < Tile::rows; line += lines_together) copy_chunk<false>(to, line);
    } else {
#pragma unroll 1
      for (int line = 0; line < Tile::rows; line += lines_together) copy_chunk<true>(to, line);
    }
    next_ += Tile::k_major ? tile::tile_depth : tile::tile_depth * stride_;
    depth_left_ -= tile::tile_depth;
  }

 private:
  static constexpr int part_rows = Tile::rows / parts;
  static constexpr int lines_together = threads / 8;
  static_assert(part_rows % lines_together == 0 && lines_together % 8 == 0);

  static TILE_DEVICE int own_row() { return Tile::k_major ? threadIdx.x / 8 : threadIdx.x % 8 * 8; }
  static TILE_DEVICE int own_k() { return Tile::k_major ? threadIdx.x % 8 * 8 : threadIdx.x / 8; }

  template <bool at_edge>
  TILE_DEVICE void copy_chunk(const Tile& to, int line) const {
    const int part = line / part_rows;
    const int k = Tile::k_major ? 0 : line % tile::tile_depth;
    const int row = line % part_rows - k;
    const u32 address = to.chunk_address(own_row(), own_k()) + line * tile::line_bytes;
    const T* from =
        next_ + part * part_stride_ + (Tile::k_major ? row * stride_ : k * stride_ + row);
    int bytes = 16;
    if constexpr (at_edge) {
      const int rows = rows_left_ - row - own_row();
      const int depth = depth_left_ - k - own_k();
      const int elements = (Tile::k_major ? rows : depth) > 0 ? (Tile::k_major ? depth : rows) : 0;
      bytes = tile::max(tile::min(elements, 8), 0) * 2;
    }
    if constexpr (alignment < 16) {
      tile::copy_pieces_async<alignment>(address, from, bytes);
    } else if constexpr (at_edge) {
      tile::copy_async(address, from, bytes);
    } else {
      tile::copy_async(address, from);
    }
  }

  i64 stride_;
  i64 part_stride_;
  int rows_left_;
  int depth_left_;
  const T* next_;
};

/// `alignment` is that of the inputs' rows, in bytes.
template <class T, TileConfig config, int warps_m, int warps_n, int alignment, class E>
TILE_DEVICE void multiply_mma(const MmaParameters<E::view_count>& p) {
  using ATile = tile::SharedPanel<T, config.tile_m, config.a.k_major>;
  using BTile = tile::SharedPanel<T, config.tile_n, config.b.k_major>;
  constexpr int threads = warps_m * warps_n * tile::warp_size;
  constexpr int down = config.tile_m / warps_m / 16;
  constexpr int across = config.tile_n / warps_n / 16;
  constexpr int slices = tile::tile_depth / 16;
  struct Stage {
    ATile a;
    BTile b;
  };
  union Shared {
    Stage ring[config.stages];
    float sums[config.tile_m][sums_pitch(config.tile_n)];
  };
  static_assert(sizeof(Shared) == config.ring_or_sums_bytes());
  Shared& shared = tile::shared_memory<Shared>();

  const TileGrid::Place place = p.grid.locate(blockIdx.x);
  const TiledResult matrix{{place.batch[0], place.batch[1]}, p.grid.m, p.grid.n};
  const int first_row = place.tile_m * config.tile_m;
  const int first_column = place.tile_n * config.columns();
  const int warp_row = threadIdx.x / tile::warp_size / warps_n * down * 16;
  const int warp_column = threadIdx.x / tile::warp_size % warps_n * across * 16;
  TileCopier<T, ATile, 1, threads, alignment> a(p.a, place.batch, first_row, matrix.m, p.grid.k);
  TileCopier<T, BTile, E::accumulators, threads, alignment> b(p.b, place.batch, first_column,
                                                              matrix.n, p.grid.k);
  const int steps = tile::ceil_div(p.grid.k, tile::tile_depth);
  tile::wait_for_predecessor();
  tile::release_successor();

  const auto copy_step = [&](int step, int stage) {
    if (step < steps) {
      a.copy_next(shared.ring[stage].a);
      b.copy_next(shared.ring[stage].b);
    }
    tile::commit_copies();
  };
  // Two sets of fragments: the next slice loads while this one is multiplied.
  tile::Fragment left[2][down];
  tile::Fragment right[2][across];
  const auto load_slice = [&](int stage, int slice) {
#pragma unroll
    for (int i = 0; i < down; ++i) {
      left[slice % 2][i] =
          shared.ring[stage].a.fragment(tile::Side::left, warp_row + 16 * i, 16 * slice);
    }
#pragma unroll
    for (int j = 0; j < across; ++j) {
      right[slice % 2][j] =
          shared.ring[stage].b.fragment(tile::Side::right, warp_column + 16 * j, 16 * slice);
    }
  };

#pragma unroll 1
  for (int stage = 0; stage < config.stages; ++stage) copy_step(stage, stage);
  tile::wait_for_copies<config.stages - 1>();
  __syncthreads();
  load_slice(0, 0);

  float sums[down][across][8] = {};
  int stage = 0;
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
#pragma unroll
    for (int slice = 0; slice < slices; ++slice) {
      const int drained = stage;
      if (slice == slices - 1) {
        // Every warp has this stage's last fragments in registers, so it can be refilled.
        tile::wait_for_copies<config.stages - 2>();
        __syncthreads();
        stage = stage + 1 == config.stages ? 0 : stage + 1;
      }
      load_slice(stage, (slice + 1) % slices);
      if (slice == slices - 1) copy_step(step + config.stages, drained);
#pragma unroll
      for (int i = 0; i < down; ++i) {
#pragma unroll
        for (int j = 0; j < across; ++j) {
          tile::mma<T>(sums[i][j], left[slice % 2][i], right[slice % 2][j]);
        }
      }
    }
  }

  __syncthreads();
  const int lane = threadIdx.x % tile::warp_size;
#pragma unroll
  for (int i = 0; i < down; ++i) {
#pragma unroll
    for (int e = 0; e < across * 8; ++e) {
      shared.sums[warp_row + 16 * i + lane / 4 + e / 2 % 2 * 8]
                 [warp_column + e / 4 * 8 + lane % 4 * 2 + e % 2] = sums[i][e / 8][e % 8];
    }
  }
  __syncthreads();
  finish_sums<E, config.tile_m, config.tile_n, threads, false>(
      shared.sums[0], p.views, matrix, first_row, first_column, threadIdx.x);
}

}  // namespace opkiln::matmul
