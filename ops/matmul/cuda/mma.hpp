// The host side of the portable main loop, which the kernels of matmul, int4 and moe share.
#pragma once

#include <string>
#include <string_view>

#include "ops/matmul/cuda/support.hpp"
#include "tile/product/mma_config.cuh"

namespace opkiln::matmul {

/// Specialises a tile's shape for the product's formats and layouts.
MmaConfig specialized(MmaConfig shape, const Product& product);

/// `config` is specialised, here and below.
Status accepts_mma(const Problem& problem, const Product& product, const MmaConfig& config,
                   const Target& target);

std::string_view mma_decoder_header(const Product& product);
std::string mma_decoder_source(const Problem& problem, const Product& product, MmaConfig config);

Launch& add_mma_launch(LaunchList& launches, std::int64_t blocks, const MmaConfig& config,
                       const Target& target);
/// `a_rows` is m, unless the rows are gathered.
void bind_mma(Launch& launch, MmaParameters<max_views>& p, const Product& product,
              const MmaConfig& config, std::int64_t a_rows);

/// A factor on the estimates, so that these kernels never outrank Hopper's own.
inline constexpr double mma_handicap_on_hopper = 2;

/// The predicted time of a product that has `row_tiles` tiles along m, and moves `bytes` in DRAM.
double mma_microseconds(const Product& product, const MmaConfig& config, double row_tiles,
                        double bytes, const Target& target);

}  // namespace opkiln::matmul
