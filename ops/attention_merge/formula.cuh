#include "ops/attention_merge/shares.cuh"

template <class Real, class Team>
TILE_PORTABLE void formula(const Arguments& p, i64 row, Team team) {
  const auto shares = opkiln::attention_merge::Shares<Real>::of(p.lse_a.get(row), p.lse_b.get(row));
  const auto a = p.out_a.row(row);
  const auto b = p.out_b.row(row);
  const auto output = p.output.row(row);
  team.each(p.dv, [&](i64 i) { output.set(shares.mix(a[i], b[i]), i); });
  team.once([&] { p.lse.set(shares.lse, row); });
}
