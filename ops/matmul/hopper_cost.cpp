// The constants are rates and latencies of an H100 SXM, in bytes and microseconds.
#include "ops/matmul/hopper_cost.hpp"

#include <algorithm>
#include <cmath>

#include "core/arithmetic.hpp"

namespace opkiln::matmul {
namespace {

constexpr double dram_rate = 3.1e6;
constexpr double sm_load_rate = 8.5e4;
constexpr double sm_multiply_add_rate = 3.3e6;

/// Two limits that overlap, but not perfectly.
double overlapped(double a, double b) { return std::pow(std::pow(a, 6) + std::pow(b, 6), 1.0 / 6); }

double real(std::int64_t count) { return static_cast<double>(count); }

double dram_time(const Product& product) {
  return 2 * real(product.batch_count()) *
         ((real(product.m + product.b_rows()) * real(product.k)) +
          (real(product.m) * real(product.n))) /
         dram_rate;
}

double step_time(const Product& product, const Design& design) {
  const double rows = real(std::min<std::int64_t>(product.m, design.tile_m));
  return overlapped(design.tile_m * design.tile_n * tile::tile_depth / sm_multiply_add_rate,
                    (rows + design.tile_n) * tile::line_bytes / sm_load_rate);
}

std::int64_t cluster_count(const Product& product, const Design& design, const Cluster& cluster) {
  return product.batch_count() * ceil_div(product.m, design.tile_m * cluster.m) *
         ceil_div(product.b_rows(), design.tile_n * cluster.n);
}

}  // namespace

int blocks_per_sm(const Design& design) { return design.stream_bytes() <= 113 * 1024 ? 2 : 1; }

double streaming_microseconds(const Product& product, const Design& design, const Cluster& cluster,
                              const Target& target) {
  const std::int64_t rounds =
      ceil_div(cluster_count(product, design, cluster) * cluster.k,
               target.sm_count - (cluster.k > 2 ? target.sm_count / 10 : 0));
  const double steps = real(ceil_div(product.k, tile::tile_depth * cluster.k));
  return overlapped(real(rounds) * (1 + (design.tile_m * design.tile_n * 1e-4) +
                                    (steps * step_time(product, design))),
                    dram_time(product)) +
         (0.1 * cluster.k);
}

double persistent_microseconds(const Product& product, const Design& design, const Cluster& cluster,
                               const Target& target) {
  const std::int64_t rounds =
      ceil_div(cluster_count(product, design, cluster), target.sm_count / cluster.blocks());
  const double steps = real(ceil_div(product.k, tile::tile_depth));
  return 2 + overlapped(real(rounds) * (1 + (steps * step_time(product, design))) *
                            (cluster.blocks() > 1 ? 1 : 1.03),
                        dram_time(product));
}

}  // namespace opkiln::matmul
