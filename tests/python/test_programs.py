"""Recording many calls as one program, and running, saving and exporting it."""

import os
import random
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import opkiln
import opkiln.torch
import program_layer
import pytest
import torch
from opkiln import ArgumentError, Program, fake, record, rms_norm
from support import assert_same_bits, normal, run_python, with_variables

HERE = Path(__file__).parent


def layer_weights(dtype):
    shapes = program_layer.WEIGHT_SHAPES
    return [normal(*shape, dtype=dtype, deviation=0.1 ** (len(shape) - 1)) for shape in shapes]


def layer_inputs(tokens, dtype):
    floats = [
        normal(*shape, dtype=dtype) for shape, _ in program_layer.input_layouts(tokens, "")[:3]
    ]
    past = 290
    indices = range(past, past + tokens), [range(program_layer.PAGES)], [past + tokens], [0, tokens]
    return floats + [torch.tensor(values, dtype=torch.int32) for values in indices]


def outcome(function, inputs):
    """The result and the inputs after a run on copies of them."""
    copies = [tensor.clone() for tensor in inputs]
    return (function(*copies), *copies)


def in_new_process(path, inputs):
    """`outcome` of a saved program, through the C++ library alone: no NVRTC, cache or PyTorch."""
    folder = path.parent
    np.savez(folder / "inputs.npz", *(tensor.cpu().numpy() for tensor in inputs))
    script = f"""
        import numpy as np, opkiln
        inputs = list(np.load("{folder}/inputs.npz").values())
        if {inputs[0].is_cuda}:
            import torch
            inputs = [torch.from_numpy(array).cuda() for array in inputs]
        results = [opkiln.Program.load("{path}")(*inputs), *inputs]
        np.savez("{folder}/results.npz", *(x.cpu() if hasattr(x, "cpu") else x for x in results))
        print(opkiln.stats().compiles, opkiln.stats().cache_hits)
    """
    no_compiler = {"OPKILN_NVRTC": folder / "absent.so", "OPKILN_CACHE_DIR": folder / "empty"}
    assert run_python(script, **no_compiler) == "0 0"
    return tuple(torch.tensor(array) for array in np.load(folder / "results.npz").values())


@pytest.fixture
def recorded_layer():
    """The function, its program, and inputs for each of its launch lists."""
    weights = layer_weights(torch.float16)
    layer = program_layer.layer_of(weights)
    first, *others = (layer_inputs(tokens, torch.float16) for tokens in (1, 200))
    program = record(layer, *first, constants=weights, also=others)
    return layer, program, [layer_inputs(tokens, torch.float16) for tokens in (1, 200)]


def test_a_layer_has_the_same_bits_as_a_program_and_in_a_new_process(recorded_layer, tmp_path):
    layer, program, sets = recorded_layer
    assert program.calls == program_layer.CALLS
    workspace = torch.full((program.workspace_size,), 255, dtype=torch.uint8)
    program.initialize_workspace(workspace)
    for inputs in (*sets, sets[0]):
        expected = outcome(layer, inputs)
        assert expected[0].isfinite().all()
        assert_same_bits(outcome(program, inputs), expected)
        assert_same_bits(outcome(lambda *x: program(*x, workspace=workspace), inputs), expected)
    program.save(tmp_path / "layer.okp")
    assert_same_bits(in_new_process(tmp_path / "layer.okp", sets[1]), outcome(layer, sets[1]))
    with pytest.raises(ArgumentError, match=r"are \(float16\[2, 256\].*\[1, 256\].*\[200, 256\]"):
        program(*layer_inputs(2, torch.float16))


