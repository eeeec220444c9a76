"""The results of a call whose tensors have symbolic sizes.

The library validates the call at the sizes being traced. Each size of a result is then traced back
through the declared axes to the input that it comes from, so that it stays symbolic.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from opkiln import _core
from opkiln._declaration import parameters_of, results_of

Sizes = tuple[Any, ...]  # of int or torch.SymInt

_RUN_TIME_KINDS = ("operands", "tensor_or_number")


def empty_results(op: _core.Op, arguments: dict[str, Any]) -> list[torch.Tensor]:
    """Raises as the real call would, if its shapes, dtypes or settings are wrong."""
    tensors = list(_tensors_in(arguments))
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        raise _core.ArgumentError(
            f"[{op.name}] a tensor requires grad, and opkiln is for inference only. Call it under "
            "torch.inference_mode() or torch.no_grad(), or detach the tensor"
        )
    # A number that is read at run time must not be specialised, as a setting is.
    run_time = {each.name for each in parameters_of(op) if each.kind in _RUN_TIME_KINDS}
    examples = {name: _as_fakes(x, name in run_time) for name, x in arguments.items()}
    fakes = _core.Call(op, (), examples).results()
    settings = {each.name: each.default for each in parameters_of(op)} | arguments
    patterns = [each.shape for each in results_of(op) if not each.only_if or settings[each.only_if]]
    if op._has_variable_results():
        patterns *= len(fakes)
    return [
        tensors[0].new_empty(
            _symbolic_shape(op, arguments, pattern, fake.shape), dtype=getattr(torch, fake.dtype)
        )
        for pattern, fake in zip(patterns, fakes, strict=True)
    ]


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item)


def _as_fakes(value: Any, is_run_time: bool) -> Any:
    if isinstance(value, dict):
        return {name: _as_fakes(item, is_run_time) for name, item in value.items()}
    if isinstance(value, list):
        return [_as_fakes(item, is_run_time) for item in value]
    if is_run_time and isinstance(value, torch.SymInt):
        return _example_size(value)
    if isinstance(value, torch.Tensor):
        return _core.fake([_example_size(size) for size in value.shape], value.dtype)
    return value


def _example_size(size: Any) -> int:
    """Unlike int(), this adds no guard. A size that depends on data has no example, and is 1."""
    example = size if isinstance(size, int) else size.node.hint
    return 1 if example is None else int(example)


def _split(pattern: str, shape: Sequence[Any]) -> Iterator[tuple[str, Sizes]]:
    """Each axis of the pattern with its sizes. One that ends in "..." has any number of them."""
    axes = pattern.replace(",", " ").split()
    start = 0
    for axis in axes:
        count = len(shape) - len(axes) + 1 if axis.endswith("...") else 1
        yield axis, tuple(shape[start : start + count])
        start += count


def _symbolic_shape(op: _core.Op, arguments: dict[str, Any], pattern: str, example: Sizes) -> Sizes:
    named = [
        entry
        for each in parameters_of(op)
        # No result takes a size from a shape that is left open.
        if isinstance(arguments.get(each.name), torch.Tensor) and "..." not in each.shape.split()
        for entry in _split(each.shape, arguments[each.name].shape)
    ]
    if not named:  # Named operands are all that the op takes, and they broadcast.
        whole = torch.broadcast_shapes(*(each.shape for each in _tensors_in(arguments)))
        return tuple(  # A reduced axis has one element.
            size if _example_size(size) == wanted else wanted
            for size, wanted in zip(whole, example, strict=True)
        )

    def is_dynamic(axis: str) -> bool:
        return axis.removesuffix("...") in op.dynamic_axes

    bound = dict(reversed(named))
    shape: Sizes = ()
    for axis, example_sizes in _split(pattern, example):
        if axis in bound:
            for size, wanted in zip(bound[axis], example_sizes, strict=True):
                if _example_size(size) == wanted:
                    shape += (size,)
                else:  # The op's own rule changed it, as with the scales of blocks of rows.
                    _specialize([(size,)])
                    shape += (wanted,)
        elif is_dynamic(axis) and axis.endswith("..."):  # As matmul's batch.
            groups = (sizes for name, sizes in named if is_dynamic(name) and name.endswith("..."))
            shape += tuple(torch.broadcast_shapes(*groups))
        else:  # The op's own rule gave it. A static axis follows from static axes alone.
            _specialize(sizes for name, sizes in named if is_dynamic(axis) or not is_dynamic(name))
            shape += example_sizes
    return shape


def _specialize(axes: Iterable[Sizes]) -> None:
    """Makes the compiler trace again if any of these sizes changes."""
    for sizes in axes:
        for size in sizes:
            int(size)
