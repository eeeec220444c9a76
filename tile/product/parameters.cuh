// What the host gives the product kernels: results[m, n] = epilogue(a[m, k] · b[n, k]ᵀ).
//
// Each parameter struct ends in the epilogue's views. The host fills in room for max_views; a
// kernel declares only as many as it has, and the driver copies just those.
#pragma once

#include "tile/tile_order.cuh"

namespace tile::gemm {

/// How an epilogue's operand varies over the result. It still holds for a call with fewer rows.
enum class Variation : u8 {
  number,      ///< No tensor: a run-time scalar.
  index,       ///< No tensor: the offset that its strides give.
  per_row,     ///< The same along a row.
  per_column,  ///< The same for every row and batch.
  full,
};

inline constexpr int max_batch_axes = 6;
inline constexpr int tiled_batch_axes = 2;  ///< The most that the tensor-core kernels take.
inline constexpr int max_views = 20;

/// Strides count elements.
struct MatrixView {
  void* data;
  i64 row_stride;
  i64 column_stride;

  template <class T>
  [[nodiscard]] TILE_PORTABLE T* at(i64 row, i64 column) const {
    return static_cast<T*>(data) + (row * row_stride) + (column * column_stride);
  }
};

/// A batch of matrices, or a number. Batch axes are listed innermost first.
struct View : MatrixView {
  i64 batch_strides[max_batch_axes];
  union {
    float number;
    i64 integer;
  };

  template <class Index, int axes>
  [[nodiscard]] TILE_PORTABLE i64 offset_of(const Index (&batch)[axes], i64 row) const {
    i64 offset = row * row_stride;
    for (int axis = 0; axis < axes; ++axis) offset += batch[axis] * batch_strides[axis];
    return offset;
  }
  template <class T, class Index, int axes>
  [[nodiscard]] TILE_PORTABLE T* row_at(const Index (&batch)[axes], i64 row) const {
    return static_cast<T*>(data) + offset_of(batch, row);
  }
  template <class T, class Index, int axes>
  [[nodiscard]] TILE_PORTABLE MatrixView matrix(const Index (&batch)[axes]) const {
    return {row_at<T>(batch, 0), row_stride, column_stride};
  }
};

/// The side of float8's usual blocks, and the k that is summed between two promotions.
inline constexpr int scale_block = 128;

/// Equal blocks along an axis.
struct Blocks {
  Divisor divisor;  ///< For the fast kernels, whose indices are below 2^31.
  i64 size;

  static TILE_PORTABLE constexpr Blocks of(i64 size) {
    return {Divisor::of(min(size, i64{1} << 31)), size};
  }
  /// The block that holds an element.
  [[nodiscard]] TILE_PORTABLE i64 holding(i64 index) const {
    return index >> 31 == 0 ? divisor.quotient(static_cast<u32>(index)) : index / size;
  }
};

/// The scales of a quantised input. Along an axis with a single one, the stride is 0.
struct Scales {
  View view;
  Blocks rows;
  Blocks k;
};

// ---- The general kernel -------------------------------------------------------------------------

inline constexpr int general_tile = 64;
inline constexpr int general_threads = 256;

/// a or b, with whatever its format needs.
struct StridedInput {
  View values;
  Scales scales;
  View zeros;       ///< One for each scale.
  i64 byte_stride;  ///< Within a block of packed codes.
};

template <int view_count>
struct GeneralParameters {
  i64 m;
  i64 n;
  i64 k;
  i64 tile_count;
  i64 batch[max_batch_axes];
  StridedInput a;
  StridedInput b;
  View views[view_count];
};

// ---- The tensor-core kernels --------------------------------------------------------------------

/// The tiles of a product, in an order that keeps a group of rows in L2 while the columns pass.
struct TileGrid {
  struct Place {
    int tile_m;
    int tile_n;
    int batch[tiled_batch_axes];
  };

  int m;
  int n;
  int k;
  u32 tiles_m;
  u32 count;
  GroupedOrder order;
  Divisor matrix_tiles;
  Divisor inner_batch;

