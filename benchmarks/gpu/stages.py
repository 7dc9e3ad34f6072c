"""The parts of each stage, the most telling first, since the last may find no time left.

No limit here has been tried on a GPU. Each is a few times what its part is thought to need.
"""

import json
import os
import sys
from typing import NamedTuple

from benchmarks.gpu.harness import Part
from benchmarks.gpu.knobs import SWEEPS

SMALL, LARGE, EXPERTS = "Llama-3.2-1B", "Llama-3.1-8B", "Qwen3-30B-A3B"
WARM_UPS = 12  # at once


class Call(NamedTuple):
    """A function of this package, which takes a `Rig` and these keywords."""

    function: str
    seconds: float
    keywords: dict = {}  # noqa: RUF012 (it is never changed)


class Suite(NamedTuple):
    """Arguments of pytest, and what a rehearsal selects of those tests."""

    arguments: str
    rehearsed: str
    share: float  # of the cores


def rates(model, **settings):
    return Call("speed.rates", 100, {"model": model, **settings})


CHECKS = {
    "machine": Call("checks.machine", 60),
    "dense": Call("checks.real_width", 180, {"model": LARGE}),
    "experts": Call("checks.real_width", 180, {"model": EXPERTS}),
    "server": Call("checks.server", 180, {"model": SMALL}),
    "full-cache": Call("checks.full_cache", 180, {"model": SMALL}),
    "sleep": Call("checks.sleep_and_wake", 180, {"model": SMALL}),
    "trainer": Call("checks.beside_a_trainer", 180, {"model": SMALL}),
    "nccl": Call("checks.nccl", 60),
}
SUITES = {
    "real-sizes": Suite("tests/gpu/test_real_sizes.py", "toy", 0.25),
    "kernels": Suite(
        "tests/triton_kernels --ignore-glob *test_ahead_of_time.py", "test_rows and group_norm", 0.3
    ),
    "tiny-models": Suite(
        "tests/gpu tests/lora/test_against_peft.py::test_on_the_device_runner "
        + " ".join(f"--ignore-glob *test_{x}.py" for x in ("real_sizes", "builds", "harness")),
        "plain-gpt2",
        0.4,
    ),
}
MEASURES = {
    "rates-8b": rates(LARGE),
    "rates-1b": rates(SMALL),
    "rates-8b-invariant": rates(LARGE, batch_invariant=True),
    "start": Call("speed.start", 90, {"model": LARGE}),
    "memory": Call("checks.peak_memory", 120, {"model": LARGE}),
    "profile-8b": Call("speed.profile", 100, {"model": LARGE}),
    "attention": Call("sweep.kernel", 60, {"name": "attention", "varies": False}),
    "streams": Call("speed.streams", 90, {"model": LARGE}),
    "profile-30b": Call("speed.profile", 150, {"model": EXPERTS}),
}
CPU_RACES = {
    "cpu-360m": Call("cpu.race", 100, {"model": "SmolLM2-360M"}),
    "cpu-1.7b-int4": Call("cpu.race", 100, {"model": "SmolLM2-1.7B", "quantization": "int4"}),
}
TUNES = {
    **{f"sweep-{name}": Call("sweep.kernel", 60, {"name": name}) for name in SWEEPS},
    "rates-8b-fp8": rates(LARGE, quantization="fp8"),
    "rates-8b-int4": rates(LARGE, quantization="int4"),
    "rates-gpt-oss": rates("gpt-oss-20b"),
}
BUILD = {"cpu-kernels": Call("cpu.build", 180)}
FIRST_START = {"first-start": Call("speed.start", 150, {"model": LARGE, "is_first": True})}


def warmed(calls):
    """A run on two layers compiles what the timed one will launch, and many can run at once."""
    compiling = {"speed.rates", "speed.profile", "sweep.kernel"}
    return {
        f"warm-{name}": call._replace(seconds=150)
        for name, call in calls.items()
        if call.function in compiling
    }


# A stage's phases run in turn. Each is a number of parts at once, and the parts.
STAGES = {
    "check": [(len(SUITES) + 2, SUITES | CHECKS)],  # more at once might not fit in memory
    "measure": [(WARM_UPS, warmed(MEASURES)), (1, MEASURES)],
    "tune": [(WARM_UPS, BUILD | warmed(TUNES)), (1, CPU_RACES | TUNES | FIRST_START)],
}


def phases(stage, is_rehearsal):
    for at_once, work in STAGES[stage]:
        parts = [_part(name, each, is_rehearsal) for name, each in work.items()]
        yield 1 if is_rehearsal else at_once, parts


def _part(name, work, is_rehearsal):
    if isinstance(work, Call):
        mode = json.dumps([is_rehearsal, name.startswith("warm-")])
        words = ["benchmarks.gpu.rig", work.function, mode, json.dumps(work.keywords)]
        return Part(name, [sys.executable, "-m", *words], work.seconds)
    words = ["pytest", "-p", "benchmarks.gpu.plugin", "-m", "", "-rs", *work.arguments.split()]
    workers = max(1, round(work.share * len(os.sched_getaffinity(0))))
    words += ["-k", work.rehearsed] if is_rehearsal else ["-n", str(workers), "--dist=worksteal"]
    words += ["--max-worker-restart=40"] * (not is_rehearsal)
    return Part(name, [sys.executable, "-m", *words], float("inf"))
