#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <memory>

#include "framework.hpp"
#include "module.hpp"
#include "opkiln/definition.hpp"
#include "opkiln/error.hpp"

namespace opkiln::python {
namespace {

/// For the library to keep: any thread may let go of it, even after the interpreter has ended.
std::shared_ptr<PyObject> shared(nb::object object) {
  return {object.release().ptr(), [](PyObject* held) {
            if (!nb::is_alive()) return;
            const nb::gil_scoped_acquire locked;
            Py_DECREF(held);
          }};
}

nb::object setting_object(const Argument& argument) {
  if (const auto* number = std::get_if<double>(&argument)) return nb::cast(*number);
  if (const auto* integer = std::get_if<std::int64_t>(&argument)) return nb::cast(*integer);
  if (const auto* flag = std::get_if<bool>(&argument)) return nb::cast(*flag);
  if (const auto* text = std::get_if<std::string_view>(&argument)) return nb::cast(*text);
  if (const auto* dtype = std::get_if<DType>(&argument)) return nb::cast(to_string(*dtype));
  if (const auto* list = std::get_if<Integers>(&argument)) return nb::list(to_tuple(*list));
  return nb::none();
}

/// Calls `function(arguments, results)`, in which a tensor is (float64 bytes, shape, dtype, whether
/// it is written). The function writes into those bytes.
void call_reference(nb::handle function, ExactCall& exact) {
  if (!nb::is_alive()) throw Error(ErrorCode::unavailable, "the reference's interpreter has ended");
  const nb::gil_scoped_acquire locked;
  const Call& call = exact.call();
  const Op& op = *call.op;
  std::vector<std::pair<Slot, nb::bytearray>> written;
  const auto lend = [&](Slot slot, bool is_written) -> nb::object {
    ExactTensor& tensor = exact.tensor_at(slot);
    const nb::bytearray bytes(tensor.values.data(), tensor.values.size() * sizeof(double));
    tensor.values = std::vector<double>();
    if (is_written) written.emplace_back(slot, bytes);
    return nb::make_tuple(bytes, to_tuple(tensor.shape), to_string(tensor.dtype), is_written);
  };
  nb::dict arguments;
  for (Slot slot = 0; slot < op.parameters.size(); ++slot) {
    const Parameter& parameter = op.parameters[slot];
    arguments[parameter.name.c_str()] = call.find_tensor(slot) != nullptr
                                            ? lend(slot, parameter.mutated)
                                            : setting_object(call.inputs[slot]);
  }
  nb::dict results;
  for (const Result& result : op.results) {
    if (!result.only_if.empty() && !call.get<bool>(op.slot_of(result.only_if))) continue;
    const Slot slot = result_slot(results.size());
    results[result.name.c_str()] = lend(slot, true);
  }
  function(op.name, arguments, results);
  for (const auto& [slot, bytes] : written) {
    std::vector<double>& values = exact.tensor_at(slot).values;
    values.resize(bytes.size() / sizeof(double));
    if (!values.empty()) std::memcpy(values.data(), bytes.data(), values.size() * sizeof(double));
  }
}

}  // namespace

void define_definitions(nb::module_& module) {
  module.def(
      "define_op",
      [](std::string_view json, nb::object reference) {
        OpDefinition definition = parse_op_definition(json);
        if (!reference.is_none()) {
          definition.reference = [function = shared(std::move(reference))](ExactCall& call) {
            call_reference(function.get(), call);
          };
        }
        return define_op(definition).name;
      },
      nb::arg("json"), nb::arg("reference").none());
  module.def("sources_named_by", [](std::string name, std::string text) {
    return sources_named_by({std::move(name), std::move(text)});
  });
  module.def("read_source", [](const nb::bytes& path) {
    const std::string text = read_source({path.c_str(), path.size()}).text;
    return nb::bytes(text.data(), text.size());
  });
}

}  // namespace opkiln::python
