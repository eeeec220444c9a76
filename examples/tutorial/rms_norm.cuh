// y = x / sqrt(mean(x²) + eps) * weight. A cluster keeps `block_rows` whole rows in registers.
using namespace tile;
using Rows = ClusterTile<block_rows, n>;

// Optional: it runs while the previous kernel is still at work.
TILE_DEVICE void prefetch(const Arguments& p) {
  prefetch_tile<Rows>(p.x, cluster_index() * block_rows, 0);
  if (cluster_index() == 0) prefetch_tile<Rows::PerColumn>(p.weight);
}

TILE_DEVICE void kernel(const Arguments& p) {
  const int row = cluster_index() * block_rows;
  const Rows x = load<Rows>(p.x, row, 0);
  const auto weight = load<Rows::PerColumn>(p.weight);
  const auto scale =
      map([&](float sum) { return fn::rsqrt(sum * (1.0F / n) + p.eps); }, row_sum(x * x));
  store(p.y, x * scale * weight, row, 0);
}
