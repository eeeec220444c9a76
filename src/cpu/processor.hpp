#pragma once

#include <string>

namespace opkiln::cpu {

/// The model name, or "CPU" where the system does not say.
std::string processor_name();
/// The instruction set that Highway dispatches to, such as "AVX2".
std::string simd_name();

}  // namespace opkiln::cpu
