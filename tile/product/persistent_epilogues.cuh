// How the persistent kernel's sums leave their registers, while the ring loads the next tile.
#pragma once

#include "tile/product/epilogue.cuh"
#include "tile/shared_tile.cuh"
#include "tile/tma.cuh"

namespace tile::gemm {

/// 16 rows by 64 columns of 16-bit results, on their way out. The layout is the same for float16.
struct ResultBox : SharedPanel<bfloat16, 16, true> {
  static constexpr int groups = tile_depth / 16;

  TILE_DEVICE void fill(const Fragment* fragments) {
#pragma unroll
    for (int g = 0; g < groups; ++g)
      store_fragment(fragment_address(Side::left, 0, 16 * g), fragments[g]);
  }
};

/// Takes one warp's 16 rows of sums through the epilogue, in registers. Where they fit boxes,
/// `send(result, fragments, column)` takes each 64 columns. Otherwise it stores them itself.
template <class E, int count, class Send>
TILE_DEVICE void finish_rows(const float (&sums)[count], const View* views,
                             const TiledResult& matrix, int first_row, int first_column,
                             Send send) {
  constexpr int width = 2 * count / E::accumulators;
  constexpr int groups = width / 16;
  static_assert(width % 16 == 0);
  constexpr int box_groups = ResultBox::groups;
  constexpr bool by_boxes = stores_by_boxes(E::packed_output, E::has_half_outputs, width);
  // Operands are loaded for this many groups at once, as far as registers allow.
  constexpr int groups_together = by_boxes && E::view_count <= 3 ? box_groups : 1;
  const int lane = threadIdx.x % warp_size;
  // A group is 16 columns, in which a thread has four pairs.
  const auto row_of = [&](int pair) { return first_row + lane / 4 + pair % 2 * 8; };
  const auto column_of = [&](int pair) { return first_column + pair / 2 * 8 + lane % 4 * 2; };
  [[maybe_unused]] Fragment rounded[E::result_count][groups];
#pragma unroll
  for (int first = 0; first < groups; first += groups_together) {
    const int end = min(first + groups_together, groups);
    typename E::template Columns<2> runs[4 * groups_together];
#pragma unroll
    for (int pair = 4 * first; pair < 4 * end; ++pair) {
      runs[pair - 4 * first].load(views, matrix, row_of(pair), column_of(pair));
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
        run.pack([&](int r, u32 word) { rounded[r][pair / 4].blocks[pair % 4] = word; });
      } else {
        run.store(views, matrix, row_of(pair), column_of(pair));
      }
    }
    // A last box that would be partial starts earlier, and writes some columns again.
    if (by_boxes && (end % box_groups == 0 || end == groups)) {
#pragma unroll
      for (int r = 0; r < E::result_count; ++r) {
        send(r, &rounded[r][end - box_groups], first_column + 16 * (end - box_groups));
      }
    }
  }
}

/// For a on wgmma's 64-row side, where a warp holds 16 rows of the result. They leave by TMA,
/// asynchronously: the warp moves on, even to the next tile.
template <class E, TileConfig config>
struct WarpEpilogue {
  static constexpr int box_count = PersistentBlock(config).boxes_per_warp;

  static TILE_DEVICE void run(const float (&sums)[config.tile_n / 2], ResultBox* boxes,
                              int& next_box, const PersistentParameters<E::view_count>& p,
                              const TiledResult& matrix, int row, int first_column) {
    const auto send = [&](int result, const Fragment* fragments, int column) {
      const bool leader = threadIdx.x % warp_size == 0;
      ResultBox& box = boxes[next_box];
      next_box = next_box + 1 == box_count ? 0 : next_box + 1;
      if (leader) wait_for_stores<box_count - 1>();
      __syncwarp();
      box.fill(fragments);
      fence_async_proxy();
      __syncwarp();
      if (leader)
        store_box(p.results[result], {column, row, matrix.batch[0], matrix.batch[1]}, &box);
    };
    finish_rows<E>(sums, p.views, matrix, row, first_column, send);
  }
};

/// For swapped operands, if the epilogue of a column needs nothing but its own sums and scalars. It
/// then runs in registers, and the results are transposed into the stage that was multiplied last.
/// They leave it by TMA, while the next tile starts.
template <class E, TileConfig config>
struct ColumnEpilogue {
  static constexpr bool suits =
      config.parts == 1 && E::result_count == 1 && E::has_columnwise_operands &&
      stores_by_boxes(E::packed_output, E::has_half_outputs, config.columns());
  using Staging = SharedPanel<bfloat16, config.tile_m, true>[config.tile_n / wgmma_rows];

