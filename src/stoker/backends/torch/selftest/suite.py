"""Finds out what works on a device, in a child process, and remembers it. It imports no torch.

A bad access poisons a CUDA context, and a broken library can end a process, so neither may first
happen in this one. The checks are torch, Triton, each kernel, the products in each quantised form
that a model has, and CUDA graphs.
"""

from __future__ import annotations

import atexit
import hashlib
import json
import logging
import os
import platform
import re
import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import astuple
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from stoker.backends.torch.selftest.child import Outcome, failure, try_in_child
from stoker.backends.torch.triton import MODULES
from stoker.checkpoint.quantized import Quantization
from stoker.checkpoint.weight_cache import cache_folder
from stoker.machine import Memory

log = logging.getLogger("stoker")

VERSION = 1
CHECKS = ("torch", "triton", *MODULES, "graphs")
TIMEOUT_SECONDS = 600  # for all of them, each of which compiles

_TRIALS = "stoker.backends.torch.trials"
_DRIVER_FILES = ("/proc/driver/nvidia/version", "/sys/module/amdgpu/version")
_VARIABLES = re.compile(r"TRITON_.*|PYTORCH_.*|HSA_.*|LD_LIBRARY_PATH|LD_PRELOAD")
_PASSING_TROUBLE = re.compile("out of memory|SIGKILL|No space left", re.IGNORECASE)
_WITH_ZIG = Outcome("works", "with ziglang")


class Setup(NamedTuple):
    """What the checks run with."""

    device: str
    dtype: str = "bfloat16"
    cache_dtype: str = "bfloat16"
    invariant: bool = False


def form_check(kernel: str, form: Quantization) -> str:
    """The check of a product in one form."""
    return f"{kernel} {json.dumps(astuple(form))}"


def subject_of(check: str) -> tuple[str, Quantization | None]:
    """Which of `CHECKS` it is or belongs to, and its form."""
    name, _, fields = check.partition(" ")
    values: list[Any] = [tuple(x) if isinstance(x, list) else x for x in json.loads(fields or "[]")]
    return name, Quantization(*values) if values else None


def run(
    setup: Setup, checks: Sequence[str], identify: Callable[[], str] | None
) -> dict[str, Outcome]:
    """The outcome of each check, up to the first that the rest cannot do without.

    `identify` names the GPU. It imports torch, so it is called only if that is known to be safe.
    Without it, every check is tried.
    """
    if find_spec("torch") is None:
        return {"torch": Outcome("absent", "it is not installed")}
    software, known = _digest(_software(setup)), {}
    if identify and _is_known(software):
        try:
            known = _read(software, identify())
        except Exception as error:
            return {"torch": failure(error)}
    outcomes = dict(known)
    if outcomes.get("triton") == _WITH_ZIG:
        _use_zig()
    if setup.device != "cpu" and not known.keys() >= set(checks):
        log.info(f"Checking what works on {setup.device}. Later starts reuse what has passed.")
    while missing := [check for check in checks if check not in outcomes]:
        if any(outcomes[check].status != "works" for check in outcomes.keys() & CHECKS[:2]):
            break
        outcomes |= _try(setup, missing)
    lasting = {check: outcome for check, outcome in outcomes.items() if _lasts(check, outcome)}
    if "torch" in lasting and lasting != known:
        _write(software, outcomes["torch"].detail, lasting)
    return {check: outcomes[check] for check in checks if check in outcomes}


def memory_of(setup: Setup) -> Memory:
    """The device's, from a child, whose context on it has ended by the time this returns."""
    [outcome] = try_in_child(_TRIALS, ["memory"], list(setup), TIMEOUT_SECONDS).values()
    if outcome.status != "works":
        raise RuntimeError(outcome.detail.removeprefix("RuntimeError: "))
    return Memory(*json.loads(outcome.detail))


def forget() -> None:
    with suppress(OSError):
        shutil.rmtree(_folder())


