"""gated_activation. It runs the kernels of elementwise, whose own tests cover each function."""

import functools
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

ACTIVATIONS = {
    "relu": torch.relu,
    "silu": torch.nn.functional.silu,
    "gelu": torch.nn.functional.gelu,
    "gelu_tanh": functools.partial(torch.nn.functional.gelu, approximate="tanh"),
}


def check_every_kernel(x, activation="silu", **out_layout):
    """Returns the result, on which the kernels must agree bit for bit."""
    gate, value = x.double().tensor_split(2, -1)
    expected = opkiln.gated_activation(x, activation=activation)
    assert expected.dtype == x.dtype
    assert_near(expected, ACTIVATIONS[activation](gate) * value)
    out = relaid(expected, **out_layout)
    for kernel in compiled_kernels(opkiln.gated_activation, x, activation=activation, out=out):
        kernel.run(x, activation=activation, out=out.fill_(math.nan))
        assert_same_bits(out, expected, kernel.metadata.name)
    return expected


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(activation):
    check_every_kernel(normal(9, 2 * 1032, deviation=3), activation)


def test_dtypes(dtype):
    check_every_kernel(normal(9, 2 * 1032, dtype=dtype, deviation=3))


# In a single row, only the value's start can be out of line.
@pytest.mark.parametrize("shape", [(2,), (2 * 1001,), (1, 2 * 1004), (70, 2), (2, 3, 2 * 3420)])
def test_widths(shape):
    check_every_kernel(normal(*shape))


@pytest.mark.parametrize(
    "layout",
    [{"gaps": (16, 8, 0)}, {"order": (1, 0, 2)}, {"order": (2, 1, 0)}, {"offset": 1}],
    ids=str,
)
def test_layouts_change_no_bits(layout):
    x = normal(3, 5, 2 * 72)
    expected = opkiln.gated_activation(x)
    assert_same_bits(check_every_kernel(relaid(x, **layout)), expected)
    check_every_kernel(x, **layout)


@pytest.mark.parametrize(
    ("n", "name"), [(1000, "cuda_chunks_x2"), (1004, "cuda_half_chunks_x2"), (1001, "cuda_general")]
)
def test_the_start_of_the_value_limits_the_chunk(n, name):
    assert opkiln.gated_activation.kernels(normal(2 * n), target="sm_90")[0].metadata.name == name


def test_a_gate_that_is_its_own_value():
    check_every_kernel(normal(40, 1).expand(40, 32))


@pytest.mark.parametrize(("shape", "expected"), [((0, 128), (0, 64)), ((3, 0), (3, 0))])
def test_empty_inputs(shape, expected):
    assert opkiln.gated_activation(normal(*shape)).shape == expected


def test_a_row_does_not_depend_on_its_batch():
    x = normal(300, 2 * 520)
    x[8] = math.nan
    assert_same_bits(opkiln.gated_activation(x)[7], opkiln.gated_activation(x[7]))


def test_a_plan_serves_fewer_rows():
    x = normal(40, 2 * 64)
    plan = opkiln.gated_activation.plan(x, up_to=True)
    for rows in (1, 7, 40):
        assert_same_bits(plan(x[:rows]), opkiln.gated_activation(x)[:rows])


def test_bad_arguments_are_named():
    x = normal(4, 16)
    with pytest.raises(opkiln.ArgumentError, match="x has rows of 15 elements, expected an even"):
        opkiln.gated_activation(x[:, 1:])
    with pytest.raises(opkiln.ArgumentError, match=r"activation .*swish"):
        opkiln.gated_activation(x, activation="swish")
    with pytest.raises(opkiln.ArgumentError, match=r"\[gated_activation\] out"):
        opkiln.gated_activation(x, out=x[:, :8])


@pytest.mark.parametrize("n", [512, 511])
def test_it_waits_for_its_input(n, gpu):
    assert_waits_for_producer(opkiln.gated_activation, 4, 2 * n)
