#include "ops/matmul/hopper_cost.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/arithmetic.hpp"

namespace opkiln::matmul {
namespace {

// Fitted to 134 shapes on an H100 SXM. In bytes and microseconds.
constexpr double dram_rate = 3.06e6;
constexpr double shared_weight = 1.05;  // Several tiles of rows read the same part of b.
constexpr double sm_load_rate = 1.26e5;
constexpr double sm_operand_rate = 4.12e5;  // From shared memory into wgmma.
constexpr double sm_multiply_add_rate = 3.5e6;
constexpr double load_latency = 1.61;
// The whole chip is held back by power and by L2, which both favour large tiles.
constexpr double chip_multiply_add_rate = 1.34e9;
constexpr double chip_line_cost = 177;  // Of an element loaded, in multiply-adds.

// A warpgroup waits for each line's float8 sums, and adds them up, before it starts the next.
constexpr double promotion_latency = 0.14;
constexpr double promotion_per_column = 7.5e-4;

// The streaming kernel.
constexpr double stream_gap = 1.66;
constexpr double crowding = 0.29;  // Two small blocks of one kernel may land on one SM.
constexpr double stream_finish_per_sum = 1.98e-4;
constexpr double split_per_sum = 9.3e-5;
constexpr double split_per_block = 0.174;
constexpr double wave_gap = 3.5;         // An SM waits this long between two whole-SM blocks,
constexpr double dram_idle_share = 0.4;  // and DRAM this share of it.

// The persistent kernel.
constexpr double persistent_gap = 2.33;
constexpr double persistent_finish_per_sum = 4.7e-5;
constexpr double pair_cost = 1.01;  // The GPU already merges neighbours' requests to L2.

double real(std::int64_t count) { return static_cast<double>(count); }

/// Limits that overlap, but not perfectly.
double overlapped(std::initializer_list<double> times) {
  constexpr double sharpness = 8;
  double sum = 0;
  for (const double time : times) sum += std::pow(time, sharpness);
  return std::pow(sum, 1 / sharpness);
}

/// What both kernels spend on a product.
struct Limits {
  /// wgmma takes `narrow_side` 64 rows at a time, and rows are multiplied in units of `row_unit`.
  Limits(const Product& product, const Design& design, const Cluster& cluster, const Target& target,
         int narrow_side, int row_unit, int rings_per_sm) {
    const double batches = real(product.batch_count());
    const double m = real(product.m);
    const double n = real(product.b_rows());
    // In 16-bit elements: two of float8 take the time and the room of one.
    const std::int64_t depth = ceil_div(product.k * size_of(product.a.dtype), 2);
    const double k = real(depth);
    const double sums = design.tile_m * design.tile_n;
    const std::int64_t clusters =
        product.batch_count() * ceil_div(product.m, std::int64_t{design.tile_m} * cluster.m) *
        ceil_div(product.b_rows(), std::int64_t{design.tile_n} * cluster.n);
    const std::int64_t at_once = resident_clusters(target, cluster.blocks());
    rounds = real(ceil_div(clusters, at_once));
    rows_in_tile = m / real(ceil_div(product.m, design.tile_m));

    const double promotion =
        product.is_scaled() ? promotion_latency + (promotion_per_column * sums / narrow_side) : 0;
    const double step = overlapped(
        {sums * tile::tile_depth / sm_multiply_add_rate,
         ((sums / tile::wgmma_rows) + narrow_side) * tile::line_bytes / sm_operand_rate,
         (rows_in_tile + design.tile_n) * tile::line_bytes / sm_load_rate, promotion / rings_per_sm,
         load_latency / (design.stages * design.stage_tiles * rings_per_sm)});
    const double steps = real(ceil_div(depth, std::int64_t{tile::tile_depth} * cluster.k));
    sm = rounds * step * steps;
    dram = 2 * batches * (((m + n) * k) + (m * real(product.n))) / dram_rate *
           (product.m > design.tile_m ? shared_weight : 1);
    // A thin last wave has too few loads in flight to keep DRAM busy, and splitting k is no cure.
    const std::int64_t wave = std::int64_t{target.sm_count} * rings_per_sm;
    if (rings_per_sm > 1 && clusters > wave && clusters % wave != 0) {
      const double waiting =
          steps * cluster.k * load_latency / (design.stages * design.stage_tiles);
      dram += std::max(waiting - (dram * real(clusters % wave) / real(clusters)), 0.0);
    }
    chip = batches * real(round_up(product.m, row_unit)) * n * k / chip_multiply_add_rate *
           (1 + (chip_line_cost * (design.tile_m + design.tile_n) / sums));
  }

