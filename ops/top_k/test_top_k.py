import math

import opkiln
import pytest
import torch
from support import assert_same_bits, assert_waits_for_producer, compiled_kernels, normal, relaid


def by_sorting(x, k, *, sorted=True, lengths=None, page_table=None, page_size=1, sequences=None):
    n = x.size(-1)
    lengths = n if lengths is None else lengths.clamp(0, n)[..., None]
    x = torch.cat([x, x.new_zeros(*x.shape[:-1], max(k - n, 0))], -1)
    x = x.masked_fill(torch.arange(x.size(-1)) >= lengths, -math.inf)
    ranked = x.double().nan_to_num(-math.inf, math.inf, -math.inf)
    ids = ranked.argsort(descending=True, stable=True)[..., :k]
    ids = ids if sorted else ids.sort().values
    values, is_none = x.gather(-1, ids), ids >= lengths
    if page_table is not None:
        # Whatever lies outside the table finds its border of -1.
        batch, width = page_table.shape
        rows = torch.arange(len(x)) if sequences is None else sequences.clamp(-1, batch)
        bordered = torch.nn.functional.pad(page_table.double(), (0, 1, 0, 1), value=-1)
        ids = (
            bordered[rows[..., None], (ids // page_size).clamp(max=width)] * page_size
            + ids % page_size
        )
        is_none |= (ids < 0) | (ids >= 2**31)
    return values, ids.masked_fill(is_none, -1).int()


def check_every_kernel(x, k, **options):
    for is_sorted in (True, False):
        call = options | {"k": k, "sorted": is_sorted}
        expected = by_sorting(x, **call)
        for kernel in compiled_kernels(opkiln.top_k, x, **call):
            assert_same_bits(kernel.run(x, **call), expected, f"{kernel.metadata.name} {is_sorted}")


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


@pytest.mark.parametrize(("n", "k"), [(0, 3), (40, 64), (4099, 7), (32768, 2048), (163840, 2048)])
def test_only_the_first_lengths_count(n, k):
    x = hard_rows(n) if n > 0 else torch.zeros(16, 0)
    lengths = [0, 1, k - 1, k, k + 1, 2 * k + 1, 10241, 20483, n // 2 + 3, n - 1, n, -5, 2**40]
    lengths = torch.tensor([*lengths, 2**32 + 9, 2561, 5122])
    for rows in (lengths, lengths.roll(7)):
        poisoned = x.masked_fill(torch.arange(n) >= rows[:, None], math.inf)
        check_every_kernel(poisoned, k, lengths=rows)


@pytest.mark.parametrize("page_size", [1, 48, 64])
def test_ids_become_slots(page_size):
    x, width = normal(6, 12000, dtype=torch.float32), -(-12000 // page_size)
    table = torch.randperm(6 * width).view(width, 6).int().T
    lengths = torch.tensor([12000, 0, 99, 11111, 500, 7000]).int()
    check_every_kernel(x, 500, lengths=lengths, page_table=table, page_size=page_size)


def test_what_has_no_slot_gives_minus_one():
    table = torch.tensor([[3, -1, 2**27, 2**27 - 1], [2**32 + 1, 0, -(2**63), 2**62]])
    sequences = torch.tensor([[1, 0, -1], [2, 2**32, 0]]).T
    check_every_kernel(normal(3, 2, 80), 60, page_table=table, page_size=16, sequences=sequences)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"page_size": 16}, "page_size and sequences need a page_table"),
        ({"sequences": opkiln.fake((2,), "int32")}, "page_size and sequences need a page_table"),
        ({"page_table": opkiln.fake((3, 9), "int32")}, "page_table has 3 rows, expected one for"),
    ],
)
def test_a_page_table_s_rules_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        opkiln.top_k.infer(opkiln.fake((2, 9), "float32"), k=1, **options)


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
    for kernel in compiled_kernels(opkiln.top_k, normal(2, 65536), k=10, sorted=False):
        assert_waits_for_producer(lambda x, k=kernel: k.run(x, k=10, sorted=False), 2, 65536)
