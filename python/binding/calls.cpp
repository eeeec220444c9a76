#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "bound_call.hpp"
#include "interpreter.hpp"
#include "module.hpp"
#include "opkiln/definition.hpp"
#include "opkiln/harness.hpp"
#include "opkiln/internal/kind_name.hpp"
#include "opkiln/registry.hpp"
#include "opkiln/selection.hpp"

namespace opkiln::python {
namespace {

using namespace nb::literals;  // NOLINT(google-build-using-namespace)
using MaybeTarget = std::optional<Target>;

PyObject* vectorcall_op(PyObject* self, PyObject* const* values, std::size_t count,
                        PyObject* names) noexcept;

struct OpHandle {
  const Op* op;
  vectorcallfunc vectorcall = vectorcall_op;  ///< CPython looks for it in each object.
};

/// A call with the Python objects that it borrows from.
struct HeldCall {
  HeldCall(const OpHandle& handle, nb::tuple positional, nb::dict keywords)
      : args(std::move(positional)),
        kwargs(std::move(keywords)),
        bound(*handle.op, {args, kwargs}),
        problem(bound.call()) {}

  [[nodiscard]] Target target(const MaybeTarget& given) const {
    return given ? *given : default_target(problem);
  }

  /// Runs `work(stream)` without the GIL, since it may compile or wait for the device.
  template <class Work>
  [[nodiscard]] auto unlocked(Work work) const {
    const Visit visit;
    StreamHandle stream = bound.stream();
    const Unlocked released;
    return work(stream);
  }

  template <class Result>
  Result harness(Result (*function)(const Call&, const HarnessOptions&), const Kernel* kernel,
                 const MaybeTarget& given) const {
    const Visit visit;
    HarnessOptions options{.kernel = kernel, .stream = bound.stream()};
    if (given) options.device = device_for(problem, given);
    const Interruptible released;
    return function(bound.call(), options);
  }

