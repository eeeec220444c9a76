"""Runs a layer eagerly, as a program and as exported C on the stand-in driver, which prints each
launch. Its arguments are a folder and that of cuda.h. It fails unless the launches agree."""

import ctypes
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import opkiln
import program_layer
from program_layer import Exported

driver = ctypes.CDLL("libcuda.so.1")


class OnGpu:
    """Memory of the stand-in, as a float16 or integer tensor on cuda:0."""

    def __init__(self, array):
        self.array, self.shape, self.address = array, array.shape, array.ctypes.data

    @classmethod
    def empty(cls, shape, dtype):
        size, address = int(np.prod(shape)) * np.dtype(dtype).itemsize, ctypes.c_uint64()
        assert driver.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(size)) == 0
        memory = (ctypes.c_char * size).from_address(address.value)
        return cls(np.frombuffer(memory, dtype).reshape(shape))

    def __getitem__(self, index):
        return OnGpu(self.array[index])

    def reshape(self, *shape):
        return OnGpu(self.array.reshape(shape))

    def __dlpack__(self):
        capsule = self.array.__dlpack__()
        pointer_in = ctypes.pythonapi.PyCapsule_GetPointer
        pointer_in.restype, pointer_in.argtypes = (
            ctypes.c_void_p,
            [ctypes.py_object, ctypes.c_char_p],
        )
        device_type = ctypes.c_int32.from_address(pointer_in(capsule, b"dltensor") + 8)
        device_type.value = 2
        return capsule


def launches_of(work):
    """Each launch as its shape in words, and its parameters as 64-bit numbers."""
    with tempfile.TemporaryFile("w+") as printed:
        terminal = os.dup(1)
        os.dup2(printed.fileno(), 1)
        try:
            work()
        finally:
            os.dup2(terminal, 1)
        printed.seek(0)
        lines = [line.split() for line in printed]
    assert lines
    return [(words[:-1], np.frombuffer(bytes.fromhex(words[-1]), "uint64")) for words in lines]


def assert_same(launches, others, may_differ):
    """Byte for byte, but for pointers to two copies of one of `may_differ`."""
    for (shape, words), (other_shape, other_words) in zip(launches, others, strict=True):
        assert shape == other_shape
        for pair in zip(
            words[words != other_words], other_words[words != other_words], strict=True
        ):
            first, second = (ctypes.string_at(int(address), 256) for address in pair)
            assert first == second, shape
            assert first in may_differ, shape


def captured(work):
    """Gives `work` a stream in the strictest capture, which an allocation or a wait would spoil."""
    stream, graph = ctypes.c_void_p(), ctypes.c_void_p()
    assert driver.cuStreamCreate(ctypes.byref(stream), 1) == 0
    assert driver.cuStreamBeginCapture_v2(stream, 0) == 0
    work(stream.value)
    assert driver.cuStreamEndCapture(stream, ctypes.byref(graph)) == 0


def compare_maps_over_the_workspace(folder, cuda_include):
    """moe's second product reads the results of its first through one."""
    shapes = [(2, 64), (3, 128, 64), (3, 64, 64), (2, 2), (2, 2)]
    inputs = list(map(OnGpu.empty, shapes, ["float16"] * 3 + ["int32", "float32"]))
    program = opkiln.record(opkiln.moe, *inputs)
    folder.mkdir()
    program.save(folder / "moe.okp")
    opkiln.Program.load(folder / "moe.okp").export(folder, "moe")
    exported = Exported(program_layer.build(folder, cuda_include), "moe")
    out = OnGpu.empty(shapes[0], "float16")
    workspace = OnGpu.empty((program.workspace_size,), "uint8")
    pointers = [x.address for x in inputs]
    expected = launches_of(lambda: program(*inputs, out=out, workspace=workspace))
    in_c = launches_of(lambda: exported.run(shapes, pointers, [out.address], workspace.address))
    assert_same(expected, in_c, [])
    # So few rows come through the second map. The stand-in starts a map with its address.
    _, down = expected[-2]
    assert 0 <= int(down[32]) - workspace.address < program.workspace_size
    exported.destroy()


def main(folder, cuda_include):
    context = ctypes.c_void_p()
    assert driver.cuInit(0) == driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert driver.cuCtxPushCurrent_v2(context) == 0
    opkiln._frameworks.Adapter.empty = lambda _, like, shape, dtype, stream: OnGpu.empty(
        shape, dtype
    )

    weights = [OnGpu.empty(shape, "float16") for shape in program_layer.WEIGHT_SHAPES]
    for weight in weights:
        weight.array[...] = np.random.default_rng(weight.address).normal(size=weight.shape)
    built_in, halve = program_layer.layer_of(weights), program_layer.define_halve()

    def layer(*inputs):
        return halve(built_in(*inputs))

    sets = [
        [OnGpu.empty(*layout) for layout in program_layer.input_layouts(tokens, "float16")]
        for tokens in (1, 200)
    ]
    program = opkiln.record(layer, *sets[0], constants=weights, also=sets[1:])
    program.save(folder / "layer.okp")
    loaded = opkiln.Program.load(folder / "layer.okp")
    loaded.export(folder, "layer")
    program.export(folder, "bare", constants=False)
    assert "put_tensor_map" in loaded.host_source
    library = program_layer.build(folder, cuda_include)
    embedded = Exported(library, "layer")
    bare = Exported(library, "bare", [weight.address for weight in weights])
    assert (embedded.status, bare.status, Exported(library, "bare").status) == (0, 0, 1)

    workspace = OnGpu.empty((program.workspace_size,), "uint8")
    all_ones = [b"\xff" * 256]
    copies = all_ones + [weight.array.tobytes()[:256] for weight in weights]

    def compare(inputs):
        out = OnGpu.empty(inputs[0].shape, "float16")
        shapes, pointers = [x.shape for x in inputs], [x.address for x in inputs]

        def in_c(export):
            assert export.run(shapes, pointers, [out.address], workspace.address) == 0

        expected = launches_of(lambda: program(*inputs, out=out, workspace=workspace))
        eager = launches_of(lambda: layer(*inputs))
        assert [shape for shape, _ in eager] == [shape for shape, _ in expected]
        assert all(shape[-1] == "overlapped" for shape, _ in expected)
        assert_same(expected, launches_of(lambda: in_c(bare)), all_ones)
        assert_same(expected, launches_of(lambda: in_c(embedded)), copies)
        again = launches_of(lambda: loaded(*inputs, out=out, workspace=workspace))
        assert_same(expected, again, copies)

        def on(stream):
            loaded(*inputs, out=out, workspace=workspace, stream=stream)

        assert_same(again, launches_of(lambda: captured(on)), [])
        assert bare.run(shapes, pointers, [out.address + 2], workspace.address) == 1
        assert bare.run([(3, 3), *shapes[1:]], pointers, [out.address], workspace.address) == 1

    for inputs in sets:
        compare(inputs)
    embedded.destroy()
    bare.destroy()
    compare_maps_over_the_workspace(folder / "moe", cuda_include)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
