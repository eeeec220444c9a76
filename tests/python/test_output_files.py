"""What a command or a save may replace, and what stays when it does."""

import json
import os

import opkiln
import pytest
from support import command_json, normal

CALL = {"version": 1, "op": "softmax", "arguments": {"x": {"dtype": "float32", "shape": [2, 64]}}}
DEFINITION = {
    "name": "norm",
    "op_type": "rmsnorm",
    "axes": {"batch_size": {"type": "var"}, "hidden_size": {"type": "const", "value": 64}},
    "inputs": {
        "hidden_states": {"shape": ["batch_size", "hidden_size"], "dtype": "bfloat16"},
        "weight": {"shape": ["hidden_size"], "dtype": "bfloat16"},
    },
    "outputs": {"output": {"shape": ["batch_size", "hidden_size"], "dtype": "bfloat16"}},
    "reference": "EPS = 1e-6",
}
WORKLOAD = {"definition": "norm", "workload": {"uuid": "0", "axes": {"batch_size": 2}}}


def refusal(*words, **variables):
    return command_json(*words, status=2, **variables)["error"]


@pytest.fixture
def calls(tmp_path):
    path = tmp_path / "calls.jsonl"
    path.write_text(json.dumps(CALL) + "\n")
    return path


def bundling(calls, output):
    return "bundle", calls, "--target", "sm_90", "--tokens", "2:2", "-o", output


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize("flag", ["--trace", "--html", "-o"])
@pytest.mark.parametrize("name", ["norm.json", "shapes.jsonl"])
def test_no_input_is_replaced_by_any_name(tmp_path, name, flag, link):
    files = {"norm.json": json.dumps(DEFINITION), "shapes.jsonl": json.dumps(WORKLOAD)}
    for each, text in files.items():
        (tmp_path / each).write_text(text)
    link(tmp_path / name, tmp_path / "alias")
    verb = ("bundle", "--target", "sm_90") if flag == "-o" else ("bench", "--device", "cpu")
    message = refusal(*verb, tmp_path / "shapes.jsonl", flag, tmp_path / "alias")
    assert f"{flag} would replace" in message
    assert {each: (tmp_path / each).read_text() for each in files} == files


def test_a_stored_file_of_another_kind_is_not_replaced(calls, tmp_path):
    program, bundle = tmp_path / "program", tmp_path / "bundle"
    opkiln.record(opkiln.softmax, normal(2, 8)).save(program)
    command_json(*bundling(calls, bundle))
    before = program.read_bytes(), bundle.read_bytes()
    assert "holds an opkiln program" in refusal(*bundling(calls, program))
    assert "holds an opkiln bundle" in refusal("bench", calls, "--html", bundle)
    assert "OPKILN_RECORD names" in refusal(*bundling(calls, bundle), OPKILN_RECORD=bundle)
    assert (program.read_bytes(), bundle.read_bytes()) == before


def test_a_missing_folder_is_found_before_compiling(calls, tmp_path, own_cache):
    assert "No such file or directory" in refusal(*bundling(calls, tmp_path / "absent/bundle"))
    assert not any(path.is_file() for path in own_cache.rglob("*"))


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664, 0o755])
@pytest.mark.parametrize("writer", ["bundle", "page", "program"])
def test_replacing_a_file_keeps_its_mode_and_follows_a_link(calls, tmp_path, writer, mode):
    real, link = tmp_path / "store/real", tmp_path / "link"
    real.parent.mkdir()
    real.touch()
    real.chmod(mode)
    link.symlink_to("store/real")
    if writer == "program":
        opkiln.record(opkiln.softmax, normal(2, 8)).save(link)
    elif writer == "page":
        command_json("bench", calls, "--device", "cpu", "--html", link)
    else:
        command_json(*bundling(calls, link))
    assert link.is_symlink()
    assert list(real.parent.iterdir()) == [real]
    assert real.stat().st_size > 0
    assert real.stat().st_mode & 0o777 == mode
