"""What a part runs on, and the start of its process."""

import faulthandler
import json
import os
import signal
import sys
import tempfile
from contextlib import contextmanager
from functools import cached_property
from importlib import import_module

from benchmarks.gpu import harness
from benchmarks.serving import NO_DRAFTS, serving
from tests.gpu import published
from tests.gpu.steps import Alike

CONTEXT = 34_816


class Rig:
    """A GPU and published sizes, or in a rehearsal the tests' fake GPU and toy sizes.

    A warm-up has two layers and a small cache, and its figures are thrown away.
    """

    def __init__(self, is_rehearsal, is_warm_up):
        self.is_rehearsal, self.is_warm_up = is_rehearsal, is_warm_up
        self.rounds = 1 if is_rehearsal or is_warm_up else 3
        self.device = "cpu" if is_rehearsal else "cuda:0"  # of tensors that are not stoker's

    def note(self, figure, **fields):
        print(figure, fields)
        if not self.is_warm_up:
            harness.note(figure=figure, **fields)

    def tokens(self, count):
        return min(count, 2 * count.bit_length()) if self.is_rehearsal else count

    def sequences(self, count):
        return min(count, 3) if self.is_rehearsal else count

    def step(self, step):
        return [Alike(self.sequences(x.count), *map(self.tokens, x[1:])) for x in step]

    def config(self, model, *, is_shallow=False):
        config = published.MODELS[model]
        if self.is_rehearsal:
            return published.toy(config)
        return published.shallow(config) if is_shallow or self.is_warm_up else config

    def folder(self, config):
        return published.write_model(config, tempfile.mkdtemp())

    def settings(self, **own):
        usual = {"device": "cuda", "strict": True, "dtype": "bfloat16"}
        usual |= {"max_model_len": CONTEXT, "speculative_config": NO_DRAFTS}
        if self.is_rehearsal:
            usual |= {"max_model_len": 512, "max_num_seqs": 4, "max_num_batched_tokens": 32}
        if self.is_rehearsal or self.is_warm_up:
            usual["kv_cache_memory_bytes"] = 16 << 20 if self.is_rehearsal else 1 << 30
        return usual | own

    def open_gpu(self, *, interpreted=False):
        """A part calls this before it starts anything on the GPU in its own process."""
        from stoker.backends.torch import hardware

        if self.is_rehearsal:
            import pytest

            from tests.gpu.fake_gpu import FakeGpu

            FakeGpu(pytest.MonkeyPatch(), triton=interpreted)
        return hardware.open_hardware("cuda:0")

    @cached_property
    def ceilings(self):
        """The bytes that the GPU reads in a second, and the operations that cuBLAS does."""
        from stoker.backends.torch import ceilings

        if self.is_rehearsal or self.is_warm_up:
            ceilings.READ_BYTES, ceilings.SIDE = 1 << 20, 64
        bandwidth, flops = ceilings.measure_ceilings("cuda:0", "bfloat16")
        self.note("ceilings", gigabytes_per_second=bandwidth / 1e9, teraflops=flops / 1e12)
        return bandwidth, flops

    @contextmanager
    def server(self, folder, **own):
        """Gives its address. A rehearsal's runs plain torch, as the fake is in this process."""
        if self.is_rehearsal:
            own |= {"device": "cpu", "backend": "torch", "threads": 1}
        with serving("-m", "stoker", "serve", folder, *flags(self.settings(**own))) as (_, address):
            yield address


def flags(settings):
    for name, value in settings.items():
        yield f"--{name.replace('_', '-')}={value if isinstance(value, str) else json.dumps(value)}"


def main(function, mode, keywords):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    faulthandler.register(signal.SIGINT, chain=True)  # where each thread stood, if time runs out
    module, name = function.split(".")
    part = getattr(import_module(f"benchmarks.gpu.{module}"), name)
    part(Rig(*json.loads(mode)), **json.loads(keywords))
    sys.stdout.flush()
    os._exit(0)  # giving tens of gigabytes back in good order would only take time


if __name__ == "__main__":
    main(*sys.argv[1:])
