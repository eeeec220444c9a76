// The tuning results that selection follows: this process's, then bundles', then the disk cache's.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "opkiln/problem.hpp"
#include "opkiln/target.hpp"
#include "storage/tuning_file.hpp"

namespace opkiln {

inline const std::string& kernel_owner(const Op& op) {
  return op.built_on.empty() ? op.name : op.built_on;
}

/// Under this thread's options. Equal problems give equal text, in any process and any release.
std::string problem_class(const Problem& problem);

/// The name of the kernel that tuning put first; empty if there is none, if it cannot run the
/// problem, or if tuning agreed with the cost model. A GPU target that has no device follows the
/// results of any model of its architecture.
std::string tuned_kernel(const Problem& problem, const Target& target);
/// This process's or the disk cache's result for the problem's class, but not a bundle's.
std::optional<TuningResult> local_tuning_result(const Problem& problem, const Target& target);

/// Goes before every result, in this process.
void set_preferred_kernel(const Problem& problem, const Target& target, const std::string& kernel);
/// Follows what this process found for `problem` from now on, and writes nothing.
void follow_tuning_result(const Problem& problem, const Target& target, const TuningResult& result);
/// Follows a bundle's results from now on, and writes nothing.
void adopt_tuning_results(std::span<const TuningResult> results);
/// Grows whenever what `tuned_kernel` answers may have changed.
std::uint64_t tuning_revision();

}  // namespace opkiln
