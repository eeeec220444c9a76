// NVRTC, loaded on first use. nvidia/ implements this, and absent/ refuses it.
#pragma once

#include <string>

#include "cuda/source.hpp"
#include "opkiln/artifact.hpp"
#include "opkiln/doctor.hpp"

namespace opkiln::cuda {

const Finding& compiler_finding();
/// "nvrtc-13.0", or empty where there is none.
std::string compiler_name();

struct Compiled {
  std::string cubin;
  std::string log;
};

/// Throws Error(unavailable) with the cure, or Error(compile_failed) with the log.
Compiled compile_cubin(const Recipe& recipe);

}  // namespace opkiln::cuda
