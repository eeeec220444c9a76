"""From the indexer's queries to the slots that sparse attention reads, over shuffled pages."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import opkiln
import torch
from cases import Case, inductor

PAGE_SIZE, D, KEPT = 64, 128, 2048


def indexer_case(batch: int, queries: int, keys: int, heads: int = 64) -> Case:
    """The peer has the same keys in a dense bfloat16 cache, and stops at the best scores."""
    order = torch.randperm(batch * keys // PAGE_SIZE)
    table, lens = order.argsort().view(batch, -1).int(), torch.full((batch,), keys).int()
    offsets = torch.arange(batch + 1).int() * queries if queries > 1 else None
    is_hidden = torch.arange(keys) > torch.arange(keys - queries, keys)[:, None]
    scores = torch.empty(batch * queries, keys)

    def arrange(q: Any, weights: Any, dense: Any) -> Sequence[Any]:
        codes, scales = opkiln.quantize_fp8(dense)
        # As vLLM keeps them: each page has its keys, and then their scales.
        parts = [part.view(torch.uint8).view(len(order), -1) for part in (codes, scales)]
        cache, k_scales = torch.cat(parts, 1)[order].split([PAGE_SIZE * D, PAGE_SIZE * 4], 1)
        cache = cache.view(codes.dtype).unflatten(1, (PAGE_SIZE, D))
        q = q.to(codes.dtype)
        return q, weights, cache, k_scales.view(torch.float32), codes.to(dense.dtype), scales

    def ours(q: Any, weights: Any, cache: Any, k_scales: Any, *_: Any) -> Any:
        lengths, sequences = opkiln.indexer_scores(
            q, weights, cache, table, lens, scores, offsets, k_scales=k_scales
        )
        paging = {"page_table": table, "page_size": PAGE_SIZE, "sequences": sequences}
        return opkiln.top_k(scores, k=KEPT, sorted=False, lengths=lengths, **paging)[0]

    def by_products(q: Any, weights: Any, _cache: Any, _k: Any, dense: Any, scales: Any) -> Any:
        products = q.to(dense.dtype).view(batch, -1, D) @ dense.mT
        weighted = products.view(-1, heads, keys).relu() * weights[..., None].float()
        rated = weighted.sum(1).view(batch, queries, keys) * scales.mT
        return rated.masked_fill(is_hidden, -torch.inf).flatten(0, 1).topk(KEPT, sorted=False)[0]

    return Case(
        f"indexer and top_k, {batch}x{queries} over {keys}, {heads} heads "
        f"({batch * keys * (D + 4) / 1e6:.0f} MB)",
        [(batch * queries, heads, D), (batch * queries, heads), (batch, keys, D)],
        ours,
        {"eager": by_products, "Inductor": inductor(by_products)},
        arrange=arrange,
        is_random=True,  # The two give the same scores in different orders.
    )


def indexer() -> Iterator[Case]:
    yield indexer_case(16, 1, 32768)
    yield indexer_case(16, 1, 32768, heads=32)
    yield indexer_case(1, 1, 131072)
    yield indexer_case(128, 1, 8192)
    yield indexer_case(16, 2, 32768)
    yield indexer_case(1, 1024, 32768)
