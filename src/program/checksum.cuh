// Checksums of blocks of device memory, by which a recording notices a write that it did not make.
#pragma once

#include "tile/portable.cuh"

namespace opkiln::program {

struct ChecksumParameters {
  const tile::u8* memory;
  tile::u64 size;
  tile::u64* sums;  ///< One for each block, zero at first.
};

inline constexpr int checksum_block_bytes = 64 << 10;
inline constexpr int checksum_threads = 256;

#ifdef __CUDACC__
/// A word's share depends on its place, and any change of the word changes it.
TILE_DEVICE tile::u64 share_of(tile::u64 word, tile::u64 place) {
  word = (word ^ (place * 0x9E3779B97F4A7C15ULL)) * 0xBF58476D1CE4E5B9ULL;
  word = (word ^ (word >> 29)) * 0x94D049BB133111EBULL;
  return word ^ (word >> 32);
}

TILE_DEVICE void sum_blocks(const ChecksumParameters& p) {
  using tile::u64;
  const u64 start = u64{blockIdx.x} * checksum_block_bytes;
  const tile::u8* bytes = p.memory + start;
  const int size = static_cast<int>(tile::min<u64>(p.size - start, checksum_block_bytes));
  const int head = tile::min(static_cast<int>(-reinterpret_cast<u64>(bytes) % 8), size);
  const int words = (size - head) / 8;
  u64 sum = 0;
#pragma unroll 8
  for (int i = threadIdx.x; i < words; i += checksum_threads) {
    sum += share_of(reinterpret_cast<const u64*>(bytes + head)[i], head + 8 * i);
  }
  // The few bytes before the first aligned word, and after the last.
  const int odd =
      static_cast<int>(threadIdx.x) + (static_cast<int>(threadIdx.x) < head ? 0 : 8 * words);
  if (odd < size) sum += share_of(bytes[odd], odd);
  for (int step = 1; step < tile::warp_size; step *= 2) sum += __shfl_xor_sync(~0U, sum, step);
  if (threadIdx.x % tile::warp_size == 0) atomicAdd(p.sums + blockIdx.x, sum);
}
#endif

}  // namespace opkiln::program
