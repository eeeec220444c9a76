"""embedding. It only copies, so every kernel must give the table's own bits."""

import math

import opkiln
import pytest
import torch
from support import assert_same_bits, assert_waits_for_producer, compiled_kernels, normal, relaid


def exact(table, ids):
    padded = torch.cat([table.double(), table.new_zeros(1, table.size(1)).double()])
    return padded[torch.where((ids >= 0) & (ids < len(table)), ids, len(table)).long()]


def assert_every_kernel_is_exact(table, ids, **out_layout):
    expected = exact(table, ids).to(table.dtype)
    blank = torch.full_like(expected, math.nan)
    for kernel in compiled_kernels(opkiln.embedding, table, ids, out=relaid(blank, **out_layout)):
        out = relaid(blank, **out_layout)
        assert_same_bits(kernel.run(table, ids, out=out), expected, kernel.metadata.name)


@pytest.mark.parametrize("n", [1, 8, 37, 72, 576, 4104])
def test_widths(n, dtype):
    assert_every_kernel_is_exact(normal(50, n, dtype=dtype), torch.randint(50, (67,)))


@pytest.mark.parametrize("id_dtype", [torch.int32, torch.int64])
def test_an_id_outside_the_table_gives_zeros(id_dtype):
    limits = torch.iinfo(id_dtype)
    # The last is 3 in its low 32 bits, if it has more.
    ids = [0, -1, 9, 10, limits.min, limits.max, limits.min + 3]
    assert_every_kernel_is_exact(normal(10, 64), torch.tensor(ids, dtype=id_dtype))


def test_an_empty_table_gives_zeros():
    assert_every_kernel_is_exact(normal(0, 64), torch.tensor([0, 1]))


@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (2, 3, 4), (2,) * 7])
def test_ids_of_any_shape(shape):
    table, ids = normal(10, 16), torch.randint(10, shape)
    assert_same_bits(opkiln.embedding(table, ids), table[ids])


@pytest.mark.parametrize("layout", [{"gaps": (8, 0)}, {"order": (1, 0)}, {"offset": 1}], ids=str)
def test_a_strided_table(layout):
    assert_every_kernel_is_exact(relaid(normal(20, 40), **layout), torch.arange(-2, 22))


@pytest.mark.parametrize("layout", [{"order": (2, 0, 1, 3)}, {"order": (3, 2, 1, 0)}], ids=str)
def test_strided_ids_and_out(layout):
    ids = torch.randint(-2, 22, (5, 4, 6))[:, :, ::2].transpose(0, 1)
    assert_every_kernel_is_exact(normal(20, 40), ids, **layout)


def test_nan_payloads_and_negative_zero_are_kept():
    table = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).view(-1, 256)
    assert_same_bits(opkiln.embedding(table, torch.arange(len(table))), table)


def test_bad_arguments_are_named():
    table, ids = normal(10, 16), torch.arange(10)
    with pytest.raises(opkiln.ArgumentError, match=r"\[embedding\] ids .*float32"):
        opkiln.embedding(table, ids.float())
    with pytest.raises(opkiln.ArgumentError, match=r"\[embedding\] table"):
        opkiln.embedding(table[0], ids)
    with pytest.raises(opkiln.ArgumentError, match=r"\[embedding\] out"):
        opkiln.embedding(table, ids, out=table)
    with pytest.raises(opkiln.ArgumentError, match=r"\[embedding\] .* limit of 8 axes"):
        opkiln.embedding(table, ids[:1].view((1,) * 8))


@pytest.mark.parametrize("n", [512, 511])
def test_it_waits_for_its_table(n, gpu):
    ids = torch.arange(8)
    assert_waits_for_producer(lambda table: opkiln.embedding(table, ids), 8, n)
