"""The slots that a decoder has for LoRA adapters, and which adapter is in each."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np

from stoker.checkpoint.tensors import Tensor
from stoker.config.engine import EngineArgs
from stoker.contracts.batch import Batch
from stoker.contracts.runner import StepLimits
from stoker.errors import Problems, StartError
from stoker.graph.lora import adaptable, factors
from stoker.graph.ops import Weight
from stoker.loader.check import CheckedStart
from stoker.loader.lora import peft
from stoker.loader.lora.adapter import AdapterBinder, LoraAdapter
from stoker.lora.request import LoRARequest
from stoker.weights.source import WeightValues

USUAL_RANK, MOST_SLOTS = 16, 8  # unless the flags say otherwise


class LoraSlots:
    """The number and rank of a decoder's slots, and the adapters that it starts with."""

    def __init__(self, args: EngineArgs, checked: CheckedStart, problems: Problems) -> None:
        model = checked.decoder
        self._args, self._dtype = args, model.dtype
        self._binder = AdapterBinder(
            model, args.lora_target_modules, has_tower=bool(checked.encoder)
        )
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

    def new_table(self) -> SlotTable:
        return SlotTable(self.count, self.values)

    def read(
        self, request: LoRARequest, source: Callable[[], peft.StoredAdapter] | None = None
    ) -> LoraAdapter:
        """Read and check an adapter, by default from the request's path. Raises `StartError`."""
        try:
            path, hub_cache = request.lora_path, self._args.download_dir
            stored = source() if source else peft.open_files(path, hub_cache)
            return self._binder.bind(request, stored, self._max_rank)
        except StartError as error:
            raise StartError(f"The adapter {request.lora_name!r:.200}: {error}") from None

    def values(self, adapter: LoraAdapter, slot: int) -> WeightValues:
        """The weights that fill a whole slot, so that nothing is left of its last adapter."""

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
            for matrix in self._binder.matrices
            for weight, own in zip(
                factors(matrix, self.count, self.rank),
                adapter.pairs.get(matrix, (None, None)),
                strict=True,
            )
        }


class SlotTable:
    """Which adapter is in each slot of one replica. The least recently used makes way.

    The scheduler never puts more adapters in a step than there are slots.
    """

    def __init__(self, count: int, values: Callable[[LoraAdapter, int], WeightValues]) -> None:
        self._count, self._values = count, values
        self._slots: dict[bytes, int] = {}  # by key, the least recently used first

    def assign(self, batch: Batch, write: Callable[[WeightValues], None]) -> None:
        """Give each span its adapter's slot, and `write` the adapters that have none."""
        wanted = {span.adapter.key: span.adapter for span in batch if span.adapter}
        for key in wanted.keys() & self._slots.keys():
            self._slots[key] = self._slots.pop(key)
        for key, adapter in wanted.items():
            if key not in self._slots:
                assert isinstance(adapter, LoraAdapter)
                slot = self._free_slot()
                write(self._values(adapter, slot))
                self._slots[key] = slot
        for span in batch:
            span.adapter_slot = self._slots[span.adapter.key] if span.adapter else 0

    def clear(self) -> None:
        self._slots.clear()

    def _free_slot(self) -> int:
        """The lowest that holds no adapter, if need be after an eviction. They count from 1."""
        if len(self._slots) == self._count:
            del self._slots[next(iter(self._slots))]
        return min(set(range(1, self._count + 1)).difference(self._slots.values()))
