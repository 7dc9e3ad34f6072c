"""Lists the builds that models launch on an H100, and that `test_real_sizes.py` does not.

    python -m tests.gpu.builds [FOLDER ...]

A build is what Triton specialises a kernel on: its constants and options, each argument's type, and
whether it is 1 or a multiple of 16. Nothing is compiled. The models are those of `published.py`, or
the checkpoints in the folders, of which only the configs are read and whose builds may differ in
`SIZES`. They start as they would to serve, whole and with padded steps.
"""

import os
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

os.environ.pop("TRITON_INTERPRET", None)

import triton

from stoker.backends.torch.backend import Buckets, TorchBackend
from stoker.backends.torch.kernel_set import KernelSet, kernel
from stoker.backends.torch.weights import DeviceWeights
from stoker.config.engine import EngineArgs
from stoker.errors import StartError
from stoker.loader.load import load_runner
from stoker.loader.start import plan_model
from tests.gpu import cases
from tests.gpu.published import MODELS, shallow, write_model
from tests.gpu.steps import Alike, batches, run
from tests.triton_kernels.ahead_of_time import TARGETS, stand_in_for
from tests.triton_kernels.serving import EmptyGpu

# The constants that are a model's own sizes, and neither a tile's nor a switch.
SIZES = {"NUM_HEADS", "NUM_KV_HEADS", "HEADS", "TURNED", "K", "RANKS", "EXPERTS", "CHUNKS"}
SIZES |= {"GROUPS", "GROUP_SIZE", "MEMBERS", "TOP_GROUPS", "SIZE", "KEY_SIZE"}
# And those of single kernels. Where a program takes a whole row, its warps follow from the width.
OWN_SIZES = {
    "_attend": {"GROUP"},
    "_attend_chosen": {"GROUP"},
    "_norm": {"BLOCK", "num_warps"},
    "_group_norm": {"BLOCK", "num_warps"},
    "_prepare": {"GROUP", "GROUP_WIDTH", "COLUMNS", "KEYS", "num_warps"},
    "_round": {"BLOCK", "num_warps"},
    "_scan": {"GROUP", "COLUMNS", "RUN"},
}
STEPS = [
    *([Alike(count, 16)] for count in (1, 2, 5, 16, 17, 33, 65, 129, 256)),
    *([Alike(1, 0, rows)] for rows in (2, 9, 17, 40, 100, 200, 500, 1000, 2049, 4000, 8192)),
    [Alike(1, 30_000), Alike(99, 16)],
    [Alike(1, 30_000, 20)],
    [Alike(8, 100, 4)],
    [Alike(1, 100), Alike(1, 0, 100)],
]
# Each model is served as published, and these in other ways too.
VARIED = [
    ("Llama-3.1-8B", {"batch_invariant": True}),
    ("Qwen3-30B-A3B", {"batch_invariant": True}),
    ("Llama-3.1-8B", {"kv_cache_dtype": "fp8"}),
    ("Llama-3.1-8B", {"quantization": "fp8"}),
    ("Llama-3.1-8B", {"quantization": "int4"}),
]


def record_builds(found):
    """From now on, a launch only adds its build to this set."""
    stand_in_for(TARGETS["sm_90"], None)

    def note(self, *args, grid, warmup, **options):
        _, specialisation, options = self.device_caches[0][-1](*args, **options)
        pairs = [*zip(self.arg_names, specialisation, strict=True), *options.items()]
        found.add((self.__name__, frozenset(pairs)))

    triton.JITFunction.run = note


def but_for_sizes(builds):
    return {
        (name, frozenset(x for x in pairs if x[0] not in SIZES | OWN_SIZES.get(name, set())))
        for name, pairs in builds
    }


class LargeHopper(EmptyGpu):
    compute_capability = 9, 0

    def memory(self):
        return super().memory()._replace(total=1 << 43, available=1 << 43)


def serve(folder, **settings):
    args = EngineArgs(folder, load_format="dummy", language_model_only=True, **settings)
    kernels = KernelSet(triton=True, graphs=False, invariant=args.batch_invariant, strict=True)
    backend = TorchBackend(
        LargeHopper(), kernels, Buckets(), async_scheduling=True, fp8_inputs=True
    )
    with patch("stoker.loader.start.open_backend", return_value=backend):
        plan = plan_model(args)
    runner = load_runner(plan)
    for step in STEPS:
        run(runner, batches(step, plan.cache, plan.limits, plan.vocab_size)[-1:])


def difference(build, others):
    """From the nearest of the same kernel."""
    name, pairs = build
    nearest = min((pairs - each for own, each in others if own == name), key=len, default=None)
    return f"{name}: {'no test launches it' if nearest is None else dict(sorted(nearest))}"


def main(folders):
    record_builds(found := set())
    for case in cases.CASES:
        config = shallow(MODELS[case.model])
        cases.run_case(case, config, cases.steps_of(case), LargeHopper(), kernel)
    compared = but_for_sizes if folders else set
    known, missing = compared(found), 0
    with tempfile.TemporaryDirectory() as scratch:
        own = {name: write_model(MODELS[name], Path(scratch, name)) for name in MODELS}
        for name, settings in [(x, {}) for x in folders or MODELS] + VARIED * (not folders):
            found.clear()
            try:
                serve(own.get(name, name), tokenizer=own["Qwen3-0.6B"], **settings)
            except StartError as error:
                sys.exit(f"{name}: {error}")
            builds = compared(found)
            print(name, settings or "", f"{len(builds & known)} of {len(builds)} are tested")
            for build in builds - known:
                print(f"    {difference(build, known)}")
            missing += len(builds - known)
    return bool(missing)


if __name__ == "__main__":
    with patch.object(DeviceWeights, "load"):
        sys.exit(main(sys.argv[1:]))
