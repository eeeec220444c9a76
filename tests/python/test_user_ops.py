"""Ops and kernels that a program defines. Only the last few tests need a GPU."""

import inspect
import json
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import opkiln
import pytest
import torch
from opkiln import ArgumentError, fake
from support import assert_near, command, command_json, normal, relaid, run_python

SCALE = """TILE_DEVICE void kernel(const Arguments& p) {
  const int row = blockIdx.x;
  for (int i = threadIdx.x; i < n; i += blockDim.x) {
    p.y.set(p.x.get(row, i) * p.by + (has_bias ? p.bias.get(i) : 0.0F), row, i);
  }
}
"""
NORM = """TILE_DEVICE void kernel(const Arguments& p) {
  const int row = blockIdx.x;
  float sum = 0;
  for (int i = 0; i < n; ++i) sum += p.x.get(row, i) * p.x.get(row, i);
  for (int i = threadIdx.x; i < n; i += blockDim.x) {
    const float weight = has_weight ? p.weight.get(i) + p.weight_offset : 1.0F;
    p.y.set(p.x.get(row, i) / sqrtf(sum / n + p.eps) * weight, row, i);
  }
}
"""
EMPTY = "TILE_DEVICE void kernel(const Arguments& p) {}"
X = fake((6, 40), "float16")


@pytest.fixture
def name(request):
    """An op's name that no other test has."""
    return request.node.name[:60].rstrip("_")


def scale(name, **changes):
    definition = {
        "static": ["n"],
        "source": SCALE,
        "constants": {"warps": [2, 4]},
        "threads": "32 * warps",
        "grid": "rows",
        "reference": lambda x, bias, by: x * by + (0 if bias is None else bias),
    }
    signature = "(x: float[rows..., n], bias: float[n]?, by: number = 2) -> (y: x[rows..., n])"
    return opkiln.define(name + signature, **definition | changes)


def compiled(op, *args, target="sm_90", **kwargs):
    return op.kernels(*args, target=target, **kwargs)[0].compile(*args, target=target, **kwargs)


def test_an_op_has_a_signature_validation_and_the_harness(name):
    op = scale(name, doc="Scales.", flops="2 * rows * n", workloads={"small": {"rows": 3, "n": 8}})
    assert list(inspect.signature(op).parameters)[:4] == ["x", "bias", "by", "out"]
    assert op.__doc__.startswith("Scales.")
    assert (op.dynamic_axes, op.roofline(X).flops) == (("rows",), 480)
    assert op.inputs("small", device="cpu")["bias"].shape == (8,)
    assert pickle.loads(pickle.dumps(op)) is op
    with pytest.raises(ArgumentError, match="bias has 7 elements along n, expected 40"):
        op.infer(X, fake((7,), "float32"))
    x, bias = relaid(normal(2, 3, 40), gaps=[8, 8, 1]).cpu(), normal(40).cpu()
    assert_near(op(x, bias, by=0.5), x.double() * 0.5 + bias.double())
    assert op(x[:0]).shape == (0, 3, 40)
    assert op.check(X, target="cpu").passed
    assert op.profile(X, target="cpu").microseconds > 0


@pytest.mark.parametrize(
    ("signature", "message"),
    [
        ("f(x: flaot[n]) -> y: x[n]", 'column 6, found "flaot", expected a dtype'),
        ("f(x: float[n]) -> y: x[m]", "y has the axis m, which no required tensor has"),
        ("f(x: float[n]) -> y: half[n]", "column 22.*one dtype"),
        ("f(x: float[n])", "expected a result, since no tensor is mut"),
        ("f(class: float[n]) -> y: float32[n]", "column 3.*keyword"),
        ("f(x: float[x]) -> y: x[x]", "column 12.*already names"),
        ("f(x: float[a..., b...]) -> y: x[]", "only one axis"),
        ("f(x: float[n]?, z: float[n]) -> y: z[n]", '"z" is required'),
        ("f(x: float[n], k: integer = 1.5) -> y: x[n]", "whole number"),
        ("f(x: float[a, b, c, d, e, f, g, h, i]) -> y: x[a]", "limit of 8 axes"),
        ("f(x: float[n], out: x[n]) -> y: x[n]", 'named "out"'),
        ("softmax(x: float[n]) -> y: x[n]", "is a built-in op"),
    ],
)
def test_a_bad_signature_is_refused(signature, message):
    with pytest.raises(ArgumentError, match=message):
        opkiln.define(signature)
    assert "f" not in opkiln.ops()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"threads": "rows"}, "threads is compiled in, so it cannot use rows"),
        ({"grid": "ceil(rowz)"}, 'grid: at column 6, unknown name "rowz"'),
        ({"grid": (1, 2, 3, 4)}, "4 results, expected at most 3"),
        ({"constants": {"warps": "a", "a": "warps"}}, "circle"),
        ({"constants": {"warps": 1, "n": 1}}, "named n, which is taken"),
        ({"constants": {"warps": 1, "a; int b": 1}}, "is not a name"),
        ({"constants": {"warps": range(20), "a": range(20)}}, "256 combinations"),
        ({"tiles": {"x": "n"}}, "other than the last"),
        ({"treads": 32}, 'unknown key "treads"'),
        ({"source": "scale.cuh"}, "pass a pathlib.Path"),
        ({"source": "//" + "x" * 600_000}, "past the limit"),
    ],
)
def test_a_bad_kernel_is_refused_and_the_op_is_kept(change, message):
    op = scale("kept")
    with pytest.raises(ArgumentError, match=message):
        scale("kept", **change)
    assert opkiln.ops()["kept"] is op


