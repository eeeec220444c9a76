"""Which NVRTC is loaded, and what `doctor` says of it. Most tests use a mock with a version."""

import os
import shutil
import subprocess

import pytest
from support import command_json, run_python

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


@pytest.mark.parametrize(("minor", "is_slow"), [(1, True), (4, True), (6, True), (8, False)])
def test_a_slow_one_works_and_has_a_cure(toolkit, minor, is_slow):
    found = finding(OPKILN_NVRTC=toolkit(12, minor) / "lib/libnvrtc.so.12")
    assert found["ok"]
    assert ("pip install --upgrade nvidia-cuda-nvrtc" in found["cure"]) == is_slow


def test_one_that_is_too_old_is_refused_with_a_cure(toolkit):
    found = finding(OPKILN_NVRTC=toolkit(12, 0) / "lib/libnvrtc.so.12")
    assert not found["ok"]
    assert found["state"] == "NVRTC is 12.0, needs 12.1 or later"
    assert "pip install --upgrade nvidia-cuda-nvrtc" in found["cure"]


@pytest.mark.parametrize("minor", [1, 3])
def test_one_that_is_too_old_for_hopper_refuses_it_with_a_cure(toolkit, own_cache, minor):
    program = """
        import opkiln, pytest
        x = opkiln.fake((4, 64), "bfloat16")
        with pytest.raises(opkiln.Error, match="Hopper needs NVRTC 12.4.*pip install --upgrade"):
            opkiln.rms_norm.kernels(x, target="sm_90")[0].compile(x, target="sm_90")
    """
    library = toolkit(12, minor) / "lib/libnvrtc.so.12"
    run_python(program, OPKILN_NVRTC=library)
    assert "Hopper needs NVRTC 12.4" in finding(OPKILN_NVRTC=library)["cure"]


def test_a_compile_leaves_the_locale_alone(tmp_path):
    """`make old-nvrtc` runs it with a version that does not."""
    program = """
        import locale, opkiln
        x = opkiln.fake((4, 64), "bfloat16")
        opkiln.rms_norm.kernels(x, target="sm_80")[0].compile(x, target="sm_80")
        assert opkiln.stats().compiles == 1
        assert locale.nl_langinfo(locale.CODESET) == "UTF-8"
    """
    run_python(program, LC_ALL="C.UTF-8", OPKILN_CACHE_DIR=tmp_path)
