// The tuned softmax: a row is read once and stays in registers. Narrow rows share a warp, and wide
// ones spread over a cluster. The layout follows from the width and the dtype alone, so a row has
// the same bits in any batch, packed or not.
using namespace tile;
using Rows = ClusterTile<block_rows, n, row_threads, run>;

/// The initial row max. Being finite, it makes the exponential of -inf zero and not NaN.
constexpr float least_peak = -fn::largest;

/// Subtracts first: folding the peak into a multiply-add would overflow for very large logits.
TILE_DEVICE float exponential(float x, float peak) {
  return fn::quick_exp2((x - peak) * fn::log2_e);
}

/// The softmax state of all or part of each row: its max, and the sum of exp(x - peak).
struct State {
  Rows::PerRow peak;
  Rows::PerRow sum;
};

/// Merges the warps' softmax states: rescales each sum to the row's max, and adds them.
TILE_DEVICE State merged(const State& part) {
  if constexpr (parts_of<Rows> == 1) return part;
  const auto [peaks, sums] = gather_parts<Rows>(part.peak, part.sum);
  const auto peak = part_max(peaks, least_peak);
  return {peak, row_sum(sums * map(exponential, peaks, peak))};
}

TILE_DEVICE void kernel(const Arguments& p, Predecessor& predecessor) {
  const int row = cluster_index() * block_rows;
  const auto from = locate<Rows>(p.x, row, 0).with_rows_inside(block_rows == 1);
  // Prefetch to L2 before the PDL wait, which then hides the DRAM latency.
  prefetch_tile(from);
  const auto to = locate<Rows>(p.y, row, 0).with_rows_inside(block_rows == 1);
  predecessor.wait();
  const auto x = load_packed(from, -infinity);

  // Each warp sums relative to its own max, so the warps synchronise only once.
  const auto peak = part_max(x, least_peak);
  const Rows weights = map(exponential, x, peak);
  const State all = merged({peak, part_sum(weights)});

  // A sum is at least 1, unless it is NaN, or zero because the row is all -inf.
  const auto sum = map([](float sum) { return sum == 0 ? 1 : sum; }, all.sum);
  const auto scale = map(exponential, peak, all.peak) * map(fn::quick_reciprocal, sum);
  // Recomputing from the packed 16-bit inputs takes half the registers of keeping the floats.
  const auto inputs = has_pairs ? rematerialize(x, sum) : x;
  if constexpr (log_) {
    const auto result = [](float x, float peak, float log_sum) { return x - peak - log_sum; };
    store_map(to, result, inputs, all.peak, map(fn::log, sum));
  } else if constexpr (packed) {
    // The packed variant pays with a second exponential for each element.
    const auto result = [](float x, float peak, float by) { return exponential(x, peak) * by; };
    store_map(to, result, inputs, peak, scale);
  } else {
    store(to, weights * scale);
  }
}
