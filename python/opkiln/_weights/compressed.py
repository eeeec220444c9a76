"""compressed-tensors, whose config has a scheme for each group of layers."""

from __future__ import annotations

from opkiln._weights import arrays
from opkiln._weights.floats import WHOLE, fp4_weight, fp8_weight
from opkiln._weights.integers import group_size, int4_weight, with_act_order
from opkiln._weights.layer import Layer, Settings
from opkiln._weights.weight import SYMMETRIC_ZERO, QuantizedWeight

_ZERO_DTYPES = ("int8", arrays.E4M3, *arrays.FLOATS)


def check_model(layer: Layer) -> None:
    """Refuses what changes a model's layers whether or not they are quantised."""
    layer.config.forbid("transform_config")
    layer.config.part("sparsity_config").require("format", "dense")


def read_compressed(layer: Layer) -> QuantizedWeight:
    scheme = _scheme(layer)
    scheme.forbid("output_activations")
    weights, inputs = scheme.part("weights"), scheme.part("input_activations")
    weights.require("dynamic", False)
    kind = _kind(weights)
    if kind not in ("int4", "float8", "float4"):
        layer.refuse(f"the weights are {kind}, and only int4, float8 and float4 are supported")
    if inputs.values and (kind == "int4" or _kind(inputs) not in ("float8", kind)):
        layer.refuse(f"input_activations are {_kind(inputs)}, which {kind} weights do not support")

    def require_format(*formats: str) -> None:
        owner = scheme if scheme.get("format") else layer.config
        if owner.get("format") != "mixed-precision":
            owner.require("format", *formats)

    if kind == "int4":
        require_format("pack-quantized")
        return _read_int4(layer, weights)

    weights.require("symmetric", True)
    inputs.require("symmetric", True)
    weights.require("actorder", False, "weight", "static")
    _skip_zeros(layer, "weight_zero_point")
    _skip_zeros(layer, "input_zero_point")
    if kind == "float8":
        require_format("float-quantized", "naive-quantized")
        return _read_fp8(layer, weights, inputs)

    is_mx = weights.require("group_size", 16, 32) == 32
    require_format("mxfp4-pack-quantized" if is_mx else "nvfp4-pack-quantized")
    layer.skip("input_global_scale")
    packed = layer.tensor("weight_packed", "uint8", axes=2)
    if is_mx:
        return fp4_weight(layer, "mxfp4", packed, "weight_scale")
    gain = 1 / layer.factor("weight_global_scale")
    return fp4_weight(layer, "nvfp4", packed, "weight_scale", gain)


def _read_fp8(layer: Layer, weights: Settings, inputs: Settings) -> QuantizedWeight:
    strategy = _strategy(weights, "tensor", "channel", "block")
    block = {"tensor": (WHOLE, WHOLE), "channel": (1, WHOLE)}.get(strategy)
    is_static = bool(inputs.values) and not inputs.get("dynamic")
    if is_static:
        _strategy(inputs, "tensor")
    layer.skip("input_scale")
    block = block or weights.sides("block_structure")
    return fp8_weight(layer, "weight_scale", block, "input_scale" if is_static else None)


def _read_int4(layer: Layer, weights: Settings) -> QuantizedWeight:
    strategy = _strategy(weights, "group", "channel")
    packed = layer.tensor("weight_packed", "int32", axes=2)
    shape = features, k = len(packed), 8 * packed.shape[1]
    if layer.has("weight_shape"):
        stated = layer.tensor("weight_shape", "int32", "int64").tolist()
        if stated != [features, k]:
            layer.refuse(f"weight_shape is {stated}, expected {[features, k]} from weight_packed")
    block = 1, group_size(layer, weights.get("group_size") if strategy == "group" else -1, k)
    scales = layer.grid("weight_scale", shape, block, *arrays.FLOATS)

    # Codes and zeros are signed, and have 8 added as they are packed. Zeros are packed by rows.
    zeros = None
    if weights.require("symmetric", True, False):
        _skip_zeros(layer, "weight_zero_point")
    elif arrays.dtype_of(layer.tensor("weight_zero_point", "int32", "int8")) == "int32":
        words = layer.grid("weight_zero_point", shape, (8, block[1]), "int32")
        zeros = arrays.nibbles(words.T).T[:features]
    else:
        signed = layer.grid("weight_zero_point", shape, block, "int8")
        if ((signed < -8) | (signed > 7)).any():
            layer.refuse("weight_zero_point holds values outside -8 to 7")
        zeros = arrays.cast(signed + SYMMETRIC_ZERO, "uint8")

    actorder = weights.require("actorder", False, True, "group", "dynamic", "weight", "static")
    why = f"actorder is {actorder!r}" if actorder in (True, "group", "dynamic") else None
    weight = int4_weight(arrays.nibbles(packed), scales, zeros, block)
    return with_act_order(layer, weight, "weight_g_idx", why)


def _scheme(layer: Layer) -> Settings:
    """A target that is the layer's name wins, then patterns in sorted order, then Linear."""
    groups = layer.config.part("config_groups")
    schemes = [each for each in map(groups.part, groups.values) if each.get("weights")]
    if not schemes:
        layer.refuse("config_groups has no scheme for weights")
    if len(schemes) == 1:
        return schemes[0]
    if not layer.name:
        layer.refuse(f"config_groups has {len(schemes)} schemes, and choosing one needs name=")
    targets = {target: scheme for scheme in schemes for target in scheme.get("targets") or ()}
    patterns = sorted(t for t in targets if t.startswith("re:") and layer.is_named(t[3:]))
    matches = [target for target in (layer.name, *patterns, "Linear") if target in targets]
    if not matches:
        layer.refuse("no scheme of config_groups has this layer among its targets")
    return targets[matches[0]]


def _kind(arguments: Settings) -> str:
    return f"{arguments.get('type') or 'int'}{arguments.get('num_bits') or 8}"


def _strategy(arguments: Settings, *supported: str) -> str:
    """Where the config leaves it out, the size of a group implies it."""
    size = arguments.get("group_size")
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    completed = arguments.updated({"strategy": arguments.get("strategy") or implied})
    return str(completed.require("strategy", *supported))


def _skip_zeros(layer: Layer, suffix: str) -> None:
    """Older writers store the zero points of a symmetric scheme."""
    if layer.has(suffix) and arrays.cast(layer.tensor(suffix, *_ZERO_DTYPES), "float32").any():
        layer.refuse(f"the scheme is symmetric, but {suffix} is not all 0")
