// The int4 kernel for a few rows, bound by reading the codes once. int4_layout.cuh defines slabs.
//
// Each SM takes an equal run of slabs, and its warps split k. A warp keeps its span of x in
// registers while the slabs pass. The tensor cores multiply the codes as they are, plus a bias, and
// each group's sums are then corrected and scaled in float32:
//
//   sum of x (code - zero) scale = (sum of x (bias + code) - (bias + zero) (sum of x)) scale
#pragma once

#include "ops/int4/cuda/parameters.cuh"
#include "tile/product/epilogue.cuh"
#include "tile/product/int4_codes.cuh"
#include "tile/shared_tile.cuh"
#include "tile/stages.cuh"
#include "tile/tma.cuh"

namespace opkiln::int4 {

template <class T, class S, FewRowsConfig config, class E>
class FewRows {
 public:
  using Parameters = FewRowsParameters<E::view_count>;

  static TILE_DEVICE void run(const Parameters& p) {
    Shared& shared = tile::shared_memory<Shared>();
    const int warp = tile::warp_index();
    const int begin = blockIdx.x * p.block_slabs;
    const int end = tile::min(begin + p.block_slabs, tile::ceil_div(p.n, slab_rows));
    tile::release_successor();
#if __CUDA_ARCH__ >= 900
    // DRAM has been idle since the previous block left this SM, so the first codes are prefetched
    // before the ring is set up.
    if (warp < tile::min((end - begin) * parts, 4) && tile::elect_lane()) {
      tile::prefetch_bytes(&p.codes.at(slab_of(p, begin, warp), 0, 0), bricks_in(0) * brick_bytes);
    }
#endif
    if (threadIdx.x == threads) shared.pipeline.initialize(tile::warp_size + 1, warps);
    __syncthreads();

    if (warp < warps) {
      consume(p, shared, warp, begin, end);
    } else {
      produce(p, shared, warp - warps, begin, end);
    }
  }

 private:
  static constexpr int parts = E::accumulators;
  static constexpr int warps = config.warps;
  static constexpr int threads = warps * tile::warp_size;
  static constexpr int stages = config.stages();
  static constexpr int chunks = config.chunks();
  static constexpr int x_chunks = config.x_chunks();
  static constexpr int chunk_bricks = config.chunk() / brick_columns;
  static constexpr int chunk_groups = config.chunk() / config.group;
  static constexpr int span_bricks = config.span / brick_columns;
  static constexpr int span_groups = config.span / config.group;
  static constexpr int span_steps = config.span / 16;
  static constexpr int group_steps = config.group / 16;
  static constexpr int n_tiles = tile::ceil_div(config.rows, 8);  ///< mma's n is 8 rows of x.
  static constexpr int n_tile_rows = config.rows / n_tiles;
  /// With 16 rows a span is short, so two stages go together to amortise the waits.
  static constexpr int stages_together = config.group > 32 ? n_tiles : 1;
  static constexpr int pass_column_slabs = config.pass_slabs / parts;
  using PipelineState = tile::PipelineState<stages>;

  /// One group's scales and offsets for rows r and r + 8 of a slab. An offset is -(bias + zero).
  struct alignas(16) GroupScales {
    float scales[2];
    float offsets[2];
  };
  struct Stage {
    Brick bricks[chunk_bricks];
    GroupScales factors[chunk_groups][8];
  };
  /// A warp's sums for one slab: [n_tile][r][row of x][r or r + 8], where r is a row of the slab.
  struct alignas(16) WarpSums {
    float values[n_tiles][8][n_tile_rows][2];
  };
  struct Shared {
    alignas(128) Stage ring[stages];
    alignas(16) T x[x_chunks][warps][config.rows][config.x_pitch()];
    WarpSums sums[config.pass_slabs][warps];
    tile::StageBarriers<stages> pipeline;
  };
  static_assert(sizeof(Shared) <= config.shared_bytes());
  // With fewer stages, a producer could run two phases ahead of a stage's barrier.
  static_assert(stages >= FewRowsConfig::producer_warps);

  // ---- Producers --------------------------------------------------------------------------------

  /// Slab `index` of the pass that starts at `first`. A gate's slab comes just before its value's.
  static TILE_DEVICE int slab_of(const Parameters& p, int first, u32 index) {
    return index % parts * (p.n / slab_rows) + first + index / parts;
  }
  static TILE_DEVICE int bricks_in(int chunk) {
    return tile::min(tile::ceil_div(config.k, brick_columns) - chunk * chunk_bricks, chunk_bricks);
  }

