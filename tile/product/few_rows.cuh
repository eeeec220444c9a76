// The 4-bit kernel for a few rows, bound by reading the codes once. int4_layout.cuh defines slabs.
//
// Each SM takes an equal run of slabs, and its warps split k. A warp keeps its span of x in
// registers while the slabs pass. The tensor cores multiply int4 codes as they are, plus a bias,
// and each group's sums are then corrected and scaled in float32:
//
//   sum of x (code - zero) scale = (sum of x (bias + code) - (bias + zero) (sum of x)) scale
//
// e2m1 codes need a multiply in any case, which brings in their scale too.
#pragma once

#include "tile/product/epilogue.cuh"
#include "tile/product/few_rows_parameters.cuh"
#include "tile/product/group_scales.cuh"
#include "tile/shared_tile.cuh"
#include "tile/stages.cuh"
#include "tile/tma.cuh"

namespace tile::gemm::int4 {

/// Which matrix of the weight a block multiplies, by which rows of x, into which rows of the
/// result.
struct BlockRows {
  int batch;
  int first_x_row;
  int first_row;
};

template <class T, class Format, FewRowsConfig config, class E>
class FewRows {
 public:
  using Parameters = FewRowsParameters<E::view_count>;

  static TILE_DEVICE void run(const Parameters& p) {
    const int first_row = blockIdx.y * config.rows;
    release_successor();
    run_on(p, {0, first_row, first_row});
  }

  static TILE_DEVICE void run_on(const Parameters& parameters, BlockRows rows) {
    const Work p(parameters, rows);
    Shared& shared = shared_memory<Shared>();
    const int warp = warp_index();
    const int begin = blockIdx.x * parameters.block_slabs;
    const int end = min(begin + parameters.block_slabs, ceil_div(p.matrix.n, slab_rows));
#if __CUDA_ARCH__ >= 900
    // DRAM has been idle since the previous block left this SM, so the first codes are prefetched
    // before the ring is set up.
    if (warp < min((end - begin) * parts, 4) && elect_lane()) {
      prefetch_bytes(&p.codes.at(slab_of(p, begin, warp), 0, 0), bricks_in(0) * brick_bytes);
    }
#endif
    if (threadIdx.x == threads) shared.pipeline.initialize(warp_size + 1, warps);
    __syncthreads();

    if (warp < warps) {
      consume(p, shared, warp, begin, end);
    } else {
      if (!parameters.constant_weight) wait_for_predecessor();
      produce(p, shared, warp - warps, begin, end);
    }
  }

 private:
  /// The parameters, narrowed to one block's matrix and rows.
  struct Work {
    TILE_DEVICE Work(const Parameters& p, BlockRows rows)
        : matrix{{rows.batch, 0}, p.m, p.n},
          first_row(rows.first_row),
          x(static_cast<const T*>(p.x) + rows.first_x_row * p.x_row_stride),
          x_row_stride(p.x_row_stride),
          codes{p.codes.data + rows.batch * p.codes_batch_stride, p.codes.slab_stride, brick_bytes,
                1},
          scales(p.scales.template matrix<typename Format::Scale>(matrix.batch)),
          zeros(p.zeros.template matrix<typename Format::Zero>(matrix.batch)),
          views(p.views) {}

    TiledResult matrix;
    int first_row;
    const T* x;
    i64 x_row_stride;
    Bricks<const u8> codes;
    MatrixView scales;
    MatrixView zeros;
    const View* views;
  };

  static constexpr bool has_zeros = Format::has_zeros;
  static constexpr int parts = E::accumulators;
  static constexpr int warps = config.warps;
  static constexpr int threads = warps * warp_size;
  static constexpr int stages = config.stages();
  static constexpr int chunks = config.chunks();
  static constexpr int x_chunks = config.x_chunks();
  static constexpr int chunk_bricks = config.chunk() / brick_columns;
  static constexpr int chunk_groups = config.chunk() / config.group;
  static constexpr int span_bricks = config.span / brick_columns;
  static constexpr int span_groups = config.span / config.group;
  static constexpr int span_steps = config.span / 16;
  static constexpr int group_steps = config.group / 16;
  static constexpr int n_tiles = ceil_div(config.rows, 8);  ///< mma's n is 8 rows of x.
  static constexpr int n_tile_rows = config.rows / n_tiles;
  /// With 16 rows a span is short, so two stages go together to amortise the waits.
  static constexpr int stages_together = config.group > 32 || !has_zeros ? n_tiles : 1;
  static constexpr int pass_column_slabs = config.pass_slabs / parts;
  using PipelineState = PipelineState<stages>;

