"""Chooses the backend and the device that a model runs on."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from stoker import machine
from stoker.backends.base import Backend
from stoker.config.engine import EngineArgs
from stoker.errors import StartError
from stoker.loader.model import CheckedModel

log = logging.getLogger("stoker")

CACHE_DTYPES = {"auto": None, "fp8_e4m3": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2"}


def wants_gpu(args: EngineArgs) -> bool:
    if args.device != "auto":
        return args.device != "cpu"
    return args.backend == "triton" or (args.backend == "auto" and machine.has_gpu())


def nth_gpu(device: str, number: int) -> str:
    """The device that comes so many after the one that --device names."""
    kind, _, first = device.partition(":")
    return f"cuda:{int(first or 0) + number}" if kind in ("cuda", "auto") else device


def open_backend(
    args: EngineArgs,
    dtype: str,
    gpu: int = 0,
    models: Sequence[CheckedModel] = (),
    *,
    plans_only: bool = False,
) -> Backend:
    """The backend that the flags ask for. On a CPU, that imports no torch unless they name it.

    `gpu` counts from the one that --device names. A GPU's self-test covers the ops and formats of
    `models`. With `plans_only` it will run nothing, and leaves a GPU to other processes.
    """
    device, backend = args.device, args.backend
    if device == "auto":
        device = "cuda" if wants_gpu(args) else "cpu"
    if device != "cpu" and backend == "cpu":
        raise StartError(f"--backend cpu contradicts --device {device}: drop one of them.")
    is_device = device != "cpu" or backend == "triton"
    if args.watermarking and (is_device or backend == "torch"):
        raise StartError(
            "--watermark-config is not supported on a GPU or with --backend torch: "
            "drop it, or run with --device cpu --backend cpu."
        )
    if is_device and (
        opened := _open_device(args, nth_gpu(device, gpu), dtype, models, plans_only)
    ):
        return opened

    sizes = args.cudagraph_capture_sizes or args.max_cudagraph_capture_size
    if sizes or args.cudagraph_capture_at_start:
        log.warning("A setting of CUDA graphs has no effect: the model runs on the CPU.")
    if backend == "torch":
        return _open_plain_torch(args)
    from stoker.backends.cpu.backend import CpuBackend

    return CpuBackend(args.isa, dtype, args.threads, args.strict)


def _open_device(
    args: EngineArgs, device: str, dtype: str, models: Sequence[CheckedModel], plans_only: bool
) -> Backend | None:
    """The torch backend on that device, or None if it fails and the CPU may take its place."""
    from stoker.backends.torch.opening import open_device
    from stoker.backends.torch.selftest import fallbacks
    from stoker.backends.torch.selftest.child import Outcome
    from stoker.backends.torch.selftest.suite import Setup

    cache_dtype = CACHE_DTYPES.get(args.kv_cache_dtype, args.kv_cache_dtype) or dtype
    setup = Setup(device, dtype, cache_dtype, args.batch_invariant)
    graphs = [model.running_graph for model in models]
    forms = [model.quantizations for model in models]
    opened = open_device(args, setup, graphs, forms, plans_only=plans_only)
    if not isinstance(opened, Outcome):
        return opened
    if (args.device, args.backend) != ("auto", "auto"):
        raise StartError("{}. {}".format(*fallbacks.describe(["torch"], opened)))
    fallbacks.announce(["torch"], opened, strict=args.strict)
    return None


def _open_plain_torch(args: EngineArgs) -> Backend:
    try:
        from stoker.backends.torch.backend import plain_cpu_backend
    except (ImportError, OSError) as error:
        missing = getattr(error, "name", None) == "torch"
        fix = "install stoker's `gpu` extra" if missing else "`stoker doctor` says how to mend it"
        raise StartError(
            f"--backend torch needs PyTorch, which cannot be imported ({error}): {fix}."
        ) from error
    if args.batch_invariant:
        log.warning("--batch-invariant has no effect: PyTorch's products depend on the batch.")
    return plain_cpu_backend(args.threads)
