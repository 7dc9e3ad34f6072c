"""From the settings to a backend that is known to work. Torch is imported only once it is."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from stoker.backends.probing import Outcome, failure
from stoker.backends.torch.device import ladder
from stoker.settings.engine import EngineArgs

if TYPE_CHECKING:
    from stoker.backends.torch.device.backend import DeviceBackend
    from stoker.backends.torch.device.hardware import Hardware

log = logging.getLogger("stoker")


def open_device(args: EngineArgs, setup: ladder.Setup) -> DeviceBackend | Outcome:
    """Or why torch cannot use the device."""

    def open_hardware() -> Hardware:
        from stoker.backends.torch.device import hardware

        return hardware.open_hardware(setup.device)

    triton = args.backend == "triton" or (args.backend == "auto" and setup.device != "mps")
    pads = triton and not args.enforce_eager
    rungs = ladder.RUNGS[: None if pads else -1] if triton else ladder.RUNGS[:1]
    outcomes = ladder.climb(setup, rungs, lambda: open_hardware().identity)
    failures = {rung: each for rung, each in outcomes.items() if each.status != "works"}
    if "torch" in failures:
        return failures["torch"]
    try:
        hardware = open_hardware()
        hardware.memory()  # the first call that needs room on the card
    except (ImportError, OSError, RuntimeError) as error:
        return failure(error)

    from stoker.backends.torch.device.backend import Buckets, DeviceBackend
    from stoker.backends.torch.device.kernel_set import KernelSet

    if args.isa != "auto":
        log.warning("--isa has no effect: the model does not run on the CPU kernels.")
    if setup.invariant and not triton:
        log.warning("--batch-invariant has no effect: it needs the Triton kernels.")
    kernels = KernelSet(triton=triton, graphs=pads, invariant=setup.invariant, strict=args.strict)
    kernels.give_up(failures)
    buckets = Buckets(args.cudagraph_capture_sizes if pads else (), args.max_cudagraph_capture_size)
    return DeviceBackend(
        hardware, kernels, buckets, async_scheduling=args.async_scheduling, threads=args.threads
    )
