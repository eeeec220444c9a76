// A task is one head of one sequence. Each thread takes whole columns of its state.
#include "tile/formula/sequences.cuh"

/// The logarithm of a token's decay, and the time step that a raw one comes from.
template <class Real>
struct Decay {
  TILE_PORTABLE Decay(const Arguments& p, i64 token, i64 head, i64 feature)
      : logarithm(p.decay.get(token, head, feature)) {
    if (!p.has_a_log) return;
    const Real raw = logarithm + p.dt_bias.get(head, feature);
    dt = raw > 0 ? raw + log1p(exp(-raw)) : log1p(exp(raw));
    if (dt < p.dt_min) dt = p.dt_min;
    if (p.has_dt_max && dt > p.dt_max) dt = p.dt_max;
    logarithm = -exp(Real(p.a_log.get(head))) * dt;
  }

  Real logarithm;
  Real dt = 0;
};

template <class Real>
TILE_PORTABLE Real beta_of(const Arguments& p, i64 token, i64 head) {
  if (p.beta_from == "dt") return Decay<Real>(p, token, head, 0).dt;
  const Real given = p.has_beta ? p.beta.get(token, head) : 1;
  return p.beta_from == "sigmoid" ? 1 / (1 + exp(-given)) : given;
}

template <class Real, class Team>
TILE_PORTABLE void formula(const Arguments& p, i64 index, i64 head, Team team) {
  const Sequence sequence = find_sequence(p, index, team);
  sequence.for_each_idle_token(
      [&](i64 token) { team.each(p.dv, [&](i64 column) { p.y.set(0.0F, token, head, column); }); });
  if (!sequence.is_live()) return;

  Real* const query = team.state;
  Real* const key = query + p.d;
  Real* const decay = key + p.d;
  Real* const state = decay + p.d;
  const auto save = [&](i64 row) {
    team.each(p.d * p.dv, [&](i64 i) { p.state.set(state[i], row, head, i / p.dv, i % p.dv); });
  };
  team.each(p.d * p.dv, [&](i64 i) {
    state[i] = sequence.is_fresh ? 0 : p.state.get(sequence.slot, head, i / p.dv, i % p.dv);
  });

  const Real scale = p.has_scale ? p.scale : 1 / sqrt(Real(p.d));
  for (i64 token = sequence.begin; token < sequence.end; ++token) {
    const auto prepare = [&](Real* to, const auto& tensor, Real factor) {
      const auto from = tensor.row(token, head / (p.heads / p.key_heads));
      const auto square = [&](i64 i) { return Real(from[i]) * from[i]; };
      if (p.normalize) factor /= sqrt(team.sum(p.d, square) + Real(1e-6));
      team.each(p.d, [&](i64 i) { to[i] = from[i] * factor; });
    };
    prepare(query, p.q, scale);
    prepare(key, p.k, 1);
    team.each(p.d, [&](i64 i) {
      decay[i] = exp(Decay<Real>(p, token, head, p.features > 1 ? i : 0).logarithm);
    });
    const Real beta = beta_of<Real>(p, token, head);
    team.each(p.dv, [&](i64 column) {
      const Real value = p.v.get(token, head, column);
      Real recalled = 0;
      for (i64 i = 0; p.delta && i < p.d; ++i) {
        recalled += key[i] * (decay[i] * state[(i * p.dv) + column]);
      }
      const Real update = beta * (value - recalled);
      Real result = p.has_skip ? p.skip.get(head) * value : 0;
      for (i64 i = 0; i < p.d; ++i) {
        Real& element = state[(i * p.dv) + column];
        element = (decay[i] * element) + (key[i] * update);
        result += query[i] * element;
      }
      p.y.set(result, token, head, column);
    });
    if (const i64 row = snapshot_row(p, token, sequence.slot); row >= 0) save(row);
  }
  save(sequence.slot);
}
