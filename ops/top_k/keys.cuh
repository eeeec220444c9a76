// Elements are ranked by integer keys, which are distinct within a row.
#pragma once

#include "tile/ordinal.cuh"

namespace opkiln::top_k {

using tile::i64;
using tile::u32;
using tile::u64;

inline constexpr int max_k = 4096;

/// The better element has the larger key.
TILE_PORTABLE i64 key_of(float value, u32 id) {
  return tile::rank_key(tile::is_nan(value) ? -tile::infinite_ordinal : tile::ordinal_of(value),
                        id);
}
TILE_PORTABLE int ordinal_in(i64 key) { return static_cast<int>(key >> 32); }
TILE_PORTABLE u32 id_in(i64 key) { return ~static_cast<u32>(key); }

/// The slot at an offset in a page, or -1 if that is no int32 from 0 on.
TILE_PORTABLE int slot_in(i64 page, u32 page_size, u32 offset) {
  constexpr u64 most = 0x7fffffff;
  const u64 slot = (u64{static_cast<u32>(page)} * page_size) + offset;
  return static_cast<u64>(page) <= most && slot <= most ? static_cast<int>(slot) : -1;
}

}  // namespace opkiln::top_k
