// The unit of work of every CPU product: one thread sums a tile of the result in float32, then
// applies the epilogue to it. The order of a sum follows from k alone, never from the tile, so the
// number of threads cannot change a bit.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ops/matmul/cpu/micro_kernel.hpp"
#include "ops/matmul/product.hpp"

namespace opkiln::matmul {

/// Consecutive rows of a or of b, each k long. Strides count elements.
struct Rows {
  const void* data = nullptr;
  std::int64_t count = 0;
  std::int64_t row_stride = 0;
  std::int64_t k_stride = 0;
};

struct Tile {
  /// The rows of b for one accumulator, and where its sums go.
  struct Part {
    Rows b;
    float* sums = nullptr;  ///< Padded to a multiple of tile_step in both directions.
  };

  DType dtype = DType::float32;
  std::int64_t k = 0;  ///< Not zero.
  Rows a;
  InlineVector<Part, 2> parts;
  std::int64_t sums_stride = 0;
  bool adds = false;         ///< Accumulate onto the sums of an earlier part of k.
  float* scratch = nullptr;  ///< Aligned to a cache line, as the sums are.
};

/// Where a tile lies in the result.
struct Place {
  std::int64_t batch;
  std::int64_t row;
  std::int64_t column;
  std::int64_t rows;
  std::int64_t columns;
};

/// Packs a and b, whatever their strides, and runs `micro_kernel`, or the vector one if it is null.
/// The sums must be packed_sums_stride apart.
void sum_packed(const Tile& tile, const MicroKernel* micro_kernel);
/// The rows of b that are packed at a time.
inline constexpr std::int64_t strip_width = 64;
constexpr std::int64_t packed_scratch_floats(std::int64_t rows) {
  return (strip_width * block_depth) + (rows * packed_a_stride);
}

/// Reads b in place, which must be contiguous along k.
void sum_streaming_k(const Tile& tile);
/// Reads b in place, which must be contiguous along n.
void sum_streaming_n(const Tile& tile);
/// The elements of each row of a that are widened at a time, and the floats between those rows.
inline constexpr std::int64_t stream_depth = 4096;
inline constexpr std::int64_t stream_stride = stream_depth + floats_per_cache_line;
inline constexpr std::int64_t max_streaming_columns = 2048;
constexpr std::int64_t streaming_scratch_floats(std::int64_t rows) {
  return rows * (stream_stride + max_streaming_columns + floats_per_cache_line);
}

inline constexpr std::int64_t max_decoded_depth = 2048;
/// Decodes the region `place` of a or b to float32, with rows `stride` apart. The region's columns
/// run along k, from a multiple of 256. Each row of `to` starts a cache line, and has room for the
/// columns rounded up to a multiple of 256.
void decode(const Product& product, const Bindings& bindings, const Input& input,
            const Place& place, float* to, std::int64_t stride);

/// Applies the epilogue to the first place.columns sums of each row, and writes the results.
void finish_tile(const Product& product, const Bindings& bindings, const Place& place,
                 const Tile& tile);

/// Convert `count` elements of a row to or from float32. `to` has room for whole vectors.
void read_row(const Matrix& matrix, const void* from, std::int64_t count, float* to);
void write_row(const float* from, std::int64_t count, const Matrix& matrix, void* to);

/// One way to sum tiles.
struct Method {
  void (*sum)(const Tile& tile);
  std::int64_t (*scratch_floats)(std::int64_t rows);
  std::int64_t max_rows;
  std::int64_t max_columns;
  /// For quantised inputs. This much of k is decoded to float32 at a time, in the cache, for all of
  /// the tile's rows of a and `decoded_columns` rows of b.
  std::int64_t decoded_depth = 0;
  std::int64_t decoded_columns = 0;
};

/// Runs tiles of up to `rows` with `parts` accumulators. Each thread has its own memory: the sums
/// of each part, then the decoded inputs, then the method's scratch.
class TileRunner {
 public:
  TileRunner(const Method& method, std::int64_t rows, int parts);

  [[nodiscard]] std::size_t workspace_bytes() const;
  void run(const Product& product, const Bindings& bindings, const Place& place, void* workspace,
           int worker) const;

 private:
  void sum_decoded(const Product& product, const Bindings& bindings, const Place& place,
                   const Tile& tile) const;

  Method method_;
  std::int64_t sums_stride_;
  std::int64_t decoded_stride_;
  std::int64_t part_floats_;
  std::int64_t thread_floats_;
};

}  // namespace opkiln::matmul
