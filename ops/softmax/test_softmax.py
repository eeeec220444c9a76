"""softmax. Each new width, dtype or setting costs a GPU run some compiles."""

import math

import opkiln
import pytest
import torch
from support import (
    RELATIVE_STEP,
    assert_near,
    assert_same_bits,
    assert_waits_for_producer,
    compiled_kernels,
    normal,
    relaid,
)

WIDTH = 4096
VOCABULARY = 128256

each_form = pytest.mark.parametrize("log", [False, True], ids=["plain", "log"])


def exact(x, log=False):
    logs = x.double().log_softmax(-1).masked_fill((x == -math.inf).all(-1, True), -math.inf)
    return logs if log else logs.exp()


def check_every_kernel(x, log=False, **out_layout):
    """Returns each kernel's result, best first. The tuned ones must agree bit for bit."""
    out = relaid(x, **out_layout)
    results = {
        kernel.metadata.name: kernel.run(x, log=log, out=out.fill_(7)).clone()
        for kernel in compiled_kernels(opkiln.softmax, x, log=log, out=out)
    }
    for result in results.values():
        assert_near(result, exact(x, log))
    if "cuda_rows" in results and "cuda_rows_packed" in results:
        assert_same_bits(results["cuda_rows"], results["cuda_rows_packed"])
    return results


def masked_logits(n, dtype=torch.bfloat16):
    """Plain rows, then ones with half, all but the last, and all of their logits masked."""
    x = normal(7, n, dtype=dtype, deviation=3)
    x[4, : n // 2] = x[5, :-1] = x[6] = -math.inf
    return x


# ---- Values -------------------------------------------------------------------------------------


# On a GPU: chunks of each size; part of a warp, several warps and a block; clusters of 4 and 8;
# blocks of more than 256 threads; rows that fit only when packed; and rows past any cluster.
@pytest.mark.parametrize(
    "n", [1, 6, 19, 60, 128, 1531, 12000, 32000, 50257, 151936, 262208, 500000, 600002]
)
def test_widths(n):
    check_every_kernel(masked_logits(n))


@each_form
@pytest.mark.parametrize("n", [WIDTH, VOCABULARY])
def test_dtypes(n, dtype, log):
    check_every_kernel(masked_logits(n, dtype), log)


@pytest.mark.parametrize("n", [19, 50257])
def test_odd_widths_in_float16_logarithms(n):
    check_every_kernel(masked_logits(n, torch.float16), log=True)


def test_small_probabilities_keep_their_precision():
    # The usual tolerance has a share of the row's size, which would hide them.
    x = torch.linspace(-80, 0, WIDTH, dtype=torch.float32)[torch.randperm(WIDTH)]
    error = opkiln.softmax(x).double() / exact(x) - 1
    assert error.abs().max() < RELATIVE_STEP[torch.float32]


@each_form
def test_very_large_logits(dtype, log):
    limits = torch.finfo(dtype)
    x = normal(4, WIDTH, dtype=dtype)
    x[0] = limits.min
    x[1, 100:] = limits.min / 2
    x[2, ::7] = limits.max / 2
    x[3] -= 1e4
    check_every_kernel(x, log)


@each_form
@pytest.mark.parametrize("n", [WIDTH, VOCABULARY])
def test_nan_and_infinity_spoil_only_their_own_rows(n, log):
    x = normal(8, n)
    clean = check_every_kernel(x, log)
    x[1, 0] = x[3] = math.nan
    x[5, -1] = math.inf
    x[7] = -math.inf
    x[7, n // 2] = math.nan
    for name, result in check_every_kernel(x, log).items():
        assert result[1::2].isnan().all(), name
        assert_same_bits(result[::2], clean[name][::2], name)


def test_a_very_long_row_sums_to_one():
    x = torch.zeros(2**23)
    x[1::2] = -0.3
    assert_near(opkiln.softmax(x), exact(x))


# ---- Layouts ------------------------------------------------------------------------------------


@pytest.mark.parametrize("n", [19, WIDTH])
@pytest.mark.parametrize(
    "layout",
    [{"gaps": (16, 8, 0)}, {"order": (1, 0, 2)}, {"order": (2, 1, 0)}, {"offset": 1}],
    ids=str,
)
def test_layouts_change_no_bits(layout, n):
    x = normal(3, 5, n)
    expected = check_every_kernel(x)
    for results in (check_every_kernel(relaid(x, **layout)), check_every_kernel(x, **layout)):
        for name, result in results.items():
            assert_same_bits(result, expected[name], name)


@pytest.mark.parametrize("n", [19, WIDTH, 50257, VOCABULARY])
def test_a_row_does_not_depend_on_its_batch(n):
    x = normal(70, n, deviation=3)
    together = opkiln.softmax(x)
    for row in (0, 33, 69):
        assert_same_bits(opkiln.softmax(x[row].clone()), together[row])


@pytest.mark.parametrize("n", [19, WIDTH, VOCABULARY])
def test_in_place_and_nothing_around_it(n):
    x = normal(5, n)
    expected = torch.full((7, n + 8), 7, dtype=x.dtype)
    for kernel in opkiln.softmax.kernels(x):
        memory = torch.full_like(expected, 7)
        rows = memory[1:6, :n].copy_(x)
        kernel.run(rows, out=rows)
        expected[1:6, :n] = kernel.run(x)
        assert_same_bits(memory, expected, kernel.metadata.name)


@pytest.mark.parametrize("shape", [(0, 128), (3, 0)])
def test_empty_inputs(shape):
    assert opkiln.softmax(normal(*shape)).shape == shape


def test_bad_arguments_are_named():
    x = normal(4, 16)
    with pytest.raises(opkiln.ArgumentError, match=r"\[softmax\] x .*int64"):
        opkiln.softmax(x.long())
    with pytest.raises(opkiln.ArgumentError, match=r"\[softmax\] out"):
        opkiln.softmax(x[:3], out=x[1:])


# ---- The GPU ------------------------------------------------------------------------------------


@pytest.mark.parametrize("n", [32000, 50257, VOCABULARY, 151936, 262208])
def test_common_vocabularies_are_read_once_on_hopper(n, dtype):
    best = opkiln.softmax.kernels(torch.empty(3, n, dtype=dtype), target="sm_90")[0]
    assert best.metadata.name.startswith("cuda_rows")


@pytest.mark.parametrize("n", [WIDTH, VOCABULARY])
def test_it_waits_for_its_input(n, gpu):
    for kernel in opkiln.softmax.kernels(normal(4, n)):
        assert_waits_for_producer(kernel.run, 4, n)
