"""A loaded model's memory on the device, which can be written over and given back."""

from __future__ import annotations

from collections.abc import Collection

from torch import Tensor

from stoker.backends.torch.device.hardware import Hardware
from stoker.backends.torch.device.weights import DeviceWeights
from stoker.backends.torch.residency import Releasable, trim_heap
from stoker.contracts.runner import Tag
from stoker.graph.backend import Job, WeightValues
from stoker.graph.writes import Shares


class Resident:
    """Vectors, which are small, stay on the device."""

    def __init__(self, job: Job, hardware: Hardware, weights: DeviceWeights, pool: Tensor) -> None:
        self._hardware, self._weights, self._shares = hardware, weights, Shares(job)
        self._parts = {"weights": Releasable(weights.stacks()), "kv_cache": Releasable([pool])}
        self._has_weights = True

    def write(self, values: WeightValues) -> None:
        self._has_weights = True
        writes = self._shares.of(values)
        for weight, expert in writes.targets:
            self._weights.write(weight, expert, writes)

    def forget_weights(self) -> None:
        self._has_weights = False
        self._parts["weights"].forget()

    def sleep(self, tags: Collection[Tag]) -> None:
        with self._hardware.running():
            for tag in tags:
                self._parts[tag].release(keep=tag == "weights" and self._has_weights)
        self._trim()

    def wake(self, tags: Collection[Tag]) -> None:
        with self._hardware.running():
            for tag in tags:
                self._parts[tag].restore()
        self._trim()

    def _trim(self) -> None:
        self._hardware.trim()
        trim_heap()
