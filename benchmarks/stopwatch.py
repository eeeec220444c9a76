"""How GPU work is timed: graph replays over rotating inputs, with the contenders interleaved.

A contender's calls are captured back to back, as an engine runs them, over enough sets of inputs
that none is still in L2 on its next turn.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

Inputs = Sequence[Any]
Contender = Callable[..., Any]

ROTATED_BYTES = 256 << 20  # about five times an H100's L2
MOST_SETS = 256
LEAST_CALLS = 8


def rotating(make: Callable[[], Inputs]) -> list[Inputs]:
    """Sets of inputs that fill ROTATED_BYTES. Tiny ones stop at MOST_SETS and do stay in L2."""
    first = make()
    size = sum(tensor.nbytes for tensor in first if torch.is_tensor(tensor))
    count = min(MOST_SETS, max(2, -(-ROTATED_BYTES // max(size, 1))))
    return [first, *(make() for _ in range(count - 1))]


def _graph_of(call: Contender, sets: Sequence[Inputs], calls: int) -> Any:
    for inputs in sets[:2]:
        call(*inputs)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        # Results live for a whole rotation, so that outputs rotate too.
        results: list[Any] = [None] * len(sets)
        for i in range(calls):
            results[i % len(sets)] = call(*sets[i % len(sets)])
    return graph


def device_microseconds(
    contenders: Mapping[str, Contender], sets: Sequence[Inputs], rounds: int = 9
) -> dict[str, float]:
    """The median time of a call. Each round starts with another contender, since clocks drift."""
    calls = len(sets) * -(-LEAST_CALLS // len(sets))
    graphs = [(name, _graph_of(call, sets, calls)) for name, call in contenders.items()]
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for turn in range(rounds):
        first = turn % len(graphs)
        for name, graph in graphs[first:] + graphs[:first]:
            graph.replay()  # keeps the GPU busy while the timed replay is queued
            start.record()
            graph.replay()
            stop.record()
            stop.synchronize()
            samples[name].append(start.elapsed_time(stop) * 1e3 / calls)
    return {name: statistics.median(times) for name, times in samples.items()}


def host_microseconds(
    contenders: Mapping[str, Callable[[], Any]], calls: int = 500, rounds: int = 21
) -> dict[str, float]:
    """The median time that the calling thread spends on a call, with the queue never full."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, call in contenders.items():
            torch.cuda.synchronize()
            began = time.perf_counter()
            for _ in range(calls):
                call()
            samples[name].append((time.perf_counter() - began) * 1e6 / calls)
    return {name: statistics.median(times[1:]) for name, times in samples.items()}
