// merge_attention for aligned rows. Adjacent lanes of one warp share a row.
#include "ops/attention_merge/shares.cuh"

using namespace tile;
using Shares = opkiln::attention_merge::Shares<float>;
using Rows = RowTile<block_rows, dv, row_threads, 16 / sizeof(out_a_type)>;

TILE_DEVICE void kernel(const Arguments& p, Predecessor& predecessor) {
  const int row = blockIdx.x * block_rows;
  // Prefetch to L2 before the PDL wait, which then hides the DRAM latency.
  const auto prefetched = [](const auto& place) {
    prefetch_tile(place);
    return place;
  };
  const auto out_a = prefetched(locate<Rows>(p.out_a, row, 0));
  const auto out_b = prefetched(locate<Rows>(p.out_b, row, 0));
  const auto lse_a = prefetched(locate<Rows::PerRow>(p.lse_a, row));
  const auto lse_b = prefetched(locate<Rows::PerRow>(p.lse_b, row));
  const auto output = locate<Rows>(p.output, row, 0);
  const auto lse = locate<Rows::PerRow>(p.lse, row);
  predecessor.wait();

  // An empty side is loaded too: checking its lse first would add a round trip to memory.
  const auto a = load_packed(out_a);
  const auto b = load_packed(out_b);
  const Shares shares = Shares::of(load(lse_a).value(), load(lse_b).value());
  store(output, map([&](float a, float b) { return shares.mix(a, b); }, a, b));
  // The output lse may alias an input, so all of a row's threads must read before one writes.
  __syncwarp();
  store(lse, Rows::PerRow(shares.lse));
}
