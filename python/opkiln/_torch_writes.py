"""Writes to views under torch.compile, in a form that Inductor runs in place and at the right spot.

PyTorch turns a write to a view into a write to its base, and then cuts the view from the base
again. Inductor cuts it wrongly if its offset is symbolic, if the base has an offset, or if their
dtypes differ. Where the old values are still needed it writes to a clone, and it clones a base with
an offset wrongly too. So such a call goes to an operator that takes the bases and does both itself.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch._higher_order_ops.auto_functionalize import get_base
from torch.fx.experimental.symbolic_shapes import statically_known_true

# What takes the place of the written tensors.
SCHEMA = {
    "bases": "Tensor(bases!)[] bases",
    "originals": "Tensor[] originals",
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


def has_views(written: Sequence[torch.Tensor]) -> bool:
    return any(_base_of(tensor) is not tensor or _has_offset(tensor) for tensor in written)


def as_bases(written: Sequence[torch.Tensor]) -> dict[str, Any]:
    """The arguments of SCHEMA. A layout is a base's place, a distance, a rank, sizes, strides."""
    bases = list({id(base): base for base in map(_base_of, written)}.values())
    bases.sort(key=_has_offset, reverse=True)
    layouts: list[Any] = []
    for tensor in written:
        base, view = _base_of(tensor), _value_of(tensor)
        # The distance runs back to the base, as Inductor takes a bare storage_offset() for 0.
        distance = _byte_offset(_value_of(base)) - _byte_offset(view)
        place = [id(each) for each in bases].index(id(base))
        layouts += [place, distance, view.dim(), *view.shape, *view.stride()]
    dtypes = [str(view.dtype).removeprefix("torch.") for view in written]
    originals = [base for base in bases if _has_offset(base)]
    return {"bases": bases, "originals": originals, "layouts": layouts, "dtypes": dtypes}


def as_views(
    bases: list[torch.Tensor], originals: list[torch.Tensor], layouts: list[int], dtypes: list[str]
) -> Iterator[torch.Tensor]:
    """The inverse of `as_bases`."""
    for base, original in zip(bases, originals, strict=False):
        if base.data_ptr() != original.data_ptr():
            base.copy_(original)
    for name in dtypes:
        place, distance, rank, *layouts = layouts
        base, dtype = bases[place], getattr(torch, name)
        offset = (_byte_offset(base) - distance) // dtype.itemsize
        if dtype != base.dtype:
            base = base.new_empty(0, dtype=dtype).set_(base.untyped_storage())
        yield base.as_strided(layouts[:rank], layouts[rank : 2 * rank], offset)
        layouts = layouts[2 * rank :]


def _byte_offset(tensor: torch.Tensor) -> Any:
    return tensor.storage_offset() * tensor.element_size()


def caches_share_a_buffer(op: str, arguments: dict[str, Any]) -> bool:
    """Whether two inputs of the graph do. Inductor would copy one, if one node wrote both."""
    if op not in ("append_kv", "rope_append_kv"):
        return False
    k, v = _base_of(arguments["k_cache"]), _base_of(arguments["v_cache"])
    return k is not v and _value_of(k).untyped_storage() is _value_of(v).untyped_storage()


def append_values_alone(arguments: dict[str, Any]) -> dict[str, Any]:
    """Appends the values in a node of their own. Returns the call with values of no width."""
    v, v_cache = arguments["v"], arguments["v_cache"]
    scale = {f"k_{end}": arguments.get(f"v_{end}") for end in ("scale", "scale_tensor")}
    given = {name: value for name, value in scale.items() if value is not None}
    no_v, no_cache = (each.new_empty((*each.shape[:-1], 0)) for each in (v, v_cache))
    torch.ops.opkiln.append_kv(v, no_v, v_cache, no_cache, arguments["slots"], **given)
    return arguments | {"v": no_v, "v_cache": no_cache}
