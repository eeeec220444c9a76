"""opkiln's entries in transformers' AttentionMaskInterface and AttentionInterface."""

# The stub that declares the ops is generated, and lies only in the installed package.
# mypy: disable-error-code="attr-defined"

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from transformers.masking_utils import causal_mask_function, sdpa_mask

import opkiln


@dataclass(frozen=True)
class Packing:
    """The tokens that are not padding, as (row, column) indices, and their sequences' offsets."""

    queries: tuple[torch.Tensor, ...]
    keys: tuple[torch.Tensor, ...]
    q_offsets: torch.Tensor
    kv_offsets: torch.Tensor


@dataclass(frozen=True)
class Layout:
    """A mask in the terms of the attention ops. One serves all layers of a forward pass."""

    key_count: int  # A static cache has unwritten slots after these.
    window: int | None = None
    packing: Packing | None = None  # None if each row is one whole sequence.
    # None where transformers gives its own attention no mask, which leaves it to `is_causal`.
    causal: bool | None = True
    ndim: ClassVar[int] = 4  # How transformers tells a finished mask from a padding mask.


def make_layout(**request: Any) -> Layout:
    """Takes the arguments of transformers' mask functions."""
    if isinstance(request.get("attention_mask"), Layout):  # generate() may make it in advance.
        made: Layout = request["attention_mask"]
        return made
    positions = request.get("cache_position")  # Early releases give this for the next two.
    query_count = request["q_length"] if positions is None else len(positions)
    q_offset = request["q_offset"] if positions is None else positions[0]
    if request["mask_function"] is causal_mask_function and request["attention_mask"] is None:
        if not isinstance(q_offset, torch.Tensor):  # A static cache keeps it on the device.
            earlier = q_offset - request["kv_offset"]
            return Layout(earlier + query_count, causal=True if earlier > 0 else None)
        if query_count == request["kv_length"]:
            return Layout(query_count, causal=None)
    mask = sdpa_mask(**request | {"allow_is_bidirectional_skip": False})
    if mask is None:  # Plainly causal, where several queries line up with the first keys.
        return Layout(request["kv_length"] if query_count == 1 else query_count, causal=None)
    if query_count > 1 and torch.equal(mask, mask[:, :, :1].expand_as(mask)):
        return _bidirectional_layout(mask[:, 0, 0], query_count)
    first_query = int(q_offset - request["kv_offset"])
    return _layout_of(mask[:, 0], first_query, request.get("local_size"))


def _bidirectional_layout(real_keys: torch.Tensor, query_count: int) -> Layout:
    """Every query of a row sees the keys that [batch, keys] marks."""
    batch, key_count = real_keys.shape
    if real_keys.all():
        return Layout(key_count, causal=False)
    queries = real_keys.new_ones(batch, query_count).nonzero(as_tuple=True)
    q_offsets = torch.arange(batch + 1, device=real_keys.device) * query_count
    kv_offsets = torch.nn.functional.pad(real_keys.sum(1).cumsum(0), (1, 0))
    packing = Packing(queries, real_keys.nonzero(as_tuple=True), q_offsets, kv_offsets)
    return Layout(key_count, packing=packing, causal=False)


def _layout_of(visible: torch.Tensor, first_query: int, window: int | None) -> Layout:
    """Reads sequences off a [batch, queries, keys] mask, and checks that they give it back."""
    batch, query_count, _ = visible.shape
    key_count = first_query + query_count
    real_queries = visible.diagonal(first_query, 1, 2)  # Padding is hidden even from itself.
    visible = visible & real_queries[..., None]
    real_keys = visible.any(1)

    # Positions count the real keys of the whole batch, as they will lie once packed.
    key_positions = (real_keys.flatten().cumsum(0) - 1).view_as(real_keys)
    own = key_positions[:, first_query:key_count]
    earliest = own + 1 - visible.sum(2)
    starts = real_queries & ((real_queries.cumsum(1) == 1) | (earliest == own))
    earliest_in_sequence = torch.where(starts, earliest, 0).cummax(1).values
    if window is not None:
        earliest_in_sequence = earliest_in_sequence.maximum(own + 1 - window)
    positions = key_positions[:, None]
    causal = (positions >= earliest_in_sequence[..., None]) & (positions <= own[..., None])
    if not torch.equal(causal & real_keys[:, None] & real_queries[..., None], visible):
        raise opkiln.ArgumentError(
            "opkiln cannot express this attention mask: expected padding, or causal attention "
            "with packed sequences or a sliding window that has no padding inside it"
        )

    if real_queries.all() and real_keys[:, :key_count].all() and starts.sum() == batch:
        return Layout(key_count, window)
    q_offsets = torch.cat([starts[real_queries].nonzero()[:, 0], real_queries.sum()[None]])
    kv_offsets = torch.cat([earliest[starts], real_keys.sum()[None]])
    queries, keys = real_queries.nonzero(as_tuple=True), real_keys.nonzero(as_tuple=True)
    return Layout(key_count, window, Packing(queries, keys, q_offsets, kv_offsets))


def autocast_dtype(tensor: torch.Tensor) -> torch.dtype | None:
    """What autocast runs products in, if it is on."""
    kind = "cuda" if tensor.is_cuda else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    scaling: float | None = None,
    dropout: float = 0.0,
    is_causal: bool | None = None,
    **settings: Any,
) -> tuple[torch.Tensor, None]:
    """From [batch, heads, tokens, d] to [batch, tokens, heads, d]. Padding gets zeros."""
    layout = attention_mask
    if not isinstance(layout, Layout):
        raise opkiln.ArgumentError(
            "opkiln cannot express a ready-made attention mask or a paged cache: expected a "
            "[batch, tokens] padding mask, or position_ids that mark packed sequences"
        )
    if dropout:
        raise opkiln.ArgumentError(f"attention dropout is {dropout}, expected 0: call model.eval()")
    for name in ("softcap", "s_aux", "position_bias"):  # Any model can name this attention.
        if settings.get(name) is not None:
            raise opkiln.ArgumentError(f"the model's attention has {name}, which is not passed on")
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if dtype := autocast_dtype(q):
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    causal, packing = layout.causal, layout.packing
    if causal is None:
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    if packing is None:
        k, v = k[:, : layout.key_count], v[:, : layout.key_count]
        return opkiln.attention(q, k, v, causal=causal, scale=scaling, window=layout.window), None
    output = q.new_zeros(*q.shape[:-1], v.size(-1))
    output[packing.queries] = opkiln.varlen_attention(
        q[packing.queries],
        k[packing.keys],
        v[packing.keys],
        packing.q_offsets,
        packing.kv_offsets,
        causal=causal,
        scale=scaling,
        window=layout.window,
    )
    return output, None
