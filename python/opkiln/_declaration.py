"""An op's declared parameters and results."""

from __future__ import annotations

from typing import Any, NamedTuple

from opkiln import _core


class Parameter(NamedTuple):
    name: str
    kind: str
    shape: str  # axis names, as in "rows..., n"
    doc: str
    keyword_only: bool
    required: bool
    default: Any
    mutated: bool
    choices: list[str]  # for text; empty allows any
    takes_integers: bool  # whether it names int64 among its dtypes


class Result(NamedTuple):
    name: str
    shape: str
    doc: str
    only_if: str  # the flag that asks for it


def parameters_of(op: _core.Op) -> list[Parameter]:
    return [Parameter(*fields) for fields in op._parameters()]


def results_of(op: _core.Op) -> list[Result]:
    return [Result(*fields) for fields in op._results()]
