"""The few steps that reading a weight takes, alike on PyTorch tensors and NumPy arrays."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Any

FLOATS = ("float16", "bfloat16", "float32")
E4M3, E8M0 = "float8_e4m3fn", "float8_e8m0fnu"


def library_of(tensor: Any) -> str | None:
    packages = (base.__module__.partition(".")[0] for base in type(tensor).__mro__)
    return next((package for package in packages if package in ("torch", "numpy")), None)


def place_of(tensor: Any) -> str:
    """The library and the device, in words. Tensors that are used together share them."""
    return f"a PyTorch tensor on {tensor.device}" if _is_torch(tensor) else "a NumPy array"


def dtype_of(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def cast(tensor: Any, dtype: str) -> Any:
    return tensor.to(_named(tensor, dtype)) if _is_torch(tensor) else tensor.astype(dtype)


def reinterpret(tensor: Any, dtype: str) -> Any:
    return tensor.view(_named(tensor, dtype))


def contiguous(tensor: Any) -> Any:
    return tensor.contiguous() if _is_torch(tensor) else _named(tensor, "ascontiguousarray")(tensor)


def copy(tensor: Any) -> Any:
    return contiguous(tensor.clone() if _is_torch(tensor) else tensor.copy())


def broadcast(tensor: Any, shape: Sequence[int]) -> Any:
    if _is_torch(tensor):
        return tensor.expand(shape)
    # broadcast_to gives a read-only array, which older NumPy does not export through DLPack.
    strides = _named(tensor, "broadcast_to")(tensor, shape).strides
    return _named(tensor, "lib").stride_tricks.as_strided(tensor, shape, strides)


def beside(like: Any, values: Any, dtype: str) -> Any:
    """`values` in the library and on the device of `like`."""
    place = {"device": like.device} if _is_torch(like) else {}
    return _named(like, "asarray")(values, dtype=_named(like, dtype), **place)


def take(tensor: Any, indices: Any, axis: int = 0) -> Any:
    if not _is_torch(tensor):
        return tensor.take(indices, axis)
    indices = beside(tensor, indices, "int32")
    return _movable(tensor).index_select(axis, indices).view(tensor.dtype)


def along_rows(tensor: Any, columns: Any) -> Any:
    """From each row, the columns that its row of `columns` names. The leading axes broadcast."""
    if _is_torch(tensor):
        return tensor.take_along_dim(columns.long(), -1)
    return _named(tensor, "take_along_axis")(tensor, columns, -1)


def concatenate(tensors: Sequence[Any]) -> Any:
    return _named(tensors[0], "concatenate")(list(map(_movable, tensors))).view(tensors[0].dtype)


def stack(tensors: Sequence[Any], axis: int = 0) -> Any:
    return _named(tensors[0], "stack")(list(map(_movable, tensors)), axis).view(tensors[0].dtype)


def nibbles(packed: Any) -> Any:
    """uint8, with a column for each four bits of a matrix of integers, from the lowest bits up."""
    pairs = reinterpret(contiguous(packed).reshape(-1), "uint8")
    return stack([pairs & 15, pairs >> 4], -1).reshape(len(packed), -1)


def _is_torch(tensor: Any) -> bool:
    return library_of(tensor) == "torch"


def _named(tensor: Any, name: str) -> Any:
    return getattr(importlib.import_module(str(library_of(tensor))), name)


def _movable(tensor: Any) -> Any:
    """PyTorch lacks some copying kernels for float8, so those dtypes move as bytes."""
    return reinterpret(tensor, "uint8") if dtype_of(tensor) in (E4M3, E8M0) else tensor
