"""What every test shares. The tiers are the markers in pyproject.toml."""

import gc
import os
import sys
import tempfile

import pytest

from stoker import machine

if not machine.has_gpu():  # before anything imports Triton
    os.environ["TRITON_INTERPRET"] = "1"
os.environ["STOKER_NO_UPDATE_CHECK"] = "1"  # which would ask the hub after each cached start

# Hundreds of processes start here. Without bytecode, each would compile stoker anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

# Threads spin while they wait for each other, so workers that share the cores take one each.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Hides what the tests import from the garbage collector.

    With torch and transformers in it, each of its full passes would take most of a second.
    """
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton's bindings report leaks at the exit


@pytest.fixture(scope="session", autouse=True)
def own_weight_cache():
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("STOKER_CACHE_DIR", folder)
        if machine.has_gpu():  # only the tests that ask for it use it
            patch.setenv("STOKER_DEVICE", "cpu")
        yield


@pytest.fixture
def kernels(request):
    """The settings that select a set of kernels. Parametrise it indirectly."""
    return {"backend": "torch"} if request.param == "torch" else {"isa": request.param}
