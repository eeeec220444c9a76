#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "opkiln/problem.hpp"

namespace opkiln::harness {

struct Comparison {
  double worst = 0;  ///< The largest error as a share of the tolerance.
  std::int64_t elements = 0;
  std::string failure;  ///< Empty if all is well.
};

/// The reference's values for one result, worked out once and compared with any number of runs.
class Answer {
 public:
  /// Borrows the problem and the host call, whose inputs must stay as they are.
  Answer(const Problem& problem, const Call& host, std::size_t result, std::uint64_t seed);

  /// Judges the sampled elements of a host tensor by the op's tolerance.
  [[nodiscard]] Comparison compare(const Tensor& actual) const;
  /// Names the first element, sampled or not, that is poison where the reference says otherwise.
  [[nodiscard]] std::string find_unwritten(const Tensor& actual) const;

 private:
  struct Row {
    std::int64_t index = 0;
    std::vector<std::int64_t> columns;
    std::vector<double> exact;
    double usual = 0;  ///< The root mean square, with zero for values that are not finite.
  };

  [[nodiscard]] Row evaluate(std::int64_t index, std::vector<std::int64_t> columns) const;
  [[nodiscard]] std::string element_name(std::int64_t row, std::int64_t column) const;

  const Problem* problem_;
  const Call* host_;
  std::size_t result_;
  std::vector<Row> rows_;
};

}  // namespace opkiln::harness
