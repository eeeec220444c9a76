// Copies from global to shared memory, and a ring of stages that `produce` fills while `kernel`
// works on the earlier ones.
#pragma once

#include "tile/block.cuh"
#include "tile/global_view.cuh"
#include "tile/shared_tile.cuh"
#include "tile/stages.cuh"

namespace tile {
namespace detail {

template <class Tile, class View>
TILE_DEVICE void check_copy() {
  static_assert(is_same<typename Tile::Element, typename View::Element>,
                "a copy does not convert: give the SharedTile the tensor's element type");
  static_assert(Tile::columns % Tile::chunk_elements == 0,
                "a copied tile's rows are a multiple of 16 bytes long");
}

/// Starts this thread's share of a tile's 16-byte cp.async copies, with zeros past the edges.
template <int threads, class Tile, class View>
TILE_DEVICE void copy_chunks(Tile& tile, const View& matrix, int first_row, int first_column,
                             int thread) {
  using T = typename Tile::Element;
  constexpr int size = Tile::chunk_elements;
  constexpr u32 row_chunks = Tile::columns / size;
  const bool is_aligned = View::access.aligned && first_column % size == 0;
#pragma unroll 1
  for (u32 chunk = thread; chunk < Tile::rows * row_chunks; chunk += threads) {
    T* const to = &tile.at(chunk / row_chunks, chunk % row_chunks * size);
    const int row = first_row + chunk / row_chunks;
    const int column = first_column + chunk % row_chunks * size;
    const T* const from = matrix.address(row, column);
    if (is_aligned) {
      const int count = matrix.holds(row, column) ? min(matrix.columns - column, size) : 0;
      copy_async(shared_address(to), from, count * sizeof(T));
    } else {
#pragma unroll 2
      for (int i = 0; i < size; ++i) {
        to[i] = matrix.holds(row, column + i) ? from[i * matrix.column_stride] : T{};
      }
    }
  }
}

/// Waits for this thread's copy_chunks(), so that mma and wgmma see them after the next barrier.
TILE_DEVICE void finish_chunks() {
  commit_copies();
  wait_for_copies<0>();
  if constexpr (is_hopper) fence_async_proxy();
}

}  // namespace detail

/// A blocking copy by the whole block. Use a Pipeline to overlap copies with compute.
template <class T, int rows, int columns, class View>
TILE_DEVICE void copy(SharedTile<T, rows, columns>& tile, const View& view, int row, int column) {
  const auto matrix = view_of<2>(view);
  detail::check_copy<SharedTile<T, rows, columns>, decltype(matrix)>();
  sync_block();
  detail::copy_chunks<block_threads>(tile, matrix, row, column, threadIdx.x);
  detail::finish_chunks();
  sync_block();
}

namespace detail {

/// Calls `visit(shared address, global address, is inside)` for each of this lane's 16-byte chunks.
/// Eight lanes take a 128-byte line.
template <class Tile, class View, class Visit>
TILE_DEVICE void for_each_warp_chunk(Tile& tile, const View& matrix, int row, int column,
                                     Visit visit) {
  check_copy<Tile, View>();
  static_assert(View::access.alignment == 16,
                "name this tensor in the kernel's 'aligned', with 16");
  const int first = lane_index() % 8 * Tile::chunk_elements;
  auto* at = matrix.address(row + lane_index() / 8, column + first);
#pragma unroll
  for (int down = 0; down < Tile::rows; down += 4, at += 4 * matrix.row_stride) {
    const int r = down + lane_index() / 8;
#pragma unroll
    for (int c = 0; c < Tile::columns; c += Tile::panel_columns) {
      if (c + Tile::panel_columns > Tile::columns && c + first >= Tile::columns) continue;
      visit(&tile.at(r, first) + c * Tile::rows, at + c, matrix.holds(row + r, column + c + first));
    }
  }
}

}  // namespace detail

/// One warp starts cp.async copies into a tile, with zeros past the edges. The matrix has aligned
/// rows, and `column` is at a multiple of 16 bytes. The caller sees to the barrier.
template <class T, int rows, int columns, class View>
TILE_DEVICE void start_copy_by_warp(SharedTile<T, rows, columns>& tile, const View& matrix, int row,
                                    int column) {
  detail::for_each_warp_chunk(tile, matrix, row, column, [](T* to, const T* from, bool is_inside) {
    copy_async(shared_address(to), from, is_inside ? 16 : 0);
  });
}

/// The reverse. Each lane reads the chunks that it would fill, so a copy may follow at once.
template <class T, int rows, int columns, class View>
TILE_DEVICE void store_by_warp(const View& matrix, const SharedTile<T, rows, columns>& tile,
                               int row, int column) {
  using Chunk = Vector<T, 16 / sizeof(T)>;
  uint4 chunks[rows / 4 * ceil_div(columns * int{sizeof(T)}, line_bytes)];
  int i = 0;
  detail::for_each_warp_chunk(tile, matrix, row, column, [&](const T* from, T*, bool) {
    chunks[i++] = *reinterpret_cast<const uint4*>(from);
  });
  i = 0;
  detail::for_each_warp_chunk(tile, matrix, row, column, [&](const T*, T* to, bool is_inside) {
    store_vector_if(is_inside, to, bit_cast<Chunk>(chunks[i++]));
  });
}

/// A member of the kernel's shared struct. A Stage is a SharedTile, or a struct of them.
template <class Stage, int stages>
struct Pipeline {
  static_assert(stages >= 1, "a Pipeline needs at least one stage");

