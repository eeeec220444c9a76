// The persistent grouped GEMM on Hopper, with one block on each SM.
//
// The operands are swapped: 128 rows of a group's weight fill wgmma's 64-row side, and the group's
// rows of a are wgmma's n (the width), chosen for each tile. A ragged group then wastes little, and
// one that fits a tile has its weight read once, by one SM.
#pragma once

#include "ops/moe/cuda/schedule.cuh"
#include "tile/product/epilogue.cuh"
#include "tile/product/main_loop.cuh"

namespace opkiln::moe {

/// The tile table has room for `groups`. Without `sorts`, each pick is a group of its own. With
/// `gathers`, the producers gather each pick's row of a by its token.
template <class Decoder, class E, int groups, bool sorts, bool gathers>
class HopperProduct {
 public:
  static TILE_DEVICE void run(const HopperParameters& p) {
    Shared& shared = tile::shared_memory<Shared>();
    const int warp = tile::warp_index();
    if (warp == consumer_warps && tile::elect_lane()) {
      tile::prefetch_descriptor(p.inputs.b.whole);
      shared.pipeline.initialize(arrivals, consumer_warps, p.inputs.cluster_n);
    }
    __syncwarp();
    if (!p.inputs.constant_b) tile::wait_for_predecessor();
    tile::release_successor();
    if (warp == 0) shared.table.fill(p);
    if (p.inputs.cluster_n > 1) {
      tile::cluster_sync_shared();
    } else {
      __syncthreads();
    }

    if (warp >= consumer_warps) {
      if constexpr (is_wide) tile::shrink_registers_to<gathers ? 72 : 56>();
      produce(p, shared, warp - consumer_warps);
    } else {
      if constexpr (is_wide) tile::grow_registers_to<gathers ? 216 : 224>();
      tile::wait_for_predecessor();
      consume(p, shared, warp);
    }
  }

 private:
  using Loop = MainLoop<Decoder>;
  using T = typename Loop::Element;
  using Out = typename E::Output;
  static constexpr TileConfig config = Loop::config;
  static constexpr GroupedConfig grouped{config, groups};
  static constexpr bool is_fp8 = config.has_scale_warps();
  static constexpr int tile_rows = config.tile_m;
  static constexpr int tile_columns = config.columns();
  static constexpr int box_rows = config.a.box_rows;
  static constexpr int staged_rows = grouped.staged_rows();
  static constexpr int consumers = GroupedConfig::consumers;
  static constexpr int consumer_warps = consumers / tile::warp_size;
  static constexpr int b_warps = is_fp8 ? 1 : 2;
  /// The arrival count of a stage's full barrier: one for each thread that issues TMA loads, and
  /// one for each that copies scales or gathered rows.
  static constexpr int arrivals =
      gathers ? b_warps + tile::warpgroup_size : (is_fp8 ? 3 + tile::warp_size : 4);
  /// The narrowest wgmma. Narrower ones would still wait for the weights, and add compile time.
  static constexpr int least_width = tile::clamp(tile_rows / 2, 16, is_fp8 ? 32 : 96);
  static constexpr bool is_wide = tile_rows > (is_fp8 ? 96 : 128);

  using PipelineState = typename Loop::PipelineState;
  using Staging = tile::SharedTile<Out, staged_rows, config.tile_n>;
  using Rounded = tile::Fragment[tile_rows / 16];
  using BLoader = typename Decoder::template Loader<b_warps, b_warps == 2>;
  static constexpr int depth = Loop::ATile::columns;

  /// Rows gathered by cp.async, unlike TMA boxes, need a proxy fence before wgmma reads them.
  struct Pipeline : Loop::Pipeline {
    TILE_DEVICE void wait(const PipelineState& at) {
      Loop::Pipeline::wait(at);
      if constexpr (gathers) tile::fence_async_proxy();
    }
  };

  struct Shared {
    typename Loop::Stage ring[config.stages];
    Staging staging[2];
    Pipeline pipeline;
    TileTable<groups, tile_rows, sorts> table;
  };
  static_assert(sizeof(Shared) == grouped.shared_bytes());

  /// Calls body(tile) for each of this block's tiles. The blocks of a cluster take neighbouring
  /// columns.
  template <class Body>
  static TILE_DEVICE void for_each_tile(const HopperParameters& p, const Shared& shared,
                                        Body body) {
    const u32 shift = p.inputs.cluster_n - 1;
    const u32 columns = (tile::ceil_div<u32>(p.inputs.grid.n, tile_columns) + shift) >> shift;
    const u32 count = shared.table.tile_count(columns);
#pragma unroll 1
    for (u32 index = blockIdx.x >> shift; index < count; index += gridDim.x >> shift) {
      GroupTile own = shared.table.locate(index, columns);
      own.column = ((own.column << shift) + (blockIdx.x & shift)) * tile_columns;
      body(own);
    }
  }

