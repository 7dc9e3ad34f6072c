"""How many slots a model gets, and the adapters that it starts with."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np

from stoker.checkpoint.tensors import Tensor
from stoker.contracts.runner import StepLimits
from stoker.errors import Problems, StartError
from stoker.graph.lora import adaptable, factors
from stoker.graph.ops import Weight
from stoker.llm.lora import peft
from stoker.llm.lora.adapter import Fitter, LoraAdapter
from stoker.loader.check import CheckedModel
from stoker.lora.request import LoRARequest
from stoker.weights.source import WeightValues

USUAL_RANK, MOST_SLOTS = 16, 8  # unless the flags say otherwise


class PlannedSlots:
    def __init__(self, model: CheckedModel, problems: Problems) -> None:
        self._args = args = model.args
        self._dtype, self._fitter = model.dtype, Fitter(model)
        self._max_rank = args.max_lora_rank
        problems += (
            f"--lora-target-modules names {name!r}, but this model has no such layer that can "
            "take an adapter: leave it out."
            for name in args.lora_target_modules
            if not adaptable(model.graph, [name])
        )
        self.first: list[LoraAdapter] = []  # for the store to take
        for number, module in enumerate(args.lora_modules, 1):
            with problems.gathering():
                request = LoRARequest(module.name, number, module.path, module.base_model_name)
                self.first.append(self.read(request))
        self.count = args.max_loras or min(max(1, len(args.lora_modules)), MOST_SLOTS)
        self.rank = args.max_lora_rank or max([USUAL_RANK, *(each.rank for each in self.first)])
        self._max_rank = self.rank

    @property
    def summary(self) -> str:
        names = ", ".join(repr(module.name) for module in self._args.lora_modules)
        return f"{self.count} at once, of rank {self.rank} at most{names and ': '}{names}"

    def with_room(self, limits: StepLimits) -> StepLimits:
        return replace(limits, max_adapters=self.count, max_adapter_rank=self.rank)

    def read(
        self, request: LoRARequest, source: Callable[[], peft.Stored] | None = None
    ) -> LoraAdapter:
        """From the request's path by default. Raises `StartError`."""
        try:
            path, hub_cache = request.lora_path, self._args.download_dir
            stored = source() if source else peft.open_files(path, hub_cache)
            return self._fitter.fit(request, stored, self._max_rank)
        except StartError as error:
            raise StartError(f"The adapter {request.lora_name!r:.200}: {error}") from None

    def values(self, adapter: LoraAdapter, slot: int) -> WeightValues:
        """All of a slot, so that nothing is left of the adapter that was there."""

        @cache
        def zeros(shape: tuple[int, ...]) -> Tensor:
            bits = "uint16" if self._dtype == "bfloat16" else self._dtype
            return Tensor(self._dtype, np.zeros(shape, bits))

        def padded(own: Tensor | None, weight: Weight) -> Tensor:
            if own is None or own.array.shape == weight.shape:
                return own or zeros(weight.shape)
            array = zeros(weight.shape).array.copy()
            array[: own.array.shape[0], : own.array.shape[1]] = own.array
            return Tensor(self._dtype, array)

        return {
            (weight, slot - 1): padded(own, weight)
            for matrix in self._fitter.matrices
            for weight, own in zip(
                factors(matrix, self.count, self.rank),
                adapter.pairs.get(matrix, (None, None)),
                strict=True,
            )
        }
