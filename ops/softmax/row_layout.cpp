// How the CUDA softmax spreads a row over threads. It follows from the width and the dtype alone
// and fixes the order of the arithmetic, so a row has the same bits in any batch.
#include <algorithm>

#include "core/arithmetic.hpp"
#include "ops/softmax/declared.hpp"

namespace opkiln::softmax {
namespace {

constexpr int usual_elements = 32;  ///< Elements for each thread.
constexpr int most_elements = 64;   ///< The most that fit in a thread's registers.
constexpr int most_blocks = 8;
constexpr int usual_block_threads = 256;  ///< For each block of a cluster.
constexpr int most_block_threads = 1024;
/// Up to this many threads, a row takes one block and no cluster, as several still share an SM.
constexpr int most_threads_alone = 512;

/// The threads for one row: a power of two, or whole warps for each block of the largest cluster.
int threads_of_row(std::int64_t width, int run, int run_bytes) {
  const auto needed = [&](std::int64_t elements_each) {
    constexpr int most = most_blocks * most_block_threads;
    return static_cast<int>(std::min<std::int64_t>(ceil_div(width, elements_each), most));
  };
  constexpr int usual_cluster = most_blocks * usual_block_threads;
  if (needed(usual_elements) > usual_cluster) {
    constexpr int step = most_blocks * tile::warp_size;
    return std::max(usual_cluster, tile::ceil_div(needed(most_elements), step) * step);
  }
  // Lanes are cheap to combine, so a narrow row takes more: enough that neighbours cover 64
  // contiguous bytes, the least that DRAM serves well.
  const int covering = std::min(64 / run_bytes, needed(run));
  const int lanes = std::min(std::max(covering, needed(usual_elements / 2)), tile::warp_size);
  return tile::ceil_power_of_two(std::max(lanes, needed(usual_elements)));
}

}  // namespace

Constants lay_out_row(const Problem& problem, const Target& target) {
  const CallView call(problem);
  const std::int64_t width = std::max<std::int64_t>(call.n, 1);
  const int element_bytes = size_of(call.x->dtype);
  // The vector length divides the width, so every row of a dense tensor is aligned to it.
  int run = 16 / element_bytes;
  while (width % run != 0) run /= 2;
  const int threads = threads_of_row(width, run, run * element_bytes);
  const int blocks = threads > most_threads_alone && target.supports_clusters()
                         ? std::min(threads / usual_block_threads, most_blocks)
                         : 1;
  return {run, threads / blocks, blocks, round_up(ceil_div(width, threads), run)};
}

}  // namespace opkiln::softmax
