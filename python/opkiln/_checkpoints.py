"""The weights of quantised checkpoints, as the arguments of the ops that multiply by them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

from opkiln._core import ArgumentError
from opkiln._op import Op, ops
from opkiln._weights import arrays
from opkiln._weights.integers import read_awq, read_gptq
from opkiln._weights.layer import Layer
from opkiln._weights.weight import (
    LEAST_GROUP,
    SYMMETRIC_ZERO,
    Pair,
    QuantizedWeight,
    combined,
    common_block,
    fold_order,
    same_order,
    why_not_an_expert,
    why_unlike,
    with_block,
)


class QuantizedLinear:
    """A weight that is packed for its op. Calling it takes x and the op's options.

    Attributes:
        op: `int4_linear`, `fp4_linear` or `fp8_linear`.
        arguments: The op's tensors other than the input, by name.
        order: If not None, the op's input is `x[..., order]`.
        input_scale: If not None, the op's input is x quantised with this scale.
    """

    def __init__(self, weight: QuantizedWeight) -> None:
        if reason := why_unlike(weight, weight):
            raise ArgumentError(f"[QuantizedLinear] weight {reason}")
        weight = with_block(weight, _op_block([weight]))
        codes, scales = _packed(weight), arrays.contiguous(weight.scales)
        if weight.format == "fp8":
            name, tensors = "fp8_linear", {"weight": codes, "weight_scale": scales}
        elif weight.format == "int4":
            zeros = _op_zeros(weight.zeros, scales)
            name, tensors = "int4_linear", {"codes": codes, "scales": scales, "zeros": zeros}
        else:
            name, tensors = "fp4_linear", {"codes": codes, "scales": scales, "gain": weight.gain}
        self.op: Op = ops()[name]
        self.arguments = _present(tensors | {"bias": weight.bias})
        self.order: Any = weight.order
        self.input_scale: Any = weight.input_scale
        self._quantize = ops()["quantize_fp8"] if weight.format == "fp8" else None

    def __call__(self, x: Any, **options: Any) -> Any:
        if self.order is not None:
            _check_reordering("QuantizedLinear", x, self.order, options)
            x = x[..., self.order]
        if self._quantize is None:
            return self.op(x, **self.arguments, **options)
        if options.get("out_dtype") is None:
            options["out_dtype"] = x.dtype
        if self.input_scale is not None:
            stream = options.get("stream")
            x, _ = self._quantize(x, block=(-1, -1), scale=self.input_scale, stream=stream)
        return self.op(x, x_scale=self.input_scale, **self.arguments, **options)


class QuantizedExperts:
    """A layer of experts, packed for `moe`. Calling it takes x, ids, weights and the op's options.

    Args:
        experts: Each expert's ([gate; up], down), or (up, down) if it has no gate. Each is packed
            before the next is asked for.

    Attributes:
        op: `moe`.
        arguments: The op's tensors other than the input and the routing, and `gated`, by name.
        order: Under act-order, the columns of x in the order that the experts take them: [hidden]
            if they agree, and otherwise [experts, hidden].
    """

    def __init__(self, experts: Iterable[tuple[QuantizedWeight, QuantizedWeight]]) -> None:
        firsts, downs = _packed_experts(experts)
        self.op: Op = ops()["moe"]
        self.arguments = _stacked("gate_up", firsts) | _stacked("down", downs)
        self.arguments["gated"] = firsts[0].shape[0] != downs[0].shape[1]
        self.order: Any = firsts[0].order
        if not all(same_order(self.order, first.order) for first in firsts):
            unmoved = arrays.beside(firsts[0].codes, range(firsts[0].shape[1]), "int32")
            self.order = arrays.stack([unmoved if w.order is None else w.order for w in firsts])

    def __call__(self, x: Any, ids: Any, weights: Any, **options: Any) -> Any:
        if self.order is not None:
            _check_reordering("QuantizedExperts", x, self.order, options)
            if self.order.ndim == 2:
                return self._by_picks(x, ids, weights, **options)
            x = x[..., self.order]
        return self.op(x, ids=ids, weights=weights, **self.arguments, **options)

    def _by_picks(self, x: Any, ids: Any, weights: Any, out: Any = None, **options: Any) -> Any:
        """Each pick becomes a token of its own, with its columns in its expert's order."""
        if ids.ndim != 2 or x.ndim != 2 or len(ids) != len(x) or weights.shape != ids.shape:
            raise ArgumentError(
                f"[QuantizedExperts] x, ids and weights have shapes {list(x.shape)}, "
                f"{list(ids.shape)} and {list(weights.shape)}, expected [tokens, hidden] and "
                "twice [tokens, top_k]"
            )
        if out is not None and (out.shape, out.dtype) != (x.shape, x.dtype):
            raise ArgumentError(
                f"[QuantizedExperts] out is {arrays.dtype_of(out)} {list(out.shape)}, expected "
                f"{arrays.dtype_of(x)} {list(x.shape)}"
            )
        # The op skips a pick that is not held here, so any order serves for it.
        held = (ids - options.get("first_expert", 0)).clip(0, len(self.order) - 1)
        rows = arrays.along_rows(x[:, None], self.order[held])
        routing = {"ids": ids.reshape(-1, 1), "weights": weights.reshape(-1, 1)}
        picks = self.op(rows.reshape(-1, x.shape[1]), **routing, **self.arguments, **options)
        sums = picks.reshape(rows.shape).sum(1)
        if out is None:
            return sums
        out[...] = sums
        return out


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
        qzeros: int32 [groups, features / 8]. It may be None if `zero_point` is false.
        scales: [groups, features].
        config: The model's `quantization_config`, as a mapping or as the transformers object.
        pack: If false, the codes are left as uint8 [features, k], to be joined or sharded and
            then given to `pack_int4`.
    """
    tensors = {"qweight": qweight, "qzeros": qzeros, "scales": scales}
    layer = Layer("int4_from_awq", tensors, config, None)
    layer.config.require("quant_method", "awq")
    return _as_tuple(read_awq(layer), pack)


def int4_from_gptq(
    qweight: Any,
    qzeros: Any,
    scales: Any,
    g_idx: Any = None,
    *,
    config: Any,
    pack: bool = True,
    name: str | None = None,
) -> Int4Weight:
    """One layer of a 4-bit GPTQ checkpoint of the format "gptq" or "gptq_v2", without act-order.

    Args:
        qweight: int32 [k / 8, features], a PyTorch tensor or a NumPy array.
        qzeros: int32 [groups, features / 8].
        scales: [groups, features].
        g_idx: The group of each column, if the checkpoint has it. The groups must be in order:
            `read_weight` takes those that are not.
        config: The model's `quantization_config`, as a mapping or as the transformers object.
        pack: If false, the codes are left as uint8 [features, k], to be joined or sharded and
            then given to `pack_int4`.
        name: The layer's name in the checkpoint, for the config's `dynamic` rules.
    """
    tensors = {"qweight": qweight, "qzeros": qzeros, "scales": scales, "g_idx": g_idx}
    layer = Layer("int4_from_gptq", tensors, config, name)
    layer.config.require("quant_method", "gptq")
    weight = read_gptq(layer)
    if weight.order is not None:
        layer.refuse("g_idx is out of order, and act-order (desc_act) needs read_weight")
    return _as_tuple(weight, pack)


def _as_tuple(weight: QuantizedWeight, pack: bool) -> Int4Weight:
    weight = with_block(weight, _op_block([weight]))
    return Int4Weight(
        _packed(weight) if pack else arrays.contiguous(weight.codes),
        arrays.copy(weight.scales),
        arrays.copy(_op_zeros(weight.zeros, weight.scales)),
    )


def _packed(weight: QuantizedWeight) -> Any:
    if weight.format == "fp8":
        return arrays.contiguous(weight.codes)
    return ops()["pack_int4"](weight.codes)


def _op_block(weights: Sequence[QuantizedWeight]) -> Pair:
    """A block that fits into the weights' own, and that the op infers from the scales' shape."""
    kind, (features, k) = weights[0].format, weights[0].shape
    rows, columns = common_block(weights)
    if kind != "fp8":
        return 1, math.gcd(k, columns, 128) if kind == "int4" else LEAST_GROUP[kind]

    def side(block: int, size: int) -> int:
        # The op reads ceil(size / 128) scales as blocks of 128. Equal blocks of up to 64 are always
        # more than that, where those of 96 may not be.
        if block % 128 == 0:
            return 128 if block else size
        return math.gcd(block, size, 64)

    height = side(rows, features)
    # The fast kernels take a scale for each row, but not blocks of a few rows.
    return 1 if rows and height < 16 else height, side(columns, k)


def _op_zeros(zeros: Any, scales: Any) -> Any:
    dtype = arrays.dtype_of(scales)
    if zeros is None:
        return arrays.broadcast(arrays.beside(scales, [SYMMETRIC_ZERO], dtype), scales.shape)
    return arrays.contiguous(arrays.cast(zeros, dtype))


def _present(tensors: Mapping[str, Any]) -> dict[str, Any]:
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def _packed_experts(
    experts: Iterable[tuple[QuantizedWeight, QuantizedWeight]],
) -> tuple[list[QuantizedWeight], list[QuantizedWeight]]:
    """The first weights and the down weights, with their codes packed."""
    firsts: list[QuantizedWeight] = []
    downs: list[QuantizedWeight] = []

    def refuse(reason: str) -> NoReturn:
        raise ArgumentError(f"[QuantizedExperts] {reason}")

    if not isinstance(experts, Iterable):
        refuse(f"experts is of type {type(experts).__name__}, expected pairs of weights")
    for number, expert in enumerate(experts):
        if not isinstance(expert, Sequence) or len(expert) != 2:
            refuse(f"expert {number} is not a pair of weights")
        first, down = expert
        model = firsts[0] if firsts else first
        if reason := why_unlike(model, first):
            refuse(f"expert {number}: the first weight {reason}")
        if reason := why_not_an_expert(first, down):
            refuse(f"expert {number}: {reason}")
        if firsts and (first.shape, down.shape) != (model.shape, downs[0].shape):
            refuse(
                f"expert {number} has the shapes {list(first.shape)} and {list(down.shape)}, "
                f"expected {list(model.shape)} and {list(downs[0].shape)}"
            )
        for kept, weight in zip((firsts, downs), fold_order(first, down), strict=True):
            kept.append(replace(weight, codes=_packed(weight)))
    if not firsts:
        refuse("there are no experts")
    return firsts, downs


def _stacked(name: str, weights: Sequence[QuantizedWeight]) -> dict[str, Any]:
    stacks = combined(weights, _op_block(weights), arrays.stack)
    scales = arrays.contiguous(stacks.pop("scales"))
    if weights[0].format == "int4":
        stacks["zeros"] = _op_zeros(stacks["zeros"], scales)
    tensors = {f"w_{name}": arrays.stack([w.codes for w in weights]), f"{name}_scale": scales}
    return _present(tensors | {f"{name}_{part}": stack for part, stack in stacks.items()})


def _check_reordering(caller: str, x: Any, order: Any, options: Mapping[str, Any]) -> None:
    """The op cannot make these checks, since it sees x only after its library has reordered it."""
    if (shape := list(getattr(x, "shape", ())))[-1:] != [order.shape[-1]]:
        raise ArgumentError(f"[{caller}] x has shape {shape}, expected {order.shape[-1]} columns")
    if options.get("stream") is not None:
        raise ArgumentError(f"[{caller}] act-order runs on the current stream: leave out stream")
