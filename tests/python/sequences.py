"""What the tests of the recurrent ops share: batches of sequences over a pool of states."""

import itertools
import math

import pytest
import torch

each_wild_offsets = pytest.mark.parametrize(
    "offsets",
    [
        torch.tensor([3, 5, 5, 11], dtype=torch.int32),
        torch.tensor([-5, 2, -(2**31), 50], dtype=torch.int32),
        torch.tensor([0, 60, 4, 70], dtype=torch.int32),
        torch.tensor([80, 40, 9, 0], dtype=torch.int32),
        torch.tensor([1, 2**31 - 1, 7, 91], dtype=torch.int32),
        torch.tensor([-(2**63), 6, 2**32 + 8, 2**63 - 1]),
        torch.tensor([-(2**32) + 4, 9, 3, 12]),
        torch.tensor([2**40] * 4),
    ],
    ids=lambda offsets: str(offsets.tolist()),
)


def offsets_of(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def as_batch(call, lengths):
    """Shuffled rows, with every third sequence fresh over NaN, and three snapshots.

    `call` has two tokens of padding, and four spare rows.
    """
    count, tokens = len(lengths), sum(lengths)
    rows, fresh = torch.randperm(count + 4).int(), torch.arange(count) % 3 == 1
    call["state"][rows[:count][fresh]] = math.nan
    snapshots = torch.full((tokens + 2,), -1, dtype=torch.int32)
    snapshots[torch.randperm(tokens)[:3]] = rows[-3:]
    indices = {"offsets": offsets_of(lengths), "slots": rows[:count]}
    return call | indices | {"fresh": fresh, "snapshots": snapshots}


def live_sequences(call, tokens):
    """Each sequence that has tokens and a row: its span, slot, freshness, and all the snapshots."""

    def listed(name, default):
        return call[name].tolist() if name in call else default

    offsets = (min(max(offset, 0), tokens) for offset in listed("offsets", range(tokens + 1)))
    spans = list(itertools.pairwise(itertools.accumulate(offsets, max)))
    slots, fresh = listed("slots", range(len(spans))), listed("fresh", [False] * len(spans))
    snapshots = listed("snapshots", [-1] * tokens)
    for (begin, end), slot, is_fresh in zip(spans, slots, fresh, strict=True):
        if begin < end and 0 <= slot < len(call["state"]):
            yield begin, end, slot, is_fresh, snapshots


def fenced(tensor):
    """A copy with the same strides and alignment, and the memory around it, which holds sevens."""
    margin = 64 * (tensor.stride(0) // 32 + 1)
    reach = sum(max(n - 1, 0) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    start = margin + tensor.storage_offset()
    memory = tensor.new_full((start + reach + margin,), 7)
    return memory.as_strided(tensor.shape, tensor.stride(), start).copy_(tensor), memory
