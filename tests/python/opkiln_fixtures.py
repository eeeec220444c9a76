"""The pytest plugin that pyproject.toml loads, for the tests here and those beside the ops."""

import argparse
import contextlib
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch

pytest.register_assert_rewrite("attention_calls", "products", "support")


def pytest_addoption(parser):
    parser.addoption("--draws", type=int, default=12, help="random calls of each op")
    parser.addoption("--first-draw", type=int, default=0, help="the seed of the first of them")


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(parser):
    # After the conftest files, since another suite under this root may have the same option.
    loaded = yield
    with contextlib.suppress(ValueError, argparse.ArgumentError):
        parser.addoption("--device", help="cpu or cuda; by default cuda, if PyTorch sees a GPU")
    return loaded


@pytest.fixture(autouse=True)
def device(pytestconfig):
    """Where tensors are made, unless a test says otherwise. Each test starts from one seed."""
    best = "cuda" if torch.cuda.is_available() else "cpu"
    place = torch.device(pytestconfig.getoption("device") or best)
    torch.manual_seed(1)
    with place:
        yield place


@pytest.fixture
def gpu(device):
    """Skips the test unless it runs on a GPU."""
    return device if device.type == "cuda" else pytest.skip("runs on a GPU only")


@pytest.fixture
def own_cache(tmp_path_factory, monkeypatch):
    """An empty disk cache. What is tuned into it is followed only until the test ends."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("OPKILN_CACHE_DIR", str(folder))
    return folder


@pytest.fixture(scope="session")
def cuda_include():
    homes = [os.environ.get(name, "") for name in ("CUDA_HOME", "CUDA_PATH")]
    homes += ["/usr/local/cuda", "/opt/cuda", *(f"{folder}/nvidia/cu13" for folder in sys.path)]
    folders = [f"{home}/include" for home in homes if Path(f"{home}/include/cuda.h").exists()]
    if not folders or not shutil.which("cc"):
        pytest.skip("needs a C compiler and cuda.h")
    return folders[0]


@pytest.fixture(params=["bfloat16", "float16", "float32"])
def dtype(request):
    return getattr(torch, request.param)
