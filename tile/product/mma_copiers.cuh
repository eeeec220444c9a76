// How the portable kernels fill a stage of their ring with cp.async: its tiles, and their scales.
#pragma once

#include "tile/product/epilogue.cuh"
#include "tile/product/mma_config.cuh"
#include "tile/shared_tile.cuh"

namespace tile::gemm::portable {

/// The input on a side of mma: b is on the left, and a on the right.
template <MmaConfig config, Side side>
inline constexpr MmaInput input_on = side == Side::left ? config.b : config.a;

/// threadIdx.x, for what is worked out once for each tile. The compiler would lift that out of a
/// loop over tiles, and hold it in registers that the main loop needs.
TILE_DEVICE u32 fresh_thread_index() { return opaque(static_cast<int>(threadIdx.x)); }

/// A predicated copy_async. Under a branch, the compiler would work out each address afresh.
TILE_DEVICE void copy_async_if(bool copies, u32 to, const void* from, int bytes) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %3, 0; @p cp.async.cg.shared.global [%0], [%1], 16, %2; }" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(int{copies})
      : "memory");
}

/// An input's part of a stage, as panels side by side along k.
template <class T, int rows_, int depth_, bool k_major_>
struct StageTile {
  using Element = T;
  using Panel = SharedPanel<T, rows_, k_major_>;
  static constexpr int rows = rows_;
  static constexpr int depth = depth_;
  static constexpr bool k_major = k_major_;
  static constexpr int row_unit = 1;  ///< The rows of the input that a row here holds.
  /// The columns here that `k` of the input takes.
  static TILE_DEVICE int depth_of(int k) { return k; }

  TILE_DEVICE u32 chunk_address(u32 row, u32 k) const {
    return panels[k / Panel::columns].chunk_address(row, k % Panel::columns);
  }
  TILE_DEVICE u32 fragment_address(Side side, u32 row, u32 k) const {
    return panels[k / Panel::columns].fragment_address(side, row, k % Panel::columns);
  }
  /// An address, moved by counts that share no set bit with its own row and k. For constant counts
  /// that is at most one instruction, where the swizzle would take several.
  static TILE_DEVICE u32 moved(u32 address, u32 row, u32 k) {
    const u32 line = k_major ? row : row / tile_depth * tile_depth + k % tile_depth;
    const u32 within = (k_major ? k : row) % Panel::columns * u32{sizeof(T)};
    return (address ^ (within ^ line % 8 * 16)) +
           (line * line_bytes + k / Panel::columns * u32{sizeof(Panel)});
  }

  Panel panels[depth / Panel::columns];
};

/// The part of a product that one block computes. `matrix` ends where the tile's group does.
struct BlockTile {
  TiledResult matrix;
  int first_row;
  int first_column;
};

/// The rows of an input that a tile takes: in each part, from `first` up to `end`.
struct RowRange {
  int first;
  int end;
};

/// Says that the rows of a are not gathered. Otherwise a function gives the source of each.
struct InOrder {
  TILE_DEVICE int operator()(int row) const { return row; }
};

/// One thread's share of copying an input's tiles, in chunks of 16 bytes. The rows of a tile are
/// `parts` runs, each `rows.end` rows of the input after the last.
template <class Tile, MmaConfig config, Side side, class Source = InOrder>
class TileCopier {
 public:
  TILE_DEVICE TileCopier(const Tile& first_stage, const View& view, const TiledResult& matrix,
                         RowRange rows, int depth, Source source = {},
                         u32 thread = fresh_thread_index())
      : to_(first_stage.chunk_address(own_row(thread), own_k(thread))),
        line_bytes_((Tile::k_major ? view.row_stride : view.column_stride) * sizeof(T)),
        rows_left_(ceil_div(rows.end - rows.first, Tile::row_unit) - own_row(thread)),
        depth_left_(Tile::depth_of(depth) - own_k(thread)) {
#pragma unroll
    for (int part = 0; part < parts; ++part) {
      const int row =
          gathers ? 0 : (part * rows.end + rows.first) / Tile::row_unit + own_row(thread);
      next_[part] = moved(view.row_at<T>(matrix.batch, row), 0, own_k(thread));
    }
#pragma unroll
    for (int pass = 0; gathers && pass < row_passes; ++pass) {
      sources_[pass] = source(min(rows.first + own_row(thread) + pass * row_step, rows.end - 1));
    }
  }

