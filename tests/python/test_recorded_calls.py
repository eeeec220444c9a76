"""OPKILN_RECORD, and the commands that take a file of calls."""

import json
import math
import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import opkiln
import pytest
import torch
from support import BUILT_IN_OPS, normal, run_python
from workloads import small_inputs

PROGRAM = Path(opkiln.__file__).parent / "bin" / "opkiln"


def tensor(*shape, dtype="bfloat16", **layout):
    return {"dtype": dtype, "shape": list(shape), **layout}


def call(rows=4, op="rms_norm", **keys):
    return {"version": 1, "op": op, "arguments": {"x": tensor(rows, 64)}} | keys


def compact(record):
    return json.dumps(record, separators=(",", ":"))


def write(path, *records):
    path.write_text("".join(compact(record) + "\n" for record in records))
    return path


def read(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8-sig").splitlines()]


def command(*words, status=0):
    """The JSON report of a command that ends with `status`."""
    finished = subprocess.run(
        [PROGRAM, *map(str, words), "--json"], capture_output=True, text=True, timeout=120
    )
    assert finished.returncode == status, finished.stdout + finished.stderr
    return json.loads(finished.stdout)


def problems_in(*words):
    return [case["problem"] for case in command("explain", *words, "--target", "sm_90")["cases"]]


def refusal(*words):
    return command("explain", *words, "--target", "cpu", status=2)["error"]


@pytest.fixture
def recording(tmp_path, monkeypatch):
    path = tmp_path / "calls.jsonl"
    monkeypatch.setenv("OPKILN_RECORD", str(path))
    return path


def test_a_call_is_recorded_once_whatever_its_numbers(recording):
    x, weight = normal(3, 1208), normal(1208)
    opkiln.rms_norm(x, weight, eps=0.25)
    opkiln.rms_norm.plan(x, weight, eps=0.5)
    opkiln.rms_norm.plan(x, weight, up_to=True)
    arguments = {"x": tensor(3, 1208), "weight": tensor(1208), "eps": 0.25}
    assert read(recording) == [call(arguments=arguments)]


def test_unusual_layouts_and_operands_are_recorded(recording):
    a, out = normal(4, 33)[:, 1:], normal(4, 16)[:, :8]
    operands = {"scale": -math.inf, "bias": normal(8), "other": math.nan}
    epilogue = "acc * scale + bias + other"
    opkiln.matmul(a, normal(32, 8), epilogue=epilogue, operands=operands, out=out)
    [line] = read(recording)
    assert line["arguments"]["a"] == tensor(4, 32, strides=[33, 1], alignment=2)
    assert line["outputs"] == [tensor(4, 8, strides=[16, 1])]
    assert [(operand["name"], operand["value"]) for operand in line["operands"]] == [
        ("scale", "-inf"),
        ("bias", tensor(8)),
        ("other", "nan"),
    ]
    [problem] = problems_in(recording)
    assert "a=bfloat16[4, 32] with strides [33, 1] aligned to 2 bytes" in problem
    assert "scale=-inf, bias=bfloat16[8], other=nan) -> bfloat16[4, 8] with strides" in problem


def test_the_stride_of_a_single_row_makes_no_new_call(recording):
    opkiln.rms_norm.plan(normal(1, 256)[:, :128:2])
    opkiln.rms_norm.plan(normal(1, 512)[:, :128:2])
    assert len(read(recording)) == 1


def test_every_op_is_recorded_and_checks_from_the_file(recording, device):
    for op in BUILT_IN_OPS.values():
        op.plan(**small_inputs(op, device))
    report = command("check", recording, "--device", "cpu")
    assert [case["op"] for case in report["cases"]] == list(BUILT_IN_OPS)
    assert all(case["passed"] for case in report["cases"])
    assert len(problems_in(recording)) == len(BUILT_IN_OPS)


def test_only_the_options_that_reach_a_call_are_recorded(recording, device):
    x, general = normal(4, 64), f"{device.type}_general"
    with opkiln.options(kernels={"matmul": general}, batch_invariant=True, pdl=False):
        opkiln.rms_norm.plan(x)
        opkiln.linear.plan(x, x)
    opkiln.rms_norm.plan(x, kernel=general)
    assert [line["options"] for line in read(recording)] == [
        {"batch_invariant": True},
        {"kernels": {"matmul": general}, "batch_invariant": True},
        {"kernels": {"rms_norm": general}},
    ]


def test_the_harness_records_nothing(recording):
    opkiln.rms_norm.check(normal(4, 64))
    opkiln.rms_norm.profile(normal(4, 64))
    assert not recording.exists()


def test_processes_and_threads_share_a_file(tmp_path):
    script = """
        from concurrent.futures import ThreadPoolExecutor
        import opkiln
        def plan(rows):
            opkiln.rms_norm.plan(opkiln.fake((rows, 64), "bfloat16"), target="cpu")
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(plan, 2 * list(range(1, 301))))
    """
    path = tmp_path / "calls.jsonl"
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda _: run_python(script, OPKILN_RECORD=path), range(6)))
    assert sorted(path.read_text().splitlines()) == sorted(compact(call(n)) for n in range(1, 301))


