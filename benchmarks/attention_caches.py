"""paged_attention over fp8 caches and DeepSeek's latent cache, in shuffled pages."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import opkiln
import torch
from cases import Case


def float8_case(batch: int, queries: int, keys: int, constant_indices: bool = False) -> Case:
    """The peer is opkiln over the same numbers in a bfloat16 cache."""
    pages = batch * keys // 16
    table, lens = torch.randperm(pages).view(batch, -1).int(), torch.full((batch,), keys).int()
    offsets = torch.arange(batch + 1).int() * queries if queries > 1 else None

    def arrange(q: Any, *caches: Any) -> Sequence[Any]:
        narrow = [cache.to(torch.float8_e4m3fn) for cache in caches]
        return q, *narrow, *(cache.to(q.dtype) for cache in narrow)

    def attend(q: Any, k: Any, v: Any) -> Any:
        return opkiln.paged_attention(
            q, k, v, table, lens, offsets, constant_indices=constant_indices
        )

    return Case(
        f"fp8 cache, {batch}x{queries} over {keys}{', constant indices' * constant_indices}",
        [(batch * queries, 32, 128), *[(pages, 16, 8, 128)] * 2],
        lambda q, k, v, _k, _v: attend(q, k, v),
        {"bfloat16 cache": lambda q, _k, _v, k, v: attend(q, k, v)},
        arrange=arrange,
    )


def float8_queries_case(batch: int, tokens: int) -> Case:
    """The peer is opkiln over the same numbers in bfloat16."""
    pages = batch * tokens // 16
    table, lens = torch.randperm(pages).view(batch, -1).int(), torch.full((batch,), tokens).int()
    offsets = torch.arange(batch + 1).int() * tokens

    def arrange(*tensors: Any) -> Sequence[Any]:
        narrow = [tensor.to(torch.float8_e4m3fn) for tensor in tensors]
        return *narrow, *(tensor.bfloat16() for tensor in narrow)

    def attend(q: Any, k: Any, v: Any) -> Any:
        return opkiln.paged_attention(q, k, v, table, lens, offsets)

    return Case(
        f"fp8 queries and cache, {batch}x{tokens} over {tokens}",
        [(batch * tokens, 32, 128), *[(pages, 16, 8, 128)] * 2],
        lambda *both: attend(*both[:3]),
        {"bfloat16": lambda *both: attend(*both[3:])},
        arrange=arrange,
    )


def latent_case(batch: int, keys: int, heads: int, page_size: int = 64) -> Case:
    """The peer multiplies by the same keys in a dense cache."""
    order = torch.randperm(batch * keys // page_size)
    table, lens = order.argsort().view(batch, -1).int(), torch.full((batch,), keys).int()
    scale = 192**-0.5

    def ours(q: Any, _dense: Any, cache: Any) -> Any:
        return opkiln.paged_attention(q, cache, cache[..., :512], table, lens, scale=scale)

    def by_products(q: Any, dense: Any, _cache: Any) -> Any:
        scores = torch.bmm(q, dense.mT, out_dtype=torch.float32)
        return (scores * scale).softmax(-1).to(q.dtype) @ dense[..., :512]

    megabytes = 2 * batch * (keys * 576 + heads * (576 + 512)) / 1e6
    gigaflops = 2 * batch * keys * heads * (576 + 512) / 1e9
    return Case(
        f"latent {batch}x{keys}, {heads} heads, pages of {page_size} "
        f"({megabytes:.0f} MB, {gigaflops:.1f} GFLOP)",
        [(batch, heads, 576), (batch, keys, 576)],
        ours,
        {"eager": by_products},
        arrange=lambda q, dense: (q, dense, dense.view(-1, page_size, 1, 576)[order]),
    )


def caches() -> Iterator[Case]:
    yield float8_case(16, 1, 4096)
    yield float8_case(16, 1, 4096, constant_indices=True)
    yield float8_case(16, 4, 4096)
    yield float8_case(2, 4096, 4096)
    yield float8_queries_case(4, 4096)
    yield latent_case(64, 4096, 16)
    yield latent_case(64, 4096, 128)
    yield latent_case(64, 4096, 16, page_size=16)
    yield latent_case(1, 4096, 16)
