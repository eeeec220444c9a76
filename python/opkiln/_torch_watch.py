"""Refuses the PyTorch work inside a recording, which a program would leave out."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from opkiln._core import ArgumentError, is_recording
from opkiln._recording import refusal

_ALLOCATIONS = {
    "empty",
    "empty_like",
    "empty_permuted",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
}
# These look at no element.
_QUERIES = ("sym_", "is_contiguous", "is_same_size", "is_pinned", "record_stream", "size", "stride")

_READERS = {"tolist", "numpy", "__array__", "__dlpack__", "__reduce_ex__"}
# These read the places to cut at, where those are a tensor.
_CUTTERS = {"narrow", "tensor_split"}
# These read the tensors in a list.
_MAKERS = {"as_tensor", "asarray", "new_tensor", "tensor"}


def _storages(value: Any) -> set[int]:
    if isinstance(value, tuple | list):
        return {address for item in value for address in _storages(item)}
    return {value.untyped_storage().data_ptr()} if isinstance(value, torch.Tensor) else set()


class OperatorWatch(TorchDispatchMode):  # type: ignore[misc]
    """Lets views, `empty` and opkiln's own ops through. `adopt` gets each empty tensor."""

    def __init__(self, adopt: Callable[[Any], None]) -> None:
        super().__init__()
        self._adopt = adopt

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise PyTorch imports its compiler, which takes seconds.

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        passes = func.namespace in ("opkiln", "prim", "profiler") or name.startswith(_QUERIES)
        if passes or not is_recording():
            return func(*args, **kwargs)
        if func._schema.is_mutable and torch.Tag.inplace_view not in func.tags:
            raise refusal(f"PyTorch's {func} writes to a tensor")
        result = func(*args, **kwargs)
        if name in _ALLOCATIONS:
            # No op can take a tensor that the recorder refuses.
            with suppress(ArgumentError):
                self._adopt(result)
        # Only the memory tells whether `reshape` or `contiguous` gave a view.
        elif not _storages(result) or not _storages(result) <= _storages(args):
            raise refusal(f"PyTorch's {func} computes, copies or reads values")
        return result


class ReadWatch(TorchFunctionMode):  # type: ignore[misc]
    """Refuses what reads the memory that `traces(start, size)` without asking the dispatcher."""

    def __init__(self, traces: Callable[[int, int], bool]) -> None:
        super().__init__()
        self._traces = traces

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "").partition(".")[0]
        if (name in _READERS or name in _CUTTERS or name in _MAKERS) and is_recording():
            read = [*args, *(value for key, value in kwargs.items() if key != "input")]
            if name in _CUTTERS and args:
                read = read[1:]
            elif name in _MAKERS:
                read = tree_leaves([each for each in read if not isinstance(each, torch.Tensor)])
            storages = (x.untyped_storage() for x in read if isinstance(x, torch.Tensor))
            if any(self._traces(each.data_ptr(), each.nbytes()) for each in storages):
                raise refusal(f"PyTorch's {name} reads values")
        return func(*args, **kwargs)
