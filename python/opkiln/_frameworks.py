"""What differs between tensor libraries. None is imported until one of its tensors arrives."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from opkiln._core import ArgumentError, Fake
from opkiln._torch_shortcuts import Shortcuts, find_shortcuts, intercepting_keys

Shape = tuple[int, ...]

_CUDA_DEVICE_TYPES = (2, 13)  # Of DLPack: device memory, and managed memory.
_LEGACY_STREAM = 1  # DLPack forbids 0 as ambiguous.


def _has_torch() -> bool:
    return "torch" in sys.modules


# What `torch.compiler.assume_constant_result` does. Dynamo would otherwise walk through
# sys.modules, and fail whenever an import adds to it meanwhile.
_has_torch._dynamo_marked_constant = True  # type: ignore[attr-defined]


def is_dynamo_tracing() -> bool:
    if not _has_torch():
        return False
    import torch

    return bool(torch.compiler.is_dynamo_compiling())


class Adapter:
    """Any library that speaks DLPack. Its results need `out=`, and use the default stream."""

    is_torch = False
    takes_stream = True  # Whether `export` needs the stream that will use the tensor.
    # A quicker `empty`, of (shape, strides, dtype), where the library has one.
    empty_on_current_gpu: Callable[[Shape, Shape, Any], Any] | None = None

    def export(self, tensor: Any, stream: int) -> Any:
        """The library makes `stream` wait for the work that it has queued on the tensor."""
        place = getattr(tensor, "__dlpack_device__", None) if self.takes_stream else None
        on_gpu = place is not None and place()[0] in _CUDA_DEVICE_TYPES
        request = {"stream": stream or _LEGACY_STREAM} if on_gpu else {}
        try:
            return tensor.__dlpack__(**request, max_version=(1, 0))
        except TypeError:
            return tensor.__dlpack__(**request)

    def current_stream(self, device_index: int) -> int:
        return 0

    def empty(self, like: Any, shape: Shape, dtype: str, stream: int | None) -> Any:
        raise ArgumentError(f"opkiln cannot allocate a {type(like).__name__}: pass out=")

    def view(self, base: Any, offset: int, layout: Fake) -> Any:
        """The tensor with this layout that starts `offset` bytes after `base` does."""
        raise ArgumentError(f"opkiln cannot make a view of a {type(base).__name__}")


class NumPy(Adapter):
    takes_stream = False

    def __init__(self) -> None:
        self.numpy = importlib.import_module("numpy")

    def empty(self, like: Any, shape: Shape, dtype: str, stream: int | None) -> Any:
        if dtype.startswith(("bfloat", "float8")):
            raise ArgumentError(f"NumPy has no {dtype}: use PyTorch, or another dtype")
        return self.numpy.empty(shape, dtype)

    def view(self, base: Any, offset: int, layout: Fake) -> Any:
        strided = self.numpy.lib.stride_tricks.as_strided
        first_byte = strided(base, (1,), (base.itemsize,)).view("uint8")
        size = self.numpy.dtype(layout.dtype).itemsize
        first = strided(first_byte, (2, size), (offset, 1))[1].view(layout.dtype)
        return strided(first, layout.shape, [step * size for step in layout.strides])

    def materialize(self, fake: Fake, device: str) -> Any:
        if device != "cpu":
            raise ArgumentError(f"device is {device}, but tensors there need PyTorch")
        reach = sum((size - 1) * step for size, step in zip(fake.shape, fake.strides, strict=True))
        memory = self.empty(None, (max(reach, 0) + 1,), fake.dtype, None)
        strides = [step * memory.itemsize for step in fake.strides]
        return self.numpy.lib.stride_tricks.as_strided(memory, fake.shape, strides)


class CuPy(Adapter):
    takes_stream = False

    def __init__(self) -> None:
        self.cupy = importlib.import_module("cupy")

    def export(self, tensor: Any, stream: int) -> Any:
        with tensor.device:
            return tensor.__dlpack__(stream=-1)

    def current_stream(self, device_index: int) -> int:
        return int(self.cupy.cuda.get_current_stream(device_index).ptr)

    def empty(self, like: Any, shape: Shape, dtype: str, stream: int | None) -> Any:
        with like.device:
            if stream is None:
                return self.cupy.empty(shape, dtype)
            with self.cupy.cuda.ExternalStream(stream):
                return self.cupy.empty(shape, dtype)

    def view(self, base: Any, offset: int, layout: Fake) -> Any:
        strides = [step * self.cupy.dtype(layout.dtype).itemsize for step in layout.strides]
        return self.cupy.ndarray(layout.shape, layout.dtype, base.data + offset, strides)


class Torch(Adapter):
    is_torch = True
    takes_stream = False

    def __init__(self) -> None:
        self.torch = importlib.import_module("torch")
        # Inductor's allocator skips the dispatcher, which is half the cost of torch.empty.
        with suppress(AttributeError):
            self.dtype("float8_e8m0fnu")  # It is used with a table of every dtype: PyTorch 2.7 on.
            self.empty_on_current_gpu = self.torch._C._dynamo.guards._empty_strided_cuda
        self.grad_enabled = self.torch.is_grad_enabled

    def is_wrapper(self, tensor_type: type) -> bool:
        """As DTensor and FakeTensor are: the pointer that DLPack gives does not hold its values."""
        subclasses = set(tensor_type.__mro__) - set(self.torch.Tensor.__mro__)
        return any("__torch_dispatch__" in vars(subclass) for subclass in subclasses)

    def shortcuts(self, tensor_type: type) -> Shortcuts | None:
        # Another subclass may answer differently, through __torch_function__.
        plain = tensor_type in (self.torch.Tensor, self.torch.nn.Parameter)
        return find_shortcuts(self.torch) if plain else None

    def is_intercepted(self) -> bool:
        is_included = self.torch._C._dispatch_tls_is_dispatch_key_included
        return any(map(is_included, intercepting_keys(self.torch)))

    def has_tangent(self, tensor: Any) -> bool:
        return self.torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None

    def storage_span(self, tensor: Any) -> tuple[int, int]:
        storage = tensor.untyped_storage()
        return storage.data_ptr(), storage.nbytes()

    def note_write(self, tensor: Any) -> None:
        self.torch.autograd.graph.increment_version(tensor)

    def dtype(self, name: str) -> Any:
        return getattr(self.torch, name)

    def export(self, tensor: Any, stream: int) -> Any:
        return self.torch.utils.dlpack.to_dlpack(tensor.detach())

    def current_stream(self, device_index: int) -> int:
        return int(self.torch.cuda.current_stream(device_index).cuda_stream)

    def empty(self, like: Any, shape: Shape, dtype: str, stream: int | None) -> Any:
        if stream is None or not like.is_cuda:
            return like.new_empty(shape, dtype=self.dtype(dtype))
        # The allocator reuses memory in the order of the stream that it was allocated on.
        cuda = self.torch.cuda
        owner = (
            cuda.ExternalStream(stream, like.device) if stream else cuda.default_stream(like.device)
        )
        with cuda.stream(owner):
            return self.empty(like, shape, dtype, None)

    def view(self, base: Any, offset: int, layout: Fake) -> Any:
        result = base.new_empty(0, dtype=self.dtype(layout.dtype))
        start = (base.storage_offset() * base.element_size() + offset) // result.element_size()
        return result.set_(base.untyped_storage(), start, layout.shape, layout.strides)

    def materialize(self, fake: Fake, device: str) -> Any:
        dtype = self.dtype(fake.dtype)
        return self.torch.empty_strided(fake.shape, fake.strides, dtype=dtype, device=device)


def adapter_for(tensor_type: type) -> Adapter:
    known: dict[str, type[Adapter]] = {"torch": Torch, "numpy": NumPy, "cupy": CuPy}
    packages = (base.__module__.partition(".")[0] for base in tensor_type.__mro__)
    return next((known[package] for package in packages if package in known), Adapter)()


def installed_adapter() -> Torch | NumPy:
    return Torch() if importlib.util.find_spec("torch") else NumPy()


def stream_handle(stream: Any) -> int:
    """From a handle, or from a stream object of PyTorch, CuPy or cuda.core."""
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if type(handle) is not int or not 0 <= handle < 2**64:
        raise ArgumentError(f"stream is {stream!r}, expected a CUDA stream or its handle")
    return handle
