#include "declare/op_rules.hpp"

#include <algorithm>
#include <cmath>
#include <random>

#include "core/collapse.hpp"
#include "core/fail.hpp"
#include "core/reading.hpp"
#include "core/validation.hpp"
#include "declare/rules.hpp"

namespace opkiln::declare {
namespace {

struct DerivedAxis {
  std::size_t axis;
  std::size_t fact;  ///< Its place in the scope.
  ParsedRule rule;
};

bool is_always_given(const Op& op, std::size_t axis) {
  return std::ranges::any_of(op.parameters, [&](const Parameter& parameter) {
    return !parameter.optional &&
           std::ranges::count(ShapePattern(op, parameter.shape).axes, axis) > 0;
  });
}

/// A derived axis is static if all that it follows from is.
std::vector<DerivedAxis> derive_axes(Declaration& declared) {
  Op& op = declared.op;
  std::vector<DerivedAxis> derived;
  const auto is_known = [&](std::size_t axis) {
    return is_always_given(op, axis) || std::ranges::count(derived, axis, &DerivedAxis::axis) > 0;
  };
  const auto update_members = [&] {
    for (Member& member : declared.members) {
      if (member.source == Member::Source::axis) member.is_dynamic = op.axes[member.index].dynamic;
    }
  };
  update_members();
  for (const auto& [name, text] : declared.derived_axes) {
    const std::size_t axis = op.axis_of(name);
    const Scope scope(declared.members);
    ParsedRule rule(fmt::format("[{}] axis {}", op.name, name), text.text, scope);
    if (!op.axes[axis].dynamic) rule.require_static(scope);
    bool varies = false;
    std::size_t own_fact = 0;
    for (const Member& other : declared.members) {
      if (other.source != Member::Source::axis) continue;
      const auto fact = std::ranges::find(scope.names, other.name) - scope.names.begin();
      if (other.index == axis) own_fact = fact;
      if (!rule.uses(fact)) continue;
      varies |= other.is_dynamic;
      if (is_known(other.index)) continue;
      op.refuse(fmt::format("axis {} uses {}, which no required tensor or earlier rule gives", name,
                            other.name));
    }
    op.axes[axis].dynamic = varies;
    update_members();
    derived.push_back({axis, own_fact, std::move(rule)});
  }
  if (std::ranges::count(declared.hooks, "refine", &HookUse::role) > 0) return derived;
  for (const Result& result : op.results) {
    for (const std::size_t axis : ShapePattern(op, result.shape).axes) {
      if (is_known(axis)) continue;
      op.refuse(fmt::format("{} has the axis {}, which no required tensor has. Derive it by a rule",
                            result.name, op.axes[axis].name));
    }
  }
  return derived;
}

void apply_derived_axis(const DerivedAxis& derived, Inference& inference) {
  const Op& op = *inference.call.op;
  const std::int64_t size =
      derived.rule.whole(facts_of(op.declaration->members, inference), {0, std::int64_t{1} << 48});
  Extents& extents = inference.axes[derived.axis];
  if (extents.empty()) extents = {size};
  if (product_of(extents) == size) return;
  op.refuse(fmt::format("{} is {}, expected {}, which is {}", op.axes[derived.axis].name,
                        product_of(extents), size, derived.rule.text()));
}

void require(std::span<const ParsedRequirement> requirements, const Scope& scope,
             const Inference& inference) {
  if (requirements.empty()) return;
  const Op& op = *inference.call.op;
  const Facts facts = facts_of(op.declaration->members, inference);
  for (const ParsedRequirement& requirement : requirements) {
    if (const Status status = requirement.check(facts, scope); !status) op.refuse(status.error());
  }
}

/// Between the rule's first result and its last, which an integer may reach.
void fill_at_random(const Tensor& tensor, const ParsedRule& range, const Facts& facts,
                    std::mt19937_64& random) {
  const bool is_whole = (integer_dtypes | DTypeSet{DType::boolean}).contains(tensor.dtype);
  const double least = range.value(facts);
  const double span = range.value(facts, range.result_count() - 1) - least + (is_whole ? 1 : 0);
  for (std::int64_t index = 0; index < tensor.numel(); ++index) {
    const double value = least + (span * static_cast<double>(random() >> 11U) * 0x1p-53);
    write_element(tensor, index, is_whole ? std::floor(value) : value);
  }
}

}  // namespace

Op op_from(Declaration declared) {
  std::vector<DerivedAxis> derived = derive_axes(declared);
  const Scope scope(declared.members);
  Op op = std::exchange(declared.op, {});
  const auto role = [&](std::string_view field) { return fmt::format("[{}] {}", op.name, field); };

  // Requirements guard the rules of derived axes, unless they need such an axis themselves.
  std::vector<ParsedRequirement> before;
  std::vector<ParsedRequirement> after;
  for (const Requirement& each : declared.requirements) {
    ParsedRequirement parsed(role("require"), each, scope);
    const bool is_late = std::ranges::any_of(derived, [&](const DerivedAxis& axis) {
      return parsed.uses(axis.fact) && !is_always_given(op, axis.axis);
    });
    (is_late ? after : before).push_back(std::move(parsed));
  }
  if (!before.empty() || !derived.empty()) {
    op.refine = [=, derived = std::move(derived)](Inference& inference) {
      const Op& own = *inference.call.op;
      require(before, scope, inference);
      for (const DerivedAxis& axis : derived) apply_derived_axis(axis, inference);
      require(after, scope, inference);
      if (!derived.empty() && !own.variable_results) derive_results(inference);
    };
  }

  if (!declared.flops.text.empty() || !declared.bytes.text.empty()) {
    const auto parse = [&](std::string_view field, const Rule& rule) {
      return ParsedRule(role(field), rule.text.empty() ? "0" : rule.text, scope);
    };
    op.cost = [flops = parse("flops", declared.flops), bytes = parse("bytes", declared.bytes),
               tensor_cores =
                   parse("tensor_cores", declared.tensor_cores)](const Problem& problem) {
      const Facts facts = facts_of(problem.op().declaration->members, problem);
      return Cost{flops.value(facts), bytes.value(facts), tensor_cores.value(facts) != 0};
    };
  }
  std::vector<std::pair<Slot, ParsedRule>> ranges;
  ranges.reserve(declared.random_ranges.size());
  for (const auto& [tensor, rule] : declared.random_ranges) {
    ranges.emplace_back(op.slot_of(tensor), ParsedRule(role("random"), rule.text, scope, 2));
  }
  if (!ranges.empty()) {
    op.make_valid = [ranges = std::move(ranges)](const Call& host, std::uint64_t seed) {
      const Facts facts = facts_of(host.op->declaration->members, Problem(host));
      std::mt19937_64 random(seed);
      for (const auto& [slot, range] : ranges) {
        if (const Tensor* tensor = host.find_tensor(slot)) {
          fill_at_random(*tensor, range, facts, random);
        }
      }
    };
  }
  op.tolerance = [slack = declared.slack](const Problem&) { return Tolerance{slack}; };
  op.declaration = std::make_shared<const Declaration>(std::move(declared));
  return op;
}

}  // namespace opkiln::declare
