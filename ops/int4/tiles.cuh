// The Hopper kernel for more than a few rows.
//
// Each warp turns the codes of one slab into weights in its registers, where wgmma takes them as
// its left operand. x is the right one, in shared memory. A block makes one tile, and the blocks of
// a cluster split k, as in ops/matmul/stream.cuh.
#pragma once

#include "ops/int4/codes.cuh"
#include "ops/matmul/hopper_loop.cuh"

namespace opkiln::int4 {

/// What turns one group's biased codes into weights. Each word has row r in its low half and row
/// r + 8 in its high one.
///
/// The whole part of a zero is subtracted first, which is exact. So a whole zero gives the weight
/// with a single rounding, and a code that equals it gives 0.
template <class T>
struct Decoder {
  u32 offsets;
  u32 scales;
  u32 rests;

  static TILE_DEVICE Decoder of(const float (&scale)[2], const float (&zero)[2]) {
    const float whole[2] = {tile::clamp(rintf(zero[0]), -64.0F, 64.0F),
                            tile::clamp(rintf(zero[1]), -64.0F, 64.0F)};
    return {tile::pack_pair<T>(code_bias<T> + whole[0], code_bias<T> + whole[1]),
            tile::pack_pair<T>(scale[0], scale[1]),
            tile::pack_pair<T>((whole[0] - zero[0]) * scale[0], (whole[1] - zero[1]) * scale[1])};
  }

  /// That of one of the four lanes that share these rows.
  TILE_DEVICE Decoder from_lane(int lane) const {
    return {__shfl_sync(tile::all_lanes, offsets, lane, 4),
            __shfl_sync(tile::all_lanes, scales, lane, 4),
            __shfl_sync(tile::all_lanes, rests, lane, 4)};
  }

  TILE_DEVICE tile::Fragment operator()(u32 word) const {
    tile::Fragment fragment = biased_codes<T>(word);
#define OPKILN_DECODE(type, half)                                              \
  asm("{ .reg .b16 low, high; .reg .b32 offset, scale, rest;\n"                \
      "mov.b32 {low, high}, %1; mov.b32 offset, {" half ", " half              \
      "};\n"                                                                   \
      "mov.b32 {low, high}, %2; mov.b32 scale, {" half ", " half               \
      "};\n"                                                                   \
      "mov.b32 {low, high}, %3; mov.b32 rest, {" half ", " half                \
      "};\n"                                                                   \
      "sub.rn." type " %0, %0, offset; fma.rn." type " %0, %0, scale, rest; }" \
      : "+r"(fragment.blocks[i])                                               \
      : "r"(offsets), "r"(scales), "r"(rests))
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (tile::is_same<T, tile::bfloat16>) {
        if (i % 2 == 0) OPKILN_DECODE("bf16x2", "low");
        if (i % 2 == 1) OPKILN_DECODE("bf16x2", "high");
      } else {
        if (i % 2 == 0) OPKILN_DECODE("f16x2", "low");
        if (i % 2 == 1) OPKILN_DECODE("f16x2", "high");
      }
    }
#undef OPKILN_DECODE
    return fragment;
  }
};

/// Reads a slab's scales and zeros four groups at a time, one in each of the lanes that share a
/// row, and four groups before they are needed.
template <class T, class S>
class GroupReader {
 public:
  TILE_DEVICE GroupReader(const Weight& weight, int first_row, int rows, int first_group,
                          int groups)
      : weight_(weight),
        row_(first_row + tile::lane_index() / 4),
        last_row_(rows - 1),
        group_(first_group + tile::lane_index() % 4),
        last_group_(groups - 1) {
    request();
  }

  TILE_DEVICE Decoder<T> next_four() {
    const auto decoder = Decoder<T>::of({tile::to_float(scales_[0]), tile::to_float(scales_[1])},
                                        {tile::to_float(zeros_[0]), tile::to_float(zeros_[1])});
    group_ += 4;
    request();
    return decoder;
  }

