"""A layer's tensors and config as a format's reader sees them, behind checks that name them."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

from opkiln._core import ArgumentError
from opkiln._weights import arrays
from opkiln._weights.weight import QuantizedWeight

# Some writers store the KV cache's scales with the projection that fills it.
CACHE_SCALES = frozenset({"k_scale", "v_scale", "kv_scale", "q_scale", "output_scale"})


class Settings:
    """A quantization_config, or a part of one."""

    def __init__(
        self, values: Mapping[str, Any], refuse: Callable[[str], NoReturn], path: str = ""
    ) -> None:
        self.values, self._refuse, self._path = values, refuse, path

    def get(self, *names: str) -> Any:
        """Under the first of its names that is set. Enums and capitals are made plain."""
        value = next((self.values[n] for n in names if self.values.get(n) is not None), None)
        value = getattr(value, "value", value)
        return value.lower() if isinstance(value, str) else value

    def require(self, names: str | Sequence[str], *supported: Any) -> Any:
        """The setting, which is the first supported value if the config leaves it out."""
        names = [names] if isinstance(names, str) else names
        for name in names:
            if (value := self.get(name)) is not None and value not in supported:
                choices = " or ".join(map(repr, supported))
                self._refuse(f"{self._path}{name} is {value!r}, and only {choices} is supported")
        value = self.get(*names)
        return supported[0] if value is None else value

    def forbid(self, name: str) -> None:
        if self.get(name):
            self._refuse(f"{self._path}{name} is set, which is not supported")

    def part(self, name: str) -> Settings:
        """The mapping under this name, which is empty if the config leaves it out."""
        values = self.values.get(name) or {}
        if not isinstance(values, Mapping):
            self._refuse(f"{self._path}{name} is {values!r}, expected a mapping")
        return Settings(values, self._refuse, f"{self._path}{name}.")

    def updated(self, changes: Mapping[str, Any]) -> Settings:
        return Settings({**self.values, **changes}, self._refuse, self._path)

    def sides(self, name: str) -> tuple[int, int]:
        value = self.get(name)
        is_pair = isinstance(value, list | tuple) and len(value) == 2
        if not is_pair or not all(type(side) is int and side > 0 for side in value):
            self._refuse(f"{self._path}{name} is {value!r}, expected two positive integers")
        return value[0], value[1]


class Layer:
    """It notes which tensors are read, since one that is left over may change the result."""

    def __init__(
        self, caller: str, tensors: Any, config: Any, name: str | None, label: str = ""
    ) -> None:
        """Errors give `label` where the name is not known."""
        self.caller, self.name, self.tensors = caller, name, tensors
        self._heading = f"[{caller}] {name or label}: " if name or label else f"[{caller}] "
        if not isinstance(tensors, Mapping):
            self.refuse(f"tensors is of type {type(tensors).__name__}, expected a mapping")
        values = _as_mapping(config)
        if isinstance(values, Mapping):
            values = _as_mapping(values.get("quantization_config", values))
        if not isinstance(values, Mapping):
            self.refuse(f"config is {values!r}, expected a model's quantization_config")
        self.config = Settings(values, self.refuse)
        self._read: set[str] = set()
        self._place: str | None = None

    def refuse(self, reason: str) -> NoReturn:
        raise ArgumentError(self._heading + reason)

    def is_named(self, pattern: str) -> bool:
        """Whether a regular expression matches the start of the layer's name."""
        try:
            return re.match(pattern, self.name or "") is not None
        except re.error as error:
            self.refuse(f"the config's pattern {pattern!r} is no regular expression: {error}")

    def has(self, suffix: str) -> bool:
        return suffix in self.tensors and self.tensors[suffix] is not None

    def first_of(self, *suffixes: str) -> str:
        """The name that this checkpoint has for a tensor."""
        return next(filter(self.has, suffixes), suffixes[0])

    def skip(self, *suffixes: str) -> None:
        self._read.update(suffixes)

    def tensor(self, suffix: str, *dtypes: str, axes: int | None = None) -> Any:
        if not self.has(suffix):
            self.refuse(f"{suffix} is missing")
        tensor = self.tensors[suffix]
        self._read.add(suffix)
        if (library := arrays.library_of(tensor)) is None or not hasattr(tensor, "shape"):
            kind = type(tensor).__name__
            self.refuse(f"{suffix} is of type {kind}, expected a PyTorch tensor or a NumPy array")
        self._place = self._place or arrays.place_of(tensor)
        if (place := arrays.place_of(tensor)) != self._place:
            self.refuse(f"{suffix} is {place}, expected {self._place} as the others are")
        if (dtype := arrays.dtype_of(tensor)) not in dtypes:
            self.refuse(f"{suffix} has dtype {dtype}, expected {' or '.join(dtypes)}")
        if axes is not None and (tensor.ndim != axes or 0 in tensor.shape):
            self.refuse(
                f"{suffix} has shape {list(tensor.shape)}, expected {axes} axes, none empty"
            )
        return tensor.detach() if library == "torch" else tensor

    def expect(self, suffix: str, tensor: Any, shape: Sequence[int], why: str = "") -> None:
        if list(tensor.shape) != list(shape):
            self.refuse(f"{suffix} has shape {list(tensor.shape)}, expected {list(shape)}{why}")

    def grid(self, suffix: str, shape: Sequence[int], block: Sequence[int], *dtypes: str) -> Any:
        """A matrix with an element for each block. Writers differ in which axes of 1 they keep."""
        tensor = self.tensor(suffix, *dtypes)
        counts = [-(-size // side) for size, side in zip(shape, block, strict=True)]
        if [n for n in tensor.shape if n != 1] != [n for n in counts if n != 1]:
            why = f" for a weight {list(shape)} in blocks of {block[0]} x {block[1]}"
            self.expect(suffix, tensor, counts, why)
        return tensor.reshape(counts)

    def factor(self, suffix: str) -> Any:
        """A single positive number, as float32 [1]."""
        tensor = self.tensor(suffix, *arrays.FLOATS)
        if any(size != 1 for size in tensor.shape):
            self.refuse(f"{suffix} has shape {list(tensor.shape)}, expected a single number")
        if not 0 < tensor.item() < float("inf"):
            self.refuse(f"{suffix} is {tensor.item()}, expected a finite number above 0")
        return arrays.cast(tensor.reshape(1), "float32")

    def finish(self, weight: QuantizedWeight) -> QuantizedWeight:
        """Adds the bias, which every format stores alike."""
        if self.has("bias"):
            weight = replace(weight, bias=self.tensor("bias", *arrays.FLOATS))
            self.expect("bias", weight.bias, weight.shape[:1])
        self.refuse_unread()
        return weight

    def refuse_unread(self) -> None:
        for suffix in self.tensors:
            if suffix not in self._read and suffix not in CACHE_SCALES and self.has(suffix):
                self.refuse(f"the tensor {suffix} is not supported in this format")


def _as_mapping(config: Any) -> Any:
    return config.to_dict() if hasattr(config, "to_dict") else config
