#pragma once

#include <string_view>
#include <vector>

#include "opkiln/harness.hpp"
#include "opkiln/internal/interceptor.hpp"
#include "opkiln/plan.hpp"

namespace opkiln::harness {

/// Throws Error(capturing), saying what to do instead. `verb` is "check", "profile" and so on.
void refuse_during_capture(const Op& op, std::string_view verb, Device device, StreamHandle stream);

/// Fills the caches, so that planning finds every artifact there.
void compile_side_by_side(const Problem& problem, const Target& target,
                          const std::vector<const Kernel*>& kernels);

/// A call to be checked or timed, and where that happens. It borrows the call and the options.
struct Subject {
  /// Waits for the work on the caller's stream, so the tensors can then be read from any other.
  Subject(const Call& call, const HarnessOptions& options, std::string_view verb);

  /// The kernel that the options name, or else the one that selection would choose.
  [[nodiscard]] Plan plan() const;
  [[nodiscard]] Plan plan_for(const Kernel* kernel) const;
  /// The kernel that the options name, or else all that support the call, best first.
  [[nodiscard]] std::vector<const Kernel*> candidates() const;

  Interceptor::Pause pause;  ///< Its runs are on copies, and no part of a program.
  const Call& call;
  const HarnessOptions& options;
  Problem problem;
  Device device;
  Target target;
  Stream stream;  ///< The harness's own.
};

}  // namespace opkiln::harness
