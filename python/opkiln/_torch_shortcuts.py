"""Short cuts to what DLPack drops of a PyTorch tensor, and to the dispatcher's state.

Asking through Python is half of what a call costs the host. PyTorch's libraries export the
functions, so they are called directly wherever a trial shows that this gives the same answers.
"""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

_SYMBOLS = {
    "is_included": "_ZN3c104impl28tls_is_dispatch_key_includedENS_11DispatchKeyE",
    "requires_grad": "_ZNK3c1010TensorImpl13requires_gradEv",  # takes the TensorImpl
    # These take the address of a pointer to it.
    "is_neg": "_ZN2at6native6is_negERKNS_6TensorE",
    "is_inference": "_ZN2at6native12is_inferenceERKNS_6TensorE",
    "bump_version": "_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE",
}
_DESCRIBE = "_ZN2at17toDLPackNonOwningERKNS_6TensorEP8DLTensor"
# While one of these is on, something sees each operator: a mode, a tracer or a transform.
_INTERCEPTING_KEYS = ("Python", "PreDispatch", "Tracer", "FuncTorchDynamicLayerFrontMode")


class Shortcuts(NamedTuple):
    """Offsets in bytes, and addresses of functions."""

    impl_offset: int  # of the TensorImpl pointer within the Python object
    storage_offset: int  # of the StorageImpl pointer within that
    data_offset: int  # of the memory's address within that
    size_offset: int
    intercepting_keys: list[int]
    describe: int  # 0 in a release that lacks it
    is_included: int
    requires_grad: int
    is_neg: int
    is_inference: int
    bump_version: int


def intercepting_keys(torch: Any) -> list[Any]:
    return [torch._C._parse_dispatch_key(name) for name in _INTERCEPTING_KEYS]


def find_shortcuts(torch: Any) -> Shortcuts | None:
    """None where this release of PyTorch is laid out otherwise."""
    try:
        # The first call may come under any mode, and the samples must be no part of a trace.
        included = torch._C._dispatch_tls_local_include_set()
        for key in intercepting_keys(torch):
            included = included.remove(key)
        with (
            torch._C._ForceDispatchKeyGuard(included, torch._C._dispatch_tls_local_exclude_set()),
            torch._C._DisableTorchDispatch(),
            torch._C.DisableTorchFunction(),
            torch.inference_mode(False),
        ):
            return _try_out(torch)
    except (AttributeError, OSError, RuntimeError, ValueError):
        return None


def _offset_of(value: int, start: int) -> int:
    """Among an object's first words. Raises ValueError if none holds the value."""
    return 8 * list((ctypes.c_size_t * 10).from_address(start)).index(value)


def _address(function: Any) -> int:
    return ctypes.cast(function or 0, ctypes.c_void_p).value or 0


def _try_out(torch: Any) -> Shortcuts | None:
    library = ctypes.CDLL(torch._C.__file__)
    prototype = ctypes.PYFUNCTYPE(ctypes.c_bool, ctypes.c_void_p)
    native = {name: prototype((symbol, library)) for name, symbol in _SYMBOLS.items()}
    plain = torch.empty(12345, device="cpu")
    with torch.inference_mode():
        inference = torch.empty(1, device="cpu")
    samples = [plain, inference, torch._neg_view(plain), plain.detach().requires_grad_()]
    impl = object.__basicsize__
    if not all(
        ctypes.c_void_p.from_address(id(sample) + impl).value == sample._cdata
        and native["requires_grad"](sample._cdata) == sample.requires_grad
        and native["is_neg"](id(sample) + impl) == sample.is_neg()
        and native["is_inference"](id(sample) + impl) == sample.is_inference()
        for sample in samples
    ):
        return None
    storage = plain.untyped_storage()
    return Shortcuts(
        impl_offset=impl,
        storage_offset=_offset_of(storage._cdata, plain._cdata),
        data_offset=_offset_of(storage.data_ptr(), storage._cdata),
        size_offset=_offset_of(storage.nbytes(), storage._cdata),
        intercepting_keys=[int(key) for key in intercepting_keys(torch)],
        describe=_address(getattr(library, _DESCRIBE, None)),
        **{name: _address(function) for name, function in native.items()},
    )
