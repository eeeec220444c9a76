// An fp8 cache on the 16-bit tensor cores. float16 holds each of its values exactly.
//
// For wgmma the bytes are widened in shared memory. For mma.sync they are widened in registers,
// where ldmatrix gives a lane four neighbouring bytes but mma wants two pairs that lie 8 apart. The
// order within a dot product is free, so the queries' columns are permuted to match the keys'. The
// sums of the values come out in ColumnOrder::fours.
#pragma once

#include "tile/shared_tile.cuh"

namespace opkiln::attention {

using tile::u32;

/// fp8 keys or values in shared memory: the right operand of Q K^T or, transposed(), of P V.
template <int rows_, int columns_>
struct Float8Tile {
  using Element = tile::float16;
  static constexpr int rows = rows_;
  static constexpr int columns = columns_;

  TILE_DEVICE tile::Fragment fragment(tile::Side /*right*/, int row, int column) const {
    u32 words[2];
    tile::load_blocks<false>(words, address(row, column));
    return {{tile::widen_float8_pair(words[0], 0), tile::widen_float8_pair(words[0], 1),
             tile::widen_float8_pair(words[1], 0), tile::widen_float8_pair(words[1], 1)}};
  }

  /// What this lane gives ldmatrix for the 16 by 16 bytes at (row, column).
  TILE_DEVICE u32 address(int row, int column) const {
    return pairs.panels[column / tile::line_bytes].chunk_address(row + tile::lane_index() % 16,
                                                                 column % tile::line_bytes / 2);
  }

  tile::SharedTile<tile::float16, rows_, columns_ / 2> pairs;
};

template <int keys, int width>
struct Float8Values {
  using Element = tile::float16;
  static constexpr int columns = keys;

  /// The fragment's first 8 rows are the even columns of the values, and the rest the odd ones.
  TILE_DEVICE tile::Fragment fragment(tile::Side /*right*/, int column, int key) const {
    u32 words[2];
    tile::load_blocks<true>(words, bytes.address(key, column));
#pragma unroll
    for (u32& word : words) word = __byte_perm(word, 0, 0x3120);
    return {{tile::widen_float8_pair(words[0], 0), tile::widen_float8_pair(words[1], 0),
             tile::widen_float8_pair(words[0], 1), tile::widen_float8_pair(words[1], 1)}};
  }

  const Float8Tile<keys, width>& bytes;
};

template <int keys, int width>
TILE_DEVICE Float8Values<keys, width> transposed(const Float8Tile<keys, width>& values) {
  return {values};
}

/// Where to load the bytes that widen_in_place() expands: the last panels of the tile itself.
template <class T, int rows, int columns>
TILE_DEVICE Float8Tile<rows, columns>& bytes_in(tile::SharedTile<T, rows, columns>& to) {
  return reinterpret_cast<Float8Tile<rows, columns>*>(&to + 1)[-1];
}

/// By one warp: widens `count` rows from bytes_in(to) into `to` itself. Each register is reloaded
/// for the next batch of rows as soon as it is free, since a load takes long while wgmma runs.
template <int most_chunks = 8, class T, int rows, int columns>
TILE_DEVICE void widen_in_place(tile::SharedTile<T, rows, columns>& to, int first_row = 0,
                                int count = rows) {
  constexpr int panels = tile::SharedTile<T, rows, columns>::panel_count;
  // A pass takes four rows, and a batch is this many passes.
  constexpr int passes = 4 * panels <= most_chunks ? 4 : 2 * panels <= most_chunks ? 2 : 1;
  constexpr int batch = 4 * passes;
  // A lane keeps two addresses for each of the tile's layouts. All its others are constants away.
  const u32 lane = tile::fresh_lane_index();
  const u32 row = first_row + lane / 8;
  const u32 wide = tile::opaque(static_cast<int>(to.panels[0].chunk_address(row, lane % 8 * 8)));
  const u32 narrow = tile::opaque(static_cast<int>(
      bytes_in(to).pairs.panels[0].chunk_address(row, lane % 8 / 2 * 8) + lane % 2 * 8));
  const auto address = [&](u32 start, int first, int pass, int half_lines) {
    const int down = (passes == 1 ? first / 4 : 0) + pass;
    return (start ^ (down + half_lines) % 2 * 64) + half_lines / 2 * to.panel_bytes +
           (first + 4 * pass) * tile::line_bytes;
  };
  const auto load = [&](int first, int i) {
    return tile::shared_at<uint2>(address(narrow, first, i / panels, i % panels));
  };
  const auto widen = [](u32 word, int pair) {
    const tile::Vector<tile::float16, 2> halves{{tile::widen_float8_pair(word, pair)}};
    return tile::is_same<T, tile::float16> ? halves.words[0]
                                           : tile::pack_pair<T>(halves[0], halves[1]);
  };
  uint2 chunks[passes * panels];
  const auto load_batch = [&](int first) {
#pragma unroll
    for (int i = 0; i < passes * panels; ++i) chunks[i] = load(first, i);
  };
  constexpr bool loads_ahead = passes > 1;  // Wide heads leave no registers for that.
  if constexpr (loads_ahead) load_batch(0);
#pragma unroll 1
  for (int first = 0; first < count; first += batch) {
    if constexpr (!loads_ahead) load_batch(first);
    __syncwarp();  // A row overwrites its own bytes, which other lanes read.
#pragma unroll
    for (int i = 0; i < passes * panels; ++i) {
      const auto [low, high] = chunks[i];
      const uint4 widened{widen(low, 0), widen(low, 1), widen(high, 0), widen(high, 1)};
      if (loads_ahead && first + batch < count) chunks[i] = load(first + batch, i);
      tile::shared_at<uint4>(address(wide, first, i / panels, i % panels * 2)) = widened;
    }
  }
}

/// A power of two that brings a row of bfloat16 into float16's range, and its inverse.
struct RowScale {
  /// By a whole warp, from the largest magnitude among each lane's part of the row.
  TILE_DEVICE explicit RowScale(float largest)
      : exponent_((__float_as_uint(tile::quad_max(fmaxf(largest, 0x1P-100F))) >> 23) - 14) {}
  RowScale() = default;