@pytest.mark.parametrize(
    "saved",
    [
        compact(call(1)),
        "\ufeff" + json.dumps(dict(reversed(call(1).items()))) + "\r\n",
        compact(call(1)) + "\n" + compact(call(7))[:50],
    ],
    ids=["no final newline", "edited", "killed writer"],
)
def test_recording_continues_a_file(recording, saved):
    recording.write_bytes(saved.encode())
    for rows in (1, 2, 3):
        opkiln.rms_norm.plan(normal(rows, 64))
    assert read(recording) == [call(1), call(2), call(3)]


@pytest.mark.parametrize(
    "held", [b"to do", b'{"hidden_size": 64}\n', b"opkiln bundle 1 9 f\n\xa1\0"]
)
def test_recording_leaves_another_kind_of_file_alone(recording, held):
    recording.write_bytes(held)
    with pytest.raises(RuntimeError, match="it holds something other than recorded calls"):
        opkiln.rms_norm.plan(normal(4, 64))
    assert recording.read_bytes() == held


def test_recording_stops_at_the_most_calls_that_a_file_may_hold(recording, capfd):
    line = compact(call("ROWS")).replace('"ROWS"', "%d") + "\n"
    recording.write_text("".join(line % rows for rows in range(4, 100_003)))
    for rows in (1, 2, 3):
        opkiln.rms_norm.plan(normal(rows, 64))
    assert recording.read_text().endswith(line % 100_002 + line % 1)
    assert capfd.readouterr().err.count("at its limit of 100000 calls") == 1


def test_an_unwritable_file_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setenv("OPKILN_RECORD", str(tmp_path / "missing" / "calls.jsonl"))
    with pytest.raises(RuntimeError, match=r"missing/calls\.jsonl, which OPKILN_RECORD names: No"):
        opkiln.rms_norm.plan(normal(4, 64))


def test_a_full_disk_leaves_no_part_of_a_line(tmp_path):
    script = """
        import resource, opkiln
        resource.setrlimit(resource.RLIMIT_FSIZE, (120, 120))
        for rows in (1, 2):
            opkiln.rms_norm.plan(opkiln.fake((rows, 64), "bfloat16"), target="cpu")
    """
    path = tmp_path / "calls.jsonl"
    finished = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)],
        env=os.environ | {"OPKILN_RECORD": str(path)},
        capture_output=True,
        text=True,
    )
    assert "OPKILN_RECORD names: File too large" in finished.stderr
    assert read(path) == [call(1)]


@pytest.mark.parametrize(
    "form",
    ["{0}\r\n{1}\r\n", "\ufeff{0}\n\ufeff{1}\n", "\n \t\n{0}\n\r\n  {1}", "{0}\n{1}\n{0}\n"],
    ids=["CRLF", "byte-order marks", "blank lines", "repeats"],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, form):
    saved = tmp_path / "saved.jsonl"
    saved.write_bytes(form.format(compact(call(1)), json.dumps(call(2))).encode())
    assert problems_in(saved) == problems_in(write(tmp_path / "plain.jsonl", call(1), call(2)))


