// Where the arguments of embedding sit, for its reference and its kernels.
#pragma once

#include <cstdint>

#include "ops/embedding/declared.hpp"

namespace opkiln::embedding {

inline constexpr Slot table_slot = 0;
inline constexpr Slot ids_slot = 1;
inline constexpr Slot y_slot = result_slot(0);

}  // namespace opkiln::embedding
