#include "declare/rules.hpp"

#include <array>
#include <cmath>

#include "core/collapse.hpp"
#include "core/fail.hpp"
#include "core/text.hpp"
#include "core/validation.hpp"
#include "expression/exact.hpp"

namespace opkiln::declare {
namespace {

using expression::Expression;

bool is_whole(const Member& member) {
  return member.kind == ParameterKind::integer || member.kind == ParameterKind::flag;
}

/// Zero for an absent tensor. A call that is being checked may have no outputs yet.
int element_bytes(const Member& member, const Call& call) {
  if (const Tensor* tensor = call.find_tensor(member.slot_in(call))) return size_of(tensor->dtype);
  const bool is_to_come = member.source == Member::Source::result && member.is_in(call);
  return is_to_come ? size_of(result_dtype(call, call.op->results[member.index])) : 0;
}

/// `size_of_axis(index)` gives an axis.
Facts facts_from(std::span<const Member> members, const Call& call, const auto& size_of_axis) {
  Facts facts;
  for (const Member& member : members) {
    if (member.is_axis) {
      facts.push_back(member.source == Member::Source::axis ? size_of_axis(member.index) : 0);
    } else if (is_whole(member)) {
      facts.push_back(static_cast<double>(member.whole_in(call)));
    }
    if (member.has_presence()) facts.push_back(member.is_in(call) ? 1 : 0);
  }
  for (const Member& member : members) {
    if (member.kind != ParameterKind::tensor) continue;
    facts.push_back(element_bytes(member, call));
  }
  return facts;
}

Expression parse(const std::string& role, const std::string& text, const Scope& scope) {
  const std::vector<std::string_view> names(scope.names.begin(), scope.names.end());
  try {
    return Expression::parse(text, names);
  } catch (const Error& error) {
    fail(error.code(), "{}: {}", role, error.what());
  }
}

}  // namespace

Scope::Scope(std::span<const Member> members) {
  for (const Member& member : members) {
    if (is_whole(member)) add(member.name, member.is_dynamic);
    if (member.has_presence()) add("has_" + member.name, false);
  }
  for (const Member& member : members) {
    if (member.kind == ParameterKind::tensor) add(member.name + "_bytes", false);
  }
}

void Scope::add(std::string name, bool varies) {
  names.push_back(std::move(name));
  is_dynamic.push_back(varies);
}

Facts facts_of(std::span<const Member> members, const Problem& problem) {
  return facts_from(members, problem.call(),
                    [&](std::size_t axis) { return static_cast<double>(problem.axis(axis)); });
}

Facts facts_of(std::span<const Member> members, const Inference& inference) {
  return facts_from(members, inference.call, [&](std::size_t axis) {
    return static_cast<double>(product_of(inference.axes[axis]));
  });
}

ParsedRule::ParsedRule(std::string role, std::string text, const Scope& scope,
                       std::size_t most_results)
    : role_(std::move(role)), text_(std::move(text)), expression_(parse(role_, text_, scope)) {
  if (result_count() > most_results) {
    fail(ErrorCode::invalid_argument, "{} has {} results, expected at most {}", role_,
         result_count(), most_results);
  }
}

void ParsedRule::require_static(const Scope& scope) const {
  for (std::size_t fact = 0; fact < scope.names.size(); ++fact) {
    if (!scope.is_dynamic[fact] || !uses(fact)) continue;
    fail(ErrorCode::invalid_argument, "{} is compiled in, so it cannot use {}, which is dynamic",
         role_, scope.names[fact]);
  }
}

double ParsedRule::value(const Facts& facts, std::size_t result) const {
  std::array<double, max_results> results{};
  expression::evaluate(expression_, facts, results);
  return results[result];
}

std::int64_t ParsedRule::whole(const Facts& facts, Range range, std::size_t result) const {
  const double found = value(facts, result);
  const auto [least, most, multiple] = range;
  if (found >= static_cast<double>(least) && found <= static_cast<double>(most) &&
      std::fmod(found, static_cast<double>(multiple)) == 0) {
    return static_cast<std::int64_t>(found);
  }
  fail(ErrorCode::unsupported, "{} is {}, which gives {}, expected {} from {} to {}", role_,
       quoted(text_), found,
       multiple == 1 ? "a whole number" : fmt::format("a multiple of {}", multiple), least, most);
}

ParsedRequirement::ParsedRequirement(std::string role, const Requirement& requirement,
                                     const Scope& scope)
    : rule_(std::move(role), requirement.rule, scope), reason_(requirement.reason) {}

Status ParsedRequirement::check(const Facts& facts, const Scope& scope) const {
  if (rule_.value(facts) != 0) return {};
  if (reason_.empty()) return decline("it requires {}", rule_.text());
  std::string reason = reason_;
  for (std::size_t fact = 0; fact < facts.size(); ++fact) {
    const std::string mark = "{" + scope.names[fact] + "}";
    for (std::size_t at = 0; (at = reason.find(mark)) != std::string::npos;) {
      reason.replace(at, mark.size(), fmt::format("{:.19g}", facts[fact]));
    }
  }
  return Status::refused(reason);
}

}  // namespace opkiln::declare
