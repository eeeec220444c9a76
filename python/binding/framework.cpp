#include "framework.hpp"

#include <nanobind/stl/string_view.h>

#include <deque>
#include <string>

namespace opkiln::python {
namespace {

/// Takes ownership of a C API call's result.
nb::object checked(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

std::string name_of(DLDataType dtype) {
  constexpr std::array kinds{"int", "uint", "float", "handle", "bfloat", "complex"};
  if (dtype.code == kDLBool) return "bool" + std::to_string(dtype.bits);
  if (dtype.code < kinds.size()) return kinds[dtype.code] + std::to_string(dtype.bits);
  // DLPack's codes that follow bool's, which older copies of its header lack.
  constexpr std::array narrow_floats{"float8_e3m4",     "float8_e4m3",     "float8_e4m3b11fnuz",
                                     "float8_e4m3fn",   "float8_e4m3fnuz", "float8_e5m2",
                                     "float8_e5m2fnuz", "float8_e8m0fnu",  "float6_e2m3fn",
                                     "float6_e3m2fn",   "float4_e2m1fn"};
  const auto place = static_cast<std::size_t>(dtype.code - kDLBool - 1);
  if (place < narrow_floats.size()) return narrow_floats[place];
  return "number " + std::to_string(dtype.code) + " of DLPack";
}

/// In place, since copying a Tensor about would be much of what a call costs.
void read_view(const DLTensor& source, Tensor& view) {
  const auto dtype = from_dlpack(source.dtype.code, source.dtype.bits, source.dtype.lanes);
  if (!dtype) refuse("has dtype " + name_of(source.dtype) + ", which opkiln does not support");
  const auto rank = static_cast<std::size_t>(source.ndim);
  if (rank > max_rank) {
    refuse("has " + std::to_string(rank) + " axes, past the limit of " + std::to_string(max_rank));
  }
  const DLDeviceType place = source.device.device_type;
  const bool on_gpu = place == kDLCUDA || place == kDLCUDAManaged;
  if (!on_gpu && place != kDLCPU && place != kDLCUDAHost) {
    refuse("is on device type " + std::to_string(place) + " of DLPack, expected cpu or cuda");
  }
  view.data = static_cast<std::byte*>(source.data) + source.byte_offset;
  view.dtype = *dtype;
  view.fake_alignment = 0;
  view.device = on_gpu ? Device::cuda(source.device.device_id) : Device::cpu();
  view.shape.clear();
  view.strides.clear();
  for (std::size_t axis = 0; axis < rank; ++axis) {
    view.shape.push_back(source.shape[axis]);
    if (source.strides != nullptr) view.strides.push_back(source.strides[axis]);
  }
  if (source.strides == nullptr) view.strides = row_major_strides(view.shape);
}

Loan from_capsule(nb::object capsule, Tensor& view) {
  // The capsule is only borrowed from, so it still frees the tensor when it goes.
  if (PyCapsule_IsValid(capsule.ptr(), "dltensor_versioned") != 0) {
    const auto* managed = static_cast<const DLManagedTensorVersioned*>(
        PyCapsule_GetPointer(capsule.ptr(), "dltensor_versioned"));
    if (managed->version.major != DLPACK_MAJOR_VERSION)
      refuse("has a newer major version of DLPack");
    const auto unwritable = DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED;
    read_view(managed->dl_tensor, view);
    return {std::move(capsule), (managed->flags & unwritable) != 0};
  }
  const auto* managed =
      static_cast<const DLManagedTensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"));
  if (managed == nullptr) throw nb::python_error();
  read_view(managed->dl_tensor, view);
  return {std::move(capsule)};
}

const DLPackExchangeAPI* exchange_api_of(nb::handle type) {
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") == 0) return nullptr;
  const auto* api = static_cast<const DLPackExchangeAPI*>(
      PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  const bool usable = api->header.version.major == DLPACK_MAJOR_VERSION &&
                      api->dltensor_from_py_object_no_sync != nullptr;
  return usable ? api : nullptr;
}

}  // namespace

nb::tuple to_tuple(const Extents& extents) {
  auto items =
      nb::steal<nb::tuple>(checked(PyTuple_New(static_cast<Py_ssize_t>(extents.size()))).release());
  for (std::size_t i = 0; i < extents.size(); ++i) {
    PyTuple_SET_ITEM(items.ptr(), i, checked(PyLong_FromLongLong(extents[i])).release().ptr());
  }
  return items;
}

Framework::Framework(nb::handle type, nb::object adapter)
    : type_(nb::borrow(type)),
      adapter_(std::move(adapter)),
      empty_on_current_gpu_(adapter_.attr("empty_on_current_gpu")),
      exchange_(exchange_api_of(type)),
      takes_stream_(exchange_ == nullptr && nb::cast<bool>(adapter_.attr("takes_stream"))) {
  if (nb::cast<bool>(adapter_.attr("is_torch"))) torch_.emplace(type, adapter_);
  if (empty_on_current_gpu_.is_none()) return;
  for (const DType dtype : all_dtypes) dtypes_.append(adapter_.attr("dtype")(to_string(dtype)));
}

const Framework* Framework::of(nb::handle object) {
  // Guarded by the GIL, and never destroyed: the interpreter may be gone by then.
  static auto* const known = new std::deque<Framework>;
  const nb::handle type = object.type();
  for (const Framework& framework : *known) {
    if (framework.type_.is(type)) return &framework;
  }
  if (!nb::hasattr(type, "__dlpack__")) return nullptr;
  nb::object adapter = nb::module_::import_("opkiln._frameworks").attr("adapter_for")(type);
  return &known->emplace_back(Framework(type, std::move(adapter)));
}

Loan Framework::import(nb::handle object, Tensor& view, StreamHandle stream) const {
  if (torch_) torch_->check_flags(object);
  return locate(object, view, stream);
}

Loan Framework::locate(nb::handle object, Tensor& view, StreamHandle stream) const {
  Loan loan = share(object, view, stream);
  if (torch_) torch_->check_storage(object, view);
  return loan;
}

void Framework::refuse_tracing(const char* what) const {
  if (is_intercepted()) nb::module_::import_("opkiln._torch_modes").attr("refuse_tracing")(what);
}

Loan Framework::share(nb::handle object, Tensor& view, StreamHandle stream) const {
  try {
    if (exchange_ == nullptr) {
      return from_capsule(adapter_.attr("export")(object, reinterpret_cast<std::uintptr_t>(stream)),
                          view);
    }
    DLTensor source;
    if (!(torch_ && torch_->describe(object, source)) &&
        exchange_->dltensor_from_py_object_no_sync(object.ptr(), &source) != 0) {
      throw nb::python_error();
    }
    read_view(source, view);
    return {};
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    const std::string cause = nb::str(error.value()).c_str();
    refuse("cannot be shared through DLPack: " + cause.substr(0, cause.find('\n')));
  }
}

StreamHandle Framework::current_stream(Device device) const {
  if (device.backend == Backend::cpu) return nullptr;
  void* stream = nullptr;
  if (exchange_ == nullptr) {
    stream = PyLong_AsVoidPtr(adapter_.attr("current_stream")(device.index).ptr());
    if (PyErr_Occurred() != nullptr) throw nb::python_error();
  } else if (exchange_->current_work_stream(kDLCUDA, device.index, &stream) != 0) {
    throw nb::python_error();
  }
  return stream;
}

// The exchange API has an allocator too, but PyTorch wraps its tensors as foreign memory, which
// cannot be resized and which record_stream() silently ignores.
nb::object Framework::allocate(const Tensor& wanted, nb::handle like, Device device,
                               nb::handle stream, Tensor& view) const {
  const nb::tuple shape = to_tuple(wanted.shape);
  if (device.backend == Backend::cuda && !empty_on_current_gpu_.is_none() && stream.is_none() &&
      device == current_gpu()) {
    nb::object result = empty_on_current_gpu_(shape, to_tuple(row_major_strides(wanted.shape)),
                                              dtypes_[static_cast<std::size_t>(wanted.dtype)]);
    share(result, view);
    // PyTorch can put off a change of device until it is used, unknown to the driver.
    if (view.device == device) return result;
  }
  nb::object result = adapter_.attr("empty")(like, shape, to_string(wanted.dtype), stream);
  share(result, view);
  return result;
}

}  // namespace opkiln::python
