// What the checks and the CPU kernel agree on.
#pragma once

namespace opkiln::kv_cache {

/// The most entries of pair_axes. The CPU kernel gathers a token's angles on its stack.
inline constexpr int max_gathered_pairs = 2048;

}  // namespace opkiln::kv_cache
