// An op as text declares it, whether it is built in or a user's. See docs/declarations.md.
#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/members.hpp"
#include "opkiln/definition.hpp"

namespace opkiln::declare {

/// A rule that must not be 0, and what to say if it is. The reason may have "{name}" for a value.
struct Requirement {
  std::string rule;
  std::string reason;
};

/// A C++ function of a built-in op, for what text cannot say.
struct HookUse {
  std::string role;
  std::string function;
};

/// The constants that one C++ function works out together.
struct HookedConstants {
  std::vector<std::string> names;
  std::string function;
};

struct KernelDeclaration {
  KernelDefinition definition;
  std::vector<std::string> names;  ///< One for each combination of constants, if not made up.
  std::vector<Requirement> requirements;
  HookedConstants hooked;
};

struct Declaration {
  Op op;  ///< Its signature, docs and workloads.
  std::vector<Member> members;
  std::vector<std::pair<std::string, std::string>> aliases;  ///< A name, and its family's for it.
  std::vector<std::string> traits;
  std::vector<std::string> untuned_axes;  ///< Those that no class of tuning results names.
  std::vector<std::pair<std::string, Rule>> derived_axes;
  std::vector<std::pair<std::string, Rule>> random_ranges;
  std::vector<Requirement> requirements;
  Rule flops;
  Rule bytes;
  Rule tensor_cores;
  double slack = Tolerance{}.slack;
  FormulaDefinition formula;  ///< Its source has no name if there is none.
  Rule task_microseconds;
  bool gives_cpu_kernel = true;
  bool gives_cuda_kernel = true;
  std::vector<KernelDeclaration> kernels;
  std::vector<HookUse> hooks;
  /// What the defaults and the workloads borrow from.
  std::shared_ptr<std::deque<std::string>> texts;
};

/// The ops of a .op file, which make a family. Sources are named, but not read. `file` is for
/// errors.
std::vector<Declaration> parse_declarations(std::string_view text, std::string_view file);

/// From a signature alone.
Declaration declaration_of(std::string signature);

/// Adds one of the first dtype that the op's first tensor takes.
Workload& add_workload(Op& op, std::string name);

}  // namespace opkiln::declare
