"""Reading the choices of a reply. Streamed or not, it is made of the same deltas."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from functools import partial
from typing import TypeVar

from stoker.contracts.cache import PAGE_TOKENS
from stoker.errors import EngineError
from stoker.llm.deltas import Delta
from stoker.llm.request import PreparedRequest
from stoker.server import footprint
from stoker.server.context import RequestContext
from stoker.server.metrics import RequestMeter

# Deltas with this footprint take about 15 ms to write, and each by itself as long as 1,000 bytes.
_BULKY_BYTES = 2**21
_DELTA_BYTES = 1000
_STARTS_AT_ONCE = 64  # each takes the event loop a tenth of a millisecond

Written = TypeVar("Written")
Deltas = AsyncGenerator[list[Delta], None]


class Choices:
    """The streams of one reply's prompts, merged and metered. They run once, while being read.

    The index of a delta is that of its choice: the prompt's number times n, plus the sample's.
    """

    def __init__(
        self, context: RequestContext, request_id: str, prompts: list[PreparedRequest]
    ) -> None:
        self.context = context
        self.id = request_id
        self.prompts = prompts
        self.num_prompt_tokens = sum(len(each.prompt_token_ids) for each in prompts)
        self.num_completion_tokens = self.num_reasoning_tokens = 0
        parsing = prompts[0].parser_config
        self.may_reason = parsing is not None and parsing.reasoning is not None
        self.weight_version: str | None = None  # known once there is a delta
        self._num_cached_tokens = [0] * len(prompts)

    @property
    def num_cached_tokens(self) -> int:
        return sum(self._num_cached_tokens)

    @property
    def num_newly_cached_tokens(self) -> int:
        """The prompts' tokens that they have added to the prefix cache, in whole pages."""
        if not self.context.model.info.args.enable_prefix_caching:
            return 0
        num_pages = sum(len(each.prompt_token_ids) // PAGE_TOKENS for each in self.prompts)
        return num_pages * PAGE_TOKENS - self.num_cached_tokens

    def stream(self, *, by_token: bool = True) -> Deltas:
        """Lists of the deltas that are ready. Closing it aborts."""
        sources = [self._stream(number, by_token) for number in range(len(self.prompts))]
        return sources[0] if len(sources) == 1 else merge(sources)

    async def complete(self) -> list[Delta]:
        """One delta for each choice, with all of it, in their order."""
        choices: dict[int, Delta] = {}
        texts: dict[int, list[str]] = {}
        # Only a single token is reasoning or is not.
        async with aclosing(self.stream(by_token=self.may_reason)) as ready:
            async for deltas in ready:
                for delta in deltas:
                    self.keep(delta)
                    texts.setdefault(delta.index, []).append(delta.text)
                    whole = choices.setdefault(delta.index, delta)
                    if whole is not delta:
                        _extend(whole, delta)
        for index, whole in choices.items():
            whole.text = "".join(texts[index])
        return [choices[index] for index in sorted(choices)]

    def keep(self, delta: Delta) -> None:
        """Count a delta that is held until the reply ends. Raises `RequestError`."""
        self.context.slot.keep(_token_bytes(delta) + len(delta.text))

    async def write_aside(
        self, write: Callable[[list[Delta]], Written], deltas: list[Delta]
    ) -> Written:
        """Call `write` off the event loop, for deltas that `are_bulky`."""
        return await self.context.service.thread_pools.writing.run(partial(write, deltas))

    async def _stream(self, number: int, by_token: bool) -> Deltas:
        served, prepared = self.context.served, self.prompts[number]
        first_index = number * prepared.params.n
        meter = RequestMeter(served.metrics, prepared, self.id)
        key = abort_key(self.context.tenant, self.id)
        ready = served.model.stream(prepared, key, by_token=by_token)
        try:
            async for deltas in ready:
                meter.record(deltas)
                state = deltas[0].state
                if self.weight_version not in (None, state.weight_version):
                    raise EngineError("The weights changed between two prompts; try again.")
                self.weight_version = state.weight_version
                self._num_cached_tokens[number] = state.num_cached_tokens
                for delta in deltas:
                    if delta.finish_reason == "abort":
                        served.check_health()  # a shutdown is an error, not a short answer
                    delta.index += first_index
                    self.num_completion_tokens += len(delta.token_ids)
                    self.num_reasoning_tokens += len(delta.token_ids) * delta.is_reasoning
                yield deltas
        except Exception:
            meter.end("error")
            raise
        finally:
            meter.end("abort")
            await ready.aclose()


def abort_key(tenant: int | None, request_id: str) -> str:
    """What the model knows a request by. Clients choose ids, so each tenant has its own."""
    return f"{tenant}:{request_id}"


def are_bulky(deltas: list[Delta], with_prompts: bool) -> bool:
    """Whether writing them would hold up the event loop. A choice may begin with its prompt."""
    size = 0
    for delta in deltas:
        size += _DELTA_BYTES + _token_bytes(delta)
        if with_prompts and not delta.start:
            size += footprint.of_prompt(delta.state.prepared)
        if delta.finish_reason:  # which brings the experts of all its tokens
            prepared = delta.state.prepared
            size += (len(prepared.prompt_token_ids) + delta.start) * footprint.of_route(prepared)
    return size > _BULKY_BYTES


def _token_bytes(delta: Delta) -> int:
    prepared, size = delta.state.prepared, 0
    num_best = prepared.requests[0].sampling.logprobs
    if prepared.masking:
        num_best = prepared.masking.num_logprobs
        size = sum(map(footprint.of_mask, delta.masks or ()))
    per_token = footprint.of_token(num_best) + footprint.of_route(prepared)
    return size + len(delta.token_ids) * per_token


def joined(deltas: list[Delta]) -> Delta:
    """A choice's consecutive deltas as one. The first is changed."""
    whole, text = deltas[0], "".join(each.text for each in deltas)
    for each in deltas[1:]:
        _extend(whole, each)
    whole.text = text
    return whole


def _extend(whole: Delta, delta: Delta) -> None:
    """Append a delta to a choice, but for its text, which is joined at the end."""
    whole.token_ids += delta.token_ids
    whole.events += delta.events
    if whole.logprobs is not None:
        whole.logprobs += delta.logprobs or ()
    if whole.masks is not None:
        whole.masks += delta.masks or ()
    whole.in_call, whole.has_called = delta.in_call, delta.has_called
    whole.finish_reason, whole.stop_reason = delta.finish_reason, delta.stop_reason


async def merge(sources: list[Deltas]) -> Deltas:
    """Read all sources side by side. If one fails, or the reader leaves, all are closed.

    The reader gets all that is ready at once, so a slow one cannot fall ever further behind.
    """
    queue: asyncio.Queue[list[Delta] | Exception | None] = asyncio.Queue(len(sources))

    async def forward(source: Deltas) -> None:
        try:
            async with aclosing(source):
                async for deltas in source:
                    await queue.put(deltas)
            await queue.put(None)
        except Exception as error:
            await queue.put(error)

    tasks, num_open = [], len(sources)
    try:
        for source in sources:
            tasks.append(asyncio.create_task(forward(source)))
            if not len(tasks) % _STARTS_AT_ONCE:
                await asyncio.sleep(0)
        while num_open:
            items = [await queue.get(), *(queue.get_nowait() for _ in range(queue.qsize()))]
            num_open -= items.count(None)
            if deltas := [delta for item in items if isinstance(item, list) for delta in item]:
                yield deltas
            for item in items:
                if isinstance(item, Exception):
                    raise item
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
