#pragma once

#include <functional>
#include <stdexcept>
#include <string>
#include <utility>

#include "opkiln/export.h"

namespace opkiln {

/// The values are those of the C ABI's status codes.
enum class ErrorCode : unsigned char {
  invalid_argument = 1,  ///< The call breaks the op's declaration, or is not the plan's.
  unsupported = 2,       ///< The call is valid, but the kernel cannot run it.
  unavailable = 3,       ///< A driver, GPU or compiler is missing or switched off.
  compile_failed = 4,
  capturing = 5,  ///< The work is not allowed while a graph is being captured.
  device = 6,     ///< The driver reported a failure.
  io = 7,         ///< A file is missing, unwritable or damaged.
  out_of_memory = 8,
  internal = 9,
};

/// The one exception type of the library.
class OPKILN_API Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message) : std::runtime_error(message), code_(code) {}
  [[nodiscard]] ErrorCode code() const noexcept { return code_; }

 private:
  ErrorCode code_;
};

/// Takes the warnings that would go to standard error or the log. Any thread may call it.
OPKILN_API void set_warning_handler(std::function<void(const std::string&)> handler);

/// Yes, or no with a reason. A yes allocates nothing.
class [[nodiscard]] Status {
 public:
  Status() = default;
  static Status refused(std::string reason) {
    Status status;
    status.ok_ = false;
    status.error_ = std::move(reason);
    return status;
  }
  explicit operator bool() const noexcept { return ok_; }
  [[nodiscard]] const std::string& error() const noexcept { return error_; }

 private:
  bool ok_ = true;
  std::string error_;
};

}  // namespace opkiln
