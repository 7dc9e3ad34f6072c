"""Gives each adapter of a step a slot, and writes those that have none over the least recent."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection

from stoker.contracts.batch import Batch, Sample
from stoker.contracts.runner import Runner, Tag, Watched
from stoker.errors import EngineError
from stoker.llm.lora.adapter import LoraAdapter
from stoker.llm.lora.plan import PlannedSlots
from stoker.weights.source import WeightValues


class AdapterRunner:
    """The scheduler never puts more adapters in a step than there are slots."""

    def __init__(self, inner: Runner, planned: PlannedSlots) -> None:
        self.inner, self._planned = inner, planned
        self._slots: dict[bytes, int] = {}  # by key, the least recently used first
        self._num_in_flight = 0
        self._collected: deque[list[Sample]] = deque()  # ahead of time, to make way for a write

    def submit(self, batch: Batch) -> None:
        wanted = {span.adapter.key: span.adapter for span in batch if span.adapter}
        for key in wanted.keys() & self._slots.keys():
            self._slots[key] = self._slots.pop(key)
        for key, adapter in wanted.items():
            if key not in self._slots:
                assert isinstance(adapter, LoraAdapter)
                self._swap_in(adapter)
        for span in batch:
            span.adapter_slot = self._slots[span.adapter.key] if span.adapter else 0
        self.inner.submit(batch)
        self._num_in_flight += 1

    def collect(self) -> list[Sample]:
        return self._collected.popleft() if self._collected else self._collect()

    def write(self, values: WeightValues) -> None:
        self.inner.write(values)

    def forget_weights(self) -> None:
        self._slots.clear()
        self.inner.forget_weights()

    def sleep(self, tags: Collection[Tag]) -> None:
        self.inner.sleep(tags)

    def wake(self, tags: Collection[Tag]) -> None:
        self.inner.wake(tags)

    def watch(self, on_failure: Callable[[EngineError], None]) -> None:
        if isinstance(self.inner, Watched):
            self.inner.watch(on_failure)

    def close(self) -> None:
        self.inner.close()

    def _collect(self) -> list[Sample]:
        self._num_in_flight -= 1
        return self.inner.collect()

    def _swap_in(self, adapter: LoraAdapter) -> None:
        while self._num_in_flight:
            self._collected.append(self._collect())
        slot = len(self._slots) + 1
        if slot > self._planned.count:
            slot = self._slots.pop(next(iter(self._slots)))
        self.inner.write(self._planned.values(adapter, slot))
        self._slots[adapter.key] = slot
