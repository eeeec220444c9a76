// The portable main loop, for sm_80 and later: a ring filled by cp.async, and mma.sync. Its
// parameter is the weight's decoder.
//
// b is on mma's 16-row side, as packed codes are laid out for it. A block's warps share a tile by
// rows of a, by rows of b and by k. Those that split k add up their sums in shared memory, in
// order.
#pragma once

#include "tile/product/mma_copiers.cuh"

namespace tile::gemm::portable {

/// Where a warp's part of the tile and of each stage starts.
template <MmaConfig config>
struct WarpPlace {
  static constexpr int a_fragments = config.tile_m / config.warps_m / 16;
  static constexpr int b_fragments = config.tile_n / config.warps_n / 16;

  static TILE_DEVICE u32 warp() { return threadIdx.x / warp_size; }
  static TILE_DEVICE u32 a_row() {
    return warp() / config.warps_n % config.warps_m * 16 * a_fragments;
  }
  static TILE_DEVICE u32 b_row() { return warp() % config.warps_n * 16 * b_fragments; }
  static TILE_DEVICE u32 k_part() {
    return warp() / (config.warps_n * config.warps_m) % config.warps_k;
  }
  static TILE_DEVICE u32 k() { return k_part() * config.span; }
};

/// The decoder for 16-bit inputs. Others derive from it, and replace what differs.
template <class T, MmaConfig config_>
class DenseDecoder {
 public:
  static constexpr MmaConfig config = config_;
  using Warp = WarpPlace<config>;
  using ATile = StageTile<T, config.tile_m, config.depth(), config.a.k_major>;
  using BTile = StageTile<T, config.tile_n, config.depth(), config.b.k_major>;
  using Sums = float[Warp::b_fragments][Warp::a_fragments][8];
  /// A warp multiplies its span of a stage in an even number of slices.
  static constexpr int slices = config.span / 16;

  /// All that `multiply` needs of the ring for one slice.
  struct Operands {
    Fragment a[Warp::a_fragments];
    Fragment b[Warp::b_fragments];
  };
  /// The decoder's own shared memory.
  struct Shared {};

  TILE_DEVICE DenseDecoder(const auto& /*parameters*/, const BlockTile&, auto /*source*/, Shared&) {
  }

  /// These start copying what a step needs beside its two tiles. Steps run on past the end of k.
  TILE_DEVICE void copy_a_scales(int /*step*/, int /*stage*/) {}
  TILE_DEVICE void copy_b_scales(int /*step*/, int /*stage*/) {}
  /// Runs when this thread's copies for a step have landed, before the others see them.
  TILE_DEVICE void prepare(int /*step*/, int /*stage*/) {}

  /// `tiles` is the ring's first stage, and the step's own is `stage`.
  TILE_DEVICE void load(Operands& to, const auto& tiles, int /*step*/, int stage, int slice) {
    load_fragments(to.b, tiles.b, Side::left, stage * sizeof(tiles), 16 * slice);
    load_fragments(to.a, tiles.a, Side::right, stage * sizeof(tiles), 16 * slice);
  }
  TILE_DEVICE void multiply(Sums& sums, const Operands& operands, int /*step*/, int /*slice*/) {
#pragma unroll
    for (int i = 0; i < Warp::b_fragments; ++i) {
#pragma unroll
      for (int j = 0; j < Warp::a_fragments; ++j) mma<T>(sums[i][j], operands.b[i], operands.a[j]);
    }
  }
  TILE_DEVICE void finish(Sums&) {}
  /// The row of a, among 8, that a column of mma's result stands for.
  static TILE_DEVICE u32 a_row_of(u32 column) { return column; }

 protected:
  DenseDecoder() = default;

