// The Hopper kernel for many rows. One block stays on each SM and works through tiles: producer
// threads load ahead, into the next tile too, while each warpgroup multiplies 64 rows. The two
// blocks of a cluster take neighbouring tiles and multicast the input that they share. Or,
// where tiles are too few to fill the GPU, a cluster makes one and its blocks split k.
#pragma once

#include "ops/matmul/cuda/parameters.cuh"
#include "tile/product/epilogue.cuh"
#include "tile/product/main_loop.cuh"
#include "tile/product/split_k.cuh"

namespace opkiln::matmul {

/// Takes one warp's 16 rows of sums through the epilogue, in registers, 64 columns at a time.
template <class E, TileConfig config>
class WarpEpilogue {
 public:
  using Box = tile::SharedPanel<tile::bfloat16, 16, true>;  // The layout is the same for float16.
  static constexpr int box_count = PersistentBlock(config).boxes_per_warp;
  static constexpr int width = config.columns();

  TILE_DEVICE WarpEpilogue(const PersistentParameters<E::view_count>& p, Box* boxes)
      : p_(p), boxes_(boxes) {}

  TILE_DEVICE void operator()(const float (&sums)[config.tile_n / 2], const TiledResult& matrix,
                              int first_row, int first_column) {
    const int lane = threadIdx.x % tile::warp_size;
    // A group is 16 columns, in which a thread has four pairs.
    const auto row_of = [&](int pair) { return first_row + lane / 4 + pair % 2 * 8; };
    const auto column_of = [&](int pair) { return first_column + pair / 2 * 8 + lane % 4 * 2; };
    [[maybe_unused]] tile::Fragment rounded[E::result_count][groups];
#pragma unroll
    for (int first = 0; first < groups; first += groups_together) {
      const int end = tile::min(first + groups_together, groups);
      typename E::template Columns<2> runs[4 * groups_together];
#pragma unroll
      for (int pair = 4 * first; pair < 4 * end; ++pair) {
        runs[pair - 4 * first].load(p_.views, matrix, row_of(pair), column_of(pair));
      }
#pragma unroll
      for (int pair = 4 * first; pair < 4 * end; ++pair) {
        auto& run = runs[pair - 4 * first];
#pragma unroll
        for (int i = 0; i < 2 * E::accumulators; ++i) {
          run.inputs[i / 2][i % 2].real = sums[i / 2 * width / 2 + 2 * pair + i % 2];
        }
        run.apply();
        if constexpr (by_boxes) {
          run.pack([&](int r, tile::u32 word) { rounded[r][pair / 4].blocks[pair % 4] = word; });
        } else {
          run.store(p_.views, matrix, row_of(pair), column_of(pair));
        }
      }
      // A last box that would be partial starts earlier, and writes some columns again.
      if (by_boxes && (end % box_groups == 0 || end == groups)) {
#pragma unroll
        for (int r = 0; r < E::result_count; ++r) {
          send(&rounded[r][end - box_groups], p_.results[r],
               {first_column + 16 * (end - box_groups), first_row, matrix.batch[0],
                matrix.batch[1]});
        }
      }
    }
  }

 private:
  static constexpr int groups = width / 16;
  static_assert(width % 16 == 0);
  static constexpr int box_groups = tile::tile_depth / 16;
  static constexpr bool by_boxes = stores_by_boxes(E::packed_output, E::has_half_outputs, width);
  /// Operands are loaded for this many groups at once, as far as registers allow.
  static constexpr int groups_together = by_boxes && E::view_count <= 3 ? box_groups : 1;

  /// Stores a box by TMA, asynchronously: the warp moves on, even to the next tile.
  TILE_DEVICE void send(const tile::Fragment* fragments, const tile::TensorMap& map,
                        tile::Coordinates at) {
    const bool leader = threadIdx.x % tile::warp_size == 0;
    Box& box = boxes_[next_box_];
    next_box_ = next_box_ + 1 == box_count ? 0 : next_box_ + 1;
    if (leader) tile::wait_for_stores<box_count - 1>();
    __syncwarp();
#pragma unroll
    for (int g = 0; g < box_groups; ++g) {
      tile::store_fragment(box.fragment_address(tile::Side::left, 0, 16 * g), fragments[g]);
    }
    tile::fence_async_proxy();
    __syncwarp();
    if (leader) tile::store_box(map, at, &box);
  }

