"""Inputs and assertions for the tests of every op family."""

import json
import math
import os
import re
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import opkiln
import torch

COMMAND = Path(opkiln._core.__file__).parent / "bin" / "opkiln"

# Tests define ops of their own, which opkiln.ops() then lists too.
BUILT_IN_OPS = {name: getattr(opkiln, name) for name in opkiln._ops.__all__}

# The relative error allowed to a result of each dtype. float32 sums get more than one rounding.
RELATIVE_STEP = {torch.bfloat16: 1 / 128, torch.float16: 1 / 1024, torch.float32: 1 / 16384}


def normal(*shape, dtype=torch.bfloat16, mean=0.0, deviation=1.0):
    return torch.empty(shape).normal_(mean, deviation).to(dtype)


def relaid(tensor, *, order=None, gaps=None, offset=0, padding=math.nan):
    """The same values in fresh memory, with `padding` in between.

    `order` lists the axes from outermost to innermost in memory, `gaps[axis]` adds elements to an
    axis's stride, and `offset` elements come before the first.
    """
    strides, reach = [0] * tensor.ndim, 1
    for axis in reversed(order or range(tensor.ndim)):
        strides[axis] = reach + (gaps[axis] if gaps else 0)
        reach = strides[axis] * max(tensor.shape[axis], 1)
    memory = tensor.new_full((offset + reach,), padding)
    return memory.as_strided(tensor.shape, strides, offset).copy_(tensor)


def as_tuple(results):
    if results is None:
        return ()
    return results if isinstance(results, tuple) else (results,)


def assert_near(results, answers, slack=0.25):
    """Compares with float64 answers, by the tolerance rule that all ops share.

    An element may be off by one step of its own size plus `slack` steps of its row's root mean
    square, which covers cancellation. NaN and infinities must match.
    """
    for result, answer in zip(as_tuple(results), as_tuple(answers), strict=True):
        assert result.shape == answer.shape
        size = answer.nan_to_num(0.0, 0.0, 0.0).abs()
        # A row of under 16 elements says little, so the whole tensor stands in for it.
        power = (
            size.square().mean(-1, keepdim=True) if size.size(-1) >= 16 else size.square().mean()
        )
        least_normal = torch.finfo(result.dtype).tiny
        bound = RELATIVE_STEP[result.dtype] * (size + slack * power.sqrt() + least_normal)
        value = result.double()
        right = ((value - answer).abs() <= bound) | (value == answer)
        right |= value.isnan() & answer.isnan()
        if not right.all():
            first = tuple((~right).nonzero()[0].tolist())
            raise AssertionError(
                f"{int((~right).sum())} of {right.numel()} elements are off; at {first} is "
                f"{value[first].item()}, expected {answer[first].item()} ± {bound[first]:.2g}"
            )


def assert_same_bits(results, others, note=""):
    for result, other in zip(as_tuple(results), as_tuple(others), strict=True):
        assert (result.dtype, result.shape) == (other.dtype, other.shape), note
        bits = getattr(torch, f"int{8 * result.element_size()}")
        differing = int((result.view(bits) != other.view(bits)).sum())
        assert differing == 0, note


def chosen_kernels(op, *args, every, **kwargs):
    """The kernels that support a call, compiled side by side to keep the suite short.

    Unless `every` or the variable TEST_EVERY_KERNEL asks for all, only the best of those whose
    names agree up to the first digit is kept. They share their code, and each costs a compile.
    """
    kernels = op.kernels(*args, **kwargs)
    assert kernels
    if not (every or os.environ.get("TEST_EVERY_KERNEL")):
        best = {re.split(r"\d", each.metadata.name)[0]: each for each in reversed(kernels)}
        kernels = [kernel for kernel in kernels if kernel in best.values()]
    on_gpu = [kernel for kernel in kernels if kernel.metadata.targets != "cpu"]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda kernel: kernel.compile(*args, **kwargs), on_gpu))
    return kernels


def compiled_kernels(op, *args, **kwargs):
    return chosen_kernels(op, *args, every=True, **kwargs)


def each_result(op, *args, every=True, **kwargs):
    """What each of `chosen_kernels` leaves in an output and a workspace that start as NaN."""
    for kernel in chosen_kernels(op, *args, every=every, **kwargs):
        plan = op.plan(*args, **kwargs, kernel=kernel)
        fake = op.infer(*args, **kwargs)
        out = torch.full(fake.shape, math.nan, dtype=getattr(torch, fake.dtype))
        workspace = torch.full((plan.workspace_size,), 0xFF, dtype=torch.uint8)
        plan.initialize_workspace(workspace)
        print(kernel.metadata.name)  # Shown if an assertion fails.
        yield plan(*args, **kwargs, out=out, workspace=workspace)


def assert_every_kernel_passes(op, *args, **kwargs):
    compiled_kernels(op, *args, **kwargs)
    reports = op.check_all(*args, **kwargs)
    assert reports
    assert {report.kernel: report.failure for report in reports if not report.passed} == {}


def assert_waits_for_producer(consume, *shape):
    """Fails if `consume(x)` reads x early, in a graph where PDL lets it start before x is written.

    x is the end of one very long row, which a single block takes a long time to reach. It is NaN
    until then.
    """
    long_row = normal(2**20)
    written = opkiln.rms_norm(long_row)
    x = written[len(written) - math.prod(shape) :].reshape(shape)
    undisturbed = consume(x)
    graph = torch.cuda.CUDAGraph()
    with opkiln.options(pdl=True), torch.cuda.graph(graph):
        written.fill_(math.nan)
        opkiln.rms_norm(long_row, out=written)
        replayed = consume(x)
    for replay in range(5):
        graph.replay()
        assert_same_bits(replayed, undisturbed, f"replay {replay}")


def with_variables(environment):
    return os.environ | {name: str(value) for name, value in environment.items()}


def run_python(script, **environment):
    """What a script prints in a new interpreter. Importing PyTorch there would cost seconds."""
    finished = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)],
        env=with_variables(environment),
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert finished.returncode == 0, finished.stderr
    return finished.stdout.strip()


def command(*words, status=0, **environment):
    """Runs `opkiln`, which must exit with this status."""
    finished = subprocess.run(
        [COMMAND, *map(str, words)], env=with_variables(environment), capture_output=True, text=True
    )
    assert finished.returncode == status, finished.stdout + finished.stderr
    return finished


def command_json(*words, **options):
    return json.loads(command(*words, "--json", **options).stdout)
