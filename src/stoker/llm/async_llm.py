"""Streaming generation for asyncio programs."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from contextlib import aclosing
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from stoker.config.engine import EngineArgs
from stoker.llm.async_controls import AsyncControls
from stoker.llm.model import Model
from stoker.llm.pooling.batch import Output, PoolingBatch
from stoker.llm.prompts import Prompt
from stoker.llm.request import PreparedRequest
from stoker.llm.request_state import RequestState
from stoker.llm.streaming import stream
from stoker.llm.thread_pools import ThreadPools
from stoker.llm.tokenization import Tokenization
from stoker.lora.request import LoRARequest
from stoker.outputs import RequestOutput
from stoker.pooling_params import PoolingParams
from stoker.sampling_params import SamplingParams
from stoker.text.public_tokenizer import PublicTokenizer

if TYPE_CHECKING:
    from stoker.llm.model_config import ModelConfig

_LONG_TEXT = 2048  # characters; tokenising these takes about a millisecond
_STRUCTURE_FIELDS = ("structured_outputs", "guided_decoding")

Prepared = TypeVar("Prepared")


class AsyncLLM(AsyncControls):
    """A model in this process, which streams the outputs of many requests at once.

    It may be created on any thread, and belongs to no event loop.
    """

    def __init__(self, engine_args: EngineArgs) -> None:
        super().__init__(Model(engine_args))
        self._thread_pools = ThreadPools()

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> AsyncLLM:
        return cls(engine_args)

    @property
    def model_config(self) -> ModelConfig:
        return self._model.config

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams,
        request_id: str,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        data_parallel_rank: int | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Stream one request's outputs. Closing or cancelling the generator aborts it."""
        model = self._model
        request = Tokenization.of(tokenization_kwargs).request(prompt, sampling_params, priority)

        def prepare() -> PreparedRequest:
            prepared = model.on_replica(model.prepare(request), data_parallel_rank)
            return model.adapters.attach([prepared], lora_request)[0]

        is_structured = any(getattr(sampling_params, name, None) for name in _STRUCTURE_FIELDS)
        compiles = is_structured or lora_request is not None
        prepared, aborted = await self._prepare(prepare, prompt, request_id, compiles)
        outputs = stream(model.client, prepared, request_id, RequestState.take, aborted=aborted)
        async with aclosing(outputs):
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
        model = self._model
        tokenization = Tokenization.of(tokenization_kwargs, truncate_prompt_tokens)
        params = tokenization.pooling_params(pooling_params)

        def prepare() -> PoolingBatch:
            options = tokenization.text_options()
            batch = model.pooler.pool(None, [prompt], [params], options=options, priority=priority)
            return replace(batch, inputs=model.adapters.attach(batch.inputs, lora_request))

        batch, aborted = await self._prepare(prepare, prompt, request_id, lora_request is not None)
        states = [] if aborted else await model.pool(batch, request_id)
        if states and not any(state.is_aborted for state in states):
            yield batch.outputs(states)[0]

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Each request with such an id ends with the finish reason "abort"."""
        ids = [request_id] if isinstance(request_id, str) else request_id
        self._model.client.aborts.abort(ids)

    async def check_health(self) -> None:
        """Raises `EngineError` if the engine has failed or was shut down."""
        self._model.check_health()

    async def add_lora(self, lora_request: LoRARequest) -> bool:
        """Read an adapter now, and keep it. It replaces any of the same name or id."""
        await asyncio.to_thread(self._model.adapters.add, lora_request)
        return True

    async def remove_lora(self, lora_id: int) -> bool:
        """Says whether there was one. Requests that have begun with it run to their end."""
        return self._model.adapters.remove(lora_id)

    async def list_loras(self) -> set[int]:
        return self._model.adapters.ids

    def get_tokenizer(self) -> PublicTokenizer:
        return PublicTokenizer(self._model.tokenizer)

    def shutdown(self) -> None:
        """Abort all requests, and give back the threads and the memory."""
        self._model.close()
        self._thread_pools = ThreadPools()  # the threads of the old ones end with them

    async def _prepare(
        self, work: Callable[[], Prepared], prompt: Prompt, request_id: str, compiles: bool
    ) -> tuple[Prepared, bool]:
        """The result of `work`, and whether the request was aborted meanwhile."""
        text = prompt.get("prompt") if isinstance(prompt, dict) else prompt
        is_long = isinstance(text, str) and len(text) > _LONG_TEXT
        has_media = isinstance(prompt, Mapping) and prompt.keys() & {"multi_modal_data", "content"}
        aborted = threading.Event()
        with self._model.client.aborts.calling(aborted.set, request_id):
            prepared = await self._thread_pools.prepare(
                work, "large" if is_long else "small", compiles=compiles, fetches=bool(has_media)
            )
        return prepared, aborted.is_set()


def model_of(llm: AsyncLLM) -> Model:
    """The model under an `AsyncLLM`, for a program that serves it over HTTP as well."""
    return llm._model
