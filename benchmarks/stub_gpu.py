"""`stoker` on a GPU that only keeps time: `stub_gpu.py STEP_MILLISECONDS COMMAND ...`.

The scheduler, the runner, its buffers and its choice of CUDA graphs are real, on CPU tensors. A
replay computes nothing: a body's keeps the GPU busy for one step, and a head's gives new tokens.
So all of the host's work is counted but the driver's, which is about ten calls a step.
"""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch

from stoker import machine
from stoker.backends.torch.backend import Buckets, TorchBackend
from stoker.backends.torch.body import Hidden
from stoker.backends.torch.hardware import Hardware
from stoker.backends.torch.interface import SamplerOutputs
from stoker.backends.torch.kernel_set import KernelSet
from stoker.loader import engines, start

WORDS = range(1000, 30_000)  # lower ids tend to be special tokens, or bytes
# Each graph's first run is a real one, so the layers are tiny, and all are captured beforehand.
TINY = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16}
SETTINGS = {
    "device": "cuda",
    "dtype": "float32",
    "load_format": "dummy",
    "hf_overrides": json.dumps(TINY | {"num_attention_heads": 1, "num_key_value_heads": 1}),
    "max_num_batched_tokens": 512,
    "kv_cache_memory_bytes": 64 << 20,
}
_STEP = "STUB_STEP_SECONDS"  # in the environment, for an engine's process


class StubGpu(Hardware):
    """It is its own `Recorder`."""

    num_gpus = 1

    def __init__(self, step_seconds: float) -> None:
        super().__init__(torch.device("cpu"))
        self.name, self.step_seconds = "a stub", step_seconds
        self.launches: list[float] = []  # the engine's processor time at each step
        self._busy_until = 0.0

    def memory(self) -> machine.Memory:
        return machine.Memory(80 << 30, 80 << 30, dedicated=True)

    def recorder(self) -> StubGpu:
        return self

    def capture(self, run: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        if isinstance(result := run(), Hidden):
            return self._replay_body, result
        tokens = result[0].numpy()

        def replay_head() -> None:
            tokens[:] = WORDS.start + (tokens + 1 - WORDS.start) % len(WORDS)

        return replay_head, result

    def mark(self) -> Callable[[], None]:
        end = self._busy_until

        def wait() -> None:
            if (left := end - time.monotonic()) > 0:
                time.sleep(left)

        return wait

    def _replay_body(self) -> None:
        self._busy_until = max(self._busy_until, time.monotonic()) + self.step_seconds
        self.launches.append(time.thread_time())


def install(step_seconds: float) -> StubGpu:
    """Every later start gets this GPU."""
    torch.set_num_threads(1)
    gpu, kernels = StubGpu(step_seconds), KernelSet(triton=False, graphs=True)
    for name in [*kernels.plain]:
        setattr(kernels, name, _plainly(name))
    kernels.plain.clear()
    kernels.sample = _sample
    backend = TorchBackend(gpu, kernels, Buckets(ahead=True), async_scheduling=True)
    patch.object(start, "open_backend", return_value=backend).start()
    return gpu


def _plainly(name: str) -> Callable[..., Any]:
    return getattr(KernelSet(triton=False, graphs=False), name)


def _sample(logits: torch.Tensor, _params: object) -> SamplerOutputs:
    tokens = WORDS.start + 97 * torch.arange(len(logits), dtype=torch.int32)
    return SamplerOutputs(tokens, logits, logits[:, 0])


class StubLoader(engines.ReplicaLoader):
    def plan(self) -> engines.Sizes:
        install(float(os.environ[_STEP]))
        return super().plan()


if __name__ == "__main__":
    import stub_gpu  # under the name by which an engine's process finds it

    from stoker.cli.main import main

    os.environ[_STEP] = str(float(sys.argv[1]) / 1000)
    stub_gpu.install(float(os.environ[_STEP]))
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SETTINGS.items()]
    with patch.object(engines, "ReplicaLoader", stub_gpu.StubLoader):
        sys.exit(main([*sys.argv[2:], *flags]))
