#include "user/rules.hpp"

#include <array>
#include <cmath>

#include "core/call_key.hpp"
#include "core/fail.hpp"
#include "core/text.hpp"

namespace opkiln::user {
namespace {

using expression::Expression;

bool is_whole_setting(const Parameter& parameter) {
  return parameter.kind == ParameterKind::integer || parameter.kind == ParameterKind::flag;
}

/// Whether the text closes a parenthesis that it did not open.
bool closes_too_many(std::string_view text) {
  int open = 0;
  for (const char c : text) {
    if (c == '(') ++open;
    if (c == ')' && --open < 0) return true;
  }
  return false;
}

Expression parse(const std::string& role, const std::string& text, const Scope& scope) {
  const std::vector<std::string_view> names(scope.names.begin(), scope.names.end());
  try {
    return Expression::parse(text, names);
  } catch (const Error& error) {
    try {
      if (!closes_too_many(text)) {
        return Expression::parse(fmt::format("where({}, 1, 0)", text), names);
      }
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the first error has the right column
    }
    fail(error.code(), "{}: {}", role, error.what());
  }
}

}  // namespace

Scope::Scope(const Op& op) {
  for (const Axis& axis : op.axes) add(axis.name, axis.dynamic);
  for (const Parameter& parameter : op.parameters) {
    if (is_whole_setting(parameter)) add(parameter.name, false);
    if (parameter.optional) add("has_" + parameter.name, false);
  }
}

void Scope::add(std::string name, bool varies) {
  names.push_back(std::move(name));
  is_dynamic.push_back(varies);
}

void add_settings(const Call& call, Facts& facts) {
  for (Slot slot = 0; slot < call.op->parameters.size(); ++slot) {
    const Parameter& parameter = call.op->parameters[slot];
    if (is_whole_setting(parameter)) {
      const bool* flag = std::get_if<bool>(&call.inputs[slot]);
      facts.push_back(number_in(call.inputs[slot]).value_or(flag != nullptr && *flag ? 1 : 0));
    }
    if (parameter.optional) facts.push_back(call.has(slot) ? 1 : 0);
  }
}

Facts facts_of(const Problem& problem) {
  Facts facts;
  for (std::size_t axis = 0; axis < problem.op().axes.size(); ++axis) {
    facts.push_back(static_cast<double>(problem.axis(axis)));
  }
  add_settings(problem.call(), facts);
  return facts;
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

}  // namespace opkiln::user
