"""linear_attention and causal_conv1d on the GPU, beside their memory floor and the specialists.

The peers come from `pip install fla-core vllm`, and compile for minutes. `--alone` leaves them out.
"""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import opkiln
import torch
import torch.nn.functional as F
from stopwatch import device_microseconds, rotating

Call = dict[str, Any]
COPIED_BYTES_PER_MICROSECOND = 3.0e6
UNCUT, PORTABLE = "cuda_chunks", "cuda_chunks_portable"


@dataclass
class Case:
    name: str
    op: Any
    make: Callable[[], Call]
    peer: Callable[[Call], Any] | None = None
    # Kernels to time beside the one that selection takes.
    others: Sequence[str] = ()


def normal(*shape: int) -> Any:
    return torch.randn(shape, dtype=torch.bfloat16)


def sequences(lengths: Sequence[int]) -> Call:
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
    return {"offsets": offsets} if max(lengths) > 1 else {}


def delta_rule(lengths: Sequence[int], heads: int = 32, *, per_feature: bool = False) -> Call:
    tokens, key_heads = sum(lengths), heads if per_feature else heads // 2
    return sequences(lengths) | {
        "q": normal(tokens, key_heads, 128),
        "k": normal(tokens, key_heads, 128),
        "v": normal(tokens, heads, 128),
        "state": torch.randn(len(lengths), heads, 128, 128) / 10,
        "decay": F.logsigmoid(torch.randn(tokens, heads, *[128] * per_feature) + 3),
        "beta": normal(tokens, heads).sigmoid(),
        "normalize": True,
        "delta": True,
    }


def drafts(batch: int, count: int) -> Call:
    """Each token leaves a snapshot."""
    return delta_rule([count] * batch) | {
        "state": torch.randn(batch * (count + 1), 32, 128, 128) / 10,
        "snapshots": batch + torch.arange(batch * count),
        "short_sequences": True,
    }


def fla(module: str, function: str) -> Callable[[Call], Any]:
    def peer(call: Call) -> Any:
        batch = len(call["state"])
        names = {"q": "q", "k": "k", "v": "v", "g": "decay", "beta": "beta"}
        return getattr(import_module(f"fla.ops.{module}"), function)(
            **{theirs: call[ours].unflatten(0, (batch, -1)) for theirs, ours in names.items()},
            initial_state=call["state"],
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )[0].flatten(0, 1)

    return peer


def mamba2(tokens: int) -> Case:
    rate, whole = -1 - 8 * torch.rand(128), sequences([tokens])
    starts = torch.arange(0, tokens + 1, 256, dtype=torch.int32)
    chunks = starts, starts[-2:-1] // 256, torch.zeros_like(starts[1:])

    def make() -> Call:
        dt, (b, c) = torch.rand(tokens, 128) / 20, normal(2, tokens, 8, 128)
        x, state = normal(tokens, 128, 64), torch.zeros(1, 128, 128, 64)
        call = {"q": c, "k": b, "v": x, "state": state, "decay": dt * rate, "beta": dt}
        return call | whole | {"scale": 1.0}

    def vllm(call: Call) -> Any:
        ssd = import_module("vllm.model_executor.layers.mamba.ops.ssd_combined")
        y, inputs = torch.empty_like(call["v"]), (call["beta"], rate, call["k"], call["q"])
        ssd.mamba_chunk_scan_combined_varlen(call["v"], *inputs, 256, whole["offsets"], *chunks, y)
        return y

    return Case(f"Mamba-2 1 x {tokens}", opkiln.linear_attention, make, vllm, [PORTABLE])


def convolution(lengths: Sequence[int]) -> Call:
    x, state = normal(sum(lengths), 8192), normal(len(lengths), 8192, 3)
    call = {"x": x, "weight": normal(8192, 4), "state": state, "activation": "silu"}
    return call | sequences(lengths)


def cases() -> Iterator[Case]:
    op, both = opkiln.linear_attention, [UNCUT, PORTABLE]
    chunked = fla("gated_delta_rule", "chunk_gated_delta_rule")
    stepped = fla("gated_delta_rule", "fused_recurrent_gated_delta_rule")
    yield Case("Gated delta 1 x 8192", op, lambda: delta_rule([8192]), chunked, both)
    yield Case("Gated delta 4 x 2048", op, lambda: delta_rule([2048] * 4), chunked, [PORTABLE])
    yield Case("Gated delta 64 x 128", op, lambda: delta_rule([128] * 64), chunked)
    yield Case("Gated delta 1 x 128", op, lambda: delta_rule([128]), chunked)
    yield Case("Gated delta 1 x 1", op, lambda: delta_rule([1]), stepped)
    yield Case("Gated delta 64 x 1", op, lambda: delta_rule([1] * 64), stepped)
    kda = fla("kda", "chunk_kda")
    yield Case("KDA 1 x 8192", op, lambda: delta_rule([8192], per_feature=True), kda, both)
    yield mamba2(8192)
    yield Case("1 x 8192, 8 heads", op, lambda: delta_rule([8192], 8), others=[UNCUT])
    yield Case("1 x 2048 and 63 x 1", op, lambda: delta_rule([2048, *[1] * 63]))
    yield Case("Drafts 64 x 4", op, lambda: drafts(64, 4))
    for batch, length in [(1, 8192), (1, 1), (256, 1)]:
        lengths = [length] * batch
        name = f"causal_conv1d {batch} x {length}"
        yield Case(name, opkiln.causal_conv1d, partial(convolution, lengths))


def measure(case: Case, *, with_peer: bool) -> None:
    first = case.make()
    sets = rotating(lambda: list(case.make().values()))

    def by_name(run: Callable[[Call], Any]) -> Callable[..., Any]:
        return lambda *values: run(dict(zip(first, values, strict=True)))

    def running(function: Any) -> Callable[..., Any]:
        return by_name(lambda call: function(**call))

    contenders = {"opkiln": running(case.op)}
    for kernel in case.op.kernels(**first):
        if kernel.metadata.name in case.others:
            contenders[kernel.metadata.name] = running(kernel.run)
    if case.peer and with_peer:
        contenders["peer"] = by_name(case.peer)
        theirs = case.peer(first).float()
        if not (case.op(**first) - theirs).norm() <= 0.02 * theirs.norm():
            raise SystemExit(f"{case.name}: opkiln and its peer disagree")
    times = device_microseconds(contenders, sets)
    snapshot_bytes = len(first.get("snapshots", [])) * first["state"][0].nbytes
    floor = (case.op.roofline(**first).bytes + snapshot_bytes) / COPIED_BYTES_PER_MICROSECOND
    speedup = times["peer"] / times["opkiln"] if "peer" in times else None
    row = [
        times["opkiln"],
        floor,
        times.get("peer"),
        speedup,
        times.get(UNCUT),
        times.get(PORTABLE),
    ]
    print(f"| {case.name} |", " | ".join(f"{x:.2f}" if x else "" for x in row), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--alone", action="store_true", help="time no peer")
    alone = parser.parse_args().alone
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
    print("| Call | opkiln, µs | Floor, µs | Peer, µs | Speed-up | Uncut, µs | Portable, µs |")
    print("|---" * 7 + "|")
    with torch.no_grad(), torch.device("cuda"):
        for case in cases():
            measure(case, with_peer=not alone)


if __name__ == "__main__":
    main()
