#include "ops/matmul/hopper_cost.hpp"
namespace opkiln::matmul {
int blocks_per_sm(const Design& design) { return design.stream_bytes() <= 113 * 1024 ? 2 : 1; }
double streaming_microseconds(const Product& p, const Design& d, const Cluster& c, const Target&) {
  return p.m <= d.tile_m && c.k == 1 ? d.tile_m * 1e-3 : 4;
}
double persistent_microseconds(const Product&, const Design&, const Cluster&, const Target&) {
  return 3;
}
}  // namespace opkiln::matmul
