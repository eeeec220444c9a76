#pragma once

#include <string>
#include <vector>

#include "harness/answer.hpp"
#include "harness/scratch.hpp"

namespace opkiln::harness {

/// Whether other kernels may still do for the call.
inline bool is_kernels_fault(const Error& error) {
  return error.code() == ErrorCode::compile_failed || error.code() == ErrorCode::unsupported;
}

/// Runs kernels one after another, in the same memory and against the same answers.
class Checker {
 public:
  /// Borrows both.
  Checker(const Subject& subject, const Scratch& scratch);

  CheckReport check(const Plan& plan);
  /// A kernel that cannot be compiled or launched fails its check, and the others go on.
  std::vector<CheckReport> check_candidates();

 private:
  void run(const Plan& plan, const RunOptions& options);
  /// May undo what the run wrote in the region.
  std::string find_stray_write(const Arena::Region& region);

  const Subject& subject_;
  const Scratch& scratch_;
  std::vector<Answer> answers_;
  // On the CPU the first is the scratch's image and the last is `working_`.
  Buffer pristine_;  ///< The image, on the device.
  Buffer working_;   ///< What kernels run on.
  Buffer outcome_;   ///< What the last run left, on the host.
};

}  // namespace opkiln::harness
