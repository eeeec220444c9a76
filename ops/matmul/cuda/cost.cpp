// The predicted times of the tiled Hopper kernels.
#include <algorithm>
#include <cmath>

#include "core/arithmetic.hpp"
#include "ops/matmul/cuda/support.hpp"

namespace opkiln::matmul {
namespace {

// Fitted to 884 products on an H100 SXM. In bytes and microseconds.
constexpr double dram_rate = 3.06e6;
constexpr double rereading = 1.11;  // Where several clusters read the same part of b.
constexpr double l2_rate = 1e7;
constexpr double l2_share_of_a = 0.61;
constexpr double sm_load_rate = 1.15e5;
constexpr double sm_multiply_add_rate = 3.57e6;
constexpr double load_latency = 1.46;
constexpr double chip_multiply_add_rate = 5.12e8;  // The power limit throttles the whole chip.

// A warpgroup waits for each line's float8 sums, and adds them up, before it starts the next.
constexpr double promotion_latency = 0.145;
constexpr double promotion_per_column = 7.3e-4;

// Adding up the parts of a split k.
constexpr double split_per_sum = 9.6e-5;
constexpr double stream_split_per_block = 0.174;
constexpr double persistent_split_per_block = 0.4;

// The streaming kernel.
constexpr double stream_gap = 1.66;
constexpr double crowding = 0.29;  // Two small blocks of one kernel may land on the same SM.
constexpr double stream_finish_per_sum = 1.98e-4;
constexpr double wave_gap = 3.8;         // An SM's idle time between two whole-SM blocks.
constexpr double dram_idle_share = 0.4;  // The share of that gap in which DRAM is idle too.

// The persistent kernel.
constexpr double persistent_gap = 2;
constexpr double persistent_finish_per_sum = 8.9e-5;
constexpr double pair_gap = 0.54;
constexpr double pair_cost = 1.02;   // Each block of a multicast pair waits for the slower.
constexpr double waves_gain = 0.96;  // Both pieces of a line share one scale of b, and its tile.
constexpr double fp8_split_gap = 1;

double real(std::int64_t count) { return static_cast<double>(count); }

/// A soft maximum, for limits on the time that overlap, but not perfectly.
double overlapped(std::initializer_list<double> times) {
  constexpr double sharpness = 5;
  double sum = 0;
  for (const double time : times) sum += std::pow(time, sharpness);
  return std::pow(sum, 1 / sharpness);
}

/// The time that each resource needs for a product, for the streaming and persistent kernels.
struct Limits {
  /// `narrow_side` is the tile's extent on wgmma's 64-row side. m is padded to `row_unit`.
  Limits(const Product& product, const TileConfig& config, const Cluster& cluster,
         const Target& target, int narrow_side, int row_unit, int rings_per_sm) {
    const double batches = real(product.batch_count());
    const double m = real(product.m);
    const double n = real(product.b_rows());
    // In 16-bit elements: two of float8 take the time and the room of one.
    const std::int64_t depth = ceil_div(product.k * size_of(product.a.dtype), 2);
    const double k = real(depth);
    const double sums = config.tile_m * config.tile_n;
    const std::int64_t down = ceil_div(product.m, std::int64_t{config.tile_m} * cluster.m);
    const std::int64_t across = ceil_div(product.b_rows(), std::int64_t{config.tile_n} * cluster.n);
    const std::int64_t clusters = product.batch_count() * down * across;
    const std::int64_t at_once = resident_clusters(target, cluster.blocks());
    rounds = real(ceil_div(clusters, at_once));
    last_round_share = 1 - ((rounds - 1) * real(at_once) / real(clusters));
    const double rows_in_tile = m / real(ceil_div(product.m, config.tile_m));
    sums_in_tile = rows_in_tile * config.tile_n;

    const double promotion =
        product.is_fp8() ? promotion_latency + (promotion_per_column * sums / narrow_side) : 0;
    const double step = overlapped(
        {sums * tile::tile_depth / sm_multiply_add_rate,
         (rows_in_tile + (real(config.tile_n) / cluster.m)) * tile::line_bytes / sm_load_rate,
         promotion / rings_per_sm,
         load_latency / (config.stages * config.stage_lines * rings_per_sm)});
    const double steps = real(ceil_div(depth, std::int64_t{tile::tile_depth} * cluster.k));
    one_tile = step * steps;
    dram = 2 * batches * (((m + n) * k) + (m * real(product.n))) / dram_rate *
           (down > 1 ? rereading : 1);
    // A partial last wave has too few loads in flight to saturate DRAM, even with split-k.
    const std::int64_t wave = std::int64_t{target.sm_count} * rings_per_sm;
    if (rings_per_sm > 1 && clusters > wave && clusters % wave != 0) {
      const double waiting =
          steps * cluster.k * load_latency / (config.stages * config.stage_lines);
      dram += std::max(waiting - (dram * real(clusters % wave) / real(clusters)), 0.0);
    }
    l2 = 2 * batches * k * ((n * real(down)) + (l2_share_of_a * m * real(across))) / l2_rate;
    chip = batches * real(round_up(product.m, row_unit)) * n * k / chip_multiply_add_rate;
  }

