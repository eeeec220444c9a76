// The first half of the formula: the values that a token's experts are picked by.
#pragma once

#include "ops/route/keys.cuh"
#include "tile/formula/team.cuh"

namespace opkiln::route {

/// A value's key and its index in one integer. Larger ranks first; the lower index wins a tie.
using Rank = tile::u64;
inline constexpr Rank before_all = ~Rank{0};
inline constexpr i64 last_index = 0x7fffffff;

TILE_PORTABLE Rank rank_of(auto value, i64 index) {
  return (Rank{key_of(static_cast<float>(value))} << 32U) | static_cast<Rank>(last_index - index);
}
TILE_PORTABLE i64 index_of(Rank rank) { return last_index - static_cast<u32>(rank); }

/// The best of the values that rank after `previous`.
template <class Real, class Team>
TILE_PORTABLE Rank next_best(const Real* values, i64 count, Rank previous, Team team) {
  const auto candidate = [&](i64 i) {
    const Rank rank = rank_of(values[i], i);
    return rank < previous ? rank : 0;
  };
  return team.reduce(count, Rank{0}, candidate, [](Rank a, Rank b) { return tile::max(a, b); });
}

/// Fills the start of the team's state with a value for each expert, and then one for each group.
/// Returns the function from a logit to its score.
template <class Real, class Arguments, class Team>
TILE_PORTABLE auto write_choices(const Arguments& p, i64 token, Team team) {
  const auto logits = p.logits.row(token);
  const auto logit = [&](i64 e) { return Real(logits.get(e)); };
  const bool is_softmax = p.score == "softmax";
  const Real peak = is_softmax ? team.max(p.experts, logit) : 0;
  const Real sum =
      is_softmax ? team.sum(p.experts, [&](i64 e) { return exp(logit(e) - peak); }) : 1;
  const bool is_sigmoid = p.score == "sigmoid";
  const auto score = [=](Real x) -> Real {
    if (is_softmax) return exp(x - peak) / sum;
    if (is_sigmoid) return 1 / (1 + exp(-x));
    return x < softplus_tail ? exp(x / 2) : sqrt(fmax(x, Real(0)) + log1p(exp(-fabs(x))));
  };
  const auto biased = [&](i64 e) { return score(logit(e)) + p.bias.get(e); };

  // Without a bias the logits order the experts, since rounding may tie scores that differ. They
  // are clamped above the -inf of an excluded expert, and `0 * sum` carries over a NaN softmax.
  const auto unbiased = [&](i64 e) { return tile::max(logit(e), Real(tile::lowest)) + (0 * sum); };
  Real* const choices = team.state;
  team.each(p.experts, [&](i64 e) { choices[e] = p.has_bias ? biased(e) : unbiased(e); });
  if (p.groups == 1) return score;

  Real* const group_scores = choices + p.experts;
  const i64 size = p.experts / p.groups;
  for (i64 group = 0; group < p.groups; ++group) {
    const i64 start = group * size;
    const Rank first = next_best(choices + start, size, before_all, team);
    if (p.group_score == "max") {
      team.once([&] { group_scores[group] = choices[start + index_of(first)]; });
      continue;
    }
    const Rank second = next_best(choices + start, size, first, team);
    team.once([&] {
      group_scores[group] = biased(start + index_of(first)) + biased(start + index_of(second));
    });
  }
  Rank last_kept = before_all;
  for (i64 kept = 0; kept < p.top_groups; ++kept) {
    last_kept = next_best(group_scores, p.groups, last_kept, team);
  }
  team.each(p.experts, [&](i64 e) {
    if (rank_of(group_scores[e / size], e / size) < last_kept) choices[e] = -tile::infinity;
  });
  return score;
}

}  // namespace opkiln::route