def test_a_layer_has_the_same_bits_in_a_graph_and_as_c(gpu, recorded_layer, cuda_include, tmp_path):
    layer, program, sets = recorded_layer
    program.export(tmp_path, "layer")
    exported = program_layer.Exported(program_layer.build(tmp_path, cuda_include), "layer")
    assert exported.status == 0
    workspace = torch.full((program.workspace_size,), 255, dtype=torch.uint8)

    def in_c(*inputs):
        out = torch.empty_like(inputs[0])
        shapes, pointers = [x.shape for x in inputs], [x.data_ptr() for x in inputs]
        assert exported.run(shapes, pointers, [out.data_ptr()], workspace.data_ptr()) == 0
        return out

    def in_graph(*inputs):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = program(*inputs)
        for _ in range(3):
            graph.replay()
        return out.clone()

    for inputs in sets:
        expected = outcome(layer, inputs)
        assert_same_bits(outcome(in_graph, inputs), expected, "graph")
        assert_same_bits(outcome(in_c, inputs), expected, "C")
    torch.cuda.synchronize()
    exported.destroy()


def test_a_users_op_is_recorded_and_on_a_gpu_loads_without_its_definition(tmp_path):
    halve = program_layer.define_halve()
    program = record(lambda x: halve(halve(x)), normal(3, 256, dtype=torch.float16))
    assert program.calls == ["program_halve"] * 2
    x = normal(3, 256, dtype=torch.float16)
    program.save(tmp_path / "halve.okp")
    assert_same_bits(Program.load(tmp_path / "halve.okp")(x), x / 2 / 2)
    if x.is_cuda:
        assert_same_bits(in_new_process(tmp_path / "halve.okp", [x])[0], x / 2 / 2)


def test_exported_c_makes_the_librarys_launches(cuda_include, tmp_path):
    standin = Path(os.environ.get("OPKILN_STANDIN", HERE.parents[1] / "build/tests/standin"))
    if not (standin / "libcuda.so.1").exists():
        pytest.skip("needs the stand-in driver's folder in OPKILN_STANDIN")
    search = f"{standin}:{os.environ.get('LD_LIBRARY_PATH', '')}"
    subprocess.run(
        [sys.executable, HERE / "program_on_standin.py", tmp_path, cuda_include],
        env=with_variables({"LD_LIBRARY_PATH": search, "STANDIN_PRINT": 1}),
        check=True,
    )


def test_fakes_and_host_tensors_record_for_a_gpu(tmp_path):
    weights = [fake(shape, "float16") for shape in program_layer.WEIGHT_SHAPES]
    inputs = [fake(*layout) for layout in program_layer.input_layouts(1, "float16")]
    program = record(program_layer.layer_of(weights), *inputs, constants=weights, target="sm_90")
    assert program.calls == program_layer.CALLS
    with torch.device("cpu"):
        weights, inputs = layer_weights(torch.float16), layer_inputs(1, torch.float16)
        before = inputs[1].clone()
        real = record(program_layer.layer_of(weights), *inputs, constants=weights, target="sm_90")
    assert not torch.equal(inputs[1], before)
    assert real.module_source == program.module_source
    program.save(tmp_path / "layer.okp")
    loaded = Program.load(tmp_path / "layer.okp")
    for source in ("device_source", "module_source", "host_source"):
        assert getattr(loaded, source) == getattr(program, source) != ""
    with pytest.raises(ArgumentError, match="is for sm_90a, and cannot run on cpu"):
        real(*inputs)


def test_a_kernel_called_twice_is_launched_twice_and_compiled_once(own_cache):
    x = fake((3, 1096), "bfloat16")
    kernel = rms_norm.kernels(x, target="sm_90")[-1]
    before = opkiln.stats().compiles
    program = record(lambda x: kernel.run(kernel.run(x)), x, target="sm_90")
    assert opkiln.stats().compiles - before <= 1
    assert program.module_source.count("opkiln_rms_norm_general") == 1
    assert program.host_source.count("TRY(launch(state->functions[0]") == 2


