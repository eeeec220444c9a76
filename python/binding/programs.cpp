// Recording and running programs. _program.py and _recording.py hold their Python side.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "bound_call.hpp"
#include "interpreter.hpp"
#include "module.hpp"
#include "opkiln/program.hpp"

namespace opkiln::python {
namespace {

using namespace nb::literals;  // NOLINT(google-build-using-namespace)
using Path = std::filesystem::path;

/// Python tensors and fakes as views, which live as long as this and the objects do.
struct Borrowed {
  /// `label` names the objects in errors. They are for `stream`, or else the first one's current.
  Borrowed(nb::handle objects, const char* label, nb::handle stream = nb::none()) : label_(label) {
    if (!stream.is_none()) stream_ = PyLong_AsVoidPtr(stream.ptr());
    for (const nb::handle object : objects) add(object);
  }

  void add(nb::handle object) {
    const Framework* library = Framework::of(object);
    if (library == nullptr) {
      if (!nb::isinstance<Tensor>(object)) {
        refuse(name(views.size()) + " is of type " + nb::inst_name(object).c_str() +
               ", expected a tensor");
      }
      auto& fake = nb::cast<Tensor&>(object);
      Recording::give_address(fake);
      views.push_back(fake);
      loans_.emplace_back();
      return;
    }
    try {
      loans_.push_back(library->import(object, views.emplace_back(), stream_.value_or(nullptr)));
      if (!stream_) stream_ = library->current_stream(views.back().device);
    } catch (const Error& error) {
      refuse(name(views.size() - 1) + " " + error.what());
    }
  }

  /// `object` is the one at `index`.
  void prepare_write(std::size_t index, nb::handle object) const {
    if (loans_[index].read_only) refuse(name(index) + " is read-only");
    if (const Framework* library = Framework::of(object)) library->note_write(object);
  }

  [[nodiscard]] StreamHandle stream() const {
    if (!stream_) refuse("the tensors are fakes, expected tensors with memory");
    return *stream_;
  }

  std::vector<Tensor> views;

 private:
  [[nodiscard]] std::string name(std::size_t index) const {
    return std::string(label_) + " " + std::to_string(index);
  }

