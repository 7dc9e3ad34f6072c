"""One engine, or several copies of it behind one interface."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import astuple
from functools import partial
from itertools import groupby

from stoker.engine.core import Engine
from stoker.engine.messages import EngineStats, Report, Request, Update
from stoker.engine.routing import Router
from stoker.errors import EngineError

Starter = Callable[..., Engine]  # takes `on_report`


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
    def working(self) -> list[Engine]:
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
        total = EngineStats(*map(sum, zip(*map(astuple, self._stats), strict=True)))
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
                number = self._router.choose(samples[0], loads)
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