  /// The producer warps take stages in turn, as each stalls on loading its scales and zeros.
  static TILE_DEVICE void produce(const Parameters& p, Shared& shared, int warp, int begin,
                                  int end) {
    constexpr int pass_stages = config.pass_slabs * chunks;
    if (!p.constant_weight) tile::wait_for_predecessor();
#pragma unroll 1
    for (int step = warp; step < (end - begin) * parts * chunks;
         step += FewRowsConfig::producer_warps) {
      const int first = begin + step / pass_stages * pass_column_slabs;
      const u32 slabs = tile::min(end - first, pass_column_slabs) * parts;
      const int chunk = step % pass_stages / slabs;
      const int slab = slab_of(p, first, step % pass_stages % slabs);
      const PipelineState at = PipelineState::after(step);
      Stage& stage = shared.ring[at.stage];
      tile::Barrier& full = shared.pipeline.full(at.stage);

      shared.pipeline.wait_until_free(at);
      copy_codes(stage, &p.codes.at(slab, chunk * chunk_bricks, 0), chunk, full);
      fill_factors(p, stage, slab, chunk);
      full.arrive();
    }
  }

  /// By a whole warp, which arrives once at `full`.
  static TILE_DEVICE void copy_codes(Stage& stage, const u8* from, int chunk, tile::Barrier& full) {
    const int bricks = bricks_in(chunk);
#if __CUDA_ARCH__ >= 900
    if (tile::elect_lane()) {
      full.arrive_expecting(bricks * brick_bytes);
      tile::load_bytes_once(stage.bricks, from, bricks * brick_bytes, full);
    }
    __syncwarp();
#else
    const int lane = tile::lane_index();
#pragma unroll 4
    for (int i = 0; i < bricks; ++i) {
      tile::copy_async(tile::shared_address(&stage.bricks[i].lanes[lane]),
                       from + i * brick_bytes + lane * sizeof(LaneCodes));
    }
    full.await_copies();
    if (lane == 0) full.arrive();
#endif
  }

  /// A group past the end of k repeats the last one, which is harmless as x is zero there.
  static TILE_DEVICE void fill_factors(const Parameters& p, Stage& stage, int slab, int chunk) {
    constexpr int count = chunk_groups / 4;
    constexpr int together = tile::min(count, 8);
    static_assert(chunk_groups % (4 * together) == 0);
    const int lane = tile::lane_index();
    const S* scale_rows[2];
    const S* zero_rows[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = tile::min(slab * slab_rows + lane % 8 + 8 * half, p.n * parts - 1);
      scale_rows[half] = p.scales.template at<S>(row, 0);
      zero_rows[half] = p.zeros.template at<S>(row, 0);
    }
#pragma unroll 1
    for (int first = lane / 8; first < chunk_groups; first += 4 * together) {
      S scales[together][2];
      S zeros[together][2];
#pragma unroll
      for (int i = 0; i < 2 * together; ++i) {
        const int group =
            tile::min(chunk * chunk_groups + first + i / 2 * 4, config.k / config.group - 1);
        scales[i / 2][i % 2] = load_group_value(scale_rows[i % 2] + group * p.scales.column_stride);
        zeros[i / 2][i % 2] = load_group_value(zero_rows[i % 2] + group * p.zeros.column_stride);
      }
#pragma unroll
      for (int i = 0; i < together; ++i) {
        stage.factors[first + 4 * i][lane % 8] = {
            {tile::to_float(scales[i][0]), tile::to_float(scales[i][1])},
            {-code_bias<T> - tile::to_float(zeros[i][0]),
             -code_bias<T> - tile::to_float(zeros[i][1])}};
      }
    }
  }

  // ---- Consumers --------------------------------------------------------------------------------

  /// A warp's span of x as right operands, and the sum of each group of each row.
  struct Span {
    u32 blocks[n_tiles][span_steps][2];
    float totals[n_tiles][span_groups][2];

    TILE_DEVICE void multiply(float* sums, const tile::Fragment& left, int n_tile, int step) const {
      tile::mma_eight_columns<T>(sums, left, blocks[n_tile][step][0], blocks[n_tile][step][1]);
    }
  };

  /// Starts copying chunk `x_load` of x, out of the block's `x_loads`: every pass reads each chunk
  /// again. Each warp copies its own span, with zeros past the end of k and of the rows.
  static TILE_DEVICE void request_x(const Parameters& p, Shared& shared, int warp, int x_load,
                                    int x_loads) {
    constexpr int row_pieces = config.span / 8;
    constexpr int pieces = config.rows * row_pieces;
#pragma unroll
    for (int first = 0; first < pieces; first += tile::warp_size) {
      const int piece = first + tile::lane_index();
      if (x_load >= x_loads || (first + tile::warp_size > pieces && piece >= pieces)) break;
      const int row = blockIdx.y * config.rows + piece / row_pieces;
      const int k = x_load % chunks * config.chunk() + warp * config.span + piece % row_pieces * 8;
      const bool inside = row < p.m && k < config.k;
      tile::copy_async(
          tile::shared_address(
              &shared.x[x_load % x_chunks][warp][piece / row_pieces][piece % row_pieces * 8]),
          static_cast<const T*>(p.x) + (inside ? row * p.x_row_stride + k : 0), inside ? 16 : 0);
    }
    tile::commit_copies();
  }

