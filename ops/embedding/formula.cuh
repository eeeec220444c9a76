// The row of an id outside the table is empty, and so copies as zeros.
template <class Real, class Team>
TILE_PORTABLE void formula(const Arguments& p, i64 token, Team team) {
  team.copy(p.y.row(token), p.table.row(p.ids.get(token)));
}
