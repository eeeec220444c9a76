"""Writes to views under torch.compile, in a form that Inductor runs in place and at the right spot.

PyTorch turns a write to a view into a write to its base, and then cuts the view from the base
again. Inductor cuts it wrongly if its offset is symbolic, if the base has an offset, or if their
dtypes differ. Where the old values are still needed it writes to a clone, and it clones a base with
an offset wrongly too. So such a call goes to an operator that takes the bases and does both itself.

Inductor also copies a tensor for a node that writes two inputs with one buffer. So the operator
declares a write to only one of them. The others are its aliases, and nodes that do nothing claim
each before and after it, which keeps every reader on the right side of the write.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._higher_order_ops.auto_functionalize import get_base
from torch.fx.experimental.symbolic_shapes import statically_known_true

# What takes the place of the written tensors.
SCHEMA = {
    "bases": "Tensor(bases!)[] bases",
    "originals": "Tensor[] originals",
    "base_aliases": "Tensor[] base_aliases",
    "layouts": "SymInt[] layouts",
    "dtypes": "str[] dtypes",
}


def _base_of(tensor: torch.Tensor) -> torch.Tensor:
    base = get_base(tensor)
    return tensor if base is None else base


def _value_of(tensor: Any) -> torch.Tensor:
    """What the graph holds for it now. After a write by PyTorch, that has a layout of its own."""
    return tensor.from_functional()


def _has_offset(tensor: torch.Tensor) -> bool:
    return not statically_known_true(_value_of(tensor).storage_offset() == 0)


def _bases_and_aliases(
    written: Sequence[torch.Tensor],
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """One base for each buffer, those with an offset first, and then the rest."""
    every = {id(base): base for base in map(_base_of, written)}.values()
    first = {id(_value_of(base).untyped_storage()): base for base in reversed(every)}.values()
    aliases = [base for base in every if id(base) not in map(id, first)]
    return sorted(first, key=_has_offset, reverse=True), aliases


def needs_bases(written: Sequence[torch.Tensor]) -> bool:
    has_views = any(_base_of(tensor) is not tensor or _has_offset(tensor) for tensor in written)
    return has_views or bool(_bases_and_aliases(written)[1])


def _restore(bases: list[torch.Tensor], originals: list[torch.Tensor]) -> None:
    for base, original in zip(bases, originals, strict=False):
        if base.data_ptr() != original.data_ptr():
            base.copy_(original)


def _run_claim(
    base: torch.Tensor, originals: list[torch.Tensor], after: list[torch.Tensor]
) -> None:
    _restore([base], originals)


_claim = torch.library.custom_op("opkiln::_claim", _run_claim, mutates_args=["base"])


def write_bases(operator: Callable[..., None], written: Sequence[torch.Tensor]) -> None:
    """Calls it with SCHEMA. A layout is a base's place, a distance, a rank, sizes and strides."""
    bases, aliases = _bases_and_aliases(written)
    for alias in aliases:
        _claim(alias, [alias] if _has_offset(alias) else [], [])
    layouts: list[Any] = []
    for tensor in written:
        base, view = _base_of(tensor), _value_of(tensor)
        # The distance runs back to the base, as Inductor takes a bare storage_offset() for 0.
        distance = _byte_offset(_value_of(base)) - _byte_offset(view)
        place = [id(each) for each in bases + aliases].index(id(base))
        layouts += [place, distance, view.dim(), *view.shape, *view.stride()]
    dtypes = [str(view.dtype).removeprefix("torch.") for view in written]
    originals = [base for base in bases if _has_offset(base)]
    operator(bases, originals, aliases, layouts, dtypes)
    for alias in aliases:
        _claim(alias, [alias] if _has_offset(alias) else [], bases)


def as_views(
    bases: list[torch.Tensor],
    originals: list[torch.Tensor],
    aliases: list[torch.Tensor],
    layouts: list[int],
    dtypes: list[str],
) -> Iterator[torch.Tensor]:
    """The tensors that `write_bases` was given."""
    _restore(bases, originals)
    for name in dtypes:
        place, distance, rank, *layouts = layouts
        base, dtype = (bases + aliases)[place], getattr(torch, name)
        offset = (_byte_offset(base) - distance) // dtype.itemsize
        if dtype != base.dtype:
            base = base.new_empty(0, dtype=dtype).set_(base.untyped_storage())
        yield base.as_strided(layouts[:rank], layouts[rank : 2 * rank], offset)
        layouts = layouts[2 * rank :]


def _byte_offset(tensor: torch.Tensor) -> Any:
    return tensor.storage_offset() * tensor.element_size()