  static TILE_DEVICE void read_x(Span& span, Shared& shared, int warp, int x_load) {
    const int lane = tile::lane_index();
    const u32 one = tile::pack_pair<T>(1, 1);
    tile::wait_for_copies<x_chunks - 1>();
    __syncwarp();
#pragma unroll
    for (int n_tile = 0; n_tile < n_tiles; ++n_tile) {
      const T* row = shared.x[x_load % x_chunks][warp][(8 * n_tile + lane % 8) % config.rows];
#pragma unroll
      for (int step = 0; step < span_steps; step += 2) {
        const tile::Fragment two =
            tile::load_fragment<false>(tile::shared_address(row + 16 * step + lane / 8 * 8));
#pragma unroll
        for (int i = 0; i < 4; ++i) span.blocks[n_tile][step + i / 2][i % 2] = two.blocks[i];
      }
#pragma unroll
      for (int group = 0; group < span_groups; ++group) {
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
    const int lane = tile::lane_index();
    LaneCodes codes[span_bricks];
#pragma unroll
    for (int i = 0; i < span_bricks; ++i)
      codes[i] = stage.bricks[warp * span_bricks + i].lanes[lane];
#pragma unroll
    for (int group = 0; group < span_groups; ++group) {
      const GroupScales factors = stage.factors[warp * span_groups + group][lane / 4];
      float partial[n_tiles][4];
#pragma unroll
      for (int i = 0; i < 4 * n_tiles; ++i) {
        partial[i / 4][i % 4] = factors.offsets[i % 4 / 2] * span.totals[i / 4][group][i % 2];
      }
#pragma unroll
      for (int step = group * group_steps; step < (group + 1) * group_steps; ++step) {
        const tile::Fragment left = biased_codes<T>(codes[step / 4].words[step % 4]);
#pragma unroll
        for (int n_tile = 0; n_tile < n_tiles; ++n_tile) {
          span.multiply(partial[n_tile], left, n_tile, step);
        }
      }
#pragma unroll
      for (int i = 0; i < 4 * n_tiles; ++i) {
        sums[i / 4][i % 4] =
            fmaf(partial[i / 4][i % 4], factors.scales[i % 4 / 2], sums[i / 4][i % 4]);
      }
    }
  }

  /// Calls `action(sum, stored)` for each of a lane's sums and its place in shared memory.
  template <class Action>
  static TILE_DEVICE void with_stored(float (&sums)[n_tiles][4], WarpSums& stored, Action action) {
    constexpr int lane_rows = tile::min(n_tile_rows, 2);
    const int lane = tile::lane_index();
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
  static TILE_DEVICE void prefetch_factors(const Parameters& p, int begin, int end) {
    constexpr int piece = 64 / sizeof(S);
    constexpr int row_pieces = tile::ceil_div(config.k / config.group, piece);
    const int rows = tile::min(end * slab_rows, p.n) - begin * slab_rows;
#pragma unroll 1
    for (int item = threadIdx.x; item < rows * parts * row_pieces; item += threads) {
      const int line = item / row_pieces;
      const int row = line % parts * p.n + begin * slab_rows + line / parts;
      tile::prefetch_to_l2(p.scales.template at<S>(row, item % row_pieces * piece));
      tile::prefetch_to_l2(p.zeros.template at<S>(row, item % row_pieces * piece));
    }
  }

  static TILE_DEVICE void consume(const Parameters& p, Shared& shared, int warp, int begin,
                                  int end) {
    const TiledResult matrix{{}, p.m, p.n};
    const int x_loads = tile::ceil_div(end - begin, pass_column_slabs) * chunks;
    prefetch_factors(p, begin, end);
    const ResultPair own(threadIdx.x);
    if (own.row < p.m && begin + own.slab < end && own.column(begin) < p.n) {
      E::template prefetch<1, 1, 1>(p.views, matrix, own.row, own.column(begin), 0);
    }
    tile::wait_for_predecessor();
#pragma unroll
    for (int x_load = 0; x_load < x_chunks; ++x_load) request_x(p, shared, warp, x_load, x_loads);

    PipelineState at;
    int x_load = 0;
#pragma unroll 1
    for (int first = begin; first < end; first += pass_column_slabs) {
      const int column_slabs = tile::min(end - first, pass_column_slabs);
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

      tile::sync_threads<threads>();
#pragma unroll 1
      for (int item = threadIdx.x; item < column_slabs * ResultPair::per_slab; item += threads) {
        const ResultPair place(item);
        if (item >= threads) pair.load(p.views, matrix, place.row, place.column(first));
        add_warp_sums(pair, shared, place);
        pair.apply();
        pair.store(p.views, matrix, place.row, place.column(first));
      }
      if (first + pass_column_slabs < end) tile::sync_threads<threads>();
    }
  }

  /// Two neighbouring results of a pass, which one thread finishes.
  struct ResultPair {
    static constexpr int per_slab = config.rows * slab_rows / 2;

    TILE_DEVICE explicit ResultPair(u32 item)
        : slab(item / per_slab),
          block_row(item % config.rows),
          row(blockIdx.y * config.rows + block_row),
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
      pair.inputs[part][0].real = swap != 0 ? sums[1] : sums[0];
      pair.inputs[part][1].real = swap != 0 ? sums[0] : sums[1];
    }
  }
};

}  // namespace opkiln::int4
