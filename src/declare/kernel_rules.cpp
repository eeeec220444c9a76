#include "declare/kernel_rules.hpp"

#include <algorithm>
#include <set>

#include "core/fail.hpp"
#include "core/text.hpp"
#include "declare/signature.hpp"

namespace opkiln::declare {
namespace {

constexpr std::size_t max_combinations = 256;

/// The names that generated source has, and that a kernel adds to.
class Names {
 public:
  Names(const Op& op, std::span<const Member> members) : op_(&op) {
    for (const Member& member : members) {
      taken_.insert(member.name);
      if (member.is_axis) continue;
      taken_.insert(member.name + "_type");
      if (member.is_optional) taken_.insert("has_" + member.name);
    }
    for (const std::string& name : taken_) {
      if (taken_.count(name) == 1 || op.definition.empty()) continue;
      op.refuse(fmt::format("the name {} clashes with one that kernels are given", name));
    }
  }

  void add(std::string_view what, const std::string& name) {
    if (const Status status = usable_name(name); !status) {
      op_->refuse(fmt::format("a {}'s name: {}", what, status.error()));
    }
    if (taken_.count(*taken_.insert(name)) > 1) {
      op_->refuse(fmt::format("a {} is named {}, which is taken", what, name));
    }
  }

 private:
  const Op* op_;
  std::multiset<std::string> taken_;
};

void check_count(const Op& op, std::string_view field, std::size_t count, std::size_t most) {
  if (count > most) op.refuse(fmt::format("{} is past the limit of {}", field, most));
}

/// A name that is declared hides one that every scope has, such as `x_bytes`.
void add_over(Scope& scope, const std::string& name) {
  std::ranges::replace(scope.names, name, name + ' ');
  scope.add(name, false);
}

/// Ends the name of a launch that runs an earlier one's code.
constexpr std::string_view repeated = " again";

Scope scope_for(const Op& op, const KernelDeclaration& kernel, std::span<const Member> members) {
  const KernelDefinition& definition = kernel.definition;
  if (const Status status = usable_name(definition.name); !status) {
    op.refuse("a kernel's name: " + status.error());
  }
  if (definition.name.ends_with("_general")) {
    op.refuse("a kernel's name ends in _general, which is kept for those that take every call");
  }
  check_count(op, "constants", definition.constants.size(), max_constants);
  check_count(op, "tiles", definition.tiles.size(), max_tiled_tensors);
  check_count(op, "scratch", definition.scratch.size(), max_scratch_tensors);
  check_count(op, "launches", definition.launches.size(), max_launches - 1);
  Names names(op, members);
  Scope scope(members);
  scope.add("sm_count", true);
  scope.add("architecture", false);
  for (const std::string& name : kernel.hooked.names) add_over(scope, name);
  for (const Constant& constant : definition.constants) {
    names.add("constant", constant.name);
    add_over(scope, constant.name);
  }
  for (const auto& [name, shape] : definition.scratch) names.add("scratch tensor", name);
  for (const auto& [name, grid] : definition.launches) {
    if (!name.ends_with(repeated)) names.add("launch", name);
  }
  return scope;
}

void check_handles(const Op& op, const KernelDefinition& definition) {
  std::vector<std::string> options = names_of(op.parameters);
  for (const Result& result : op.results) options.push_back(result.name);
  for (const std::string& entry : definition.handles) {
    if (std::ranges::count(options, entry.substr(0, entry.find('='))) > 0) continue;
    op.refuse(fmt::format("handles has {}, expected {}", quoted(entry), one_of(options)));
  }
}

}  // namespace

KernelRules::KernelRules(const Op& op, KernelDeclaration given, KernelOrigin given_origin)
    : declared(std::move(given)),
      origin(std::move(given_origin)),
      scope(scope_for(op, declared, origin.members)),
      first_constant(scope.names.size() - definition.constants.size()),
      threads(parse(op, "threads", definition.threads, nullptr)),
      cluster(parse(op, "cluster", definition.cluster, "1")),
      resident_blocks(parse(op, "resident_blocks", definition.resident_blocks, "1")),
      workspace(parse(op, "workspace", definition.workspace, "0")) {
  for (const ParsedRule* rule : {&threads, &cluster, &resident_blocks}) rule->require_static(scope);
  steps.push_back({"kernel", parse(op, "grid", definition.grid, nullptr, 3)});
  for (const auto& [function, grid] : definition.launches) {
    std::size_t entry = std::ranges::max_element(steps, {}, &Step::entry)->entry + 1;
    if (function.ends_with(repeated)) {
      const std::string name = function.substr(0, function.size() - repeated.size());
      const auto earlier = std::ranges::find(steps, name, &Step::function);
      if (earlier == steps.end() || name.ends_with(repeated)) {
        op.refuse(fmt::format("the launch {} repeats no earlier one", quoted(function)));
      }
      entry = earlier->entry;
    }
    steps.push_back({function, parse(op, "the grid of " + function, grid, nullptr, 3), entry});
  }
  for (const Rule& rule : definition.requirements) {
    requirements.emplace_back(role(op, "requires"), Requirement{rule.text}, scope);
  }
  for (const Requirement& each : declared.requirements) {
    requirements.emplace_back(role(op, "require"), each, scope);
  }
  if (!definition.estimate.text.empty()) {
    Scope with_cost = scope;
    with_cost.add("bytes", true);
    with_cost.add("flops", true);
    estimate.emplace(role(op, "estimate"), definition.estimate.text, with_cost);
  }
  parse_constants(op);
  parse_tensors(op);
  parse_scratch(op);
  check_handles(op, definition);
  if (!declared.names.empty() && declared.names.size() != combinations().size()) {
    op.refuse(fmt::format("kernel {} has {} names, expected one for each of its {} combinations",
                          definition.name, declared.names.size(), combinations().size()));
  }
}

std::string KernelRules::role(const Op& op, std::string_view field) const {
  return fmt::format("[{}] kernel {}: {}", op.name, definition.name, field);
}

ParsedRule KernelRules::parse(const Op& op, std::string_view field, const Rule& rule,
                              const char* otherwise, std::size_t most_results) const {
  if (rule.text.empty() && otherwise == nullptr) {
    fail(ErrorCode::invalid_argument, "{} is missing, expected a number or a rule",
         role(op, field));
  }
  return {role(op, field), rule.text.empty() ? otherwise : rule.text, scope, most_results};
}

void KernelRules::parse_constants(const Op& op) {
  std::size_t count = 1;
  for (const Constant& constant : definition.constants) {
    count *= constant.values.size();
    if (count == 0) op.refuse(fmt::format("constant {} has no values", constant.name));
    if (count > max_combinations) {
      op.refuse(fmt::format("constants is past the limit of {} combinations", max_combinations));
    }
    std::vector<ParsedRule>& values = constants.emplace_back();
    for (const Rule& rule : constant.values) {
      values.emplace_back(role(op, constant.name), rule.text, scope);
      values.back().require_static(scope);
      if (std::ranges::count(constant.values, rule.text, &Rule::text) == 1) continue;
      op.refuse(fmt::format("constant {} lists {} twice", constant.name, quoted(rule.text)));
    }
  }
  std::vector<std::size_t> waiting;
  for (std::size_t index = 0; index < constants.size(); ++index) waiting.push_back(index);
  while (!waiting.empty()) {
    const auto ready = std::ranges::find_if(waiting, [&](std::size_t index) {
      return std::ranges::none_of(constants[index], [&](const ParsedRule& rule) {
        return std::ranges::any_of(waiting,
                                   [&](auto other) { return rule.uses(first_constant + other); });
      });
    });
    if (ready == waiting.end()) {
      op.refuse(fmt::format("constant {} depends on a circle of constants",
                            definition.constants[waiting.front()].name));
    }
    constant_order.push_back(*ready);
    waiting.erase(ready);
  }
}

KernelRules::TensorRule& KernelRules::rule_of(const Op& op, const std::string& tensor) {
  const auto member = std::ranges::find(origin.members, tensor, &Member::name);
  if (member == origin.members.end() || !member->is_tensor()) {
    op.refuse(
        fmt::format("kernel {} names {}, expected a tensor", definition.name, quoted(tensor)));
  }
  for (TensorRule& rule : tensors) {
    if (rule.choice.member == &*member) return rule;
  }
  return tensors.emplace_back(TensorRule{{&*member}});
}

void KernelRules::parse_tensors(const Op& op) {
  for (const auto& [tensor, given] : definition.tiles) {
    TensorChoice& choice = rule_of(op, tensor).choice;
    constexpr std::string_view by = " by ";
    const std::string axis = given.substr(0, given.find(by));
    if (axis != given) {
      const std::string rows = given.substr(axis.size() + by.size());
      if (rows != "8" && rows != "16" && rows != "32" && rows != "64") {
        op.refuse(fmt::format("tiles gives {} boxes of {} rows, expected 8, 16, 32 or 64", tensor,
                              quoted(rows)));
      }
      choice.box_rows = std::stoi(rows);
    }
    const auto& axes = choice.member->axes;
    const auto position = std::ranges::find(axes, op.axis_of(axis)) - axes.begin();
    if (position + 1 >= std::ssize(axes)) {
      op.refuse(fmt::format(
          "tiles gives {} the axis {}, expected one of its own other than the last", tensor, axis));
    }
    choice.tiled_axis = static_cast<int>(position + choice.member->rank - axes.size());
  }
  for (const auto& [tensor, bytes] : definition.aligned) {
    rule_of(op, tensor)
        .alignment.emplace(parse(op, "the alignment of " + tensor, bytes, nullptr))
        .require_static(scope);
  }
}

void KernelRules::parse_scratch(const Op& op) {
  for (const auto& [name, text] : definition.scratch) {
    const std::size_t open = text.find('[');
    const auto* dtype = std::ranges::find_if(
        all_dtypes, [&](DType each) { return to_string(each) == text.substr(0, open); });
    if (open == std::string::npos || !text.ends_with(']') || dtype == std::end(all_dtypes)) {
      op.refuse(
          fmt::format("scratch {} is {}, expected the form float32[rows, n]", name, quoted(text)));
    }
    const std::string shape = text.substr(open + 1, text.size() - open - 2);
    scratch.push_back(
        {name, *dtype, parse(op, "the shape of " + name, shape, nullptr, expression::max_results)});
  }
}

std::vector<Combination> KernelRules::combinations() const {
  std::vector<Combination> all(1);
  for (const std::vector<ParsedRule>& values : constants) {
    std::vector<Combination> longer;
    for (const Combination& start : all) {
      for (std::size_t value = 0; value < values.size(); ++value) {
        longer.emplace_back(start).push_back(value);
      }
    }
    all = std::move(longer);
  }
  return all;
}

bool is_digits(std::string_view text) {
  return text.size() < 10 && text.find_first_not_of("0123456789") == std::string_view::npos;
}

std::string KernelRules::name_of(const Combination& combination) const {
  if (!declared.names.empty()) {
    const std::vector<Combination> all = combinations();
    return declared.names[std::ranges::find(all, combination) - all.begin()];
  }
  std::string name = definition.name;
  if (std::ranges::count(combination, 0U) == std::ssize(combination)) return name;
  for (std::size_t index = 0; index < constants.size(); ++index) {
    if (constants[index].size() == 1) continue;
    const std::string& text = constants[index][combination[index]].text();
    name += fmt::format("_{}{}", definition.constants[index].name,
                        is_digits(text) ? text : fmt::format("_rule{}", combination[index]));
  }
  return name;
}

}  // namespace opkiln::declare