def test_rules_see_the_call_and_the_target(name):
    constants = {"warps": ["stages", "n / 16"], "stages": "where(architecture == 90, 4, 3)"}
    op = scale(name, constants=constants, requires="n <= 64", workspace="rows * sm_count")
    usual, fractional = op.kernels(X, target="sm_90")
    assert "TILE_THREADS 128" in usual.compile(X, target="sm_90").module_source
    assert "TILE_THREADS 96" in usual.compile(X, target="sm_80").module_source
    assert usual.workspace_size(X, target="sm_90") == 6 * 132
    assert "requires n <= 64" in usual.supports(fake((6, 72), "float16"), target="sm_90").error
    gapped = fake((2, 3, 40), "float16", strides=(400, 40, 1))
    assert "merge" in usual.supports(gapped, target="sm_90").error
    with pytest.raises(ArgumentError, match=r'warps is "n / 16", which gives 2\.5, expected'):
        fractional.compile(X, target="sm_90")


def test_derived_axes_integers_and_mutation(name):
    def reference(x, slots, counts, step, halve):
        assert (x.dtype, slots.dtype) == (torch.float64, torch.int64)
        counts[slots] += step
        left, right = x.chunk(2, -1)
        return left * right / (2 if halve else 1), slots.sum()

    op = opkiln.define(
        name
        + "(x: half|float32[t, n], slots: index[t], mut counts: int32[s, w], step: integer = -3,"
        " *, halve: flag = false) -> (y: x[t, half], total: int64[])",
        derived={"half": "n / 2"},
        reference=reference,
    )
    with torch.device("cpu"):
        x, slots, counts = normal(2, 8), torch.tensor([3, 1]), torch.ones(4, 2, dtype=torch.int32)
    assert op.check(x, slots, counts).passed
    y, total = op(x, slots, counts, halve=True)
    assert_near(y, x[:, :4].double() * x[:, 4:].double() / 2)
    assert (total.item(), counts[:, 0].tolist()) == (4, [1, -2, 1, -2])
    with pytest.raises(ArgumentError, match=r"axis half .* gives 3\.5"):
        op.infer(x[:, :7], slots, counts)


def test_the_reference_runs_once_for_a_check_and_its_errors_come_through(name):
    calls = []
    op = scale(name, reference=lambda x, bias, by: calls.append(x.shape) or x * by)
    assert op.check(X, target="cpu").passed
    assert len(calls) == 2  # As the judge, and as the CPU's kernel.
    x = normal(3, 8).cpu()
    with ThreadPoolExecutor(4) as pool:
        assert all(torch.equal(y, x * 2) for y in pool.map(op, [x] * 8))
    with pytest.raises(ZeroDivisionError):
        scale(name, reference=lambda **_: 1 / 0).check(X, target="cpu")
    with pytest.raises(ArgumentError, match=r"gave y the shape \[8\], expected \[3, 8\]"):
        scale(name, reference=lambda x, **_: x[0])(x)
    with pytest.raises(opkiln.Error, match="reference is not at hand"):
        scale(name, reference=None)(x)


def test_a_reference_gets_numpy_arrays_without_pytorch():
    script = """
        import sys
        sys.modules["torch"] = None
        import numpy, opkiln
        def reference(x, seen):
            seen += 1
            return numpy.cumsum(x, axis=-1)
        op = opkiln.define("sums(x: float32[n], mut seen: int32[]) -> y: x[n]", reference=reference)
        seen = numpy.zeros((), "int32")
        print(op(numpy.ones(3, "float32"), seen), seen)
    """
    assert run_python(script) == "[1. 2. 3.] 1"


