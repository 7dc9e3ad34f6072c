"""A loaded model's memory on the device, which can be written over and given back."""

from __future__ import annotations

import mmap
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stoker.backends.torch.hardware import Hardware
from stoker.backends.torch.weights import CHUNK_BYTES, DeviceWeights
from stoker.checkpoint.gpu_array import GpuArray
from stoker.contracts.runner import Block, Tag
from stoker.errors import EngineError
from stoker.graph.heads import is_of_head
from stoker.graph.spec import ModelSpec
from stoker.machine import describe_bytes, trim_heap
from stoker.weights.source import WeightValues
from stoker.weights.writes import Shares, digests


class ModelMemory:
    """The weights and the caches, for sleep and updates. Vectors, which are small, never leave."""

    def __init__(
        self, spec: ModelSpec, hardware: Hardware, weights: DeviceWeights, pools: Sequence[Tensor]
    ) -> None:
        """`pools` has the bytes of each page, and those of each slot."""
        self._pools = pools
        self._hardware, self._weights, self._shares = hardware, weights, Shares(spec)
        own = weights.stacks(lambda weight: not is_of_head(weight))
        self._parts = {
            "weights": Releasable(hardware, own),
            "kv_cache": Releasable(hardware, pools),
        }
        self._head = Releasable(hardware, weights.stacks(is_of_head))  # which no update brings
        self._has_weights = True

    @property
    def is_awake(self) -> bool:
        return not any(part.is_released for part in self._parts.values())

    def write(self, values: WeightValues) -> None:
        self._has_weights = True
        writes = self._shares.of(values, on_host=False)
        for weight, expert in writes.targets:
            self._weights.write(weight, expert, writes)
        if any(isinstance(getattr(each, "array", None), GpuArray) for each in values.values()):
            self._hardware.mark()()  # their giver may then write over them

    def forget_weights(self) -> None:
        self._has_weights = False
        self._parts["weights"].forget()
        if not self._parts["weights"].is_released:
            with self._hardware.running():
                for _, place in self._weights.contents():
                    place.zero_()

    def checksums(self) -> dict[str, str]:
        with self._hardware.running():
            places = self._weights.contents()
            return digests(([weight], _on_host(x)) for weight, stack in places for x in stack)

    def read_cache(self, blocks: Sequence[Block]) -> list[bytes]:
        with self._hardware.running():
            copies = [self._hardware.download(self._pools[x.is_slot][x.number]) for x in blocks]
            self._hardware.mark()()
        return [each.numpy().tobytes() for each in copies]

    def write_cache(self, contents: Mapping[Block, memoryview | bytes]) -> None:
        with self._hardware.running():
            for block, content in contents.items():
                place = self._pools[block.is_slot][block.number]
                self._hardware.upload(np.frombuffer(content, np.uint8), place)

    def sleep(self, tags: Collection[Tag]) -> None:
        with self._hardware.running():
            for tag in tags:
                self._parts[tag].release(keep=tag == "weights" and self._has_weights)
            if "weights" in tags:
                self._head.release(keep=True)
        self._trim()
        if not self._has_weights:  # so the copy of an earlier sleep goes too
            self._hardware.trim_pinned()

    def wake(self, tags: Collection[Tag]) -> None:
        with self._hardware.running():
            for tag in tags:
                self._parts[tag].restore()
            if "weights" in tags:
                self._head.restore()
            if "weights" in tags and not self._has_weights:
                self._weights.clear_orders()
        self._trim()

    def _trim(self) -> None:
        self._hardware.trim()
        trim_heap(collect=False)  # for the small tensors that are gone


class Releasable:
    """The storages of some tensors. They come back at other addresses, under the same views."""

    def __init__(self, hardware: Hardware, tensors: Iterable[Tensor]) -> None:
        self._hardware = hardware
        self._storages = [tensor.untyped_storage() for tensor in tensors]
        self._sizes = [storage.nbytes() for storage in self._storages]
        self._copies: list[Tensor] = []
        self.is_released = False

    def release(self, *, keep: bool) -> None:
        """With `keep`, the contents wait on the host."""
        if self.is_released:
            return
        if keep:
            self._copies = self._copy_to_host()
        self._resize([0] * len(self._sizes))
        self.is_released = True

    def forget(self) -> None:
        self._copies = []

    def restore(self) -> None:
        if not self.is_released:
            return
        try:
            self._resize(self._sizes)
        except RuntimeError as error:
            self._resize([0] * len(self._sizes))
            raise EngineError(
                f"The device lacks the {describe_bytes(sum(self._sizes))} that waking needs: "
                "have the trainer free its memory first, or lower --gpu-memory-utilization."
            ) from error
        for chunk, copy in zip(self._chunks(), self._copies, strict=False):
            chunk.copy_(copy, non_blocking=bool(self._hardware.num_gpus))
        self._copies, self.is_released = [], False

    def _chunks(self) -> list[Tensor]:
        """Their bytes. Torch rounds pinned buffers up to powers of two, so these mostly are."""
        return [x for storage in self._storages for x in torch.split(_bytes(storage), CHUNK_BYTES)]

    def _copy_to_host(self) -> list[Tensor]:
        chunks = self._chunks()
        if self._hardware.num_gpus:  # torch keeps the buffers, so only the first sleep pins them
            copies = list(map(self._hardware.download, chunks))
            self._hardware.mark()()
            return copies
        # Into a mapping of their own: glibc may keep a thread's freed heap, even when asked.
        mapping = mmap.mmap(-1, sum(self._sizes) or 1, mmap.MAP_PRIVATE)
        whole = torch.frombuffer(mapping, dtype=torch.uint8)[: sum(self._sizes)]
        return list(map(Tensor.copy_, whole.split_with_sizes(list(map(len, chunks))), chunks))

    def _resize(self, sizes: list[int]) -> None:
        for storage, size in zip(self._storages, sizes, strict=True):
            storage.resize_(size)


def _on_host(tensor: Tensor) -> NDArray[np.uint8]:
    """Its bytes, row by row. The copy is not pinned, as torch would keep such a buffer."""
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
    return copy.view(torch.uint8).numpy()


def _bytes(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
