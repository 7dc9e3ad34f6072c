"""Where long work runs, so that it holds up neither the event loop nor work of another kind."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any, Literal, TypeVar

from stoker.llm.cancellation import cancellable

_WAITING_THREADS = 64

Result = TypeVar("Result")
# Of a request. A small one is prepared in a few milliseconds at most.
Size = Literal["small", "large", "huge"]


class Executor:
    """A thread pool that any event loop may use. Work whose caller has left never starts."""

    def __init__(self, num_threads: int) -> None:
        self._pool = ThreadPoolExecutor(num_threads, "stoker-prepare")

    async def run(self, work: Callable[[], Result]) -> Result:
        # The pool's queue holds on to cancelled work, and must not keep a request's body with it.
        with cancellable(work) as watched:
            box = [watched]
            try:
                loop = asyncio.get_running_loop()
                return await loop.run_in_executor(self._pool, _call_boxed, box)
            finally:
                box.clear()


def _call_boxed(box: list[Callable[[], Result]]) -> Result:
    return box.pop()()


class Executors:
    """One pool for each kind of work. Threads start on demand, and end once this is dropped."""

    def __init__(self) -> None:
        self.writing = Executor(4)  # large replies
        self._computing = Executor(min(32, (os.cpu_count() or 1) + 4))
        # A huge body holds the GIL for long, and tokenising takes a hundred times its memory.
        self._bulk = Executor(2)
        self._compiling = Executor(_WAITING_THREADS)
        self._fetching = Executor(_WAITING_THREADS)  # each thread holds one download at a time

    async def prepare(
        self,
        work: Callable[[], Result],
        size: Size,
        *,
        compiles: bool = False,  # it may wait for a grammar, a template or an adapter
        fetches: bool = False,  # it may wait for the network
    ) -> Result:
        """Do a request's work where it holds up no other request."""
        if fetches:
            return await self._fetching.run(work)
        if size == "huge":
            return await self._bulk.run(work)
        if compiles:
            return await self._compiling.run(work)
        return work() if size == "small" else await self._computing.run(work)


async def on_own_thread(work: Callable[..., Result], *arguments: Any) -> Result:
    """For a call of `Control`, which may wait for any time, and must be in no queue."""
    thread = ThreadPoolExecutor(1, "stoker-control")
    try:
        return await asyncio.wrap_future(thread.submit(copy_context().run, work, *arguments))
    finally:
        thread.shutdown(wait=False)
