"""Runs prepared requests for a reader on an event loop."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import nullcontext
from typing import TypeVar

from stoker.llm.engine_client import EngineClient
from stoker.llm.pooling.batch import PoolingBatch, PoolingState
from stoker.llm.request import PreparedRequest
from stoker.llm.request_state import RequestState

Taken = TypeVar("Taken")


async def stream(
    client: EngineClient,
    prepared: PreparedRequest,
    request_id: str,
    take: Callable[[RequestState], Taken],
    *,
    aborted: bool = False,  # while it was prepared
) -> AsyncGenerator[Taken, None]:
    """Yields what `take` makes of the request whenever it has changed. Closing it aborts."""
    ready, post = asyncio.Event(), asyncio.get_running_loop().call_soon_threadsafe
    state = RequestState(prepared, request_id, client.tokenizer, lambda _: ready.set())
    if aborted:
        state.end("abort")
    with nullcontext() if aborted else client.running([state], request_id, post):
        finished = False
        while not finished:
            await ready.wait()
            if state.raw_scores:
                await asyncio.to_thread(state.spell_out_scores)
            ready.clear()
            if state.error is not None:
                raise state.error
            finished = state.finished
            yield take(state)


async def pool(client: EngineClient, batch: PoolingBatch, request_id: str) -> list[PoolingState]:
    """Run all of a batch's inputs to their end. Cancelling it aborts them."""
    ended, post = asyncio.Semaphore(0), asyncio.get_running_loop().call_soon_threadsafe
    states = [
        PoolingState(each, request_id, client.tokenizer, lambda _: ended.release())
        for each in batch.inputs
    ]
    with client.running(states, request_id, post):
        for _ in states:
            await ended.acquire()
    return states