  /// Starts copying the next tile along k, to the stage `offset` bytes after the first. Past the
  /// end of k it is zero. Rows past the edge may hold anything, as their sums are dropped.
  TILE_DEVICE void copy_next(u32 offset) {
    const int depth = depth_left_ + own_k(threadIdx.x);
    // Whole chunks need no branch, so their copies can go between the products.
    if (has_whole_chunks ||
        (depth >= Tile::depth && rows_left_ + own_row(threadIdx.x) >= part_rows)) {
#pragma unroll
      for (int pass = 0; pass < passes; ++pass) copy_chunk<false>(to_ + offset, pass);
    } else if (depth > 0) {
#pragma unroll(gathers ? passes : 1)
      for (int pass = 0; pass < passes; ++pass) copy_chunk<true>(to_ + offset, pass);
    }
#pragma unroll
    for (const T*& next : next_) next = moved(next, 0, Tile::depth);
    depth_left_ -= Tile::depth;
  }

 private:
  using T = typename Tile::Element;
  static constexpr bool gathers = !is_same<Source, InOrder>;
  static constexpr bool has_whole_chunks = input_on<config, side>.has_whole_chunks;
  /// Writing zeros takes as long as copying, and the shortest tile of a is often nearly empty.
  static constexpr bool skips_rows = has_whole_chunks && side == Side::right && Tile::rows == 16;
  static constexpr int chunk = 16 / sizeof(T);
  static constexpr int threads = config.threads();
  static constexpr int parts = side == Side::left ? config.parts : 1;
  static constexpr int part_rows = Tile::rows / parts;
  /// Neighbouring threads take neighbours in memory.
  static constexpr int side_by_side = Tile::k_major ? min(Tile::depth / chunk, threads) : 8;
  static constexpr int row_step = Tile::k_major ? threads / side_by_side : tile_depth;
  static constexpr int k_step = Tile::k_major ? side_by_side * chunk : threads / side_by_side;
  static constexpr int row_passes = Tile::rows / row_step;
  static constexpr int k_passes = Tile::depth / k_step;
  static constexpr int passes = row_passes * k_passes;
  static_assert(part_rows % row_step == 0 && Tile::depth % k_step == 0);

  static TILE_DEVICE int own_row(u32 thread) {
    return Tile::k_major ? thread / side_by_side : thread % side_by_side * chunk;
  }
  static TILE_DEVICE int own_k(u32 thread) {
    return Tile::k_major ? thread % side_by_side * chunk : thread / side_by_side;
  }

  /// Written out, or the compiler would keep each chunk's 64-bit offset in registers.
  TILE_DEVICE const T* moved(const T* from, u32 row, u32 k) const {
    asm("mad.wide.u32 %0, %1, %2, %0;"
        : "+l"(from)
        : "r"(line_bytes_), "r"(Tile::k_major ? row : k));
    return from + (Tile::k_major ? k : row);
  }

  template <bool at_edge>
  TILE_DEVICE void copy_chunk(u32 first, u32 pass) const {
    const u32 tile_row = pass / k_passes * row_step;
    const int row = tile_row % part_rows;
    const int k = pass % k_passes * k_step;
    const u32 to = Tile::moved(first, tile_row, k);
    const T* const from = moved(tile_row < part_rows ? next_[0] : next_[parts - 1],
                                gathers ? sources_[pass / k_passes] : row, k);
    const int left = Tile::k_major ? depth_left_ - k : rows_left_ - row;
    int bytes = at_edge ? min(left, chunk) * int{sizeof(T)} : 16;
    if constexpr (at_edge || has_whole_chunks) {
      if ((k >= depth_left_) | (!skips_rows && row >= rows_left_)) bytes = 0;
    }
    if constexpr (skips_rows) {
      copy_async_if(row < rows_left_, to, from, bytes);
    } else if constexpr (config.alignment < 16) {
      copy_pieces_async<config.alignment>(to, from, bytes);
    } else {
      copy_async(to, from, bytes);
    }
  }

  u32 to_;
  u32 line_bytes_;  ///< The stride of the axis that is not contiguous.
  int rows_left_;   ///< From this thread's first row, and from its next k.
  int depth_left_;
  const T* next_[parts];
  u32 sources_[gathers ? row_passes : 1];
};

/// The scales of two rows, as they were copied or as floats.
struct alignas(8) ScalePair {
  u32 words[2];

  TILE_DEVICE float operator[](int row) const { return __uint_as_float(words[row]); }
};

