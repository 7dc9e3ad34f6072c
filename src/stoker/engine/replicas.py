"""One engine, or several copies of it behind one interface."""

from __future__ import annotations

import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import groupby, takewhile
from typing import Any, Protocol

from stoker.contracts.runner import Runner, Tag
from stoker.engine.core import PauseMode
from stoker.engine.messages import EngineStats, Report, Request, Update
from stoker.errors import EngineError

_STRIDE = 64  # tokens
_SLACK = 2  # a cached prefix is worth this many more sequences, and a quarter, than the least


class EngineHandle(Protocol):
    """An `Engine`, or what stands for one in another process."""

    failure: BaseException | None

    @property
    def step_began(self) -> float | None: ...
    def add(self, requests: Sequence[Request]) -> None: ...
    def abort(self, ids: Iterable[int]) -> None: ...
    def reset_prefix_cache(self) -> None: ...
    def pause(self, mode: PauseMode) -> Future[None]: ...
    def resume(self, refusal: str | None = None) -> Future[None]: ...
    def drop_cache(self) -> Future[None]: ...
    def sleep(self, tags: Collection[Tag]) -> Future[None]: ...
    def wake(self, tags: Collection[Tag]) -> Future[None]: ...
    def call(self, work: Callable[[Runner], Any]) -> Future[Any]: ...
    def processor_seconds(self) -> float: ...
    def why_stopped(self) -> str: ...
    def close(self) -> None: ...


Starter = Callable[..., EngineHandle]  # takes `on_report`


class Replicas:
    """The data-parallel engines of one model, and the routing of requests among them.

    Any thread may call any method. A replica that fails takes only its own requests with it.
    """

    def __init__(
        self,
        starters: Sequence[Starter],
        cache_tokens: int,  # of each one's prefix cache
        on_updates: Callable[[list[Update]], None],
    ) -> None:
        self._on_updates = on_updates
        self._stats = [EngineStats() for _ in starters]
        self._router = Router(len(starters), cache_tokens)
        self._routing = threading.Lock()
        self._live_ids: list[set[int]] = [set() for _ in starters]  # where there is a choice
        self.engines = [
            start(on_report=partial(self._take, number)) for number, start in enumerate(starters)
        ]

    @property
    def working(self) -> list[EngineHandle]:
        return [engine for engine in self.engines if engine.failure is None]

    @property
    def failures(self) -> list[str]:
        """A sentence for each replica that has failed."""
        return [
            self._named(number, engine.why_stopped())
            for number, engine in enumerate(self.engines)
            if engine.failure is not None
        ]

    @property
    def stats(self) -> EngineStats:
        if len(self._stats) == 1:
            return self._stats[0]
        total = sum(self._stats, EngineStats())
        total.kv_cache_usage /= max(1, len(self.working))
        return total

    def add(self, requests: Sequence[Request]) -> None:
        """Whether or not this raises, some of the requests may run until they are aborted."""
        if len(self.engines) == 1:
            self.engines[0].add(requests)
            return
        for number, share in self._route(requests).items():
            self.engines[number].add(share)

    def abort(self, ids: Iterable[int]) -> None:
        ids = tuple(ids)
        for engine in self.engines:
            engine.abort(ids)

    def reset_prefix_cache(self) -> None:
        with self._routing:
            self._router.forget()
        for engine in self.engines:
            engine.reset_prefix_cache()

    def close(self) -> None:
        for engine in self.engines:
            engine.close()

    def _route(self, requests: Sequence[Request]) -> dict[int, list[Request]]:
        shares: defaultdict[int, list[Request]] = defaultdict(list)
        with self._routing:
            loads = {
                number: len(self._live_ids[number])
                for number, engine in enumerate(self.engines)
                if engine.failure is None
            }
            if not loads:
                raise EngineError(" ".join(self.failures))
            for _, group in groupby(requests, _parent_id):
                samples = list(group)
                wanted = samples[0].replica
                if wanted is not None and wanted not in loads:
                    raise EngineError(self._named(wanted, self.engines[wanted].why_stopped()))
                choices = loads if wanted is None else {wanted: loads[wanted]}
                number = self._router.choose(samples[0], choices)
                shares[number] += samples
                loads[number] += len(samples)
                self._live_ids[number].update([request.id for request in samples])
        return shares

    def _take(self, number: int, report: Report) -> None:
        """Runs on that replica's thread."""
        self._stats[number] = report.stats
        if len(self._stats) > 1:
            for update in report.updates:
                if update.finish_reason:
                    self._live_ids[number].discard(update.id)
                    update.error = update.error and self._named(number, update.error)
        self._on_updates(report.updates)

    def _named(self, number: int, sentence: str) -> str:
        return sentence if len(self._stats) == 1 else f"Replica {number}: {sentence}"


def _parent_id(request: Request) -> int:
    return request.id if request.parent_id is None else request.parent_id


class Router:
    """Chooses a replica for a prompt: by what it has cached, and then by its load.

    It goes by what it has sent each one, since a burst is routed before any of it is cached.
    """

    def __init__(self, num_replicas: int, cache_tokens: int) -> None:
        self._sent: list[OrderedDict[int, None]] = [OrderedDict() for _ in range(num_replicas)]
        self._capacity = cache_tokens // _STRIDE
        self._turn = 0

    def choose(self, request: Request, loads: Mapping[int, int]) -> int:
        """`loads` has the number of sequences on each replica that works."""
        prefixes = list(_prefixes(request)) if self._capacity else []
        least = min(loads.values())

        def preference(replica: int) -> tuple[int, int, int]:
            hit = sum(1 for _ in takewhile(self._sent[replica].__contains__, prefixes))
            # Or one system prompt would pull every request to one replica.
            counts = 2 * hit >= len(prefixes) and loads[replica] <= 1.25 * least + _SLACK
            return -hit if counts else 0, loads[replica], (replica - self._turn) % len(self._sent)

        chosen = min(loads, key=preference)
        self._turn = chosen + 1
        sent = self._sent[chosen]
        for prefix in reversed(prefixes):  # so that tails are forgotten first
            sent[prefix] = None
            sent.move_to_end(prefix)
        while len(sent) > self._capacity:
            sent.popitem(last=False)
        return chosen

    def forget(self) -> None:
        for sent in self._sent:
            sent.clear()


def _prefixes(request: Request) -> Iterator[int]:
    """A weak hash will do: a collision only sends a request to the second best replica."""
    if request.is_bidirectional:
        return
    tokens = request.prompt_token_ids
    prefix = hash((request.cache_salt, request.adapter and request.adapter.key))
    # All pictures have the same tokens.
    media = {item.start // _STRIDE: item.key for item in request.media}
    for start in range(0, len(tokens) - _STRIDE + 1, _STRIDE):
        prefix = hash((prefix, media.get(start // _STRIDE), *tokens[start : start + _STRIDE]))
        yield prefix
