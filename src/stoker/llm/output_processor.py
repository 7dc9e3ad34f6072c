"""The crossing between the engine's thread and the threads that wait for its tokens."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from stoker.config.engine import EngineArgs
from stoker.contracts.cache import PAGE_TOKENS
from stoker.engine.core import Engine
from stoker.engine.messages import EngineStats, Update, request_error
from stoker.engine.replicas import Replicas
from stoker.errors import EngineError, RequestError, StokerError
from stoker.llm.control.state import Control
from stoker.llm.request_state import RequestState
from stoker.loader.plan import ModelPlan
from stoker.loader.start import Replica

# Has a function run on a reader's thread: a queue's `put`, or a loop's `call_soon_threadsafe`.
# Generations with an equal `Post` cross together, once for each report.
Post = Callable[[Callable[[], None]], object]


class OutputProcessor:
    """Owns the engine. Text work is left to the readers, so that the next step need not wait."""

    def __init__(self, replicas: Sequence[Replica], planned: ModelPlan, args: EngineArgs) -> None:
        self._routes: dict[int, tuple[Post, RequestState]] = {}  # changed by single, atomic calls
        self._process_id = os.getpid()
        self._closed = False
        starters = [
            partial(
                Engine,
                runner,
                planned.cache,
                planned.limits,
                prefix_caching=args.enable_prefix_caching,
                by_priority=args.scheduling_policy == "priority",
                speculator=speculator,
            )
            for runner, speculator in replicas
        ]
        cache_tokens = planned.cache.num_pages // len(planned.cache.groups) * PAGE_TOKENS
        self.engine = Replicas(starters, cache_tokens * args.enable_prefix_caching, self._route)
        self.control = Control(self.engine, planned, self.check_health)

    @property
    def stats(self) -> EngineStats:
        return self.engine.stats

    def check_health(self) -> None:
        """It is healthy while any replica works."""
        if not self.engine.working:
            raise EngineError(" ".join(self.engine.failures)) from self.engine.engines[0].failure
        if self._closed:
            raise EngineError("The engine has been shut down.")
        if os.getpid() != self._process_id:
            raise EngineError("An engine does not survive a fork; create it in the new process.")

    def start(
        self, generations: Sequence[RequestState], post: Post, *, blocks: bool = False
    ) -> None:
        """Whether or not this raises, follow it with `cancel`. See `Control.check`."""
        self.check_health()
        for generation in generations:
            self._routes.update(dict.fromkeys(generation.live_ids, (post, generation)))
        requests = [request for each in generations for request in each.job.requests]
        self.control.admit(requests, blocks=blocks)

    def cancel(self, generations: Iterable[RequestState]) -> None:
        """Stop whatever is unfinished. Its reader hears no more."""
        self._drop([request.id for each in generations for request in each.job.requests])

    def abort(self, generations: Iterable[RequestState]) -> None:
        """Stop them, from any thread. Their readers get a last output."""
        self.engine.abort(request.id for each in generations for request in each.job.requests)

    def close(self) -> None:
        self._closed = True
        if os.getpid() == self._process_id:  # a fork has none of the threads to wait for
            self.engine.close()

    def _drop(self, engine_ids: list[int]) -> None:
        if live := [each for each in engine_ids if self._routes.pop(each, None)]:
            self.engine.abort(live)

    def _route(self, updates: list[Update]) -> None:
        """Runs on an engine's thread."""
        now, version = time.monotonic(), self.control.version  # which changes only in a pause
        parcels: dict[Post, list[tuple[RequestState, Update]]] = {}
        for update in updates:
            find = self._routes.get if update.finish_reason is None else self._routes.pop
            if route := find(update.id, None):
                parcels.setdefault(route[0], []).append((route[1], update))
        for post, parcel in parcels.items():
            try:
                post(partial(self._deliver, parcel, now, version))
            except RuntimeError:  # the reader's event loop is closed
                self.cancel({generation for generation, _ in parcel})

    def _deliver(self, parcel: list[tuple[RequestState, Update]], now: float, version: str) -> None:
        """Runs on the reader's thread."""
        for generation, update in parcel:
            error: StokerError | None = None
            if update.id in generation.live_ids:
                generation.weight_version = version
                if update.error is not None:
                    error = (RequestError if update.is_invalid else EngineError)(update.error)
            try:
                if error is None and generation.apply(update, now):
                    self._drop([update.id])
            except (KeyboardInterrupt, SystemExit):
                raise
            except BaseException as fault:
                error = EngineError(request_error("turning its tokens into text", fault))
            if error is not None:
                self.cancel([generation])
                generation.end("error", error)