  TILE_DEVICE float applied() const { return __uint_as_float((254 - exponent_) << 23); }
  TILE_DEVICE float undone() const { return __uint_as_float(exponent_ << 23); }

 private:
  u32 exponent_ = 127;
};

/// By one warp: rewrites the 8 rows of `q` from `first_row` as float16, permuted if `reorders`.
/// A bfloat16 row is first scaled into range. Returns what the scores
/// of row `first_row + lane / 4` must be multiplied by to undo that.
template <bool reorders, class T, int rows, int d>
TILE_DEVICE float convert_q_for_float8(tile::SharedTile<T, rows, d>& q, int first_row) {
  const u32 lane = tile::fresh_lane_index();
  const u32 row = first_row + lane / 4;
  const u32 quad_lane = lane % 4;
  const auto load = [&](int column) {
    return *reinterpret_cast<const tile::u64*>(&q.at(row, column + 4 * quad_lane));
  };
  // With the row in registers no load waits behind a store, but the widest heads do not fit.
  constexpr bool holds_row = d <= 128;
  constexpr int unrolling = holds_row ? 8 : 1;
  tile::u64 held[d / 16];
  if constexpr (holds_row) {
#pragma unroll
    for (int column = 0; column < d; column += 16) held[column / 16] = load(column);
  }
  const auto four_from = [&](int column) {
    return tile::bit_cast<tile::Vector<T, 4>>(holds_row ? held[column / 16] : load(column));
  };
  RowScale scale;
  if constexpr (tile::is_same<T, tile::bfloat16>) {
    float largest = 0;
#pragma unroll unrolling
    for (int column = 0; column < d; column += 16) {
      const tile::Vector<T, 4> four = four_from(column);
#pragma unroll
      for (int i = 0; i < 4; ++i) largest = fmaxf(largest, fabsf(four[i]));
    }
    scale = RowScale(largest);
  }
#pragma unroll unrolling
  for (int column = 0; column < d; column += 16) {
    const tile::Vector<T, 4> four = four_from(column);
    if constexpr (reorders) __syncwarp();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int place = reorders ? 8 * i + 2 * quad_lane : 4 * quad_lane + 2 * i;
      *reinterpret_cast<u32*>(&q.at(row, column + place)) = tile::pack_pair<tile::float16>(
          four[2 * i] * scale.applied(), four[2 * i + 1] * scale.applied());
    }
  }
  return scale.undone();
}

/// The same for 16 rows in registers, with the factors of a lane's two rows.
template <class T, int steps>
TILE_DEVICE void convert_q_for_float8(tile::Fragment (&q)[steps], float (&undoing)[2]) {
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const auto word = [&](int i) -> u32& { return q[i / 2].blocks[i % 2 * 2 + h]; };
    const auto pair = [&](int i) { return tile::Vector<T, 2>{{word(i)}}; };
    float largest = 0;
#pragma unroll
    for (int i = 0; i < 2 * steps; ++i)
      largest = fmaxf(largest, fmaxf(fabsf(pair(i)[0]), fabsf(pair(i)[1])));
    const RowScale scale(largest);
#pragma unroll
    for (int i = 0; i < 2 * steps; ++i) {
      word(i) = tile::pack_pair<tile::float16>(pair(i)[0] * scale.applied(),
                                               pair(i)[1] * scale.applied());
    }
    undoing[h] = scale.undone();
  }
}

}  // namespace opkiln::attention
