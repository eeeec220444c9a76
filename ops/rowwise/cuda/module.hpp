// What the host sides of the rowwise kernels share: how a call's operands are accessed, the source
// that says so, and the parameters of a launch.
#pragma once

#include <string>

#include "opkiln/cuda_kernel.hpp"
#include "ops/rowwise/cuda/parameters.cuh"
#include "ops/rowwise/rows.hpp"

namespace opkiln::rowwise {

/// A call as one kernel takes it.
struct SplitRows {
  [[nodiscard]] std::int64_t items() const;
  /// The blocks or clusters that have different rows.
  [[nodiscard]] std::int64_t groups() const;
  [[nodiscard]] Access access_of(const Problem& problem, std::size_t stream) const;
  /// The vector accesses that the source compiles in.
  [[nodiscard]] Assumptions assumptions(const Problem& problem) const;
  /// Defines `Own`, a Tile.
  [[nodiscard]] std::string source(const Problem& problem) const;
  [[nodiscard]] std::string parameters_type() const;
  [[nodiscard]] Status fits_shared_memory(const Problem& problem) const;
  void bind(Launch& launch) const;

  Rows rows;
  Split split;
  bool is_general = false;  ///< It takes no vectors, and counts rows in 64 bits.
  std::int64_t segment_columns = 0;
  std::int64_t segments = 1;
};

/// The elements of a 16-byte vector, up to 8. The size of the first operand or of the largest
/// result sets it, as a store of part of a sector costs more than such a load.
int vector_length(const Rows& rows);
/// A thread's registers, less what it needs for addresses and arithmetic.
inline int free_registers(const Split& split) {
  return std::min(65536 / split.threads() / 8 * 8, 255) - 24;
}
/// The registers that hold `count` elements of each input that varies along the row.
int held_words(const Rows& rows, int count);

}  // namespace opkiln::rowwise
