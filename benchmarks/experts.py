"""The experts of Qwen3-30B-A3B and gpt-oss-20b, beside the same work on torch._grouped_mm."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import opkiln
import torch
import torch.nn.functional as F
from cases import Case, inductor
from int4 import random_weight

EXPERTS, TOP_K, HIDDEN, FFN = 128, 8, 2048, 768


def grouped_case(rows_each: int) -> Case:
    picks = torch.randint(EXPERTS, (EXPERTS * rows_each,))
    starts = F.pad(picks.bincount(minlength=EXPERTS).cumsum(0), (1, 0)).int()
    ends = starts[1:].clone()
    return Case(
        f"grouped_matmul, about {rows_each} rows a group",
        [(len(picks), HIDDEN), (EXPERTS, 2 * FFN, HIDDEN)],
        lambda a, weight: opkiln.grouped_matmul(a, weight.mT, starts),
        {"_grouped_mm": lambda a, weight: torch._grouped_mm(a, weight.mT, ends)},
    )


def gate(both: Any) -> Any:
    gates, values = both.chunk(2, -1)
    return F.silu(gates) * values


def combine(results: Any, rows: Any, weights: Any) -> Any:
    picked = results.index_select(0, rows).unflatten(0, weights.shape)
    return torch.bmm(weights.to(results.dtype)[:, None], picked)[:, 0]


def fusable_combine(results: Any, rows: Any, weights: Any) -> Any:
    return (results[rows.view(weights.shape)] * weights[..., None]).sum(1).to(results.dtype)


def torch_layer(gating: Callable[..., Any], combining: Callable[..., Any], *tensors: Any) -> Any:
    x, gate_up, down, ids, weights = tensors
    sorted_ids, order = ids.flatten().sort(stable=True)
    every = torch.arange(len(down), dtype=ids.dtype)
    ends = torch.searchsorted(sorted_ids, every, right=True, out_int32=True)
    hidden = gating(torch._grouped_mm(x.index_select(0, order // ids.size(1)), gate_up.mT, ends))
    rows = torch.empty_like(order).scatter_(0, order, torch.arange(len(order)))
    return combining(torch._grouped_mm(hidden, down.mT, ends), rows, weights)


def layer_case(tokens: int) -> Case:
    weights, ids = torch.rand(tokens, EXPERTS).topk(TOP_K)
    megabytes = len(ids.unique()) * 3 * FFN * HIDDEN * 2 / 1e6

    def arrange(x: Any, gate_up: Any, down: Any) -> Sequence[Any]:
        return x, gate_up.mul_(HIDDEN**-0.5), down.mul_(FFN**-0.5), ids.int(), weights

    return Case(
        f"moe {tokens}x{HIDDEN} ({megabytes:.0f} MB of weights chosen)",
        [(tokens, HIDDEN), (EXPERTS, 2 * FFN, HIDDEN), (EXPERTS, HIDDEN, FFN)],
        opkiln.moe,
        {
            "_grouped_mm": partial(torch_layer, gate, combine),
            "_grouped_mm and Inductor": partial(
                torch_layer, inductor(gate), inductor(fusable_combine)
            ),
        },
        arrange=arrange,
    )


def mxfp4_case(tokens: int) -> Case:
    """gpt-oss-20b's sizes. The peer has the same weights in bfloat16."""

    def stacked(n: int) -> list[Any]:
        each = [random_weight("MXFP4", n, 2880) for _ in range(32)]
        return [torch.stack(tensors) for tensors in zip(*each, strict=True)]

    values, codes, scales = zip(stacked(5760), stacked(2880), strict=True)

    def arrange(x: Any) -> Sequence[Any]:
        weights, ids = torch.rand(tokens, 32).topk(4)
        return x, ids.int(), weights

    def peer(x: Any, *picks: Any) -> Any:
        return torch_layer(gate, combine, x, *values, *picks)

    def ours(x: Any, ids: Any, weights: Any) -> Any:
        return opkiln.moe(x, codes[0], codes[1], ids, weights, scales[0], scales[1])

    title = f"moe {tokens}x2880, MXFP4"
    return Case(title, [(tokens, 2880)], ours, {"_grouped_mm, bfloat16": peer}, arrange=arrange)


def experts() -> Iterator[Case]:
    for rows_each in (4, 256):
        yield grouped_case(rows_each)
    for tokens in (1, 32, 1024, 4096):
        yield layer_case(tokens)
    for tokens in (1, 32, 4096):
        yield mxfp4_case(tokens)
