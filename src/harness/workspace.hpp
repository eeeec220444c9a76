#pragma once

#include <string>

#include "harness/subject.hpp"

namespace opkiln::harness {

/// One plan's workspace between guard bands: poisoned, then initialised, on the subject's stream.
class GuardedWorkspace {
 public:
  GuardedWorkspace(const Subject& subject, const Plan& plan);

  [[nodiscard]] const RunOptions& run_options() const noexcept { return run_options_; }
  /// Waits for the stream, and says what a run did that it must not. Empty if all is well.
  [[nodiscard]] std::string find_damage() const;

 private:
  [[nodiscard]] bool holds(std::byte value, std::size_t offset, std::size_t size) const;

  Buffer memory_;
  RunOptions run_options_;
  std::size_t zeroed_bytes_ = 0;
};

}  // namespace opkiln::harness
