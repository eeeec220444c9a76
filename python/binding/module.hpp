#pragma once

#include <nanobind/nanobind.h>

namespace opkiln::python {

/// Plain values: fakes, targets, metadata, artifacts, reports and options.
void define_values(nanobind::module_& module);
/// Ops, their bound calls and plans.
void define_calls(nanobind::module_& module);
/// Ops that the program defines, with their references.
void define_definitions(nanobind::module_& module);
/// Recorders, programs and views of fakes.
void define_programs(nanobind::module_& module);

/// Turns the exception in flight into the Python error.
void raise_current_exception() noexcept;

}  // namespace opkiln::python
