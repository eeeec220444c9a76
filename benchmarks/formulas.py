"""Row formulas and top_k, beside eager PyTorch and what torch.compile makes of them."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import opkiln
import torch
from cases import Case, inductor
from recipes import RECIPES
from stopwatch import Contender


def formulas() -> Iterator[Case]:
    def peers(peer: Contender) -> dict[str, Contender]:
        return {"eager": peer, "Inductor": inductor(peer)}

    for recipe in RECIPES:
        for tokens in recipe.tokens:
            name, shapes = f"{recipe.name}, {tokens} tokens", recipe.shapes(tokens)
            yield Case(name, shapes, recipe.run, peers(recipe.peer), arrange=recipe.arrange)

    def case(text: str, shape: tuple[int, int], peer: Contender, *, axis: int = 1) -> Case:
        def ours(x: Any) -> Any:
            return opkiln.rowwise(text, {"x": x.transpose(axis, 1)})

        name = f"`{text}` along axis {axis} of {shape[0]}x{shape[1]}"
        return Case(name, [shape], ours, peers(peer))

    yield case("sum(x)", (16384, 4096), lambda x: x.sum(0)[:, None], axis=0)
    yield case("sum(x * x)", (1, 1 << 27), lambda x: x.float().square().sum(1, keepdim=True))
    yield case("cumsum(x)", (8192, 4096), lambda x: x.float().cumsum(1).to(x.dtype))
    yield case("argmax(x)", (64, 151936), lambda x: x.argmax(1, keepdim=True))


def top_k() -> Iterator[Case]:
    for rows, n, k, dtype in [
        (64, 131072, 2048, torch.float32),
        (2048, 32768, 2048, torch.float32),
        (1, 1 << 20, 4096, torch.float32),
        (64, 151936, 20, torch.bfloat16),
        (8192, 256, 8, torch.float32),
    ]:
        ours = partial(lambda x, k: opkiln.top_k(x, k=k)[0], k=k)
        peers: dict[str, Contender] = {"eager": partial(lambda x, k: x.topk(k).values, k=k)}
        name = f"top_k {k} of {rows}x{n}, {str(dtype).removeprefix('torch.')}"
        yield Case(name, [(rows, n)], ours, peers, dtype)