BAD_LINES = {
    "from a newer opkiln": compact(call(version=2, definition={})),
    'lacks the key "version"': '{"op":"rms_norm"}',
    '"rms_nrom"': compact(call(op="rms_nrom")),
    'unknown key "device"': compact(call(device="cuda")),
    'no parameter "epsilon"': compact(call(arguments={"x": tensor(4), "epsilon": 1})),
    'arguments.eps is "small"': compact(call(arguments={"x": tensor(4), "eps": "small"})),
    "arguments.x.shape[0] is 4.5": compact(call(4.5)),
    "expected a whole number below 2^63": compact(call(2**63)),
    "negative shape": compact(call(-1)),
    "limit of 2^58 elements": compact(call(2**60)),
    "at most 8 items": compact(call(arguments={"x": tensor(*[1] * 9)})),
    "one stride for each axis": compact(call(arguments={"x": tensor(4, strides=[])})),
    "a power of two": compact(call(arguments={"x": tensor(4, alignment=24)})),
    "weight has 63 elements": compact(call(arguments={"x": tensor(64), "weight": tensor(63)})),
    "expected true or false": compact(call(options={"batch_invariant": 1})),
    "given twice": '{"version":1,"version":1}',
    "cut short": compact(call())[:-1],
    "not valid JSON at column 2": "{'version': 1}",
    "too large": '{"version":1e999}',
    "expected an object": "[1]",
    "zero byte": compact(call()) + "\0",
    "limit of 16 levels": "[" * 100_000,
    "limit of 4096 items": str([0] * 5000),
    "limit of 1048576 bytes": " " * 2**21,
}


@pytest.mark.parametrize("cause", BAD_LINES)
def test_a_bad_line_is_named_by_number(tmp_path, cause):
    path = tmp_path / "calls.jsonl"
    path.write_text(f"{compact(call())}\r\n\n{BAD_LINES[cause]}\n")
    message = refusal(path)
    assert message.startswith(f"{path}, line 3: ")
    assert cause in message


def test_a_file_that_holds_no_calls_is_refused(tmp_path):
    path = write(tmp_path / "calls.jsonl")
    assert "holds no calls" in refusal(path)
    path.write_text(compact(call()), encoding="utf-16")
    assert "UTF-16" in refusal(path)
    assert "No such file" in command("bench", tmp_path / "missing.jsonl", status=1)["error"]


def test_options_that_a_file_cannot_honour_are_refused(tmp_path):
    path = write(tmp_path / "calls.jsonl", call())
    assert "expected another file" in refusal(path, "rows=8")
    assert "--workload" in refusal(path, "--workload", "wide")
    assert "--definition needs" in refusal(path, "--definition", path)
    assert "--trace needs" in command("bench", path, "--trace", tmp_path / "t", status=2)["error"]


def test_commands_honour_an_override_on_its_own_back_end(tmp_path):
    overrides = [{"kernels": {"rms_norm": f"{name}_general"}} for name in ("cpu", "cuda")]
    path = write(tmp_path / "calls.jsonl", *(call(options=options) for options in overrides))
    for target, general in [("cpu", [True, False]), ("sm_90", [False, True])]:
        cases = command("explain", path, "--target", target)["cases"]
        assert [case["kernel"].endswith("_general") for case in cases] == general
    timings = command("bench", path, "--device", "cpu")["timings"]
    assert [row["workload"] for row in timings] == ["calls.jsonl:1", "calls.jsonl:2"]
    assert [row["kernel"] == "cpu_general" for row in timings] == [True, False]
    assert timings[0]["axes"] == {"rows": 4, "n": 64}
    cases = command("check", path, "--device", "cpu")["cases"]
    assert cases[0]["kernels"] == 1 < cases[1]["kernels"]


def test_an_override_that_names_no_kernel_is_placed(tmp_path):
    path = write(tmp_path / "calls.jsonl", call(), call(options={"kernels": {"rms_norm": "gone"}}))
    message = command("bench", path, "--device", "cpu", status=2)["error"]
    assert message.startswith('calls.jsonl:2: [rms_norm] there is no kernel "gone"')


def test_explain_honours_batch_invariance(tmp_path):
    linear = call(op="linear", arguments={"x": tensor(1, 4096), "weight": tensor(4096, 4096)})
    path = write(tmp_path / "calls.jsonl", linear, linear | {"options": {"batch_invariant": True}})
    free, invariant = command("explain", path, "--target", "sm_90")["cases"]
    assert 0 < invariant["supported"] < free["supported"]


def definition(name, op_type, inputs, output, **keys):
    def port(axes):
        return {"shape": axes and list(axes), "dtype": "float16"}

    axes = {"M": {"type": "var"}, "N": {"type": "const", "value": 32}}
    return {
        "name": name,
        "op_type": op_type,
        "axes": axes | {"K": {"type": "const", "value": 64}},
        "inputs": {name: port(axes) for name, axes in inputs.items()},
        "outputs": {"output": port(output)},
    } | keys


NORM = definition("norm", "rmsnorm", {"hidden": "MK", "w": "K"}, "MK", reference="EPS = 1e-5\n")
FUSED = definition("fused", "rmsnorm", {"hidden": "MK", "residual": "MK", "w": "K"}, "MK")
GEMM = definition("gemm", "gemm", {"A": "MK", "B": "NK"}, "MN")


