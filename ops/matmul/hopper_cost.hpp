// Predicted times of the Hopper kernels, so that selection needs no tuning.
#pragma once

#include "ops/matmul/product.hpp"

namespace opkiln::matmul {

/// The blocks of a cluster: side by side along m or n, or each with a share of k.
struct Cluster {
  int m = 1;
  int n = 1;
  int k = 1;

  [[nodiscard]] int blocks() const { return m * n * k; }
};

/// Of the streaming kernel. With two, one can belong to the next kernel.
int blocks_per_sm(const Design& design);

double streaming_microseconds(const Product& product, const Design& design, const Cluster& cluster,
                              const Target& target);
double persistent_microseconds(const Product& product, const Design& design, const Cluster& cluster,
                               const Target& target);

}  // namespace opkiln::matmul
