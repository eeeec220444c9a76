// A task is 32 keys of one query.
#include "ops/indexer/queries.cuh"

template <class Real, class Team>
TILE_PORTABLE void formula(const Arguments& p, i64 token, i64 part, Team team) {
  constexpr i64 task_keys = 32;
  const auto query = opkiln::indexer::find_query(p, token, p.causal, team);
  if (part == 0) {
    team.once([&] {
      p.lengths.set(query.length, token);
      p.sequences.set(query.sequence, token);
    });
  }
  team.each(min(query.length - (part * task_keys), task_keys), [&](i64 own) {
    const i64 key = (part * task_keys) + own;
    const i64 page = opkiln::indexer::page_at(p, query.sequence, key / p.page_size);
    const auto k = p.k_cache.row(page, key % p.page_size);
    Real sum = 0;
    for (i64 head = 0; head < p.heads; ++head) {
      const auto q = p.q.row(token, head);
      Real product = 0;
      for (i64 i = 0; i < p.d; ++i) product = fma(Real(q[i]), Real(k[i]), product);
      const Real q_scale = p.has_q_scales ? p.q_scales.get(token, head) : 1;
      sum = fma(p.weights.get(token, head) * q_scale, product < 0 ? 0 : product, sum);
    }
    p.scores.set(sum * (p.has_k_scales ? p.k_scales.get(page, key % p.page_size) : 1), token, key);
  });
}
