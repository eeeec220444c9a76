// A warpgroup's product of a step's 64 keys, from registers, with the heads of a few queries.
//
// The order within a dot product is free. So each lane of a quad takes every fourth 16-byte chunk
// of a key as it lies in memory, and the queries' columns are permuted to match.
#pragma once

#include "ops/indexer/cuda/loader.cuh"
#include "tile/products.cuh"

namespace opkiln::indexer {

/// Elsewhere mma.sync takes no float8, or only emulates it, and float16 holds each value exactly.
inline constexpr bool has_float8_mma =
    is_hopper || (TILE_COMPILER_VERSION >= 1204 && (__CUDA_ARCH__ == 890 || __CUDA_ARCH__ >= 1200));
using Operand = Conditional<is_half<q_type> || has_float8_mma, q_type, float16>;

inline constexpr int columns = warpgroup_queries * heads;
using QueryTile = SharedTile<Operand, columns, d>;
using KeyFragments = Fragment[d / instruction_depth<Operand>];

/// The words of Operand that a chunk of T turns into.
template <class T>
inline constexpr int operand_words = 4 * sizeof(Operand) / sizeof(T);

template <class T>
TILE_DEVICE u32 operand_word(const uint4& chunk, int index) {
  const u32 words[] = {chunk.x, chunk.y, chunk.z, chunk.w};
  if constexpr (is_same<T, Operand>) {
    return words[index];
  } else {
    const Vector<float16, 2> pair{{widen_float8_pair(words[index / 2] >> index % 2 * 16)}};
    return is_same<Operand, float16> ? pair.words[0] : pack_pair<Operand>(pair[0], pair[1]);
  }
}

/// Fills the tile with the queries from `first` on. The rows past `last` repeat that one.
TILE_DEVICE void store_queries(QueryTile& tile, const Arguments& p, int first, int last) {
  constexpr int word_size = 4 / sizeof(Operand);
  constexpr int key_chunk_size = 16 / sizeof(k_cache_type);
  constexpr int chunk_size = 16 / sizeof(q_type);
  constexpr int pass_rows = warpgroup_size * chunk_size / d;
  const u32 thread = opaque(static_cast<int>(threadIdx.x % warpgroup_size));
  const u32 own_row = thread * chunk_size / d;
  const u32 own_column = thread * chunk_size % d;
  uint4 chunks[columns / pass_rows];
#pragma unroll
  for (int row = 0; row < columns; row += pass_rows) {
    const q_type* head = p.q.data() + min(first + row / heads, last) * p.q.stride(0) +
                         (row % heads + own_row) * p.q.stride(1);
    chunks[row / pass_rows] = *reinterpret_cast<const uint4*>(head + own_column);
  }
#pragma unroll
  for (int word = 0; word < operand_words<q_type>; ++word) {
    const u32 column = own_column + word * word_size;
    const u32 chunk = column / key_chunk_size;
    const u32 place =
        4 * (chunk / 4 * key_chunk_size + column % key_chunk_size) + chunk % 4 * word_size;
#pragma unroll
    for (int row = 0; row < columns; row += pass_rows) {
      reinterpret_cast<u32&>(tile.at(row + own_row, place)) =
          operand_word<q_type>(chunks[row / pass_rows], word);
    }
  }
  if constexpr (is_hopper) fence_async_proxy();
}

/// A quad has this key of a step, and the eighth after it.
TILE_DEVICE u32 quad_row() {
  return threadIdx.x % warpgroup_size / warp_size * 16 + lane_index() / 4;
}

TILE_DEVICE void load_keys(KeyFragments& keys, const Stage& stage) {
  const u32 row = quad_row();
  constexpr int words = operand_words<k_cache_type>;
  // Odd rows read the halves of a line in the other order, and so from other banks.
  const bool swaps = row % 2 != 0;
  const u32 own = lane_index() % 4 + 4 * swaps;
#pragma unroll
  for (int h = 0; h < 2; ++h) {
#pragma unroll
    for (int line = 0; line < key_chunks / 8; ++line) {
      const uint4* from = stage.keys[row + 8 * h] + 8 * line;
      const uint4 first = from[own];
      const uint4 second = from[own ^ 4];
#pragma unroll
      for (int i = 0; i < 2 * words; ++i) {
        const uint4 chunk = swaps == (i >= words) ? first : second;
        keys[line * words + i / 2].blocks[i % 2 * 2 + h] =
            operand_word<k_cache_type>(chunk, i % words);
      }
    }
  }
}

/// sums[16, 8] += left · rightᵀ, over 32 of k.
TILE_DEVICE void mma_float8(float* sums, const Fragment& left, const u32* right) {
  const u32* a = left.blocks;
  asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(right[0]), "r"(right[1]));
}

/// sums = keys · queriesᵀ. wgmma and mma.sync lay both out alike.
TILE_DEVICE void multiply(float (&sums)[columns / 2], KeyFragments& keys,
                          const QueryTile& queries) {
  if constexpr (is_hopper) {
    define_registers(sums);
#pragma unroll
    for (Fragment& fragment : keys) pin_registers(fragment);
    wgmma_begin();
    multiply_by_warpgroup(sums, keys, queries, false);
    wgmma_commit();
    wgmma_wait<0>();
    pin_registers(sums);
  } else {
#pragma unroll
    for (float& sum : sums) sum = 0;
#pragma unroll
    for (int k = 0; k < d; k += instruction_depth<Operand>) {
      const Fragment& left = keys[k / instruction_depth<Operand>];
#pragma unroll
      for (int column = 0; column < columns; column += 16) {
        const Fragment right = queries.fragment(Side::right, column, k);
        if constexpr (is_half<Operand>) {
          mma<Operand>(sums + column / 2, left, right);
        } else {
          mma_float8(sums + column / 2, left, right.blocks);
          mma_float8(sums + column / 2 + 4, left, right.blocks + 2);
        }
      }
    }
  }
}

}  // namespace opkiln::indexer
