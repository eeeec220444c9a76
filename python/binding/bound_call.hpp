#pragma once

#include <vector>

#include "framework.hpp"
#include "opkiln/internal/recording.hpp"

namespace opkiln::python {

/// Arguments in either of CPython's two conventions.
struct PythonArguments {
  PythonArguments(nb::handle args, nb::handle kwargs)
      : positional(&PyTuple_GET_ITEM(args.ptr(), 0), PyTuple_GET_SIZE(args.ptr())),
        keywords(kwargs.ptr()) {}
  PythonArguments(PyObject* const* values, std::size_t count, PyObject* names)
      : positional(values, PyVectorcall_NARGS(count)), keywords(names) {}

  /// Calls `visit(name, value)` for each keyword.
  template <class Visit>
  void for_each_keyword(const Visit& visit) const {
    if (keywords != nullptr && PyTuple_Check(keywords)) {
      PyObject* const* values = positional.data() + positional.size();
      for (Py_ssize_t at = 0; at < PyTuple_GET_SIZE(keywords); ++at) {
        visit(PyTuple_GET_ITEM(keywords, at), values[at]);
      }
    } else if (keywords != nullptr) {
      PyObject* name = nullptr;
      PyObject* value = nullptr;
      for (Py_ssize_t at = 0; PyDict_Next(keywords, &at, &name, &value) != 0;) visit(name, value);
    }
  }

  std::span<PyObject* const> positional;
  /// Null, a dict, or a tuple of names whose values follow the positional ones.
  PyObject* keywords;
};

/// Python arguments as a Call. It borrows from them, so they must outlive it.
class BoundCall {
 public:
  /// Thrown at the first tensor of a call that should go through PyTorch's dispatcher instead.
  struct Intercepted : std::exception {};
  enum class MayIntercept : bool { no, yes };

  /// What is left out takes the op's default or, given a plan, the planned setting.
  BoundCall(const Op& op, const PythonArguments& arguments, const Plan* plan = nullptr,
            MayIntercept may_intercept = MayIntercept::no);

  [[nodiscard]] const Call& call() const noexcept { return call_; }
  /// The one that was named, or else the framework's current one.
  [[nodiscard]] StreamHandle stream() const;
  /// The stream, and the workspace that was named, if any, which must be on `device`.
  [[nodiscard]] RunOptions workspace_options(Device device) const;

  /// Allocates what the caller did not give, runs, and returns the results.
  nb::object run(const Plan& plan) {
    Recording* recorder = Recording::current();
    if (recorder != nullptr) return record(*recorder, &plan);
    if (framework_ != nullptr) framework_->refuse_tracing("a plan or a kernel");
    return run_now(plan);
  }
  nb::object run() {
    Recording* recorder = Recording::current();
    return recorder == nullptr ? run_now() : record(*recorder);
  }
  /// As `run`, inside a recording. One of fakes runs nothing, and may name a kernel without a plan.
  nb::object record(Recording& recorder, const Plan* plan = nullptr,
                    const Kernel* kernel = nullptr);

 private:
  nb::object run_now(const Plan& plan);
  nb::object run_now();
  void bind_keyword(std::string_view name, nb::handle value, std::size_t positional);
  void bind_stream(nb::handle value);
  void bind_parameter(Slot slot, nb::handle value);
  void bind_operands(nb::handle mapping);
  void bind_outputs(nb::handle out);
  void bind_input(Slot slot, ParameterKind kind, nb::handle value);
  [[nodiscard]] Argument setting_from(Slot slot, ParameterKind kind, nb::handle value) const;
  /// False for an object that is no tensor.
  bool read_tensor(Slot slot, nb::handle value, bool written, Tensor& tensor);
  [[noreturn]] void refuse_type(Slot slot, nb::handle value, const char* expected) const;
  [[nodiscard]] std::string name_of(Slot slot) const;
  void require_memory() const;
  nb::object allocate(const Tensor& wanted, Tensor& view) const;
  nb::object allocate_results(const Plan& plan);
  nb::object allocate_results(std::span<const Tensor> wanted);

  static constexpr Slot workspace_slot = slot_count;

  struct Written {
    const Framework* framework;
    PyObject* object;
  };

  Call call_;
  PythonArguments arguments_;
  MayIntercept may_intercept_;
  InlineVector<Written, slot_count + 1> written_;
  const Framework* framework_ = nullptr;  ///< Of the first real tensor, which results take after.
  nb::handle first_object_;
  Device device_;
  nb::handle out_;
  nb::object stream_ = nb::none();
  std::optional<Tensor> workspace_;
  std::vector<nb::object> owners_;
};

/// From a name, a torch.dtype or a NumPy dtype.
DType dtype_from(nb::handle value);

}  // namespace opkiln::python
