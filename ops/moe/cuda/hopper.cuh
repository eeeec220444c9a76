// The persistent grouped GEMM on Hopper, with one block on each SM.
//
// The operands are swapped: 128 rows of a group's weight fill wgmma's 64-row side, and the group's
// rows of a are wgmma's n (the width), chosen for each tile. A ragged group then wastes little, and
// one that fits a tile has its weight read once, by one SM. Only the tall tiles of float8 keep a on
// the 64-row side.
#pragma once

#include "ops/moe/cuda/expert_epilogue.cuh"
#include "ops/moe/cuda/schedule.cuh"
#include "tile/product/main_loop.cuh"
#include "tile/product/persistent_epilogues.cuh"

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
      shared.pipeline.initialize(arrivals(), consumer_warps, p.inputs.cluster_n);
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
      if constexpr (is_wide) tile::shrink_registers_to<gathers ? 72 : (swapped ? 56 : 24)>();
      if constexpr (shares_sm) tile::shrink_registers_to<48>();
      produce(p, shared, warp - consumer_warps);
    } else {
      if constexpr (is_wide) tile::grow_registers_to<gathers ? 216 : (swapped ? 224 : 240)>();
      if constexpr (shares_sm) tile::grow_registers_to<96>();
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
  static constexpr bool copies_scales = config.scales_in_ring;
  static constexpr bool swapped = grouped.is_swapped();
  static constexpr int tile_rows = config.tile_m;
  static constexpr int tile_columns = config.columns();
  static constexpr int box_rows = config.a.box_rows;
  static constexpr int staged_rows = grouped.staged_rows();
  static constexpr int consumers = GroupedConfig::consumers;
  static constexpr int consumer_warps = consumers / tile::warp_size;
  static constexpr int b_warps = copies_scales ? 1 : 2;
  /// The arrival count of a stage's full barrier: one for each thread that issues TMA loads, and
  /// one for each that copies scales or gathered rows.
  static TILE_DEVICE constexpr int arrivals() {
    if constexpr (copies_scales) {
      const bool are_alike =
          Decoder::Scales::AScaleLoader::is_async == Decoder::Scales::BScaleLoader::is_async;
      return 3 + (are_alike ? 1 : 2) * tile::warp_size;
    }
    return gathers ? b_warps + tile::warpgroup_size : 4;
  }
  static constexpr bool shares_sm = grouped.blocks_per_sm() > 1;
  /// The narrowest wgmma. Narrower ones would still wait for the weights, and add compile time.
  static constexpr int least_width =
      shares_sm ? tile_rows : tile::clamp(tile_rows / 2, 16, copies_scales ? 32 : 96);
  /// A group is cut at multiples of this many rows.
  static constexpr int row_step = swapped ? 16 : tile::wgmma_rows;
  static constexpr bool is_wide = tile_rows > (copies_scales ? 96 : 128) || !swapped;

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
    tile::Conditional<swapped, Staging[2], ResultBox[consumer_warps]> staging;
    Pipeline pipeline;
    TileTable<groups, tile_rows, sorts> table;
  };
  static_assert(sizeof(Shared) == grouped.shared_bytes());

  /// This block's tiles, in turn. The blocks of a cluster take neighbouring columns.
  class Tiles {
   public:
    TILE_DEVICE Tiles(const HopperParameters& p, const Shared& shared)
        : shared_(shared),
          shift_(p.inputs.cluster_n - 1),
          columns_((tile::ceil_div<u32>(p.inputs.grid.n, tile_columns) + shift_) >> shift_),
          count_(shared.table.tile_count(columns_)),
          index_(tile::cluster_id()) {}

    TILE_DEVICE bool has_more() const { return index_ < count_; }
    TILE_DEVICE void advance() { index_ += tile::launched_clusters(); }
    /// By a whole warp. Past the end it gives the last tile again.
    TILE_DEVICE GroupTile current() const {
      const GroupTile own = shared_.table.locate(tile::min(index_, count_ - 1), columns_, row_step);
      const int column = ((own.column << shift_) + (blockIdx.x & shift_)) * tile_columns;
      return {tile::uniform(own.group), tile::uniform(own.first_row), tile::uniform(own.rows),
              tile::uniform(column), tile::uniform(own.is_whole_group) != 0};
    }

   private:
    const Shared& shared_;
    u32 shift_;
    u32 columns_;
    u32 count_;
    u32 index_;
  };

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
#pragma unroll 1
    for (Tiles tiles(p, shared); tiles.has_more(); tiles.advance()) {
      if constexpr (gathers) {
        gather(p, shared, tiles.current(), warp, at);
      } else {
        load(p, shared, tiles.current(), warp, at);
      }
    }
    // The other block's consumers arrive on this block's barriers, so it must not exit first.
    if (p.inputs.cluster_n > 1) shared.pipeline.drain(at);
  }

  static TILE_DEVICE void load(const HopperParameters& p, Shared& shared, const GroupTile& own,
                               int warp, PipelineState& at) {
    const auto fill = [&](const auto& loader, auto tiles, const RowScaleLoader<config>& scales) {
      Loop::fill(loader, tiles, 0, steps_of(p), shared.ring, shared.pipeline, at, scales);
    };
    if (warp < b_warps) {
      fill(weight_loader(p, own, warp), &Loop::Stage::b, {});
    } else if (warp == b_warps + 2) {
      if constexpr (copies_scales) copy_scales(p, shared, own, at);
    } else {
      const LoadedRows rows(own, p.inputs.grid.m);
      fill(typename Loop::template ALoader<2, true>(p.inputs.a, {}, rows.begin, rows.end,
                                                    warp - b_warps),
           &Loop::Stage::a, RowScaleLoader<config>(p.inputs, rows.begin, warp - b_warps));
    }
  }

  static TILE_DEVICE void copy_scales(const HopperParameters& p, Shared& shared,
                                      const GroupTile& own, PipelineState& at) {
    const LoopInputs& in = p.inputs;
    const LoadedRows rows(own, in.grid.m);
    Loop::fill_scales(
        0, steps_of(p), shared.pipeline, at,
        typename Decoder::Scales::AScaleLoader(in.a.scales, {}, rows.begin, rows.end, in.grid.k,
                                               shared.pipeline.a),
        typename Decoder::Scales::BScaleLoader(in.b.scales, {own.group, 0}, own.column, in.grid.n,
                                               in.grid.k, shared.pipeline.b));
  }

  /// Copies each pick's row of a with cp.async, eight threads to a line, and loads b with TMA.
  static TILE_DEVICE void gather(const HopperParameters& p, Shared& shared, const GroupTile& own,
                                 int warp, PipelineState& at) {
    constexpr int pass_rows = tile::warpgroup_size / 8;
    constexpr int passes = tile_rows / pass_rows;
    // The first rows go to the warps that load no weights.
    const int warp_row = (3 - warp) * 4;
    const int first_row = warp_row + tile::lane_index() / 8;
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
    const auto load_weights = [&](auto mode, int k) {
      if (warp < b_warps && tile::elect_lane()) {
        tile::Barrier& full = shared.pipeline.full(at.stage);
        full.arrive_expecting(config.stage_lines * weights.bytes());
        weights.load(mode, shared.ring[at.stage].b, k, full);
      }
      __syncwarp();
    };
    const auto load_rows = [&](int k) {
#pragma unroll
      for (int i = 0; i < config.stage_lines; ++i) {
        const bool inside = k + i * depth + first_k < p.inputs.grid.k;
        // Without the select, ptxas loads the base again for each copy.
        const T* column = static_cast<const T*>(p.a.data) + (inside ? k + i * depth + first_k : 0);
        const u32 to = shared.ring[at.stage].a[i].chunk_address(first_row, first_k);
#pragma unroll
        for (int pass = 0; pass < passes; ++pass) {
          if (first_row + pass * pass_rows >= own.rows) continue;
          tile::copy_async(
              to + pass * pass_rows * tile::line_bytes,
              reinterpret_cast<const char*>(column) + tile::u64{sources[pass]} * row_bytes,
              inside ? 16 : 0);
        }
      }
    };
    const auto fill = [&](auto load) {
#pragma unroll 1
      for (int k = 0; k < p.inputs.grid.k; k += Loop::step_depth, at.advance()) {
        shared.pipeline.wait_until_free(at);
        load(k);
        shared.pipeline.full(at.stage).arrive_after_copies();
      }
    };
    // Decoding takes most of an SM's issue slots, so each warp runs only the loads that it has.
    if (config.is_packed() && passes <= 2) {
      const bool has_rows = warp_row < own.rows;
      if (warp >= b_warps) return has_rows ? fill(load_rows) : fill([](int) {});
      if (!has_rows)
        return weights.with_mode([&](auto mode) { fill([&](int k) { load_weights(mode, k); }); });
    }
    fill([&](int k) {
      weights.with_mode([&](auto mode) { load_weights(mode, k); });
      load_rows(k);
    });
  }

  /// Multiplies at the least width, from `width` up, that holds `rows`. Each width has sums of its
  /// own, since ptxas serialises wgmma whose registers overlap in part.
  template <int width>
  static TILE_DEVICE void multiply(const HopperParameters& p, Shared& shared, Decoder& decoder,
                                   int rows, int warp, PipelineState& at, Rounded& rounded,
                                   auto affine_of) {
    constexpr int wider = tile::min(width + (3 * width < 2 * tile_rows ? 32 : 16), tile_rows);
    if (width < tile_rows && rows > width) {
      if constexpr (width < tile_rows)
        multiply<wider>(p, shared, decoder, rows, warp, at, rounded, affine_of);
    } else {
      float sums[width / 2] = {};  // Uninitialised, every width's sums would be live at once.
      Loop::template consume<true>(decoder, sums, warp / 4 * tile::wgmma_rows, steps_of(p),
                                   shared.ring, shared.pipeline, at, [&](auto stage) {
                                     // The short tiles have no clusters.
                                     tile_rows <= 32
                                         ? shared.pipeline.release(stage)
                                         : shared.pipeline.release(stage, p.inputs.cluster_n);
                                   });
      const typename E::Affine affine = affine_of();
#pragma unroll
      for (int i = 0; i < width / 4; ++i) {
        rounded[i / 4].blocks[i % 4] =
            tile::pack_pair<Out>(affine(sums[2 * i], i % 2), affine(sums[2 * i + 1], i % 2));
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
    Tiles tiles(p, shared);
    if (!tiles.has_more()) return;
    const auto decoder_of = [&](const GroupTile& own) {
      return Decoder(p.inputs,
                     {{own.group, 0}, LoadedRows(own, p.inputs.grid.m).begin, own.column, 0}, warp);
    };
    GroupTile next = tiles.current();
    Decoder decoder = decoder_of(next);
    using Affine = tile::Conditional<swapped, TileAffine<E, config, !is_wide>, NoAffine>;
    Affine affine(p, next, warp);
    // The next tile's first scales load during this one's epilogue.
    const auto look_ahead = [&] {
      tiles.advance();
      next = tiles.current();
      affine = Affine(p, next, warp);
      decoder = decoder_of(next);
    };
#pragma unroll 1
    while (tiles.has_more()) {
      const GroupTile own = next;
      const int begin = tile::uniform(LoadedRows(own, p.inputs.grid.m).begin);
      const int width = tile::uniform(own.first_row + own.rows - begin);
      if constexpr (swapped) {
        Rounded rounded = {};
        multiply<least_width>(p, shared, decoder, width, warp, at, rounded,
                              [&] { return affine.get(p, own, warp); });
        look_ahead();
        finish(p, shared, rounded, own, begin, width, warp, buffer);
      } else {
        consume_waves<config.waves>(p, shared, decoder, own, begin, width, warp, at, look_ahead);
      }
    }
  }

  /// Each warpgroup takes 64 rows of every 128, as far as the tile has them.
  template <int waves>
  static TILE_DEVICE void consume_waves(const HopperParameters& p, Shared& shared, Decoder& decoder,
                                        const GroupTile& own, int begin, int rows, int warp,
                                        PipelineState& at, auto look_ahead) {
    constexpr int wave_rows = consumer_warps * 16;
    constexpr int count = config.tile_n / 2;
    const auto release = shared.pipeline.releaser(p.inputs.cluster_n);
    if constexpr (waves == 0) {
      Loop::skip(steps_of(p), shared.pipeline, at, release);
      look_ahead();
    } else if (rows <= (waves - 1) * wave_rows + warp / 4 * tile::wgmma_rows) {
      consume_waves<waves - 1>(p, shared, decoder, own, begin, rows, warp, at, look_ahead);
    } else {
      float sums[waves * count];
      Loop::template consume<false>(decoder, sums, warp / 4 * tile::wgmma_rows, steps_of(p),
                                    shared.ring, shared.pipeline, at, release);
      look_ahead();
      const TiledResult matrix{{own.group, 0}, begin + rows, p.inputs.grid.n};
#pragma unroll
      for (int wave = 0; wave < waves; ++wave) {
        const int row = begin + wave * wave_rows + warp * 16;
        finish_rows<E>(reinterpret_cast<const float(&)[count]>(sums[wave * count]), p.views, matrix,
                       row, own.column, [&](int, const tile::Fragment* fragments, int column) {
                         store_box(p, shared.staging[warp], fragments, own, row, column);
                       });
      }
    }
  }

  /// By a warp. TMA would also write the rows of other groups.
  static TILE_DEVICE void store_box(const HopperParameters& p, ResultBox& box,
                                    const tile::Fragment* fragments, const GroupTile& own,
                                    int first_row, int first_column) {
    using Vector = tile::Vector<Out, vector_width>;
    const u32 lane = tile::fresh_lane_index();
    const int column = first_column + lane % 8 * vector_width;
    __syncwarp();
    box.fill(fragments);
    __syncwarp();
#pragma unroll
    for (int pass = 0; pass < 16; pass += 4) {
      const u32 line = pass + lane / 8;
      const int row = first_row + line;
      const void* from = box.from_row(line) + (lane % 8 ^ line % 8) * vector_width;
      tile::store_vector_if(
          row >= own.first_row && row < own.first_row + own.rows && column < p.inputs.grid.n,
          p.views[0].at<Out>(row, 0) + column,
          *static_cast<const Vector*>(__builtin_assume_aligned(from, 16)));
    }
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
    Out* const out = p.views[0].at<Out>(begin + own_row, 0) + own.column + own_column;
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
        if constexpr (!tile::is_same<typename E::Activation, void>) {
          const Vector up = read((config.parts - 1) * tile_columns + own_column);
          values = Vector::generate(
              [&](int i) { return tile::apply_to_pair<typename E::Activation>(values[i], up[i]); });
        }
        const int row = first + pass + own_row;
        tile::store_vector_if(row >= skipped && row < width,
                              out + (first + pass) * p.views[0].row_stride, values);
      }
    }
  }

  static TILE_DEVICE void clear(const HopperParameters& p, int warp, int begin, int end) {
#pragma unroll 1
    for (int row = begin + blockIdx.x; row < end; row += gridDim.x) {
#pragma unroll 1
      for (int i = (warp * tile::warp_size + tile::fresh_lane_index()) * vector_width;
           i < p.inputs.grid.n; i += consumers * vector_width) {
        tile::store_vector(p.views[0].at<Out>(row, i), tile::Vector<Out, vector_width>{});
      }
    }
  }
};

}  // namespace opkiln::moe
