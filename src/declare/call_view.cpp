#include "declare/call_view.hpp"

#include "core/collapse.hpp"
#include "declare/declaration.hpp"

namespace opkiln {

const Member* CallReader::find(Name name) const {
  const std::vector<Member>& members = op_->declaration->members;
  const bool is_in_place = name.place < members.size() && members[name.place].name == name.text;
  const auto found = is_in_place ? members.begin() + static_cast<std::ptrdiff_t>(name.place)
                                 : std::ranges::find(members, name.text, &Member::name);
  return found != members.end() && found->source != Member::Source::absent ? &*found : nullptr;
}

const Argument* CallReader::argument(Name name) const {
  const Member* member = find(name);
  return member != nullptr ? member->argument_in(call_) : nullptr;
}

TensorArgument CallReader::tensor(Name name) const {
  const Member* member = find(name);
  if (member == nullptr || member->is_axis) return {};
  if (call_ == nullptr) {
    return {member->source == Member::Source::result ? result_slot(member->index) : member->index};
  }
  const Slot slot = member->slot_in(*call_);
  return {slot, call_->find_tensor(slot)};
}

NumberArgument CallReader::number(Name name) const {
  const auto [slot, given] = tensor(name);
  return {slot, given, setting<double>(name)};
}

std::int64_t CallReader::axis(Name name) const {
  const Member* member = find(name);
  if (member == nullptr || !member->is_axis) return 0;
  if (inference_ == nullptr) return problem_ != nullptr ? problem_->axis(member->index) : 0;
  return product_of(inference_->axes[member->index]);
}

bool CallReader::has(Name name) const {
  const Member* member = find(name);
  return member != nullptr && (call_ == nullptr || member->is_in(*call_));
}

}  // namespace opkiln
