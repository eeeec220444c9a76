"""A program and the memory around it: what it may read, notice, store and hold."""

import ctypes

import numpy as np
import opkiln
import pytest
import torch
from opkiln import ArgumentError, Program, record, rms_norm
from support import assert_same_bits, normal, run_python

MOVES = {
    "set_": lambda weight: weight.set_(weight.clone()),
    "data": lambda weight: setattr(weight, "data", weight.clone()),
    "resize_": lambda weight: weight.untyped_storage().resize_(4 * weight.nbytes),
    "share_memory_": lambda weight: weight.share_memory_(),
}


@pytest.mark.parametrize("move", MOVES)
def test_a_constant_is_followed_when_its_memory_moves(move, tmp_path):
    x, weight = normal(2, 512), normal(512, 512)
    program = record(lambda x: opkiln.linear(x, weight), x, constants=[weight])
    program(x)
    MOVES[move](weight)
    weight.neg_()
    assert_same_bits(program(x), opkiln.linear(x, weight))
    program.save(tmp_path / "program")
    assert_same_bits(Program.load(tmp_path / "program")(x), opkiln.linear(x, weight))


def test_a_constant_that_is_freed_or_changes_its_dtype_is_refused():
    x, weight = normal(2, 64), normal(64)
    program = record(lambda x: rms_norm(x, weight), x, constants=[weight])
    weight.data = weight.float()
    with pytest.raises(ArgumentError, match="constant 0 is float32"):
        program(x)
    weight.data = weight.bfloat16()
    program(x)
    weight.data = weight.view(torch.float16)
    with pytest.raises(ArgumentError, match="constant 0 is float16"):
        program(x)
    weight.data = weight.view(torch.bfloat16)
    weight.untyped_storage().resize_(0)
    with pytest.raises(ArgumentError, match="constant 0"):
        program(x)


def test_a_constant_that_is_transposed_where_it_lies_is_refused():
    x, weight = normal(2, 64), normal(64, 64)
    program = record(lambda x: opkiln.linear(x, weight), x, constants=[weight])
    weight.t_()
    with pytest.raises(ArgumentError, match="constant 0"):
        program(x)


READS = {
    "narrow": lambda x, n: x.narrow(0, n[0], 2),
    "tensor": lambda x, n: x[: torch.tensor([n[0]]).tolist()[0]],
    "aten": lambda x, n: torch.ops.aten.tensor_split.tensor_indices_or_sections(x, n)[0],
    "tolist": lambda x, n: x[: n.tolist()[0]],
    "numpy": lambda x, n: x[: n.numpy()[0]],
    "asarray": lambda x, n: x[: np.asarray(n)[0]],
    "int": lambda x, n: x[: int(n)],
    "tensor_split": lambda x, n: x.tensor_split(n)[0],
    "torch.tensor_split": lambda x, n: torch.tensor_split(x, tensor_indices_or_sections=n)[0],
}


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_no_value_of_an_input_is_baked_in(read, mode):
    with torch.device("cpu"), mode(), pytest.raises(ArgumentError, match="reads values"):
        record(lambda x, n: rms_norm(READS[read](x, n)), normal(8, 32), torch.tensor([2]))


@pytest.mark.parametrize(
    "read", [lambda n: n[0], lambda n: n.tolist()[0], np.max, np.count_nonzero, lambda n: n.take(0)]
)
def test_nor_is_that_of_a_numpy_array(read):
    with pytest.raises(ArgumentError, match=r"NumPy.* reads"):
        record(lambda x, n: rms_norm(x[: read(n)]), np.ones((8, 32), "float32"), np.array([2]))


def test_numpys_views_are_no_reads():
    def function(x):
        return rms_norm(
            np.split(np.swapaxes(x[None].squeeze(0), 0, 1), 2)[1], out=np.empty((4, 8), "float32")
        )

    x, other = np.random.default_rng(0).normal(size=(2, 8, 8)).astype("float32")
    np.testing.assert_array_equal(record(function, x)(other), function(other))


