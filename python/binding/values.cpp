#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bound_call.hpp"
#include "interpreter.hpp"
#include "module.hpp"
#include "opkiln/bundle.hpp"
#include "opkiln/harness.hpp"
#include "opkiln/options.hpp"
#include "opkiln/registry.hpp"

namespace opkiln::python {
namespace {

using namespace nb::literals;  // NOLINT(google-build-using-namespace)
using Sizes = std::vector<std::int64_t>;

void define_fake(nb::module_& module) {
  nb::class_<Tensor>(module, "Fake", "A tensor with no memory.")
      .def_prop_ro("shape", [](const Tensor& tensor) { return to_tuple(tensor.shape); })
      .def_prop_ro("strides", [](const Tensor& tensor) { return to_tuple(tensor.strides); })
      .def_prop_ro("dtype", [](const Tensor& tensor) { return to_string(tensor.dtype); })
      .def_prop_ro("align", &Tensor::alignment)
      .def("__repr__", [](const Tensor& tensor) { return to_string(tensor).insert(0, "fake "); });
  module.def(
      "fake",
      [](const Sizes& shape, nb::handle dtype, const std::optional<Sizes>& strides, int align) {
        return Tensor::fake(Extents(shape), dtype_from(dtype), Extents(strides.value_or(Sizes())),
                            align);
      },
      "shape"_a, "dtype"_a, "strides"_a = nb::none(), "align"_a = max_alignment,
      "A tensor with no memory. Strides count elements and default to row-major; `align` is in "
      "bytes.");
}

void define_target(nb::module_& module) {
  nb::class_<Target>(module, "Target",
                     R"(What to compile for: "cpu", "cuda", "cuda:1" or "sm_90".)")
      .def(
          "__init__",
          [](Target* self, std::string_view text) { new (self) Target(parse_target(text)); },
          "text"_a)
      .def_ro("architecture", &Target::architecture)
      .def_ro("sm_count", &Target::sm_count)
      .def_ro("shared_memory_per_block", &Target::shared_memory_per_block)
      .def_prop_ro("supports_pdl", &Target::supports_pdl)
      .def("__str__", [](const Target& target) { return to_string(target); })
      .def("__repr__",
           [](const Target& self) { return nb::str("Target({!r})").format(to_string(self)); })
      .def("__hash__", [](const Target& target) { return target.architecture; })
      .def("__eq__", [](const Target& a, const Target& b) { return a == b; }, nb::is_operator());
  module.def("best_device", [] { return to_string(best_device()); });
}

nb::dict needs_of(const KernelMetadata& metadata) {
  const Op& op = registry().op(metadata.op);
  nb::dict needs;
  for (const OperandNeed& need : metadata.needs) {
    nb::dict entry;
    if (!need.dtypes.empty()) entry["dtypes"] = to_string(need.dtypes);
    entry["contiguous_rows"] = need.contiguous_rows;
    entry["row_alignment"] = need.row_alignment;
    entry["row_multiple"] = need.row_multiple;
    const std::string name = need.slot < op.parameters.size()
                                 ? op.parameters[need.slot].name
                                 : "out" + std::to_string(need.slot - first_result_slot);
    needs[name.c_str()] = entry;
  }
  return needs;
}

void define_kernel(nb::module_& module) {
  nb::class_<Status>(module, "Status", "True, or false with the reason in `error`.")
      .def("__bool__", [](const Status& status) { return static_cast<bool>(status); })
      .def_prop_ro("error", &Status::error)
      .def("__repr__", [](const Status& status) { return status ? "supported" : status.error(); });
  nb::class_<KernelMetadata>(module, "KernelMetadata")
      .def_ro("name", &KernelMetadata::name)
      .def_ro("op", &KernelMetadata::op)
      .def_ro("batch_invariant", &KernelMetadata::batch_invariant)
      .def_prop_ro("targets", [](const KernelMetadata& self) { return to_string(self.targets); })
      .def_prop_ro("needs", needs_of)
      .def_prop_ro("design", [](const KernelMetadata& self) {
        return std::map<std::string, std::int64_t>(self.design.begin(), self.design.end());
      });
  nb::class_<Kernel>(module, "Kernel").def_prop_ro("metadata", &Kernel::metadata);
}

void define_artifact(nb::module_& module) {
  using Path = std::filesystem::path;
  nb::class_<Artifact>(module, "Artifact", "Compiled code with its source and resource report.")
      .def_ro("key", &Artifact::key)
      .def_ro("target", &Artifact::target)
      .def_ro("device_source", &Artifact::device_source)
      .def_ro("module_source", &Artifact::module_source)
      .def_ro("log", &Artifact::log)
      .def_ro("registers", &Artifact::registers)
      .def_ro("spill_bytes", &Artifact::spill_bytes)
      .def_prop_ro(
          "cubin",
          [](const Artifact& self) { return nb::bytes(self.cubin.data(), self.cubin.size()); })
      .def(
          "save", [](const Artifact& self, const Path& path) { self.save(path); }, "path"_a)
      .def_static("load", [](const Path& path) { return Artifact::load(path); }, "path"_a);
}

void define_reports(nb::module_& module) {
  nb::class_<Cost>(module, "Cost")
      .def_ro("flops", &Cost::flops)
      .def_ro("bytes", &Cost::bytes)
      .def("__repr__", [](const Cost& self) {
        return nb::str("Cost(flops={:.0f}, bytes={:.0f})").format(self.flops, self.bytes);
      });
  nb::class_<CheckReport>(module, "CheckReport")
      .def_prop_ro("kernel", [](const CheckReport& self) { return self.kernel->metadata().name; })
      .def_ro("passed", &CheckReport::passed)
      .def_ro("worst", &CheckReport::worst)
      .def_ro("failure", &CheckReport::failure)
      .def("__bool__", [](const CheckReport& self) { return self.passed; })
      .def("__repr__", [](const CheckReport& self) {
        return nb::str("{}: {}, worst error {:.2f} of the tolerance")
            .format(self.kernel->metadata().name, self.passed ? "passed" : self.failure,
                    self.worst);
      });
  nb::class_<ProfileReport>(module, "ProfileReport")
      .def_prop_ro("kernel", [](const ProfileReport& self) { return self.kernel->metadata().name; })
      .def_ro("microseconds", &ProfileReport::microseconds)
      .def_ro("tflops", &ProfileReport::tflops)
      .def_ro("gigabytes_per_second", &ProfileReport::gigabytes_per_second)
      .def_ro("roofline_share", &ProfileReport::roofline_share)
      .def("__repr__", [](const ProfileReport& self) {
        return nb::str("{}: {:.2f} us, {:.1f} TFLOP/s, {:.0f} GB/s, {:.0%} of the roofline")
            .format(self.kernel->metadata().name, self.microseconds, self.tflops,
                    self.gigabytes_per_second, self.roofline_share);
      });
  nb::class_<Stats>(module, "Stats")
      .def_ro("compiles", &Stats::compiles)
      .def_ro("cache_hits", &Stats::cache_hits);
  module.def(
      "load_bundle", [](const std::filesystem::path& path) { load_bundle(path); }, "path"_a,
      nb::call_guard<Unlocked>(),
      "Takes kernels and tuning results from a file that `opkiln bundle` wrote.");
  module.def("stats", stats, "Compiles and cache hits of this process.");
}

void define_options(nb::module_& module) {
  nb::class_<Options>(module, "Options")
      .def_rw("kernels", &Options::kernels)
      .def_rw("batch_invariant", &Options::batch_invariant)
      .def_rw("jit", &Options::jit)
      .def_rw("pdl", &Options::pdl)
      .def_rw("sm_limit", &Options::sm_limit);
  module.def("current_options", current_options, nb::rv_policy::copy);
  module.def("set_options", set_options);
}

}  // namespace

void define_values(nb::module_& module) {
  define_fake(module);
  define_target(module);
  define_kernel(module);
  define_artifact(module);
  define_reports(module);
  define_options(module);
}

}  // namespace opkiln::python
