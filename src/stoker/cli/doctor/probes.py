"""Loads native code to see whether it works. Each probe gets a process, which it may kill."""

from __future__ import annotations

import ctypes
import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Literal, NamedTuple

PATIENCE_SECONDS = 60

_ANSWER = "stoker-probe:"  # libraries print too
# The child finds modules exactly where this process does.
_CHILD = (
    f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import answer; answer(sys.argv[1])"
)


class Outcome(NamedTuple):
    status: Literal["works", "absent", "fails", "crashes", "hangs"]
    detail: str


def probe(name: str) -> Outcome:
    command = [sys.executable, "-c", _CHILD, name, *map(str, sys.path)]
    try:
        child = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=PATIENCE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return Outcome("hangs", f"no answer in {PATIENCE_SECONDS} s")
    except OSError as error:
        return Outcome("fails", f"no process could be started to try it: {error.strerror}")
    if _ANSWER in child.stdout:
        return Outcome(*json.loads(child.stdout.rpartition(_ANSWER)[2].partition("\n")[0]))
    last_words = child.stderr.strip().splitlines()[-1:]
    return Outcome("crashes", ": ".join([_describe_end(child.returncode), *last_words])[:500])


def answer(name: str) -> None:
    """In the child."""
    try:
        found = PROBES[name]()
        outcome = Outcome("works", found) if found else Outcome("absent", "not installed")
    except Exception as error:
        outcome = Outcome("fails", f"{type(error).__name__}: {' '.join(str(error).split())}"[:500])
    print(f"\n{_ANSWER}{json.dumps(outcome)}", flush=True)
    os._exit(0)  # a half-loaded library may hang in an orderly exit


def _describe_end(status: int) -> str:
    names = {-number: number.name for number in signal.Signals}
    return f"killed by {names[status]}" if status in names else f"exit status {status}"


def _kernels() -> str:
    from stoker.backends.cpu.backend import CpuBackend
    from stoker.backends.cpu.library import supported_instruction_sets

    backend = CpuBackend("auto", "bfloat16", None, strict=True)
    return f"{backend.description} (--isa may be {', '.join(supported_instruction_sets())})"


def _torch() -> str | None:
    if find_spec("torch") is None:
        return None
    torch = import_module("torch")
    (torch.ones(8, 8) @ torch.ones(8, 8)).sum().item()
    if not (torch.version.cuda or torch.version.hip):
        return f"{torch.__version__}, built without CUDA"
    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else f"ROCm {torch.version.hip}"
    devices = range(torch.cuda.device_count())
    for device in devices:  # this raises where the driver is too old, or the card too new
        torch.ones(8, device=f"cuda:{device}").sum().item()
    names = ", ".join(torch.cuda.get_device_name(device) for device in devices)
    return f"{torch.__version__}, built for {build}, with {names or 'no GPU'}"


def _triton() -> str | None:
    if find_spec("triton") is None:
        return None
    import_module("triton.language")
    return str(import_module("triton").__version__)


def _cuda_driver() -> str | None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        if str(error).startswith(("libcuda.so.1: cannot open", "dlopen(libcuda.so.1")):
            return None
        raise
    version, count, name = ctypes.c_int(), ctypes.c_int(), ctypes.c_char_p()
    driver.cuDriverGetVersion(ctypes.byref(version))
    if code := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        driver.cuGetErrorName(code, ctypes.byref(name))
        if name.value != b"CUDA_ERROR_NO_DEVICE":
            raise RuntimeError(name.value.decode() if name.value else f"CUDA error {code}")
    newest = f"{version.value // 1000}.{version.value % 1000 // 10}"
    return f"for CUDA up to {newest}, with {count.value} GPU{'s' * (count.value != 1)}"


PROBES: dict[str, Callable[[], str | None]] = {
    "kernels": _kernels,
    "torch": _torch,
    "triton": _triton,
    "CUDA driver": _cuda_driver,
}
