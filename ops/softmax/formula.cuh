template <class Real, class Team>
TILE_PORTABLE void formula(const Arguments& p, i64 row, Team team) {
  const auto x = p.x.row(row);
  const auto y = p.y.row(row);
  // A finite peak keeps a row of only -inf from giving NaN.
  const Real peak = fmax(Real(lowest), team.max(p.n, [&](i64 i) { return x[i]; }));
  const Real sum = team.sum(p.n, [&](i64 i) { return exp(x[i] - peak); });
  const Real total = sum == 0 ? 1 : sum;
  const Real log_total = log(total);
  team.each(p.n, [&](i64 i) {
    const Real shifted = x[i] - peak;
    y.set(p.log ? shifted - log_total : exp(shifted) / total, i);
  });
}
