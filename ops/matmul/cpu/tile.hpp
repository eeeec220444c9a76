// The unit of work of every CPU product: one thread sums a tile of the result in float32, then
// applies the epilogue to it. The order of a sum follows from k and, in the streaming kernels, from
// the tile's rows, which are too few for threads to share. So their number cannot change a bit.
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

/// Where a tile lies in the result.
struct Place {
  std::int64_t batch;
  std::int64_t row;
  std::int64_t column;
  std::int64_t rows;
  std::int64_t columns;
};

/// Part of a or b, in any format. Its columns run along k.
struct Region {
  /// An element of the input, or of its scales or zeros.
  [[nodiscard]] const std::byte* at(const Matrix& matrix, std::int64_t row,
                                    std::int64_t column) const {
    return product.at(bindings, matrix, place.batch, row, column);
  }

  const Product& product;
  const Bindings& bindings;
  const Input& input;
  Place place;
};

struct Tile {
  /// The rows of b for one accumulator, and where its sums go.
  struct Part {
    Rows b;                 ///< Only if b is dense.
    float* sums = nullptr;  ///< Padded to a multiple of tile_step in both directions.
  };

  [[nodiscard]] Region region(const Input& input, std::int64_t row, std::int64_t rows,
                              std::int64_t column, std::int64_t columns) const {
    return {product, bindings, input, {place.batch, row, column, rows, columns}};
  }

  const Product& product;
  const Bindings& bindings;
  Place place;
  Rows a;  ///< Only if b is dense.
  InlineVector<Part, 2> parts;
  std::int64_t sums_stride = 0;
  float* scratch = nullptr;  ///< Aligned to a cache line, as the sums are.
};

/// The most of k that a 4-bit b is decoded for at a time, and the floats between decoded rows.
inline constexpr std::int64_t max_decoded_depth = 2 * block_depth;
inline constexpr std::int64_t decoded_stride = max_decoded_depth + floats_per_cache_line;
/// Decodes a region of a to float32, with rows `stride` apart. Its first column is a multiple of
/// 64, and zeros pad each row to a multiple of 64.
void decode(const Region& region, float* to, std::int64_t stride);
/// The same for a or b. If b has 4 bits, each 64 columns of both come in the order of its codes.
void decode_to_multiply(const Region& region, float* to, std::int64_t stride);

/// Packs a and b, whatever their formats and strides, and runs `micro_kernel`, or the vector one if
/// it is null. The sums must be packed_sums_stride apart.
void sum_packed(const Tile& tile, const MicroKernel* micro_kernel);
/// Whether a micro-kernel on bfloat16 may run the product. A quantised b is then rounded to that.
bool may_sum_in_bfloat16(const Product& product);
/// The rows of b that are packed at a time.
inline constexpr std::int64_t strip_width = 64;
constexpr std::int64_t packed_scratch_floats(std::int64_t rows) {
  return (strip_width * block_depth) + (tile_step * decoded_stride) + (rows * packed_a_stride);
}

/// Reads a dense b in place, which must be contiguous along k.
void sum_streaming_k(const Tile& tile);
/// Reads a dense b in place, which must be contiguous along n.
void sum_streaming_n(const Tile& tile);
/// The elements of each row of a that are widened at a time, and the floats between those rows.
inline constexpr std::int64_t stream_depth = 4096;
inline constexpr std::int64_t stream_stride = stream_depth + floats_per_cache_line;
inline constexpr std::int64_t max_streaming_columns = 2048;
constexpr std::int64_t streaming_scratch_floats(std::int64_t rows) {
  return rows * (stream_stride + max_streaming_columns + floats_per_cache_line);
}

/// Reads a quantised b in place.
void sum_streaming_codes(const Tile& tile);
/// A float8 b must be contiguous along k, with blocks that are a multiple of fp8_step_columns.
bool can_stream_codes(const Product& product);
inline constexpr std::int64_t fp8_step_columns = 32;
/// The scales of a row that are widened at a time, and the room for those of a slab's 16 rows.
inline constexpr std::int64_t max_groups = stream_depth / 16;
inline constexpr std::int64_t wide_scales_floats = (16 * max_groups) + floats_per_cache_line;
/// Each row has its values and 16 vectors of sums. Then come a quarter row of sums, the scales, the
/// zeros, and a copy of a slab's codes.
constexpr std::int64_t streaming_codes_scratch_floats(std::int64_t rows) {
  return (rows * (stream_stride + (16 * floats_per_cache_line))) + (stream_depth / 4) +
         (2 * wide_scales_floats) + (16 * stream_depth / 4);
}

/// Applies the epilogue to the tile's sums, and writes the results.
void finish_tile(const Tile& tile);

/// Convert `count` elements of a row to or from float32. `to` has room for whole vectors.
void read_row(const Matrix& matrix, const void* from, std::int64_t count, float* to);
void write_row(const float* from, std::int64_t count, const Matrix& matrix, void* to);

/// One way to sum tiles.
struct Method {
  void (*sum)(const Tile& tile);  ///< Never called when k is 0.
  std::int64_t (*scratch_floats)(std::int64_t rows);
  std::int64_t max_rows;
  std::int64_t max_columns;
};

/// Runs tiles of up to `rows` with `parts` accumulators. Each thread has its own memory: the sums
/// of each part, then the method's scratch.
class TileRunner {
 public:
  TileRunner(const Method& method, std::int64_t rows, int parts);

  [[nodiscard]] std::size_t workspace_bytes() const;
  void run(const Product& product, const Bindings& bindings, const Place& place, void* workspace,
           int worker) const;

 private:
  Method method_;
  std::int64_t sums_stride_;
  std::int64_t part_floats_;
  std::int64_t thread_floats_;
};

}  // namespace opkiln::matmul
