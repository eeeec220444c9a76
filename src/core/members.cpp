#include "core/members.hpp"

namespace opkiln {
namespace {

/// Null if `dtype_of` names no parameter.
const Parameter* dtype_model(const Op& op, const std::string& dtype_of) {
  const Parameter* model = nullptr;
  for (const std::string* name = &dtype_of; !name->empty(); name = &model->dtype_of) {
    model = &op.parameters[op.slot_of(*name)];
  }
  return model;
}

void add_shape(Member& member, const Op& op, const std::string& shape) {
  const ShapePattern pattern(op, shape);
  member.axes = pattern.axes;
  member.group = pattern.group;
  member.rank = pattern.axes.size();
  if (pattern.group == ShapePattern::no_group) return;
  member.group_places = 1U << (member.rank - 1 - pattern.group);
}

}  // namespace

Slot Member::slot_in(const Call& call) const {
  if (source != Source::result) return source == Source::parameter ? index : no_slot;
  const auto is_asked = [&](const Result& result) {
    return result.only_if.empty() || call.get<bool>(call.op->slot_of(result.only_if));
  };
  const std::span<const Result> results = call.op->results;
  if (!is_asked(results[index])) return no_slot;
  return result_slot(static_cast<Slot>(std::ranges::count_if(results.first(index), is_asked)));
}

const Argument* Member::argument_in(const Call* call) const noexcept {
  static const Argument yes = true;
  if (source == Source::trait) return &yes;
  return source == Source::parameter && call != nullptr ? &call->inputs[index] : nullptr;
}

bool Member::is_in(const Call& call) const {
  if (source == Source::result) return slot_in(call) != no_slot;
  if (kind == ParameterKind::operands) return !call.operand_names.empty();
  return source == Source::parameter ? call.has(index) : source != Source::absent;
}

std::span<const std::int64_t> Member::part_of(const Extents& extents,
                                              std::size_t entry) const noexcept {
  const std::size_t group_size = extents.size() + 1 - axes.size();
  return std::span(extents).subspan(entry > group ? entry + group_size - 1 : entry,
                                    entry == group ? group_size : 1);
}

DType first_of(DTypeSet dtypes) {
  const auto* first = std::ranges::find_if(all_dtypes, [&](DType d) { return dtypes.contains(d); });
  return first != all_dtypes.end() ? *first : DType::float32;
}

std::vector<Member> members_of(const Op& op) {
  using enum Member::Source;
  std::vector<Member> members;
  for (Slot slot = 0; slot < op.parameters.size(); ++slot) {
    const Parameter& given = op.parameters[slot];
    const Parameter* model = dtype_model(op, given.dtype_of);
    members.push_back({.name = given.name,
                       .kind = given.kind,
                       .is_optional = given.optional,
                       .is_written = given.mutated,
                       .dtypes = (model != nullptr ? *model : given).dtypes,
                       .source = parameter,
                       .index = slot});
    add_shape(members.back(), op, given.shape);
  }
  for (std::size_t index = 0; index < op.results.size(); ++index) {
    const Result& given = op.results[index];
    const Parameter* model = dtype_model(op, given.dtype_of);
    const Parameter* choice = dtype_model(op, given.dtype_parameter);
    members.push_back({.name = given.name,
                       .is_optional = !given.only_if.empty(),
                       .is_written = true,
                       .dtypes = (model != nullptr ? model->dtypes : DTypeSet{given.dtype}) |
                                 (choice != nullptr ? choice->dtypes : DTypeSet()),
                       .source = result,
                       .index = index});
    add_shape(members.back(), op, given.shape);
  }
  for (std::size_t index = 0; index < op.axes.size(); ++index) {
    members.push_back({.name = op.axes[index].name,
                       .kind = ParameterKind::integer,
                       .is_axis = true,
                       .is_dynamic = op.axes[index].dynamic,
                       .source = axis,
                       .index = index});
  }
  return members;
}

}  // namespace opkiln