  /// The rows of a that are loaded for a tile. Whole boxes include some rows of the next group,
  /// which is harmless. TMA is slow past the end of a, so there the range is shifted back.
  struct LoadedRows {
    TILE_DEVICE LoadedRows(const GroupTile& own, int m) {
      const int rows = tile::ceil_div<u32>(own.rows, box_rows) * box_rows;
      begin = gathers ? own.first_row : tile::max(tile::min(own.first_row, m - rows), 0);
      end = tile::min(begin + rows, m);
    }
    int begin;
    int end;
  };

  static TILE_DEVICE int steps_of(const HopperParameters& p) {
    return tile::ceil_div<u32>(p.inputs.grid.k, Loop::step_depth);
  }

  static TILE_DEVICE BLoader weight_loader(const HopperParameters& p, const GroupTile& own,
                                           int warp) {
    BLoader loader(p.inputs.b, {own.group, 0}, own.column, p.inputs.grid.n, warp);
    if (own.is_whole_group) loader.read_once();
    return loader;
  }

  /// The first `b_warps` warps load b, the next two load a, and any left copies the scales. If a is
  /// gathered, all four warps copy its rows instead.
  static TILE_DEVICE void produce(const HopperParameters& p, Shared& shared, int warp) {
    PipelineState at;
    if (warp >= b_warps || gathers) {
      if (!gathers && tile::elect_lane()) tile::prefetch_descriptor(p.inputs.a.whole);
      tile::wait_for_predecessor();
    }
    for_each_tile(p, shared, [&](const GroupTile& own) {
      if constexpr (gathers) {
        gather(p, shared, own, warp, at);
      } else {
        if (warp == b_warps + 2) {
          if constexpr (is_fp8) copy_scales(p, shared, own, at);
        } else if (tile::elect_lane()) {
          load(p, shared, own, warp, at);
        }
        __syncwarp();
        at = PipelineState::after(at.phase * config.stages + at.stage + steps_of(p));
      }
    });
    // The other block's consumers arrive on this block's barriers, so it must not exit first.
    if (p.inputs.cluster_n > 1) shared.pipeline.drain(at);
  }

  static TILE_DEVICE void load(const HopperParameters& p, Shared& shared, const GroupTile& own,
                               int warp, PipelineState at) {
    const auto fill = [&](const auto& loader, auto tiles) {
      Loop::fill(loader, tiles, 0, steps_of(p), shared.ring, shared.pipeline, at);
    };
    if (warp < b_warps) {
      fill(weight_loader(p, own, warp), &Loop::Stage::b);
    } else {
      const LoadedRows rows(own, p.inputs.grid.m);
      fill(typename Loop::template ALoader<2, true>(p.inputs.a, {}, rows.begin, rows.end,
                                                    warp - b_warps),
           &Loop::Stage::a);
    }
  }

  static TILE_DEVICE void copy_scales(const HopperParameters& p, Shared& shared,
                                      const GroupTile& own, PipelineState at) {
    const LoopInputs& in = p.inputs;
    const LoadedRows rows(own, in.grid.m);
    Loop::fill_scales(0, steps_of(p), shared.pipeline, at,
                      typename Decoder::AScaleLoader(in.a.scales, {}, rows.begin, rows.end,
                                                     in.grid.k, shared.pipeline.a),
                      typename Decoder::BScaleLoader(in.b.scales, {own.group, 0}, own.column,
                                                     in.grid.n, in.grid.k, shared.pipeline.b));
  }

  /// Copies each pick's row of a with cp.async, eight threads to a line, and loads b with TMA.
  static TILE_DEVICE void gather(const HopperParameters& p, Shared& shared, const GroupTile& own,
                                 int warp, PipelineState& at) {
    constexpr int pass_rows = tile::warpgroup_size / 8;
    constexpr int passes = tile_rows / pass_rows;
    const int first_row = warp * 4 + tile::lane_index() / 8;
    const int first_k = tile::lane_index() % 8 * 8;
    const u32 row_bytes = p.a.row_stride * sizeof(T);
    u32 sources[passes];
#pragma unroll
    for (int pass = 0; pass < passes; ++pass) {
      const int row = tile::min(first_row + pass * pass_rows, own.rows - 1);
      sources[pass] =
          sorts ? p.groups.sources[own.first_row + row] : p.picks.token_of(own.first_row);
    }
    const BLoader weights = weight_loader(p, own, warp);
#pragma unroll 1
    for (int k = 0; k < p.inputs.grid.k; k += Loop::step_depth, at.advance()) {
      auto& stage = shared.ring[at.stage];
      tile::Barrier& full = shared.pipeline.full(at.stage);
      shared.pipeline.wait_until_free(at);
      if (warp < b_warps && tile::elect_lane()) {
        full.arrive_expecting(config.stage_lines * weights.bytes());
        weights.load(stage.b, k, full);
      }
      __syncwarp();
#pragma unroll
      for (int i = 0; i < config.stage_lines; ++i) {
        const bool inside = k + i * depth + first_k < p.inputs.grid.k;
        const T* column = static_cast<const T*>(p.a.data) + (inside ? k + i * depth + first_k : 0);
        const u32 to = stage.a[i].chunk_address(first_row, first_k);
#pragma unroll
        for (int pass = 0; pass < passes; ++pass) {
          if (first_row + pass * pass_rows >= own.rows) continue;
          tile::copy_async(
              to + pass * pass_rows * tile::line_bytes,
              reinterpret_cast<const char*>(column) + tile::u64{sources[pass]} * row_bytes,
              inside ? 16 : 0);
        }
      }
      full.arrive_after_copies();
    }
  }

