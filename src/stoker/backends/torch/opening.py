"""From the settings to a backend that is known to work. Torch is imported only once it is."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from typing import TYPE_CHECKING

from stoker.backends.torch.selftest import suite
from stoker.backends.torch.selftest.child import Outcome, failure
from stoker.backends.torch.triton import kernels_to_try
from stoker.config.engine import EngineArgs
from stoker.graph.ops import Graph

if TYPE_CHECKING:
    from stoker.backends.torch.backend import TorchBackend
    from stoker.backends.torch.hardware import Hardware

log = logging.getLogger("stoker")


def open_device(
    args: EngineArgs, setup: suite.Setup, graphs: Iterable[Graph]
) -> TorchBackend | Outcome:
    """A backend that has passed its self-test for these graphs, or why torch cannot use it."""

    def open_hardware() -> Hardware:
        from stoker.backends.torch import hardware

        return hardware.open_hardware(setup.device)

    triton = args.backend == "triton" or (args.backend == "auto" and setup.device != "mps")
    pads = triton and not args.enforce_eager
    checks = ["torch", "triton", *kernels_to_try(graphs)] if triton else ["torch"]
    checks += ["graphs"] if pads else []
    outcomes = suite.run(setup, checks, lambda: open_hardware().identity)
    failures = {check: each for check, each in outcomes.items() if each.status != "works"}
    if "torch" in failures:
        return failures["torch"]
    try:
        hardware = open_hardware()
        hardware.memory()  # the first call that needs room on the GPU
    except (ImportError, OSError, RuntimeError) as error:
        return failure(error)

    from stoker.backends.torch.backend import Buckets, TorchBackend
    from stoker.backends.torch.kernel_set import KernelSet

    if args.isa != "auto":
        log.warning("--isa has no effect: the model does not run on the CPU kernels.")
    if setup.invariant and not triton:
        log.warning("--batch-invariant has no effect: it needs the Triton kernels.")
    kernels = KernelSet(triton=triton, graphs=pads, invariant=setup.invariant, strict=args.strict)
    kernels.give_up(failures)
    buckets = Buckets(args.cudagraph_capture_sizes if pads else (), args.max_cudagraph_capture_size)
    return TorchBackend(
        hardware, kernels, buckets, async_scheduling=args.async_scheduling, threads=args.threads
    )
