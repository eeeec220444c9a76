"""Tensors of NumPy, PyTorch, CuPy and any other library that speaks DLPack."""

import copy
import types

import numpy as np
import pytest
import torch
from opkiln import ArgumentError, rms_norm
from support import assert_same_bits, normal, run_python

WIDTH = 1536


@pytest.fixture
def array():
    return np.random.default_rng(2).standard_normal((6, 40), dtype=np.float32)


@pytest.fixture
def x():
    return normal(6, WIDTH)


@pytest.fixture
def cupy(gpu):
    return pytest.importorskip("cupy")


def through_torch(*arrays):
    return rms_norm(*(torch.from_numpy(each.copy()) for each in arrays)).numpy()


# ---- NumPy --------------------------------------------------------------------------------------


@pytest.mark.parametrize("name", ["float16", "float32"])
def test_numpy_in_numpy_out(array, name):
    array = array.astype(name)
    result = rms_norm(array, array[0])
    assert type(result) is np.ndarray
    np.testing.assert_array_equal(result, through_torch(array, array[0]), strict=True)


@pytest.mark.parametrize("index", [np.s_[::-1], np.s_[:, ::-1], np.s_[::-2, ::-3]], ids=str)
def test_negative_strides(array, index):
    view, out = array[index], np.zeros_like(array)[index]
    weight = view[0, ::-1]
    expected = through_torch(view, weight)
    np.testing.assert_array_equal(rms_norm(view, weight), expected)
    assert rms_norm(view, weight, out=out) is out
    np.testing.assert_array_equal(out, expected)


def test_a_reversed_view_of_the_input_is_no_place_for_the_result(array):
    with pytest.raises(ArgumentError, match="overlaps x"):
        rms_norm(array, out=array[::-1])


def test_a_read_only_array_is_read_but_not_written(array):
    array.flags.writeable = False
    np.testing.assert_array_equal(rms_norm(array), through_torch(array))
    with pytest.raises(ArgumentError, match=r"out.* is read-only"):
        rms_norm(array, out=array)


@pytest.mark.parametrize("name", ["float64", "complex64", "bool", "int16"])
def test_an_unsupported_dtype_is_refused_by_name(array, name):
    with pytest.raises(ArgumentError, match=f"weight has dtype {name}"):
        rms_norm(array, np.ones(40, name))


def test_memory_that_is_not_native_floats_is_refused(array):
    with pytest.raises(ArgumentError, match="x cannot be shared"):
        rms_norm(array.astype(array.dtype.newbyteorder()))
    with pytest.raises(ArgumentError, match=r"x .*align"):
        rms_norm(np.zeros(161, np.uint8)[1:].view(np.float32))


@pytest.mark.parametrize("name", ["float8_e5m2fnuz", "float8_e4m3fnuz"])
def test_another_kind_of_float8_is_refused_by_name(name):
    with pytest.raises(ArgumentError, match=f"x has dtype {name}, which"):
        rms_norm(torch.empty(2, 8, dtype=getattr(torch, name)))


def test_numpy_scalars_are_numbers(array):
    for eps in (np.float32(2), np.float64(2), np.int64(2), 2):
        np.testing.assert_array_equal(rms_norm(array, eps=eps), rms_norm(array, eps=2.0))


def test_results_take_after_the_first_tensor(array):
    tensor = torch.from_numpy(array)
    assert type(rms_norm(array, tensor[0])) is np.ndarray
    assert type(rms_norm(tensor, array[0])) is torch.Tensor


# ---- PyTorch ------------------------------------------------------------------------------------


def test_a_result_is_an_ordinary_tensor(x):
    y = rms_norm(x.T.contiguous().T)
    assert (y.device, y.is_contiguous(), y.requires_grad) == (x.device, True, False)
    assert y.resize_(12, WIDTH).shape == (12, WIDTH)


