"""Ops that a program defines as it runs."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opkiln import _core
from opkiln._definition import (
    KernelOptions,
    Rule,
    Source,
    declaration_fields,
    kernel_fields,
    source_field,
    to_json,
)
from opkiln._op import Op, ops
from opkiln._reference import run_reference

if TYPE_CHECKING:
    from typing_extensions import Unpack


def define(
    signature: str | os.PathLike[str],
    *,
    static: str | Sequence[str] = (),
    source: Source | None = None,
    reference: Callable[..., Any] | None = None,
    derived: Mapping[str, Rule] | None = None,
    flops: Rule | None = None,
    slack: float | None = None,
    workloads: Mapping[str, Mapping[str, int]] | None = None,
    doc: str | None = None,
    formula: Source | None = None,
    tasks: Rule | Sequence[Rule] | None = None,
    team: Rule | None = None,
    state: Rule | None = None,
    **kernel: Unpack[KernelOptions],
) -> Op:
    """Makes an op from a signature, with a formula, a kernel in the tile language or a reference.

    An equal definition gives the same op. A changed one takes the name over.

    Args:
        signature: As in "scale(x: float[rows..., n], by: number = 2) -> (y: x[rows..., n])".
            Or the Path of a .op file, which can hold all that follows but the reference.
        static: The axes that are compiled in. All others are dynamic.
        source: The kernel's text, or the Path of its file.
        reference: Gets the arguments by name, with float64 CPU tensors, and returns the results.
            `check` judges by it, and it runs the op on the CPU.
        derived: A rule for each axis that follows from others, as in {"half": "n / 2"}.
        flops: A rule for the operations of a call, for `profile` and `roofline`.
        slack: The error that `check` allows for cancellation, in steps of a row's usual size.
        workloads: Named sizes of the axes, for `inputs`.
        doc: The start of the op's docstring.
        formula: The text or the Path of one source that gives the reference and the general
            kernels, for the CPU and the GPU.
        tasks, team, state: Rules for the formula's one or two counts of tasks, the GPU threads
            that share a task, and the numbers of scratch that each needs.
        **kernel: `threads`, `grid` and the other options of `Op.add_kernel`.
    """
    if reference is not None and not callable(reference):
        raise _core.ArgumentError(f"reference is {reference!r}, expected a function")
    if source is None and kernel:
        raise _core.ArgumentError(f"{next(iter(kernel))} is given, but there is no source")
    rules = {"tasks": tasks, "team": team, "state": state}
    rules = {name: rule for name, rule in rules.items() if rule is not None}
    if formula is None and rules:
        raise _core.ArgumentError(f"{next(iter(rules))} is given, but there is no formula")
    if isinstance(signature, str) and "(" not in signature and signature.endswith(".op"):
        raise _core.ArgumentError(f"signature is the text {signature!r}. For a file, pass a Path")
    is_file = isinstance(signature, os.PathLike)
    definition = {
        **(declaration_fields(Path(signature)) if is_file else {"signature": signature}),
        "formula": None
        if formula is None
        else {"source": source_field("formula", formula), **rules},
        "static": static,
        "derived": derived,
        "kernel": None if source is None else kernel_fields(source, kernel),
        "flops": flops,
        "slack": slack,
        "workloads": workloads,
        "doc": doc,
    }
    adapted = None if reference is None else partial(run_reference, reference)
    name = _core.define_op(to_json(definition), adapted)
    op = ops()[name]
    if "opkiln.torch" in sys.modules:
        sys.modules["opkiln.torch"].register(op)
    return op