  Visit visit_;
  const char* label_;
  std::optional<StreamHandle> stream_;
  std::vector<Loan> loans_;
};

/// `lent` borrows `workspace`, unless that is None.
RunOptions options_for(const Borrowed& lent, nb::handle workspace, Device device) {
  if (lent.views.empty()) return {lent.stream()};
  const Tensor& given = lent.views.front();
  lent.prepare_write(0, workspace);
  if (given.is_fake() || !given.is_contiguous() || given.device != device) {
    refuse("workspace is " + to_string(given) + " on " + to_string(given.device) +
           ", expected a contiguous tensor on " + to_string(device));
  }
  return {lent.stream(), given.data, static_cast<std::size_t>(given.byte_range().end)};
}

nb::object to_object(StreamHandle stream) { return nb::steal(PyLong_FromVoidPtr(stream)); }

/// Allocates what the caller did not give. Returns the launch list and its outputs.
nb::tuple run(const Program& program, const nb::tuple& arguments, const nb::list& out,
              nb::handle stream, nb::object workspace) {
  const bool has_inputs = arguments.size() > 0;
  if (!has_inputs && out.size() == 0) refuse("the program has no inputs, so it needs out=");
  const Visit visit;
  const nb::object like = has_inputs ? nb::object(arguments[0]) : nb::object(out[0]);
  const Framework* library = Framework::of(like);
  if (library != nullptr && Recording::current() == nullptr) library->refuse_tracing("a program");
  const Borrowed inputs(arguments, "input", stream);
  const std::size_t list = program.list_for(inputs.views);
  const Program::Interface& interface = program.interface(list);
  for (std::size_t index = 0; index < inputs.views.size(); ++index) {
    if (interface.mutated[index]) inputs.prepare_write(index, arguments[index]);
  }
  Borrowed outputs(out, "output", has_inputs ? to_object(inputs.stream()) : nb::borrow(stream));
  for (std::size_t index = 0; index < outputs.views.size(); ++index) {
    outputs.prepare_write(index, out[index]);
  }
  if (library == nullptr) refuse("the tensors are fakes, expected tensors with memory");
  const Device device = (has_inputs ? inputs : outputs).views.front().device;
  const auto allocate = [&](const Tensor& wanted, Tensor& view) {
    return library->allocate(wanted, like, device, stream, view);
  };

  nb::list results = out;
  if (outputs.views.empty()) {
    for (const Tensor& wanted : interface.outputs) {
      results.append(allocate(wanted, outputs.views.emplace_back()));
    }
  }
  const bool own_workspace = workspace.is_none() && program.workspace_size() > 0;
  if (own_workspace) {
    Tensor unused;
    const auto size = static_cast<std::int64_t>(program.workspace_size());
    workspace = allocate(Tensor::fake({size}, DType::uint8), unused);
  }
  const Borrowed lent(workspace.is_none() ? nb::tuple() : nb::make_tuple(workspace), "workspace",
                      to_object(outputs.stream()));
  const RunOptions options = options_for(lent, workspace, device);
  {
    const Unlocked unlocked;
    if (own_workspace) program.initialize_workspace(device, options);
    program.run(inputs.views, outputs.views, options);
  }
  return nb::make_tuple(list, results);
}

/// Bytes that change if any of the constants' memory moves.
nb::bytes whereabouts(const nb::tuple& constants) {
  const Visit visit;
  std::vector<std::int64_t> facts;
  Tensor view;
  for (std::size_t index = 0; index < constants.size(); ++index) {
    const Framework* library = Framework::of(constants[index]);
    if (library == nullptr) continue;
    try {
      static_cast<void>(library->locate(constants[index], view));
    } catch (const Error& error) {
      refuse("constant " + std::to_string(index) + " " + error.what());
    }
    facts.push_back(reinterpret_cast<std::intptr_t>(view.data));
    facts.push_back(static_cast<std::int64_t>(view.dtype));
    facts.insert(facts.end(), view.shape.begin(), view.shape.end());
    facts.insert(facts.end(), view.strides.begin(), view.strides.end());
  }
  return nb::bytes(facts.data(), std::span(facts).size_bytes());
}

/// For each result: whether it lies in an input, that tensor's index, and its view unless whole.
nb::list describe_results(const Program& program, std::size_t list) {
  const Program::Interface& interface = program.interface(list);
  nb::list described;
  for (const auto& [place, layout] : interface.results) {
    const bool in_input = place.kind == Program::Place::Kind::input;
    const Tensor& base = (in_input ? interface.inputs : interface.outputs)[place.index];
    const bool whole = place.offset == 0 && layout.dtype == base.dtype &&
                       layout.shape == base.shape && layout.strides == base.strides;
    described.append(nb::make_tuple(in_input, place.index, place.offset,
                                    whole ? nb::none() : nb::cast(layout, nb::rv_policy::copy)));
  }
  return described;
}

void define_program(nb::module_& module) {
  const auto unlocked = nb::call_guard<Unlocked>();
  nb::class_<Program>(module, "Program")
      .def_static(
          "load", [](const Path& path) { return Program::load(path); }, unlocked)
      .def(
          "save",
          [](const Program& self, const Path& path, bool constants) {
            self.save(path, WithConstants{constants});
          },
          unlocked)
      .def(
          "export",
          [](const Program& self, const Path& folder, std::string_view name, bool constants) {
            self.export_to(folder, name, WithConstants{constants});
          },
          unlocked)
      .def("with_constants",
           [](const Program& self, const nb::tuple& constants) {
             return self.with_constants(Borrowed(constants, "constant").views);
           })
      .def(
          "prepare",
          [](const Program& self, std::string_view device) { self.prepare(parse_device(device)); },
          unlocked)
      .def(
          "initialize_workspace",
          [](const Program& self, nb::handle workspace, nb::handle stream) {
            const Borrowed lent(nb::make_tuple(workspace), "workspace", stream);
            const Device device = lent.views.front().device;
            self.initialize_workspace(device, options_for(lent, workspace, device));
          },
          "workspace"_a, "stream"_a.none())
      .def("run", run, "inputs"_a, "out"_a, "stream"_a.none(), "workspace"_a.none())
      .def("results", describe_results)
      .def("inputs",
           [](const Program& self, std::size_t list) { return self.interface(list).inputs; })
      .def("calls", [](const Program& self) { return self.calls(); })
      .def("device_source", &Program::device_source)
      .def("module_source", &Program::module_source)
      .def("host_source", [](const Program& self) { return self.host_source(); })
      .def_prop_ro("target", &Program::target)
      .def_prop_ro("list_count", &Program::list_count)
      .def_prop_ro("returns_sequence", &Program::returns_sequence)
      .def_prop_ro("workspace_size", &Program::workspace_size);
}

void define_recorder(nb::module_& module) {
  nb::class_<Recording>(module, "Recorder")
      .def(
          "__init__",
          [](Recording* self, const nb::tuple& constants, const std::optional<Target>& target) {
            new (self) Recording(Borrowed(constants, "constant").views, target);
          },
          "constants"_a, "target"_a.none())
      .def("begin", [](Recording& self,
                       const nb::tuple& inputs) { self.begin(Borrowed(inputs, "input").views); })
      .def("adopt",
           [](Recording& self, nb::handle fresh) {
             self.adopt(Borrowed(nb::make_tuple(fresh), "out").views.front());
           })
      .def("end", [](Recording& self,
                     const nb::tuple& results) { self.end(Borrowed(results, "result").views); })
      .def("traces", [](const Recording& self, std::int64_t start,
                        std::int64_t size) { return self.traces({start, start + size}); })
      .def("abandon", &Recording::abandon)
      .def("finish", &Recording::finish);
  module.def("whereabouts", whereabouts);
  module.def("is_recording", [] { return Recording::current() != nullptr; });
  module.def("fake_view", [](Tensor& base, const std::vector<std::int64_t>& shape,
                             const std::vector<std::int64_t>& strides, std::int64_t elements) {
    Recording::give_address(base);
    const std::int64_t bytes = elements * size_of(base.dtype);
    const std::int64_t bits = bytes | base.alignment();
    Tensor view =
        Tensor::fake(Extents(shape), base.dtype, Extents(strides), static_cast<int>(bits & -bits));
    view.data = static_cast<std::byte*>(base.data) + bytes;
    return view;
  });
}

}  // namespace

nb::object BoundCall::record(Recording& recorder, const Plan* plan, const Kernel* kernel) {
  const nb::object recording = nb::module_::import_("opkiln._recording");
  nb::list results;
  if (out_.is_valid()) {
    if (PyTuple_Check(out_.ptr()) || PyList_Check(out_.ptr())) {
      results.extend(out_);
    } else {
      results.append(out_);
    }
    recording.attr("note_out")(results);
    // Fakes among them have gained addresses.
    const Borrowed outputs(results, "out");
    std::ranges::copy(outputs.views, call_.outputs.begin());
  } else {
    const Problem problem(call_);
    for (const Tensor& wanted : problem.results()) {
      Tensor& view = call_.outputs.emplace_back();
      if (recorder.runs_calls() && framework_ != nullptr) {
        results.append(allocate(wanted, view));
        recorder.adopt(view);
      } else {
        view = recorder.empty(wanted.shape, wanted.dtype);
        results.append(nb::cast(view, nb::rv_policy::copy));
      }
    }
    results = nb::cast<nb::list>(recording.attr("keep")(results));
  }
  if (recorder.runs_calls()) {
    if (results.size() > 0) out_ = results;
    return plan != nullptr ? run_now(*plan) : run_now();
  }
  {
    const Unlocked unlocked;
    if (plan != nullptr) {
      plan->run(call_);
    } else {
      recorder.add(call_, {.kernel = kernel}, {});
    }
  }
  if (results.size() == 0) return nb::none();
  return results.size() == 1 ? nb::object(results[0]) : nb::tuple(results);
}

void define_programs(nb::module_& module) {
  define_program(module);
  define_recorder(module);
}

}  // namespace opkiln::python
