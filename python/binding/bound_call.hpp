#pragma once

#include <vector>

#include "framework.hpp"
#include "opkiln/plan.hpp"

namespace opkiln::python {

/// Python arguments as a Call. It borrows from `args` and `kwargs`, which must outlive it.
class BoundCall {
 public:
  /// What is left out takes the op's default or, given a plan, the planned setting.
  BoundCall(const Op& op, nb::handle args, nb::handle kwargs, const Plan* plan = nullptr);

  [[nodiscard]] const Call& call() const noexcept { return call_; }
  /// The one that was named, or else the framework's current one.
  [[nodiscard]] StreamHandle stream() const;
  /// The stream, and the workspace that was named, if any, which must be on `device`.
  [[nodiscard]] RunOptions workspace_options(Device device) const;

  /// Allocates what the caller did not give, runs, and returns the results.
  nb::object run(const Plan& plan);
  nb::object run();

 private:
  void bind_keyword(std::string_view name, nb::handle value, std::size_t positional);
  void bind_parameter(Slot slot, nb::handle value);
  void bind_operands(nb::handle mapping);
  void bind_outputs(nb::handle out);
  Argument convert(Slot slot, ParameterKind kind, nb::handle value);
  /// Nothing for an object that is no tensor.
  std::optional<Tensor> tensor_from(Slot slot, nb::handle value, bool written);
  [[noreturn]] void refuse_type(Slot slot, nb::handle value, const char* expected) const;
  [[nodiscard]] std::string name_of(Slot slot) const;
  void require_memory() const;
  nb::object allocate(const Tensor& wanted, Tensor& view) const;
  nb::object allocate_results(const Plan& plan);

  static constexpr Slot workspace_slot = slot_count;

  Call call_;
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
