"""Threads for a request's long work. Each kind has its own, so holds up no other kind."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from stoker.llm.errand import errand

_WAITING_THREADS = 64

Result = TypeVar("Result")


class Lane:
    """Work waits outside the pool, whose queue would keep the bodies of clients that have left."""

    def __init__(self, width: int) -> None:
        self._pool = ThreadPoolExecutor(width, "stoker-prepare")
        self._free = asyncio.Semaphore(width)

    async def run(self, work: Callable[[], Result]) -> Result:
        await self._free.acquire()
        with errand(work) as watched:
            running = asyncio.get_running_loop().run_in_executor(self._pool, watched)
            running.add_done_callback(self._release)
            await asyncio.wait([running])  # if this is cancelled, the thread is still taken
        try:
            return running.result()
        finally:
            del running  # its error's traceback leads back here, and that cycle would keep the body

    def _release(self, ended: asyncio.Future[Result]) -> None:
        self._free.release()
        ended.exception()  # or asyncio would log one that nobody has stayed for


class Lanes:
    def __init__(self) -> None:
        self.computing = Lane(min(32, (os.cpu_count() or 1) + 4))
        # A huge body holds the GIL for long, and tokenising takes a hundred times its memory.
        self.bulk = Lane(2)
        self.writing = Lane(4)
        self.compiling = Lane(_WAITING_THREADS)
        self.fetching = Lane(_WAITING_THREADS)  # each thread holds one downloaded file at a time
