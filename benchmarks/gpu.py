"""opkiln beside the fastest peers that PyTorch ships, on the GPU. Prints Markdown tables."""

from __future__ import annotations

import argparse
import runpy
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import opkiln
import torch
import torch.nn.functional as F
from around_attention import around_attention
from attention_caches import caches
from attention_masks import masks
from cases import Case, inductor
from experts import experts
from float8 import float8
from formulas import formulas, top_k
from indexer import indexer
from int4 import int4
from portable import portable
from quantizing import quantizing
from stopwatch import Contender, device_microseconds, rotating
from torch.nn.attention import SDPBackend, sdpa_kernel

NORM_SHAPES = [
    (1, 1536), (64, 1536), (539, 1536), (14521, 1536), (64, 7168), (14509, 4096), (396256, 128),
    (64, 65536),
]  # fmt: skip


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
        return Case(name, shapes, op, {"eager": peer, "Inductor": inductor(peer)})

    for rows, n in NORM_SHAPES:
        yield case(opkiln.rms_norm, rms, (rows, n), (n,))
    for rows in (64, 14509):
        yield case(opkiln.add_rms_norm, added, (rows, 4096), (rows, 4096), (4096,))
        yield case(opkiln.layer_norm, layer, (rows, 4096), (4096,), (4096,))


def linear_case(m: int, n: int, k: int, dtype: Any = torch.bfloat16) -> Case:
    ours = partial(opkiln.linear, constant_weight=True)
    return Case(f"linear {m}x{n}x{k}", [(m, k), (n, k)], ours, {"cuBLAS": F.linear}, dtype)


def matmul() -> Iterator[Case]:
    def swiglu(x: Any, weight: Any) -> Any:
        gate, up = F.linear(x, weight).chunk(2, -1)
        return F.silu(gate) * up

    def portable(x: Any, weight: Any) -> Any:
        with opkiln.options(kernels={"linear": "mma_128x256"}):
            return opkiln.linear(x, weight)

    def with_residual(x: Any, weight: Any, residual: Any) -> Any:
        return opkiln.linear(x, weight, residual=residual)

    for m, n, k in [
        (1, 6144, 4096), (1, 4096, 14336), (1, 28672, 4096), (16, 6144, 4096), (64, 4096, 4096),
        (128, 28672, 4096), (512, 4096, 14336), (2053, 6144, 4096), (4096, 4096, 4096),
        (8192, 28672, 4096),
    ]:  # fmt: skip
        yield linear_case(m, n, k)
    yield linear_case(4096, 1280, 3420)
    for m in (16, 4096):
        gated = partial(opkiln.linear, gated=True, constant_weight=True)
        peers = {"cuBLAS + Inductor": inductor(swiglu)}
        yield Case(f"gated linear {m}x28672x4096", [(m, 4096), (28672, 4096)], gated, peers)
    square = [(4096, 4096), (4096, 4096)]
    addmm = {"cuBLAS": lambda x, weight, residual: torch.addmm(residual, x, weight.T)}
    yield Case("linear 4096x4096x4096 + residual", [*square, square[0]], with_residual, addmm)
    yield Case("matmul 4096x4096x4096", square, opkiln.matmul, {"cuBLAS": torch.matmul})
    yield Case("linear 4096x4096x4096, portable kernel", square, portable, {"cuBLAS": F.linear})


def serving() -> Iterator[Case]:
    """Llama 3.1 8B's QKV and down projections in float16, at the row counts of a live server."""
    for n, k in [(6144, 4096), (4096, 14336)]:
        for m in sorted([1, 2, 4, 7, 15, 35, 70, 972, 2053, 2379, 8192, *range(8, 257, 8)]):
            yield linear_case(m, n, k, torch.float16)


def elementwise() -> Iterator[Case]:
    def scaled(x: Any) -> Any:
        return opkiln.elementwise("x * sigmoid(s * x)", {"x": x, "s": 1.702})

    def quick_gelu(x: Any) -> Any:
        return x * torch.sigmoid(1.702 * x)

    peers = {"Inductor": inductor(quick_gelu), "a copy": torch.clone}
    yield Case("x * sigmoid(s * x), 256 MB", [(8192, 16384)], scaled, peers)


def rows() -> Iterator[Case]:
    def swiglu(x: Any) -> Any:
        gate, up = x.chunk(2, -1)
        return F.silu(gate) * up

    def softmax(x: Any) -> Any:
        return x.softmax(-1)

    for count, n in [(4, 128256), (1024, 128256), (16384, 4096), (1024, 50257)]:
        peers = {"eager": softmax, "Inductor": inductor(softmax)}
        yield Case(f"softmax {count}x{n}", [(count, n)], opkiln.softmax, peers)
    peers = {"Inductor": inductor(swiglu)}
    yield Case("gated_activation 2048x28672", [(2048, 28672)], opkiln.gated_activation, peers)


