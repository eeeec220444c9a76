// What the header that is generated for each family builds on. See docs/declarations.md.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "core/slots.hpp"
#include "opkiln/registry.hpp"

namespace opkiln {

struct Member;

/// A tensor of a call, which may be absent.
struct TensorArgument {
  Slot slot = no_slot;
  const Tensor* tensor = nullptr;

  explicit operator bool() const noexcept { return tensor != nullptr; }
  const Tensor& operator*() const noexcept { return *tensor; }
  const Tensor* operator->() const noexcept { return tensor; }
};

/// A number, or a tensor that stands in for one.
struct NumberArgument {
  Slot slot = no_slot;
  const Tensor* tensor = nullptr;
  double value = 0;  ///< That of the call, which a later run of its plan may change.
};

/// Of a tensor in a family's `Arguments`.
DType dtype_of(const auto& strided) { return DType{strided.elements.dtype}; }

/// What a hook works out for a tile kernel, in the order that the declaration names it.
using Constants = InlineVector<std::int64_t, 8>;

/// Reads a call's arguments by their names in its family. What the op lacks is absent, false or
/// zero, so one family can read the calls of another that uses the same names.
class CallReader {
 public:
  // NOLINTBEGIN(google-explicit-constructor): a CallView is made from any of these
  CallReader(const Problem& problem) : CallReader(problem, problem.call()) {}
  /// With the real tensors of `host`.
  CallReader(const Problem& problem, const Call& host)
      : op_(host.op), call_(&host), problem_(&problem) {}
  /// It has no results yet.
  CallReader(const Inference& inference)
      : op_(inference.call.op), call_(&inference.call), inference_(&inference) {}
  /// Every axis reads as zero.
  CallReader(const Call& call) : op_(call.op), call_(&call) {}
  /// Only the slots, traits and `has_` flags mean something. They say what the op has.
  CallReader(const Op& op) : op_(&op) {}
  // NOLINTEND(google-explicit-constructor)

  /// `place` is where the name stands among the members of the reader's own family.
  struct Name {
    std::size_t place;
    std::string_view text;
  };

  [[nodiscard]] TensorArgument tensor(Name name) const;
  [[nodiscard]] NumberArgument number(Name name) const;
  [[nodiscard]] std::int64_t axis(Name name) const;
  [[nodiscard]] bool has(Name name) const;
  /// Any other kind of argument.
  template <class T>
  [[nodiscard]] T setting(Name name) const {
    const T* value = std::get_if<T>(argument(name));
    return value != nullptr ? *value : T();
  }

 private:
  [[nodiscard]] const Member* find(Name name) const;
  [[nodiscard]] const Argument* argument(Name name) const;

  const Op* op_;
  const Call* call_ = nullptr;
  const Problem* problem_ = nullptr;
  const Inference* inference_ = nullptr;
};

}  // namespace opkiln
