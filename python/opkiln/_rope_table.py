"""The table of cosines and sines for rope and rope_append_kv."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from opkiln._core import ArgumentError, rope_table_bytes
from opkiln._frameworks import NumPy, installed_adapter


def rope_table(
    positions: int,
    width: int,
    base: float = 10000.0,
    scaling: Mapping[str, Any] | None = None,
    device: Any = None,
) -> Any:
    """The `cos_sin` of `rope` and `rope_append_kv`, computed in float64.

    Args:
        positions: The rows: the longest context.
        width: The features of a head that turn. A partial rotary factor is not applied to it.
        base: The model's `rope_theta`. One in `scaling` replaces the default, and must equal any
            other.
        scaling: A Hugging Face config's `rope_scaling` or `rope_parameters`, of the type default,
            linear, llama3 or yarn.
        device: Where the table goes; by default, to PyTorch's default device.

    Returns:
        float32 [positions, width]: a PyTorch tensor, or without PyTorch a NumPy array.
    """
    if scaling is not None and not isinstance(scaling, Mapping):
        raise ArgumentError(f"[rope_table] scaling is {scaling!r}, expected a mapping or None")
    try:
        text = json.dumps(dict(scaling or {}), allow_nan=False, default=float)
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"[rope_table] scaling is {scaling!r}: {error}") from error
    memory = rope_table_bytes(positions, width, base, text)

    adapter = installed_adapter()
    if isinstance(adapter, NumPy):
        if device not in (None, "cpu"):
            raise ArgumentError(f"[rope_table] device is {device}, but tensors there need PyTorch")
        return adapter.numpy.frombuffer(memory, "float32").reshape(positions, width)
    torch = adapter.torch
    table = torch.empty(positions, width, dtype=torch.float32, device=device)
    if memory:
        table.copy_(torch.frombuffer(memory, dtype=torch.float32).view(positions, width))
    return table