/// One thread's share of copying the scales, or the zeros, of a tile. cp.async moves at least a
/// word, so it takes the aligned word that holds a run of them, and the same thread later picks
/// them out.
///
/// An item is one run for the two rows that a lane needs together: r and r + 8 of b, or 2 r and
/// 2 r + 1 of a. A stage's items lie as [16 rows][run][r].
template <class S, MmaConfig config, Side side>
class ScaleCopier {
  static constexpr MmaInput input = input_on<config, side>;
  static constexpr int rows = side == Side::left ? config.tile_n : config.tile_m;
  static constexpr int threads = config.threads();

 public:
  static constexpr int runs = config.scale_runs(input);
  static constexpr int items = rows / 2 * runs;

  template <class Source = InOrder>
  TILE_DEVICE ScaleCopier(const View& view, const Blocks& blocks, int reach,
                          const TiledResult& matrix, RowRange range, int depth, Source source = {})
      : view_(view), depth_(depth) {
    constexpr u32 part_rows = side == Side::left ? config.columns() : rows;
    const u64 start = reinterpret_cast<u64>(view.row_at<S>(matrix.batch, 0));
    first_word_ = reinterpret_cast<const u8*>(start & ~u64{3});
    whole_words_end_ = (static_cast<int>(start % 4) + reach) & ~3;
    const u32 thread = fresh_thread_index();
#pragma unroll
    for (int i = 0; i < 2 * passes; ++i) {
      const u32 r = thread % 8;
      const u32 group = (thread / (8 * runs) + i / 2 * threads / (8 * runs)) % (rows / 16);
      const u32 row = 16 * group + (side == Side::left ? r + i % 2 * 8 : 2 * r + i % 2);
      const int stored = row / part_rows * range.end +
                         source(min<int>(range.first + row % part_rows, range.end - 1));
      offsets_[i / 2][i % 2] = static_cast<int>(start % 4 + blocks.divisor.quotient(stored) *
                                                                view.row_stride * sizeof(S));
    }
  }

  /// Calls `action(pass, item)` for each of this thread's items.
  static TILE_DEVICE void for_each(auto action) {
#pragma unroll
    for (int pass = 0; pass < passes; ++pass) {
      if (items >= threads || threadIdx.x < items) action(pass, pass * threads + threadIdx.x);
    }
  }

  TILE_DEVICE void copy(ScalePair (&stage)[items], int step) const {
    for_each([&](int pass, int item) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        copy_run(&stage[item].words[row], offset_of(step, pass, row));
      }
    });
  }

  /// Scale `i` of a run, once this thread's copies of that step have landed.
  TILE_DEVICE float read(const ScalePair& copied, int step, int pass, int row, int i = 0) const {
    const u32 word = copied.words[row] >> 8 * skipped(offset_of(step, pass, row));
    return ScalarVector<S, 4 / sizeof(S)>{word}[i].real;
  }

 private:
  static constexpr int passes = ceil_div(items, threads);
  static constexpr int run_bytes = config.scale_run * sizeof(S);
  static_assert(run_bytes <= 4);

  /// The bytes of its word that come before a run.
  static TILE_DEVICE int skipped(int offset) { return run_bytes == 4 ? 0 : offset & 3; }

  TILE_DEVICE void copy_run(u32* word, int offset) const {
    if constexpr (run_bytes < 4 && !input.scales_fill_words) {
      // The rest of this word may lie past the tensor's end.
      if (offset >= whole_words_end_) {
        using Run = Conditional<run_bytes == 1, u8, u16>;
        *word = *reinterpret_cast<const volatile Run*>(first_word_ + offset) << 8 * skipped(offset);
        return;
      }
    }
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 4;" ::"r"(shared_address(word)),
                 "l"(first_word_ + (offset - skipped(offset)))
                 : "memory");
  }

  /// Past the end of k it gives the last run again, which is harmless as a is zero there.
  TILE_DEVICE int offset_of(int step, int pass, int row) const {
    if constexpr (!input.scales_vary()) return offsets_[pass][row];
    const u32 run = threadIdx.x / 8 % runs + pass * threads / 8 % runs;
    const u32 k = min<u32>(step * config.depth() + run * (config.depth() / runs), depth_ - 1);
    const int stride = config.scale_run > 1 ? run_bytes : view_.column_stride * sizeof(S);
    return offsets_[pass][row] + k / max(input.scale_block * config.scale_run, 1) * stride;
  }

  const View& view_;
  int depth_;
  const u8* first_word_;
  int whole_words_end_;
  int offsets_[passes][2];
};

}  // namespace tile::gemm::portable
