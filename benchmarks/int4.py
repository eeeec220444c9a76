"""Products with 4-bit weights, beside cuBLAS on the same weights in bfloat16."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import opkiln
import torch
import torch.nn.functional as F
from cases import Case

E2M1 = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
# The columns that share a scale, and its dtype.
FORMATS = {
    "int4": (128, torch.bfloat16),
    "MXFP4": (32, torch.float8_e8m0fnu),
    "NVFP4": (16, torch.float8_e4m3fn),
}


def random_weight(kind: str, n: int, k: int) -> tuple[Any, ...]:
    """Its values in bfloat16, then its op's tensors."""
    group, dtype = FORMATS[kind]
    codes = torch.randint(16, (n, k), dtype=torch.uint8)
    scales = ((0.5 + torch.rand(n, k // group)) / 128).to(dtype)
    table = torch.arange(-8, 8) if kind == "int4" else torch.tensor(E2M1)
    values = table.bfloat16()[codes.int()] * scales.bfloat16().repeat_interleave(group, 1)
    zeros = [torch.full_like(scales, 8)] if kind == "int4" else []
    return values, opkiln.pack_int4(codes), scales, *zeros


def product_case(kind: str, m: int, n: int, k: int, batch_invariant: bool = False) -> Case:
    op = opkiln.int4_linear if kind == "int4" else opkiln.fp4_linear

    def arrange(x: Any) -> Sequence[Any]:
        weight, *quantized = random_weight(kind, n, k)
        # In a list the peer's weight is not counted, so the codes alone rotate past L2.
        return x, [weight], *quantized

    def ours(x: Any, _weight: Any, *quantized: Any) -> Any:
        with opkiln.options(batch_invariant=batch_invariant):
            return op(x, *quantized, constant_weight=True)

    title = f"{op.name} {m}x{n}x{k}, {kind}" + ", batch-invariant" * batch_invariant
    peers = {"cuBLAS, bfloat16": lambda x, weight, *_: F.linear(x, *weight)}
    return Case(title, [(m, k)], ours, peers, arrange=arrange)


def int4() -> Iterator[Case]:
    # Few rows go first, as the clock stays low for a while after a product at the power limit.
    for m in (1, 16, 64, 512, 4096):
        for kind in FORMATS if m in (1, 16, 512) else ["int4"]:
            yield product_case(kind, m, 28672, 4096)
        if m in (1, 16, 512):
            yield product_case("int4", m, 4096, 14336)
        if m in (1, 512):
            yield product_case("int4", m, 4096, 14336, batch_invariant=True)