def sampling() -> Iterator[Case]:
    def by_sorting(logits: Any) -> Any:
        p, ids = logits.softmax(-1).sort(-1, descending=True)
        p = p * (p.cumsum(-1) - p < 0.9)
        return ids.gather(1, (p / torch.empty_like(p).exponential_()).argmax(-1, keepdim=True))

    for batch in (1, 64):
        seeds, top_p = torch.arange(batch), torch.full((batch,), 0.9)
        yield Case(
            f"sample top-p 0.9, {batch}x128256, float32",
            [(batch, 128256)],
            partial(opkiln.sample, seeds=seeds, offsets=seeds, top_p=top_p),
            {"sorting": by_sorting},
            torch.float32,
            arrange=lambda logits: [3 * logits],
            is_random=True,
        )


def sdpa(backend: Any, causal: bool, q: Any, k: Any, v: Any, *_: Any) -> Any:
    heads_first = (tensor.transpose(1, 2) for tensor in (q, k, v))
    with sdpa_kernel(backend):
        out = F.scaled_dot_product_attention(*heads_first, is_causal=causal, enable_gqa=True)
    return out.transpose(1, 2)


def dense_case(batch: int, length: int, heads: int, kv_heads: int, d: int, causal: bool) -> Case:
    return Case(
        f"attention {batch}x{length}, {heads}/{kv_heads}x{d}{', causal' * causal}",
        [(batch, length, count, d) for count in (heads, kv_heads, kv_heads)],
        partial(opkiln.attention, causal=causal),
        {"cuDNN": partial(sdpa, SDPBackend.CUDNN_ATTENTION, causal)},
    )


