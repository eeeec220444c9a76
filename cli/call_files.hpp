// The files of calls that the command line takes.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "commands.hpp"
#include "flashinfer.hpp"
#include "opkiln/recorded_call.hpp"

namespace opkiln::cli {

struct CallFile {
  std::vector<RecordedCall> calls;
  /// The FlashInfer-Bench Workloads that each call stands for, by the call's identity.
  std::map<std::string, std::vector<flashinfer::Origin>> origins;
};

/// The distinct calls of a file, at least one: recorded calls, or a FlashInfer-Bench Workload file.
/// It refuses a request that would write the file or a Definition. An error names the file and
/// line.
CallFile read_call_file(const std::string& path, const Request& request);

}  // namespace opkiln::cli
