#pragma once

#include <array>

#include "core/arithmetic.hpp"
#include "tile/portable.cuh"

namespace opkiln::linear_attention {

using tile::i64;

/// The most tokens in one pass over the state. With fewer, its stores take longer than its sums.
inline constexpr int pass_tokens = 3;
/// The tokens that are prepared at once, and that a strip of the state then runs through.
inline constexpr i64 block_tokens = 48;
/// The most columns in a strip, on any SIMD target.
inline constexpr i64 widest_strip = 64;

/// One thread's memory. All but `state` have a row for each token of a block.
struct Scratch {
  /// The floats that the constructor needs, with room to align them.
  static i64 size(i64 d, i64 dv) {
    return (4 * block_tokens * round_up(d, 16)) +
           ((block_tokens + d) * round_up(dv, widest_strip)) + 16;
  }

  Scratch(float* memory, i64 d, i64 dv)
      : key_pitch(round_up(d, 16)),
        value_pitch(round_up(dv, widest_strip)),
        queries(memory + (-reinterpret_cast<std::uintptr_t>(memory) % 64 / sizeof(float))),
        keys(queries + (block_tokens * key_pitch)),
        recall_keys(keys + (block_tokens * key_pitch)),
        decays(recall_keys + (block_tokens * key_pitch)),
        values(decays + (block_tokens * key_pitch)),
        state(values + (block_tokens * value_pitch)) {}

  i64 key_pitch;
  i64 value_pitch;
  float* queries;
  float* keys;
  float* recall_keys;  ///< Keys times decays, which read the state before the token.
  float* decays;       ///< The product of the factors since the state last decayed.
  float* values;       ///< The results replace them.
  float* state;        ///< Strips of [d, columns], one after another.
  std::array<float, block_tokens> betas{};
  /// The products of a token's recall key with the keys before it, the nearest first.
  std::array<std::array<float, pass_tokens - 1>, block_tokens> overlaps{};
  std::array<i64, block_tokens> snapshot_rows{};
  std::array<bool, block_tokens> defers_decay{};
};

}  // namespace opkiln::linear_attention
