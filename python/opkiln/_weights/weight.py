"""A quantised weight in the one form that every format is read into."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, Literal

from opkiln._core import ArgumentError
from opkiln._weights import arrays

Format = Literal["int4", "mxfp4", "nvfp4", "fp8"]
Pair = tuple[int, int]

# The fewest columns that the ops let a scale cover.
LEAST_GROUP: dict[Format, int] = {"int4": 16, "mxfp4": 32, "nvfp4": 16, "fp8": 1}
SYMMETRIC_ZERO = 8
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6)


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """One layer's weight and bias, with a byte for each code, so that it can be joined and cut.

    `read_weight` makes one, and `QuantizedLinear` or `QuantizedExperts` packs it for the ops.

    Attributes:
        format: "int4", "mxfp4", "nvfp4" or "fp8".
        shape: (features, k).
        block: The rows and columns that share a scale. Blocks at the edges may be partial.
        zeros: The int4 code that stands for 0 in each block, or None where all are 8.
        gain: NVFP4's second scale, for each row.
        order: Under act-order, the column of x that each column of the codes multiplies.
        input_scale: The static scale of an fp8 layer's input.
    """

    format: Format
    shape: Pair
    block: Pair
    codes: Any = field(repr=False)
    scales: Any = field(repr=False)
    zeros: Any = field(default=None, repr=False)
    gain: Any = field(default=None, repr=False)
    bias: Any = field(default=None, repr=False)
    order: Any = field(default=None, repr=False)
    input_scale: Any = field(default=None, repr=False)

    def join(self, *others: QuantizedWeight) -> QuantizedWeight:
        """This weight's rows and then those of the others, each with its own scales and bias.

        Static input scales become the largest of them.
        """
        parts = (self, *others)
        for number, part in enumerate(others, 1):
            if reason := _why_not_joined(self, part):
                raise ArgumentError(f"[QuantizedWeight.join] part {number} {reason}")
        *starts, features = accumulate(part.shape[0] for part in parts)
        rows, columns = common_block(parts)
        block = math.gcd(rows, *starts) or features, columns or self.shape[1]
        return replace(
            self,
            shape=(features, self.shape[1]),
            block=block,
            codes=arrays.concatenate([part.codes for part in parts]),
            input_scale=max((part.input_scale for part in parts), key=lambda s: float(s or 0)),
            **combined(parts, block, arrays.concatenate),
        )

    def shard(self, *, rows: slice = slice(None), columns: slice = slice(None)) -> QuantizedWeight:
        """A copy of these rows and columns. The bias goes with the shard that has column 0."""
        down, across = _span("rows", rows, self.shape[0]), _span("columns", columns, self.shape[1])
        least = LEAST_GROUP[self.format]
        if across.start % least or across.stop % least:
            raise ArgumentError(
                f"[QuantizedWeight.shard] columns is {across.start}:{across.stop}, expected "
                f"multiples of {least} for {self.format}"
            )
        if self.order is not None and len(across) < self.shape[1]:
            raise ArgumentError(
                "[QuantizedWeight.shard] the columns of an act-order weight cannot be cut, since "
                "each group is spread over all of them"
            )
        height, width = common_block([self])
        block = (
            math.gcd(height, down.start) if height else self.shape[0],
            math.gcd(width, across.start) if width else self.shape[1],
        )
        fine = with_block(self, block)

        def cut(tensor: Any, sides: Pair = (1, 1)) -> Any:
            if tensor is None:
                return None
            spans = zip((down, across)[: tensor.ndim], sides, strict=False)
            return arrays.copy(
                tensor[tuple(slice(s.start // n, -(-s.stop // n)) for s, n in spans)]
            )

        return replace(
            self,
            shape=(len(down), len(across)),
            block=block,
            codes=cut(self.codes),
            scales=cut(fine.scales, block),
            zeros=cut(fine.zeros, block),
            gain=cut(self.gain),
            bias=cut(self.bias) if across.start == 0 else None,
        )

    def dequantize(self) -> Any:
        """The values in float32, [features, k], with the columns in the order of x."""
        each = with_block(self, (1, 1))
        if self.format in ("mxfp4", "nvfp4"):
            values = arrays.beside(self.codes, _E2M1, "float32")[arrays.cast(self.codes, "int32")]
        else:
            values = arrays.cast(self.codes, "float32")
        if self.format == "int4":
            values -= SYMMETRIC_ZERO if each.zeros is None else each.zeros
        values *= arrays.cast(each.scales, "float32")
        if self.gain is not None:
            values *= self.gain[:, None]
        return values if self.order is None else arrays.take(values, self.order.argsort(), 1)


def common_block(weights: Sequence[QuantizedWeight]) -> Pair:
    """The largest block that fits into those of all. A side is 0 where no scale ever changes."""

    def side(axis: int) -> int:
        return math.gcd(*(w.block[axis] for w in weights if w.block[axis] < w.shape[axis]))

    return side(0), side(1)


def with_block(weight: QuantizedWeight, block: Pair) -> QuantizedWeight:
    """The same values, with scales and zeros repeated for a block that fits into the weight's."""
    scales, zeros = weight.scales, weight.zeros
    for axis, (size, old, new) in enumerate(zip(weight.shape, weight.block, block, strict=True)):
        if min(old, size) != min(new, size):
            sources = [start // old for start in range(0, size, new)]
            scales, zeros = _taken((scales, zeros), sources, axis)
    return replace(weight, block=block, scales=scales, zeros=zeros)


def with_rows(weight: QuantizedWeight, rows: Sequence[int]) -> QuantizedWeight:
    """The weight with its rows in another order."""
    w = with_block(weight, (1, weight.block[1]))
    codes, scales, zeros, gain, bias = _taken((w.codes, w.scales, w.zeros, w.gain, w.bias), rows, 0)
    return replace(w, codes=codes, scales=scales, zeros=zeros, gain=gain, bias=bias)


def fold_order(
    first: QuantizedWeight, down: QuantizedWeight
) -> tuple[QuantizedWeight, QuantizedWeight]:
    """An expert whose first weight gives its results in the order that `down` takes them in."""
    if down.order is None:
        return first, down
    order = down.order.tolist()
    rows = [half + row for half in range(0, first.shape[0], len(order)) for row in order]
    return with_rows(first, rows), replace(down, order=None)


def combined(
    weights: Sequence[QuantizedWeight], block: Pair, combine: Callable[[Sequence[Any]], Any]
) -> dict[str, Any]:
    """The scales, zeros, gains and biases of several weights, each concatenated or stacked."""
    weights = [with_block(weight, block) for weight in weights]

    def gathered(name: str, missing: int = 0) -> Any:
        tensors = [getattr(weight, name) for weight in weights]
        dtypes = {arrays.dtype_of(tensor) for tensor in tensors if tensor is not None}
        if not dtypes:
            return None
        dtype = dtypes.pop() if len(dtypes) == 1 else "float32"
        for place, weight in enumerate(weights):
            if tensors[place] is None:
                shape = weight.scales.shape if name == "zeros" else weight.shape[:1]
                filler = arrays.beside(weight.scales, [missing], dtype)
                tensors[place] = arrays.broadcast(filler, shape)
        return combine([arrays.cast(tensor, dtype) for tensor in tensors])

    zeros = gathered("zeros", SYMMETRIC_ZERO)
    return {"zeros": zeros} | {name: gathered(name) for name in ("scales", "gain", "bias")}


def same_order(one: Any, other: Any) -> bool:
    return one is other if one is None or other is None else bool((one == other).all())


def why_unlike(first: QuantizedWeight, other: object) -> str | None:
    """What keeps two weights out of one call, whatever their shapes."""
    if not isinstance(other, QuantizedWeight):
        return f"is of type {type(other).__name__}, expected a QuantizedWeight"
    if other.format != first.format:
        return f"has the format {other.format}, expected {first.format}"
    place, expected = arrays.place_of(other.codes), arrays.place_of(first.codes)
    return None if place == expected else f"holds {place}, expected {expected}"


def why_not_an_expert(first: QuantizedWeight, down: QuantizedWeight) -> str | None:
    if reason := why_unlike(first, down):
        return f"the down weight {reason}"
    hidden, ffn = down.shape
    if first.shape not in ((2 * ffn, hidden), (ffn, hidden)):
        return (
            f"the first weight has shape {list(first.shape)}, expected {[2 * ffn, hidden]}, or "
            f"{[ffn, hidden]} with no gate, to match the down weight"
        )
    return None


def _why_not_joined(first: QuantizedWeight, other: QuantizedWeight) -> str | None:
    if reason := why_unlike(first, other):
        return reason
    if other.shape[1] != first.shape[1]:
        return f"has {other.shape[1]} columns, expected {first.shape[1]}"
    if not same_order(first.order, other.order):
        return "has another act-order than part 0, so it needs a product of its own"
    if (other.input_scale is None) != (first.input_scale is None):
        return "and part 0 differ in whether the input's scale is static"
    return None


def _taken(tensors: Iterable[Any], indices: Sequence[int], axis: int) -> list[Any]:
    return [None if each is None else arrays.take(each, indices, axis) for each in tensors]


def _span(name: str, part: slice, size: int) -> range:
    if isinstance(part, slice) and part.step in (None, 1):
        start, stop = part.start or 0, size if part.stop is None else part.stop
        if 0 <= start < stop <= size:
            return range(start, stop)
    raise ArgumentError(
        f"[QuantizedWeight.shard] {name} is {part!r}, expected a slice within 0:{size} that is "
        "not empty and has no step"
    )
