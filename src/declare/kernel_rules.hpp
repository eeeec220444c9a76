#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "declare/arguments.hpp"
#include "declare/rules.hpp"
#include "declare/tile_kernel.hpp"

namespace opkiln::declare {

/// Which value each constant takes.
using Combination = std::vector<std::size_t>;

/// A tile kernel's declaration, checked against its op and with its rules parsed.
struct KernelRules {
  KernelRules(const Op& op, KernelDeclaration given, KernelOrigin given_origin);
  KernelRules(const KernelRules&) = delete;
  KernelRules& operator=(const KernelRules&) = delete;

  [[nodiscard]] std::vector<Combination> combinations() const;
  [[nodiscard]] std::string name_of(const Combination& combination) const;

  struct Step {
    std::string function;
    ParsedRule grid;
    std::size_t entry = 0;  ///< Among the module's. A step that repeats another shares its entry.
  };
  struct TensorRule {
    TensorChoice choice;
    std::optional<ParsedRule> alignment;
  };
  struct ScratchRule {
    std::string name;
    DType dtype;
    ParsedRule shape;
  };

  KernelDeclaration declared;
  const KernelDefinition& definition = declared.definition;
  KernelOrigin origin;
  /// The members' names, sm_count, architecture, the hook's constants and the others.
  Scope scope;
  std::size_t first_constant;  ///< Its place in the scope.
  std::vector<std::vector<ParsedRule>> constants;
  std::vector<std::size_t> constant_order;  ///< Each comes after those that it uses.
  ParsedRule threads;
  ParsedRule cluster;
  ParsedRule resident_blocks;
  ParsedRule workspace;
  std::optional<ParsedRule> estimate;  ///< It also sees `bytes` and `flops`.
  std::vector<Step> steps;
  std::vector<ParsedRequirement> requirements;
  std::vector<TensorRule> tensors;
  std::vector<ScratchRule> scratch;

 private:
  [[nodiscard]] std::string role(const Op& op, std::string_view field) const;
  /// With no `otherwise`, the rule is required.
  [[nodiscard]] ParsedRule parse(const Op& op, std::string_view field, const Rule& rule,
                                 const char* otherwise, std::size_t most_results = 1) const;
  TensorRule& rule_of(const Op& op, const std::string& tensor);
  void parse_constants(const Op& op);
  void parse_tensors(const Op& op);
  void parse_scratch(const Op& op);
};

/// Whether a rule is a plain number that fits in an int.
bool is_digits(std::string_view text);

}  // namespace opkiln::declare
