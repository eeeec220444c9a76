#include "ops/matmul/cpu/tile.hpp"

#include <algorithm>
#include <memory>

#include "cpu/thread_pool.hpp"

namespace opkiln::matmul {
namespace {

constexpr std::size_t cache_line = floats_per_cache_line * sizeof(float);

}  // namespace

TileRunner::TileRunner(const Method& method, std::int64_t rows, int parts)
    : method_(method),
      sums_stride_(method.max_columns + floats_per_cache_line),
      decoded_stride_(method.decoded_depth > 0 ? method.decoded_depth + floats_per_cache_line : 0),
      part_floats_(rows * sums_stride_),
      thread_floats_((parts * part_floats_) + ((method.decoded_columns + rows) * decoded_stride_) +
                     method.scratch_floats(rows)) {}

std::size_t TileRunner::workspace_bytes() const {
  return (static_cast<std::size_t>(thread_floats_ * cpu::thread_count()) * sizeof(float)) +
         cache_line;
}

void TileRunner::run(const Product& product, const Bindings& bindings, const Place& place,
                     void* workspace, int worker) const {
  std::size_t room = cache_line;
  float* memory =
      static_cast<float*>(std::align(cache_line, 1, workspace, room)) + (worker * thread_floats_);
  Tile tile{.dtype = product.a.dtype, .k = product.k, .sums_stride = sums_stride_};
  for (int part = 0; part < product.epilogue.accumulators; ++part, memory += part_floats_) {
    tile.parts.push_back({.sums = memory});
  }
  tile.scratch = memory;

  if (product.k == 0) {
    for (const Tile::Part& part : tile.parts) std::fill_n(part.sums, place.rows * sums_stride_, 0);
  } else if (product.b.format != Format::dense) {
    sum_decoded(product, bindings, place, tile);
  } else {
    const auto rows_of = [&](const Matrix& input, std::int64_t first, std::int64_t count) {
      return Rows{product.at(bindings, input, place.batch, first, 0), count, input.row_stride,
                  input.column_stride};
    };
    tile.a = rows_of(product.a, place.row, place.rows);
    for (std::int64_t first = place.column; Tile::Part & part : tile.parts) {
      part.b = rows_of(product.b, first, place.columns);
      first += product.n;
    }
    method_.sum(tile);
  }

  finish_tile(product, bindings, place, tile);
}

void TileRunner::sum_decoded(const Product& product, const Bindings& bindings, const Place& place,
                             const Tile& tile) const {
  float* const b_values = tile.scratch;
  float* const a_values = b_values + (method_.decoded_columns * decoded_stride_);
  Tile piece{.sums_stride = sums_stride_, .scratch = a_values + (place.rows * decoded_stride_)};
  for (std::int64_t k = 0; k < tile.k; k += method_.decoded_depth) {
    const auto decoded = [&](const Input& input, std::int64_t row, std::int64_t rows, float* to) {
      decode(product, bindings, input, {place.batch, row, k, rows, piece.k}, to, decoded_stride_);
      return Rows{to, rows, decoded_stride_, 1};
    };
    piece.k = std::min(method_.decoded_depth, tile.k - k);
    piece.adds = k > 0;
    piece.a = decoded(product.a, place.row, place.rows, a_values);
    for (std::int64_t first = place.column; const Tile::Part& part : tile.parts) {
      for (std::int64_t column = 0; column < place.columns; column += method_.decoded_columns) {
        const std::int64_t count = std::min(method_.decoded_columns, place.columns - column);
        piece.parts = {{decoded(product.b, first + column, count, b_values), part.sums + column}};
        method_.sum(piece);
      }
      first += product.n;
    }
  }
}

}  // namespace opkiln::matmul
