#include "core/fail.hpp"

namespace opkiln {

void vfail(ErrorCode code, fmt::string_view format, fmt::format_args values) {
  throw Error(code, fmt::vformat(format, values));
}

Status vdecline(fmt::string_view format, fmt::format_args values) {
  return Status::refused(fmt::vformat(format, values));
}

}  // namespace opkiln
