// Which keys a query sees, and where they lie, for the formula and the kernels alike. Offsets,
// lengths and pages are clamped, so no value in them leads outside a tensor.
#pragma once

#include "tile/formula/sequences.cuh"

namespace opkiln::indexer {

using tile::i64;

struct Query {
  i64 sequence = -1;
  i64 length = 0;  ///< The keys that it sees, which are the first of its sequence.
};

/// Where a sequence's queries start, unless an earlier offset lies past that.
TILE_PORTABLE i64 query_offset(const auto& p, i64 sequence) {
  return tile::is_given(p.q_offsets) ? tile::clamp<i64>(p.q_offsets.get(sequence), 0, p.tokens)
                                     : tile::min<i64>(sequence, p.batch);
}

TILE_PORTABLE i64 key_count(const auto& p, i64 sequence) {
  if (p.pages == 0) return 0;
  const i64 room = tile::min<i64>(p.max_pages, p.keys) * tile::min<i64>(p.k_cache.size(1), p.keys);
  return tile::clamp<i64>(p.kv_lens.get(sequence), 0, tile::min<i64>(room, p.keys));
}

TILE_PORTABLE i64 page_at(const auto& p, i64 sequence, i64 entry) {
  return tile::clamp<i64>(p.page_table.get(sequence, entry), 0, p.pages - 1);
}

TILE_PORTABLE Query find_query(const auto& p, i64 token, bool is_causal, auto team) {
  i64 sequence = token;
  if (tile::is_given(p.q_offsets)) {
    // The token's sequence ends at the first offset past it, which is the furthest from the end.
    const auto from_end = [&](i64 i) { return query_offset(p, i) > token ? p.bounds - i : 0; };
    const auto larger = [](i64 a, i64 b) { return tile::max(a, b); };
    sequence = p.batch - team.reduce(p.bounds, i64{0}, from_end, larger);
  }
  if (sequence < 0 || sequence >= p.batch) return {};
  const i64 later_queries = is_causal ? query_offset(p, sequence + 1) - 1 - token : 0;
  return {sequence, tile::max<i64>(key_count(p, sequence) - later_queries, 0)};
}

}  // namespace opkiln::indexer
