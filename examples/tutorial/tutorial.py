"""The tutorial's three ops. `python tutorial.py` checks them, and times them on a GPU."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import opkiln
import torch

HERE = Path(__file__).parent


def define_rms_norm(name: str = "tutorial_rms_norm", **options: Any) -> opkiln.Op:
    return opkiln.define(
        name + "(x: float[rows..., n], weight: x[n], eps: number = 1e-6) -> (y: x[rows..., n])",
        static=["n"],
        source=HERE / "rms_norm.cuh",
        constants={
            "chunks": [2, 1, 4],  # of 8 elements, for each thread
            "blocks": "where(architecture >= 90, clamp(ceil(n * x_bytes / 32768), 1, 8), 1)",
            "row_threads": "where(blocks > 1, 512, minimum(32 * ceil(n / (256 * chunks)), 1024))",
            "block_rows": "where(n > 256 * chunks, 1, floor(1024 * chunks / maximum(n, 64)))",
        },
        threads="where(block_rows == 1, row_threads, 128)",
        cluster="blocks",
        resident_blocks="minimum(blocks, 2)",
        grid="ceil(rows / block_rows) * blocks",
        reference=lambda x, weight, eps: torch.rms_norm(x, weight.shape, weight, eps),
        **options,
    )


def define_matmul(name: str = "tutorial_matmul", **options: Any) -> opkiln.Op:
    return opkiln.define(
        name + "(a: half[m, k], b: a[n, k]) -> (c: a[m, n])",
        source=HERE / "matmul.cuh",
        constants={"tile_m": 128, "tile_n": ["where(architecture == 90, 256, 128)", 192, 64]},
        tiles={"a": "m", "b": "n"},
        threads="2 * tile_m",
        grid="minimum(sm_count, ceil(m / tile_m) * ceil(n / tile_n))",
        flops="2 * m * n * k",
        reference=lambda a, b: a @ b.T,
        **options,
    )


def causal_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    k, v = (t.repeat_interleave(q.size(2) // k.size(2), dim=2) for t in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / q.size(-1) ** 0.5
    seen = torch.ones_like(scores, dtype=torch.bool).tril(k.size(1) - q.size(1))
    weights = scores.masked_fill(~seen, -torch.inf).softmax(-1).nan_to_num()
    return torch.einsum("bhqk,bkhd->bqhd", weights, v)


def define_attention(name: str = "tutorial_attention", **options: Any) -> opkiln.Op:
    return opkiln.define(
        name + "(q: half[batch, sq, heads, d], k: q[batch, sk, kv_heads, d], "
        "v: q[batch, sk, kv_heads, d]) -> (o: q[batch, sq, heads, d])",
        static=["heads", "kv_heads", "d"],
        source=HERE / "attention.cuh",
        constants={
            "tile_rows": ["where(architecture == 90, 192, 128)", 128],
            "tile_keys": "where(architecture == 90, 128, 64)",
        },
        tiles={"q": "sq", "k": "sk", "v": "sk"},
        threads="2 * tile_rows",
        grid="minimum(sm_count, batch * heads * ceil(sq / tile_rows))",
        requires="where(floor(heads / kv_heads) * kv_heads == heads, 1, 0)",
        reference=causal_attention,
        slack=2,  # the weights are rounded to 16 bits
        **options,
    )


def main() -> None:
    calls = [
        (define_rms_norm(), [(539, 1536), (1536,)]),
        (define_matmul(), [(1000, 1024), (777, 1024)]),
        (define_attention(), [(2, 500, 8, 128), (2, 500, 2, 128), (2, 500, 2, 128)]),
    ]
    for op, shapes in calls:
        fakes = [opkiln.fake(shape, "bfloat16") for shape in shapes]
        print(op.name, op.check(*fakes), op.profile(*fakes), sep="\n  ")


if __name__ == "__main__":
    main()