  double rounds;
  double rows_in_tile;
  double sm;
  double dram;
  double chip;
};

}  // namespace

std::pair<ScaleForm, ScaleForm> scale_forms(const Product& product, const Design& design) {
  const bool is_short = ceil_div(product.k, scale_block * design.stage_tiles) < design.stages;
  const auto form_of = [&](const ScaleMatrix& scales) {
    return ScaleForm{.each_step = is_short || scales.column_stride != 0};
  };
  // The blocks of a's rows are never compiled in, as they change with the number of rows.
  ScaleForm b = form_of(product.b_scale);
  if (product.b_scale.row_shift > 0) {
    const int parts = product.epilogue.accumulators;
    const bool is_split = parts > 1 && product.b_scale.row_stride != 0;
    const auto run =
        std::gcd(std::gcd(design.tile_n / parts, scale_block), is_split ? product.n : 0);
    if (run >= 16) b.run = static_cast<int>(run);
  }
  return {form_of(product.a_scale), b};
}

std::int64_t resident_clusters(const Target& target, int blocks) {
  // A cluster stays within one group of SMs, and the groups differ in size. On 132 SMs, 30 clusters
  // of four fit and so do 36 of three, but 40 of three do not.
  const int unused_elevenths = blocks == 3 ? 2 : static_cast<int>(blocks > 3);
  return std::max((target.sm_count - (target.sm_count / 11 * unused_elevenths)) / blocks, 1);
}

int blocks_per_sm(const Design& design) { return design.stream_bytes() <= 113 * 1024 ? 2 : 1; }

double streaming_microseconds(const Product& product, const Design& design, const Cluster& cluster,
                              const Target& target) {
  const Limits limits(product, design, cluster, target, design.tile_n, design.tile_m,
                      blocks_per_sm(design));
  const bool alone = blocks_per_sm(design) == 1;
  const double finish = (limits.rows_in_tile * design.tile_n *
                         (stream_finish_per_sum + (cluster.k > 1 ? split_per_sum : 0))) +
                        (split_per_block * cluster.k);
  const double later_waves = alone ? limits.rounds - 1 : 0;
  const double time =
      overlapped({limits.sm + (later_waves * (finish + wave_gap)),
                  limits.dram + (later_waves * wave_gap * dram_idle_share), limits.chip}) +
      finish + stream_gap + (alone ? 0 : crowding);
  // A narrow weight's small blocks pile onto the first SMs that the previous kernel leaves, and a
  // wide weight has no need of the tallest tile. So no weight uses both.
  const bool is_wide = product.b_rows() > std::int64_t{tile::wgmma_rows} * target.sm_count;
  return (is_wide ? design.tile_m > 64 : !alone) ? 2 * time : time;
}

double persistent_microseconds(const Product& product, const Design& design, const Cluster& cluster,
                               const Target& target) {
  const Limits limits(product, design, cluster, target, design.tile_m, tile::wgmma_rows, 1);
  const double split =
      cluster.k > 1 ? (limits.rows_in_tile * design.tile_n * split_per_sum) + (split_per_block * cluster.k) : 0;
  const double finish = (design.tile_m * design.tile_n * persistent_finish_per_sum) + split;
  const double between = finish + (cluster.k > 1 ? wave_gap : 0);
  const double working =
      overlapped({limits.sm + ((limits.rounds - 1) * between), limits.dram, limits.chip});
  return (working + finish + persistent_gap) * (cluster.blocks() > 1 ? pair_cost : 1);
}

}  // namespace opkiln::matmul
