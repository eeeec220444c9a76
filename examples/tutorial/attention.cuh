// Causal flash attention. The last query lines up with the last key, and heads may share keys.
using namespace tile;

using Scores = MmaTile<tile_rows, tile_keys>;
using Output = MmaTile<tile_rows, d>;
struct Shared {
  Pipeline<SharedTile<q_type, tile_rows, d>, is_hopper ? 2 : 1> q;
  Pipeline<SharedTile<q_type, tile_keys, d>, 2> k, v;
};

TILE_DEVICE auto jobs(const Arguments& p) {
  return each_causal_tile<tile_rows>(p.batch * heads, p.sq);
}
/// One past the last key that a query sees.
TILE_DEVICE int end_of(const Arguments& p, int row) { return min(row + 1 + p.sk - p.sq, p.sk); }

TILE_DEVICE void produce(const Arguments& p, Shared& shared) {
  Producer q(shared.q);
  Producer k(shared.k);
  Producer v(shared.v);
  for (const RowsOf job : jobs(p)) {
    const int batch = job.problem / heads;
    const int head = job.problem % heads;
    const int kv_head = head / (heads / kv_heads);
    q.push(p.q(batch, whole, head, whole), job.row, 0);
    for (int key = 0; key < end_of(p, job.row + tile_rows - 1); key += tile_keys) {
      k.push(p.k(batch, whole, kv_head, whole), key, 0);
      v.push(p.v(batch, whole, kv_head, whole), key, 0);
    }
  }
}

TILE_DEVICE void kernel(const Arguments& p, Shared& shared) {
  Consumer q(shared.q);
  Consumer k(shared.k);
  Consumer v(shared.v);
  // A peak is a rounded product and a weight a fused one, so huge scores would overflow their own
  // weights. They stay unscaled, as only the highest of them counts either way.
  const auto factor = [](float x) { return fabsf(x) < 0x1P29F ? fn::log2_e / sqrtf(d) : 1; };
  const auto weight = [&](float score, float peak) {
    return fn::quick_exp2(fmaf(score, factor(peak), -peak));
  };
  for (const RowsOf job : jobs(p)) {
    Output out(0);
    Scores::PerRow peak(-1e30F);  // Finite, so that a row that sees no key makes no NaN.
    Scores::PerRow total(0);
    const auto& queries = q.wait();
    for (int key = 0; key < end_of(p, job.row + tile_rows - 1); key += tile_keys) {
      Scores scores = product(queries, transposed(k.wait()));
      k.release();
      if (key + tile_keys > end_of(p, job.row)) {
        const auto mask = [&](int row, int column, float score) {
          return column < end_of(p, job.row + row) - key ? score : -infinity;
        };
        scores = map_at(mask, scores);
      }
      // What was summed under the old peak fades to the new one.
      const auto top = row_max(scores);
      const auto new_peak = map(fmaxf, peak, top * map(factor, top));
      const auto fade = map(fn::quick_exp2, peak - new_peak);
      peak = new_peak;
      scores = map(weight, scores, peak);
      total = total * fade + row_sum(scores);
      out *= fade;
      mma(out, scores, v.wait());
      v.release();
    }
    q.release();
    out *= map([](float sum) { return sum > 0 ? 1 / sum : 0; }, total);
    store(p.o(job.problem / heads, whole, job.problem % heads, whole), out, job.row, 0);
  }
}
