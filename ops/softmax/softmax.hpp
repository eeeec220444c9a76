// Where the arguments of softmax sit, for its reference and its kernels.
#pragma once

#include "ops/softmax/declared.hpp"

namespace opkiln::softmax {

inline constexpr Slot x_slot = 0;
inline constexpr Slot y_slot = result_slot(0);

inline std::int64_t rows_of(const Problem& problem) { return problem.axis(0); }
inline std::int64_t width_of(const Problem& problem) { return problem.axis(1); }
inline bool wants_log(const Problem& problem) { return problem.call().get<bool>(1); }

}  // namespace opkiln::softmax
