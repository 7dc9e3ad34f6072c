"""These tests run on a GPU if there is one, and otherwise on CPU tensors behind a fake."""

import importlib.util

import pytest
import torch

from tests.formats.conftest import quantized  # noqa: F401
from tests.gpu.fake_gpu import FakeGpu
from tests.models.conftest import checkpoint  # noqa: F401


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def fake_gpu(monkeypatch):
    """Its kernels are the plain ops, which are quick."""
    return FakeGpu(monkeypatch, triton=False)


@pytest.fixture
def gpu(request, monkeypatch):
    """Settings for a GPU, on "plain" or on "triton". A fallback fails the test.

    The default is Triton on a real GPU, where only it has graphs, and otherwise plain torch.
    """
    usual = "triton" if torch.cuda.is_available() else "plain"
    triton = getattr(request, "param", usual) == "triton"
    if triton and not importlib.util.find_spec("triton"):
        pytest.skip("Triton is not installed")
    if torch.cuda.is_available():
        return {"device": "cuda", "backend": "triton" if triton else "torch", "strict": True}
    FakeGpu(monkeypatch, triton=triton)
    return {"device": "cuda", "strict": True}