  [[nodiscard]] TILE_PORTABLE Place locate(u32 index) const {
    const u32 batch = matrix_tiles.quotient(index);
    const u32 outer = inner_batch.quotient(batch);
    const auto [row, column] = order.place(index - (batch * matrix_tiles.value));
    return {static_cast<int>(row),
            static_cast<int>(column),
            {static_cast<int>(batch - (outer * inner_batch.value)), static_cast<int>(outer)}};
  }
};

enum class LoadMode : u8 {
  plain,
  once,            ///< No other block reads this tile.
  multicast,       ///< The two blocks of the cluster want the same tile.
  multicast_once,  ///< And no other cluster does.
};

/// The tensor maps of a or b. TMA's out-of-bounds fill is slow (about four rows a nanosecond over
/// the whole GPU), so rows past the edge are never requested. A box that would cross the edge uses
/// `edge`, a map with shorter boxes.
struct TmaInput {
  TensorMap whole;
  TensorMap edge;
  u8 batch_steps[tiled_batch_axes];  ///< 1, or 0 along an axis that is broadcast.
  LoadMode mode;
  Scales scales;
};

/// All that the main loop reads.
struct LoopInputs {
  TileGrid grid;
  bool constant_b;  ///< b may be read before the PDL wait.

  /// The blocks of a cluster: side by side along m or n, or each with a share of k.
  u32 cluster_m;
  u32 cluster_n;
  Divisor cluster_k;

  TmaInput a;
  TmaInput b;
  View b_zeros;
  TensorMap row_scales;  ///< Set only if the config stages them.
};

template <int view_count>
struct StreamParameters {
  LoopInputs inputs;
  View views[view_count];
};

/// How one input's tile lies in shared memory.
struct InputLayout {
  bool k_major = true;
  int box_rows = 0;            ///< The rows of one TMA box.
  int row_bytes = line_bytes;  ///< A row's bytes for each line of k. Fewer for 4 bits.
  /// Rows that are known to share a float8 scale: 1, or a multiple of 16.
  int rows_per_scale = 0;
  /// If false, the scales are applied once, to the finished sums. In the ring they then come with a
  /// tile's last stage, into a single buffer. Each later tile of the block needs at least `stages`
  /// steps, or it would overwrite them early.
  bool scales_each_step = true;
};

/// The row pitch of sums in shared memory, in floats. The padding avoids bank conflicts.
TILE_PORTABLE constexpr int sums_pitch(int tile_n) { return tile_n + 4; }

/// What a tensor-core kernel compiles in. The host sets `parts` and later fields for each call.
struct TileConfig {
  int tile_m;  ///< Rows of a.
  int tile_n;  ///< Rows of b.
  int stages;
  int stage_lines = 1;  ///< The depth of a stage, in 128-byte lines of a.
  int waves = 1;        ///< The runs of 64 rows of a that each warpgroup takes.
  int parts = 1;        ///< 2 if gated: half of the tile's rows come from each half of b.
  bool is_batched = true;
  InputLayout a;
  InputLayout b;
  /// For float8, the way of the scales. With neither, the consumers load them all.
  bool scales_in_ring = false;     ///< Producer warps copy those of both inputs.
  bool stages_row_scales = false;  ///< TMA brings those of a.

  /// The tile's width in the result.
  [[nodiscard]] TILE_PORTABLE constexpr int columns() const { return tile_n / parts; }
  [[nodiscard]] TILE_PORTABLE constexpr int stage_bytes() const {
    return stage_lines * ((tile_m * a.row_bytes) + (tile_n * b.row_bytes));
  }
  /// For the kernels whose epilogue stages the sums in the ring's shared memory.
  [[nodiscard]] TILE_PORTABLE constexpr int ring_or_sums_bytes() const {
    return max(stages * stage_bytes(), ceil_div(tile_m * sums_pitch(tile_n) * 4, 1024) * 1024);
  }

