"""A reply that is written whether or not anybody reads it."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine, Sequence
from typing import Any

_EVENTS_AT_ONCE = 256  # so that a slow reader costs little


class Job:
    """The task of a background response, and its events so far. For the event loop only."""

    def __init__(self, snapshot: Callable[[], object], *, is_streamed: bool) -> None:
        self.snapshot = snapshot  # the response as it stands
        self.is_streamed = is_streamed
        self.events: list[bytes] = []
        self._news = asyncio.Event()

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._task = asyncio.create_task(work)
        self._task.add_done_callback(lambda _: self.add(()))
        return self._task

    def add(self, events: Sequence[bytes]) -> None:
        self.events += events
        self._news.set()  # which wakes all who wait now
        self._news.clear()

    async def cancel(self) -> None:
        """Returns once the work has ended."""
        self._task.cancel()
        await asyncio.wait([self._task])

    async def follow(self, first: int) -> AsyncGenerator[bytes, None]:
        """The events from that number on, as they come."""
        while first < len(self.events) or not self._task.done():
            if some := self.events[first : first + _EVENTS_AT_ONCE]:
                first += len(some)
                yield b"".join(some)
            else:
                await self._news.wait()


async def replay(events: Sequence[bytes], first: int) -> AsyncGenerator[bytes, None]:
    """As `Job.follow`, for one that has ended."""
    for start in range(first, len(events), _EVENTS_AT_ONCE):
        yield b"".join(events[start : start + _EVENTS_AT_ONCE])
        await asyncio.sleep(0)
