"""opkiln beside the fastest peers that PyTorch ships, on the GPU. Prints Markdown tables."""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import opkiln
import torch
import torch.nn.functional as F
from stopwatch import Contender, device_microseconds, rotating


@dataclass
class Case:
    name: str
    shapes: list[tuple[int, ...]]
    ours: Contender
    peers: dict[str, Contender]
    dtype: Any = torch.bfloat16


def inductor(function: Contender) -> Contender:
    torch.compiler.reset()
    compiled: Contender = torch.compile(function, dynamic=False)
    return compiled


def norm() -> Iterator[Case]:
    def rms(x: Any, weight: Any) -> Any:
        return F.rms_norm(x, weight.shape, weight, 1e-6)

    def added(x: Any, residual: Any, weight: Any) -> Any:
        total = x + residual
        return rms(total, weight), total

    def layer(x: Any, weight: Any, bias: Any) -> Any:
        return F.layer_norm(x, weight.shape, weight, bias)

    def case(op: Any, peer: Contender, *shapes: tuple[int, ...]) -> Case:
        name = f"{op.name} {shapes[0][0]}x{shapes[0][1]}"
        return Case(name, list(shapes), op, {"eager": peer, "Inductor": inductor(peer)})

    for rows, n in [
        (1, 1536), (64, 1536), (539, 1536), (14521, 1536), (64, 7168), (14509, 4096),
        (396256, 128), (64, 65536),
    ]:  # fmt: skip
        yield case(opkiln.rms_norm, rms, (rows, n), (n,))
    for rows in (64, 14509):
        yield case(opkiln.add_rms_norm, added, (rows, 4096), (rows, 4096), (4096,))
        yield case(opkiln.layer_norm, layer, (rows, 4096), (4096,), (4096,))


FAMILIES: dict[str, Callable[[], Iterator[Case]]] = {"norm": norm}


def require_agreement(case: Case, inputs: Any) -> None:
    results = (call(*inputs) for call in (case.ours, next(iter(case.peers.values()))))
    ours, theirs = (result if isinstance(result, tuple) else (result,) for result in results)
    for a, b in zip(ours, theirs, strict=True):
        if not (a.float() - b.float()).norm() <= 0.01 * b.float().norm():
            raise SystemExit(f"{case.name}: opkiln and its peer disagree")


def measure(case: Case) -> float:
    """Prints a row, and returns the best peer's time over ours."""
    sets = rotating(lambda: [torch.randn(shape, dtype=case.dtype) for shape in case.shapes])
    require_agreement(case, sets[0])
    times = device_microseconds({**case.peers, "opkiln": case.ours}, sets)
    ours = times.pop("opkiln")
    peer = min(times, key=times.__getitem__)
    ratio = times[peer] / ours
    print(f"| {case.name} | {ours:.2f} | {times[peer]:.2f} | {peer} | {ratio:.2f} |", flush=True)
    return ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=", ".join(FAMILIES))
    families = parser.parse_args().families or list(FAMILIES)
    if unknown := set(families) - set(FAMILIES):
        parser.error(f"there is no family {unknown.pop()}, expected {', '.join(FAMILIES)}")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    for family in families:
        print(f"\n| {family} | opkiln, µs | Best peer, µs | Peer | Speed-up |\n" + "|---" * 5 + "|")
        with torch.no_grad(), torch.device("cuda"):
            ratios = [measure(case) for case in FAMILIES[family]()]
        print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}")


if __name__ == "__main__":
    main()
