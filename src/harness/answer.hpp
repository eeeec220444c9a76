#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "harness/exact.hpp"

namespace opkiln::harness {

struct Comparison {
  double worst = 0;  ///< The largest error as a share of the tolerance.
  std::int64_t elements = 0;
  std::string failure;  ///< Empty if all is well.
  double absolute_error = 0;
  double relative_error = 0;
};

/// The reference's values for one result or mutated tensor, worked out once and compared with any
/// number of runs.
class Answer {
 public:
  /// Borrows the problem and the host call, whose inputs must stay as they are.
  Answer(const Problem& problem, const Call& host, Slot slot, ExactElements exact);
  Answer(Answer&&) noexcept = default;

  [[nodiscard]] Slot slot() const noexcept { return slot_; }
  /// Judges the sampled elements of a host tensor by the op's tolerance.
  [[nodiscard]] Comparison compare(const Tensor& actual, bool may_quantize = false) const;
  /// Names an element of a result, sampled or not, that is poison where the reference says
  /// otherwise.
  [[nodiscard]] std::string find_unwritten(const Tensor& actual) const;
  /// Puts back what the call should write, so that whatever still differs is a stray write.
  void undo(const Tensor& actual) const;

 private:
  struct Row {
    std::int64_t index = 0;
    std::span<const ExactElement> elements;
    double usual = 0;  ///< The root mean square, with zero for values that are not finite.
  };

  [[nodiscard]] bool is_result() const noexcept { return slot_ >= first_result_slot; }
  /// The error of `got` as a share of the tolerance, which `noise` widens by that share of the
  /// row's usual size.
  [[nodiscard]] double share_at(const Row& row, ExactElement element, double got, double noise,
                                bool may_excuse) const;
  /// The most root mean square error, as a share of the usual size, over this many rows.
  [[nodiscard]] double noise_allowed(std::size_t rows) const;
  /// `errors` are those of `rows_`, in the same measure.
  void judge_noise(const std::vector<double>& errors, Comparison& comparison) const;
  [[nodiscard]] ExactElements look_up(std::span<const std::int64_t> indices) const;
  /// Names the first of these poisoned elements whose `exact` value is another.
  [[nodiscard]] std::string find_poison(const Tensor& actual, std::span<const std::int64_t> indices,
                                        const ExactElements& exact) const;
  [[nodiscard]] std::string element_name(std::int64_t index) const;

  const Problem* problem_;
  const Call* host_;
  Slot slot_;
  std::int64_t width_;
  ExactElements exact_;
  std::vector<std::int64_t> contested_;  ///< Set more than once, so any value will do.
  DType dtype_;
  Tolerance tolerance_;
  std::optional<double> shared_usual_;  ///< Stands for the rows' own where they are short.
  std::vector<Row> rows_;
};

}  // namespace opkiln::harness