def test_a_result_stays_with_its_input_whatever_the_default_device(x):
    with torch.device("meta"):
        assert rms_norm(x).device == x.device


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_parameter_needs_grad_mode_off(x, mode):
    weight = torch.nn.Parameter(normal(WIDTH))
    expected = rms_norm(x, weight.detach())
    with mode():
        assert_same_bits(rms_norm(x, weight), expected)
        assert type(rms_norm(weight)) is torch.Tensor
    with pytest.raises(ArgumentError, match=r"weight requires grad.*inference_mode"):
        rms_norm(x, weight)
    with pytest.raises(ArgumentError, match=r"out.* requires grad"):
        rms_norm(x[0], out=weight)
    assert_same_bits(rms_norm(x, weight.requires_grad_(False)), expected)


def test_a_subclass_is_guarded_like_a_plain_tensor(x):
    class Marked(torch.Tensor):
        pass

    assert_same_bits(rms_norm(x.as_subclass(Marked)), rms_norm(x))
    with pytest.raises(ArgumentError, match="requires grad"):
        rms_norm(x.clone().requires_grad_().as_subclass(Marked))
    with pytest.raises(ArgumentError, match="negated"):
        rms_norm(torch._neg_view(x).as_subclass(Marked))


def test_a_subclass_that_stands_for_other_tensors_is_refused():
    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
            return NotImplemented

    # With an offset, its pointer is not null, though it points at nothing.
    wrapper = torch.Tensor._make_wrapper_subclass(Wrapper, (4, 8), (8, 1), 8)
    with pytest.raises(ArgumentError, match="x is a Wrapper, which has its own __torch_dispatch__"):
        rms_norm(wrapper)


def test_a_lazily_negated_view_is_refused():
    negated = torch.randn(6, 128, dtype=torch.complex64).conj().imag
    with pytest.raises(ArgumentError, match="x is a lazily negated view"):
        rms_norm(negated)
    assert_same_bits(rms_norm(negated.resolve_neg()), -rms_norm(-negated))


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: torch.empty(4, 8, device="meta"), id="meta"),
        pytest.param(lambda: torch.eye(8, device="cpu").to_sparse(), id="sparse"),
        pytest.param(lambda: torch.ones((1,) * 9), id="nine axes"),
        pytest.param(lambda: torch.ones(8, dtype=torch.float64), id="float64"),
    ],
)
def test_a_tensor_that_cannot_be_viewed_is_refused(make):
    with pytest.raises(ArgumentError, match=r"\[rms_norm\] x "):
        rms_norm(make())


def test_a_module_that_holds_an_op_can_be_copied():
    module = torch.nn.Module()
    module.normalize = rms_norm
    assert copy.deepcopy(module).normalize is rms_norm


def test_tensors_on_two_devices_are_refused(gpu, x):
    for name, value in {"weight": x[0], "out": x, "workspace": x}.items():
        with pytest.raises(ArgumentError, match=f"{name}.* is on cpu"):
            rms_norm(x, **{name: value.cpu()})


def test_pinned_memory_runs_on_the_cpu(gpu, x):
    assert_same_bits(rms_norm(x.cpu().pin_memory()), rms_norm(x.cpu()))


# ---- Other libraries ----------------------------------------------------------------------------


class Foreign:
    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack__(self, **options):
        return self.tensor.__dlpack__(**options)


class ForeignBeforeVersions(Foreign):
    def __dlpack__(self):
        return self.tensor.__dlpack__()


@pytest.mark.parametrize("wrap", [Foreign, ForeignBeforeVersions])
def test_dlpack_alone_is_enough_with_out(x, wrap):
    out = wrap(torch.zeros_like(x))
    assert rms_norm(wrap(x), wrap(x[1]), out=out) is out
    assert_same_bits(out.tensor, rms_norm(x, x[1]))
    with pytest.raises(ArgumentError, match=f"{wrap.__name__}: pass out="):
        rms_norm(wrap(x))


class ForeignOnItsOwnStream(Foreign):
    """Its values are still being written when it is handed over."""

    def __init__(self, values):
        super().__init__(torch.zeros_like(values))
        self.stream = torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(self.stream):
            torch.cuda._sleep(100_000_000)
            self.tensor.copy_(values)

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()

    def __dlpack__(self, *, stream, **options):
        with torch.cuda.stream(self.stream):
            return self.tensor.__dlpack__(stream=stream, **options)


