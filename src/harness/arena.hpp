#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "opkiln/call.hpp"
#include "opkiln/device.hpp"

namespace opkiln::harness {

/// The slots of a call's input tensors, named operands included.
std::vector<Slot> input_slots(const Call& call);

/// Lays a call's tensors out in one block of memory, each between guard bands. Strides and
/// alignment classes stay as they were, and an output that is exactly an input still is.
class Arena {
 public:
  /// Offsets from the start of the block. The guard bands are what lies in [begin, end) but outside
  /// the tensor's byte range.
  struct Region {
    Slot slot = 0;  ///< The output's, where an output is an input.
    bool is_read = false;
    bool is_written = false;
    std::int64_t begin = 0;
    std::int64_t pointer = 0;
    std::int64_t end = 0;
  };

  /// Borrows the call's text.
  explicit Arena(const Call& call);

  [[nodiscard]] std::size_t size() const noexcept {
    return regions_.empty() ? 0 : static_cast<std::size_t>(regions_.back().end);
  }
  [[nodiscard]] const std::vector<Region>& regions() const noexcept { return regions_; }
  /// The call, with its tensors in the `copy`th block of `memory`.
  [[nodiscard]] Call bind(const Buffer& memory, std::size_t copy = 0) const;

 private:
  std::size_t add_region(Slot slot);

  Call call_;
  std::vector<Region> regions_;
  std::array<std::size_t, slot_count> region_of_{};
};

}  // namespace opkiln::harness
