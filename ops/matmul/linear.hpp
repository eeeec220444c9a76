// What an op needs to be `linear` over a weight of another kind.
#pragma once

#include <functional>
#include <span>

#include "ops/matmul/product.hpp"

namespace opkiln::matmul {

/// Completes `op`, which has its name, doc, workloads and inputs: x, the weight with one row for
/// each feature, then any others. It gains linear's axes (rows, features, k and n) before its own,
/// the parameters from `bias` on, the result, cost, tolerance and tuning class. Its own `refine`
/// and `complete_example` run before linear's. If the weight is packed into another shape, the
/// input after it has those rows.
Op with_linear_epilogue(Op op);

}  // namespace opkiln::matmul
