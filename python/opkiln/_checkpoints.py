"""The tensors of AWQ and GPTQ checkpoints, as the inputs of int4_linear."""

from __future__ import annotations

import importlib
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from opkiln._core import ArgumentError
from opkiln._op import ops

# Where each of eight neighbouring values lies in their 32-bit word, in units of four bits.
_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)
_GPTQ_PLACES = tuple(range(8))


class Int4Weight(NamedTuple):
    """The arguments of `int4_linear` that follow x, on the checkpoint tensors' device."""

    codes: Any
    scales: Any
    zeros: Any


def int4_from_awq(
    qweight: Any, qzeros: Any, scales: Any, *, config: Any, pack: bool = True
) -> Int4Weight:
    """One layer of a 4-bit AWQ checkpoint of the version "gemm".

    Args:
        qweight: int32 [k, features / 8], a PyTorch tensor or a NumPy array.
        qzeros: int32 [groups, features / 8].
        scales: [groups, features].
        config: The model's `quantization_config`, as a mapping or as the transformers object.
        pack: If false, the codes are left as uint8 [features, k], to be joined or sharded and
            then given to `pack_int4`.
    """
    layer = _Layer("awq", config, qweight, qzeros, scales)
    layer.require(("version", "format", "checkpoint_format"), "gemm")
    layer.require(("zero_point",), True)
    if layer.setting(("backend",)) == "llm-awq":
        layer.refuse("backend is 'llm-awq', whose packing is not supported")
    layer.check_shapes(k=len(qweight), qweight_columns=layer.features // 8)
    codes = layer.unpack(qweight, _AWQ_PLACES).T
    return layer.weight(codes, layer.unpack(qzeros, _AWQ_PLACES), pack)


def int4_from_gptq(
    qweight: Any, qzeros: Any, scales: Any, g_idx: Any = None, *, config: Any, pack: bool = True
) -> Int4Weight:
    """One layer of a 4-bit GPTQ checkpoint of the format "gptq" or "gptq_v2", without act-order.

    Args:
        qweight: int32 [k / 8, features], a PyTorch tensor or a NumPy array.
        qzeros: int32 [groups, features / 8].
        scales: [groups, features].
        g_idx: The group of each column, if the checkpoint has it. The groups must be in order.
        config: The model's `quantization_config`, as a mapping or as the transformers object.
        pack: If false, the codes are left as uint8 [features, k], to be joined or sharded and
            then given to `pack_int4`.
    """
    layer = _Layer("gptq", config, qweight, qzeros, scales)
    stored_as = layer.require(("checkpoint_format", "format"), "gptq", "gptq_v2")
    layer.require(("is_marlin_format",), False)
    k = 8 * len(qweight)
    layer.check_shapes(k=k, qweight_columns=layer.features)
    if g_idx is not None and len(g_idx) > 0:
        if len(g_idx) != k:
            layer.refuse(f"g_idx has {len(g_idx)} elements, expected k = {k}")
        if g_idx.tolist() != [column // layer.group for column in range(k)]:
            layer.refuse("g_idx is out of order, and act-order (desc_act) is not supported")
    elif layer.setting(("desc_act",)) and not layer.setting(("static_groups",)) and layer.group < k:
        layer.refuse("desc_act is True, and act-order is not supported")

    # The first format stores each zero less one. GPTQModel subtracts from the whole word, so a 0
    # borrows from its neighbour. Other writers subtract from each zero.
    if stored_as == "gptq_v2":
        zeros = layer.unpack(qzeros, _GPTQ_PLACES)
    elif "gptqmodel" in layer.writers():
        zeros = layer.unpack(qzeros + 0x11111111, _GPTQ_PLACES)
    else:
        zeros = (layer.unpack(qzeros, _GPTQ_PLACES) + 1) & 15
    return layer.weight(layer.unpack(qweight.T, _GPTQ_PLACES), zeros, pack)


class _Layer:
    """What the two formats share: the config, and scales and zeros with one row for each group."""

    def __init__(self, method: str, config: Any, qweight: Any, qzeros: Any, scales: Any) -> None:
        self._method = method
        self._config = config.to_dict() if hasattr(config, "to_dict") else config
        if not isinstance(self._config, Mapping):
            self.refuse(f"config is {config!r}, expected a model's quantization_config")
        self._config = self._config.get("quantization_config", self._config)
        self.require(("quant_method",), method)
        self.require(("bits", "w_bit"), 4)

        self._tensors = {"qweight": qweight, "qzeros": qzeros, "scales": scales}
        library = _library_of(qweight)
        for name, tensor in self._tensors.items():
            if library is None or _library_of(tensor) != library:
                self.refuse(
                    f"{name} is a {type(tensor).__name__}, expected all PyTorch tensors or all "
                    "NumPy arrays"
                )
            dtype = str(tensor.dtype).removeprefix("torch.")
            allowed = ("float16", "bfloat16", "float32") if name == "scales" else ("int32",)
            if dtype not in allowed:
                self.refuse(f"{name} has dtype {dtype}, expected {' or '.join(allowed)}")
            if tensor.ndim != 2:
                self.refuse(f"{name} has shape {list(tensor.shape)}, expected 2 axes")
        self._arrays = importlib.import_module(str(library))
        self.features: int = scales.shape[1]
        self.group = 0

    def refuse(self, reason: str) -> NoReturn:
        raise ArgumentError(f"[int4_from_{self._method}] {reason}")

    def setting(self, names: Sequence[str]) -> Any:
        """Under the first of its names that the config has. Enums and capitals are made plain."""
        value = next((self._config[n] for n in names if self._config.get(n) is not None), None)
        value = getattr(value, "value", value)
        return value.lower() if isinstance(value, str) else value

    def writers(self) -> list[str]:
        """The programs that the config's `meta` names, each there as "name:version"."""
        meta = self._config.get("meta")
        named = meta.get("quantizer") if isinstance(meta, Mapping) else None
        entries = named if isinstance(named, list | tuple) else [named]
        return [str(entry).partition(":")[0].lower() for entry in entries]

    def require(self, names: Sequence[str], *supported: Any) -> Any:
        """The setting, which is the first supported value if the config leaves it out."""
        for name in names:
            value = self.setting((name,))
            if value is not None and value not in supported:
                choices = " or ".join(map(repr, supported))
                self.refuse(f"{name} is {value!r}, and only {choices} is supported")
        value = self.setting(names)
        return supported[0] if value is None else value

    def check_shapes(self, k: int, qweight_columns: int) -> None:
        """Also settles the size of a group."""
        size = self.setting(("group_size", "q_group_size"))
        if type(size) is not int or (size != -1 and (size <= 0 or size % 32 != 0)):
            self.refuse(f"group_size is {size!r}, and only multiples of 32, or -1, are supported")
        if k == 0 or k % 32 != 0:
            self.refuse(f"k is {k}, and only positive multiples of 32 are supported")
        if self.features % 8 != 0:
            self.refuse(f"scales has {self.features} features, expected a multiple of 8")
        self.group = k if size == -1 else size
        groups = math.ceil(k / self.group)
        for name, expected in {
            "qweight": [len(self._tensors["qweight"]), qweight_columns],
            "qzeros": [groups, self.features // 8],
            "scales": [groups, self.features],
        }.items():
            if (shape := list(self._tensors[name].shape)) != expected:
                self.refuse(
                    f"{name} has shape {shape}, expected {expected} for 4 bits, k = {k}, "
                    f"{self.features} features and group_size {size}"
                )

    def unpack(self, words: Any, places: Sequence[int]) -> Any:
        """uint8, with eight columns for each of `words`."""
        arrays = self._arrays
        values = [_converted((words >> (4 * place)) & 15, arrays.uint8) for place in places]
        return arrays.stack(values, -1).reshape(len(words), -1)

    def weight(self, codes: Any, zeros: Any, pack: bool) -> Int4Weight:
        """A group that the op does not take becomes several that it does, with the same numbers."""
        k = codes.shape[1]
        sources = [column // self.group for column in range(0, k, math.gcd(k, self.group, 128))]
        scales = self._tensors["scales"]
        return Int4Weight(
            ops()["pack_int4"](codes) if pack else _contiguous(codes),
            _contiguous(scales[sources].T),
            _contiguous(_converted(zeros, scales.dtype)[sources].T),
        )


def _library_of(tensor: Any) -> str | None:
    packages = (base.__module__.partition(".")[0] for base in type(tensor).__mro__)
    return next((package for package in packages if package in ("torch", "numpy")), None)


def _converted(tensor: Any, dtype: Any) -> Any:
    return tensor.to(dtype) if hasattr(tensor, "to") else tensor.astype(dtype)


def _contiguous(tensor: Any) -> Any:
    return tensor.detach().contiguous() if hasattr(tensor, "contiguous") else tensor.copy(order="C")
