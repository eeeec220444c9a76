#pragma once

#include <cstdint>
#include <vector>

#include "opkiln/problem.hpp"

namespace opkiln {

/// The sizes at or below a problem's, in rungs: along each dynamic axis, the powers of two below
/// the problem's extent and then that extent. A size belongs to the first rung that holds it.
class SizeLadder {
 public:
  explicit SizeLadder(const Problem& top);

  [[nodiscard]] std::size_t rung_count() const noexcept;
  /// The problem at a rung's sizes, with the top's strides. The last rung is the top.
  [[nodiscard]] Problem problem_at(const Problem& top, std::size_t rung) const;
  /// For a problem no larger than the top.
  [[nodiscard]] std::size_t rung_of(const Problem& problem) const noexcept;

 private:
  struct Rail {
    std::size_t axis;
    std::size_t rungs;
  };
  std::vector<Rail> rails_;
};

}  // namespace opkiln
