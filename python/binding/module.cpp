#include "module.hpp"

#include <nanobind/stl/string.h>

#include <cstring>

#include "interpreter.hpp"
#include "opkiln/doctor.hpp"
#include "opkiln/error.hpp"
#include "opkiln/rope.hpp"

namespace nb = nanobind;

namespace opkiln::python {
namespace {

PyObject* argument_error = nullptr;
PyObject* runtime_error = nullptr;
PyObject* performance_warning = nullptr;

void raise(const Error& error) {
  const bool bad_argument =
      error.code() == ErrorCode::invalid_argument || error.code() == ErrorCode::unsupported;
  // A message may quote a path or a compiler's log, which need not be UTF-8.
  const nb::object message = nb::steal(PyUnicode_DecodeUTF8(
      error.what(), static_cast<Py_ssize_t>(std::strlen(error.what())), "backslashreplace"));
  PyErr_SetObject(bad_argument ? argument_error : runtime_error, message.ptr());
}

void define_errors(nb::module_& module) {
  argument_error = PyErr_NewExceptionWithDoc("opkiln.ArgumentError",
                                             "A call that its op, kernel or plan refuses.",
                                             PyExc_ValueError, nullptr);
  runtime_error = PyErr_NewExceptionWithDoc("opkiln.Error", "A failure other than a bad argument.",
                                            PyExc_RuntimeError, nullptr);
  module.attr("ArgumentError") = nb::handle(argument_error);
  module.attr("Error") = nb::handle(runtime_error);
  nb::register_exception_translator([](const std::exception_ptr& exception, void* /*payload*/) {
    try {
      std::rethrow_exception(exception);
    } catch (const Error& error) {
      raise(error);
    }
  });
}

void define_warnings(nb::module_& module) {
  performance_warning = PyErr_NewExceptionWithDoc(
      "opkiln.PerformanceWarning", "A call that is right, but far slower than it could be.",
      PyExc_RuntimeWarning, nullptr);
  module.attr("PerformanceWarning") = nb::handle(performance_warning);
  set_warning_handler([](const std::string& message) {
    if (!nb::is_alive()) return;
    const nb::gil_scoped_acquire locked;
    if (PyErr_WarnEx(performance_warning, message.c_str(), 1) != 0) throw nb::python_error();
  });
}

/// What `make` returns without the GIL, in memory that a tensor of any library can take over.
nb::bytearray bytes_of(const auto& make) {
  const auto values = [&] {
    const Unlocked unlocked;
    return make();
  }();
  return nb::bytearray(values.data(), values.size() * sizeof(values[0]));
}

nb::bytearray rope_table_bytes(std::int64_t positions, std::int64_t width, double base,
                               const std::string& scaling) {
  return bytes_of([&] { return rope_table(positions, width, base, parse_rope_scaling(scaling)); });
}

/// With its width.
nb::tuple model_rope_table(std::int64_t positions, const std::string& json,
                           const std::string& layer_type) {
  const RopeConfig config = parse_rope_config(json, layer_type);
  return nb::make_tuple(bytes_of([&] { return rope_table(positions, config); }), config.width);
}

nb::bytearray model_pair_axes(const std::string& json, const std::string& layer_type) {
  return bytes_of([&] { return rope_pair_axes(json, layer_type); });
}

}  // namespace

void raise_current_exception() noexcept {
  try {
    throw;
  } catch (const Error& error) {
    raise(error);
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(runtime_error, error.what());
  }
}

}  // namespace opkiln::python

NB_MODULE(_core, module) {  // NOLINT(performance-unnecessary-value-param)
  // The ops and the framework adapters stay until the process ends.
  nb::set_leak_warnings(false);
  opkiln::python::define_errors(module);
  opkiln::python::define_warnings(module);
  opkiln::python::await_calls_at_exit();
  opkiln::python::define_values(module);
  opkiln::python::define_definitions(module);
  opkiln::python::define_calls(module);
  opkiln::python::define_programs(module);
  module.attr("version") = opkiln::version();
  module.def("add_nvrtc_folder", opkiln::add_nvrtc_folder);
  module.def("rope_table_bytes", opkiln::python::rope_table_bytes);
  module.def("model_rope_table", opkiln::python::model_rope_table);
  module.def("model_pair_axes", opkiln::python::model_pair_axes);
}