def paged_case(batch: int, queries: int, keys: int, page_size: int = 16, d: int = 128) -> Case:
    """opkiln reads shuffled pages, and cuDNN the same keys from a dense cache."""
    order = torch.randperm(batch * keys // page_size)
    table, lens = order.argsort().view(batch, -1).int(), torch.full((batch,), keys).int()
    offsets = torch.arange(batch + 1).int() * queries if queries > 1 else None
    # PyTorch's causal mask lines up with ours only where it is square.
    causal = queries == keys

    def arrange(q: Any, k: Any, v: Any) -> Sequence[Any]:
        return q, k, v, *(tensor.view(-1, page_size, 8, d)[order] for tensor in (k, v))

    def ours(q: Any, _k: Any, _v: Any, k_cache: Any, v_cache: Any) -> Any:
        arguments = (q.flatten(0, 1), k_cache, v_cache, table, lens, offsets)
        out: Any = opkiln.paged_attention(*arguments, causal=causal)
        return out.view(q.shape)

    return Case(
        f"paged {batch}x{queries} over {keys}, 32/8x{d}, pages of {page_size}",
        [(batch, queries, 32, d), (batch, keys, 8, d), (batch, keys, 8, d)],
        ours,
        {"cuDNN": partial(sdpa, SDPBackend.CUDNN_ATTENTION, causal)},
        arrange=arrange,
    )


def packed_case(lengths: Sequence[int]) -> Case:
    """cuDNN takes one call for each sequence, and its results are left apart."""
    offsets = torch.tensor([0, *lengths]).cumsum(0).int()

    def ours(q: Any, k: Any, v: Any) -> Any:
        out: Any = opkiln.varlen_attention(q, k, v, offsets, offsets, causal=True)
        return out[None].split(lengths, 1)

    def cudnn(*tensors: Any) -> Any:
        sequences = zip(*(tensor[None].split(lengths, 1) for tensor in tensors), strict=True)
        return tuple(sdpa(SDPBackend.CUDNN_ATTENTION, True, *one) for one in sequences)

    name = f"varlen {', '.join(map(str, lengths))}, 32/8x128, causal"
    return Case(name, [(sum(lengths), heads, 128) for heads in (32, 8, 8)], ours, {"cuDNN": cudnn})


def prefill() -> Iterator[Case]:
    def portable(q: Any, k: Any, v: Any) -> Any:
        with opkiln.options(kernels={"attention": "mma_128"}):
            return opkiln.attention(q, k, v, causal=True)

    yield dense_case(1, 512, 8, 8, 64, True)
    yield dense_case(16, 1024, 32, 8, 128, True)
    yield dense_case(4, 4096, 32, 8, 128, True)
    yield dense_case(4, 4096, 32, 8, 128, False)
    yield dense_case(1, 16384, 32, 8, 128, True)
    yield dense_case(4, 4096, 32, 32, 64, True)
    yield dense_case(4, 4096, 16, 8, 256, True)
    yield dense_case(5, 1777, 28, 4, 128, True)
    yield dense_case(4, 4096, 32, 32, 96, True)
    yield dense_case(4, 4096, 16, 16, 80, False)
    yield dense_case(8, 729, 16, 16, 72, False)
    yield packed_case([300, 5000, 77, 1900, 3100, 640])
    for page_size in (16, 1):
        yield paged_case(4, 4096, 4096, page_size)
    usual = dense_case(4, 4096, 32, 8, 128, True)
    flash: Contender = partial(sdpa, SDPBackend.FLASH_ATTENTION, True)
    yield Case(f"{usual.name}, portable kernel", usual.shapes, portable, {"flash": flash})


def uneven_case(lengths: Sequence[int]) -> Case:
    """cuDNN takes one call for each distinct length. The first sequence is the odd one."""
    pages = torch.tensor(lengths) // 16
    order = torch.randperm(int(pages.sum()))
    table = torch.nn.utils.rnn.pad_sequence(list(order.argsort().int().split(pages.tolist())), True)
    lens = torch.tensor(lengths).int()

    def arrange(q: Any, k: Any, v: Any) -> Sequence[Any]:
        return q, k, v, *(tensor.view(-1, 16, 8, 128)[order] for tensor in (k, v))

    def ours(q: Any, _k: Any, _v: Any, k_cache: Any, v_cache: Any) -> Any:
        return opkiln.paged_attention(q, k_cache, v_cache, table, lens)

    def cudnn(q: Any, k: Any, v: Any, *_: Any) -> Any:
        attend = partial(sdpa, SDPBackend.CUDNN_ATTENTION, False)
        first = (tensor[None, : lengths[0]] for tensor in (k, v))
        rest = (tensor[lengths[0] :].view(-1, lengths[1], 8, 128) for tensor in (k, v))
        return torch.cat([attend(q[:1, None], *first), attend(q[1:, None], *rest)])[:, 0]

    name = f"paged 1x1 over {lengths[0]} and {len(lengths) - 1}x1 over {lengths[1]}"
    shapes = [(len(lengths), 32, 128), (sum(lengths), 8, 128), (sum(lengths), 8, 128)]
    return Case(name, shapes, ours, {"cuDNN": cudnn}, arrange=arrange)


def decode() -> Iterator[Case]:
    for batch, keys in [(1, 1024), (1, 32768), (16, 4096), (64, 1024), (512, 128)]:
        yield paged_case(batch, 1, keys)
    yield paged_case(16, 1, 4096, page_size=1)
    yield paged_case(16, 1, 4096, d=64)
    yield paged_case(16, 8, 4096)
    yield uneven_case([32768, *[128] * 63])


def tutorial() -> Iterator[Case]:
    defined = runpy.run_path(str(Path(__file__).parents[1] / "examples/tutorial/tutorial.py"))
    rms_norm, product, attend = (
        defined[f"define_{name}"]() for name in ("rms_norm", "matmul", "attention")
    )
    for rows, n in NORM_SHAPES:
        yield Case(
            f"RMSNorm {rows}x{n}", [(rows, n), (n,)], rms_norm, {"built-in": opkiln.rms_norm}
        )
    for m, n, k in [(4096, 4096, 4096), (2053, 6144, 4096)]:
        yield Case(f"matmul {m}x{n}x{k}", [(m, k), (n, k)], product, {"cuBLAS": F.linear})
    cudnn = partial(sdpa, SDPBackend.CUDNN_ATTENTION, True)
    for batch, length in [(4, 4096), (5, 1777)]:
        shapes = [(batch, length, heads, 128) for heads in (32, 8, 8)]
        yield Case(f"causal attention {batch}x{length}", shapes, attend, {"cuDNN": cudnn})


FAMILIES: dict[str, Callable[[], Iterator[Case]]] = {
    family.__name__: family
    for family in (
        norm,
        matmul,
        serving,
        elementwise,
        prefill,
        decode,
        caches,
        masks,
        around_attention,
        rows,
        sampling,
        float8,
        experts,
        int4,
        portable,
        quantizing,
        formulas,
        top_k,
        indexer,
        tutorial,
    )
}


def require_agreement(case: Case, inputs: Any) -> None:
    def outcome(call: Contender) -> list[Any]:
        """As copies, since both contenders may write into the same inputs."""
        results = call(*inputs)
        results = results if isinstance(results, tuple) else (results,)
        return [result.to(torch.float32, copy=True) for result in results]

    for a, b in zip(outcome(case.ours), outcome(next(iter(case.peers.values()))), strict=True):
        if not (a - b).norm() <= case.tolerance * b.norm():
            raise SystemExit(f"{case.name}: opkiln and its peer disagree")


def measure(case: Case) -> float:
    """Prints a row, and returns the best peer's time over ours."""
    sets = rotating(lambda: case.arrange(*(torch.randn(s, dtype=case.dtype) for s in case.shapes)))
    if not case.is_random:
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
