"""merge_attention. Each test holds every kernel that supports its call."""

import itertools
import math

import opkiln
import pytest
import torch
from support import (
    assert_near,
    assert_same_bits,
    assert_waits_for_producer,
    compiled_kernels,
    normal,
    relaid,
)

merge = opkiln.merge_attention


def sides(*shape, dtype=torch.bfloat16):
    """out_a, lse_a, out_b and lse_b."""
    return [
        tensor
        for _ in "ab"
        for tensor in (
            normal(*shape, dtype=dtype),
            normal(1, *shape[:-1], dtype=torch.float32, mean=4.0, deviation=3.0)[0],
        )
    ]


def exact(out_a, lse_a, out_b, lse_b):
    lses = torch.stack([lse_a.double(), lse_b.double()])
    parts = torch.stack([out_a, out_b]).double() * lses.softmax(0)[..., None]
    return parts.masked_fill(lses.isneginf()[..., None], 0).sum(0), lses.logsumexp(0)


def checked(*args):
    """The result, once it is right and every kernel has given its bits."""
    kernels = compiled_kernels(merge, *args)
    (output, lse), (exact_output, exact_lse) = merge(*args), exact(*args)
    assert (output.dtype, lse.dtype) == (args[0].dtype, torch.float32)
    assert_near((output, lse[..., None]), (exact_output, exact_lse[..., None]))
    for kernel in kernels:
        assert_same_bits(kernel.run(*args), (output, lse), kernel.metadata.name)
    assert {each.kernel: each.failure for each in merge.check_all(*args) if not each.passed} == {}
    return output, lse


@pytest.mark.parametrize("dv", [0, 1, 8, 46, 80, 128, 512, 2048, 2056])
def test_widths(dv):
    checked(*sides(67, 3, dv))


def test_each_dtype_of_values_and_of_lse(dtype):
    checked(*sides(300, 128, dtype=dtype))
    out_a, lse_a, out_b, lse_b = sides(300, 128)
    checked(out_a, lse_a.to(dtype), out_b, lse_b.half())


@pytest.mark.parametrize("rows", [(), (0,), (3, 0), (1,), (2, 3, 5), (20011,)], ids=str)
def test_any_leading_axes(rows):
    checked(*sides(*rows, 128))


def test_parts_of_a_softmax_merge_into_the_whole():
    scores = normal(5, 4, 90, dtype=torch.float64, deviation=3.0)
    values = normal(90, 128, dtype=torch.float64)

    def over(keys):
        return scores[..., keys].softmax(-1) @ values[keys], scores[..., keys].logsumexp(-1)

    merged = tuple(each.float() for each in over(slice(0)))
    for keys in (slice(1), slice(1, 60), slice(60, 60), slice(60, 90)):
        merge(*merged, *(each.float() for each in over(keys)), out=merged)
    assert_near(merged, over(slice(90)))


@pytest.mark.parametrize("garbage", [math.nan, math.inf])
def test_a_side_without_keys_may_hold_anything(garbage):
    out_a, lse_a, out_b, lse_b = args = sides(9, 128)
    out_a[:6], lse_a[:6] = garbage, -math.inf
    out_b[3:], lse_b[3:] = garbage, -math.inf
    output, lse = checked(*args)
    assert_same_bits((output[:3], lse[:3]), (out_b[:3], lse_b[:3]))
    assert_same_bits((output[6:], lse[6:]), (out_a[6:], lse_a[6:]))
    assert output[3:6].eq(0).all()
    assert lse[3:6].isneginf().all()


def test_every_pair_of_extreme_lse():
    extremes = torch.tensor([-math.inf, -3e38, -1e5, -90, 0, 1e-3, 90, 3e38, math.inf, math.nan])
    lse_a, lse_b = torch.cartesian_prod(extremes, extremes).T
    out_a, out_b = normal(2, len(lse_a), 128)
    _, lse = checked(out_a, lse_a, out_b, lse_b)
    # The shared rule would let the largest of these excuse all the others.
    expected = torch.logaddexp(lse_a.double(), lse_b.double()).float()
    torch.testing.assert_close(lse, expected, rtol=1e-6, atol=1e-37, equal_nan=True)


def test_nan_stays_in_its_row():
    args = sides(40, 128)
    args[0][7], args[3][20] = math.nan, math.nan
    output, _ = checked(*args)
    assert output.isnan().any(-1).nonzero().flatten().tolist() == [7, 20]


def test_the_order_of_the_sides_changes_no_bit():
    args = sides(500, 128, dtype=torch.float32)
    args[1][:9] = args[3][:9]
    assert_same_bits(merge(*args[2:], *args[:2]), merge(*args))


