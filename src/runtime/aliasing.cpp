#include "runtime/aliasing.hpp"

#include <algorithm>

#include "core/call_key.hpp"
#include "core/fail.hpp"
#include "core/overlap.hpp"

namespace opkiln {
namespace {

/// Null for a slot that is no result.
const Result* declared_result(const Call& call, Slot slot) {
  if (slot < first_result_slot) return nullptr;
  const Op& op = *call.op;
  if (op.variable_results) return op.results.data();
  std::size_t skip = slot - first_result_slot;
  for (const Result& result : op.results) {
    const bool present = result.only_if.empty() || call.get<bool>(op.slot_of(result.only_if));
    if (present && skip-- == 0) return &result;
  }
  return nullptr;
}

bool works_in_place(const Call& call, Slot written, Slot other) {
  const Result* result = declared_result(call, written);
  if (result == nullptr || other >= first_result_slot) return false;
  const auto& parameters = call.op->parameters;
  const Parameter& parameter =
      other < parameters.size()
          ? parameters[other]
          : *std::ranges::find(parameters, ParameterKind::operands, &Parameter::kind);
  return !parameter.mutated && std::ranges::any_of(result->may_be, [&](const std::string& name) {
    return name == "*" || name == parameter.name;
  });
}

[[gnu::noinline]] void check_pair(const Call& call, const TensorsBySlot& tensors, Slot written,
                                  Slot other) {
  const Tensor& a = *tensors[written];
  const Tensor& b = *tensors[other];
  const bool in_place = works_in_place(call, written, other);
  if ((in_place && a.data == b.data && same_layout(a, b)) || !overlaps(a, b)) return;
  call.op->refuse(fmt::format("{} overlaps {}, expected separate memory{}", call.slot_name(written),
                              call.slot_name(other), in_place ? " or exactly the same view" : ""));
}

}  // namespace

AliasCheck::AliasCheck(const Problem& problem) {
  for (const Slot slot : problem.call().tensor_slots()) {
    spans_.push_back({slot, problem.tensor(slot).byte_range(), is_written(problem.op(), slot)});
  }
}

void AliasCheck::operator()(const Problem& problem, const TensorsBySlot& tensors) const {
  for (const Span& written : spans_) {
    if (!written.written) continue;
    for (const Span& other : spans_) {
      const std::int64_t distance = reinterpret_cast<std::intptr_t>(tensors[other.slot]->data) -
                                    reinterpret_cast<std::intptr_t>(tensors[written.slot]->data);
      // Nearly every pair is settled by its address ranges alone.
      if (&other != &written && distance + other.bytes.begin < written.bytes.end &&
          written.bytes.begin < distance + other.bytes.end) {
        check_pair(problem.call(), tensors, written.slot, other.slot);
      }
    }
  }
}

}  // namespace opkiln
