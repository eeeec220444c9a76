// What DLPack leaves out of a PyTorch tensor: autograd, tracers, lazy views and its storage's size.
#pragma once

#include <dlpack/dlpack.h>
#include <nanobind/nanobind.h>

#include <cstdint>
#include <string>
#include <vector>

#include "opkiln/error.hpp"
#include "opkiln/tensor.hpp"

namespace opkiln::python {

namespace nb = nanobind;

[[noreturn]] inline void refuse(const std::string& reason) {
  throw Error(ErrorCode::invalid_argument, reason);
}

/// For one type of tensor. Each question takes the short cut of _torch_shortcuts.py where there is
/// one, and otherwise goes to the adapter. A refusal is an Error with a reason that completes a
/// sentence about the argument.
class TorchRules {
 public:
  TorchRules(nb::handle type, nb::object adapter);

  /// Whether a dispatch mode, a tracer or a transform would miss a call that skips the dispatcher.
  [[nodiscard]] bool is_intercepted() const;
  /// Refuses a tensor whose memory does not hold its values, or whose derivatives would be lost.
  void check_flags(nb::handle tensor) const;
  void check_storage(nb::handle tensor, const Tensor& view) const;
  /// So that autograd refuses a gradient that needs the earlier values.
  void note_write(nb::handle tensor) const;
  /// False if the exchange API has to do it.
  bool describe(nb::handle tensor, DLTensor& described) const;

 private:
  /// As PyTorch's C++ takes a tensor: the address of the pointer to its TensorImpl.
  using Handle = const std::byte* const*;

  [[nodiscard]] Handle handle_of(nb::handle tensor) const;

  nb::object adapter_;
  nb::object forward_ad_;  ///< The module's variables.
  /// Interned, so that the look-up for each tensor compares no characters.
  nb::object level_name_ = nb::steal(PyUnicode_InternFromString("_current_level"));
  std::string wrapper_name_;  ///< Empty for a type with plain memory.

  bool has_shortcuts_ = false;
  std::size_t impl_offset_ = 0;
  std::size_t storage_offset_ = 0;
  std::size_t data_offset_ = 0;
  std::size_t size_offset_ = 0;
  std::vector<std::uint16_t> intercepting_keys_;
  bool (*is_included_)(std::uint16_t) = nullptr;
  bool (*requires_grad_)(const std::byte*) = nullptr;
  bool (*is_neg_)(Handle) = nullptr;
  bool (*is_inference_)(Handle) = nullptr;
  void (*bump_version_)(Handle) = nullptr;
  void (*describe_)(Handle, DLTensor*) = nullptr;
};

}  // namespace opkiln::python
