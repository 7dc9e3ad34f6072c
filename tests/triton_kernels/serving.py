"""Steps of the real runner, on a GPU whose tensors have no memory."""

import json
import tempfile
from array import array
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

import torch

from stoker import machine
from stoker.backends.torch import trials
from stoker.backends.torch.backend import Buckets, TorchBackend
from stoker.backends.torch.hardware import Hardware
from stoker.backends.torch.kernel_set import KernelSet, kernel
from stoker.backends.torch.selftest.suite import Setup
from stoker.backends.torch.triton import MODULES
from stoker.backends.torch.triton.launching import gpu_properties
from stoker.backends.torch.weights import DeviceWeights
from stoker.checkpoint.tensors import FLOAT_BYTES
from stoker.config.engine import EngineArgs
from stoker.contracts.batch import Sampling, Span
from stoker.contracts.cache import PAGE_TOKENS
from stoker.loader.load import load_runner
from stoker.loader.start import plan_model
from tests.text.vocabularies import byte_level
from tests.triton_kernels.formats import FORMATS

# Sequences, and the rows of each.
STEPS = [(1, 1), (1, 32), (3, 1), (16, 1), (33, 1), (256, 1), (7, 77), (1, 2049), (64, 128)]


class EmptyGpu(Hardware):
    num_gpus = 1

    def __init__(self):
        super().__init__(torch.device("meta"))

    def memory(self):
        return machine.Memory(1 << 38, 1 << 38, dedicated=True)

    def download(self, tensor):
        return torch.zeros(tensor.shape, dtype=tensor.dtype)


def served(config):
    """Pairs of a label and a call, like `launches`."""

    @cache
    def start():
        kernels = KernelSet(triton=True, graphs=False, strict=True)
        backend = TorchBackend(EmptyGpu(), kernels, Buckets(), async_scheduling=True)
        with (
            tempfile.TemporaryDirectory() as folder,
            patch("stoker.loader.start.open_backend", return_value=backend),
            patch.object(DeviceWeights, "load"),
        ):
            Path(folder, "config.json").write_text(json.dumps(config))
            byte_level(Path(folder))
            args = EngineArgs(folder, load_format="dummy", language_model_only=True)
            planned = plan_model(args)
            return load_runner(planned), planned.cache.groups

    def step(sequences, rows):
        runner, windows = start()
        tables = [array("i", range(rows // PAGE_TOKENS + 1)) for _ in windows]
        span = Span(array("i", [1] * rows), rows, 0, rows, rows - 1, tables, Sampling())
        span.state_writes = [(rows, 0)]
        runner.submit([span] * sequences)
        runner.collect()

    for sequences, rows in STEPS:
        yield f"served {sequences}x{rows}", partial(step, sequences, rows)


def tried():
    """The toy models of a first start."""
    kernels = {name: kernel(name) for name in MODULES}
    for dtype, cache_dtype in ("bfloat16", "float8_e4m3fn"), *[(t, t) for t in FLOAT_BYTES]:
        setup = Setup("cuda:0", dtype, cache_dtype)
        for name in "transformer", "hybrid", "indexed":
            toy = getattr(trials, f"_{name}")
            run = partial(trials._run_toy, toy(setup), EmptyGpu(), setup, kernels)
            yield f"trial {dtype} {cache_dtype} {name}", run
        for name in "awq", "w8a8":
            yield f"trial {dtype} {cache_dtype} {name}", partial(tried_form, setup, FORMATS[name])


def tried_form(setup, form):
    gpu, product = EmptyGpu(), trials._also_with_many_rows(kernel("linear"))
    gpu.compute_capability = (9, 0) if gpu_properties(gpu.device).has_fp8 else None
    toy = trials._product(setup, form, routed=False)
    trials._run_toy(toy, gpu, setup, {name: kernel(name) for name in MODULES} | {"linear": product})
