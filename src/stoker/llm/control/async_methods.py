"""The methods of `AsyncLLM` that trainers call."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterable, Callable, Collection, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, TimeoutError
from contextvars import copy_context
from typing import Any, Literal, TypeVar

from stoker.engine.core import PauseMode
from stoker.errors import EngineError
from stoker.llm.control.methods import Weights
from stoker.llm.control.state import Control
from stoker.llm.core import Core

Result = TypeVar("Result")
_LOOK_SECONDS = 0.2  # a loop that is closed under a waiting thread gives it no sign


class AsyncControls:
    """As `LLM`'s. One that is cancelled still takes effect, unless that cuts its stream short."""

    _core: Core

    async def sleep(self, level: int = 1, mode: PauseMode = "abort") -> None:
        await apart(self._control.sleep, level, mode)

    async def wake_up(self, tags: Collection[str] | None = None) -> None:
        await apart(self._control.wake, tags)

    async def is_sleeping(self) -> bool:
        return bool(self._control.asleep)

    async def pause_generation(
        self, *, mode: PauseMode = "abort", clear_cache: bool = True
    ) -> None:
        await apart(self._control.pause, mode, clear_cache)

    async def resume_generation(self) -> None:
        await apart(self._control.resume)

    async def is_paused(self) -> bool:
        return self._control.is_paused

    async def update_weights(
        self,
        weights: Weights | AsyncIterable[tuple[str, Any]],
        *,
        version: str | int | None = None,
        mode: Literal["wait", "abort"] = "wait",
    ) -> str:
        """An ordinary iterable is read on another thread, and an asynchronous one on this loop."""
        from stoker.llm.control.sources import Announced

        stream = weights.pairs if isinstance(weights, Announced) else weights
        if not isinstance(stream, AsyncIterable):
            return await apart(self._control.update, weights, version, mode)
        with _Bridge(stream) as pairs:
            given = weights._replace(pairs=pairs) if isinstance(weights, Announced) else pairs
            return await apart(self._control.update, given, version, mode)

    async def get_weight_version(self) -> str:
        return self._control.version

    @property
    def _control(self) -> Control:
        return self._core.dispatcher.control


async def apart(work: Callable[..., Result], *arguments: Any) -> Result:
    """On a thread of its own: it may wait long, and an update's stream may need the loop's."""
    thread = ThreadPoolExecutor(1, "stoker-control")
    try:
        return await asyncio.wrap_future(thread.submit(copy_context().run, work, *arguments))
    finally:
        thread.shutdown(wait=False)


class _Bridge:
    """Lets another thread read an asynchronous stream, until the block ends."""

    def __init__(self, stream: AsyncIterable[Any]) -> None:
        self._stream, self._loop = aiter(stream), asyncio.get_running_loop()
        self._is_open = True
        self._reading: Future[list[Any]] | None = None

    def __enter__(self) -> Iterator[Any]:
        return self

    def __exit__(self, *_: object) -> None:
        self._is_open = False
        if self._reading:
            self._reading.cancel()

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if self._is_open:
            self._reading = reading = asyncio.run_coroutine_threadsafe(self._read(), self._loop)
        while self._is_open and not self._loop.is_closed():
            try:
                reading.exception(_LOOK_SECONDS)  # which raises nothing of the stream's own
            except TimeoutError:
                continue
            except CancelledError:
                break
            if items := reading.result():
                return items.pop()
            raise StopIteration
        raise EngineError("The update was cancelled.")

    async def _read(self) -> list[Any]:
        if not self._is_open:
            raise EngineError("The update was cancelled.")
        async for item in self._stream:
            return [item]
        return []
