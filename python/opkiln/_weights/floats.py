"""The formats whose codes are fp8 or fp4: `quant_method: fp8`, ModelOpt and gpt-oss's MXFP4."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from opkiln._weights import arrays
from opkiln._weights.arrays import E4M3, E8M0, FLOATS
from opkiln._weights.layer import Layer, Settings
from opkiln._weights.weight import LEAST_GROUP, Format, Pair, QuantizedWeight, with_rows

WHOLE = -1  # As a side of a block: the whole axis.
_MODELOPT_FP8_BLOCKS = {
    "fp8": (WHOLE, WHOLE),
    "fp8_per_channel_per_token": (1, WHOLE),
    "fp8_pb_wo": (128, 128),
}


def read_fp8(layer: Layer) -> QuantizedWeight:
    config = layer.config
    config.require("fmt", "e4m3")
    is_static = config.require("activation_scheme", "dynamic", "static") == "static"
    # Under each of its names the scale multiplies the codes.
    scale = layer.first_of("weight_scale_inv", "weight_scale", "scale")
    input_scale = layer.first_of("input_scale", "activation_scale")
    layer.skip(input_scale)

    codes = layer.tensor("weight", E4M3, "int8", axes=2)
    if arrays.dtype_of(codes) == "int8":  # DeepSeek-V4 keeps its experts in MXFP4.
        return fp4_weight(layer, "mxfp4", codes, scale)
    # transformers' config object has a block size even where the checkpoint has none.
    scales = layer.tensor(scale, *FLOATS, E8M0, "uint8")
    is_single = config.get("weight_block_size") is None or set(scales.shape) <= {1}
    block = (WHOLE, WHOLE) if is_single else config.sides("weight_block_size")
    return fp8_weight(layer, scale, block, input_scale if is_static else None)


def read_modelopt(layer: Layer) -> QuantizedWeight:
    config = layer.config.part("quantization") if layer.config.get("quantization") else layer.config
    if config.get("quant_algo") == "mixed_precision":
        config = _own_entry(layer, config.part("quantized_layers"))
    if config.get("quant_algo") is None:
        layer.refuse("the config has no quant_algo")
    algorithm = config.require("quant_algo", "nvfp4", "w4a16_nvfp4", *_MODELOPT_FP8_BLOCKS)
    layer.skip("input_scale")
    if block := _MODELOPT_FP8_BLOCKS.get(algorithm):
        if algorithm == "fp8_pb_wo":
            config.require("group_size", 128)
        is_static = algorithm == "fp8" and layer.has("input_scale")
        return fp8_weight(layer, "weight_scale", block, "input_scale" if is_static else None)
    config.require("group_size", LEAST_GROUP["nvfp4"])
    packed = layer.tensor("weight", "uint8", axes=2)
    return fp4_weight(layer, "nvfp4", packed, "weight_scale", layer.factor("weight_scale_2"))


def read_gpt_oss(layer: Layer) -> Iterator[tuple[QuantizedWeight, QuantizedWeight]]:
    """Checks the stacks at once, and unpacks each expert only when it is asked for."""
    first, down = _mxfp4_stack(layer, "gate_up_proj"), _mxfp4_stack(layer, "down_proj")
    layer.refuse_unread()
    experts, hidden, groups, _ = down[0].shape
    features = 2 * 32 * groups
    shape = experts, features, -(-hidden // 32), 16
    layer.expect("gate_up_proj_blocks", first[0], shape, " to match down_proj_blocks")
    gate_then_up = [*range(0, features, 2), *range(1, features, 2)]  # They are stored in turns.

    def expert(number: int, blocks: Any, scales: Any, bias: Any) -> QuantizedWeight:
        codes = arrays.nibbles(blocks[number])
        weight = QuantizedWeight("mxfp4", tuple(codes.shape), (1, 32), codes, scales[number])
        return replace(weight, bias=None if bias is None else bias[number])

    return ((with_rows(expert(e, *first), gate_then_up), expert(e, *down)) for e in range(experts))


def fp8_weight(layer: Layer, scale: str, block: Pair, input_scale: str | None) -> QuantizedWeight:
    """The tensor `weight`, with the scales that are stored under these suffixes."""
    codes = layer.tensor("weight", E4M3, axes=2)
    features, k = codes.shape
    block = features if block[0] == WHOLE else block[0], k if block[1] == WHOLE else block[1]
    exponents = ("uint8",) if layer.config.get("scale_fmt") == "ue8m0" else ()
    scales = layer.grid(scale, codes.shape, block, *FLOATS, E8M0, *exponents)
    if arrays.dtype_of(scales) == "uint8":
        scales = _as_e8m0(layer, scale, scales)
    static = layer.factor(input_scale) if input_scale else None
    return QuantizedWeight("fp8", (features, k), block, codes, scales, input_scale=static)


def fp4_weight(
    layer: Layer, format: Format, packed: Any, scale: str, gain: Any = None
) -> QuantizedWeight:
    """From two e2m1 codes to a byte, the first in the low bits."""
    shape, block = (len(packed), 2 * packed.shape[1]), (1, LEAST_GROUP[format])
    if shape[1] % block[1] != 0:
        layer.refuse(f"k is {shape[1]}, and only multiples of {block[1]} are supported in {format}")
    if format == "mxfp4":
        scales = _as_e8m0(layer, scale, layer.grid(scale, shape, block, "uint8", E8M0))
    else:
        scales = layer.grid(scale, shape, block, E4M3)
        gain = arrays.contiguous(arrays.broadcast(gain, shape[:1]))
    return QuantizedWeight(format, shape, block, arrays.nibbles(packed), scales, gain=gain)


def _as_e8m0(layer: Layer, suffix: str, scales: Any) -> Any:
    if arrays.library_of(scales) != "torch":
        layer.refuse(f"{suffix} is a NumPy array, and NumPy has no {E8M0}: use PyTorch")
    return arrays.reinterpret(scales, E8M0)


def _mxfp4_stack(layer: Layer, name: str) -> tuple[Any, Any, Any]:
    blocks = layer.tensor(f"{name}_blocks", "uint8", axes=4)
    layer.expect(f"{name}_blocks", blocks, (*blocks.shape[:3], 16))
    scales = layer.tensor(f"{name}_scales", "uint8", E8M0)
    layer.expect(f"{name}_scales", scales, blocks.shape[:3])
    bias = None
    if layer.has(f"{name}_bias"):
        bias = layer.tensor(f"{name}_bias", *FLOATS)
        layer.expect(f"{name}_bias", bias, blocks.shape[:2])
    return blocks, _as_e8m0(layer, f"{name}_scales", scales), bias


def _own_entry(layer: Layer, entries: Settings) -> Settings:
    """That of the layer, or of the nearest module that holds it, as a layer of experts does."""
    if not layer.name:
        layer.refuse("quant_algo is 'MIXED_PRECISION', which needs name=")
    name = layer.name
    while name and name not in entries.values:
        name = name.rpartition(".")[0]
    if not name:
        layer.refuse("quantized_layers has no entry for this layer")
    return entries.part(name)
