"""Streaming generation for asyncio programs."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from stoker.config.engine import EngineArgs
from stoker.llm.aborts import Aborts
from stoker.llm.control.async_methods import AsyncControls
from stoker.llm.core import Core
from stoker.llm.errand import errand
from stoker.llm.input_processor import ProcessedRequest
from stoker.llm.pooling.work import Output, Pooling, Work, with_options
from stoker.llm.prompts import Prompt
from stoker.llm.request_state import RequestState
from stoker.lora.request import LoRARequest
from stoker.outputs import RequestOutput
from stoker.pooling_params import PoolingParams
from stoker.sampling_params import SamplingParams
from stoker.text.public_tokenizer import PublicTokenizer

_LONG_TEXT = 2048  # characters; tokenising these takes about a millisecond
_STRUCTURE_FIELDS = ("structured_outputs", "guided_decoding")

Prepared = TypeVar("Prepared")


class AsyncLLM(AsyncControls):
    """It may be created on any thread, and belongs to no event loop."""

    def __init__(self, engine_args: EngineArgs) -> None:
        self._core = Core(engine_args)
        self._aborts = Aborts()

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> AsyncLLM:
        return cls(engine_args)

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams,
        request_id: str,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Stream one request's outputs. Closing or cancelling the generator aborts it."""

        def prepare() -> ProcessedRequest:
            job = self._core.prepare(
                prompt, sampling_params, priority=priority, clamp_any_max_tokens=True
            )
            return self._core.adapters.attach([job], lora_request)[0]

        may_wait = (
            any(getattr(sampling_params, name, None) for name in _STRUCTURE_FIELDS)
            or lora_request is not None
            or (isinstance(prompt, Mapping) and "multi_modal_data" in prompt)
        )
        job, aborted = await self._prepare_abortably(prepare, prompt, request_id, may_wait)
        async with aclosing(self._stream(job, request_id, aborted=aborted)) as outputs:
            async for output in outputs:
                yield output

    async def encode(
        self,
        prompt: Prompt,
        pooling_params: PoolingParams | None,
        request_id: str,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncGenerator[Output, None]:
        """Yields one output, an embedding or a classification, or none if it is aborted."""
        params = with_options(pooling_params, truncate_prompt_tokens, tokenization_kwargs)

        def prepare() -> Work:
            work = self._core.pooler.pool(None, [prompt], [params], priority=priority)
            return replace(work, jobs=self._core.adapters.attach(work.jobs, lora_request))

        fetches = lora_request is not None
        work, aborted = await self._prepare_abortably(prepare, prompt, request_id, fetches)
        runs = [] if aborted else await self._pool(work, request_id)
        if runs and not runs[0].is_aborted:
            yield work.outputs(runs)[0]

    async def _prepare_abortably(
        self, work: Callable[[], Prepared], prompt: Prompt, request_id: str, may_wait: bool
    ) -> tuple[Prepared, bool]:
        """Also says whether the request was aborted meanwhile."""
        text = prompt.get("prompt") if isinstance(prompt, dict) else prompt
        is_long = isinstance(text, str) and len(text) > _LONG_TEXT
        aborted = threading.Event()
        with self._aborts.calling(aborted.set, request_id):
            prepared = await self._prepare(work, is_long=is_long, may_wait=may_wait)
        return prepared, aborted.is_set()

    async def _prepare(
        self, work: Callable[[], Prepared], *, is_long: bool, may_wait: bool
    ) -> Prepared:
        """Call `work` where it holds up no other request."""
        if not may_wait:
            return await asyncio.to_thread(work) if is_long else work()
        # Requests that wait for a grammar, a URL or an adapter could fill a pool of any size.
        own_thread = ThreadPoolExecutor(1, "stoker-prepare")
        try:
            with errand(work) as watched:
                return await asyncio.get_running_loop().run_in_executor(own_thread, watched)
        finally:
            own_thread.shutdown(wait=False)

    async def _stream(
        self, job: ProcessedRequest, request_id: str, *, aborted: bool = False
    ) -> AsyncGenerator[RequestOutput, None]:
        """Run a job from `core.prepare`. Raises `RequestError` or `EngineError`."""
        ready = asyncio.Event()
        generation = RequestState(job, request_id, self._core.tokenizer, lambda _: ready.set())
        if aborted:
            generation.end("abort")
        with self._running([] if aborted else [generation], request_id):
            finished = False
            while not finished:
                await ready.wait()
                if generation.raw_scores:
                    await asyncio.to_thread(generation.spell_out_scores)
                ready.clear()
                if generation.error is not None:
                    raise generation.error
                finished = generation.finished
                yield generation.take()

    async def _pool(self, work: Work, request_id: str) -> list[Pooling]:
        """Run all of the work's jobs to their end."""
        ended = asyncio.Semaphore(0)
        tokenizer = self._core.tokenizer
        runs = [Pooling(job, request_id, tokenizer, lambda _: ended.release()) for job in work.jobs]
        with self._running(runs, request_id):
            for _ in runs:
                await ended.acquire()
        return runs

    @contextmanager
    def _running(self, generations: Sequence[RequestState], request_id: str) -> Iterator[None]:
        """They run until they end, their id is aborted, or the block is left."""
        dispatcher = self._core.dispatcher
        try:
            with self._aborts.calling(partial(dispatcher.abort, generations), request_id):
                if generations:
                    dispatcher.start(generations, asyncio.get_running_loop().call_soon_threadsafe)
                yield
        finally:
            dispatcher.cancel(generations)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Each request with such an id ends with the finish reason "abort"."""
        self._aborts.abort([request_id] if isinstance(request_id, str) else request_id)

    async def check_health(self) -> None:
        """Raises `EngineError` if the engine has failed or was shut down."""
        self._core.dispatcher.check_health()

    async def reset_prefix_cache(self) -> bool:
        self._core.dispatcher.engine.reset_prefix_cache()
        return True

    async def add_lora(self, lora_request: LoRARequest) -> bool:
        """Read an adapter now, and keep it. It replaces any of the same name or id."""
        await asyncio.to_thread(self._core.adapters.add, lora_request)
        return True

    async def remove_lora(self, lora_id: int) -> bool:
        """Says whether there was one. Requests that have begun with it run to their end."""
        return self._core.adapters.remove(lora_id)

    async def list_loras(self) -> set[int]:
        return self._core.adapters.ids

    def get_tokenizer(self) -> PublicTokenizer:
        return PublicTokenizer(self._core.tokenizer)

    def shutdown(self) -> None:
        """Abort all requests, and give back the threads and the memory."""
        self._core.close()


class ServedLLM(AsyncLLM):
    """For stoker's own server and commands, which prepare their jobs themselves."""

    def __init__(self, engine_args: EngineArgs) -> None:
        super().__init__(engine_args)
        self.core = self._core

    stream = AsyncLLM._stream
    pool = AsyncLLM._pool
