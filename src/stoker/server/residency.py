"""Which of a listing's models are in memory. All of it runs on the event loop.

Requests are taken in their order. The first whose model does not fit chooses those that must leave,
and later requests for these wait behind it, so no model starves. A load lets in all who wait for
it, so that two models in turn are not swapped for each request.
"""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Collection, Coroutine, Iterable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from stoker.errors import StokerError
from stoker.llm.listing import ListedModel, Listing
from stoker.llm.thread_pools import on_daemon_thread
from stoker.machine import describe_bytes, trim_heap
from stoker.server.errors import HttpError, TryLater
from stoker.server.served import ServedModel, State

RETRY_SECONDS = 10.0  # after a failed load, or each of its requests would evict the others in vain

log = logging.getLogger("stoker")


@dataclass(eq=False)
class Resident:
    """A model's use of the memory."""

    served: ServedModel
    listed: ListedModel
    idle_timeout: float
    keep_alive: float | None = None  # a request's own `idle_timeout`, which lasts for this load
    num_users: int = 0
    wanted_at: float = 0.0  # when a request was last let in
    idle_since: float = 0.0
    failure: str | None = None  # of the last load
    failed_at: float = -math.inf

    @property
    def is_idle(self) -> bool:
        return self.served.state == "loaded" and not self.num_users

    @property
    def has_died(self) -> bool:
        return self.served.loaded is not None and not self.served.loaded.engines

    @property
    def expires_at(self) -> float:
        timeout = self.idle_timeout if self.keep_alive is None else self.keep_alive
        return (time.monotonic() if self.num_users else self.idle_since) + timeout


@dataclass(eq=False)
class _Ticket:
    """A request that waits for its model."""

    resident: Resident
    answer: asyncio.Future[HttpError | None]
    is_let_in: bool = False
    victims: list[Resident] = field(default_factory=list)