  TILE_DEVICE Pipeline() { barriers.initialize(producer_warps, block_warps); }

  Stage ring[stages];
  StageBarriers<stages> barriers;
};

/// How many stages fit in shared memory beside `other_bytes`, up to `most`.
template <class Stage>
TILE_PORTABLE constexpr int stages_that_fit(int most = 8, int other_bytes = 0) {
  return clamp((shared_limit - other_bytes - 1024) / static_cast<int>(sizeof(Stage)), 1, most);
}

/// Starts the copies of one stage: `copy(tile, matrix, row, column)`.
class Copier {
 public:
  TILE_DEVICE Copier(Barrier& full, int warp) : full_(full), warp_(warp) {}

  template <class Tile, class View>
  TILE_DEVICE void operator()(Tile& tile, const View& view, int row, int column) {
    const auto matrix = view_of<2>(view);
    using Matrix = decltype(matrix);
    constexpr int box = Matrix::access.box_rows;
    detail::check_copy<Tile, Matrix>();
    static_assert(Matrix::access.tiled_axis >= 0,
                  "name this tensor in the op's 'tiles', with the axis that the tile's rows run "
                  "along, and keep that axis and the last one in the view");
    static_assert(Tile::rows % box == 0 && Tile::columns % tile_depth == 0,
                  "a Pipeline's tiles have rows and columns that are multiples of 64. For fewer "
                  "rows, give the op's 'tiles' an axis such as 'm by 32'");
    if (!Matrix::access.mapped || column % Tile::chunk_elements != 0) {
      detail::copy_chunks<warpgroup_size>(tile, matrix, row, column, threadIdx.x - block_threads);
      has_chunks_ = true;
    } else if constexpr (Matrix::access.mapped) {
#pragma unroll
      for (int i = 0; i < Tile::rows / box * Tile::panel_count; ++i) {
        // The producer warps take turns: one thread cannot issue boxes as fast as they are used.
        if (next_box_++ % producer_warps != warp_) continue;
        const int down = i % (Tile::rows / box) * box;
        const int panel = i / (Tile::rows / box);
        if (elect_lane()) {
          load_box(tile.panels[panel].from_row(down), *matrix.map,
                   matrix.coordinates(row + down, column + panel * Tile::panel_columns), full_);
        }
        bytes_ += box * line_bytes;
      }
    }
  }

  /// The stage is full once every producer warp has come here and its copies have landed.
  TILE_DEVICE void finish() {
    if constexpr (is_hopper) {
      if (has_chunks_) detail::finish_chunks();
      __syncwarp();
      if (elect_lane()) full_.arrive_expecting(bytes_);
    } else {
      full_.await_copies();
      __syncwarp();
      if (lane_index() == 0) full_.arrive();
    }
  }

 private:
  Barrier& full_;
  int warp_;
  int next_box_ = 0;
  u32 bytes_ = 0;
  bool has_chunks_ = false;
};

/// The producer side of a Pipeline. Make one in `produce`, and keep it for the whole function.
template <class Stage, int stages>
class Producer {
 public:
  TILE_DEVICE explicit Producer(Pipeline<Stage, stages>& pipeline)
      : pipeline_(pipeline), warp_(warp_index() - block_warps) {
    // A Shared with other producer_warps would hang, or race.
    if (blockDim.x != block_threads + warpgroup_size) __trap();
  }

  /// Waits for a free stage, and calls `fill(stage, copy)`.
  template <class Fill>
  TILE_DEVICE void push(Fill fill) {
    pipeline_.barriers.wait_until_free(at_);
    Copier copier(pipeline_.barriers.full(at_.stage), warp_);
    fill(pipeline_.ring[at_.stage], copier);
    copier.finish();
    at_.advance();
  }
  /// For a Stage that is one tile.
  template <class View>
  TILE_DEVICE void push(const View& view, int row, int column) {
    push([&](Stage& tile, Copier& copy) { copy(tile, view, row, column); });
  }

 private:
  Pipeline<Stage, stages>& pipeline_;
  int warp_;
  PipelineState<stages> at_;
};

/// The consumer side, for `kernel`. Each push needs one wait and one release, in order.
template <class Stage, int stages>
class Consumer {
 public:
  TILE_DEVICE explicit Consumer(Pipeline<Stage, stages>& pipeline) : pipeline_(pipeline) {}

  /// The next stage, once it is full.
  TILE_DEVICE const Stage& wait() {
    pipeline_.barriers.wait(next_);
    const Stage& stage = pipeline_.ring[next_.stage];
    next_.advance();
    return stage;
  }
  /// Releases the oldest stage that is still held.
  TILE_DEVICE void release() {
    __syncwarp();
    pipeline_.barriers.release(oldest_.stage);
    oldest_.advance();
  }

 private:
  Pipeline<Stage, stages>& pipeline_;
  PipelineState<stages> next_;
  PipelineState<stages> oldest_;
};

}  // namespace tile