  /// Such a weight is decoded in registers, so it must be on wgmma's 64-row side.
  [[nodiscard]] TILE_PORTABLE constexpr bool is_packed() const { return b.row_bytes < line_bytes; }
  /// The rows of a TMA box of results: a warp's share. Many small boxes would stall it.
  [[nodiscard]] TILE_PORTABLE constexpr int result_box_rows() const {
    return is_packed() ? tile_m / 4 : 16;
  }
  [[nodiscard]] TILE_PORTABLE constexpr int scale_floats(InputLayout input, int rows) const {
    if (!scales_in_ring) return 0;
    const int lines = input.scales_each_step ? stages * stage_lines : 1;
    return ceil_div(lines * rows / input.rows_per_scale, 4) * 4;
  }
  /// The floats in a TMA box of a wave's scales, and the room for one.
  [[nodiscard]] TILE_PORTABLE constexpr int row_scale_box() const { return (tile_m / waves) + 4; }
  [[nodiscard]] TILE_PORTABLE constexpr int row_scale_pitch() const {
    return ceil_div(row_scale_box(), 32) * 32;
  }
  /// The ring's barriers and scales, and `extra` bytes of the kernel's own.
  [[nodiscard]] TILE_PORTABLE constexpr int pipeline_bytes(int extra = 0) const {
    const int floats = scale_floats(a, tile_m) + scale_floats(b, tile_n);
    const int boxes = stages_row_scales ? stages * stage_lines * waves : 0;
    const int barriers = boxes > 0 ? ceil_div(16 * stages, 128) * 128 : 16 * stages;
    return ceil_div(barriers + (4 * (floats + (boxes * row_scale_pitch()))) + extra, 1024) * 1024;
  }

  [[nodiscard]] TILE_PORTABLE constexpr int stream_threads() const {
    return ((tile_n / 16) + (scales_in_ring ? 4 : 2)) * warp_size;
  }
  [[nodiscard]] TILE_PORTABLE constexpr int stream_bytes() const {
    return ring_or_sums_bytes() + pipeline_bytes();
  }
  /// If two blocks fit on an SM, the next kernel's block can start beside this one's.
  [[nodiscard]] TILE_PORTABLE constexpr int stream_blocks_per_sm() const {
    return stream_bytes() <= 113 * 1024 ? 2 : 1;
  }
};

/// The launch that quantises a product's rows. A warp takes `passes` vectors a lane of one row.
struct QuantizedRows {
  static constexpr int threads = 128;
  static constexpr int vector_width = 8;
  static constexpr int passes = 4;

  MatrixView from;
  Scales from_scales;  ///< Set only if `from` is float8 already.
  MatrixView codes;
  MatrixView scales;
  int m;
  int k;
};

inline constexpr int max_result_maps = 4;

template <int view_count>
struct PersistentParameters {
  LoopInputs inputs;
  /// For a packed weight. Each tile after these is shared by two clusters, a warpgroup's rows to
  /// each, so that a last round of few tiles takes half as long.
  u32 whole_tiles;
  TensorMap results[max_result_maps];
  View views[view_count];
};

/// The persistent kernel's threads and shared memory. A warp stores results in 16-row TMA boxes.
struct PersistentBlock {
  TILE_PORTABLE constexpr explicit PersistentBlock(const TileConfig& config)
      : consumer_warps((config.is_packed() ? config.tile_n : config.tile_m / config.waves) / 16),
        threads((consumer_warps * warp_size) + warpgroup_size) {
    const int ring = (config.stages * config.stage_bytes()) + config.pipeline_bytes();
    const int box_for_each_warp = consumer_warps * 16 * line_bytes;
    boxes_per_warp =
        config.is_packed() ? 0 : min((hopper_shared_bytes - ring) / box_for_each_warp, 4);
    shared_bytes = ring + (boxes_per_warp * box_for_each_warp);
  }

  int consumer_warps;
  int threads;
  int boxes_per_warp = 0;
  int shared_bytes = 0;
};

/// Whether the persistent kernel's results leave through TMA.
TILE_PORTABLE constexpr bool stores_by_boxes(bool packed, bool are_halves, int width) {
  return packed && are_halves && width >= tile_depth;
}

}  // namespace tile::gemm