  /// One group's scales and offsets for rows r and r + 8 of a slab. An offset is -(bias + zero).
  struct alignas(16) Corrections {
    float scales[2];
    float offsets[2];

    static TILE_DEVICE Corrections of(const float (&scale)[2], const float (&zero)[2]) {
      return {{scale[0], scale[1]}, {-code_bias<T> - zero[0], -code_bias<T> - zero[1]}};
    }
  };
  using Factors = Conditional<has_zeros, Corrections, Dequantizer<T, NoZeros>>;
  static_assert(sizeof(Factors) == config.factor_bytes);
  /// The factors of as many groups as one access to shared memory moves.
  static constexpr int pack_groups = group_within(span_groups, 16 / sizeof(Factors));
  struct alignas(pack_groups * sizeof(Factors)) FactorPack {
    Factors of[pack_groups];
  };
  struct Stage {
    Brick bricks[chunk_bricks];
    FactorPack factors[8][config.factor_pitch() / sizeof(FactorPack)];
  };
  /// A warp's sums for one slab: [n_tile][r][row of x][r or r + 8], where r is a row of the slab.
  struct alignas(16) WarpSums {
    float values[n_tiles][8][n_tile_rows][2];
  };
  struct Shared {
    alignas(128) Stage ring[stages];
    alignas(16) T x[x_chunks][warps][config.rows][config.x_pitch()];
    WarpSums sums[config.pass_slabs][warps];
    StageBarriers<stages> pipeline;
  };
  static_assert(sizeof(Shared) <= config.shared_bytes());
  // With fewer stages, a producer could run two phases ahead of a stage's barrier.
  static_assert(stages >= FewRowsConfig::producer_warps);

  // ---- Producers --------------------------------------------------------------------------------

  /// Slab `index` of the pass that starts at `first`. A gate's slab comes just before its value's.
  static TILE_DEVICE int slab_of(const Work& p, int first, u32 index) {
    return index % parts * (p.matrix.n / slab_rows) + first + index / parts;
  }
  static TILE_DEVICE int bricks_in(int chunk) {
    return min(ceil_div(config.k, brick_columns) - chunk * chunk_bricks, chunk_bricks);
  }

  /// The producer warps take stages in turn, as each stalls on loading its scales and zeros.
  static TILE_DEVICE void produce(const Work& p, Shared& shared, int warp, int begin, int end) {
    constexpr int pass_stages = config.pass_slabs * chunks;
#pragma unroll 1
    for (int step = warp; step < (end - begin) * parts * chunks;
         step += FewRowsConfig::producer_warps) {
      const int first = begin + step / pass_stages * pass_column_slabs;
      const u32 slabs = min(end - first, pass_column_slabs) * parts;
      const int chunk = step % pass_stages / slabs;
      const int slab = slab_of(p, first, step % pass_stages % slabs);
      const PipelineState at = PipelineState::after(step);
      Stage& stage = shared.ring[at.stage];
      Barrier& full = shared.pipeline.full(at.stage);

      fill_factors(p, stage, slab, chunk, [&] {
        shared.pipeline.wait_until_free(at);
        copy_codes(stage, &p.codes.at(slab, chunk * chunk_bricks, 0), chunk, full);
      });
      full.arrive();
    }
  }

  /// By a whole warp, which arrives once at `full`.
  static TILE_DEVICE void copy_codes(Stage& stage, const u8* from, int chunk, Barrier& full) {
    const int bricks = bricks_in(chunk);
#if __CUDA_ARCH__ >= 900
    if (elect_lane()) {
      full.arrive_expecting(bricks * brick_bytes);
      load_bytes_once(stage.bricks, from, bricks * brick_bytes, full);
    }
    __syncwarp();
#else
    const int lane = lane_index();
#pragma unroll 4
    for (int i = 0; i < bricks; ++i) {
      copy_async(shared_address(&stage.bricks[i].lanes[lane]),
                 from + i * brick_bytes + lane * sizeof(LaneCodes));
    }
    full.await_copies();
    if (lane == 0) full.arrive();
#endif
  }