  double rounds;
  double last_round_share;
  double sums_in_tile;  ///< A tile's sums that lie within the result, on average.
  double one_tile;      ///< One tile's time on its SM, with no contention.
  double dram;
  double l2;
  double chip;
};

double adding_parts(const Limits& limits, const Cluster& cluster, double per_block) {
  return cluster.k > 1 ? (limits.sums_in_tile * split_per_sum) + (per_block * cluster.k) : 0;
}

}  // namespace

std::int64_t resident_clusters(const Target& target, int blocks) {
  // A cluster stays within one GPC, and GPCs differ in size. On 132 SMs, 30 clusters of four fit
  // and so do 36 of three, but 40 of three do not.
  const int unused_elevenths = blocks == 3 ? 2 : static_cast<int>(blocks > 3);
  return std::max((target.sm_count - (target.sm_count / 11 * unused_elevenths)) / blocks, 1);
}

double streaming_microseconds(const Product& product, const TileConfig& config,
                              const Cluster& cluster, const Target& target) {
  const Limits limits(product, config, cluster, target, config.tile_n, config.tile_m,
                      config.stream_blocks_per_sm());
  const bool alone = config.stream_blocks_per_sm() == 1;
  const double finish = (limits.sums_in_tile * stream_finish_per_sum) +
                        adding_parts(limits, cluster, stream_split_per_block);
  const double later_waves = alone ? limits.rounds - 1 : 0;
  const double time =
      overlapped({(limits.rounds * limits.one_tile) + (later_waves * (finish + wave_gap)),
                  limits.dram + (later_waves * wave_gap * dram_idle_share), limits.l2,
                  limits.chip}) +
      finish + stream_gap + (alone ? 0 : crowding);
  // Penalise small blocks for a narrow weight, as they pile onto the first SMs to come free, and
  // the tallest tile for a wide one, which does not need it. So no weight compiles both.
  const bool is_wide = product.b_rows() > std::int64_t{tile::wgmma_rows} * target.sm_count;
  return (is_wide ? config.tile_m > 64 : !alone) ? 2 * time : time;
}

double persistent_microseconds(const Product& product, const TileConfig& config,
                               const Cluster& cluster, const Target& target) {
  const Limits limits(product, config, cluster, target, config.tile_m / config.waves,
                      tile::wgmma_rows, 1);
  const double finish = (config.tile_m * config.tile_n * persistent_finish_per_sum) +
                        adding_parts(limits, cluster, persistent_split_per_block);
  // Under split-k a block computes one tile, so each later round pays for a new wave.
  const double between = finish + (cluster.k > 1 ? wave_gap : 0);
  // A partial last round cannot make up for time that the earlier ones spent waiting for memory.
  const double whole_gpu = overlapped({limits.dram, limits.l2, limits.chip});
  double time = overlapped({(limits.rounds - 1) * (limits.one_tile + between),
                            whole_gpu * (1 - limits.last_round_share)}) +
                overlapped({limits.one_tile, whole_gpu * limits.last_round_share}) + finish +
                persistent_gap;
  if (cluster.m * cluster.n > 1) time = (time + pair_gap) * pair_cost;
  if (!product.is_fp8()) return time;
  return (time * (config.waves > 1 && cluster.n > 1 ? waves_gain : 1)) +
         (cluster.k > 1 ? fp8_split_gap : 0);
}

}  // namespace opkiln::matmul
