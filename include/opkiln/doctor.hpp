#pragma once

#include <string>
#include <vector>

#include "opkiln/export.h"

namespace opkiln {

OPKILN_API const char* version() noexcept;

struct Finding {
  std::string subject;  ///< "cpu", "driver", "cuda:0", "nvrtc", "cache".
  bool ok = true;
  std::string state;
  std::string cure;  ///< What to do, where it is not ok or could be better.
};

/// What this machine has and lacks. Never throws for a missing part.
OPKILN_API std::vector<Finding> doctor();

/// Adds a folder to search for libnvrtc, before the first compile.
OPKILN_API void add_nvrtc_folder(const std::string& folder);

}  // namespace opkiln
