// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011): random bits as a function of a counter.
#pragma once

#include "tile/portable.cuh"

namespace opkiln::sample {

using tile::i64;
using tile::u32;
using tile::u64;

/// The first two words for the key `seed` and the counter (`offset`, `attempt`), low words first.
TILE_PORTABLE constexpr u64 philox(u64 seed, u64 offset, u64 attempt) {
  const auto low = [](u64 wide) { return static_cast<u32>(wide); };
  const auto high = [](u64 wide) { return static_cast<u32>(wide >> 32U); };
  u32 words[] = {low(offset), high(offset), low(attempt), high(attempt)};
  for (u32 round = 0; round < 10; ++round) {
    const u64 first = u64{words[0]} * 0xD2511F53U;
    const u64 second = u64{words[2]} * 0xCD9E8D57U;
    words[0] = high(second) ^ words[1] ^ (low(seed) + (round * 0x9E3779B9U));
    words[1] = low(second);
    words[2] = high(first) ^ words[3] ^ (high(seed) + (round * 0xBB67AE85U));
    words[3] = low(first);
  }
  return (u64{words[1]} << 32U) | words[0];
}

// The known answer for a key and a counter of zeros.
static_assert(philox(0, 0, 0) == 0xE169C58D6627E8D5U);

}  // namespace opkiln::sample
