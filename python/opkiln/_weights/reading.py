"""Chooses the reader of a layer's format, and finds the experts among a module's tensors."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

from opkiln._weights import arrays
from opkiln._weights.compressed import check_model, read_compressed
from opkiln._weights.floats import read_fp8, read_gpt_oss, read_modelopt
from opkiln._weights.integers import read_awq, read_gptq
from opkiln._weights.layer import CACHE_SCALES, Layer
from opkiln._weights.weight import QuantizedWeight, fold_order, why_not_an_expert

Expert = tuple[QuantizedWeight, QuantizedWeight]

# The layers of an expert, as models name them. The last is the down projection.
_EXPERT_LAYERS = (
    ("gate_proj", "up_proj", "down_proj"),
    ("w1", "w3", "w2"),
    ("gate_up_proj", "down_proj"),
    ("up_proj", "down_proj"),
)
_PLAIN = {"weight", "bias", *CACHE_SCALES}
_PLAIN_STACKS = {f"{name}_proj{end}" for name in ("gate_up", "up", "down") for end in ("", "_bias")}


def read_weight(
    tensors: Mapping[str, Any], *, config: Any, name: str | None = None
) -> QuantizedWeight | None:
    """One linear layer of a quantised checkpoint, or None if it is stored unquantised.

    Args:
        tensors: All that the layer stores, by what follows its name and a dot: "qweight", "bias".
        config: The model's `quantization_config`, as a mapping or as the transformers object.
        name: The layer's name in the checkpoint. Per-layer rules need it, and errors give it.
    """
    layer = Layer("read_weight", tensors, config, name)
    reader = _reader(layer)
    return None if _is_plain(layer, _PLAIN) else layer.finish(reader(layer))


def read_experts(
    tensors: Mapping[str, Any], *, config: Any, name: str | None = None
) -> Iterator[Expert] | None:
    """Each expert's ([gate; up], down) in turn, or None if they are stored unquantised.

    An expert is read when it is asked for. The act-order of its down weight is folded into the rows
    of the first.

    Args:
        tensors: All that the module of experts stores, by what follows its name and a dot:
            "0.gate_proj.qweight", or gpt-oss's "gate_up_proj_blocks".
        config: The model's `quantization_config`, as a mapping or as the transformers object.
        name: The module's name in the checkpoint.
    """
    module = Layer("read_experts", tensors, config, name)
    reader = _reader(module)
    if _is_plain(module, _PLAIN | _PLAIN_STACKS):
        return None
    if reader is _refuse_single_mxfp4:
        return read_gpt_oss(module)

    stored = _suffixes_by_expert(module)

    def weight(number: int, part: str) -> QuantizedWeight:
        own = {end: tensors[f"{number}.{part}.{end}"] for end in stored[number][part]}
        path = f"{number}.{part}"
        layer = Layer(module.caller, own, module.config.values, name and f"{name}.{path}", path)
        if _is_plain(layer, _PLAIN):
            layer.refuse("it is not quantised, and other layers of these experts are")
        return layer.finish(reader(layer))

    def expert(number: int) -> Expert:
        parts = next((each for each in _EXPERT_LAYERS if set(each) == set(stored[number])), None)
        if parts is None:
            known = " or ".join(map(str, map(list, _EXPERT_LAYERS)))
            module.refuse(
                f"expert {number} has the layers {list(stored[number])}, expected {known}"
            )
        first, *up, down = (weight(number, part) for part in parts)
        first = first.join(*up) if up else first
        if reason := why_not_an_expert(first, down):
            module.refuse(f"expert {number}: {reason}")
        return fold_order(first, down)

    return map(expert, sorted(stored))


def _refuse_single_mxfp4(layer: Layer) -> NoReturn:
    layer.refuse("quant_method is 'mxfp4', which only experts have: use read_experts")


_READERS: dict[str, Callable[[Layer], QuantizedWeight]] = {
    "awq": read_awq,
    "gptq": read_gptq,
    "compressed-tensors": read_compressed,
    "fp8": read_fp8,
    "modelopt": read_modelopt,
    "mxfp4": _refuse_single_mxfp4,
}


def _reader(layer: Layer) -> Callable[[Layer], QuantizedWeight]:
    config = layer.config
    method = config.get("quant_method")
    # ModelOpt's own file names no method, and its config.json may name one such as modelopt_fp4.
    is_unnamed_modelopt = method is None and config.get("quantization", "quant_algo")
    if is_unnamed_modelopt or str(method).startswith("modelopt"):
        return read_modelopt
    if method is None:
        layer.refuse("the config has no quant_method")
    if config.require("quant_method", *_READERS) == "compressed-tensors":
        check_model(layer)
    return _READERS[method]


def _is_plain(layer: Layer, suffixes: set[str]) -> bool:
    """The tensors say so more surely than the lists of skipped layers, whose rules vary."""
    if not layer.tensors:
        layer.refuse("tensors is empty")
    keys = [key for key in layer.tensors if key.rpartition(".")[2] not in suffixes]
    if any(map(layer.has, keys)):
        return False
    present = [tensor for tensor in layer.tensors.values() if tensor is not None]
    return all(hasattr(t, "dtype") and arrays.dtype_of(t) in arrays.FLOATS for t in present)


def _suffixes_by_expert(module: Layer) -> dict[int, dict[str, list[str]]]:
    stored: dict[int, dict[str, list[str]]] = {}
    for key in module.tensors:
        if not (found := re.fullmatch(r"(0|[1-9][0-9]*)\.(\w+)\.(.+)", key)):
            module.refuse(f"the tensor {key} is not supported: expected EXPERT.LAYER.SUFFIX")
        stored.setdefault(int(found[1]), {}).setdefault(found[2], []).append(found[3])
    for number in range(min(stored), min(stored) + len(stored)):
        if number not in stored:
            module.refuse(f"expert {number} is missing")
    return stored
