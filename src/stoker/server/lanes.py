"""Threads for preparing requests. Each kind of work has its own, so holds up no other kind."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

WAITING_THREADS = 64

Result = TypeVar("Result")


class Lane:
    """Work waits outside the pool, whose queue would keep the bodies of clients that have left."""

    def __init__(self, width: int) -> None:
        self._pool = ThreadPoolExecutor(width, "stoker-prepare")
        self._free = asyncio.Semaphore(width)

    async def run(self, work: Callable[[], Result]) -> Result:
        await self._free.acquire()
        running = asyncio.get_running_loop().run_in_executor(self._pool, work)
        running.add_done_callback(self._release)
        await asyncio.wait([running])  # if this is cancelled, the thread is still taken
        return running.result()

    def _release(self, ended: asyncio.Future[Result]) -> None:
        self._free.release()
        ended.exception()  # or asyncio would log one that nobody has stayed for


class Lanes:
    def __init__(self) -> None:
        self.computing = Lane(min(32, (os.cpu_count() or 1) + 4))
        self.compiling = Lane(WAITING_THREADS)
        self.fetching = Lane(WAITING_THREADS)  # each thread holds one downloaded file at a time
