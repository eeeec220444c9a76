"""Which NVRTC is loaded, and what `doctor` says of it. Mocks that only tell a version serve."""

import os
import shutil
import subprocess

import pytest
from support import command_json

FUNCTIONS = """GetErrorString CreateProgram DestroyProgram CompileProgram GetProgramLogSize
    GetProgramLog GetCUBINSize GetCUBIN"""


@pytest.fixture
def toolkit(tmp_path):
    def make(major, minor):
        folder = tmp_path / f"{major}.{minor}/lib"
        folder.mkdir(parents=True)
        source = f"int nvrtcVersion(int* a, int* b) {{ *a = {major}; *b = {minor}; return 0; }}"
        source += "".join(f"void nvrtc{name}(void) {{}}" for name in FUNCTIONS.split())
        build = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / f"libnvrtc.so.{major}"]
        subprocess.run(build, input=source, text=True, check=True)
        (folder / f"libnvrtc-builtins.so.{major}.{minor}").touch()
        return folder.parent

    return make if shutil.which("cc") else pytest.skip("needs a C compiler")


def finding(**variables):
    standin = os.environ.get("OPKILN_STANDIN") or pytest.skip("needs OPKILN_STANDIN")
    report = command_json("doctor", **{"OPKILN_NVRTC": "", "LD_LIBRARY_PATH": standin} | variables)
    return next(each for each in report["findings"] if each["subject"] == "nvrtc")


def test_the_newest_is_loaded_wherever_it_lies(toolkit):
    homes = [toolkit(13, minor) for minor in (40, 60, 50)]
    found = finding(CUDA_HOME=homes[0], CUDA_PATH=homes[1], CONDA_PREFIX=homes[2])
    assert found["state"].startswith("13.60, ")
    assert not found["cure"]


@pytest.mark.parametrize(("minor", "is_slow"), [(0, True), (6, True), (8, False)])
def test_a_slow_one_works_and_has_a_cure(toolkit, minor, is_slow):
    found = finding(OPKILN_NVRTC=toolkit(12, minor) / "lib/libnvrtc.so.12")
    assert found["ok"]
    assert ("pip install --upgrade nvidia-cuda-nvrtc" in found["cure"]) == is_slow
