"""The limits of the device that a model is planned for."""

from __future__ import annotations

from stoker.backends.cpu import ceilings as cpu
from stoker.backends.cpu.backend import CpuBackend
from stoker.backends.cpu.ceilings import Ceilings
from stoker.config.engine import EngineArgs
from stoker.loader.plan import ModelPlan


def ceilings_for(args: EngineArgs, planned: ModelPlan) -> Ceilings | None:
    """A CPU's are those of our own kernels, so they say nothing about PyTorch there."""
    if isinstance(planned.backend, CpuBackend):
        return cpu.measure_ceilings(args.isa, planned.dtype, args.threads)
    if str(planned.backend.device) == "cpu":
        return None
    from stoker.backends.torch.ceilings import measure_ceilings

    return Ceilings(*measure_ceilings(str(planned.backend.device), planned.dtype))
