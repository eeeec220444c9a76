"""What each release stored opens whole, and gives right results.

Nothing here compares stored code with what this release would compile, so kernels may change.
"""

import json
import os
import re
import shutil
from functools import partial
from pathlib import Path

import opkiln
import pytest
import sample_contents as samples
import torch
from support import assert_near, command, command_json

ROOT = Path(__file__).parents[2]
RELEASES = sorted((Path(__file__).parent / "samples").iterdir())
SEALED = {
    "artifact.oka": opkiln.Artifact.load,
    "bundle.okb": opkiln.load_bundle,
    "program_cpu.okp": opkiln.Program.load,
}


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def stored(request):
    return request.param


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def assert_layer_is_right(program, rows, dtype):
    x, total = samples.inputs(rows, dtype)
    norm, weight = (each.double() for each in samples.weights(dtype))
    normed = torch.rms_norm(x.double(), [128], norm, eps=0.25).to(dtype).double()
    before = total.double().clone()
    y = program(x, total)
    assert_near(y, torch.relu(normed @ weight.T), slack=2)
    assert_near(total, before + y.double() / 2)


def test_an_artifact_keeps_its_code_and_its_report(stored, tmp_path):
    artifact = opkiln.Artifact.load(stored / "artifact.oka")
    assert artifact.target == "sm_90a"
    assert artifact.cubin.startswith(b"\x7fELF")
    assert artifact.cubin in (stored / "artifact.oka").read_bytes()
    assert "constexpr int n = 128" in artifact.module_source
    assert samples.SCALE_SOURCE in artifact.device_source
    assert f"Used {artifact.registers} registers" in artifact.log
    artifact.save(tmp_path / "again.oka")
    again = opkiln.Artifact.load(tmp_path / "again.oka")
    assert (again.key, again.cubin) == (artifact.key, artifact.cubin)


def test_a_bundle_upgrades_with_its_calls_and_tuning(stored, tmp_path):
    def calls(listing):
        return sorted((json.loads(row["call"]) for row in listing["calls"]), key=json.dumps)

    old = command_json("bundle", "--list", stored / "bundle.okb")
    assert {row["op"] for row in old["kernels"]} == {"my_scale", "rms_norm"}
    assert sum("cuda_retired" in row["call"] for row in old["calls"]) == 1
    command_json("bundle", "--upgrade", stored / "bundle.okb", "-o", tmp_path / "new.okb")
    new = command_json("bundle", "--list", tmp_path / "new.okb")
    assert (new["targets"], new["tokens"]) == (old["targets"], old["tokens"]) == ("sm_90a", "1:8")
    assert calls(new) == [call for call in calls(old) if "options" not in call]
    assert {row["op"] for row in new["kernels"]} == {"my_scale", "rms_norm"}
    assert [row["kernel"] for row in new["tuning"]] == ["cuda_general"]


def test_a_bundle_loads_beside_this_releases_kernels(stored):
    variables = {"OPKILN_BUNDLE": stored / "bundle.okb", "CUDA_VISIBLE_DEVICES": ""}
    findings = command("doctor", **variables).stdout
    assert re.search(r"bundle.okb, [1-9]\d* kernels for sm_90a", findings)


def test_a_cpu_program_gives_right_results(stored):
    program = opkiln.Program.load(stored / "program_cpu.okp")
    assert program.calls == ["rms_norm", "linear", "elementwise"]
    with torch.device("cpu"):
        for rows in (40, 1):
            assert_layer_is_right(program, rows, torch.float32)


def test_a_gpu_program_makes_the_launches_that_it_made(stored, tmp_path):
    if "OPKILN_STANDIN" not in os.environ:
        pytest.skip("needs the stand-in driver's folder in OPKILN_STANDIN")
    opkiln.Program.load(stored / "program_sm_90.okp").save(tmp_path / "in_todays_format.okp")
    for path in (stored / "program_sm_90.okp", tmp_path / "in_todays_format.okp"):
        assert samples.launches_on_standin(path) == (stored / "launches.txt").read_text()


def test_a_gpu_program_gives_right_results(stored, gpu):
    if opkiln.Target("cuda").architecture != 90:
        pytest.skip("for sm_90")
    with opkiln.options(jit=False):
        assert_layer_is_right(opkiln.Program.load(stored / "program_sm_90.okp"), 40, torch.float16)


