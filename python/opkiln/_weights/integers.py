"""AWQ and GPTQ, and what compressed-tensors' int4 shares with them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from opkiln._weights import arrays
from opkiln._weights.layer import Layer, Settings
from opkiln._weights.weight import LEAST_GROUP, SYMMETRIC_ZERO, Pair, QuantizedWeight

# Where each of eight neighbouring values lies in AWQ's 32-bit word, in units of four bits.
_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)


def read_awq(layer: Layer) -> QuantizedWeight:
    config = layer.config
    config.require(("bits", "w_bit"), 4)
    config.require(("version", "format", "checkpoint_format"), "gemm")
    if config.get("backend") == "llm-awq":
        layer.refuse("backend is 'llm-awq', whose packing is not supported")
    has_zeros = config.require("zero_point", True, False)

    qweight = layer.tensor("qweight", "int32", axes=2)
    scales = layer.tensor("scales", *arrays.FLOATS, axes=2)
    qzeros = layer.tensor("qzeros", "int32") if has_zeros or layer.has("qzeros") else None
    k, features = len(qweight), scales.shape[1]
    group = _check_shapes(layer, config, k, features // 8, qweight, qzeros, scales)

    def unpacked(words: Any) -> Any:
        eights = arrays.nibbles(words).reshape(-1, 8)
        return arrays.take(eights, _AWQ_PLACES, 1).reshape(len(words), -1).T

    zeros = None if qzeros is None else unpacked(qzeros)
    if not has_zeros and zeros is not None:
        # A symmetric layer may hold its zeros all the same, or a buffer that was never filled.
        if zeros.any() and (zeros != SYMMETRIC_ZERO).any():
            layer.refuse("zero_point is False, but qzeros holds zero points other than 8")
        zeros = None
    return int4_weight(unpacked(qweight), scales.T, zeros, (1, group))


def read_gptq(layer: Layer) -> QuantizedWeight:
    config = _with_dynamic_rule(layer)
    config.require(("bits", "w_bit"), 4)
    stored_as = config.require(("checkpoint_format", "format"), "gptq", "gptq_v2")
    config.require("is_marlin_format", False)
    config.forbid("rotation")

    qweight = layer.tensor("qweight", "int32", axes=2)
    scales = layer.tensor("scales", *arrays.FLOATS, axes=2)
    qzeros = layer.tensor("qzeros", "int32")
    k, features = 8 * len(qweight), scales.shape[1]
    group = _check_shapes(layer, config, k, features, qweight, qzeros, scales)

    # The first format stores each zero less one. GPTQModel subtracts from the whole word, so a 0
    # borrows from its neighbour. Other writers subtract from each zero.
    stored = arrays.nibbles(qzeros)
    if config.get("sym") and ((stored == 7).all() or (stored == 8).all()):
        zeros = None  # Symmetric zeros are 8, even where the config names the wrong format.
    elif stored_as == "gptq_v2":
        zeros = stored.T
    elif "gptqmodel" in _writers(config):
        zeros = arrays.nibbles(qzeros + 0x11111111).T
    else:
        zeros = ((stored + 1) & 15).T
    weight = int4_weight(arrays.nibbles(qweight.T), scales.T, zeros, (1, group))
    is_reordered = config.get("desc_act") and not config.get("static_groups")
    return with_act_order(layer, weight, "g_idx", "desc_act is True" if is_reordered else None)


def int4_weight(codes: Any, scales: Any, zeros: Any, block: Pair) -> QuantizedWeight:
    if zeros is not None and (zeros == SYMMETRIC_ZERO).all():
        zeros = None
    return QuantizedWeight("int4", (len(codes), codes.shape[1]), block, codes, scales, zeros)


def group_size(layer: Layer, size: Any, k: int) -> int:
    least = LEAST_GROUP["int4"]
    if type(size) is not int or (size != -1 and (size <= 0 or size % least != 0)):
        layer.refuse(f"group_size is {size!r}, and only multiples of {least}, or -1, are supported")
    if k % least != 0:
        layer.refuse(f"k is {k}, and only multiples of {least} are supported")
    return k if size == -1 else size


def with_act_order(
    layer: Layer, weight: QuantizedWeight, suffix: str, why_needed: str | None
) -> QuantizedWeight:
    """Sorts the columns by the group that the tensor `suffix` gives each of them."""
    k, group = weight.shape[1], weight.block[1]
    groups = []
    if layer.has(suffix):
        groups = layer.tensor(suffix, "int16", "int32", "int64").reshape(-1).tolist()
    if set(groups) <= {-1}:  # Writers leave it empty, or at -1, where they do not reorder.
        if why_needed and group < k:
            layer.refuse(f"{why_needed}, and act-order needs {suffix}, which is missing")
        return weight
    if len(groups) != k:
        layer.refuse(f"{suffix} has {len(groups)} elements, expected k = {k}")
    in_order = [column // group for column in range(k)]
    if groups == in_order:
        return weight
    if sorted(groups) != in_order:
        layer.refuse(f"{suffix} does not give each group its {group} columns")
    order = arrays.beside(weight.codes, sorted(range(k), key=groups.__getitem__), "int32")
    return replace(weight, codes=arrays.take(weight.codes, order, 1), order=order)


def _with_dynamic_rule(layer: Layer) -> Settings:
    """The config, with the changes of the first rule in `dynamic` that matches the layer."""
    rules = layer.config.part("dynamic")
    changes: Mapping[str, Any] = {}
    for pattern in rules.values:
        if not layer.name:
            # The shapes show a change of bits or of group size, but not one of order.
            if not pattern.startswith("-:") and rules.part(pattern).get("desc_act"):
                changes = {"desc_act": True}
        elif pattern.startswith("-:"):
            if layer.is_named(pattern.removeprefix("-:")):
                layer.refuse(f"the dynamic rule {pattern!r} says that this layer is not quantised")
        elif layer.is_named(pattern.removeprefix("+:")):
            changes = rules.part(pattern).values
            break
    return layer.config.updated(changes)


def _writers(config: Settings) -> list[str]:
    """The programs that the config's `meta` names, each there as "name:version"."""
    meta = config.get("meta")
    named = meta.get("quantizer") if isinstance(meta, Mapping) else None
    entries = named if isinstance(named, list | tuple) else [named]
    return [str(entry).partition(":")[0].lower() for entry in entries]


def _check_shapes(
    layer: Layer, config: Settings, k: int, words: int, qweight: Any, qzeros: Any, scales: Any
) -> int:
    """Gives the size of a group. `words` is the width that qweight should have."""
    size, features = config.get("group_size", "q_group_size"), scales.shape[1]
    group = group_size(layer, size, k)
    if features % 8 != 0:
        layer.refuse(f"scales has {features} features, expected a multiple of 8")
    why = f" for 4 bits, k = {k}, {features} features and group_size {size}"
    if config.get("dynamic") and not layer.name:
        why += ". The config has dynamic rules, which need name="
    groups = -(-k // group)
    layer.expect("qweight", qweight, (len(qweight), words), why)
    if qzeros is not None:
        layer.expect("qzeros", qzeros, (groups, features // 8), why)
    layer.expect("scales", scales, (groups, features), why)
    return group
