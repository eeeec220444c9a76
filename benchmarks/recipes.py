"""The formulas of docs/recipes.md, each with the same work in eager PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import opkiln
import torch
import torch.nn.functional as F
from torch import Tensor

VOCABULARY = 151936


@dataclass(frozen=True)
class Recipe:
    name: str
    op: Any
    text: str
    names: str  # Of the operands, in the order that `peer` takes them.
    shapes: Callable[[int], Sequence[tuple[int, ...]]]  # For a number of tokens.
    peer: Callable[..., Any]
    tokens: tuple[int, int] = (32, 8192)  # In decode, and in prefill.
    # Turns random bfloat16 tensors of those shapes into the operands.
    arrange: Callable[..., Sequence[Tensor]] = lambda *tensors: tensors

    def run(self, *tensors: Tensor, **options: Any) -> Any:
        return self.op(self.text, dict(zip(self.names.split(), tensors, strict=True)), **options)


def normed(x: Tensor, eps: float = 1e-6) -> Tensor:
    return F.rms_norm(x.float(), x.shape[-1:], eps=eps)


def sandwich(x: Tensor, residual: Tensor, after: Tensor, before: Tensor) -> tuple[Tensor, Tensor]:
    total = residual + normed(x) * after
    return (normed(total) * before).to(x.dtype), total


def group_norm(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    return F.group_norm(x.flatten(1), len(w), w.flatten(), b.flatten()).view(x.shape)


def penalized(x: Tensor, counts: Tensor) -> Tensor:
    seen = counts > 0
    y = torch.where(seen, torch.where(x > 0, x / 1.2, x * 1.2), x)
    return (y - 0.1 * counts - 0.5 * seen).to(x.dtype)


def masked(x: Tensor, mask: Tensor) -> Tensor:
    bits = torch.arange(32, dtype=torch.int32, device=x.device)
    return x.masked_fill(mask >> bits & 1 == 0, -1e4)


def quantized(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = x.abs().amax(-1, keepdim=True).float().clamp(min=1e-10) / 127
    return (x / scale).round().to(torch.int8), scale


RECIPES = [
    Recipe(
        "Qwen3.5's gated norm",
        opkiln.rowwise,
        "x * rsqrt(mean(x * x) + 1e-6) * w * silu(z)",
        "x z w",
        lambda tokens: [(tokens, 32, 128), (tokens, 32, 128), (128,)],
        lambda x, z, w: (normed(x) * w * F.silu(z.float())).to(x.dtype),
    ),
    Recipe(
        "Mamba-2's gated norm",
        opkiln.rowwise,
        "g = x * silu(z); g * rsqrt(mean(g * g) + 1e-5) * w",
        "x z w",
        lambda tokens: [(tokens, 8, 1024), (tokens, 8, 1024), (8, 1024)],
        lambda x, z, w: (normed(x * F.silu(z.float()), 1e-5) * w).to(x.dtype),
    ),
    Recipe(
        "sandwich norm",
        opkiln.rowwise,
        "s = r + x * rsqrt(mean(x * x) + 1e-6) * a; s * rsqrt(mean(s * s) + 1e-6) * b, float32(s)",
        "x r a b",
        lambda tokens: [(tokens, 2560), (tokens, 2560), (2560,), (2560,)],
        sandwich,
        arrange=lambda x, r, a, b: (x, r.float(), a, b),
    ),
    Recipe(
        "group norm",
        opkiln.rowwise,
        "d = x - mean(x); d * rsqrt(mean(d * d) + 1e-5) * w + b",
        "x w b",
        lambda tokens: [(tokens, 32, 64), (32, 64), (32, 64)],
        group_norm,
    ),
    Recipe(
        "log-probabilities",
        opkiln.rowwise,
        "m = amax(x); float32(sum(where(index(-1) == token, x, 0)) - m - log(sum(exp(x - m))))",
        "x token",
        lambda tokens: [(tokens, VOCABULARY), (tokens, 1)],
        lambda x, token: x.log_softmax(-1, dtype=torch.float32).gather(-1, token),
        (32, 1024),
        lambda x, token: (x, torch.randint(VOCABULARY, token.shape)),
    ),
    Recipe(
        "penalties",
        opkiln.elementwise,
        "seen = counts > 0; y = where(seen, where(x > 0, x / 1.2, x * 1.2), x);"
        "y - 0.1 * counts - 0.5 * seen",
        "x counts",
        lambda tokens: [(tokens, VOCABULARY)] * 2,
        penalized,
        (32, 256),
        lambda x, counts: (x, counts.int().relu()),
    ),
    Recipe(
        "grammar mask",
        opkiln.rowwise,
        "where(mask >> index(-1) & 1, x, -1e4)",  # Finite, so that results can be compared.
        "x mask",
        lambda tokens: [(tokens, VOCABULARY // 32, 32), (tokens, VOCABULARY // 32, 1)],
        masked,
        (32, 256),
        lambda x, mask: (x, torch.randint(-(2**31), 2**31, mask.shape, dtype=torch.int32)),
    ),
    Recipe(
        "per-token int8",
        opkiln.rowwise,
        "scale = maximum(amax(abs(x)), 1e-10) / 127; int8(round(x / scale)), float32(scale)",
        "x",
        lambda tokens: [(tokens, 4096)],
        quantized,
    ),
]