@pytest.mark.parametrize("dv", [8, 46, 128, 2048, 2056])
def test_in_place(dv):
    args = sides(301, dv)
    expected = merge(*args)
    for kernel in compiled_kernels(merge, *args):
        for places in itertools.product((0, 2), (1, 3)):
            copies = [each.clone() for each in args]
            out = tuple(copies[place] for place in places)
            kernel.run(*copies, out=out)
            assert_same_bits(out, expected, f"{kernel.metadata.name} into {places}")


# For the values, then for the lse.
LAYOUTS = {
    "heads before tokens": ({"order": (0, 2, 1, 3)}, {"order": (0, 2, 1)}),
    "only the lse transposed": ({}, {"order": (2, 1, 0)}),
    "aligned gaps": ({"gaps": (8, 24, 16, 0)}, {"gaps": (1, 2, 3), "offset": 1}),
    "odd gaps": ({"gaps": (1, 3, 5, 0), "offset": 3}, {}),
    "columns outermost": ({"order": (3, 2, 1, 0)}, {}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_changes_no_bit_and_gaps_are_kept(layout):
    args = sides(3, 7, 5, 128)
    expected = merge(*args)
    ways = LAYOUTS[layout]
    # One side at a time, so that no stride can stand in for another.
    for side in (0, 2):
        views = list(args)
        views[side : side + 2] = (relaid(args[side + i], **ways[i]) for i in (0, 1))
        assert_same_bits(checked(*views), expected)

    def blank():
        return tuple(relaid(torch.full_like(expected[i], 9), **ways[i], padding=9) for i in (0, 1))

    for kernel in merge.kernels(*args, out=blank()):
        out = kernel.run(*args, out=blank())
        assert_same_bits(out, expected, kernel.metadata.name)
        for view in out:
            memory = view.fill_(9).new_empty(0).set_(view.untyped_storage())
            assert memory.eq(9).all(), kernel.metadata.name


def test_the_most_leading_axes_that_do_not_collapse_and_a_broadcast_side():
    out_a, lse_a, out_b, lse_b = sides(2, 3, 2, 2, 3, 2, 2, 128)
    out_a = relaid(out_a, gaps=(8,) * 7 + (0,))
    checked(out_a, lse_a, out_b[:1].expand_as(out_b), lse_b[:, :1].expand_as(lse_b))


def test_one_plan_serves_every_smaller_batch():
    args = sides(2050, 8, 128)
    whole = merge(*args)
    plan = merge.plan(*args, up_to=True)
    compiles = opkiln.stats().compiles
    for tokens in (0, 1, 2, 17, 255, 1025, 2050):
        part = plan(*(each[:tokens] for each in args))
        assert_same_bits(part, tuple(each[:tokens] for each in whole), f"{tokens} tokens")
    assert opkiln.stats().compiles == compiles


def test_offsets_past_32_bits(gpu):
    if torch.cuda.mem_get_info()[0] < 10 << 30:
        pytest.skip("needs 10 GiB of GPU memory")
    out_a, *others = sides(3, 128)
    expected = merge(out_a, *others)
    spread = out_a.new_empty(2**32 + 128).as_strided((3, 128), (2**31, 1))
    for kernel in merge.kernels(spread, *others):
        out = kernel.run(spread.copy_(out_a), *others, out=(spread, torch.empty(3)))
        assert_same_bits(out, expected, kernel.metadata.name)
    del spread, out
    torch.cuda.empty_cache()


def test_every_kernel_waits_for_its_values_and_their_lse(gpu):
    out_a, lse_a, out_b, lse_b = sides(64, 128)
    for kernel in compiled_kernels(merge, out_a, lse_a, out_b, lse_b):
        run = kernel.run
        assert_waits_for_producer(lambda x, run=run: run(x[0], lse_a, x[1], lse_b), 2, 64, 128)
        assert_waits_for_producer(lambda x, run=run: run(out_a, x[0], out_b, x[1]), 2, 64)


BAD_CALLS = {
    r"out_a has dtype int32": lambda a, lse: merge(a.int(), lse, a, lse),
    r"out_b has dtype float32, expected bfloat16": lambda a, lse: merge(a, lse, a.float(), lse),
    r"lse_b has dtype int64": lambda a, lse: merge(a, lse, a, lse.long()),
    r"lse_a has rows = \[4, 6\], expected \[6, 4\]": lambda a, lse: merge(a, lse.T, a, lse),
    r"out_b has 64 elements along dv": lambda a, lse: merge(a, lse, a[..., :64], lse),
    r"out has 1 tensors, expected 2": lambda a, lse: merge(a, lse, a, lse, out=a),
    r"overlaps out_a.*exactly the same view": lambda a, lse: merge(
        *(a[1:], lse[1:]) * 2, out=(a[:-1], lse[1:])
    ),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_a_bad_call_is_explained(message):
    with pytest.raises(opkiln.ArgumentError, match=rf"^\[merge_attention\] .*{message}"):
        BAD_CALLS[message](*sides(6, 4, 128)[:2])
