"""Calls under autograd, tracers and transforms: each gives the right answer, or is refused."""

import numpy as np
import opkiln
import opkiln.torch
import pytest
import torch
from support import assert_same_bits, normal
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

each_form = pytest.mark.parametrize("softmax", [opkiln.softmax, torch.ops.opkiln.softmax])


@pytest.fixture
def x():
    return normal(4, 32, dtype=torch.float32)


def append_to(cache, append=opkiln.append_kv):
    k = cache.new_ones(1, 1, 32)
    append(k, k, cache.new_zeros(1, 4, 1, 32), cache.view(1, 4, 1, 32), torch.tensor([2]))


WRITES = {
    "out": lambda x: opkiln.softmax(x + 1, out=x),
    "a view": lambda x: opkiln.softmax(x[:2], out=x[:2]),
    "a second result": lambda x: opkiln.add_rms_norm(x + 1, x, out=(x + 1, x)),
    "a cache": append_to,
    "torch.ops": lambda x: torch.ops.opkiln.softmax_out([x], x + 1),
    "a cache through torch.ops": lambda x: append_to(x, torch.ops.opkiln.append_kv),
    "a plan": lambda x: opkiln.softmax.plan(x)(x, out=x),
    "a kernel": lambda x: opkiln.softmax.kernels(x)[0].run(x, out=x),
    "a program's out": lambda x: opkiln.record(opkiln.softmax, x + 1)(x + 1, out=x),
    "a program's input": lambda x: opkiln.record(lambda y: opkiln.softmax(y, out=y), x + 1)(x),
}


@pytest.mark.parametrize("write", WRITES)
def test_autograd_notices_a_write(x, write):
    loss = (torch.ones_like(x, requires_grad=True) * x).sum()
    WRITES[write](x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_read_keeps_the_version_and_an_inference_tensor_needs_none(x):
    version = x._version
    expected = opkiln.softmax(x)
    assert x._version == version
    with torch.inference_mode():
        y = x.clone()
        assert_same_bits(opkiln.softmax(y, out=y), expected)


@pytest.mark.parametrize(
    "options", [{}, {"pre_dispatch": True}, {"tracing_mode": "fake"}, {"tracing_mode": "symbolic"}]
)
def test_make_fx_follows_plain_calls(x, options):
    def function(x):
        y = torch.empty_like(x)
        opkiln.softmax(opkiln.rms_norm(x), out=y)
        return y + 0

    assert_same_bits(make_fx(function, **options)(x)(x + x.flip(1)), function(x + x.flip(1)))


def test_export_follows_plain_calls_without_dynamo(x):
    class Step(torch.nn.Module):
        def forward(self, x, rows):
            opkiln.softmax(x, out=rows[1])

    program = torch.export.export(Step(), (x, x.new_zeros(2, 4, 32)), strict=False)
    rows = x.new_zeros(2, 4, 32)
    program.run_decompositions().module()(-x, rows)
    assert_same_bits(rows, torch.stack([torch.zeros_like(x), opkiln.softmax(-x)]))


def test_a_dispatch_mode_sees_each_call_once(x):
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(str(func))
            return func(*args, **kwargs or {})

    with Watch():
        y = opkiln.softmax(x)
    assert seen == ["opkiln.softmax.default"]
    assert_same_bits(y, opkiln.softmax(x))


def test_a_mode_that_only_observes_breaks_no_call():
    x, weight = torch.randn(4, 8, device="cpu"), np.ones((2, 8), "float32")
    expected = opkiln.linear(x, weight, out_dtype="float16")
    with FlopCounterMode(display=False):
        assert_same_bits(opkiln.linear(x, weight, out_dtype=np.float16), expected)
        assert_same_bits(opkiln.linear(x, x.new_ones(2, 8), out_dtype="torch.float16"), expected)
        with pytest.raises(opkiln.ArgumentError, match="weight"):
            opkiln.linear(x)


def test_what_a_graph_cannot_hold_is_refused(x):
    workspace = torch.empty(16, dtype=torch.uint8)
    for call in (
        opkiln.softmax.plan(x),
        opkiln.record(opkiln.softmax, x),
        lambda x: opkiln.softmax(x, workspace=workspace),
    ):
        with pytest.raises(opkiln.ArgumentError, match="PyTorch is tracing"):
            make_fx(lambda x: call(x))(x)  # noqa: B023


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="PyTorch has dropped it")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_jit_trace_is_refused(x):
    with pytest.raises(opkiln.ArgumentError, match=r"jit\.trace cannot follow"):
        torch.jit.trace(lambda x: opkiln.softmax(x) + 0, x)


@each_form
def test_a_tangent_is_refused(x, softmax):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, torch.ones_like(x))
        with pytest.raises(opkiln.ArgumentError, match="has a forward-mode tangent"):
            softmax(dual)
        assert_same_bits(softmax(dual.detach()), opkiln.softmax(x))


@each_form
def test_torch_func_gets_no_false_derivative(x, softmax):
    for differentiate in (
        lambda: torch.func.grad(lambda x: softmax(x).square().sum())(x),
        lambda: torch.func.jvp(softmax, (x,), (x,)),
        lambda: torch.func.jvp(torch.vmap(softmax), (x,), (x,)),
    ):
        with pytest.raises(opkiln.ArgumentError, match="opkiln has no derivatives"):
            differentiate()
    gradient = torch.func.grad(lambda y: (y * softmax(y.detach())).sum())(x)
    assert_same_bits(gradient, opkiln.softmax(x))
    torch.testing.assert_close(torch.vmap(softmax)(x), opkiln.softmax(x))


@pytest.mark.parametrize("kept", [0, 300])
@pytest.mark.parametrize("start", [0, 1])
def test_a_view_of_a_storage_that_was_freed_or_shrunk_is_refused(x, start, kept):
    view = x[start:]
    plan = opkiln.softmax.plan(view)
    x.untyped_storage().resize_(kept)
    for call in (
        opkiln.softmax,
        plan,
        lambda out: opkiln.softmax(out.new_ones(out.shape), out=out),
    ):
        # Not pytest.raises, whose report of a failure would print the tensor.
        try:
            message = repr(call(view).shape)
        except opkiln.ArgumentError as error:
            message = str(error)
        assert f"of a storage that holds {kept}" in message
