// A task is one head of one query. It follows the docs, and shares no code with the fast kernels.

/// The keys of a query's sequence, and how many queries follow it there. With pages, `kv_begin`
/// counts entries of the page table.
struct KeysOfQuery {
  i64 kv_begin;
  i64 kv_len;
  i64 later_queries;
};

template <class Team>
TILE_PORTABLE KeysOfQuery keys_of(const Arguments& p, i64 token, Team team) {
  if (!p.has_q_offsets && !p.has_page_table) return {0, p.keys, p.tokens - 1 - token};
  const i64 sequences = p.has_page_table ? p.batch : p.bounds - 1;
  // Offsets are clamped to be monotonic, so the sequence ends at the first one past the token.
  const auto if_past = [&](i64 i) { return p.q_offsets.get(i) > token ? i : sequences + 1; };
  const auto least = [](i64 a, i64 b) { return min(a, b); };
  const i64 index = p.has_q_offsets ? team.reduce(p.bounds, p.bounds, if_past, least) - 1 : token;
  if (index < 0 || index >= sequences) return {};
  const i64 later = p.has_q_offsets ? min(p.q_offsets.get(index + 1), p.tokens) - 1 - token : 0;

  if (p.has_page_table) {
    const i64 width = p.pages == 0 ? 0 : p.table / (p.has_kv_offsets ? 1 : sequences);
    const i64 start = clamp<i64>(p.kv_offsets.get(index), 0, width);
    return {p.has_kv_offsets ? start : index * width,
            clamp<i64>(p.kv_lens.get(index), 0, (width - start) * p.page_size), later};
  }
  const auto offset = [&](i64 i) { return clamp<i64>(p.kv_offsets.get(i), 0, p.keys); };
  const i64 begin = team.reduce(index + 1, i64{0}, offset, [](i64 a, i64 b) { return max(a, b); });
  return {begin, max(offset(index + 1), begin) - begin, later};
}

struct KeyRange {
  i64 begin;
  i64 end;
};

/// What the causal mask, the window and the query's span leave of its sequence's keys.
TILE_PORTABLE KeyRange visible_keys(const Arguments& p, KeysOfQuery keys, i64 outer, i64 token) {
  const i64 own = keys.kv_len - 1 - keys.later_queries;
  const i64 farthest = keys.kv_len + keys.later_queries;
  const i64 reach = p.window > 0 ? min(p.window, farthest) : farthest;
  const i64 begin = max<i64>(own - reach + 1, 0);
  const i64 end = p.causal ? own + 1 : min(own + reach, keys.kv_len);
  if (!p.has_spans) return {begin, end};
  const auto span = [&](int i) { return clamp<i64>(p.spans.get(outer, token, i), 0, keys.kv_len); };
  return {max(begin, span(0)), min(end, span(1))};
}

/// The index into an axis that may be broadcast.
template <class Tensor>
TILE_PORTABLE i64 along(const Tensor& tensor, int axis, i64 index) {
  return tensor.size(axis) > 1 ? index : 0;
}

