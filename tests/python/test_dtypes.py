"""Each dtype converts as in PyTorch: on the host, and in a kernel where there is a GPU."""

import functools

import numpy as np
import opkiln
import pytest
import torch
from opkiln import ArgumentError, fake
from workloads import small_inputs

FLOAT8 = ["float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"]
WHOLE = ["bool", "int8", "uint8", "int16"]
COPY = """TILE_DEVICE void kernel(const Arguments& p) {
  const int i = blockIdx.x * 128 + threadIdx.x;
  p.y.set(p.x.get(i), i);
}
"""


@functools.cache
def conversion(source, target):
    return opkiln.define(
        f"my_{source}_to_{target}(x: {source}[n]) -> (y: {target}[n])",
        source=COPY,
        threads=128,
        grid="ceil(n / 128)",
        reference=lambda x: x,
        workloads={"small": {"n": 1000}},
    )


def every_value(name):
    if name == "bool":
        return torch.tensor([False, True], device="cpu")
    if name == "int16":
        return torch.arange(-(2**15), 2**15, device="cpu").short()
    return torch.arange(256, device="cpu").byte().view(getattr(torch, name))


def assert_same_values(got, expected):
    assert got.dtype == expected.dtype
    torch.testing.assert_close(got.cpu().float(), expected.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", FLOAT8 + WHOLE)
def test_every_value_is_read_and_written_back(name, device):
    x = every_value(name)
    assert_same_values(conversion(name, "float32")(x.to(device)), x.float())
    assert_same_values(conversion("float32", name)(x.float().to(device)), x)


@pytest.mark.parametrize("name", [*FLOAT8, "bool"])
def test_floats_round_as_in_pytorch(name, device):
    # Every bfloat16 and its two neighbours in float32, so each tie and either side of it.
    tops = torch.arange(-(2**15), 2**15, dtype=torch.int32, device="cpu") << 16
    x = torch.cat([tops - 1, tops, tops + 1]).view(torch.float32)
    # opkiln saturates float8_e4m3fn, and only some releases of PyTorch do.
    expected = (x.clamp(-448, 448) if name == "float8_e4m3fn" else x).to(getattr(torch, name))
    assert_same_values(conversion("float32", name)(x.to(device)), expected)


@pytest.mark.parametrize("name", FLOAT8 + WHOLE)
@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_kernels_compile_with_it(name, target):
    for op, x in ((conversion(name, "float32"), name), (conversion("float32", name), "float32")):
        like = fake((300,), x)
        assert op.kernels(like, target=target)[0].compile(like, target=target).cubin


@pytest.mark.parametrize("name", FLOAT8 + WHOLE)
def test_the_harness_draws_and_judges_it(name, device):
    op = conversion(name, name)
    given = op.inputs("small", device=device)
    values = given["x"].cpu().float()
    assert values.isfinite().all()
    assert len(values.unique()) >= (2 if name == "bool" else 8)
    assert op.check(**given).passed


@pytest.mark.parametrize("name", WHOLE)
def test_numpy_arrays_hold_it(name):
    x = every_value(name).numpy()
    y = conversion(name, name)(x)
    assert y.dtype == x.dtype
    assert np.array_equal(x, y)


def test_a_reference_gets_a_mask_as_bool():
    def flip(mask):
        mask[...] = ~mask

    mask = torch.tensor([True, False], device="cpu")
    opkiln.define("my_flip(mut mask: bool[n])", reference=flip)(mask)
    assert mask.tolist() == [False, True]


@pytest.mark.parametrize("op", opkiln.ops().values(), ids=opkiln.ops())
@pytest.mark.parametrize("name", ["bool", "int8", "int16", "float8_e5m2", "float8_e8m0fnu"])
def test_an_op_refuses_a_dtype_or_is_right_with_it(op, name, device):
    for workload in op.workloads:
        given = small_inputs(op, device, workload)
        tensors = [key for key, value in given.items() if isinstance(value, torch.Tensor)]
        changes = [
            {key: torch.zeros_like(given[key], dtype=getattr(torch, name)) for key in keys}
            for keys in [tensors, *([key] for key in tensors)]
            if keys
        ]
        if "out_dtype" in op.__signature__.parameters:
            changes.append({"out_dtype": name})
        for change in changes:
            try:
                op.infer(**given | change)
            except ArgumentError as error:
                assert name in str(error)  # noqa: PT017
            else:
                assert all(report.passed for report in op.check_all(**given | change))
