"""Loads native code to see whether it works. Each probe gets a process, which it may kill."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec

from stoker.backends.torch.selftest.child import Outcome, try_in_child

TIMEOUT_SECONDS = 60


def probe(name: str) -> Outcome:
    """Runs one of `PROBES` in a child process."""
    return try_in_child(__name__, [name], [], TIMEOUT_SECONDS)[name]


def attempt(name: str) -> str | None:
    """What the child runs. It returns a description, or None if the thing is not installed."""
    return PROBES[name]()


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
    for device in devices:  # this raises where the driver is too old, or the GPU too new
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
