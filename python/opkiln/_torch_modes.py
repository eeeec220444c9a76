"""Calls made while a dispatch mode, a tracer or a transform is watching PyTorch's operators."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from opkiln._core import ArgumentError
from opkiln._op import Op
from opkiln.torch import OPERATORS


def refuse_tracing(what: str) -> None:
    """A mode that only observes may miss a call, but a graph without it would be wrong."""
    if torch.jit.is_tracing():
        raise ArgumentError(
            "torch.jit.trace cannot follow opkiln. Use torch.compile or torch.export"
        )
    if torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch) or any(
        mode.is_infra_mode() for mode in _get_current_dispatch_mode_stack()
    ):
        raise ArgumentError(
            f"PyTorch is tracing, and its graph cannot hold {what}. Call the op itself, on "
            "PyTorch's tensors, with no stream= or workspace="
        )


def dispatch(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A plain call, through torch.ops if that can express it."""
    operator = OPERATORS[op.name]
    obstacle = operator.obstacle_in(args, kwargs)
    if operator.op is not op:
        obstacle = f"an earlier definition of {op.name}"
    if obstacle is None and not torch.jit.is_tracing():
        return operator.trace(args, kwargs)
    refuse_tracing(obstacle or "a call")
    return op._run_directly(args, kwargs)