  /// The warp must call wait_for_stores() before it releases the stage.
  static TILE_DEVICE void run(const float (&sums)[config.tile_m / 2], Staging& staging,
                              const PersistentParameters<E::view_count>& p,
                              const TiledResult& matrix, int first_row, int first_column,
                              int warp) {
    static_assert(sizeof(Staging) <= config.stage_bytes());
    auto& panel = staging[warp / 4];
    typename E::template Columns<1> columns[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      columns[half].load(
          p.views, matrix, first_row,
          first_column + warp * 16 + half * 8 + static_cast<int>(fresh_lane_index() / 4));
    }
    const auto result = [&](int index) {
      auto& column = columns[index / 2 % 2];
      column.inputs[0][0].real = sums[index];
      column.apply();
      return column.results[0][0];
    };
#pragma unroll
    for (int row = 0; row < config.tile_m; row += 16) {
      Fragment rounded;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Scalar pair[2] = {result(row / 2 + 2 * i), result(row / 2 + 2 * i + 1)};
        rounded.blocks[i] = ScalarVector<typename E::Output, 2>::of(pair).packed.words[0];
      }
      store_transposed_fragment(panel.fragment_address(Side::right, row, warp % 4 * 16), rounded);
    }
    fence_async_proxy();
    named_barrier_sync<warpgroup_size>(2 + warp / 4);
    const int column = first_column + warp / 4 * wgmma_rows;
    const int row = warp % 4 * config.result_box_rows();
    if (lane_index() == 0 && column < matrix.n && first_row + row < matrix.m) {
      store_box(p.results[0], {column, first_row + row, matrix.batch[0], matrix.batch[1]},
                panel.from_row(row));
    }
  }
};

/// For swapped operands, where a warp holds 16 columns of the result for all of the tile's rows.
/// Each warpgroup transposes its sums, half at a time, through the stage that it multiplied last.
template <class E, TileConfig config>
struct SwappedEpilogue {
  static constexpr int rows = config.tile_m / 2;
  static constexpr int pitch = sums_pitch(wgmma_rows);
  using Staging = float[config.tile_n / wgmma_rows][rows][pitch];

  /// Which 16 rows of b's tile a warp takes. A gate and its value must meet in one warpgroup.
  static TILE_DEVICE int slab_of(int warp) {
    if constexpr (config.parts == 1) return warp;
    return warp % 4 / 2 * (config.columns() / 16) + warp / 4 * 2 + warp % 2;
  }

  static TILE_DEVICE void run(const float (&sums)[rows], Staging& staging, const View* views,
                              const TiledResult& matrix, int first_row, int first_column,
                              int warp) {
    constexpr int width = wgmma_rows / config.parts;
    constexpr int pass_rows = 16;
    constexpr int count = pass_rows * width / warpgroup_size;  // The columns that a thread takes.
    // The operands of this many passes load together, as far as registers allow.
    constexpr int together = E::view_count <= 2 && rows % 64 == 0 ? 4 : 2;
    static_assert(rows % (together * pass_rows) == 0);
    static_assert(sizeof(Staging) <= config.stage_bytes());
    auto& buffer = staging[warp / 4];
    const u32 lane = fresh_lane_index();
    const u32 thread = warp % 4 * warp_size + lane;
    const int own_row = thread / (width / count);
    const int own_column = thread % (width / count) * count;
    const int column = first_column + warp / 4 * width + own_column;
    // A thread reads four columns at once. If it takes eight, neighbours' reads would share banks,
    // so the second four of each eight lie apart.
    const auto place_of = [](u32 column) {
      return count == 8 ? column / 8 * 4 + column % 4 + column / 4 % 2 * (pitch - 32) : column;
    };
    float* const to = &buffer[lane % 4 * 2][place_of(warp % 4 * 16 + lane / 4)];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (half > 0) named_barrier_sync<warpgroup_size>(2 + warp / 4);
#pragma unroll
      for (int i = 0; i < rows / 2; ++i) {
        to[(i / 4 * 8 + i % 2) * pitch + place_of(i / 2 % 2 * 8)] = sums[half * rows / 2 + i];
      }
      named_barrier_sync<warpgroup_size>(2 + warp / 4);
#pragma unroll 1
      for (int first = own_row; first < rows; first += together * pass_rows) {
        const int row = first_row + half * rows + first;
        typename E::template Columns<count> runs[together];
#pragma unroll
        for (int r = 0; r < together; ++r) {
          runs[r].load(views, matrix, row + r * pass_rows, column);
#pragma unroll
          for (int i = 0; i < config.parts * count; i += 4) {
            const auto values = *static_cast<const Vector<float, 4>*>(__builtin_assume_aligned(
                &buffer[first + r * pass_rows]
                       [place_of(own_column) + place_of(i / count * width + i % count)],
                16));
#pragma unroll
            for (int e = 0; e < 4; ++e) runs[r].inputs[i / count][i % count + e].real = values[e];
          }
        }
#pragma unroll
        for (int r = 0; r < together; ++r) {
          runs[r].apply();
          runs[r].store(views, matrix, row + r * pass_rows, column);
        }
      }
    }
    fence_async_proxy();  // TMA writes the stage next.
    __syncwarp();
  }
};

}  // namespace tile::gemm
