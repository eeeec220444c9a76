// Routing one token, for any sizes and strides. A team does it: a warp, or one thread of the CPU.
#pragma once

#include "tile/portable.cuh"

namespace opkiln::route {

inline constexpr int block_threads = 128;

struct Strides {
  tile::i64 token;
  tile::i64 column;
};

struct Parameters {
  const void* logits;
  const void* bias;
  tile::i32* ids;
  float* weights;
  Strides logit_strides;
  tile::i64 bias_stride;
  Strides id_strides;
  Strides weight_strides;
  tile::i64 tokens;
  int experts;
  int top_k;
  int groups;
  int top_groups;
  float scale;
  bool renormalize;
};

/// Orders as floats do, with NaN above them all. It is never zero.
TILE_PORTABLE tile::u32 key_of(float value) {
  if (value != value) return ~0U;  // NOLINT(misc-redundant-expression)
  const auto bits = tile::bit_cast<tile::u32>(value + 0.0F);
  return (bits >> 31U) != 0 ? ~bits : bits | 0x80000000U;
}

TILE_PORTABLE float value_of(tile::u32 key) {
  return tile::bit_cast<float>((key >> 31U) != 0 ? key & 0x7fffffffU : ~key);
}

/// The key of an expert whose group is not among the best, as that of minus infinity.
inline constexpr tile::u32 excluded_key = 0x007fffff;

/// Without a bias the logits order the experts, since rounding may tie scores that differ.
TILE_PORTABLE tile::u32 unbiased_key(float logit, float score) {
  return tile::max(key_of(score) == ~0U ? ~0U : key_of(logit), excluded_key + 1);
}

/// A key and an index together. The larger comes first, and a tie goes to the lower index.
using Rank = tile::u64;
inline constexpr Rank before_all = ~Rank{0};

TILE_PORTABLE Rank rank_of(tile::u32 key, int index) {
  return (Rank{key} << 32U) | static_cast<tile::u32>(0x7fffffff - index);
}
TILE_PORTABLE int index_in(Rank rank) { return 0x7fffffff - static_cast<int>(rank & 0xffffffffU); }
TILE_PORTABLE float value_in(Rank rank) { return value_of(static_cast<tile::u32>(rank >> 32U)); }

/// `Team` has `size`, `member()`, `divide`, `exp`, and `max` and `sum` over its members. `Token`
/// gives an expert's `logit` and `score`, the `choice` that adds the bias to it, and the `key` that
/// it is picked by.
template <class Team, class Token>
struct Router {
  const Parameters& p;
  const Token& token;

  TILE_PORTABLE void route(tile::i64 index) const {
    // Nothing is stored: each pick is the best of those that rank after the one before.
    const int size = p.experts / p.groups;
    Rank last_group = before_all;
    for (int pick = 0; p.groups > 1 && pick < p.top_groups; ++pick) {
      Rank best = 0;
      for (int group = 0; group < p.groups; ++group) {
        best = better(best, rank_of_group(group), last_group);
      }
      last_group = best;
    }
    tile::i32* ids = p.ids + (index * p.id_strides.token);
    Rank last = before_all;
    for (int pick = 0; pick < p.top_k; ++pick) {
      Rank best = 0;
      for (int group = 0; group < p.groups; ++group) {
        const bool is_kept = p.groups == 1 || rank_of_group(group) >= last_group;
        for (int e = (group * size) + Team::member(); e < (group + 1) * size; e += Team::size) {
          best = better(best, rank_of(is_kept ? token.key(e) : excluded_key, e), last);
        }
      }
      last = Team::max(best);
      if (pick % Team::size == Team::member()) ids[pick * p.id_strides.column] = index_in(last);
    }
    weigh(index, [&](auto body) {
      for (int pick = Team::member(); pick < p.top_k; pick += Team::size) {
        body(pick, ids[pick * p.id_strides.column]);
      }
    });
  }

  /// `for_each(body)` calls `body(pick, expert)` for this member's picks.
  template <class ForEach>
  TILE_PORTABLE void weigh(tile::i64 index, ForEach for_each) const {
    const auto total_of = [&](auto share) {
      float total = 0;
      for_each([&](int, int expert) { total += share(expert); });
      return Team::sum(total);
    };
    const auto store = [&](auto share, float total) {
      for_each([&](int pick, int expert) {
        p.weights[(index * p.weight_strides.token) + (pick * p.weight_strides.column)] =
            p.scale * (p.renormalize ? Team::divide(share(expert), total) : share(expert));
      });
    };
    const auto score = [&](int expert) { return token.score(expert); };
    const float total = total_of(score);
    if (!p.renormalize || !(total < 1e-20F)) return store(score, total);

    // Scores so small may underflow. Of either kind, they are in proportion to exp(logit).
    tile::u32 key = 0;
    for_each([&](int, int expert) { key = tile::max(key, key_of(token.logit(expert))); });
    const float largest = value_in(Team::max(rank_of(key, 0)));
    const auto share = [&](int expert) { return Team::exp(token.logit(expert) - largest); };
    store(share, total_of(share));
  }

 private:
  static TILE_PORTABLE Rank better(Rank best, Rank rank, Rank limit) {
    return rank < limit ? tile::max(best, rank) : best;
  }

  [[nodiscard]] TILE_PORTABLE Rank rank_of_group(int group) const {
    const int size = p.experts / p.groups;
    Rank first = 0;
    Rank second = 0;
    for (int e = (group * size) + Team::member(); e < (group + 1) * size; e += Team::size) {
      const Rank rank = rank_of(key_of(token.choice(e)), e);
      second = tile::max(second, tile::min(first, rank));
      first = tile::max(first, rank);
    }
    const Rank best = Team::max(first);
    const Rank next = Team::max(first == best ? second : first);
    return rank_of(key_of(value_in(best) + value_in(next)), group);
  }
};

}  // namespace opkiln::route