  nb::tuple args;
  nb::dict kwargs;
  BoundCall bound;
  Problem problem;
};

// Calling an op or a plan is the hot path, so both fill the type's slot directly.
template <class Run>
PyObject* guarded(PyObject* self, Run run) noexcept {
  const Visit visit;
  try {
    if (!nb::inst_ready(self)) throw Error(ErrorCode::internal, "the object is not initialised");
    return run().release().ptr();
  } catch (...) {
    raise_current_exception();
    return nullptr;
  }
}

nb::object run_op(nb::handle self, const PythonArguments& arguments) try {
  const Op& op = *nb::inst_ptr<OpHandle>(self)->op;
  return BoundCall(op, arguments, nullptr, BoundCall::MayIntercept::yes).run();
} catch (const BoundCall::Intercepted&) {
  nb::list args;
  for (PyObject* value : arguments.positional) args.append(nb::handle(value));
  const nb::dict kwargs;
  arguments.for_each_keyword([&](nb::handle name, nb::handle value) { kwargs[name] = value; });
  return nb::module_::import_("opkiln._torch_modes")
      .attr("dispatch")(self, nb::tuple(args), kwargs);
}

PyObject* call_op(PyObject* self, PyObject* args, PyObject* kwargs) noexcept {
  return guarded(self, [&] { return run_op(self, {args, kwargs}); });
}

PyObject* vectorcall_op(PyObject* self, PyObject* const* values, std::size_t count,
                        PyObject* names) noexcept {
  return guarded(self, [&] { return run_op(self, {values, count, names}); });
}

PyObject* call_plan(PyObject* self, PyObject* args, PyObject* kwargs) noexcept {
  return guarded(self, [&] {
    const Plan& plan = *nb::inst_ptr<Plan>(self);
    return BoundCall(plan.problem().op(), {args, kwargs}, &plan).run(plan);
  });
}

struct ToPython {
  nb::object operator()(std::monostate /*none*/) const { return nb::none(); }
  nb::object operator()(DType dtype) const { return nb::cast(to_string(dtype)); }
  nb::object operator()(const Integers& integers) const {
    nb::list items;
    for (const std::int64_t integer : integers) items.append(integer);
    return nb::tuple(items);
  }
  nb::object operator()(const auto& value) const { return nb::cast(value, nb::rv_policy::copy); }
};

nb::list describe_parameters(const OpHandle& handle) {
  nb::list described;
  for (const Parameter& parameter : handle.op->parameters) {
    const bool required =
        !parameter.optional && std::holds_alternative<std::monostate>(parameter.default_value);
    described.append(nb::make_tuple(
        parameter.name, kind_name(parameter.kind), parameter.shape, parameter.doc,
        parameter.keyword_only, required, std::visit(ToPython(), parameter.default_value),
        parameter.mutated, parameter.choices, parameter.dtypes.contains(DType::int64)));
  }
  return described;
}

nb::list describe_results(const OpHandle& handle) {
  nb::list described;
  for (const Result& result : handle.op->results) {
    described.append(nb::make_tuple(result.name, result.shape, result.doc, result.only_if));
  }
  return described;
}

nb::tuple dynamic_axes(const OpHandle& handle) {
  nb::list names;
  for (const Axis& axis : handle.op->axes) {
    if (axis.dynamic) names.append(axis.name);
  }
  return nb::tuple(names);
}

nb::dict describe_workloads(const OpHandle& handle) {
  nb::dict described;
  for (const Workload& workload : handle.op->workloads) {
    described[workload.name.c_str()] = std::map(workload.axes.begin(), workload.axes.end());
  }
  return described;
}

/// A workload's arguments by name, with fakes for tensors.
nb::dict example(const OpHandle& handle, std::string_view name,
                 const std::map<std::string, std::int64_t>& axes, nb::handle dtype) {
  const Op& op = *handle.op;
  Workload workload = op.workload(name);
  std::erase_if(workload.axes, [&](const auto& axis) { return axes.contains(axis.first); });
  workload.axes.insert(workload.axes.end(), axes.begin(), axes.end());
  if (!dtype.is_none()) workload.dtype = dtype_from(dtype);
  const Call call = example_call(op, workload);
  nb::dict operands;
  for (std::size_t i = 0; i < call.operand_names.size(); ++i) {
    operands[nb::cast(call.operand_names[i])] =
        std::visit(ToPython(), call.inputs[call.operand_slot(i)]);
  }
  nb::dict arguments;
  for (Slot slot = 0; slot < op.parameters.size(); ++slot) {
    const Parameter& parameter = op.parameters[slot];
    if (parameter.kind == ParameterKind::operands && operands.size() > 0) {
      arguments[parameter.name.c_str()] = operands;
    } else if (call.has(slot)) {
      arguments[parameter.name.c_str()] = std::visit(ToPython(), call.inputs[slot]);
    }
  }
  return arguments;
}

void define_op(nb::module_& module) {
  static std::array<PyType_Slot, 2> slots{{{Py_tp_call, reinterpret_cast<void*>(call_op)}}};
  nb::class_<OpHandle>(module, "Op", nb::type_slots(slots.data()))
      .def("__init__",
           [](OpHandle* self, std::string_view name) { new (self) OpHandle{&registry().op(name)}; })
      .def_prop_ro("name", [](const OpHandle& self) { return self.op->name; })
      .def_prop_ro("dynamic_axes", dynamic_axes, "The axes whose sizes are never compiled in.")
      .def(
          "_run_directly",
          [](const OpHandle& self, const nb::tuple& args, const nb::dict& kwargs) {
            return BoundCall(*self.op, {args, kwargs}).run();
          },
          nb::call_guard<Visit>())
      .def("_doc", [](const OpHandle& self) { return self.op->doc; })
      .def("_parameters", describe_parameters)
      .def("_results", describe_results)
      .def("_has_variable_results", [](const OpHandle& self) { return self.op->variable_results; })
      .def("_is_replaced",
           [](const OpHandle& self) { return self.op != &registry().op(self.op->name); })
      .def("_add_kernel",
           [](const OpHandle& self, std::string_view json) {
             add_kernel(*self.op, parse_kernel_definition(json));
           })
      .def("_workloads", describe_workloads)
      .def("_example", example, "workload"_a, "axes"_a, "dtype"_a.none())
      .def(
          "_kernel",
          [](const OpHandle& self, std::string_view name, const Target& target) -> const Kernel& {
            return find_kernel(*self.op, target, name);
          },
          nb::rv_policy::reference);
  module.def("restore_native_call", [](const nb::type_object& subclass) {
    auto* type = reinterpret_cast<PyTypeObject*>(subclass.ptr());
    if (PyType_IsSubtype(type, reinterpret_cast<PyTypeObject*>(nb::type<OpHandle>().ptr())) == 0) {
      throw nb::type_error("expected a subclass of Op");
    }
    type->tp_call = call_op;
    // With vectorcall, a call builds no tuple and no dict.
    const nb::object sample = nb::inst_alloc(subclass);
    type->tp_vectorcall_offset =
        reinterpret_cast<char*>(&nb::inst_ptr<OpHandle>(sample)->vectorcall) -
        reinterpret_cast<char*>(sample.ptr());
    type->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL;
  });
  module.def("op_names", [] {
    std::vector<std::string> names;
    for (const Op* op : registry().ops()) names.push_back(op->name);
    return names;
  });
}

void define_plan(nb::module_& module) {
  static std::array<PyType_Slot, 2> slots{{{Py_tp_call, reinterpret_cast<void*>(call_plan)}}};
  nb::class_<Plan>(module, "Plan", nb::type_slots(slots.data()))
      .def(
          "__init__",
          [](Plan* self, const HeldCall& call, const Kernel* kernel, const MaybeTarget& target,
             bool up_to, const Artifact* artifact, bool assume_supported) {
            new (self) Plan(call.unlocked([&](StreamHandle stream) {
              return Plan(call.problem,
                          {kernel, target, up_to, stream, artifact, assume_supported});
            }));
          },
          "call"_a, "kernel"_a.none(), "target"_a.none(), "up_to"_a = false,
          "artifact"_a = nb::none(), "assume_supported"_a = false)
      .def_prop_ro("workspace_size", &Plan::workspace_size)
      .def("_kernel", &Plan::kernel, nb::rv_policy::reference)
      .def(
          "_run", [](const Plan& self, HeldCall& call) { return call.bound.run(self); },
          nb::call_guard<Visit>())
      .def("_initialize_workspace",
           [](const Plan& self, const nb::dict& keywords) {
             const Visit visit;
             const nb::tuple none;
             const BoundCall bound(self.problem().op(), {none, keywords});
             self.initialize_workspace(bound.workspace_options(self.device()));
           })
      .def("__str__", [](const Plan& self) { return to_string(self.problem()); });
}

void define_call(nb::module_& module) {
  const auto kernel = "kernel"_a.none();
  const auto target = "target"_a.none();
  nb::class_<HeldCall>(module, "Call")
      .def(nb::init<const OpHandle&, nb::tuple, nb::dict>(), nb::call_guard<Visit>())
      .def("target", &HeldCall::target, target)
      .def("results",
           [](const HeldCall& self) {
             return std::vector(self.problem.results().begin(), self.problem.results().end());
           })
      .def("roofline", [](const HeldCall& self) { return roofline(self.problem); })
      .def("explain",
           [](const HeldCall& self, const Target& where) {
             nb::list verdicts;
             for (const Verdict& verdict : explain(self.problem, where)) {
               verdicts.append(nb::make_tuple(nb::cast(verdict.kernel, nb::rv_policy::reference),
                                              Status(verdict.status)));
             }
             return verdicts;
           })
      .def("supports", [](const HeldCall& self, const Kernel& chosen,
                          const Target& where) { return chosen.supports(self.problem, where); })
      .def("workspace_size",
           [](const HeldCall& self, const Kernel& chosen, const Target& where) {
             return workspace_need(chosen, self.problem, where).bytes;
           })
      .def("compile",
           [](const HeldCall& self, const Kernel& chosen, const Target& where) {
             return self.unlocked([&](StreamHandle stream) {
               return *compile(chosen, self.problem, where, stream);
             });
           })
      .def("record_without_running",
           [](HeldCall& self, const Kernel& chosen) -> nb::object {
             const Visit visit;
             Recording* recorder = Recording::current();
             if (recorder == nullptr || recorder->runs_calls()) return nb::not_implemented();
             return self.bound.record(*recorder, nullptr, &chosen);
           })
      .def("fill_random",
           [](const HeldCall& self, std::uint64_t seed) {
             self.unlocked(
                 [&](StreamHandle stream) { fill_random(self.bound.call(), seed, stream); });
           })
      .def(
          "check",
          [](const HeldCall& self, const Kernel* chosen, const MaybeTarget& where) {
            return self.harness(check, chosen, where);
          },
          kernel, target)
      .def(
          "check_all",
          [](const HeldCall& self, const MaybeTarget& where) {
            return self.harness(check_all, nullptr, where);
          },
          target)
      .def(
          "profile",
          [](const HeldCall& self, const Kernel* chosen, const MaybeTarget& where) {
            return self.harness(profile, chosen, where);
          },
          kernel, target)
      .def(
          "autotune",
          [](const HeldCall& self, const MaybeTarget& where) -> const Kernel& {
            return self.harness(autotune, nullptr, where);
          },
          target, nb::rv_policy::reference);
}

}  // namespace

void define_calls(nb::module_& module) {
  define_op(module);
  define_call(module);
  define_plan(module);
}

}  // namespace opkiln::python
