"""Refuses to give a recorded array's values to Python, where they would stay as they are now."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy

from opkiln._core import is_recording
from opkiln._recording import refusal

_READERS = (
    *("item", "tolist", "tobytes", "nonzero", "argmax", "argmin", "searchsorted", "dot", "take"),
    *("__bool__", "__int__", "__index__", "__float__", "__complex__"),
)
# These look at no element.
_QUERIES = {"empty_like", "shape", "ndim", "size", "may_share_memory", "shares_memory"}


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    return value.view(numpy.ndarray) if isinstance(value, Watched) else value


class Watched(numpy.ndarray):  # type: ignore[misc]
    def __getitem__(self, index: Any) -> Any:
        result = super().__getitem__(index)
        if is_recording() and not isinstance(result, numpy.ndarray):
            raise refusal("NumPy reads an element")
        return result

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if is_recording():
            raise refusal("NumPy computes or reads values")
        return getattr(ufunc, method)(*_plain(inputs), **{k: _plain(x) for k, x in kwargs.items()})

    def __array_function__(self, function: Any, *rest: Any) -> Any:
        result = super().__array_function__(function, *rest)
        if is_recording() and function.__name__ not in _QUERIES:
            for part in result if isinstance(result, list | tuple) else [result]:
                is_view = isinstance(part, numpy.ndarray) and not part.flags.owndata
                if not is_view or (part.size > 0 and not numpy.may_share_memory(part, self)):
                    raise refusal(f"NumPy's {function.__name__} computes or reads values")
        return result


def _refusing(name: str) -> Callable[..., Any]:
    def read(self: Watched, *args: Any, **kwargs: Any) -> Any:
        if is_recording():
            raise refusal("NumPy computes or reads values")
        return getattr(numpy.ndarray, name)(self, *args, **kwargs)

    return read


for _name in _READERS:
    setattr(Watched, _name, _refusing(_name))


def watch(tensor: Any) -> Any:
    return tensor.view(Watched) if type(tensor) is numpy.ndarray else tensor