class Residency:
    """Loads models for their requests, and unloads idle ones for room or after a time."""

    def __init__(
        self, models: Sequence[ServedModel], listing: Listing, idle_timeout: float | None
    ) -> None:
        pairs = zip(models, listing.models, strict=True)
        self.residents = {x: Resident(x, listed, idle_timeout or math.inf) for x, listed in pairs}
        self.is_closed = False
        self._budgets = listing.budgets
        self._queue: dict[_Ticket, None] = {}  # in the order of arrival
        self._tasks: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def using(self, served: ServedModel) -> AsyncIterator[None]:
        """Raises a 503 if the model cannot be loaded."""
        resident = self.residents[served]
        if resident.failure and time.monotonic() < resident.failed_at + RETRY_SECONDS:
            raise HttpError(503, resident.failure, "model")
        ticket = _Ticket(resident, asyncio.get_running_loop().create_future())
        self._queue[ticket] = None
        try:
            if next(x for x in self._queue if x.resident is resident) is ticket:
                self.advance()  # behind another for the same model, it would change nothing
            if refusal := await ticket.answer:
                raise refusal
            yield
        finally:
            if ticket.is_let_in:
                resident.num_users -= 1
                resident.idle_since = time.monotonic()
            self._queue.pop(ticket, None)
            if resident.is_idle:
                self.advance()

    def advance(self) -> None:
        """Lets in, loads and unloads all that can be. Call it often, for the idle times."""
        if self.is_closed:
            self._refuse(self._queue, TryLater("The server is shutting down."))
            return
        tried: set[Resident] = set()
        blocked: _Ticket | None = None  # the first whose model does not fit
        for ticket in list(self._queue):
            resident, state = ticket.resident, ticket.resident.served.state
            if state == "loaded":
                if not (resident.has_died or (blocked and resident in blocked.victims)):
                    self._let_in(ticket)
            elif state == "unloaded" and resident not in tried:
                tried.add(resident)
                if self._may_load(resident, blocked):
                    resident.served.state = "loading"
                    self._start(self._load(resident))
                elif blocked is None:
                    blocked = ticket
                    self._make_room(ticket)
        now = time.monotonic()
        for resident in self.residents.values():
            if resident.is_idle and (resident.has_died or now >= resident.expires_at):
                self._evict(
                    resident, "its engine has failed" if resident.has_died else "it is idle"
                )

    def _in_state(self, *states: State) -> list[Resident]:
        return [each for each in self.residents.values() if each.served.state in states]

    def _fit(self, residents: Collection[Resident]) -> bool:
        return all(
            sum(each.listed.num_bytes for each in residents if device in each.listed.devices)
            <= size
            for device, size in self._budgets.items()
        )

    def _may_load(self, resident: Resident, blocked: _Ticket | None) -> bool:
        """It must fit now, and leave the room that an earlier request is waiting for."""
        if not self._fit([*self._in_state("loading", "loaded", "unloading"), resident]):
            return False
        if blocked is None:
            return True
        staying = [x for x in self._in_state("loading", "loaded") if x not in blocked.victims]
        return self._fit([*staying, blocked.resident, resident])

    def _make_room(self, ticket: _Ticket) -> None:
        """Idle models go first, the least recently wanted first, and none that need not."""
        present = self._in_state("loading", "loaded")

        def is_enough(leaving: Collection[Resident]) -> bool:
            return self._fit([*(x for x in present if x not in leaving), ticket.resident])

        victims = sorted(present, key=lambda each: (not each.is_idle, each.wanted_at))
        for candidate in victims[::-1]:
            if is_enough(fewer := [each for each in victims if each is not candidate]):
                victims = fewer
        if all(each.is_idle for each in victims):
            ticket.victims = victims
            for victim in victims:
                self._evict(victim, f"{ticket.resident.served.names[0]} needs its memory")
        elif not is_enough(ticket.victims):  # a choice stands, or busy models could take turns
            ticket.victims = victims

    def _let_in(self, ticket: _Ticket) -> None:
        del self._queue[ticket]
        if not ticket.answer.cancelled():
            ticket.is_let_in = True
            ticket.resident.num_users += 1
            ticket.resident.wanted_at = time.monotonic()
            ticket.answer.set_result(None)

    def _refuse(self, tickets: Iterable[_Ticket], error: HttpError) -> None:
        for ticket in list(tickets):
            del self._queue[ticket]
            if not ticket.answer.cancelled():
                ticket.answer.set_result(error)

    def _evict(self, resident: Resident, reason: str) -> None:
        log.info(f"Unloading {resident.served.names[0]}: {reason}.")
        resident.served.state, resident.keep_alive = "unloading", None
        self._start(self._unload(resident))

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _load(self, resident: Resident) -> None:
        served, began = resident.served, time.monotonic()
        try:
            model = await on_daemon_thread(resident.listed.load)
        except Exception as error:
            is_explained = isinstance(error, StokerError)
            cause = str(error) if is_explained else f"{served.names[0]}: the log has the cause."
            resident.failure, resident.failed_at = f"Cannot load {cause}", time.monotonic()
            log.error(resident.failure, exc_info=not is_explained)
            served.state = "unloaded"
            self._refuse(self._waiting_for(resident), HttpError(503, resident.failure, "model"))
        else:
            resident.failure, resident.idle_since = None, time.monotonic()
            size = describe_bytes(resident.listed.num_bytes)
            log.info(f"Loaded {served.names[0]} in {time.monotonic() - began:.2f} s, into {size}.")
            served.attach(model)
            served.state = "loaded"
            for ticket in [] if self.is_closed else self._waiting_for(resident):
                self._let_in(ticket)
        self.advance()

    async def _unload(self, resident: Resident) -> None:
        served = resident.served
        await on_daemon_thread(served.model.close)
        served.attach(None)
        await on_daemon_thread(trim_heap)
        served.state = "unloaded"
        self.advance()

    def _waiting_for(self, resident: Resident) -> list[_Ticket]:
        return [ticket for ticket in self._queue if ticket.resident is resident]
