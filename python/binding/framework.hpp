// Tensors of other libraries, through DLPack. What differs between them lives in _frameworks.py.
#pragma once

#include <dlpack/dlpack.h>
#include <nanobind/nanobind.h>

#include <optional>

#include "opkiln/call.hpp"
#include "opkiln/device.hpp"
#include "torch_rules.hpp"

namespace opkiln::python {

/// The terms on which a library lends a tensor's memory.
struct Loan {
  nb::object owner;  ///< The capsule that keeps the memory, if the object itself does not.
  bool read_only = false;
};

class Framework {
 public:
  /// Null for an object that is no tensor.
  static const Framework* of(nb::handle object);

  /// Throws Error with a reason that completes a sentence about the argument. `stream` is the one
  /// that will use the tensor, where the library `takes_stream`.
  [[nodiscard]] Loan import(nb::handle object, Tensor& view, StreamHandle stream = nullptr) const;
  /// The same for a tensor that was imported before, when only its memory matters.
  [[nodiscard]] Loan locate(nb::handle object, Tensor& view, StreamHandle stream = nullptr) const;
  [[nodiscard]] bool takes_stream() const noexcept { return takes_stream_; }
  /// Whether a call should go through PyTorch's dispatcher.
  [[nodiscard]] bool is_intercepted() const { return torch_ && torch_->is_intercepted(); }
  /// For `what`, which cannot go there.
  void refuse_tracing(const char* what) const;
  void note_write(nb::handle object) const {
    if (torch_) torch_->note_write(object);
  }
  [[nodiscard]] StreamHandle current_stream(Device device) const;
  /// A contiguous tensor beside `like`, which is on `device`, and its view. `stream` is the handle
  /// that the caller named, or None.
  [[nodiscard]] nb::object allocate(const Tensor& wanted, nb::handle like, Device device,
                                    nb::handle stream, Tensor& view) const;

 private:
  Framework(nb::handle type, nb::object adapter);
  Loan share(nb::handle object, Tensor& view, StreamHandle stream = nullptr) const;

  nb::object type_;
  nb::object adapter_;
  nb::object empty_on_current_gpu_;
  nb::list dtypes_;  ///< The framework's own, by DType.
  const DLPackExchangeAPI* exchange_ = nullptr;
  bool takes_stream_;
  std::optional<TorchRules> torch_;
};

nb::tuple to_tuple(const Extents& extents);

}  // namespace opkiln::python
