import math

import opkiln
import pytest
import torch
from support import assert_same_bits, assert_waits_for_producer, compiled_kernels, normal, relaid


def by_sorting(x, k):
    ids = (
        x.double().nan_to_num(-math.inf, math.inf, -math.inf).argsort(descending=True, stable=True)
    )
    return x.gather(-1, ids[..., :k]), ids[..., :k].int()


def check_every_kernel(x, k):
    for kernel in compiled_kernels(opkiln.top_k, x, k=k):
        assert_same_bits(kernel.run(x, k=k), by_sorting(x, k), kernel.metadata.name)


def hard_rows(n):
    """Rows whose order, ties or spread could mislead a sample or crowd a bucket."""
    steps, noise = torch.arange(n, dtype=torch.float32), torch.randn(n)
    rows = [noise, steps, -steps, torch.zeros(n), (noise > 2).float(), steps % 64, noise.cumsum(0)]
    rows += [torch.where(steps < count, noise, -math.inf) for count in (0, 5, 1000)]
    rows += [torch.where(noise > 0, math.nan, -math.inf), torch.where(noise > 0, 0.0, -0.0)]
    rows += [
        torch.where(noise > 1, math.inf, noise),
        torch.where(noise > 3, 1e30, 1 + noise * 1e-6),
    ]
    rows += [noise * 1e-42, noise[: n // 256 + 1].repeat_interleave(256)[:n]]
    return torch.stack(rows)


@pytest.mark.parametrize(
    ("n", "k"),
    [
        (1, 1), (9, 9), (320, 8), (321, 8), (1000, 20), (4096, 4096), (10241, 4096), (50257, 1),
        (131072, 2048), (151936, 50),
    ],
)  # fmt: skip
def test_matches_a_stable_sort(n, k, dtype):
    check_every_kernel(hard_rows(n).to(dtype), k)


@pytest.mark.parametrize("n", [1 << 20, 5000000])
def test_the_most_of_very_long_rows(n):
    check_every_kernel(hard_rows(n)[:4], 4096)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_row_that_misleads_the_sample(sign):
    """Whichever runs are sampled, some rows have their largest or smallest values just there."""
    runs, rows = torch.arange(1 << 14), torch.arange(8)[:, None]
    own = runs // 8
    is_sampled = runs % 8 == ((own * 0x9E3779B9 % 2**32 * 8 >> 32) + rows) % 8
    check_every_kernel(torch.rand(8, 1 << 16) + sign * is_sampled.repeat_interleave(4, 1), 3000)


def test_many_rows():
    check_every_kernel(normal(7, 300, 2048), 33)


@pytest.mark.parametrize(
    "layout", [{"offset": 1}, {"gaps": (0, 0, 1)}, {"order": (2, 1, 0)}], ids=str
)
def test_any_layout(layout):
    x = normal(2, 3, 16000)
    check_every_kernel(relaid(x, **layout), 100)
    out = relaid(x[..., :100], **layout), relaid(x[..., :100].int(), **layout, padding=-1)
    assert_same_bits(opkiln.top_k(x, k=100, out=out), by_sorting(x, 100))


def test_nothing_to_keep():
    assert [each.shape for each in opkiln.top_k(normal(3, 5), k=0)] == [(3, 0)] * 2
    assert [each.shape for each in opkiln.top_k(normal(0, 5), k=2)] == [(0, 2)] * 2


@pytest.mark.parametrize(
    ("n", "k", "message"),
    [
        (5, 6, "k is 6, expected at most the 5 elements"),
        (9000, 4097, "k is 4097, expected at most 4096"),
        (5, -1, "k is -1, expected at least 0"),
        (2**31, 1, "expected at most 2147483647 for int32 ids"),
    ],
)
def test_limits_are_named(n, k, message):
    with pytest.raises(ValueError, match=message):
        opkiln.top_k.infer(opkiln.fake((2, n), "float32"), k=k)


def test_waits_for_its_input(gpu):
    for kernel in compiled_kernels(opkiln.top_k, normal(2, 65536), k=10):
        assert_waits_for_producer(lambda x, k=kernel: k.run(x, k=10), 2, 65536)
