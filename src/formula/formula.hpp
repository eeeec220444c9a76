// One formula gives an op's reference, cpu_general and cuda_general. See docs/declarations.md.
#pragma once

#include <functional>
#include <memory>

#include "declare/declaration.hpp"
#include "opkiln/registry.hpp"

namespace opkiln::formula {

/// Runs the tasks from `begin` to `end`, which count along rows of `columns`.
using RunTasks = void (*)(const void* arguments, long long begin, long long end, long long columns,
                          void* state);

/// A formula, compiled for the host.
struct HostCode {
  RunTasks in_float32 = nullptr;
  RunTasks in_float64 = nullptr;
};

/// What an op has beside its formula's text. A built-in op may replace either part by a hook.
struct Code {
  /// Gives the host's code, compiling it on first use if it `may_compile`.
  std::function<HostCode(bool may_compile)> host;
  bool is_built_in = false;
};

/// Sets how the reference's work is cut into tasks and, if there is a formula, how it runs them.
void give_reference(Op& op, const Code& code);
/// Of the general kernels that the op's declaration asks for.
KernelProvider general_kernels(const Op& op, Code code);

/// Of a formula that a program gives as it runs. The host's C++ compiler makes it.
Code compiled_on_demand(const declare::Declaration& declared);

/// Includes the formula and the loop over its tasks, for the host's compiler or for NVRTC.
std::string formula_source(const declare::Declaration& declared);

}  // namespace opkiln::formula
