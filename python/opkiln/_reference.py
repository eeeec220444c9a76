"""Calling a user's reference on the float64 copies that the library lends."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

from opkiln._core import ArgumentError
from opkiln._frameworks import Torch, installed_adapter


class _Lent(NamedTuple):
    memory: bytearray
    shape: tuple[int, ...]
    dtype: str
    written: bool


def _view(library: Any, lent: _Lent) -> Any:
    if not lent.memory:
        return library.zeros(lent.shape, dtype=library.float64)
    return library.frombuffer(lent.memory, dtype=library.float64).reshape(lent.shape)


def run_reference(
    reference: Callable[..., Any], op: str, arguments: dict[str, Any], results: dict[str, Any]
) -> None:
    """Leaves the results, and the changes to `mut` tensors, in the lent memory."""
    adapter = installed_adapter()
    library = adapter.torch if isinstance(adapter, Torch) else adapter.numpy
    tensors = {name: _Lent(*each) for name, each in arguments.items() if isinstance(each, tuple)}
    # The caller may have made a GPU the default device.
    with library.device("cpu") if isinstance(adapter, Torch) else nullcontext():
        given = dict(arguments)
        for name, lent in tensors.items():
            whole = library.bool if lent.dtype == "bool" else library.int64
            dtype = library.float64 if "float" in lent.dtype else whole
            given[name] = library.asarray(_view(library, lent), dtype=dtype)
        returned = reference(**given)

        for name, lent in tensors.items():
            if lent.written and "float" not in lent.dtype:
                _view(library, lent)[...] = given[name]
        if not results:
            return
        answers = returned if isinstance(returned, tuple | list) else (returned,)
        count = 0 if returned is None else len(answers)
        if count != len(results):
            message = f"[{op}] the reference returned {count} results, expected {len(results)}"
            raise ArgumentError(message)
        for (name, fields), answer in zip(results.items(), answers, strict=True):
            lent = _Lent(*fields)
            if isinstance(adapter, Torch):
                values = library.as_tensor(answer, dtype=library.float64).detach()
            else:
                values = library.asarray(answer, dtype=library.float64)
            if tuple(values.shape) != lent.shape:
                raise ArgumentError(
                    f"[{op}] the reference gave {name} the shape {list(values.shape)}, "
                    f"expected {list(lent.shape)}"
                )
            _view(library, lent)[...] = values