def workload(of, uuid="a", **axes):
    inputs = {name: {"type": "random"} for name in of["inputs"]}
    return {
        "definition": of["name"],
        "solution": None,
        "workload": {"uuid": uuid, "axes": axes, "inputs": inputs},
        "evaluation": None,
    }


def workload_file(folder, of, *records):
    (folder / f"{of['name']}.json").write_text(json.dumps(of, indent=2), encoding="utf-8-sig")
    return write(folder / "workloads.jsonl", *(records or [workload(of, M=7)]))


@pytest.mark.parametrize(
    ("of", "problem"),
    [
        (NORM, "rms_norm(x=float16[7, 64], weight=float16[64], eps=1e-05,"),
        (FUSED, "add_rms_norm(x=float16[7, 64], residual=float16[7, 64], weight=float16[64],"),
        (GEMM, "linear(x=float16[7, 64], weight=float16[32, 64],"),
        (
            definition("plain", "gemm", {"A": "MK", "B": "KN"}, "MN"),
            "matmul(a=float16[7, 64], b=float16[64, 32],",
        ),
    ],
    ids=["rmsnorm", "fused add", "gemm", "untransposed gemm"],
)
def test_a_workload_becomes_a_call(tmp_path, of, problem):
    [found] = problems_in(workload_file(tmp_path, of))
    assert found.startswith(problem)


def test_a_definition_may_be_named_or_lie_in_the_data_set(tmp_path):
    for folder in ("workloads", "definitions"):
        (tmp_path / folder / "gemm").mkdir(parents=True)
    path = write(tmp_path / "workloads/gemm/gemm.jsonl", workload(GEMM, M=7))
    assert "name it with --definition" in refusal(path)
    other = write(tmp_path / "other.json", NORM)
    assert 'is named "norm", but the workload is for "gemm"' in refusal(path, "--definition", other)
    named = problems_in(path, "--definition", write(other, GEMM))
    write(tmp_path / "definitions/gemm/gemm.json", GEMM)
    assert problems_in(path) == named


@pytest.mark.parametrize(
    ("of", "axes", "cause"),
    [
        (GEMM | {"op_type": "gqa_paged"}, {"M": 1}, 'op type is "gqa_paged"'),
        (definition("q", "rmsnorm", {"x": "MK", "scale": None}, "MK"), {"M": 1}, 'input "scale"'),
        (definition("t", "gemm", {"A": "MK", "B": "NK"}, "NM"), {"M": 1}, "but linear gives"),
        (GEMM, {}, 'lacks the key "M"'),
        (GEMM, {"M": -1}, "is -1, expected a whole number"),
        (GEMM, {"M": 1, "N": 8}, "fixes it at 32"),
        (GEMM | {"description": " " * 2**20}, {"M": 1}, "limit of 1048576 bytes"),
        (GEMM | {"tags": [0] * 4096}, {"M": 1}, "limit of 4096 items"),
        (GEMM, {"M": json.loads("[" * 16 + "]" * 16)}, "limit of 16 levels"),
    ],
)
def test_a_workload_that_cannot_run_is_refused(tmp_path, of, axes, cause):
    path = workload_file(tmp_path, of, workload(of, **axes))
    message = refusal(path)
    assert message.startswith(f"{path}, line 1: ")
    assert cause in message


def test_bench_writes_a_trace_record_for_each_workload(tmp_path):
    records = [workload(NORM, "a", M=7), workload(NORM, "b", M=7), workload(NORM, "c", M=2)]
    path, trace = workload_file(tmp_path, NORM, *records), tmp_path / "trace.jsonl"
    report = command("bench", path, "--device", "cpu", "--trace", trace)
    first, second = (row["microseconds"] / 1000 for row in report["timings"])
    for written, record, latency in zip(read(trace), records, [first, first, second], strict=True):
        evaluation = written["evaluation"]
        assert written == record | {"solution": "opkiln", "evaluation": evaluation}
        assert evaluation["status"] == "PASSED"
        assert evaluation["environment"]["hardware"] == report["device_name"]
        assert evaluation["performance"] == {"latency_ms": pytest.approx(latency)}
        step = torch.finfo(torch.float16).eps
        assert 0 < evaluation["correctness"]["max_absolute_error"] < 16 * step
        assert evaluation["correctness"]["max_relative_error"] > 0
    assert problems_in(trace) == problems_in(path)
    assert "uses that file" in command("bench", path, "--trace", path, status=2)["error"]
    assert read(path) == records
