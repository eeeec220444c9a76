// What the host and the kernels of grouped_matmul and moe agree on. Strides count elements.
#pragma once

#include "tile/product/few_rows_parameters.cuh"
#include "tile/product/mma_config.cuh"

namespace opkiln::moe {

using namespace tile::gemm;  // NOLINT(google-build-using-namespace)
using tile::i64;
using tile::u32;

/// A matrix of int32 or int64.
struct Integers {
  MatrixView values;
  bool is_wide;

  [[nodiscard]] TILE_PORTABLE i64 at(i64 row, i64 column) const {
    return is_wide ? *values.at<const i64>(row, column) : *values.at<const int>(row, column);
  }
};

/// A pick is one token's choice of one expert. The picks are the rows of both of moe's products:
/// sorted by expert, or for very few tokens as they come.
struct Picks {
  Integers ids;
  i64 first_expert;
  int experts;
  int count;
  tile::Divisor top_k;

  static constexpr int most_unsorted = tile::warp_size;

  [[nodiscard]] TILE_PORTABLE u32 token_of(u32 pick) const { return top_k.quotient(pick); }
  [[nodiscard]] TILE_PORTABLE i64 id_of(u32 pick) const {
    return ids.at(token_of(pick), pick - (token_of(pick) * top_k.value));
  }
  /// The local index of expert `id`, or `experts` if this call does not hold it.
  [[nodiscard]] TILE_PORTABLE int expert_of(i64 id) const {
    return id >= first_expert && id - first_expert < experts ? static_cast<int>(id - first_expert)
                                                             : experts;
  }
};

/// Which rows of a product belong to each group.
struct Groups {
  Integers offsets;
  const int* sources;  ///< If a is gathered: the row of a for each row of the result.
  i64 count;
  bool clears_rest;  ///< Whether rows outside every group become zero.

  /// Reads an offset, clamped to [previous, m] so that groups never overlap.
  [[nodiscard]] TILE_PORTABLE i64 offset(i64 index, i64 previous, i64 m) const {
    return tile::clamp(offsets.at(0, index), previous, m);
  }
};

template <int view_count>
struct GroupedGeneralParameters {
  Groups groups;
  GeneralParameters<view_count> product;
};

/// Here and below, `inputs.constant_b` also promises that the offsets may be read before the PDL
/// wait.
template <int view_count>
struct GroupedMmaParameters {
  Groups groups;
  Picks picks;  ///< Set only if the picks are not sorted.
  MmaParameters<view_count> inputs;
};

/// Here `product.constant_weight` also promises that the ids may be read before the PDL wait.
template <int view_count>
struct PickParameters {
  Picks picks;
  tile::gemm::int4::FewRowsParameters<view_count> product;
};

struct HopperParameters {
  LoopInputs inputs;
  MatrixView a;     ///< Set only if a is gathered.
  View views[3];    ///< The result. Unless the operands are swapped, the biases follow.
  MatrixView gain;  ///< This and the bias have a row for each group.
  MatrixView bias;
  Groups groups;
  Picks picks;  ///< Set only if the picks are not sorted.
};

/// The Hopper kernel's shape. tile_m is the most rows of a group that one tile takes.
struct GroupedConfig {
  TileConfig loop;
  int groups;  ///< The most that the table of tiles holds; a multiple of 32.

  static constexpr int consumers = 2 * tile::warpgroup_size;
  static constexpr int threads = consumers + tile::warpgroup_size;
  static constexpr int max_groups = 1024;

  /// Per-row scales of a float8 a are cheap only on wgmma's 64-row side, so tall tiles have a
  /// there.
  [[nodiscard]] TILE_PORTABLE constexpr bool is_swapped() const {
    return loop.scales_in_ring || loop.a.rows_per_scale == 0;
  }
  /// Swapped, the results pass through two buffers of this many rows.
  [[nodiscard]] TILE_PORTABLE constexpr int staged_rows() const {
    return loop.tile_m > 32 && bytes_staging(32 * loop.tile_n * 4) <= tile::hopper_shared_bytes
               ? 32
               : 16;
  }
  [[nodiscard]] TILE_PORTABLE constexpr int shared_bytes() const {
    return bytes_staging(is_swapped() ? staged_rows() * loop.tile_n * 4
                                      : consumers / 2 * tile::line_bytes);
  }
  /// Decoding few rows' weights needs more warps than one block has, to hide its latency.
  [[nodiscard]] TILE_PORTABLE constexpr int blocks_per_sm() const {
    return loop.is_packed() && shared_bytes() <= 113 * 1024 ? 2 : 1;
  }
  [[nodiscard]] TILE_PORTABLE constexpr int bytes_staging(int bytes) const {
    return (loop.stages * loop.stage_bytes()) + bytes + loop.pipeline_bytes((groups + 1) * 8);
  }
};

struct SortParameters {
  Picks picks;
  bool is_dense;   ///< Whether the ids are contiguous.
  int warp_picks;  ///< How many picks each warp reads; a multiple of 32.
  int* offsets;
  int* sources;  ///< The token of each row.
  int* rows;     ///< The row of each pick, or -1 if its expert is not here.
};

inline constexpr int max_sort_threads = 1024;
inline constexpr int row_threads = 128;  ///< In a block of the kernels that walk along rows.
inline constexpr int vector_width = 8;

struct QuantizeParameters {
  QuantizedRows rows;
  Picks picks;
  const int* sources;    ///< Null unless `from` has a row for each token, and the picks are sorted.
  const int* live_rows;  ///< The count of picks with a local expert. Null if unsorted.
  bool by_token;
};

struct CombineParameters {
  MatrixView results;
  MatrixView weights;
  MatrixView out;
  Picks picks;
  const int* rows;  ///< Null if the picks are not sorted.
  i64 tokens;
  i64 width;
  int top_k;
};

}  // namespace opkiln::moe
