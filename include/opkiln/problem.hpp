#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "opkiln/op.hpp"

namespace opkiln {

/// A validated call less its pointers. It owns its text, so it outlives the call.
class OPKILN_API Problem {
 public:
  /// Throws Error(invalid_argument) naming the op, the argument, what came and what was expected.
  explicit Problem(const Call& call);
  /// For a call with the settings and operand names of `same_settings`. Allocates nothing.
  Problem(const Call& call, const Problem& same_settings);

  [[nodiscard]] const Op& op() const noexcept { return *call_.op; }
  /// The call with every tensor a fake and every output present.
  [[nodiscard]] const Call& call() const noexcept { return call_; }
  [[nodiscard]] const Tensor& tensor(Slot slot) const { return call_.tensor(slot); }
  [[nodiscard]] std::span<const Tensor> results() const noexcept { return call_.outputs; }
  /// By the axis's place in the declaration. "name..." gives the product; an unused axis gives 1.
  [[nodiscard]] std::int64_t axis(std::size_t index) const noexcept { return axes_[index]; }
  /// Where the real tensors were; nothing if all were fakes.
  [[nodiscard]] std::optional<Device> device() const noexcept { return device_; }
  /// What the op's `refine` left.
  template <class T>
  [[nodiscard]] const T& details() const noexcept {
    return *static_cast<const T*>(details_.get());
  }
  /// Whether no element is written.
  [[nodiscard]] bool is_empty() const noexcept;

  /// Both ignore the device and the values of numbers.
  [[nodiscard]] std::uint64_t hash() const noexcept;
  bool operator==(const Problem& other) const noexcept;

 private:
  void validate(const Call& call);

  Call call_;
  InlineVector<std::int64_t, max_axes> axes_;
  std::optional<Device> device_;
  std::shared_ptr<const std::string> text_;
  std::shared_ptr<const void> details_;
};

/// "rms_norm(x=bfloat16[64, 1536], weight=bfloat16[1536], eps=1e-06) -> bfloat16[64, 1536]".
OPKILN_API std::string to_string(const Problem& problem);

/// The least work that a problem needs.
OPKILN_API Cost roofline(const Problem& problem);

}  // namespace opkiln
