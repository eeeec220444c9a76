#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "report.hpp"

namespace opkiln::cli {

/// The command line, parsed but not yet understood. Empty text is an option left out.
struct Request {
  std::vector<std::string> words;  ///< An op, and name=value pairs.
  std::string workload;
  std::string device;
  std::string target;
  std::string kernel;
  bool all_kernels = false;
  std::uint64_t seed = 0;
};

Report doctor_command(const Request& request);
Report list_command(const Request& request);
Report explain_command(const Request& request);
Report check_command(const Request& request);
Report bench_command(const Request& request);

}  // namespace opkiln::cli