def test_values_that_are_no_part_of_the_program_may_be_read():
    x, sizes = normal(8, 32), torch.tensor([2], device="cpu")
    program = record(lambda x: rms_norm(x.tensor_split(sizes.tolist())[0]), x)
    assert_same_bits(program(-x), rms_norm(-x[:2]))


def scribble(tensor):
    """Writes one byte behind PyTorch's back."""
    if tensor.is_cuda:
        driver = ctypes.CDLL("libcuda.so.1")
        assert driver.cuMemsetD8_v2(ctypes.c_void_p(tensor.data_ptr()), 7, ctypes.c_size_t(1)) == 0
    else:
        ctypes.memset(tensor.data_ptr(), 7, 1)


@pytest.mark.parametrize("victim", ["input", "constant", "intermediate", "result"])
@pytest.mark.parametrize("place", [0, 40_001, -1])
def test_a_write_that_bypasses_the_dispatcher_is_noticed(victim, place):
    x, weight = torch.ones(3, 50_001), torch.ones(50_001)

    def function(x):
        middle = rms_norm(x, weight)
        tensors = {"input": x, "constant": weight, "intermediate": middle}
        if victim in tensors:
            scribble(tensors[victim].view(-1)[place])
        result = rms_norm(middle)
        if victim == "result":
            scribble(result.view(-1)[place])
        return result

    with pytest.raises(ArgumentError, match="written by something other than an opkiln op"):
        record(function, x, constants=[weight])


def test_a_triton_kernel_is_refused_even_if_it_changes_nothing(gpu):
    triton = pytest.importorskip("triton")

    @triton.jit
    def clear(pointer):
        triton.language.store(pointer, 0.0)

    def function(x):
        clear[(1,)](x)
        return rms_norm(x)

    x = torch.ones(4, 64)
    function(x)
    with pytest.raises(ArgumentError, match="A Triton kernel runs"):
        record(function, x)
    function(x)


@pytest.mark.parametrize("cut", [lambda t: t[:, :32], lambda t: t[::2, 5:69:2], lambda t: t[:32].T])
def test_a_saved_slice_holds_none_of_its_neighbours(cut, tmp_path):
    whole = torch.full((64, 256), 1234.5)
    part = cut(whole).normal_()
    x = normal(2, 32, dtype=torch.float32)
    program = record(lambda x: opkiln.linear(x, part), x, constants=[part])
    program.save(tmp_path / "program")
    assert np.float32(1234.5).tobytes() not in (tmp_path / "program").read_bytes()
    assert_same_bits(Program.load(tmp_path / "program")(x), program(x))


PEAK = """
        import numpy, opkiln
        def peak():
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1024
"""


def test_a_strided_fake_takes_no_memory_for_its_rows():
    script = """
        x, before = opkiln.fake((10**8, 128), "float32")[:, :64], peak()
        opkiln.record(lambda x: opkiln.rms_norm(x, out=x), x, target="cpu")
        print(peak() - before)
    """
    assert float(run_python(PEAK + script)) < 50


def test_saving_copies_no_constant_and_loading_holds_one_copy(tmp_path):
    megabytes, path = 128, str(tmp_path / "program")
    saving = f"""
        x = numpy.ones((1, 1024), "float32")
        weight = numpy.ones(({megabytes * 256}, 1024), "float32")
        program = opkiln.record(lambda x: opkiln.linear(x, weight), x, constants=[weight])
        before = peak()
        program.save({path!r})
        print(peak() - before)
    """
    loading = f"""
        before = peak()
        assert (opkiln.Program.load({path!r})(numpy.ones((1, 1024), "float32")) == 1024).all()
        print(peak() - before)
    """
    assert float(run_python(PEAK + saving)) < 0.2 * megabytes
    assert float(run_python(PEAK + loading)) < 1.2 * megabytes
