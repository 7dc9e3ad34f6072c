"""The methods of `AsyncLLM` that trainers call, directly or through the server's routes."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future, TimeoutError
from typing import Any, Literal

from stoker.engine.core import PauseMode
from stoker.errors import EngineError
from stoker.llm.control.state import Weights
from stoker.llm.model import Model
from stoker.llm.thread_pools import on_own_thread

_LOOK_SECONDS = 0.2  # a loop that is closed under a waiting thread gives it no sign


class AsyncControls:
    """Sleep, pause and weight updates as coroutines, which are otherwise those of `LLM`.

    One that is cancelled still takes effect, unless that cuts its stream of weights short.
    """

    def __init__(self, model: Model) -> None:
        self._model, self._control = model, model.control

    async def sleep(self, level: int = 1, mode: PauseMode = "abort") -> None:
        await on_own_thread(self._control.sleep, level, mode)

    async def wake_up(self, tags: Collection[str] | None = None) -> None:
        await on_own_thread(self._control.wake, tags)

    async def is_sleeping(self) -> bool:
        return bool(self._control.asleep)

    async def pause_generation(
        self, *, mode: PauseMode = "abort", clear_cache: bool = True
    ) -> None:
        await on_own_thread(self._control.pause, mode, clear_cache)

    async def resume_generation(self) -> None:
        await on_own_thread(self._control.resume)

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
        from stoker.llm.control.sources import WeightStream

        stream = weights.pairs if isinstance(weights, WeightStream) else weights
        if not isinstance(stream, AsyncIterable):
            return await on_own_thread(self._control.update, weights, version, mode)
        with _Bridge(stream) as pairs:
            given = weights._replace(pairs=pairs) if isinstance(weights, WeightStream) else pairs
            return await on_own_thread(self._control.update, given, version, mode)

    async def collective_rpc(
        self,
        method: str,
        timeout: float | None = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[None]:
        return await on_own_thread(self._control.call, method, args, kwargs)

    async def get_weight_version(self) -> str:
        return self._control.version

    async def reset_prefix_cache(self) -> bool:
        self._model.reset_prefix_cache()
        return True

    async def reset_encoder_cache(self) -> None:
        await on_own_thread(self._control.reset_encoder_cache)

    async def reset_mm_cache(self) -> None:
        await on_own_thread(self._control.reset_mm_cache)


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
