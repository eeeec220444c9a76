// A tuning result as the disk cache and bundles store it.
#pragma once

#include <tuple>

#include "opkiln/internal/json.hpp"
#include "opkiln/tuning_result.hpp"

namespace opkiln {

/// A later result replaces an earlier one with the same.
inline auto identity(const TuningResult& result) {
  return std::tie(result.op, result.problem_class, result.target, result.device, result.sm_count);
}

/// For later processes. Throws Error(io).
void store_tuning_result(const TuningResult& result);

Json write_tuning_result(const TuningResult& result);
TuningResult read_tuning_result(const JsonField& map);

}  // namespace opkiln
