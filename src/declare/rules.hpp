// A declaration's rules: expressions over the facts of a call, in float64.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "declare/declaration.hpp"
#include "expression/expression.hpp"
#include "opkiln/error.hpp"
#include "opkiln/problem.hpp"

namespace opkiln::declare {

inline constexpr std::size_t max_constants = 32;

/// The values of a Scope's names, in its order.
using Facts = InlineVector<double, max_axes + (3 * max_parameters) + max_constants + 8>;

/// The names that rules may use.
struct Scope {
  /// Each axis, integer and flag, has_NAME for what is optional, and NAME_bytes for the size of a
  /// tensor's element.
  explicit Scope(std::span<const Member> members);
  void add(std::string name, bool varies);

  std::vector<std::string> names;
  std::vector<bool> is_dynamic;  ///< Whether a value may not be compiled in.
};

/// The values of the members' Scope.
Facts facts_of(std::span<const Member> members, const Problem& problem);
Facts facts_of(std::span<const Member> members, const Inference& inference);

struct Range {
  std::int64_t least = 0;
  std::int64_t most = 0;
  std::int64_t multiple = 1;
};

class ParsedRule {
 public:
  /// `role` names it in errors, as in "[scale] grid". A lone comparison gives 1 or 0.
  ParsedRule(std::string role, std::string text, const Scope& scope, std::size_t most_results = 1);

  [[nodiscard]] const std::string& text() const noexcept { return text_; }
  [[nodiscard]] std::size_t result_count() const noexcept { return expression_.result_count(); }
  [[nodiscard]] bool uses(std::size_t fact) const noexcept { return expression_.uses(fact); }
  /// Refuses a rule that uses a dynamic name.
  void require_static(const Scope& scope) const;

  [[nodiscard]] double value(const Facts& facts, std::size_t result = 0) const;
  /// Throws Error(unsupported) for a value that is not a whole number in the range.
  [[nodiscard]] std::int64_t whole(const Facts& facts, Range range, std::size_t result = 0) const;

 private:
  std::string role_;
  std::string text_;
  expression::Expression expression_;
};

class ParsedRequirement {
 public:
  ParsedRequirement(std::string role, const Requirement& requirement, const Scope& scope);
  [[nodiscard]] bool uses(std::size_t fact) const noexcept { return rule_.uses(fact); }
  /// Refused with the reason, in which each "{name}" has become its value.
  Status check(const Facts& facts, const Scope& scope) const;

 private:
  ParsedRule rule_;
  std::string reason_;
};

}  // namespace opkiln::declare
