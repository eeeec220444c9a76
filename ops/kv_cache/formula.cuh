// A task is one head of one token: first its queries, and then its keys, each with its value.

/// A head's scale, from a number, a tensor of one element or a tensor of one for each head.
template <class Scales>
TILE_PORTABLE float scale_for(const Scales& scales, i64 head) {
  return scales.get(scales.size(0) > 1 ? head : 0);
}

/// Sets an element to `value / scale`. An fp8 cache saturates.
template <class Real, class To>
TILE_PORTABLE void set_scaled(const Row<To>& to, i64 i, Real value, float scale) {
  const Real largest = to.tensor->rounded(infinity);
  to.set(clamp(value / scale, -largest, largest), i);
}

/// Returns a function that reads a head's features, through an RMSNorm if `is_normed`.
template <class Real, class From, class Weight, class Team>
TILE_PORTABLE auto features_of(const Arguments& p, const Row<From>& from, bool is_normed,
                               const Weight& weight, Team team) {
  const auto square = [&](i64 i) { return Real(from[i]) * from[i]; };
  const Real factor =
      is_normed ? 1 / sqrt((team.sum(from.size, square) / Real(from.size)) + p.eps) : 1;
  return [&p, from, is_normed, &weight, factor](i64 i) -> Real {
    return is_normed ? from[i] * factor * (Real(weight.get(i)) + p.weight_offset) : from[i];
  };
}

template <class Real, class To, class From, class Weight, class Team>
TILE_PORTABLE void append_row(const Arguments& p, const Row<To>& to, const Row<From>& from,
                              bool is_normed, const Weight& weight, float scale, Team team) {
  if (!is_normed && scale == 1 && to.tensor->has_dtype_of(*from.tensor)) return team.copy(to, from);
  const auto get = features_of<Real>(p, from, is_normed, weight, team);
  team.each(from.size, [&](i64 i) { set_scaled(to, i, get(i), scale); });
}

/// Rotates a head's first r features.
template <class Real, class To, class From, class Weight, class Team>
TILE_PORTABLE void rotate_row(const Arguments& p, i64 token, const Row<To>& to,
                              const Row<From>& from, bool is_normed, const Weight& weight,
                              float scale, Team team) {
  const auto get = features_of<Real>(p, from, is_normed, weight, team);
  team.each(p.r / 2, [&](i64 pair) {
    const i64 first = p.interleaved ? 2 * pair : pair;
    const i64 second = first + (p.interleaved ? 1 : p.r / 2);
    const Real a = get(first);
    const Real b = get(second);
    // Without pair_axes, every entry reads as 0.
    const auto positions = p.positions.row(p.pair_axes.get(pair));
    const auto angles = p.cos_sin.row(positions.size > 0 ? positions[token] : -1);
    const auto angle = [&](i64 i) { return angles.size > 0 ? angles[i] : bit_cast<float>(~0U); };
    const Real cosine = angle(pair);
    const Real sine = angle((p.r / 2) + pair);
    // Fused as in the fast kernel, so that both give the same bits.
    set_scaled(to, first, fma(a, cosine, -(b * sine)), scale);
    set_scaled(to, second, fma(b, cosine, a * sine), scale);
  });
  team.each(p.d - p.r, [&](i64 i) { set_scaled(to, p.r + i, get(p.r + i), scale); });
}

template <class Real, class Team>
TILE_PORTABLE void formula(const Arguments& p, i64 token, i64 head, Team team) {
  if (p.has_q && head < p.q_heads) {
    return rotate_row<Real>(p, token, p.y.row(token, head), p.q.row(token, head), p.has_q_norm,
                            p.q_norm, 1, team);
  }
  const i64 slot = p.slots.get(token);
  if (!p.has_slots || slot < 0 || slot >= p.pages * p.page_size) return;
  const i64 kv_head = head - p.q_heads;
  const auto row_in = [&](const auto& cache) {
    return cache.row(slot / p.page_size, slot % p.page_size, kv_head);
  };
  const auto k = p.k.row(token, kv_head);
  const float k_scale = scale_for(p.k_scale, kv_head);
  if (p.has_cos_sin) {
    rotate_row<Real>(p, token, row_in(p.k_cache), k, p.has_k_norm, p.k_norm, k_scale, team);
  } else {
    append_row<Real>(p, row_in(p.k_cache), k, p.has_k_norm, p.k_norm, k_scale, team);
  }
  append_row<Real>(p, row_in(p.v_cache), p.v.row(token, kv_head), p.has_v_norm, p.v_norm,
                   scale_for(p.v_scale, kv_head), team);
}
