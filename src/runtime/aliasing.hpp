#pragma once

#include <array>
#include <span>

#include "opkiln/problem.hpp"

namespace opkiln {

/// The tensors of one run, by slot. Only the problem's tensor slots are set.
using TensorsBySlot = std::array<const Tensor*, slot_count>;

/// Refuses a run that writes memory which another of its tensors uses, unless the op works in place
/// on exactly that tensor.
class AliasCheck {
 public:
  explicit AliasCheck(const Problem& problem);
  void operator()(const Problem& problem, const TensorsBySlot& tensors) const;

 private:
  struct Span {
    Slot slot;
    ByteRange bytes;
    bool written;
  };
  InlineVector<Span, slot_count> spans_;
};

}  // namespace opkiln