  /// The warp's fragments at `k` of its span, from the stage `offset` bytes after that of `tile`.
  template <int count, class Tile>
  static TILE_DEVICE void load_fragments(Fragment (&to)[count], const Tile& tile, Side side,
                                         u32 offset, int k) {
    const u32 row = side == Side::left ? Warp::b_row() : Warp::a_row();
    const u32 first = tile.fragment_address(side, row, Warp::k()) + offset;
#pragma unroll
    for (int i = 0; i < count; ++i) {
      to[i] = load_fragment<!Tile::k_major>(Tile::moved(first, 16 * i, k));
    }
  }
};

/// Takes the sums of all warps through the epilogue, by way of `staged`.
template <class Decoder, class E>
TILE_DEVICE void finish_tile(const typename Decoder::Sums& sums, float* staged, const View* views,
                             const BlockTile& own) {
  constexpr MmaConfig config = Decoder::config;
  constexpr int pitch = sums_pitch(config.tile_n);
  constexpr int part_floats = config.tile_m * pitch;
  using Warp = WarpPlace<config>;
  const u32 thread = fresh_thread_index();
  const u32 lane = thread % warp_size;
  float* const first =
      staged + Warp::k_part() * part_floats + Warp::a_row() * pitch + Warp::b_row() + lane / 4;
#pragma unroll
  for (int i = 0; i < Warp::b_fragments; ++i) {
#pragma unroll
    for (int e = 0; e < Warp::a_fragments * 8; ++e) {
      const u32 row = e / 4 * 8 + Decoder::a_row_of(lane % 4 * 2 + e % 2);
      first[row * pitch + 16 * i + e / 2 % 2 * 8] = sums[i][e / 8][e % 8];
    }
  }
  __syncthreads();
  if constexpr (config.warps_k > 1) {
    const int floats = min(own.matrix.m - own.first_row, config.tile_m) * pitch;
#pragma unroll 1
    for (int i = 4 * thread; i < floats; i += 4 * config.threads()) {
      float4* const parts = reinterpret_cast<float4*>(staged + i);
      float4 total = parts[0];
#pragma unroll
      for (int part = 1; part < config.warps_k; ++part) {
        const float4 next = parts[part * part_floats / 4];
        total = {total.x + next.x, total.y + next.y, total.z + next.z, total.w + next.w};
      }
      parts[0] = total;
    }
    __syncthreads();
  }
  finish_sums<E, config.tile_m, config.tile_n, config.threads(), false>(
      staged, views, own.matrix, own.first_row, own.first_column, thread);
}

/// By a whole block, with all of its shared memory. It includes the PDL wait.
template <class Decoder, class E, class Source = InOrder>
TILE_DEVICE void multiply_tile(const MmaParameters<E::view_count>& p, const BlockTile& own,
                               Source source = {}) {
  constexpr MmaConfig config = Decoder::config;
  constexpr int threads = config.threads();
  constexpr int slices = Decoder::slices;
  using ATile = typename Decoder::ATile;
  using BTile = typename Decoder::BTile;
  struct Stage {
    ATile a;
    BTile b;
  };
  using Ring = Stage[config.stages];
  static_assert(sizeof(Stage) == config.stage_bytes() && slices % 2 == 0);
  static_assert(sizeof(Ring) + sizeof(typename Decoder::Shared) / 4 * 4 <= config.shared_bytes());
  Ring& ring = shared_memory<Ring>();

  TileCopier<ATile, config, Side::right, Source> a(ring[0].a, p.a.values, own.matrix,
                                                   {own.first_row, own.matrix.m}, p.grid.k, source);
  TileCopier<BTile, config, Side::left> b(ring[0].b, p.b.values, own.matrix,
                                          {own.first_column, own.matrix.n}, p.grid.k);
  Decoder decoder(p, own, source, *reinterpret_cast<typename Decoder::Shared*>(&ring + 1));
  const int steps = ceil_div<u32>(p.grid.k, config.depth());
  const auto copy_step = [&](int step, int stage, bool of_a = true, bool of_b = true) {
    if (of_b) {
      decoder.copy_b_scales(step, stage);
      b.copy_next(stage * sizeof(Stage));
    }
    if (of_a) {
      decoder.copy_a_scales(step, stage);
      a.copy_next(stage * sizeof(Stage));
      commit_copies();
    }
  };

  // A constant b fills the ring in a round of its own, before the wait.
#pragma unroll 1
  for (int round = p.constant_b ? 0 : 1; round < 2; ++round) {
    if (round == 1) {
      wait_for_predecessor();
      release_successor();
    }
#pragma unroll 1
    for (int stage = 0; stage < config.stages; ++stage) {
      copy_step(stage, stage, round == 1, round == 0 || !p.constant_b);
    }
  }
  // With few rows, the epilogue's wait for its operands would be much of a tile's time.
  if constexpr (config.tile_m <= 32) {
    E::template prefetch<config.tile_m, config.columns(), threads>(
        p.views, own.matrix, own.first_row, own.first_column, threadIdx.x);
  }

  // Two sets of operands: the next slice loads while this one is multiplied.
  typename Decoder::Operands operands[2];
  wait_for_copies<config.stages - 1>();
  decoder.prepare(0, 0);
  __syncthreads();
  decoder.load(operands[0], ring[0], 0, 0, 0);

  typename Decoder::Sums sums = {};
  int stage = 0;
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
#pragma unroll
    for (int slice = 0; slice < slices - 1; ++slice) {
      decoder.load(operands[(slice + 1) % 2], ring[0], step, stage, slice + 1);
      decoder.multiply(sums, operands[slice % 2], step, slice);
    }
    // After the barrier every warp has this stage's last slice in registers, so it can be refilled.
    const int drained = stage;
    stage = stage + 1 == config.stages ? 0 : stage + 1;
    wait_for_copies<config.stages - 2>();
    decoder.prepare(step + 1, stage);
    __syncthreads();
    decoder.load(operands[0], ring[0], step + 1, stage, 0);
    copy_step(step + config.stages, drained);
    decoder.multiply(sums, operands[1], step, slices - 1);
  }
  decoder.finish(sums);
  wait_for_copies<0>();
  __syncthreads();
  finish_tile<Decoder, E>(sums, reinterpret_cast<float*>(&ring), p.views, own);
}

/// The kernel with one block for each tile of a dense product.
template <class Decoder, class E>
TILE_DEVICE void multiply(const MmaParameters<E::view_count>& p) {
  const TileGrid::Place place = p.grid.locate(blockIdx.x);
  multiply_tile<Decoder, E>(p, {{{place.batch[0], place.batch[1]}, p.grid.m, p.grid.n},
                                place.tile_m * Decoder::config.tile_m,
                                place.tile_n * Decoder::config.columns()});
}

}  // namespace tile::gemm::portable
