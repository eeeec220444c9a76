// The portable main loop's decoder for a float8 weight, with rows in float8 or in 16 bits.
//
// Where mma does not take float8, the codes are widened in registers, exactly. A lane then holds
// four neighbours along k where mma expects two pairs, which is harmless as both operands agree.
// Scales that vary along k are applied by promotion: each block of k has its own sums, which are
// scaled and added to the totals.
#pragma once

#include "tile/product/mma_loop.cuh"

namespace tile::gemm::portable {

/// One input's float8 scales on their way through shared memory, where they become floats.
template <class S, MmaConfig config, Side side>
class RowScales {
  using Copier = ScaleCopier<S, config, side>;
  using Warp = WarpPlace<config>;

 public:
  static constexpr bool vary = input_on<config, side>.scales_vary();
  static constexpr u32 slots = config.scale_slots(input_on<config, side>);
  using Shared = ScalePair[slots][Copier::items];

  TILE_DEVICE RowScales(Shared& shared, const Scales& scales, const auto&... place)
      : shared_(shared), copier_(scales.view, scales.rows, place...) {}

  TILE_DEVICE void copy(int step) const {
    if (vary || step == 0) copier_.copy(shared_[step % slots], step);
  }
  TILE_DEVICE void prepare(int step) const {
    if (is_same<S, float> || !(vary || step == 0)) return;
    Copier::for_each([&](int pass, int item) {
      ScalePair& pair = shared_[step % slots][item];
      pair = {{__float_as_uint(copier_.read(pair, step, pass, 0)),
               __float_as_uint(copier_.read(pair, step, pass, 1))}};
    });
  }
  /// Pair `r` of one of the warp's fragments, at `k` of its span.
  TILE_DEVICE ScalePair get(int step, int fragment, int k, u32 r) const {
    const u32 group = (side == Side::left ? Warp::b_row() : Warp::a_row()) / 16 + fragment;
    const u32 run = vary ? Warp::k() / config.scale_depth + k / config.scale_depth : 0;
    return shared_[step % slots][(group * Copier::runs + run) * 8 + r];
  }

 private:
  Shared& shared_;
  Copier copier_;
};

/// For 16-bit rows, which have none.
template <MmaConfig config, Side side>
class RowScales<void, config, side> {
 public:
  static constexpr bool vary = false;
  struct Shared {};

  TILE_DEVICE RowScales(const auto&...) {}
  TILE_DEVICE void copy(int) const {}
  TILE_DEVICE void prepare(int) const {}
  TILE_DEVICE ScalePair get(int, int, int, u32) const {
    return {{__float_as_uint(1), __float_as_uint(1)}};
  }
};

/// T is the element of a. AScale and BScale are those of the scales, and AScale is void if a has
/// none.
template <class T, class AScale, class BScale, MmaConfig config>
class Fp8Decoder : public DenseDecoder<T, config> {
  using Base = DenseDecoder<T, config>;
  using Warp = WarpPlace<config>;
  using AScales = RowScales<AScale, config, Side::right>;
  using BScales = RowScales<BScale, config, Side::left>;
  static constexpr int a_fragments = Warp::a_fragments;
  static constexpr int b_fragments = Warp::b_fragments;

  /// Whether mma takes the codes as they are. On sm_90 and sm_100, ptxas emulates that by widening
  /// them, with two more additions for each sum, which only a kernel for few rows has time for.
  static constexpr bool is_native =
      !is_half<T> && TILE_COMPILER_VERSION >= 1204 && __CUDA_ARCH__ >= 890 &&
      (__CUDA_ARCH__ == 890 || __CUDA_ARCH__ >= 1200 || config.warps_k > 1);

  /// The scales of a lane's sums.
  struct Factors {
    ScalePair a[a_fragments][2];
    ScalePair b[b_fragments];

    TILE_DEVICE float of(int i, int j, int e) const {
      return b[i][config.shared_rows < 16 ? e / 2 % 2 : 0] * a[j][e / 4][e % 2];
    }
  };

 public:
  using BTile = StageTile<float8_e4m3fn, config.tile_n, config.depth(), true>;
  using Sums = typename Base::Sums;
  static constexpr int slices = config.span / 32;

  struct Operands {
    Fragment a[sizeof(T)][a_fragments];
    Fragment b[b_fragments];
  };
  struct Shared {
    typename BScales::Shared b;
    [[no_unique_address]] typename AScales::Shared a;
  };

  TILE_DEVICE Fp8Decoder(const auto& p, const BlockTile& own, auto source, Shared& shared)
      : a_scales_(shared.a, p.a.scales, p.a_scale_reach, own.matrix,
                  RowRange{own.first_row, own.matrix.m}, p.grid.k, source),
        b_scales_(shared.b, p.b.scales, p.b_scale_reach, own.matrix,
                  RowRange{own.first_column, own.matrix.n}, p.grid.k) {}

  TILE_DEVICE void copy_a_scales(int step, int /*stage*/) { a_scales_.copy(step); }
  TILE_DEVICE void copy_b_scales(int step, int /*stage*/) { b_scales_.copy(step); }
  TILE_DEVICE void prepare(int step, int /*stage*/) {
    a_scales_.prepare(step);
    b_scales_.prepare(step);
  }

  TILE_DEVICE void load(Operands& to, const auto& tiles, int /*step*/, int stage, int slice) {
    const u32 offset = stage * sizeof(tiles);
    Base::load_fragments(to.b, tiles.b, Side::left, offset, 32 * slice);
    if constexpr (is_half<T>) {
      load_rows(to.a[0], tiles.a, offset, 32 * slice);
      load_rows(to.a[1], tiles.a, offset, 32 * slice + 16);
    } else {
      Base::load_fragments(to.a[0], tiles.a, Side::right, offset, 32 * slice);
    }
  }

