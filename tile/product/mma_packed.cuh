// The portable main loop's decoder for 4-bit codes, which become mma's left operand in registers.
#pragma once

#include "tile/product/int4_codes.cuh"
#include "tile/product/mma_loop.cuh"

namespace tile::gemm::portable {

/// The bricks of a stage. To a TileCopier, a row is a slab and a column is a byte of it.
template <int slabs, int bricks_along>
struct BrickTile {
  using Element = u8;
  static constexpr int rows = slabs;
  static constexpr int depth = bricks_along * int4::brick_bytes;
  static constexpr bool k_major = true;
  static constexpr int row_unit = int4::slab_rows;
  static TILE_DEVICE int depth_of(int k) {
    return ceil_div<u32>(k, int4::brick_columns) * int4::brick_bytes;
  }

  TILE_DEVICE u32 chunk_address(u32 slab, u32 byte) const {
    return moved(shared_address(bricks), slab, byte);
  }
  static TILE_DEVICE u32 moved(u32 address, u32 slab, u32 byte) {
    return address + (slab * depth + byte);
  }

  int4::Brick bricks[slabs][bricks_along];
};

/// T is the element of a, S that of the scales and Z that of the zeros. The thread that copies a
/// scale also makes its Dequantizer, once for the whole block.
template <class T, class S, class Z, MmaConfig config>
class PackedDecoder : public DenseDecoder<T, config> {
  using Base = DenseDecoder<T, config>;
  using Warp = WarpPlace<config>;
  using Dequantizer = int4::Dequantizer<T, Z>;
  using Copier = ScaleCopier<S, config, Side::left>;
  static constexpr int slabs = Warp::b_fragments;
  static constexpr int run = config.scale_run;

  struct alignas(4 * run) Run {
    Dequantizer groups[run];
  };

 public:
  using BTile = BrickTile<config.tile_n / int4::slab_rows, config.depth() / int4::brick_columns>;
  using Sums = typename Base::Sums;

  struct Operands {
    Fragment a[Warp::a_fragments];
    u32 codes[slabs];
    Dequantizer dequantize[slabs];
  };
  struct Shared {
    /// For even and odd steps: some threads prepare the next while others still read this one.
    Run ready[2][Copier::items];
    ScalePair copied[config.has_zeros ? 2 : 1][config.stages][Copier::items];
  };

  TILE_DEVICE PackedDecoder(const auto& p, const BlockTile& own, auto /*source*/, Shared& shared)
      : shared_(shared),
        scales_(p.b.scales.view, p.b.scales.rows, p.b_scale_reach, own.matrix,
                {own.first_column, own.matrix.n}, p.grid.k),
        zeros_(p.b.zeros, p.b.scales.rows, p.zero_reach, own.matrix,
               {own.first_column, own.matrix.n}, p.grid.k) {}

  TILE_DEVICE void copy_b_scales(int step, int stage) {
    scales_.copy(shared_.copied[0][stage], step);
    if constexpr (config.has_zeros) zeros_.copy(shared_.copied[1][stage], step);
  }

  TILE_DEVICE void prepare(int step, int stage) {
    Copier::for_each([&](int pass, int item) {
      const ScalePair scales = shared_.copied[0][stage][item];
      const ScalePair zeros = shared_.copied[config.has_zeros][stage][item];
      Run ready;
#pragma unroll
      for (int i = 0; i < run; ++i) {
        ready.groups[i] = Dequantizer::of(
            {scales_.read(scales, step, pass, 0, i), scales_.read(scales, step, pass, 1, i)},
            {zeros_.read(zeros, step, pass, 0, i), zeros_.read(zeros, step, pass, 1, i)});
      }
      shared_.ready[step & 1][item] = ready;
    });
  }

  TILE_DEVICE void load(Operands& to, const auto& tiles, int step, int stage, int slice) {
    const u32 lane = lane_index();
    const u32 slab = Warp::b_row() / int4::slab_rows;
    const u32 brick = Warp::k() / int4::brick_columns + slice / 4;
    const u32 warp_group = Warp::k() / config.scale_depth;
    const int group = 16 * slice / config.scale_depth;
    const Run* const runs =
        shared_.ready[step & 1] + (slab * Copier::runs + warp_group / run) * 8 + lane / 4;
#pragma unroll
    for (int i = 0; i < slabs; ++i) {
      if (slice % 4 == 0) codes_[i] = (&tiles)[stage].b.bricks[slab + i][brick].lanes[lane];
      if (16 * slice % config.scale_depth == 0) {
        dequantize_[i] =
            runs[(i * Copier::runs + group / run) * 8].groups[warp_group % run + group % run];
      }
      to.codes[i] = codes_[i].words[slice % 4];
      to.dequantize[i] = dequantize_[i];
    }
    Base::load_fragments(to.a, tiles.a, Side::right, stage * sizeof(tiles), 16 * slice);
  }

  TILE_DEVICE void multiply(Sums& sums, const Operands& operands, int /*step*/, int /*slice*/) {
#pragma unroll
    for (int i = 0; i < slabs; ++i) {
      const Fragment weights = operands.dequantize[i](operands.codes[i]);
#pragma unroll
      for (int j = 0; j < Warp::a_fragments; ++j) mma<T>(sums[i][j], weights, operands.a[j]);
    }
  }

  TILE_DEVICE void finish(Sums& sums) {
#pragma unroll
    for (int e = 0; e < slabs * Warp::a_fragments * 8; ++e) {
      sums[e / 8 / Warp::a_fragments][e / 8 % Warp::a_fragments][e % 8] *= Dequantizer::sum_scale;
    }
  }

 private:
  Shared& shared_;
  Copier scales_;
  /// Without zeros nothing depends on it, and it compiles away.
  ScaleCopier<Conditional<config.has_zeros, Z, S>, config, Side::left> zeros_;
  int4::LaneCodes codes_[slabs];
  Dequantizer dequantize_[slabs];
};

}  // namespace tile::gemm::portable
