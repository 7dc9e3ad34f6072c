"""Memory that can be given back and taken again, while every view of it stays the same object."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Iterable
from contextlib import suppress

import torch
from torch import Tensor

from stoker.errors import EngineError
from stoker.machine import describe_bytes


class Releasable:
    """The storages of some tensors. They come back at other addresses."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._storages = [tensor.untyped_storage() for tensor in tensors]
        self._sizes = [storage.nbytes() for storage in self._storages]
        self._copies: list[Tensor] = []
        self._is_released = False

    def release(self, *, keep: bool) -> None:
        """With `keep`, the contents wait on the host."""
        if self._is_released:
            return
        if keep:
            self._copies = self._copy_to_host()
        self._resize([0] * len(self._sizes))
        self._is_released = True

    def forget(self) -> None:
        self._copies = []

    def restore(self) -> None:
        if not self._is_released:
            return
        try:
            self._resize(self._sizes)
        except RuntimeError as error:
            self._resize([0] * len(self._sizes))
            raise EngineError(
                f"The device lacks the {describe_bytes(sum(self._sizes))} that waking needs: "
                "have the trainer free its memory first, or lower --gpu-memory-utilization."
            ) from error
        for storage, copy in zip(self._storages, self._copies, strict=False):
            _bytes(storage).copy_(copy)
        self._copies, self._is_released = [], False

    def _copy_to_host(self) -> list[Tensor]:
        """Into a mapping of their own: glibc may keep a thread's freed heap, even when asked."""
        mapping = mmap.mmap(-1, sum(self._sizes) or 1, mmap.MAP_PRIVATE)
        whole = torch.frombuffer(mapping, dtype=torch.uint8)[: sum(self._sizes)]
        parts = zip(whole.split_with_sizes(self._sizes), self._storages, strict=True)
        return [part.copy_(_bytes(storage)) for part, storage in parts]

    def _resize(self, sizes: list[int]) -> None:
        for storage, size in zip(self._storages, sizes, strict=True):
            storage.resize_(size)


def trim_heap() -> None:
    """glibc keeps the memory of small tensors that are gone, unless it is asked."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def _bytes(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
