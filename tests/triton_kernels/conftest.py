"""These tests run on a GPU if there is one, and otherwise in Triton's interpreter."""

import importlib.util
import os

import numpy as np
import pytest
import torch

# Torch may see no GPU where there is one, if it was built for the CPU.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if not importlib.util.find_spec("triton"):
    collect_ignore_glob = ["test_*.py"]
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


@pytest.fixture(autouse=True)
def device(monkeypatch):
    """Tensors are made on the device under test, and those that are not filled hold rubbish."""
    new_empty = torch.Tensor.new_empty

    def poisoned(self, *args, **options):
        tensor = new_empty(self, *args, **options)
        if tensor.dtype == torch.int32:
            return tensor.fill_(2**30)
        return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
    if INTERPRETED:
        check_addresses(monkeypatch)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with torch.device("cpu" if INTERPRETED else "cuda"):
        yield
    torch.set_num_threads(threads)


def check_addresses(monkeypatch):
    """The interpreter would read and write outside a kernel's arguments without complaint."""
    from triton.runtime import interpreter

    builder, launch = interpreter.interpreter_builder, interpreter.GridExecutor.__call__
    extents = []

    def launch_within(self, *args, **options):
        tensors = [x for x in args if isinstance(x, torch.Tensor) and x.numel()]
        extents[:] = np.array([extent(x) for x in tensors], np.uint64).T
        launch(self, *args, **options)

    def checked(access, pointers_at, mask_at):
        def call(*args):
            pointers, mask = np.broadcast_arrays(args[pointers_at].data, args[mask_at].data)
            if (used := pointers[mask.astype(bool)]).size:
                firsts, lasts = extents
                assert ((firsts <= used.min()) & (used.max() <= lasts)).any(), "out of bounds"
            return access(*args)

        return call

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_within)
    for name, places in {
        "masked_load": (0, 1),
        "masked_store": (0, 2),
        "atomic_rmw": (1, 3),
    }.items():
        name = f"create_{name}"
        monkeypatch.setattr(builder, name, checked(getattr(builder, name), *places))


def extent(x):
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + last * x.itemsize