def _try(setup: Setup, checks: list[str]) -> dict[str, Outcome]:
    """Up to the first failure. If that is the C compiler's, zig gets a chance."""

    def attempt(checks: list[str]) -> dict[str, Outcome]:
        return try_in_child(_TRIALS, checks, list(setup), TIMEOUT_SECONDS)

    if "triton" not in checks or zig_script() is None:
        return attempt(checks)
    chosen = os.environ.get("CC")
    first = attempt(checks) if system_compiler() else {}
    if first and ("triton" not in first or "compiler" not in first["triton"].detail):
        return first
    _use_zig()
    second = attempt(checks[checks.index("triton") :] if first else checks)
    if "triton" in second and second["triton"].status == "works":
        return first | second | {"triton": _WITH_ZIG}
    del os.environ["CC"]
    os.environ.update({"CC": chosen} if chosen else {})
    return first | second


def _use_zig() -> None:
    """For this process, which builds more launchers as it goes, and for its children."""
    folder = tempfile.mkdtemp(prefix="stoker-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    script = Path(folder, "zig-cc")
    script.write_text(zig_script() or "")
    script.chmod(0o700)
    os.environ["CC"] = str(script)


def _lasts(check: str, outcome: Outcome) -> bool:
    """What the user may mend without changing a version is tried again at each start."""
    if outcome.status == "works":
        return True
    is_passing = outcome.status == "hangs" or _PASSING_TROUBLE.search(outcome.detail)
    return subject_of(check)[0] in MODULES and not is_passing


def _software(setup: Setup) -> object:
    """All that a result depends on, but the GPU."""
    files = [*sorted(Path(__file__).parent.parent.rglob("*.py")), *map(Path, _DRIVER_FILES)]
    homes = [spec.origin for spec in map(find_spec, ("torch", "triton", "ziglang")) if spec]
    for home in filter(None, homes):
        files += [Path(home), Path(home).with_name("version.py")]
    contents = hashlib.sha256()
    for path in files:
        with suppress(OSError):
            contents.update(path.read_bytes())
    variables = sorted(item for item in os.environ.items() if _VARIABLES.fullmatch(item[0]))
    system = sys.version, platform.release(), Path(system_compiler() or "").name, variables
    any_gpu = setup._replace(device=setup.device.partition(":")[0])
    return VERSION, any_gpu, homes, contents.hexdigest(), system


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]


def _folder() -> Path:
    return cache_folder().with_name("selftest")


def _is_known(software: str) -> bool:
    with suppress(OSError):
        return (_folder() / software).is_dir()
    return False


def _read(software: str, gpu: str) -> dict[str, Outcome]:
    """A file that is damaged counts as none."""
    with suppress(OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
        stored = json.loads((_folder() / software / f"{_digest(gpu)}.json").read_bytes())
        outcomes = {check: Outcome(*each) for check, each in stored["checks"].items()}
        is_text = all(isinstance(part, str) for each in outcomes.values() for part in each)
        if stored["version"] == VERSION and is_text and outcomes["torch"] == ("works", gpu):
            return outcomes
    return {}


def _write(software: str, gpu: str, outcomes: dict[str, Outcome]) -> None:
    try:
        folder = _folder() / software
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=folder, suffix=".part", delete=False) as file:
            json.dump({"version": VERSION, "checks": outcomes}, file, indent=2)
        Path(file.name).replace(folder / f"{_digest(gpu)}.json")
    except OSError as error:
        log.warning(
            f"What works on this GPU cannot be noted ({error.strerror}), so each start checks "
            "again: set STOKER_CACHE_DIR to a folder that can be written."
        )


def system_compiler() -> str | None:
    """The C compiler that Triton would take to build its launchers."""
    return os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")


def zig_script() -> str | None:
    """A compiler for a machine that has none. Triton takes one word, so zig needs a script."""
    spec = find_spec("ziglang")
    if sys.platform != "linux" or spec is None or spec.origin is None:
        return None
    zig = shlex.quote(str(Path(spec.origin).with_name("zig")))
    # With a target, zig brings its own libc headers. Debian's Python.h needs one more of its own.
    flags = f"-target {os.uname().machine}-linux-gnu.2.17 -idirafter /usr/include -w"
    return f'#!/bin/sh\nexec {zig} cc {flags} "$@"\n'
