"""The crossing between the engine's thread and the threads that wait for its tokens."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from stoker.config.engine import EngineArgs
from stoker.contracts.cache import PAGE_TOKENS
from stoker.engine.core import SHUT_DOWN
from stoker.engine.messages import Update, request_error
from stoker.engine.replicas import Replicas, Starter
from stoker.errors import EngineError, RequestError, StokerError
from stoker.llm.cancellation import Aborts
from stoker.llm.control.state import Control
from stoker.llm.request_state import RequestState
from stoker.loader.checked_plan import Plan
from stoker.text.tokenizer import Tokenizer

# Has a function run on a reader's thread: a queue's `put`, or a loop's `call_soon_threadsafe`.
# Requests with an equal `Post` cross together, once for each report.
Post = Callable[[Callable[[], None]], object]


class EngineClient:
    """Starts the engines, sends them requests, and routes their updates to each one's reader.

    Detokenising is left to the readers' threads, so that the next step need not wait for it.
    """

    def __init__(
        self, starters: Sequence[Starter], plan: Plan, args: EngineArgs, tokenizer: Tokenizer
    ) -> None:
        self.tokenizer = tokenizer
        self.aborts = Aborts()
        self._routes: dict[int, tuple[Post, RequestState]] = {}  # changed by single, atomic calls
        self._process_id = os.getpid()
        self._closed = False
        cache = plan.cache
        if cache.groups:
            cache_tokens = cache.num_pages // len(cache.groups) * PAGE_TOKENS
        else:  # a snapshot stands for a prefix of any length
            cache_tokens = cache.num_slots * plan.limits.max_context
        self.replicas = Replicas(starters, cache_tokens * args.enable_prefix_caching, self._route)
        self.control = Control(self.replicas, plan, self.check_health)

    def check_health(self) -> None:
        """Raises `EngineError` if every replica has failed."""
        if not self.replicas.working and self.replicas.engines:
            cause = self.replicas.engines[0].failure
            raise EngineError(" ".join(self.replicas.failures)) from cause
        if self._closed:
            raise EngineError(SHUT_DOWN)
        if os.getpid() != self._process_id:
            raise EngineError("An engine does not survive a fork; create it in the new process.")

    @contextmanager
    def running(
        self, states: Sequence[RequestState], request_id: str, post: Post, *, blocks: bool = False
    ) -> Iterator[None]:
        """Run requests until they end, `request_id` is aborted, or the block is left.

        An abort gives their reader a last output. For `blocks`, see `Control.check`.
        """
        requests = [request for each in states for request in each.prepared.requests]

        def abort() -> None:
            self.replicas.abort(request.id for request in requests)

        try:
            with self.aborts.calling(abort, request_id):
                self.check_health()
                for state in states:
                    self._routes.update(dict.fromkeys(state.live_ids, (post, state)))
                self.control.admit(requests, blocks=blocks)
                yield
        finally:
            self._cancel(states)

    def close(self) -> None:
        self._closed = True
        if os.getpid() == self._process_id:  # a fork has none of the threads to wait for
            self.replicas.close()

    def _cancel(self, states: Iterable[RequestState]) -> None:
        """Stop whatever is unfinished. Its reader hears no more."""
        self._drop([request.id for each in states for request in each.prepared.requests])

    def _drop(self, engine_ids: list[int]) -> None:
        if live := [each for each in engine_ids if self._routes.pop(each, None)]:
            self.replicas.abort(live)

    def _route(self, updates: list[Update]) -> None:
        """Post the updates to their readers. Runs on an engine's thread."""
        now, version = time.monotonic(), self.control.version  # which changes only in a pause
        batches: dict[Post, list[tuple[RequestState, Update]]] = {}
        for update in updates:
            find = self._routes.get if update.finish_reason is None else self._routes.pop
            if route := find(update.id, None):
                batches.setdefault(route[0], []).append((route[1], update))
        for post, batch in batches.items():
            try:
                post(partial(self._deliver, batch, now, version))
            except RuntimeError:  # the reader's event loop is closed
                self._cancel({state for state, _ in batch})

    def _deliver(self, batch: list[tuple[RequestState, Update]], now: float, version: str) -> None:
        """Apply the updates to their requests. Runs on the reader's thread."""
        for state, update in batch:
            error: StokerError | None = None
            if update.id in state.live_ids:
                state.weight_version = version
                if update.error is not None:
                    error = (RequestError if update.is_invalid else EngineError)(update.error)
            try:
                if error is None and state.apply(update, now):
                    self._drop([update.id])
            except (KeyboardInterrupt, SystemExit):
                raise
            except RequestError as fault:
                error = fault
            except BaseException as fault:
                error = EngineError(request_error("turning its tokens into text", fault))
            if error is not None:
                self._cancel([state])
                state.end("error", error)
