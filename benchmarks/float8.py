"""Products of float8 inputs, beside cuBLAS."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import opkiln
import torch
from cases import Case


def product_case(m: int, n: int, k: int, by_blocks: bool) -> Case:
    def arrange(x: Any, weight: Any) -> Sequence[Any]:
        if by_blocks:  # In the layouts that cuBLAS requires.
            scales = torch.rand(k // 128, m).T, torch.rand(n // 128, k // 128).T
        else:
            scales = torch.rand(m, 1), torch.rand(1, n)
        return x.to(torch.float8_e4m3fn), weight.to(torch.float8_e4m3fn).T, *scales

    def peer(*arguments: Any) -> Any:
        return torch._scaled_mm(*arguments, out_dtype=torch.bfloat16)

    return Case(
        f"scaled_matmul {m}x{n}x{k}, {'block' if by_blocks else 'row'} scales",
        [(m, k), (n, k)],
        opkiln.scaled_matmul,
        {"_scaled_mm": peer},
        arrange=arrange,
    )


def linear_case(m: int, n: int, k: int) -> Case:
    """Rows in bfloat16, beside a launch that quantises them first."""

    def arrange(x: Any, weight: Any) -> Sequence[Any]:
        return x, *opkiln.quantize_fp8(weight, block=(128, 128))

    def ours(x: Any, weight: Any, scales: Any) -> Any:
        return opkiln.fp8_linear(x, weight, None, scales, constant_weight=True)

    def in_two_calls(x: Any, weight: Any, scales: Any) -> Any:
        codes, x_scale = opkiln.quantize_fp8(x)
        return opkiln.fp8_linear(codes, weight, x_scale, scales, constant_weight=True)

    title, peers = f"fp8_linear {m}x{n}x{k}, bfloat16 rows", {"our two calls": in_two_calls}
    return Case(title, [(m, k), (n, k)], ours, peers, arrange=arrange, tolerance=0.05)


def float8() -> Iterator[Case]:
    # Few rows go first, as the clock stays low for a while after a product at the power limit.
    for m in (1, 8, 32):
        yield linear_case(m, 6144, 4096)
    for m in (16, 128, 512, 4096):
        yield product_case(m, 4096, 7168, by_blocks=False)
        yield product_case(m, 7168, 16384, by_blocks=True)
