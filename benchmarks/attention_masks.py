"""Attention with windows, spans, masks, sparse keys and uncommon heads."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import opkiln
import torch
from cases import Case, inductor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention


def window_case(tokens: int, heads: int, d: int, window: int) -> Case:
    blocks = create_block_mask(lambda _b, _h, i, j: (i - j).abs() < window, 1, 1, tokens, tokens)

    def flex(*tensors: Any) -> Any:
        heads_first = (tensor.transpose(1, 2) for tensor in tensors)
        return flex_attention(*heads_first, block_mask=blocks).transpose(1, 2)

    return Case(
        f"two-sided window of {window}, 1x{tokens}, {heads} x {d}",
        [(1, tokens, heads, d)] * 3,
        partial(opkiln.attention, window=window),
        {"FlexAttention": inductor(flex)},
    )


def causal_case(name: str, batch: int, tokens: int, **masking: Any) -> Case:
    return Case(
        f"causal as {name}, {batch}x{tokens}, 32/8 x 128",
        [(batch, tokens, heads, 128) for heads in (32, 8, 8)],
        partial(opkiln.attention, **masking),
        {"causal=True": partial(opkiln.attention, causal=True)},
    )


def paged(batch: int, queries: int, keys: int) -> partial[Any]:
    return partial(
        opkiln.paged_attention,
        page_table=torch.randperm(batch * keys // 16).view(batch, -1).int(),
        kv_lens=torch.full((batch,), keys).int(),
        q_offsets=torch.arange(batch + 1).int() * queries if queries > 1 else None,
    )


def tree_case(batch: int, drafts: int, keys: int) -> Case:
    """The tree is a chain, so that the results agree."""
    attend = paged(batch, drafts, keys)
    tree = torch.ones(drafts, drafts).tril().bool().repeat(batch, 1)[:, None]
    return Case(
        f"tree mask, {batch}x{drafts} over {keys}",
        [(batch * drafts, 32, 128), *[(batch * keys // 16, 16, 8, 128)] * 2],
        partial(attend, mask=tree),
        {"causal drafts": attend},
    )


def as_heads_of_256(name: str, shapes: list[tuple[int, ...]], attend: Any) -> Case:
    """The peer has twice the heads: the same bytes and products, but other results."""
    return Case(
        name,
        shapes,
        attend,
        {"heads of 256": lambda *each: attend(*(t.view(*t.shape[:-2], -1, 256) for t in each))},
        is_random=True,
    )


def sparse_case(tokens: int, keys: int, heads: int) -> Case:
    """The peer reads as many keys from whole pages."""
    slots = torch.randperm(1 << 19)[: tokens * keys].view(tokens, keys).int()
    dense = torch.arange(tokens * keys // 64).view(tokens, -1).int(), torch.full((tokens,), keys)
    return Case(
        f"sparse latent {tokens}x{keys}, {heads} heads",
        [(tokens, heads, 576), (8192, 64, 1, 576)],
        lambda q, cache: opkiln.sparse_attention(q, cache, cache[..., :512], slots),
        {"dense": lambda q, cache: opkiln.paged_attention(q, cache, cache[..., :512], *dense)},
        is_random=True,
    )


def masks() -> Iterator[Case]:
    yield window_case(8192, 12, 64, 128)
    yield window_case(8192, 16, 128, 128)
    ends = torch.arange(1, 4097)
    spans = torch.stack([torch.zeros_like(ends), ends], 1).int()
    yield causal_case("spans", 4, 4096, spans=spans.expand(4, -1, -1))
    yield causal_case("a whole mask", 4, 4096, mask=(ends <= ends[:, None])[None, :, None])
    yield tree_case(16, 8, 4096)
    yield as_heads_of_256(
        "causal 1x8192, 16/2 x 512",
        [(1, 8192, heads, 512) for heads in (16, 2, 2)],
        partial(opkiln.attention, causal=True),
    )
    yield as_heads_of_256(
        "decode 16x4096, 32/4 x 512 (537 MB)",
        [(16, 32, 512), *[(4096, 16, 4, 512)] * 2],
        paged(16, 1, 4096),
    )
    yield sparse_case(64, 2048, 128)
    yield sparse_case(64, 2048, 16)
