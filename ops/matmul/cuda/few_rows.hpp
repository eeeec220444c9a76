// The host side of tile/product/few_rows.cuh, which int4 and moe share.
#pragma once

#include "ops/matmul/cuda/support.hpp"
#include "tile/product/few_rows_parameters.cuh"

namespace opkiln::matmul {

using tile::gemm::int4::FewRowsConfig;
using tile::gemm::int4::FewRowsParameters;

/// Completes `config` for the product. A block takes all of `budget`, or two would land on the
/// first SMs to come free.
FewRowsConfig specialized(FewRowsConfig config, const Product& product, int budget);
/// The kernel's class, with `epilogue` as the name of that type.
std::string few_rows_source(const Problem& problem, const Product& product,
                            const FewRowsConfig& config, std::string_view epilogue);
/// How many slabs (16 result columns each) one block computes.
std::int64_t block_slabs(const Product& product, const FewRowsConfig& config, const Target& target);
Launch& add_few_rows_launch(LaunchList& launches, const Product& product,
                            const FewRowsConfig& config, const Target& target);
void bind(Launch& launch, FewRowsParameters<max_views>& p, const Product& product,
          const FewRowsConfig& config, const Target& target);

}  // namespace opkiln::matmul
