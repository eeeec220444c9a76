#pragma once

#include <cstdint>
#include <vector>

#include "opkiln/problem.hpp"

namespace opkiln {

/// Sorts the sizes up to a planned problem's into buckets, each of which gets its own kernel. Along
/// each dynamic axis a bucket ends at a power of two, and the last one at the planned extent.
class SizeBuckets {
 public:
  explicit SizeBuckets(const Problem& planned);

  [[nodiscard]] std::size_t count() const noexcept;
  /// The largest problem of a bucket. It keeps the planned strides.
  [[nodiscard]] Problem problem_at(const Problem& planned, std::size_t bucket) const;
  /// For a problem no larger than the planned one.
  [[nodiscard]] std::size_t bucket_of(const Problem& problem) const noexcept;

 private:
  struct BucketedAxis {
    std::size_t axis;
    std::size_t buckets;
    /// Its buckets end this far past a power of two, as offsets follow a batch.
    std::int64_t extra;
  };
  std::vector<BucketedAxis> axes_;
};

}  // namespace opkiln