def test_a_source_reads_the_same_however_it_was_saved(name, tmp_path):
    ops = []
    for folder, encoding, newline in [
        ("a", "utf-8", "\n"),
        ("b", "utf-8-sig", "\r\n"),
        ("c", "utf-16", "\r\n"),
    ]:
        path = tmp_path / folder / "my scale.cuh"
        path.parent.mkdir()
        path.write_text("// x²\n" + SCALE.replace("p.by", "p.bye"), encoding, newline=newline)
        ops.append(scale(name, source=path))
    assert ops[0] is ops[1] is ops[2]
    with pytest.raises(opkiln.Error, match=r'\nmy scale\.cuh\(5\): error.*"bye"'):
        compiled(ops[0], X)
    with pytest.raises(opkiln.Error, match=r"cannot read .*absent"):
        scale(name, source=tmp_path / "absent.cuh")


def test_a_changed_definition_takes_the_name_and_old_plans_still_run(name):
    import opkiln.torch

    x = normal(3, 8).cpu()
    old = scale(name)
    plan = old.plan(x)
    assert torch.equal(getattr(torch.ops.opkiln, name)(x, None, 3.0), x * 3)
    new = opkiln.define(
        name + "(x: float[m, n]) -> (y: x[n, m])", reference=lambda x: x.T, static="n"
    )
    assert new is not old
    assert opkiln.ops()[name] is new
    assert torch.equal(plan(x), x * 2)
    assert len(old.kernels(x, target="sm_90")) == 2
    assert torch.equal(getattr(torch.ops.opkiln, name)(x), x.T)
    traced = torch.compile(lambda x: new(x) + 1, backend="aot_eager", fullgraph=True)
    assert torch.equal(traced(x), x.T + 1)


def test_a_static_axis_that_varies_warns_once(name):
    op = scale(name, source=EMPTY, constants={"warps": "1 / 2"})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for n in range(1, 20):
            with pytest.raises(ArgumentError):  # The constant spares the test its compiles.
                compiled(op, fake((2, n), "float16"))
    assert len(caught) == 1
    assert "static axis n has taken 8 values" in str(caught[0].message)


def test_an_added_kernel_is_chosen_unless_it_would_ignore_an_option():
    printed = run_python(
        f"""
        import opkiln
        from opkiln import fake
        x, w = fake((4, 64), "float16"), fake((64,), "float16")
        def add(op, **more):
            op.add_kernel("mine", source={EMPTY!r}, threads=32, grid=1, **more)
        def runs(op, *args, **kwargs):
            first = op.kernels(*args, target="sm_90", **kwargs)[0]
            if first.metadata.name == "mine":
                first.compile(*args, target="sm_90", **kwargs)
            print(int(first.metadata.name == "mine"), end="")

        add(opkiln.rms_norm)
        runs(opkiln.rms_norm, x, eps=0.1), runs(opkiln.rms_norm, x, w)
        add(opkiln.rms_norm, handles=["weight"])
        runs(opkiln.rms_norm, x, w)
        add(opkiln.rms_norm, preferred=False)
        runs(opkiln.rms_norm, x)
        add(opkiln.softmax)
        runs(opkiln.softmax, x), runs(opkiln.softmax, x, log=True)
        add(opkiln.elementwise, handles=["expression=x * y", "operands"])
        both = {{"x": x, "y": x}}
        runs(opkiln.elementwise, "x * y", both), runs(opkiln.elementwise, "x + y", both)
        try:
            opkiln.softmax.add_kernel(opkiln.softmax.kernels(x, target="sm_90")[1].metadata.name,
                                      source="()", threads=32, grid=1)
        except opkiln.ArgumentError as error:
            print("", "already" in str(error))
        """
    )
    assert printed == "10101010 True"