  /// A lane takes a quarter of the groups of two rows. A group past the end of k repeats the last
  /// one, which is harmless as x is zero there. `acquire()` comes before the stage is written.
  static TILE_DEVICE void fill_factors(const Work& p, Stage& stage, int slab, int chunk,
                                       auto acquire) {
    constexpr int count = chunk_groups / 4;
    constexpr int most = has_zeros ? 8 : max(16, 2 * Format::scale_run);
    constexpr int together = count / ceil_div(count, most);
    static_assert(count % together == 0);
    // The smallest groups take so long to convert that their loads must not queue behind the codes.
    constexpr bool loads_first = config.group == 16;
    if constexpr (!loads_first) acquire();
    const int lane = lane_index();
#pragma unroll 1
    for (int done = 0; done < count; done += together) {
      const u32 first = lane / 8 * count + done;
      GroupScales<Format, config.group, together> loaded;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = min(slab * slab_rows + lane % 8 + 8 * half, p.matrix.n * parts - 1);
        loaded.load(half, p.scales, p.zeros, row, chunk * chunk_groups + first, config.k);
      }
      if (loads_first && done == 0) acquire();
#pragma unroll
      for (int i = 0; i < together; i += pack_groups) {
        FactorPack pack;
#pragma unroll
        for (int j = 0; j < pack_groups; ++j) pack.of[j] = loaded.template get<Factors>(i + j);
        stage.factors[lane % 8][(first + i) / pack_groups] = pack;
      }
    }
  }

  // ---- Consumers --------------------------------------------------------------------------------

  /// A warp's span of x as right operands, and the sum of each group of each row.
  struct Span {
    u32 blocks[n_tiles][span_steps][2];
    float totals[n_tiles][span_groups][2];

    TILE_DEVICE void multiply(float* sums, const Fragment& left, int n_tile, int step) const {
      mma_eight_columns<T>(sums, left, blocks[n_tile][step][0], blocks[n_tile][step][1]);
    }
  };

  /// Starts copying chunk `x_load` of x, out of the block's `x_loads`: every pass reads each chunk
  /// again. Each warp copies its own span, with zeros past the end of k and of the rows.
  static TILE_DEVICE void request_x(const Work& p, Shared& shared, int warp, int x_load,
                                    int x_loads) {
    constexpr int row_pieces = config.span / 8;
    constexpr int pieces = config.rows * row_pieces;
#pragma unroll
    for (int first = 0; first < pieces; first += warp_size) {
      const int piece = first + lane_index();
      if (x_load >= x_loads || (first + warp_size > pieces && piece >= pieces)) break;
      const int row = piece / row_pieces;
      const int k = x_load % chunks * config.chunk() + warp * config.span + piece % row_pieces * 8;
      const bool inside = p.first_row + row < p.matrix.m && k < config.k;
      copy_async(
          shared_address(
              &shared.x[x_load % x_chunks][warp][piece / row_pieces][piece % row_pieces * 8]),
          p.x + (inside ? row * p.x_row_stride + k : 0), inside ? 16 : 0);
    }
    commit_copies();
  }

  static TILE_DEVICE void read_x(Span& span, Shared& shared, int warp, int x_load) {
    const int lane = lane_index();
    const u32 one = pack_pair<T>(1, 1);
    wait_for_copies<x_chunks - 1>();
    __syncwarp();
#pragma unroll
    for (int n_tile = 0; n_tile < n_tiles; ++n_tile) {
      const T* row = shared.x[x_load % x_chunks][warp][(8 * n_tile + lane % 8) % config.rows];
#pragma unroll
      for (int step = 0; step < span_steps; step += 2) {
        const Fragment two = load_fragment<false>(shared_address(row + 16 * step + lane / 8 * 8));
#pragma unroll
        for (int i = 0; i < 4; ++i) span.blocks[n_tile][step + i / 2][i % 2] = two.blocks[i];
      }
#pragma unroll
      for (int group = 0; has_zeros && group < span_groups; ++group) {
        float totals[4] = {};
#pragma unroll
        for (int step = 0; step < group_steps; ++step) {
          span.multiply(totals, {{one, one, one, one}}, n_tile, group * group_steps + step);
        }
        span.totals[n_tile][group][0] = totals[0];
        span.totals[n_tile][group][1] = totals[1];
      }
    }
    __syncwarp();
  }

