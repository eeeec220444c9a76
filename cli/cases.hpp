// From the words of a command line to calls.
#pragma once

#include <string>
#include <vector>

#include "commands.hpp"
#include "opkiln/problem.hpp"
#include "opkiln/target.hpp"

namespace opkiln::cli {

/// A valid call of fakes. It borrows text from the request.
struct Case {
  Call call;
  Workload workload;  ///< As the request changed it; it has no name once an axis has changed.
  bool singled_out = false;  ///< By name or by axes, rather than as one of an op's workloads.
};

/// At least one. Throws Error(invalid_argument) naming the word at fault.
std::vector<Case> cases_of(const Request& request);

/// `--target`, or else the best device's.
Target requested_target(const Request& request);

}  // namespace opkiln::cli
