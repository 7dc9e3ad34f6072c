"""The slots that a decoder has for LoRA adapters, and which adapter is in each."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

import numpy as np

from stoker.checkpoint.tensors import Tensor
from stoker.config.engine import EngineArgs
from stoker.contracts.batch import Batch
from stoker.contracts.runner import StepLimits
from stoker.errors import Problems, StartError
from stoker.graph.lora import ALL, LINEAR, adaptable, factors, target_of
from stoker.graph.ops import Weight
from stoker.loader.check import CheckedStart
from stoker.loader.lora import peft
from stoker.loader.lora.adapter import AdapterBinder, BoundAdapter, LoraAdapter, Room
from stoker.lora.request import LoRARequest
from stoker.weights.source import WeightValues

USUAL_RANK, MOST_SLOTS = 16, 8  # unless the flags say otherwise


class LoraSlots:
    """What a decoder's slots hold, and the adapters that it starts with.

    Where the flags do not say, the slots fit those adapters.
    """

    def __init__(self, args: EngineArgs, checked: CheckedStart, problems: Problems) -> None:
        model, named = checked.decoder, args.lora_target_modules
        self._args, self._dtype = args, model.dtype
        self._binder = binder = AdapterBinder(model, has_tower=bool(checked.encoder))
        problems += (
            f"--lora-target-modules names {name!r}, but this model has no such layer that can "
            "take an adapter: leave it out."
            for name in named
            if not adaptable(model.graph, [name])
        )
        self.first: list[BoundAdapter] = []  # for the store to take
        offered = Room(adaptable(model.graph, named or [ALL]), args.max_lora_rank, has_dora=True)
        for number, module in enumerate(args.lora_modules, 1):
            request = LoRARequest(module.name, number, module.path, module.base_model_name)
            with problems.gathering(), _naming(request):
                files = peft.open_files(module.path, args.download_dir, args.hf_token)
                self.first.append(binder.bind(request, files, offered))
        adapted = {matrix for each in self.first for matrix, _ in each.adapter.pairs}
        needed = {LINEAR, *(target_of(matrix, binder.roles[matrix]) for matrix in adapted)}
        self.targets = tuple(named or sorted(needed))
        self.count = args.max_loras or min(max(1, len(args.lora_modules)), MOST_SLOTS)
        self.rank = args.max_lora_rank or max([USUAL_RANK, *(each.rank for each in self.first)])
        has_dora = args.enable_dora or any(each.magnitudes for each in self.first)
        self._room = Room(adaptable(model.graph, self.targets), self.rank, has_dora)

    @property
    def summary(self) -> str:
        names = ", ".join(repr(module.name) for module in self._args.lora_modules)
        where = "" if self.targets == (LINEAR,) else f", on {' '.join(self.targets)}"
        where += ", with DoRA" * self._room.has_dora
        return f"{self.count} at once, of rank {self.rank} at most{where}{names and ': '}{names}"

    def with_room(self, limits: StepLimits) -> StepLimits:
        return replace(
            limits,
            max_adapters=self.count,
            max_adapter_rank=self.rank,
            adapter_targets=self.targets,
            has_dora=self._room.has_dora,
        )

    def new_table(self) -> SlotTable:
        return SlotTable(self.count, self.values)

    def take_first(self) -> list[LoraAdapter]:
        """Once the model's weights are here. Raises `StartError`."""
        adapters = []
        while self.first:  # none stays here, or removing it would free nothing
            with _naming(self.first[0].adapter.request):
                adapters.append(self._binder.complete(self.first.pop(0)))
        return adapters

    def read(
        self, request: LoRARequest, source: Callable[[], peft.StoredAdapter] | None = None
    ) -> LoraAdapter:
        """Read and check an adapter, by default from the request's path. Raises `StartError`."""
        with _naming(request):
            path, hub_cache = request.lora_path, self._args.download_dir
            files = source() if source else peft.open_files(path, hub_cache, self._args.hf_token)
            return self._binder.complete(self._binder.bind(request, files, self._room))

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

        values: dict[tuple[Weight, int], Tensor] = {}
        for matrix in self._room.matrices:
            is_table = self._binder.roles[matrix] == "embedding"
            down, up, *scaling = factors(matrix, self.count, self.rank, is_table=is_table)
            for expert in range(matrix.experts or 1):
                pair = adapter.pairs.get((matrix, expert), (None, None))
                for weight, own in zip((down, up), pair, strict=True):
                    values[weight, expert * self.count + slot - 1] = padded(own, weight)
            if self._room.has_dora:
                plain = (np.full(each.shape, each.default, np.float32) for each in scaling)
                for weight, array in zip(scaling, adapter.scalings.get(matrix, plain), strict=True):
                    values[weight, slot - 1] = Tensor("float32", array)
        return values


@contextmanager
def _naming(request: LoRARequest) -> Iterator[None]:
    try:
        yield
    except StartError as error:
        raise StartError(f"The adapter {request.lora_name!r:.200}: {error}") from None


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