  /// Adds the product of a warp's span of one stage to `sums`, which are in the accumulator layout.
  static TILE_DEVICE void multiply(float (&sums)[n_tiles][4], const Span& span, const Stage& stage,
                                   int warp) {
    const int lane = lane_index();
    LaneCodes codes[span_bricks];
#pragma unroll
    for (int i = 0; i < span_bricks; ++i)
      codes[i] = stage.bricks[warp * span_bricks + i].lanes[lane];
    // Each mma waits for the last one on its sums, so e2m1's odd groups have sums of their own.
    constexpr bool alternates = !has_zeros && n_tiles == 1;
    float odd_sums[n_tiles][4] = {};
    FactorPack pack;
#pragma unroll
    for (int group = 0; group < span_groups; ++group) {
      if (group % pack_groups == 0) {
        pack = stage.factors[lane / 4][(warp * span_groups + group) / pack_groups];
      }
      const Factors& factors = pack.of[group % pack_groups];
      const auto multiply_group = [&](float(&into)[n_tiles][4], auto decode) {
#pragma unroll
        for (int step = group * group_steps; step < (group + 1) * group_steps; ++step) {
          const Fragment left = decode(codes[step / 4].words[step % 4]);
#pragma unroll
          for (int n_tile = 0; n_tile < n_tiles; ++n_tile) {
            span.multiply(into[n_tile], left, n_tile, step);
          }
        }
      };
      if constexpr (has_zeros) {
        float partial[n_tiles][4];
#pragma unroll
        for (int i = 0; i < 4 * n_tiles; ++i) {
          partial[i / 4][i % 4] = factors.offsets[i % 4 / 2] * span.totals[i / 4][group][i % 2];
        }
        multiply_group(partial, [](u32 word) { return biased_codes<T>(word); });
#pragma unroll
        for (int i = 0; i < 4 * n_tiles; ++i) {
          sums[i / 4][i % 4] =
              fmaf(partial[i / 4][i % 4], factors.scales[i % 4 / 2], sums[i / 4][i % 4]);
        }
      } else if (alternates && group % 2 == 1) {
        multiply_group(odd_sums, factors);
      } else {
        multiply_group(sums, factors);
      }
    }
#pragma unroll
    for (int i = 0; alternates && i < 4; ++i) sums[0][i] += odd_sums[0][i];
  }

  /// Calls `action(sum, stored)` for each of a lane's sums and its place in shared memory.
  template <class Action>
  static TILE_DEVICE void with_stored(float (&sums)[n_tiles][4], WarpSums& stored, Action action) {
    constexpr int lane_rows = min(n_tile_rows, 2);
    const int lane = lane_index();
    if (lane % 4 * 2 >= n_tile_rows) return;
#pragma unroll
    for (int n_tile = 0; n_tile < n_tiles; ++n_tile) {
      auto* own = static_cast<float*>(
          __builtin_assume_aligned(stored.values[n_tile][lane / 4][lane % 4 * 2], 8 * lane_rows));
#pragma unroll
      for (int i = 0; i < 2 * lane_rows; ++i) action(sums[n_tile][i % 2 * 2 + i / 2], own[i]);
    }
  }

  /// Multiplies the next `count` stages, which hold the pass's slabs from `slab` on.
  template <int count>
  static TILE_DEVICE void multiply_stages(Shared& shared, const Span& span, PipelineState& at,
                                          int warp, int slab, bool adds) {
    float sums[count][n_tiles][4] = {};
    u32 taken[count];
#pragma unroll
    for (int i = 0; i < count; ++i) {
      if (!adds) break;
      with_stored(sums[i], shared.sums[slab + i][warp],
                  [](float& sum, float& stored) { sum = stored; });
    }
#pragma unroll
    for (int i = 0; i < count; ++i, at.advance()) {
      shared.pipeline.wait(at);
      taken[i] = at.stage;
    }
#pragma unroll
    for (int i = 0; i < count; ++i) multiply(sums[i], span, shared.ring[taken[i]], warp);
#pragma unroll
    for (int i = 0; i < count; ++i) {
      with_stored(sums[i], shared.sums[slab + i][warp],
                  [](float& sum, float& stored) { stored = sum; });
    }
    __syncwarp();
#pragma unroll
    for (const u32 stage : taken) shared.pipeline.release(stage);
  }

  /// Brings the block's scales and zeros to L2, so that the producers never wait for DRAM.
  static TILE_DEVICE void prefetch_factors(const Work& p, int begin, int end) {
    using S = typename Format::Scale;
    constexpr int piece = 64 / sizeof(S);
    constexpr int row_pieces = ceil_div(config.k / Format::block, piece);
    const int rows = min(end * slab_rows, p.matrix.n) - begin * slab_rows;
#pragma unroll 1
    for (int item = threadIdx.x; item < rows * parts * row_pieces; item += threads) {
      const int line = item / row_pieces;
      const int row = line % parts * p.matrix.n + begin * slab_rows + line / parts;
      prefetch_to_l2(p.scales.template at<S>(row, item % row_pieces * piece));
      if constexpr (has_zeros) {
        using Z = typename Format::Zero;
        prefetch_to_l2(p.zeros.template at<Z>(row, item % row_pieces * piece));
      }
    }
  }