def test_a_promise_about_memory_that_the_program_writes_makes_that_call_wait():
    def twice(x, weight):
        x = opkiln.linear(x, weight, constant_weight=True)
        return opkiln.linear(x, opkiln.softmax(weight), constant_weight=True)

    program = record(twice, fake((1, 256), "float16"), fake((256, 256), "float16"), target="sm_90")
    starts = re.findall(r"\.start = (\w+)", program.host_source)
    assert starts == ["overlapped", "overlapped", "in_order"]


def test_the_promise_covers_a_weight_of_any_name():
    scale = opkiln.define(
        "promised(x: half[rows, n], scales: x[n], constant_weight: flag = true) -> (y: x[rows, n])",
        static=["n"],
        source="TILE_DEVICE void kernel(const Arguments& p) {}",
        threads=32,
        grid=1,
    )

    def thrice(x, scales):
        y = scale(scale(x, scales), scales)
        return scale(y, y[0])

    program = record(thrice, fake((2, 64), "float16"), fake((64,), "float16"), target="sm_90")
    starts = re.findall(r"\.start = (\w+)", program.host_source)
    assert starts == ["overlapped", "overlapped", "in_order"]


def test_saving_keeps_a_file_private_and_a_pipe_a_pipe(tmp_path):
    program = record(rms_norm, normal(3, 40))
    private, pipe = tmp_path / "private.okp", tmp_path / "pipe"
    private.touch(0o600)
    program.save(private)
    assert private.stat().st_mode & 0o777 == 0o600
    assert Program.load(private).calls == ["rms_norm"]
    os.mkfifo(pipe)
    with pytest.raises(RuntimeError, match="pipe: it is not a regular file"):
        program.save(pipe)
    assert pipe.is_fifo()


def test_every_way_to_call_is_recorded():
    x = normal(5, 64)
    plan = rms_norm.plan(normal(16, 64), up_to=True)

    def function(x):
        y = torch.ops.opkiln.softmax(plan(x, eps=0.5))
        return rms_norm.kernels(y)[-1].run(y)

    program = record(torch.compile(function, backend="eager"), x)
    assert program.calls == ["rms_norm", "softmax", "rms_norm"]
    x = normal(5, 64)
    assert_same_bits(program(x), function(x))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_views_of_inputs_and_results(mode):
    def function(x, residual):
        halves = torch.empty(8, 32, dtype=x.dtype)
        rms_norm(x[:4, 32:], out=halves[:4])
        opkiln.softmax(x.T[:4].reshape(4, 2, 4)[:, 0].unsqueeze(0), out=x[4:, :4][None])
        rms_norm(x[4:].chunk(2, -1)[0], out=halves[4:])
        y, _ = opkiln.add_rms_norm(halves, residual, out=(torch.empty_like(halves), residual))
        return y, y.T[1:], halves[2:, ::2], residual, x[1].view(torch.int32)

    with mode():
        program = record(function, normal(8, 64), normal(8, 32))
        inputs = normal(8, 64), normal(8, 32)
        (results, *after), (expected, *wanted) = outcome(program, inputs), outcome(function, inputs)
    assert_same_bits((*results, *after), (*expected, *wanted))
    assert results[3] is after[1]
    assert results[1].data_ptr() == results[0][0, 1].data_ptr()


def test_numpy_and_its_writes():
    def function(x):
        both = np.empty((2, 4, 8), "float32")
        rms_norm(x, out=both[0])
        opkiln.softmax(both[0], out=both[1])
        return both[::-1, 1]

    def scribbles(x):
        y = rms_norm(x)
        y[0] = 0
        return rms_norm(y)

    x, other = np.random.default_rng(0).normal(size=(2, 4, 8)).astype("float32")
    np.testing.assert_array_equal(record(function, x)(other), function(other))
    with pytest.raises(ArgumentError, match="written by something other than an opkiln op"):
        record(scribbles, x)


def test_intermediates_share_the_workspace():
    def chain(x):
        first = rms_norm(x)
        y = first
        for _ in range(20):
            y = opkiln.softmax(y)
        return opkiln.elementwise("a + b", {"a": first, "b": y})

    program = record(chain, normal(16, 256))
    assert program.workspace_size == 3 * 16 * 256 * 2
    x = normal(16, 256)
    assert_same_bits(program(x), chain(x))


