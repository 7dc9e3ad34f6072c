"""Chooses the backend and the device that a model runs on."""

from __future__ import annotations

from stoker.errors import StartError
from stoker.graph.backend import Backend
from stoker.settings.engine import EngineArgs


def open_backend(args: EngineArgs, dtype: str) -> Backend:
    if args.backend != "torch":
        from stoker.backends.cpu.backend import CpuBackend

        return CpuBackend(args.isa, dtype, args.threads, args.strict)
    try:
        from stoker.backends.torch.backend import TorchBackend
    except (ImportError, OSError) as error:
        missing = getattr(error, "name", None) == "torch"
        fix = "install stoker's `gpu` extra" if missing else "`stoker doctor` says how to mend it"
        raise StartError(
            f"--backend torch needs PyTorch, which cannot be imported ({error}): {fix}."
        ) from error
    return TorchBackend(args.threads)
