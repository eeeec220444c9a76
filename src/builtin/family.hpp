// Registering a folder of ops/ from its .op file and the code that the build has made for it.
#pragma once

#include <initializer_list>
#include <string_view>

#include "declare/call_view.hpp"
#include "formula/formula.hpp"

namespace opkiln::builtin {

/// A C++ function that a .op file names. It has one of these roles.
struct Hook {
  std::string_view name;
  decltype(Op::refine) refine;
  decltype(Op::cost) cost;
  decltype(Op::tolerance) tolerance;
  decltype(Op::tuning_class) tuning_class;
  decltype(Op::also_accepts) also_accepts;
  decltype(Op::complete_example) example;
  decltype(Op::make_valid) make_valid;
  decltype(Reference::run) reference;
  KernelProvider kernels;
  formula::RunTasks cpu = nullptr;
  Constants (*constants)(const Problem&, const Target&) = nullptr;
  formula::HostCode formula;  ///< Named by its file.
};

void add_family(Registry& registry, std::string_view file, std::initializer_list<Hook> hooks);

/// The build writes this one, from the folders of ops/.
void add_families(Registry& registry);

}  // namespace opkiln::builtin
