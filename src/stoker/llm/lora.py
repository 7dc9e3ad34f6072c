"""The adapters in the host's memory. A request holds on to its own, whatever happens here."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from stoker.errors import RequestError, StartError
from stoker.llm.request import PreparedRequest
from stoker.lora.request import LoRARequest
from stoker.sampling_params import invalid

if TYPE_CHECKING:
    from stoker.checkpoint.tensors import Tensor
    from stoker.loader.lora.adapter import LoraAdapter as LoraAdapter
    from stoker.loader.lora.peft import StoredAdapter
    from stoker.loader.lora.slots import LoraSlots

SomeRequests = LoRARequest | Sequence[LoRARequest | None] | None


class Adapters:
    """A model's LoRA adapters: those that were added, by name, and a cache of those of requests.

    Safe on any thread. Its methods raise `RequestError`, and then have changed nothing.
    """

    def __init__(self, slots: LoraSlots | None, cache_size: int | None) -> None:
        self._slots, self._cache_size = slots, max(cache_size or 8, slots.count if slots else 0)
        first = slots.take_first() if slots else []
        # Replaced and never changed, so that readers need no lock.
        self.named: Mapping[str, LoraAdapter] = {each.request.lora_name: each for each in first}
        self._from_tensors: set[str] = set()
        self._cached: dict[tuple[str, int, str], LoraAdapter] = {}  # the least recent first
        self._lock, self._reading = threading.Lock(), threading.Lock()

    @property
    def ids(self) -> set[int]:
        with self._lock:
            adapters = (*self.named.values(), *self._cached.values())
            return {each.request.lora_int_id for each in adapters}

    def add(
        self,
        request: LoRARequest,
        *,
        tensors: Mapping[str, Tensor] | None = None,
        config: Mapping[str, Any] | None = None,
    ) -> None:
        """From its path, or from PEFT's tensors and config. It replaces any of its name or id."""
        from stoker.loader.lora.peft import in_memory

        source = None if tensors is None else lambda: in_memory(config or {}, tensors)
        adapter, name = self._read(request, source), request.lora_name
        with self._lock:
            self._keep(lambda other: other.lora_int_id != request.lora_int_id)
            self.named = {**self.named, name: adapter}
            self._from_tensors = self._from_tensors - {name} | ({name} if source else set())

    def remove(self, lora_int_id: int) -> bool:
        with self._lock:
            return self._keep(lambda request: request.lora_int_id != lora_int_id)

    def attach(
        self, prompts: Sequence[PreparedRequest], requests: SomeRequests
    ) -> list[PreparedRequest]:
        """The prompts with one adapter for all, or with one or None for each."""
        if not isinstance(requests, list | tuple):
            requests = [requests] * len(prompts)  # type: ignore[list-item]
        if len(requests) != len(prompts):
            raise RequestError(
                f"lora_request has {len(requests)} entries for {len(prompts)} prompts: give one "
                "LoRARequest, or as many.",
                "lora_request",
            )
        distinct = dict.fromkeys(_checked(each) for each in requests if each is not None)
        found = {request: self._find(request) for request in distinct}
        return [
            with_adapter(prepared, found[request] if request else None)
            for prepared, request in zip(prompts, requests, strict=True)
        ]

    def _find(self, request: LoRARequest) -> LoraAdapter:
        name, number, path = key = request.lora_name, request.lora_int_id, request.lora_path
        if (added := self.named.get(name)) and added.request.lora_int_id == number:
            if name in self._from_tensors:
                return added
            if path in ("", added.request.lora_path):
                if request.load_inplace:
                    self.add(added.request)
                return self.named.get(name, added)
        if not request.load_inplace and (adapter := self._recall(key)):
            return adapter
        with self._reading:  # many requests tend to bring a new adapter at once
            adapter = None if request.load_inplace else self._recall(key)
            adapter = adapter or self._read(request)
            with self._lock:
                self._cached.pop(key, None)
                self._cached[key] = adapter
                if len(self._cached) > self._cache_size:
                    del self._cached[next(iter(self._cached))]
        return adapter

    def _recall(self, key: tuple[str, int, str]) -> LoraAdapter | None:
        with self._lock:
            if adapter := self._cached.pop(key, None):
                self._cached[key] = adapter
            return adapter

    def _keep(self, stays: Callable[[LoRARequest], bool]) -> bool:
        """Says whether any went."""
        count = len(self.named) + len(self._cached)
        self.named = {name: each for name, each in self.named.items() if stays(each.request)}
        self._cached = {key: each for key, each in self._cached.items() if stays(each.request)}
        return len(self.named) + len(self._cached) < count

    def _read(
        self, request: LoRARequest, source: Callable[[], StoredAdapter] | None = None
    ) -> LoraAdapter:
        if self._slots is None:
            raise RequestError(
                "The model has no slots for adapters: start it with --enable-lora "
                "(in Python, enable_lora=True).",
                "lora_request",
            )
        try:
            return self._slots.read(_checked(request), source)
        except StartError as error:
            raise RequestError(str(error), "lora_path") from None


def with_adapter(prepared: PreparedRequest, adapter: LoraAdapter | None) -> PreparedRequest:
    if adapter is None:
        return prepared
    requests = [replace(request, adapter=adapter) for request in prepared.requests]
    return replace(prepared, requests=requests, lora_request=adapter.request)


def _checked(request: object) -> LoRARequest:
    if not isinstance(request, LoRARequest):
        raise invalid("lora_request", "a LoRARequest", request)
    return request
