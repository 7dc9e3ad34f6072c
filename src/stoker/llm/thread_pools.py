"""Where long work runs, so that it holds up neither the event loop nor work of another kind."""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import Any, Literal, TypeVar

from stoker.llm.cancellation import cancellable

Result = TypeVar("Result")
# Of a request. A small one is prepared in a few milliseconds at most.
Size = Literal["small", "large", "huge"]


class ThreadPool:
    """A thread pool that any event loop may use. Work whose caller has left never starts."""

    def __init__(self, num_threads: int | None) -> None:
        """With None, each piece of work has a thread of its own."""
        self._pool = ThreadPoolExecutor(num_threads, "stoker-prepare") if num_threads else None

    async def run(self, work: Callable[[], Result]) -> Result:
        pool = self._pool or ThreadPoolExecutor(1, "stoker-prepare")
        # The pool's queue holds on to cancelled work, and must not keep a request's body with it.
        with cancellable(work) as watched:
            box = [watched]
            try:
                return await asyncio.get_running_loop().run_in_executor(pool, _call_boxed, box)
            finally:
                box.clear()
                if pool is not self._pool:
                    pool.shutdown(wait=False)


def _call_boxed(box: list[Callable[[], Result]]) -> Result:
    return box.pop()()


class ThreadPools:
    """One pool for each kind of work. Threads start on demand, and end once this is dropped."""

    def __init__(self, max_waiting: int | None = None) -> None:
        """`max_waiting` bounds the threads that compile, and those that fetch."""
        self.writing = ThreadPool(4)  # large replies
        self._computing = ThreadPool(min(32, (os.cpu_count() or 1) + 4))
        # A huge body holds the GIL for long, and tokenising takes a hundred times its memory.
        self._bulk = ThreadPool(2)
        self._compiling = ThreadPool(max_waiting)
        self._fetching = ThreadPool(max_waiting)  # each thread holds one download at a time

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


async def on_daemon_thread(work: Callable[[], Result]) -> Result:
    """For work that the end of the process must not wait for, such as a load."""
    future: Future[Result] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="stoker-load", daemon=True).start()
    return await asyncio.wrap_future(future)


async def on_own_thread(work: Callable[..., Result], *arguments: Any) -> Result:
    """For a call of `Control`, which may wait for any time, and must be in no queue."""
    thread = ThreadPoolExecutor(1, "stoker-control")
    try:
        return await asyncio.wrap_future(thread.submit(copy_context().run, work, *arguments))
    finally:
        thread.shutdown(wait=False)