  TILE_DEVICE void multiply(Sums& sums, const Operands& operands, int step, int slice) {
    if constexpr (promotes) {
      if (slice == 0 || ends_block(slice - 1)) {
        for_each_sum([&](int i, int j, int e) { block_sums_[i][j][e] = 0; });
      }
      accumulate(block_sums_, operands);
      if (!ends_block(slice)) return;
      const Factors block = factors<true>(step, 32 * slice);
      for_each_sum([&](int i, int j, int e) {
        sums[i][j][e] = fmaf(block_sums_[i][j][e], block.of(i, j, e), sums[i][j][e]);
      });
    } else {
      accumulate(sums, operands);
    }
  }

  TILE_DEVICE void finish(Sums& sums) {
    const Factors constant = factors<false>(0, 0);
    for_each_sum([&](int i, int j, int e) { sums[i][j][e] *= constant.of(i, j, e); });
  }

  /// Half a warp reads 32 bytes of four 16-bit rows. Every other row keeps those in different
  /// banks.
  static TILE_DEVICE u32 a_row_of(u32 column) {
    return is_half<T> ? column % 4 * 2 + column / 4 : column;
  }

 private:
  /// Native float8 sums keep only about 14 bits, so they need promoting whatever the scales.
  static constexpr bool promotes = AScales::vary || BScales::vary || is_native;

  static TILE_DEVICE bool ends_block(int slice) {
    return (slice + 1) * 32 % config.scale_depth == 0;
  }

  static TILE_DEVICE void for_each_sum(auto action) {
#pragma unroll
    for (int e = 0; e < b_fragments * a_fragments * 8; ++e) {
      action(e / 8 / a_fragments, e / 8 % a_fragments, e % 8);
    }
  }

  /// The scales that vary along k, or else the others.
  template <bool vary>
  TILE_DEVICE Factors factors(int step, int k) const {
    const ScalePair ones{{__float_as_uint(1), __float_as_uint(1)}};
    const u32 lane = lane_index();
    Factors all;
#pragma unroll
    for (int j = 0; j < 2 * a_fragments; ++j) {
      all.a[j / 2][j % 2] =
          AScales::vary == vary ? a_scales_.get(step, j / 2, k, j % 2 * 4 + lane % 4) : ones;
    }
#pragma unroll
    for (int i = 0; i < b_fragments; ++i) {
      if (i % ceil_div(config.shared_rows, 16) != 0) {
        all.b[i] = all.b[i - 1];
      } else {
        all.b[i] = BScales::vary == vary ? b_scales_.get(step, i, k, lane / 4) : ones;
      }
    }
    return all;
  }

  /// 16 of k from 16-bit rows, in the order in which a lane holds the codes.
  template <class Tile>
  static TILE_DEVICE void load_rows(Fragment (&to)[a_fragments], const Tile& tile, u32 offset,
                                    int k) {
    const u32 lane = lane_index();
    const u32 first =
        tile.chunk_address(Warp::a_row() + a_row_of(lane / 4), Warp::k() + lane % 4 / 2 * 8) +
        lane % 2 * 8 + offset;
#pragma unroll
    for (int j = 0; j < 2 * a_fragments; ++j) {
      u32* const blocks = to[j / 2].blocks + j % 2 * 2;
      asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];"
                   : "=r"(blocks[0]), "=r"(blocks[1])
                   : "r"(Tile::moved(first, 8 * j, k))
                   : "memory");
    }
  }

  using Wide = Conditional<is_half<T>, T, float16>;

  /// One half of the 32 of k that a fragment of codes holds.
  static TILE_DEVICE Fragment widened(const Fragment& codes, Side side, int half) {
    Fragment wide;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int rows = side == Side::left ? i % 2 : i / 2;
      const int pair = side == Side::left ? i / 2 : i % 2;
      const u32 word = codes.blocks[side == Side::left ? 2 * half + rows : 2 * rows + half];
      const Vector<float16, 2> halves{widen_float8_pair(word, pair)};
      wide.blocks[i] =
          is_same<Wide, float16> ? halves.words[0] : pack_pair<Wide>(halves[0], halves[1]);
    }
    return wide;
  }

  /// sums[16, 8] += left · rightᵀ, over 32 of k.
  static TILE_DEVICE void mma_codes(float* d, const Fragment& left, u32 first, u32 second) {
    const u32* a = left.blocks;
    asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(first), "r"(second));
  }

  static TILE_DEVICE void accumulate(Sums& sums, const Operands& operands) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Fragment a[a_fragments];
#pragma unroll
      for (int j = 0; j < a_fragments; ++j) {
        a[j] = operands.a[half % sizeof(T)][j];
        if constexpr (!is_half<T> && !is_native) a[j] = widened(a[j], Side::right, half);
      }
#pragma unroll
      for (int i = 0; i < b_fragments; ++i) {
        const Fragment b = is_native ? operands.b[i] : widened(operands.b[i], Side::left, half);
#pragma unroll
        for (int j = 0; j < a_fragments; ++j) {
          if constexpr (is_native) {  // Here the halves are those of a's rows, and not of k.
            mma_codes(sums[i][j] + 4 * half, b, a[j].blocks[2 * half], a[j].blocks[2 * half + 1]);
          } else {
            mma<Wide>(sums[i][j], b, a[j]);
          }
        }
      }
    }
  }

  AScales a_scales_;
  BScales b_scales_;
  Sums block_sums_;
};

}  // namespace tile::gemm::portable
