"""Each op from Triton, for as long as that works, and otherwise from its twin."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

import torch

from stoker.backends.probing import Outcome, failure
from stoker.backends.torch import twins
from stoker.backends.torch.device import fallbacks
from stoker.backends.torch.kernels.interface import MODULES


def kernel(name: str) -> Callable[..., Any]:
    module = import_module(f"stoker.backends.torch.kernels.{MODULES[name]}")
    function: Callable[..., Any] = getattr(module, name)
    return function


class KernelSet:
    """It has the methods of `Ops`.

    A kernel that passed its trial may yet fail to compile for a model's own sizes. That happens
    before anything is launched, so the twin can take over in the middle of a step.
    """

    def __init__(
        self, *, triton: bool, graphs: bool, invariant: bool = False, strict: bool = False
    ) -> None:
        self.plain = set() if triton else set(MODULES)
        self.invariant, self._graphs, self._strict = invariant, graphs, strict

    @property
    def can_capture(self) -> bool:
        return self._graphs and self.plain.isdisjoint(twins.READ_BACK)

    def give_up(self, failures: Mapping[str, Outcome]) -> None:
        """The keys are rungs of the ladder."""
        for outcome in dict.fromkeys(failures.values()):
            rungs = [rung for rung, own in failures.items() if own == outcome]
            could_capture = self.can_capture
            lost = MODULES.keys() if "triton" in rungs else MODULES.keys() & rungs
            fallbacks.announce(
                rungs,
                outcome,
                loses_graphs=could_capture and not twins.READ_BACK.isdisjoint(lost),
                loses_invariance=self.invariant and bool(lost),
                strict=self._strict,
            )
            self.plain.update(lost)
            self._graphs &= "graphs" not in rungs

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in MODULES:
            raise AttributeError(name)
        twin: Callable[..., Any] = getattr(twins, name)
        loaded = None

        def call(*arguments: Any, **keywords: Any) -> Any:
            nonlocal loaded
            if name not in self.plain:
                try:
                    loaded = loaded or kernel(name)
                    return loaded(*arguments, **keywords)
                except torch.OutOfMemoryError:
                    raise  # the twin would need more
                except Exception as error:
                    self.give_up({name: failure(error)})
            return twin(*arguments, **keywords)

        setattr(self, name, call)
        return call