def test_intermediates_of_any_size_and_life_keep_their_values():
    def tangle(x):
        draw, made = random.Random(0), [x]
        for _ in range(300):
            a, b = made[-1], draw.choice(made[-draw.choice([2, 16, 300]) :])
            rows = draw.randint(1, len(x))
            operands = {"x": x[:rows], "a": a[-1], "b": b[-1]}
            made.append(opkiln.elementwise("x + a / 2 - b / 2", operands))
        return made[-1]

    x = normal(16, 64, dtype=torch.float32)
    program = record(tangle, x)
    assert program.workspace_size < 300 * x.nbytes / 4
    assert_same_bits(program(x), tangle(x))


def test_a_run_finds_the_one_overlap_among_many_tensors():
    def in_place(*rows):
        for row in rows:
            rms_norm(row, weights[0], out=row)

    memory = normal(40, 2, 64)
    weights = [memory[38, 0], memory[37, 1], memory[38:].flatten()]
    rows = [memory[2 * (i // 2) : 2 * (i // 2) + 2, i % 2] for i in reversed(range(32))]
    program = record(in_place, *rows, constants=weights)
    program(*rows)  # They interleave in pairs, but share no element.
    for replacement, other in [
        (rows[20], "input 20"),
        (memory[36:38, 1], "constant 1"),
        (memory[38:40, 1], "constant 2"),
    ]:
        with pytest.raises(ArgumentError, match=f"input 3 overlaps {other},"):
            program(*rows[:3], replacement, *rows[4:])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, w, z: rms_norm(x, z[0]), "weight .* comes from no input, constant or earlier"),
        (lambda x, w, z: rms_norm(x, out=z), "out .* comes from no input"),
        (lambda x, w, z: (rms_norm(x), z), "result 1 .* comes from no input"),
        (lambda x, w, z: rms_norm(torch.empty_like(x)), "x has elements that come from no input"),
        (lambda x, w, z: rms_norm(x.as_strided((3, 8), (16, 1), 8)), "comes from no input"),
        (lambda x, w, z: rms_norm(rms_norm(x).mul_(2)), "mul_.* writes to a tensor"),
        (lambda x, w, z: rms_norm(rms_norm(x) + 1), "add.* computes"),
        (lambda x, w, z: rms_norm(x.contiguous()), "computes, copies"),
        (lambda x, w, z: rms_norm(x, eps=abs(x[0, 0].item())), "reads values"),
        (lambda x, w, z: rms_norm(x[0], out=w), "writes to constant 0"),
        (lambda x, w, z: {"y": rms_norm(x)}, "result 0 is of type dict"),
        (lambda x, w, z: record(rms_norm, x), "already recording"),
        (lambda x, w, z: x, "called no op"),
    ],
)
def test_what_a_program_could_not_repeat_is_refused(function, message):
    x, weight, stranger = normal(4, 16)[:, :8], normal(8), normal(4, 8)
    with pytest.raises(ArgumentError, match=message):
        record(lambda x: function(x, weight, stranger), x, constants=[weight])
    assert record(rms_norm, x).calls == ["rms_norm"]