  const PersistentParameters<E::view_count>& p_;
  Box* boxes_;
  int next_box_ = 0;
};

template <class Decoder, class E>
TILE_DEVICE void multiply_persistent(const PersistentParameters<E::view_count>& p) {
  using Loop = MainLoop<Decoder>;
  constexpr TileConfig config = Loop::config;
  constexpr int consumer_warps = PersistentBlock(config).consumer_warps;
  constexpr int consumers = consumer_warps * tile::warp_size;
  // A narrow tile has registers to spare for the warps that copy a scale for each of its rows.
  constexpr int producer_registers = consumer_warps > 8 ? 32 : config.tile_n < 128 ? 56 : 40;
  constexpr int consumer_registers = consumer_warps > 8 ? 160 : config.tile_n < 128 ? 224 : 232;
  using Epilogue = WarpEpilogue<E, config>;
  using Split = SplitK<consumer_warps, config.tile_n / 2>;
  struct Shared {
    union {
      typename Loop::Stage ring[Loop::config.stages];
      Split split;
    };
    typename Epilogue::Box boxes[consumer_warps][Epilogue::box_count];
    typename Loop::Pipeline pipeline;
  };
  static_assert(sizeof(Shared) == PersistentBlock(config).shared_bytes);
  Shared& shared = tile::shared_memory<Shared>();
  const LoopInputs& in = p.inputs;
  const int warp = tile::warp_index();
  const u32 pair_blocks = in.cluster_m * in.cluster_n;  // 2 with multicast, else 1.

  tile::release_successor();
  if (warp == consumer_warps && tile::elect_lane()) {
    tile::prefetch_descriptor(in.b.whole);
    shared.pipeline.initialize(Loop::arrivals(2), consumer_warps, pair_blocks);
  }
  __syncwarp();
  tile::cluster_sync_shared();

  // in.grid counts the tiles of one cluster as a single tile.
  const u32 first_index = blockIdx.x / (pair_blocks * in.cluster_k);
  const u32 clusters = gridDim.x / (pair_blocks * in.cluster_k);
  const auto own_tile = [&](u32 index) {
    TileGrid::Place place = in.grid.locate(index);
    place.tile_m = place.tile_m * in.cluster_m + (in.cluster_m > 1 ? tile::cluster_rank() : 0);
    place.tile_n = place.tile_n * in.cluster_n + (in.cluster_n > 1 ? tile::cluster_rank() : 0);
    return place;
  };
  const bool splits = in.cluster_k > 1;
  const u32 part = splits ? tile::cluster_rank() : 0;
  const auto range = Loop::k_range(in, part);
  typename Loop::PipelineState at;

  if (warp >= consumer_warps) {
    if constexpr (consumer_warps > 4) tile::shrink_registers_to<producer_registers>();
    if (Loop::produces(warp - consumer_warps)) {
#pragma unroll 1
      for (u32 index = first_index; index < in.grid.count; index += clusters) {
        Loop::template produce<2>(in, warp - consumer_warps, own_tile(index), range,
                                  index == first_index, shared.ring, shared.pipeline, at);
      }
      // The other block's consumers arrive on this block's barriers, so it must not exit first.
      if (pair_blocks > 1) shared.pipeline.drain(at);
    }
    __syncwarp();
    if (splits) Split::arrive_without_sums(false);
  } else {
    if constexpr (consumer_warps > 4) tile::grow_registers_to<consumer_registers>();
    tile::wait_for_predecessor();
    Epilogue finish(p, shared.boxes[warp]);
#pragma unroll 1
    for (u32 index = first_index; index < in.grid.count; index += clusters) {
      const TileGrid::Place place = own_tile(index);
      const TiledResult matrix{{place.batch[0], place.batch[1]}, in.grid.m, in.grid.n};
      const int first_row = place.tile_m * config.tile_m;
      const int first_column = place.tile_n * Epilogue::width;
      E::template prefetch<config.tile_m, Epilogue::width, consumers>(p.views, matrix, first_row,
                                                                      first_column, threadIdx.x);
      const auto release = [&](auto stage) { shared.pipeline.release(stage, pair_blocks, part); };
      // A warpgroup past the edge skips its wgmma, which saves power and so raises the clock.
      if (first_row + warp / 4 * tile::wgmma_rows >= in.grid.m) {
#pragma unroll 1
        for (int step = 0; step < range.steps; ++step, at.advance()) {
          shared.pipeline.wait(at);
          release(at.stage);
        }
        if (splits) Split::arrive_without_sums(true);
        continue;
      }
      float sums[config.tile_n / 2];
      Decoder decoder(in, place.batch, first_column, range.first_k, warp);
      Loop::template consume<false>(decoder, sums, warp / 4 * tile::wgmma_rows, range.steps,
                                    shared.ring, shared.pipeline, at, release);
      if (splits && !shared.split.gather(sums, warp, in.cluster_k)) break;
      finish(sums, matrix, first_row + warp * 16, first_column);
    }
    tile::wait_for_stores<0>();
  }
  if (splits) Split::leave();
}

}  // namespace opkiln::matmul
