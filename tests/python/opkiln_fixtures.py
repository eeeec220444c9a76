"""The pytest plugin that pyproject.toml loads, for the tests here and those beside the ops."""

import argparse
import contextlib

import pytest
import torch

pytest.register_assert_rewrite("support")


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


@pytest.fixture(params=["bfloat16", "float16", "float32"])
def dtype(request):
    return getattr(torch, request.param)
