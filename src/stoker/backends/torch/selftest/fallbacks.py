"""The one line for each fallback: what failed, what runs instead, and the hint."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from stoker.backends.torch.selftest.child import Outcome
from stoker.backends.torch.selftest.hints import hint, known_hint
from stoker.errors import StartError

log = logging.getLogger("stoker")

_OUR_FAULT = (
    "Try another version of torch with its own Triton, and please report this with the output of "
    "`stoker doctor`, which also checks again."
)


def describe(checks: Sequence[str], outcome: Outcome) -> tuple[str, str]:
    """The start of a sentence about the fault, and whole sentences about its cause and hint."""
    detail = outcome.detail.rstrip(".")
    if "torch" in checks:
        return f"PyTorch cannot use the GPU ({detail})", hint(outcome, "reinstall torch")
    if "triton" in checks:
        reinstall = "reinstall torch, which brings its own Triton"
        return f"Triton cannot run ({detail})", hint(outcome, reinstall)
    advice = known_hint(outcome, "reinstall torch") or _OUR_FAULT
    if list(checks) == ["graphs"]:
        return f"A CUDA graph cannot be captured ({detail})", f"{advice} --enforce-eager skips it."
    kernels = f"kernel{'s' * (len(checks) > 1)} for {', '.join(checks)}"
    return f"The Triton {kernels} failed ({detail})", advice


def announce(
    checks: Sequence[str],
    outcome: Outcome,
    *,
    strict: bool,
    loses_graphs: bool = False,
    loses_invariance: bool = False,
) -> None:
    """Logs what runs in place of the failed checks, or with `strict` raises a `StartError`."""
    fault, advice = describe(checks, outcome)
    if strict:
        raise StartError(f"{fault}, and --strict allows nothing slower. {advice}")
    instead = "slower plain PyTorch runs instead"
    if "torch" in checks:
        instead, advice = "the model runs on the CPU", f"{advice} --device cpu skips the attempt."
    elif list(checks) == ["graphs"]:
        instead = "steps run without, which is slower"
    instead += ", without CUDA graphs" * loses_graphs
    instead += ", and --batch-invariant no longer holds" * loses_invariance
    log.warning(f"{fault}, so {instead}. {advice}")
