#include "torch_rules.hpp"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstring>

namespace opkiln::python {
namespace {

template <class Field>
Field field_at(const std::byte* object, std::size_t offset) {
  Field field;
  std::memcpy(static_cast<void*>(&field), object + offset, sizeof field);
  return field;
}

}  // namespace

TorchRules::TorchRules(nb::handle type, nb::object adapter)
    : adapter_(std::move(adapter)),
      forward_ad_(nb::module_::import_("torch.autograd.forward_ad").attr("__dict__")) {
  if (adapter_.attr("is_wrapper")(type).is(Py_True)) {
    wrapper_name_ = nb::str(type.attr("__name__")).c_str();
  }
  const nb::object found = adapter_.attr("shortcuts")(type);
  has_shortcuts_ = !found.is_none();
  if (!has_shortcuts_) return;
  const auto take = [&]<class Field>(const char* name, Field& field) {
    if constexpr (std::is_pointer_v<Field>) {
      field = reinterpret_cast<Field>(PyLong_AsVoidPtr(found.attr(name).ptr()));
    } else {
      field = nb::cast<Field>(found.attr(name));
    }
  };
  take("impl_offset", impl_offset_);
  take("storage_offset", storage_offset_);
  take("data_offset", data_offset_);
  take("size_offset", size_offset_);
  take("intercepting_keys", intercepting_keys_);
  take("is_included", is_included_);
  take("requires_grad", requires_grad_);
  take("is_neg", is_neg_);
  take("is_inference", is_inference_);
  take("bump_version", bump_version_);
  take("describe", describe_);
}

TorchRules::Handle TorchRules::handle_of(nb::handle tensor) const {
  return reinterpret_cast<Handle>(reinterpret_cast<const std::byte*>(tensor.ptr()) + impl_offset_);
}

bool TorchRules::is_intercepted() const {
  return has_shortcuts_ ? std::ranges::any_of(intercepting_keys_, is_included_)
                        : adapter_.attr("is_intercepted")().is(Py_True);
}

void TorchRules::check_flags(nb::handle tensor) const {
  if (!wrapper_name_.empty()) {
    refuse("is a " + wrapper_name_ +
           ", which has its own __torch_dispatch__, expected a tensor with plain memory");
  }
  const bool requires_grad = has_shortcuts_ ? requires_grad_(*handle_of(tensor))
                                            : tensor.attr("requires_grad").is(Py_True);
  if (requires_grad && adapter_.attr("grad_enabled")().is(Py_True)) {
    refuse(
        "requires grad, and opkiln is for inference only. Call it under torch.inference_mode() or "
        "torch.no_grad(), or detach the tensor");
  }
  PyObject* level = PyDict_GetItemWithError(forward_ad_.ptr(), level_name_.ptr());
  if ((level == nullptr || PyLong_AsLong(level) >= 0) &&
      adapter_.attr("has_tangent")(tensor).is(Py_True)) {
    refuse("has a forward-mode tangent, and opkiln has no derivatives. Detach the tensor");
  }
  if (has_shortcuts_ ? is_neg_(handle_of(tensor)) : tensor.attr("is_neg")().is(Py_True)) {
    refuse("is a lazily negated view. Call resolve_neg() on it first");
  }
}

void TorchRules::check_storage(nb::handle tensor, const Tensor& view) const {
  using Span = std::pair<std::intptr_t, std::int64_t>;
  const auto read_directly = [&] {
    const auto* storage = field_at<const std::byte*>(*handle_of(tensor), storage_offset_);
    return Span(field_at<std::intptr_t>(storage, data_offset_),
                field_at<std::int64_t>(storage, size_offset_));
  };
  const auto [start, size] =
      has_shortcuts_ ? read_directly() : nb::cast<Span>(adapter_.attr("storage_span")(tensor));
  const std::int64_t end = view.byte_range().end;
  const std::int64_t reach = reinterpret_cast<std::intptr_t>(view.data) - start + end;
  if (end == 0 || (start != 0 && reach <= size)) return;
  refuse("reaches to byte " + std::to_string(reach) + " of a storage that holds " +
         std::to_string(start != 0 ? size : 0) + ", which was freed or made smaller");
}

void TorchRules::note_write(nb::handle tensor) const {
  if (!has_shortcuts_) {
    adapter_.attr("note_write")(tensor);
  } else if (!is_inference_(handle_of(tensor))) {
    bump_version_(handle_of(tensor));
  }
}

bool TorchRules::describe(nb::handle tensor, DLTensor& described) const try {
  if (describe_ == nullptr) return false;
  describe_(handle_of(tensor), &described);
  return true;
} catch (const std::exception&) {
  return false;  // The exchange API then says why.
}

}  // namespace opkiln::python