  static TILE_DEVICE void consume(const Work& p, Shared& shared, int warp, int begin, int end) {
    const TiledResult& matrix = p.matrix;
    const int x_loads = ceil_div(end - begin, pass_column_slabs) * chunks;
    prefetch_factors(p, begin, end);
    const ResultPair own(threadIdx.x, p.first_row);
    if (own.row < p.matrix.m && begin + own.slab < end && own.column(begin) < p.matrix.n) {
      E::template prefetch<1, 1, 1>(p.views, matrix, own.row, own.column(begin), 0);
    }
    wait_for_predecessor();
#pragma unroll
    for (int x_load = 0; x_load < x_chunks; ++x_load) request_x(p, shared, warp, x_load, x_loads);

    PipelineState at;
    int x_load = 0;
#pragma unroll 1
    for (int first = begin; first < end; first += pass_column_slabs) {
      const int column_slabs = min(end - first, pass_column_slabs);
      typename E::template Columns<2> pair;
      if (own.slab < column_slabs) pair.load(p.views, matrix, own.row, own.column(first));

#pragma unroll 1
      for (int chunk = 0; chunk < chunks; ++chunk, ++x_load) {
        Span span;
        read_x(span, shared, warp, x_load);
        request_x(p, shared, warp, x_load + x_chunks, x_loads);
        const int slabs = column_slabs * parts;
        int slab = 0;
#pragma unroll 1
        for (; slab + stages_together <= slabs; slab += stages_together) {
          multiply_stages<stages_together>(shared, span, at, warp, slab, chunk > 0);
        }
        if (stages_together > parts && slab < slabs) {
          multiply_stages<1>(shared, span, at, warp, slab, chunk > 0);
        }
      }

      sync_threads<threads>();
#pragma unroll 1
      for (int item = threadIdx.x; item < column_slabs * ResultPair::per_slab; item += threads) {
        const ResultPair place(item, p.first_row);
        if (item >= threads) pair.load(p.views, matrix, place.row, place.column(first));
        add_warp_sums(pair, shared, place);
        pair.apply();
        pair.store(p.views, matrix, place.row, place.column(first));
      }
      if (first + pass_column_slabs < end) sync_threads<threads>();
    }
  }

  /// Two neighbouring results of a pass, which one thread finishes.
  struct ResultPair {
    static constexpr int per_slab = config.rows * slab_rows / 2;

    TILE_DEVICE ResultPair(u32 item, int first_row)
        : slab(item / per_slab),
          block_row(item % config.rows),
          row(first_row + block_row),
          slab_column(item / config.rows % 8 / 2 * 2 + item / config.rows % 2 * 8) {}
    TILE_DEVICE int column(int first_slab) const {
      return (first_slab + slab) * slab_rows + slab_column;
    }

    int slab;
    int block_row;
    int row;
    int slab_column;
  };

  /// Adds up the warps' partial sums, in warp order.
  static TILE_DEVICE void add_warp_sums(typename E::template Columns<2>& pair, const Shared& shared,
                                        const ResultPair& place) {
    // Half of the lanes take the second column first, to avoid bank conflicts.
    const int swap = n_tiles > 1 ? place.block_row / 8 : place.slab_column / 2 % 2;
#pragma unroll
    for (int part = 0; part < parts; ++part) {
      float sums[2] = {};
#pragma unroll
      for (int i = 0; i < 2 * warps; ++i) {
        const WarpSums& stored = shared.sums[place.slab * parts + part][i / 2];
        sums[i % 2] += stored.values[place.block_row / 8][place.slab_column % 8 + (i % 2 ^ swap)]
                                    [place.block_row % 8][place.slab_column / 8];
      }
      if constexpr (!has_zeros) {
        for (float& sum : sums) sum *= Factors::sum_scale;
      }
      pair.inputs[part][0].real = swap != 0 ? sums[1] : sums[0];
      pair.inputs[part][1].real = swap != 0 ? sums[0] : sums[1];
    }
  }
};

}  // namespace tile::gemm::int4
