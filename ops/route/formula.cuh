#include "ops/route/choices.cuh"

template <class Real, class Team>
TILE_PORTABLE void formula(const Arguments& p, i64 token, Team team) {
  using namespace opkiln::route;
  const auto score = write_choices<Real>(p, token, team);
  Real* const ids = team.state + p.experts + p.groups;
  Rank last = before_all;
  for (i64 pick = 0; pick < p.top_k; ++pick) {
    last = next_best(team.state, p.experts, last, team);
    team.once([&] { ids[pick] = Real(index_of(last)); });
  }

  const auto logit = [&](i64 pick) { return Real(p.logits.get(token, ids[pick])); };
  const auto scored = [&](i64 pick) { return score(logit(pick)); };
  const bool underflows = p.renormalize && team.sum(p.top_k, scored) < least_total;
  const Real peak = team.max(p.top_k, logit);
  const Real power = p.score == "sqrtsoftplus" ? Real(0.5) : 1;
  const auto share = [&](i64 pick) {
    return underflows ? exp((logit(pick) - peak) * power) : scored(pick);
  };
  const Real total = p.renormalize ? team.sum(p.top_k, share) : 1;
  team.each(p.top_k, [&](i64 pick) {
    p.ids.set(ids[pick], token, pick);
    p.weights.set(p.scale * (share(pick) / total), token, pick);
  });
}
