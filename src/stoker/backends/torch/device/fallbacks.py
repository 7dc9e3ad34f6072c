"""The one line for each step down the ladder: what failed, what runs instead, and the cure."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from stoker.backends.cures import cure, known_cure
from stoker.backends.probing import Outcome
from stoker.errors import StartError

log = logging.getLogger("stoker")

_OUR_FAULT = (
    "Try another version of torch with its own Triton, and please report this with the output of "
    "`stoker doctor`, which also checks again."
)


def describe(rungs: Sequence[str], outcome: Outcome) -> tuple[str, str]:
    """The start of a sentence about the fault, and whole sentences about its cause and cure."""
    detail = outcome.detail.rstrip(".")
    if "torch" in rungs:
        return f"PyTorch cannot use the GPU ({detail})", cure(outcome, "reinstall torch")
    if "triton" in rungs:
        reinstall = "reinstall torch, which brings its own Triton"
        return f"Triton cannot run ({detail})", cure(outcome, reinstall)
    advice = known_cure(outcome, "reinstall torch") or _OUR_FAULT
    if list(rungs) == ["graphs"]:
        return f"A CUDA graph cannot be captured ({detail})", f"{advice} --enforce-eager skips it."
    kernels = f"kernel{'s' * (len(rungs) > 1)} for {', '.join(rungs)}"
    return f"The Triton {kernels} failed ({detail})", advice


def announce(
    rungs: Sequence[str],
    outcome: Outcome,
    *,
    strict: bool,
    loses_graphs: bool = False,
    loses_invariance: bool = False,
) -> None:
    fault, advice = describe(rungs, outcome)
    if strict:
        raise StartError(f"{fault}, and --strict allows nothing slower. {advice}")
    instead = "slower plain PyTorch runs instead"
    if "torch" in rungs:
        instead, advice = "the model runs on the CPU", f"{advice} --device cpu skips the attempt."
    elif list(rungs) == ["graphs"]:
        instead = "steps run without, which is slower"
    instead += ", without CUDA graphs" * loses_graphs
    instead += ", and --batch-invariant no longer holds" * loses_invariance
    log.warning(f"{fault}, so {instead}. {advice}")