@pytest.mark.parametrize("how", ["default", "stream=", "current"])
def test_another_library_is_told_which_stream_must_wait(gpu, x, how):
    expected, out, side = rms_norm(x), torch.zeros_like(x), torch.cuda.Stream()
    late = ForeignOnItsOwnStream(x)
    with torch.cuda.stream(side if how == "current" else None):
        rms_norm(late, out=out, stream=side if how == "stream=" else None)
    torch.cuda.synchronize()
    assert_same_bits(out, expected)


def test_a_failed_export_names_the_argument_and_the_cause(x):
    with pytest.raises(ArgumentError, match=r"weight cannot be shared.*NoneType"):
        rms_norm(x, Foreign(None))


def test_cupy_in_cupy_out(cupy):
    x = normal(6, WIDTH, dtype=torch.float32)
    array = cupy.asarray(x.cpu().numpy())
    result = rms_norm(array[::2], array[1])
    assert type(result) is cupy.ndarray
    np.testing.assert_array_equal(result.get(), rms_norm(x[::2], x[1]).cpu().numpy())


# ---- Streams ------------------------------------------------------------------------------------


def test_a_stream_is_a_handle_or_has_one(x):
    expected = rms_norm(x)
    for stream in (None, 0, types.SimpleNamespace(cuda_stream=0), types.SimpleNamespace(ptr=0)):
        assert_same_bits(rms_norm(x, stream=stream), expected)
    for stream in ("default", -1, 1.5, True):
        with pytest.raises(ArgumentError, match="stream is"):
            rms_norm(x, stream=stream)


@pytest.mark.parametrize("how", ["current", "object", "handle", "cupy current", "cupy object"])
def test_a_call_queues_on_the_side_stream(gpu, how, request):
    values = normal(6, WIDTH, dtype=torch.float32)
    expected, x, side = rms_norm(values), torch.zeros_like(values), torch.cuda.Stream()
    if how.startswith("cupy"):
        cupy = request.getfixturevalue("cupy")
        array, cupy_side = cupy.from_dlpack(x), cupy.cuda.Stream(non_blocking=True)
        side = torch.cuda.ExternalStream(cupy_side.ptr)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(50_000_000)  # On any other stream the call would still see zeros.
        x.copy_(values)
    if how == "current":
        with torch.cuda.stream(side):
            y = rms_norm(x)
    elif how == "cupy current":
        with cupy_side:
            y = rms_norm(array)
    elif how == "cupy object":
        y = rms_norm(array, stream=cupy_side)
    else:
        y = rms_norm(x, stream=side if how == "object" else side.cuda_stream)
    torch.cuda.synchronize()
    assert_same_bits(torch.from_dlpack(y), expected)


OTHER_CONTEXTS = {
    "green": """
        context = torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)
        context.set_context()""",
    "created": """
        context = ctypes.c_void_p()
        assert driver.cuCtxCreate_v2(ctypes.byref(context), 0, 0) == 0""",
}


@pytest.mark.parametrize("kind", OTHER_CONTEXTS)
def test_a_call_runs_in_the_callers_context(gpu, kind):
    script = f"""
        import ctypes, opkiln, torch
        driver, current = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
        x, weight = (torch.zeros(n, 4096, device="cuda", dtype=torch.half) for n in (512, 1024))
        weight[:, 0] = 1
        y, z = opkiln.softmax(x), opkiln.linear(x, weight)
        torch.cuda.synchronize()
        {OTHER_CONTEXTS[kind]}
        assert driver.cuCtxGetCurrent(ctypes.byref(current)) == 0
        before = current.value
        torch.cuda._sleep(200_000_000)
        x[:, 0] = 100
        opkiln.linear(opkiln.softmax(x, out=y), weight, out=z)
        assert driver.cuCtxGetCurrent(ctypes.byref(current)) == 0
        print(current.value == before, z.min().item(), z.max().item())
    """
    assert run_python(script) == "True 1.0 1.0"
