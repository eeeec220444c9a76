"""The `cos_sin` and the `pair_axes` of rope and rope_append_kv."""

from __future__ import annotations

import json
from collections.abc import Mapping
from numbers import Real
from typing import Any

from opkiln import _core
from opkiln._core import ArgumentError
from opkiln._frameworks import NumPy, installed_adapter

_DEFAULT_BASE = 10000.0
# These say nothing of rope, and can be longer than the library's limit on JSON.
_LONG_FIELDS = {"quantization_config", "compression_config", "id2label", "label2id"}


def rope_table(
    positions: int,
    width: int | None = None,
    base: float = _DEFAULT_BASE,
    scaling: Mapping[str, Any] | None = None,
    device: Any = None,
    *,
    config: Any = None,
    layer_type: str | None = None,
) -> Any:
    """The `cos_sin` of `rope` and `rope_append_kv`, computed in float64.

    Args:
        positions: The rows: the longest context. The types dynamic and longrope give the angles of
            a sequence of this length.
        width: The features of a head that turn. A partial rotary factor is not applied to it.
        base: The model's `rope_theta`. One in `scaling` replaces the default, and must equal any
            other.
        scaling: A Hugging Face config's `rope_scaling` or `rope_parameters`.
        device: Where the table goes; by default, to PyTorch's default device.
        config: A model's whole config, in place of `width`, `base` and `scaling`: a config of
            transformers, a mapping or JSON text.
        layer_type: Such as "full_attention", where the config's kinds of layer differ in rope.

    Returns:
        float32 [positions, width]: a PyTorch tensor, or without PyTorch a NumPy array.
    """
    if config is not None:
        if (width, base, scaling) != (None, _DEFAULT_BASE, None):
            raise ArgumentError("[rope_table] config gives width, base and scaling: leave them out")
        memory, width = _core.model_rope_table(positions, _config_json(config), layer_type or "")
    elif width is None or isinstance(width, (Mapping, str)) or hasattr(width, "to_dict"):
        raise ArgumentError("[rope_table] expected a number for width, or a model's config=")
    elif layer_type is not None:
        raise ArgumentError("[rope_table] layer_type needs a config")
    else:
        memory = _core.rope_table_bytes(positions, width, base, _scaling_json(scaling))
    return _tensor_of(memory, "float32", (positions, width), device)


def rope_pair_axes(config: Any, *, layer_type: str | None = None, device: Any = None) -> Any:
    """The `pair_axes` of `rope` and `rope_append_kv` for a multimodal model or a vision tower.

    Args:
        config: A model's whole config, as for `rope_table`.
        layer_type: As for `rope_table`.
        device: As for `rope_table`.

    Returns:
        int32 [width / 2], or None if the config has no `mrope_section` and is not axial.
    """
    memory = _core.model_pair_axes(_config_json(config), layer_type or "")
    return _tensor_of(memory, "int32", (len(memory) // 4,), device) if memory else None


def _scaling_json(scaling: Mapping[str, Any] | None) -> str:
    if scaling is not None and not isinstance(scaling, Mapping):
        raise ArgumentError(f"[rope_table] scaling is {scaling!r}, expected a mapping or None")
    try:
        return json.dumps(dict(scaling or {}), allow_nan=False, default=float)
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"[rope_table] scaling is {scaling!r}: {error}") from error


def _config_json(config: Any) -> str:
    """What JSON cannot hold, such as a dtype or infinity, becomes text: refused only if read."""

    def plain(value: Any) -> Any:
        if hasattr(value, "to_dict"):
            return value.to_dict()
        if isinstance(value, Mapping):
            return dict(value)
        return float(value) if isinstance(value, Real) else str(value)

    def trimmed(fields: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in fields.items() if key not in _LONG_FIELDS}

    try:
        text = config if isinstance(config, (str, bytes)) else json.dumps(config, default=plain)
        return json.dumps(json.loads(text, object_hook=trimmed, parse_constant=str))
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"[rope_table] config is not valid JSON: {error}") from error


def _tensor_of(memory: bytearray, dtype: str, shape: tuple[int, ...], device: Any) -> Any:
    adapter = installed_adapter()
    if isinstance(adapter, NumPy):
        if device not in (None, "cpu"):
            raise ArgumentError(f"[rope_table] device is {device}, but tensors there need PyTorch")
        return adapter.numpy.frombuffer(memory, dtype).reshape(shape)
    torch = adapter.torch
    tensor = torch.empty(shape, dtype=getattr(torch, dtype), device=device)
    if memory:
        tensor.copy_(torch.frombuffer(memory, dtype=tensor.dtype).view(shape))
    return tensor
