#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <string>
#include <vector>

#include "opkiln/error.hpp"
#include "report.hpp"

namespace opkiln::cli {

/// The command line, parsed but not yet understood. Empty text is an option left out.
struct Request {
  std::vector<std::string> words;  ///< An op and name=value pairs, a file, or what to do.
  std::string workload;
  std::string device;
  std::string target;
  std::string kernel;
  bool all_kernels = false;
  std::uint64_t seed = 0;
  std::string definition;  ///< Of a FlashInfer-Bench Workload file.
  std::string trace;
  std::string html;
  bool again = false;
  std::string max_size;
  std::vector<std::string> targets;
  std::string tokens;
  std::string output;
  bool list = false;
  bool upgrade = false;
};

/// For bad input, which has an exit status of its own.
template <class... Arguments>
[[noreturn]] void refuse(fmt::format_string<Arguments...> format, Arguments&&... arguments) {
  throw Error(ErrorCode::invalid_argument,
              fmt::format(format, std::forward<Arguments>(arguments)...));
}

Report doctor_command(const Request& request);
Report list_command(const Request& request);
Report explain_command(const Request& request);
Report check_command(const Request& request);
Report bench_command(const Request& request);
Report tune_command(const Request& request);
Report bundle_command(const Request& request);
Report cache_command(const Request& request);

}  // namespace opkiln::cli
