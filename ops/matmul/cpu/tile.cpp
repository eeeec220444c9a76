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
      part_floats_(rows * sums_stride_),
      thread_floats_((parts * part_floats_) + method.scratch_floats(rows)) {}

std::size_t TileRunner::workspace_bytes() const {
  return (static_cast<std::size_t>(thread_floats_ * cpu::thread_count()) * sizeof(float)) +
         cache_line;
}

void TileRunner::run(const Product& product, const Bindings& bindings, const Place& place,
                     void* workspace, int worker) const {
  std::size_t room = cache_line;
  float* memory =
      static_cast<float*>(std::align(cache_line, 1, workspace, room)) + (worker * thread_floats_);
  Tile tile{.product = product, .bindings = bindings, .place = place, .sums_stride = sums_stride_};
  for (int part = 0; part < product.epilogue.accumulators; ++part, memory += part_floats_) {
    tile.parts.push_back({.sums = memory});
  }
  tile.scratch = memory;

  if (product.k == 0) {
    for (const Tile::Part& part : tile.parts) std::fill_n(part.sums, place.rows * sums_stride_, 0);
  } else if (product.b.format != Format::dense) {
    method_.sum(tile);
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

  finish_tile(tile);
}

}  // namespace opkiln::matmul