def test_recorded_calls_carry_their_definitions_into_a_bundle(tmp_path):
    calls, bundle, source = tmp_path / "calls.jsonl", tmp_path / "a.bundle", tmp_path / "s.cuh"
    source.write_text(EMPTY)
    define = f"""
        import opkiln, pathlib
        source = pathlib.Path({str(source)!r})
        op = opkiln.define("twice(x: float[m, n], by: number = 2) -> y: x[m, n]", static="n",
                           source=source, threads=THREADS, grid="m", reference=lambda x, by: x * by)
        opkiln.rms_norm.add_kernel("mine", source=source, threads=64, grid="rows")
        x = opkiln.fake((4, 64), "float16")
    """
    record = """
        for by in (2, 3):
            op.plan(x, by, target="cpu")
        opkiln.rms_norm.plan(x, target="cpu")
        assert opkiln.ops()["twice"] is op
    """
    for threads in ("32", "32", "64"):
        run_python(define.replace("THREADS", threads) + record, OPKILN_RECORD=calls)
    lines = [json.loads(line) for line in calls.read_text().splitlines()]
    assert [line["op"] for line in lines] == ["twice", "rms_norm", "twice"]
    assert str(tmp_path) not in calls.read_text()

    assert "mine" in command("explain", calls, "--target", "sm_90").stdout
    refused = command("check", calls, "--device", "cpu", status=1)
    assert "reference is not at hand" in refused.stdout + refused.stderr
    command("bundle", calls, "--target", "sm_90", "--tokens", "1:8", "-o", bundle)
    assert command_json("bundle", "--upgrade", bundle)
    use = """
        for each in (op, opkiln.rms_norm):
            print(each.kernels(x, target="sm_90")[0].compile(x, target="sm_90").module_source)
    """
    printed = run_python(
        define.replace("THREADS", "64") + use,
        OPKILN_BUNDLE=bundle,
        CUDA_VISIBLE_DEVICES="",
        OPKILN_NVRTC="/nowhere/libnvrtc.so",
        OPKILN_CACHE_DIR="/dev/null/cache",
    )
    assert "opkiln_rms_norm_mine" in printed


def test_kernels_agree_with_the_reference_on_a_gpu(name, gpu, own_cache):
    source = SCALE + 'static_assert(warps != 3, "three will not do");'
    op = scale(name, source=source, constants={"warps": [2, 3, 4]})
    x, bias = relaid(normal(37, 100), gaps=[3, 0], offset=1), normal(100)
    assert_near(op(x, bias, by=0.5), x.double() * 0.5 + bias.double())
    assert [report.passed for report in op.check_all(x)] == [True, False, True]
    assert op.autotune(x).metadata.name in ("cuda", "cuda_warps4")
    assert not scale(name, source=SCALE.replace("i < n", "i < n - 1")).check(x).passed


def test_a_cooperative_kernel_mutates_and_uses_its_workspace(name, gpu):
    source = """TILE_DEVICE void kernel(const Arguments& p) {
      volatile float* const copy = static_cast<float*>(p.workspace);
      const int i = blockIdx.x * 32 + threadIdx.x;
      if (i < p.n) copy[i] = p.x.get(i);
      tile::sync_grid(p);
      if (i < p.n) p.x.set(float{copy[p.n - 1 - i]}, i);
    }"""
    op = opkiln.define(
        name + "(mut x: float32[n])",
        source=source,
        threads=32,
        grid="ceil(n / 32)",
        workspace="4 * n",
        cooperative=True,
        reference=lambda x: x.copy_(x.flip(0)),
    )
    x = torch.arange(1001.0)
    assert op.check(x).passed
    op(x)
    assert torch.equal(x, torch.arange(1001.0).flip(0))
    with pytest.raises(ArgumentError, match="resident"):
        op(torch.zeros(2**22))


def test_an_added_kernel_passes_the_built_in_check(gpu):
    script = f"""
        from opkiln import fake, rms_norm
        rms_norm.add_kernel("mine", source={NORM!r}, threads=64, grid="rows", handles=["weight"])
        print(rms_norm.check(fake((9, 200), "bfloat16"), fake((200,), "float32")))
    """
    assert run_python(script).startswith("mine: passed")


def test_a_check_on_the_cpu_fails_a_kernel_that_cannot_compile():
    op = opkiln.define(
        "my_unreadable(x: float32[rows, n]) -> (y: x[rows, n])",
        source="no C++ at all",
        threads=128,
        grid="rows",
        reference=lambda x: 2 * x,
    )
    x = opkiln.fake((4, 8), "float32")
    report = op.check(x, target="cpu")
    assert not report.passed
    assert "no C++ at all" in report.failure
    assert not all(op.check_all(x, target="cpu"))


def test_an_op_may_have_32_parameters_and_8_results(name, device):
    inputs = ", ".join(f"x{i}: float32[n]" for i in range(31))
    results = ", ".join(f"y{i}: float32[n]" for i in range(8))
    sets = "".join(
        f"p.y{i}.set(p.x{30 - i}.get(threadIdx.x) * p.by, threadIdx.x);" for i in range(8)
    )
    op = opkiln.define(
        f"{name}({inputs}, by: number = 2) -> ({results})",
        source=f"TILE_DEVICE void kernel(const Arguments& p) {{ {sets} }}",
        threads=32,
        grid=1,
        reference=lambda by, **given: [given[f"x{30 - i}"] * by for i in range(8)],
    )
    given = torch.randn(31, 32, device=device)
    assert torch.equal(torch.stack(op(*given, by=4)), 4 * given.flip(0)[:8])
    assert compiled(op, *[fake((32,), "float32")] * 31).cubin