  /// Multiplies at the least width, from `width` up, that holds `rows`. Each width has sums of its
  /// own, since ptxas serialises wgmma whose registers overlap in part.
  template <int width>
  static TILE_DEVICE void multiply(const HopperParameters& p, Shared& shared, Decoder& decoder,
                                   int rows, int warp, PipelineState& at, Rounded& rounded) {
    constexpr int wider = tile::min(width + (3 * width < 2 * tile_rows ? 32 : 16), tile_rows);
    if (width < tile_rows && rows > width) {
      if constexpr (width < tile_rows) multiply<wider>(p, shared, decoder, rows, warp, at, rounded);
    } else {
      float sums[width / 2] = {};  // Uninitialised, every width's sums would be live at once.
      Loop::template consume<true>(
          decoder, sums, warp / 4 * tile::wgmma_rows, steps_of(p), shared.ring, shared.pipeline, at,
          [&](auto stage) { shared.pipeline.release(stage, p.inputs.cluster_n); });
#pragma unroll
      for (int i = 0; i < width / 4; ++i) {
        rounded[i / 4].blocks[i % 4] = tile::pack_pair<Out>(sums[2 * i], sums[2 * i + 1]);
      }
    }
  }

  static TILE_DEVICE void consume(const HopperParameters& p, Shared& shared, int warp) {
    if constexpr (sorts) {
      if (p.groups.clears_rest) {
        clear(p, warp, 0, shared.table.first_row());
        clear(p, warp, shared.table.end_row(), p.inputs.grid.m);
      }
    }
    PipelineState at;
    int buffer = 0;
    for_each_tile(p, shared, [&](const GroupTile& own) {
      const int begin = tile::uniform(LoadedRows(own, p.inputs.grid.m).begin);
      const int width = tile::uniform(own.first_row + own.rows - begin);
      Rounded rounded = {};
      Decoder decoder(p.inputs, {own.group, 0}, own.column, 0, warp);
      multiply<least_width>(p, shared, decoder, width, warp, at, rounded);
      finish(p, shared, rounded, own, begin, width, warp, buffer);
    });
  }

  /// The epilogue: transposes the sums through shared memory, and combines gate and up there.
  static TILE_DEVICE void finish(const HopperParameters& p, Shared& shared, const Rounded& rounded,
                                 const GroupTile& own, int begin, int width, int warp,
                                 int& buffer) {
    using Vector = tile::Vector<Out, vector_width>;
    constexpr int line_threads = tile_columns / vector_width;
    constexpr int pass_rows = consumers / line_threads;
    const u32 thread = warp * tile::warp_size + tile::fresh_lane_index();
    const int own_row = thread / line_threads;
    const int own_column = thread % line_threads * vector_width;
    const int skipped = own.column + own_column < p.inputs.grid.n ? own.first_row - begin : width;
    Out* const out = p.out.at<Out>(begin + own_row, 0) + own.column + own_column;
#pragma unroll
    for (int first = 0; first < tile_rows; first += staged_rows) {
      if (first >= width) break;
      Staging& staging = shared.staging[buffer];
      buffer ^= 1;
#pragma unroll
      for (int row = 0; row < tile::min(staged_rows, tile_rows - first); row += 16) {
        tile::store_transposed_fragment(
            staging.panels[warp / 4].fragment_address(tile::Side::right, row, warp % 4 * 16),
            rounded[(first + row) / 16]);
      }
      tile::sync_threads<consumers>();
#pragma unroll
      for (int pass = 0; pass < staged_rows; pass += pass_rows) {
        if (staged_rows < pass_rows && own_row >= staged_rows) break;
        const auto read = [&](int column) {
          return *static_cast<const Vector*>(
              __builtin_assume_aligned(&staging.at(pass + own_row, column), 16));
        };
        Vector values = read(own_column);
        if constexpr (config.parts == 2) {
          const Vector up = read(tile_columns + own_column);
          values = Vector::generate(
              [&](int i) { return tile::apply_to_pair<typename E::Expression>(values[i], up[i]); });
        }
        const int row = first + pass + own_row;
        tile::store_vector_if(row >= skipped && row < width,
                              out + (first + pass) * p.out.row_stride, values);
      }
    }
  }

  static TILE_DEVICE void clear(const HopperParameters& p, int warp, int begin, int end) {
#pragma unroll 1
    for (int row = begin + blockIdx.x; row < end; row += gridDim.x) {
#pragma unroll 1
      for (int i = (warp * tile::warp_size + tile::fresh_lane_index()) * vector_width;
           i < p.inputs.grid.n; i += consumers * vector_width) {
        tile::store_vector(p.out.at<Out>(row, i), tile::Vector<Out, vector_width>{});
      }
    }
  }
};

}  // namespace opkiln::moe
