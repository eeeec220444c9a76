// merge_attention for aligned rows. A row belongs to neighbours in one warp.
#include "ops/attention_merge/shares.cuh"

using namespace tile;
using Shares = opkiln::attention_merge::Shares<float>;
using Rows = RowTile<block_rows, dv, row_threads, 16 / sizeof(out_a_type)>;

TILE_DEVICE void kernel(const Arguments& p, Predecessor& predecessor) {
  const int row = blockIdx.x * block_rows;
  // Spend the wait for the previous kernel on the trip from DRAM to L2.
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

  // An empty side is loaded too: asking first would take a second trip to memory.
  const auto a = load_packed(out_a);
  const auto b = load_packed(out_b);
  const Shares shares = Shares::of(load(lse_a).value(), load(lse_b).value());
  store(output, map([&](float a, float b) { return shares.mix(a, b); }, a, b));
  // All of a row's threads read its lse before one writes it, so that it may replace an input.
  __syncwarp();
  store(lse, Rows::PerRow(shares.lse));
}