/// An online softmax over blocks of keys. Each thread of the team scores one key of a block, and
/// then adds that block's values to its own columns of the output, which stay in registers.
template <class Real, int threads>
TILE_PORTABLE void formula(const Arguments& p, i64 task, Team<Real, threads> team) {
  const i64 head = task % p.heads;
  const i64 token = task / p.heads % p.tokens;
  const i64 outer = task / p.heads / p.tokens;
  const KeysOfQuery keys = keys_of(p, token, team);
  const KeyRange visible = visible_keys(p, keys, outer, token);
  const i64 kv_head = head / (p.heads / p.kv_heads);
  const auto is_cached = [&](i64 slot) { return slot >= 0 && slot < p.pages * p.page_size; };
  const auto row_of = [&](const auto& cache, i64 key) {
    i64 page = outer;
    i64 row = keys.kv_begin + key;
    if (p.has_slots) {
      page = p.slots.get(token, key) / p.page_size;
      row = p.slots.get(token, key) % p.page_size;
    } else if (p.has_page_table) {
      page = clamp<i64>(p.page_table.get(keys.kv_begin + (key / p.page_size)), 0, p.pages - 1);
      row = key % p.page_size;
    }
    return cache.row(page, row, kv_head);
  };
  const auto of_head = [&](bool is_given, const auto& scales) {
    return Real(is_given ? scales.get(along(scales, 0, kv_head)) : 1);
  };

  const auto mask =
      p.mask.row(along(p.mask, 0, outer), along(p.mask, 1, token), along(p.mask, 2, head));
  const bool is_boolean = p.mask.rounded(0.5F) != 0.5F;
  const auto bias_of = [&](i64 key) -> Real {
    const i64 column = key - (keys.kv_len - mask.size);
    if (column < 0) return 0;
    if (!is_boolean) return mask[column];
    return mask[column] != 0 ? 0 : -infinity;
  };

  const auto q = p.q.row(outer, token, head);
  const Real scale = (p.has_scale ? p.scale : 1 / sqrt(Real(max<i64>(p.d, 1)))) *
                     of_head(p.has_q_scale, p.q_scale) * of_head(p.has_k_scale, p.k_scale);
  const auto score_of = [&](i64 key) -> Real {
    if (p.has_slots && !is_cached(p.slots.get(token, key))) return -infinity;
    Real product = 0;
    const auto add_columns = [&](const auto& k, i64 first) {
      for (i64 i = 0; i < k.size; ++i) product = fma(Real(q[first + i]), Real(k[i]), product);
    };
    add_columns(row_of(p.k, key), 0);
    if (p.has_k_rope_cache) add_columns(row_of(p.k_rope_cache, key), p.dk);
    const Real score = product * scale;
    const bool is_capped = p.softcap != 0 && p.softcap < 0x1P100F;
    return (is_capped ? p.softcap * tanh(score / p.softcap) : score) + bias_of(key);
  };

  // Wider values take several passes. Even dv = 0 takes one, for the log-sum-exp.
  constexpr int pass_columns = 256;
  constexpr int own_columns = pass_columns / threads;
  for (i64 pass = 0; pass == 0 || pass < p.dv; pass += pass_columns) {
    const auto column_of = [&](int i) { return pass + (i * threads) + team.member; };
    // The sink is the first score, and has no value.
    Real highest = p.has_sinks ? p.sinks.get(head) : -infinity;
    Real own_weights = team.member == 0 ? 1 : 0;
    Real sums[own_columns] = {};
    for (i64 first = visible.begin; first < visible.end; first += threads) {
      const i64 own_key = min(first + team.member, visible.end - 1);
      const Real score = first + team.member < visible.end ? score_of(own_key) : -infinity;
      const Real earlier = highest;
      highest = fmax(highest, team.max(threads, [&](i64) { return score; }));
      const Real shift = highest == -infinity ? 0 : highest;
      const Real correction = exp(earlier - shift);
      const Real own_weight = exp(score - shift);
      own_weights = fma(own_weights, correction, own_weight);

      // Each block is summed separately, so the error grows with the number of blocks, not keys.
      Real block[own_columns] = {};
      auto v = row_of(p.v, own_key);
      const i64 own_start = v.start;
      for (int key = 0; key < min<i64>(visible.end - first, threads); ++key) {
        const Real weight = team.broadcast(own_weight, key);
        v.start = team.broadcast(own_start, key);
        if (weight == 0) continue;  // A slot outside the caches has no value to read.
        for (int i = 0; i < own_columns && column_of(i) < p.dv; ++i) {
          block[i] = fma(weight, Real(v[column_of(i)]), block[i]);
        }
      }
      for (int i = 0; i < own_columns; ++i) sums[i] = fma(sums[i], correction, block[i]);
    }
    const Real total = team.sum(threads, [&](i64) { return own_weights; });
    const Real factor = total == 0 ? 0 : of_head(p.has_v_scale, p.v_scale) / total;
    const auto output = p.output.row(outer, token, head);
    for (int i = 0; i < own_columns; ++i) output.set(sums[i] * factor, column_of(i));
    if (pass == 0) team.once([&] { p.lse.set(highest + log(total), outer, token, head); });
  }
}