def test_selection_follows_every_tuning_result(stored, own_cache):
    for path in (stored / "cache/tuning").iterdir():
        (own_cache / "tuning").mkdir(mode=0o700, exist_ok=True)
        Path(shutil.copy(path, own_cache / "tuning")).chmod(0o600)
    results = command_json("cache", "list")["tuning"]
    assert len(results) == len(list((stored / "cache/tuning").iterdir()))
    calls = own_cache / "calls.jsonl"
    calls.write_text("\n".join(result["call"] for result in results))
    cases = command_json("explain", calls, "--target", "sm_90")["cases"]
    assert [case["kernel"] for case in cases] == ["cuda_general"] * len(results)


def test_ops_keep_the_classes_that_their_tuning_results_are_stored_by(own_cache):
    """Release 0.1.0 gave these. A bundle finds its tuning results by them too."""
    lines = lines_of(Path(__file__).with_name("problem_classes.jsonl"))
    calls = own_cache / "calls.jsonl"
    calls.write_text("\n".join(json.dumps(line["call"]) for line in lines))
    results = command_json("tune", calls, "--device", "cpu")["results"]
    assert [result["problem_class"] for result in results] == [line["class"] for line in lines]


def test_recorded_calls_keep_their_meaning(stored, tmp_path):
    lines = lines_of(stored / "calls.jsonl")
    cases = command_json("explain", stored / "calls.jsonl", "--target", "sm_90")["cases"]
    assert [case["op"] for case in cases] == [line["op"] for line in lines]
    problems = "\n".join(case["problem"] for case in cases)
    for part in ("eps=1e-05", "by=3", "most=inf", "block=[1, -1]", "[1, 64]", "[256, 1]"):
        assert part in problems
    # A file holds no reference for a user's op.
    built_in = [json.dumps(line) for line in lines if "definitions" not in line]
    (tmp_path / "calls.jsonl").write_text("\n".join(built_in))
    cases = command_json("check", tmp_path / "calls.jsonl", "--device", "cpu")["cases"]
    assert [case["passed"] for case in cases] == [True] * len(built_in)


def test_a_definition_still_compiles_and_runs(stored):
    reference = partial(opkiln._reference.run_reference, lambda x, by: x * by)
    name = opkiln._core.define_op((stored / "definition.json").read_text(), reference)
    op = opkiln.ops()[name]
    x = samples.values(8, 128, dtype=torch.bfloat16)
    assert op.workloads == {"small": {"rows": 3, "n": 64}}
    assert op.roofline(x).flops == 8 * 128
    assert op.kernels(opkiln.fake((8, 512), "bfloat16"), target="sm_90") == []
    like = opkiln.fake((8, 128), "bfloat16")
    assert op.kernels(like, target="sm_90")[0].compile(like, target="sm_90").cubin
    assert torch.equal(op(x), 2 * x)


def test_packed_int4_codes_are_written_and_read_as_they_were(stored):
    data = list((stored / "int4_layout_1.bin").read_bytes())
    packed, codes = torch.tensor(data, dtype=torch.uint8).reshape(2, 2, 512), samples.int4_codes()
    assert torch.equal(opkiln.pack_int4(codes), packed)
    x, scales = samples.values(3, 96), samples.values(20, 3)
    weight = (codes.double() - 8) * scales.double().repeat_interleave(32, 1)
    assert_near(
        opkiln.int4_linear(x, packed, scales, torch.full((20, 3), 8.0)), x.double() @ weight.T
    )


@pytest.mark.parametrize("name", SEALED)
def test_a_file_of_a_later_format_is_refused_as_that(name, tmp_path):
    ours, kind, _, rest = (RELEASES[-1] / name).read_bytes().split(b" ", 3)
    (tmp_path / name).write_bytes(b" ".join([ours, kind, b"999", rest]))
    with pytest.raises(opkiln.Error, match="format 999, from a newer opkiln"):
        SEALED[name](tmp_path / name)


def test_every_format_that_is_written_has_a_sample():
    """The versions in the source against those of the samples, so a new one needs a new folder."""
    source = "".join(path.read_text() for path in (ROOT / "src").rglob("*.cpp"))
    written = set(re.findall(r'constexpr FileFormat \w+\{"(\w+)", (\d+)\}', source))
    files = [path for folder in RELEASES for path in folder.rglob("*.ok?")]
    assert written <= {tuple(path.read_bytes()[:32].decode().split()[1:3]) for path in files}
    assert len(written) >= 4
    versions = map(int, re.findall(r"constexpr int format_version = (\d+)", source))
    call = lines_of(RELEASES[-1] / "calls.jsonl")[0]
    definition = json.loads((RELEASES[-1] / "definition.json").read_text())
    newest = max(definition["version"], definition["kernel"]["version"])
    assert sorted(versions) == sorted([call["version"], newest])
