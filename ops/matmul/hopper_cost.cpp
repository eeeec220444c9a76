#include "ops/matmul/hopper_cost.hpp"

#include <algorithm>
#include <cmath>

#include "core/arithmetic.hpp"

namespace opkiln::matmul {
namespace {

// An H100 SXM, in bytes and microseconds.
constexpr double dram_rate = 3.1e6;
constexpr double sm_load_rate = 8.5e4;
constexpr double sm_multiply_add_rate = 3.3e6;
constexpr double load_latency = 1;
constexpr double l2_drag = 6;  // Of the lines read from L2 for each sum, which cost power.

// The streaming kernel.
constexpr double crowding = 1.2;        // Two blocks of one kernel may land on one SM.
constexpr double shallow_boxes = 1.02;  // DRAM prefers 256 bytes of a row at a time to 128.
constexpr double shared_weight = 1.05;  // Several tiles of rows read the same part of b.
constexpr double finish_per_sum = 5e-5;
constexpr double split_per_sum = 4e-5;
constexpr double split_per_block = 0.1;
constexpr double gap_beside = 0.5;  // Between kernels, when the next one can start beside this one,
constexpr double gap_after = 2;     // and when it cannot.

// The persistent kernel.
constexpr double persistent_gap = 3;
constexpr double finish_per_column = 4e-3;
constexpr double idle_share = 0.8;  // Of an idle SM's time. The rest returns as a higher clock.

double real(std::int64_t count) { return static_cast<double>(count); }

/// Limits that overlap, but not perfectly.
double overlapped(double a, double b, double c = 0) {
  constexpr double sharpness = 8;
  return std::pow(std::pow(a, sharpness) + std::pow(b, sharpness) + std::pow(c, sharpness),
                  1 / sharpness);
}

double dram_time(const Product& product) {
  const double elements =
      (real(product.m + product.b_rows()) * real(product.k)) + (real(product.m) * real(product.n));
  return 2 * real(product.batch_count()) * elements / dram_rate;
}

/// Rows past the edge are multiplied, but not loaded.
double rows_in_tile(const Product& product, const Design& design) {
  return real(product.m) / real(ceil_div(product.m, design.tile_m));
}

/// One SM's time for one tile of depth.
double step_time(const Product& product, const Design& design, const Cluster& cluster) {
  const double lines_per_sum =
      (1.0 / (design.tile_n * cluster.n)) + (1.0 / (design.tile_m * cluster.m));
  const double multiplying =
      design.tile_m * design.tile_n * tile::tile_depth / sm_multiply_add_rate;
  const double loading =
      (rows_in_tile(product, design) + design.tile_n) * tile::line_bytes / sm_load_rate;
  return overlapped(multiplying * (1 + (l2_drag * lines_per_sum)), loading);
}

std::int64_t cluster_count(const Product& product, const Design& design, const Cluster& cluster) {
  return product.batch_count() * ceil_div(product.m, std::int64_t{design.tile_m} * cluster.m) *
         ceil_div(product.b_rows(), std::int64_t{design.tile_n} * cluster.n);
}

}  // namespace

int blocks_per_sm(const Design& design) { return design.stream_bytes() <= 113 * 1024 ? 2 : 1; }

double streaming_microseconds(const Product& product, const Design& design, const Cluster& cluster,
                              const Target& target) {
  const bool alone = blocks_per_sm(design) == 1;
  // A cluster stays within one group of SMs, and the groups differ in size.
  const std::int64_t sms = target.sm_count - (cluster.k > 2 ? target.sm_count / 11 : 0);
  const std::int64_t blocks = cluster_count(product, design, cluster) * cluster.k;
  const double rounds = real(ceil_div(blocks, sms));
  const double steps = real(ceil_div(product.k, std::int64_t{tile::tile_depth} * cluster.k));
  const double finish = rows_in_tile(product, design) * design.tile_n *
                        (finish_per_sum + (cluster.k > 1 ? split_per_sum : 0));

  const double working = rounds * steps * step_time(product, design, cluster);
  const double busy = alone ? working + ((rounds - 1) * (finish + gap_after))
                            : working * (rounds == 1 ? crowding : 1);
  const double waiting = real(ceil_div(blocks, sms * blocks_per_sm(design))) * steps *
                         load_latency / (design.stages * design.stage_tiles);
  const double reading = dram_time(product) * (design.stage_tiles == 1 ? shallow_boxes : 1) *
                         (product.m > design.tile_m ? shared_weight : 1);
  return overlapped(busy, waiting, reading) + finish + (split_per_block * cluster.k) +
         (alone ? gap_after : gap_beside);
}

double persistent_microseconds(const Product& product, const Design& design, const Cluster& cluster,
                               const Target& target) {
  const double rounds =
      real(cluster_count(product, design, cluster)) / real(target.sm_count / cluster.blocks());
  const double paid_rounds = std::max(rounds + (idle_share * (std::ceil(rounds) - rounds)), 1.0);
  const double steps = real(ceil_div(product.k, tile::tile_depth));
  const double one_tile =
      (steps * step_time(product, design, cluster)) + (finish_per_column * design.tile_n);
  return persistent_gap + overlapped(paid_rounds * one_tile, dram_time(product) * shared_weight);
}

}  // namespace opkiln::matmul