 private:
  /// A group past the end of k meets only zeros of x, and the sums of a row past the end are
  /// dropped.
  TILE_DEVICE void request() {
    const int group = tile::min(group_, last_group_);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = tile::min(row_ + 8 * half, last_row_);
      scales_[half] = load_group_value(weight_.scales.at<S>(row, group));
      zeros_[half] = load_group_value(weight_.zeros.at<S>(row, group));
    }
  }

  const Weight& weight_;
  int row_;
  int last_row_;
  int group_;
  int last_group_;
  S scales_[2];
  S zeros_[2];
};

template <class T, class S, int group, TileDesign design, class E>
class Tiles {
 public:
  using Parameters = TileParameters<E::view_count>;

  static TILE_DEVICE void run(const Parameters& p) {
    Shared& shared = tile::shared_memory<Shared>();
    const int warp = tile::warp_index();
    tile::release_successor();
    if (warp == warps && tile::elect_lane()) {
      tile::prefetch_descriptor(p.codes);
      shared.pipeline.initialize(2, warps);
    }

    const int rank = tile::cluster_rank();
    const matmul::TileGrid::Place place = p.grid.locate(blockIdx.x / p.cluster_k);
    const matmul::Sheet<int, matmul::tiled_batch_axes> sheet{{}, p.grid.m, p.grid.n};
    const int first_row = place.tile_m * design.tile_m;
    const int first_column = place.tile_n * width;
    const int all_steps = tile::ceil_div(p.grid.k, TileDesign::depth);
    const int first_step = all_steps * rank / p.cluster_k;
    const int steps = all_steps * (rank + 1) / p.cluster_k - first_step;
    __syncthreads();

    if (warp >= warps) {
      if constexpr (design.moves_registers()) tile::shrink_registers_to<32>();
      if (warp < warps + 2 && tile::elect_lane()) {
        if (warp == warps) {
          load_codes(p, shared, first_column / slab_rows, first_step, steps);
        } else {
          load_x(p, shared, place, first_step, steps);
        }
      }
      __syncwarp();
      if (p.cluster_k > 1) tile::cluster_sync_shared();
    } else {
      if constexpr (design.moves_registers()) tile::grow_registers_to<232>();
      if (rank == 0) {
        E::template prefetch<design.tile_m, width, consumers>(p.views, sheet, first_row,
                                                              first_column, threadIdx.x);
      }
      if (!p.weight.is_constant) tile::wait_for_predecessor();
      GroupReader<T, S> groups(
          p.weight, warp / part_slabs * p.grid.n + first_column + warp % part_slabs * slab_rows,
          parts * p.grid.n, first_step * step_groups, p.grid.k / group);
      tile::wait_for_predecessor();
      float sums[design.tile_m / 2];
      consume(sums, shared, groups, warp, steps);

      // Once no warp reads the ring, lay the sums over it, turned back to rows of the result.
      tile::sync_threads<consumers>();
      const int lane = tile::lane_index();
#pragma unroll
      for (int i = 0; i < design.tile_m / 2; ++i) {
        shared.sums[i / 4 * 8 + lane % 4 * 2 + i % 2][warp * 16 + lane / 4 + i / 2 % 2 * 8] =
            sums[i];
      }
      // A lone block's cluster barrier is its block barrier, which all must reach at one address.
      if (p.cluster_k > 1) {
        tile::cluster_sync_shared();
      } else {
        tile::sync_threads<consumers>();
      }
      matmul::finish_sums<E, design.tile_m, design.tile_n, consumers, true>(
          shared.sums[0], p.views, sheet, first_row, first_column, rank * consumers + threadIdx.x,
          p.cluster_k);
    }
    // No block may leave while another reads its sums.
    if (p.cluster_k > 1) {
      tile::cluster_arrive_relaxed();
      tile::cluster_wait();
    }
  }

 private:
  static constexpr int parts = E::accumulators;
  static constexpr int warps = design.consumer_warps();
  static constexpr int consumers = warps * tile::warp_size;
  static constexpr int width = design.tile_n / parts;
  static constexpr int part_slabs = warps / parts;
  static constexpr int step_groups = TileDesign::depth / group;
  using XPanel = tile::SharedPanel<T, design.tile_m, true>;
  using Cursor = tile::Cursor<design.stages>;

