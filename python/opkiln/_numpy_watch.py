"""Refuses to give a recorded array's values to Python, where they would stay as they are now."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy

from opkiln._core import is_recording
from opkiln._recording import refusal

_READERS = (
    *("item", "tolist", "tobytes", "nonzero", "argmax", "argmin", "searchsorted", "dot"),
    *("__bool__", "__int__", "__index__", "__float__", "__complex__"),
    "__array_wrap__",  # Every ufunc ends in it.
)


class Watched(numpy.ndarray):  # type: ignore[misc]
    def __getitem__(self, index: Any) -> Any:
        result = super().__getitem__(index)
        if is_recording() and not isinstance(result, numpy.ndarray):
            raise refusal("NumPy reads an element")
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
