"""The tutorial's kernels: compiled everywhere, and run where there is a GPU."""

import re
from pathlib import Path

import opkiln
import pytest
import torch
import tutorial
from support import assert_near, assert_waits_for_producer, normal, relaid

HERE = Path(__file__).parent
SHAPES = {
    "rms_norm": [(64, 1536), (1536,)],
    "matmul": [(4096, 4096), (4096, 4096)],
    "attention": [(4, 4096, 32, 128), (4, 4096, 8, 128), (4, 4096, 8, 128)],
}


@pytest.fixture(params=[False, True], ids=["native", "sm80"])
def define(request):
    def make(name):
        suffix = "_portable" if request.param else ""
        return getattr(tutorial, f"define_{name}")(
            f"tutorial_{name}{suffix}", portable=request.param
        )

    return make


@pytest.mark.parametrize(("name", "lines"), [("rms_norm", 25), ("matmul", 50), ("attention", 100)])
def test_the_page_shows_each_kernel_whole(name, lines):
    source = (HERE / f"{name}.cuh").read_text()
    assert source in (HERE.parents[1] / "docs" / "writing-kernels.md").read_text()
    assert len(source.splitlines()) <= lines
    assert not re.search(r"\basm\b", source)


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
@pytest.mark.parametrize("name", SHAPES)
def test_one_source_compiles_cleanly_for_both_generations(name, target):
    op = getattr(tutorial, f"define_{name}")()
    fakes = [opkiln.fake(shape, "bfloat16") for shape in SHAPES[name]]
    artifact = op.kernels(*fakes, target=target)[0].compile(*fakes, target=target)
    assert artifact.spill_bytes == 0
    assert not re.search("serialized|warning", artifact.log)


def test_a_wide_row_stays_in_the_registers_of_a_cluster():
    fakes = opkiln.fake((64, 65536), "bfloat16"), opkiln.fake((65536,), "bfloat16")
    kernel = tutorial.define_rms_norm().kernels(*fakes, target="sm_90")[0]
    assert kernel.compile(*fakes, target="sm_90").spill_bytes == 0


def assert_checks(op, *tensors):
    reports = op.check_all(*tensors)
    assert reports
    assert all(reports), reports


@pytest.mark.parametrize(
    "shape", [(1, 1536), (3, 67, 128), (5, 1001), (2, 20000), (3, 65536), (130, 24)]
)
def test_rms_norm(gpu, define, shape, dtype):
    assert_checks(define("rms_norm"), normal(*shape, dtype=dtype), normal(shape[-1], dtype=dtype))


@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 8, 8), (300, 520, 200), (129, 257, 77), (2500, 2304, 328)]
)
def test_matmul(gpu, define, m, n, k):
    assert_checks(define("matmul"), normal(m, k), normal(n, k))


def test_matmul_takes_any_layout(gpu, define):
    a, b = normal(200, 136, dtype=torch.float16), normal(72, 136, dtype=torch.float16)
    result = define("matmul")(relaid(a, order=[1, 0]), relaid(b, gaps=[3, 0], offset=1))
    assert_near(result, a.double() @ b.double().T)


@pytest.mark.parametrize(
    ("batch", "sq", "sk", "heads", "kv_heads", "d"),
    [
        (1, 1, 1, 2, 2, 64),
        (3, 333, 333, 30, 6, 128),
        (2, 70, 901, 4, 1, 64),
        (1, 400, 150, 2, 2, 128),
    ],
)
def test_attention(gpu, define, batch, sq, sk, heads, kv_heads, d):
    k, v = normal(2, batch, sk, kv_heads, d)
    assert_checks(define("attention"), normal(batch, sq, heads, d), k, v)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("size", [100, 2000, 6000, 10000])
def test_attention_over_huge_scores(gpu, define, dtype, size):
    """Each query is its own key, whose score stands far above the others."""
    k, v = normal(2, 1, 300, 2, 128, dtype=dtype)
    k *= size
    assert_near(define("attention")(k, k, v), v.double(), slack=2)


def test_they_are_safe_under_pdl_without_knowing_of_it(gpu, define):
    weight, b = normal(256), normal(64, 256)
    assert_waits_for_producer(lambda x: define("rms_norm")(x, weight), 8, 256)
    assert_waits_for_producer(lambda x: define("matmul")(x, b), 8, 256)