def test_a_run_checks_its_tensors():
    x = normal(4, 64)
    program = record(lambda x: rms_norm(rms_norm(x)), x)
    for arguments, keywords, message in [
        ((x, x), {}, "but the program was recorded for"),
        ((normal(257)[1:].view(4, 64),), {}, "input 0 is .* aligned to 2 bytes"),
        ((fake((4, 64), "bfloat16"),), {}, "fakes"),
        ((x,), {"out": x}, "output 0 overlaps input 0"),
        ((x,), {"out": normal(4, 32)}, r"output 0 is bfloat16\[4, 32\]"),
        ((x,), {"workspace": normal(8)}, "workspace has 16 bytes, expected 512"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            program(*arguments, **keywords)


def test_constants_are_borrowed_stored_or_left_out(tmp_path):
    x, weight, other = normal(4, 64), normal(128)[::2], normal(128)[::2]
    program = record(lambda x: rms_norm(x, weight), x, constants=[weight])
    program.save(tmp_path / "whole.okp")
    program.save(tmp_path / "bare.okp", constants=False)
    stored = program(x)
    weight.neg_()
    assert_same_bits(program(x), rms_norm(x, weight))
    assert_same_bits(Program.load(tmp_path / "whole.okp")(x), stored)
    bare = Program.load(tmp_path / "bare.okp")
    assert_same_bits(bare.with_constants([other])(x), rms_norm(x, other))
    with pytest.raises(ArgumentError, match="constant 0 has no values"):
        bare(x)
    with pytest.raises(ArgumentError, match=r"constant 0 is bfloat16\[32\]"):
        bare.with_constants([normal(32)])


def test_a_damaged_or_newer_file_is_refused(tmp_path):
    path = tmp_path / "norm.okp"
    record(rms_norm, normal(4, 64)).save(path)
    whole = path.read_bytes()
    for content, message in [
        (whole[:-1], "truncated"),
        (whole.replace(b"program 2", b"program 9", 1), "newer opkiln"),
    ]:
        path.write_bytes(content)
        with pytest.raises(opkiln.Error, match=message):
            Program.load(path)


def test_an_export_replaces_only_its_own_files(tmp_path):
    program = record(rms_norm, fake((1, 256), "float16"), target="sm_90")
    (tmp_path / "notes.txt").write_text("mine")
    program.export(tmp_path)
    program.export(tmp_path)
    names = ["notes.txt", "program.c", "program.h", "program_data.c"]
    assert sorted(path.name for path in tmp_path.iterdir()) == names
    assert (tmp_path / "program.c").read_text() == program.host_source
    (tmp_path / "program.c").write_text(program.host_source + "/* Edited. */")
    with pytest.raises(opkiln.Error, match=r"program\.c exists"):
        program.export(tmp_path)
    assert (tmp_path / "program.c").read_text().endswith("/* Edited. */")
    with pytest.raises(ArgumentError, match="expected a C identifier"):
        program.export(tmp_path, "../x")


def test_fakes_have_the_views_that_tensors_have():
    real, pretend = torch.empty(4, 6, 8), fake((4, 6, 8), "float32")
    for view in [
        lambda x: x[1:, ..., 2::3],
        lambda x: x[-1].T,
        lambda x: x[:, :4].view(2, 2, -1),
        lambda x: x.transpose(0, 1).reshape(3, 2, 4, 8),
        lambda x: x.split([1, 7], -1)[1].permute(2, 0, 1),
    ]:
        assert (view(pretend).shape, view(pretend).strides) == (
            view(real).shape,
            view(real).stride(),
        )
    assert pretend[..., 1:].align == 4
    with pytest.raises(ArgumentError, match="has no view"):
        pretend[:, :4].view(-1)


@pytest.mark.parametrize("verb", ["check", "autotune"])
def test_the_harness_is_no_part_of_a_program(verb, tmp_path, monkeypatch):
    monkeypatch.setenv("OPKILN_CACHE_DIR", str(tmp_path))

    def examined(x):
        getattr(rms_norm, verb)(x)
        return rms_norm(x)

    x = normal(3, 40)
    program = record(examined, x)
    assert program.calls == ["rms_norm"]
    assert_same_bits(program(x), rms_norm(x))


def test_a_program_runs_inside_compiled_code():
    x = normal(3, 40)
    program = record(lambda x: rms_norm(x)[1:], x)
    compiled = torch.compile(lambda x: program(x * 2) + 1, backend="eager")
    assert_same_bits(compiled(x), rms_norm(x * 2)[1:] + 1)
