#pragma once

#include <span>
#include <vector>

#include "harness/scratch.hpp"

namespace opkiln::harness {

/// The median microseconds of a call of each plan. Calls are captured back to back in a graph, as
/// an engine runs them, over enough copies of the tensors that none is still cached on its turn.
std::vector<double> time_plans(const Subject& subject, const Scratch& scratch,
                               std::span<const Plan> plans);

}  // namespace opkiln::harness