  struct Stage {
    XPanel x[2];
    Brick bricks[warps][2];
  };
  struct Shared {
    union {
      Stage ring[design.stages];
      float sums[design.tile_m][matmul::sums_pitch(design.tile_n)];
    };
    tile::StageBarriers<design.stages> pipeline;
  };
  static_assert(sizeof(Shared) == design.shared_bytes());

  static TILE_DEVICE void load_codes(const Parameters& p, Shared& shared, int first_slab,
                                     int first_step, int steps) {
    constexpr int step_words = 2 * brick_bytes / 4;
    if (!p.weight.is_constant) tile::wait_for_predecessor();
    Cursor at;
#pragma unroll 1
    for (int step = first_step; step < first_step + steps; ++step, at.advance()) {
      shared.pipeline.acquire(at, sizeof(Stage::bricks));
#pragma unroll
      for (int part = 0; part < parts; ++part) {
        void* to = shared.ring[at.stage].bricks[part * part_slabs];
        const tile::Coordinates from{step * step_words, part * (p.grid.n / slab_rows) + first_slab};
        if (p.grid.tiles_m == 1) {
          tile::load_box_once(to, p.codes, from, shared.pipeline.full(at.stage));
        } else {
          tile::load_box(to, p.codes, from, shared.pipeline.full(at.stage));
        }
      }
    }
  }

  static TILE_DEVICE void load_x(const Parameters& p, Shared& shared,
                                 const matmul::TileGrid::Place& place, int first_step, int steps) {
    const matmul::Feed<XPanel, design.tile_m, 1, 1> feed(p.x, place, place.tile_m * design.tile_m,
                                                         p.grid.m, 0);
    matmul::prefetch_descriptors(p.x);
    tile::wait_for_predecessor();
    Cursor at;
#pragma unroll 1
    for (int step = first_step; step < first_step + steps; ++step, at.advance()) {
      shared.pipeline.acquire(at, 2 * feed.bytes());
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        feed.load(shared.ring[at.stage].x[i], (2 * step + i) * brick_columns,
                  shared.pipeline.full(at.stage));
      }
    }
  }

  /// Each brick is decoded while the one before it is multiplied.
  static TILE_DEVICE void consume(float (&sums)[design.tile_m / 2], Shared& shared,
                                  GroupReader<T, S>& groups, int warp, int steps) {
    constexpr int batch = brick_columns / 16;
    constexpr int group_steps = group / 16;
    tile::Fragment weights[2][batch];
    Decoder<T> four;
    Cursor at;
    u32 previous = 0;
    tile::define_registers(sums);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, at.advance()) {
      const int first_lane = step * step_groups % 4;
      if (first_lane == 0) four = groups.next_four();
      Decoder<T> decode = four.from_lane(first_lane);
      const Stage& stage = shared.ring[at.stage];
      shared.pipeline.wait(at);
      const LaneCodes codes[2] = {stage.bricks[warp][0].lanes[tile::lane_index()],
                                  stage.bricks[warp][1].lanes[tile::lane_index()]};
#pragma unroll
      for (int first = 0; first < 8; first += batch) {
        auto& held = weights[first / batch % 2];
#pragma unroll
        for (int i = first; i < first + batch; ++i) {
          if (i > 0 && i % group_steps == 0) decode = four.from_lane(first_lane + i / group_steps);
          held[i - first] = decode(codes[i / 4].words[i % 4]);
          tile::pin_registers(held[i - first]);
        }
        tile::wgmma_begin();
#pragma unroll
        for (int i = first; i < first + batch; ++i) {
          tile::wgmma<T, true>(sums, held[i - first], stage.x[i / 4].descriptor(0, i % 4 * 16),
                               i > 0 || step > 0);
        }
        tile::wgmma_commit();
        tile::wgmma_wait<1>();
        if (first == 0 && step > 0) shared.pipeline.release(previous);
      }
      previous = at.stage;
    }
    tile::wgmma_wait<0>();
    tile::pin_registers(sums);
  }
};

}  // namespace opkiln::int4
