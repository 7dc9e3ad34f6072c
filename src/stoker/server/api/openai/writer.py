"""What the replies of completions and chat completions share: the envelope, usage and stream."""

from __future__ import annotations

import base64
import io
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, ClassVar

from starlette.responses import Response

from stoker.llm.deltas import Delta
from stoker.llm.request_state import RequestState
from stoker.outputs import PositionLogprobs, RequestMetrics
from stoker.server.api.common import Json
from stoker.server.api.common.generation_body import GenerationBody
from stoker.server.api.common.logprobs import best, floored
from stoker.server.choices import Choices, are_bulky
from stoker.server.http.replies import EventStream, LateJsonReply, encoded, event
from stoker.version import __version__


class Writer(ABC):
    """Writes the reply to one request. A route supplies the JSON of its choices."""

    object_name: ClassVar[str]
    chunk_object_name: ClassVar[str]

    def __init__(self, choices: Choices, body: GenerationBody) -> None:
        context = choices.context
        self.choices = choices
        self.body = body
        self.tokenizer = context.model.tokenizer
        as_ids = body.return_tokens_as_token_ids
        self.tokens_as_ids = context.args.return_tokens_as_token_ids if as_ids is None else as_ids
        self.tokens_as_ids |= self.tokenizer.is_absent  # or all keys of logprobs would be ""
        self._fixed = {
            "id": choices.id,
            "object": self.chunk_object_name if body.stream else self.object_name,
            "created": int(time.time()),
            "model": context.model_name,
            "system_fingerprint": f"stoker-{__version__}",
        }
        options, is_forced = body.stream_options, context.args.enable_force_include_usage
        self._ends_in_usage = is_forced or bool(options and options.include_usage)
        self.counts_each_chunk = self._ends_in_usage and (
            is_forced or bool(options and options.continuous_usage_stats)
        )
        is_single = len(choices.prompts) == body.num_samples == 1
        self._is_timed = context.args.enable_per_request_metrics and is_single
        self._state: RequestState | None = None  # for its times
        self._content_time: float | None = None
        self._has_prompts = body.echo or body.return_token_ids or body.prompt_logprobs is not None
        self._has_prompts |= context.model.info.args.aux_output.enable_return_routed_experts

    @property
    def envelope(self) -> Json:
        return {**self._fixed, "weight_version": self.choices.weight_version}

    @abstractmethod
    def whole(self, choices: list[Delta]) -> Json:
        """The plain reply, but for its envelope and usage."""

    @abstractmethod
    def piece(self, delta: Delta) -> Json:
        """One chunk for any number of a choice's tokens, but for its envelope and usage."""

    @abstractmethod
    def chunks(self, delta: Delta) -> bytes:
        """The events for one token, each made by `chunk`."""

    def reply(self) -> Response:
        if self.body.stream:
            return EventStream(self.choices.id, self._events())
        return LateJsonReply(self._content)

    def chunk(self, fields: Json, state: RequestState, num_tokens: int) -> bytes:
        """One event. `num_tokens` is how many the choice has, with this chunk."""
        if self.counts_each_chunk:
            counts = len(state.prepared.prompt_token_ids), num_tokens
            fields["usage"] = self._usage(*counts, cached_tokens=state.num_cached_tokens)
        return event(self.envelope | fields)

    def prompt_fields(self, state: RequestState) -> Json:
        scored, count, positions = None, self.body.prompt_logprobs, state.prompt_logprobs
        if count is not None and positions is not None:
            scored = [each and encoded(_scores(best(each, count))) for each in positions]
        token_ids = state.prepared.prompt_token_ids if self.body.return_token_ids else None
        return {"prompt_logprobs": scored, "prompt_token_ids": token_ids}

    def routing_fields(self, delta: Delta) -> Json:
        """For a choice's end: its experts."""
        if not (delta.finish_reason and delta.state.prepared.routing):
            return {}
        sample = delta.index % delta.state.prepared.params.n
        return {"routed_experts": npy_text(delta.state.routed_experts(sample))}

    async def _content(self) -> Json:
        whole = await self.choices.complete()
        if are_bulky(whole, self._has_prompts):
            fields = await self.choices.write_aside(self._whole_in_parts, whole)
        else:
            fields = self.whole(whole)
        self._state = whole[0].state
        return self.envelope | fields | self._totals()

    async def _events(self) -> AsyncGenerator[bytes, None]:
        async with aclosing(self.choices.stream()) as ready:
            async for deltas in ready:
                if self._is_timed:
                    self._note_content(deltas)
                if are_bulky(deltas, self._has_prompts):
                    yield await self.choices.write_aside(self._all_chunks, deltas)
                else:
                    yield self._all_chunks(deltas)
        if self._ends_in_usage:
            yield event(self.envelope | {"choices": []} | self._totals())

    def _all_chunks(self, deltas: list[Delta]) -> bytes:
        return b"".join(map(self.chunks, deltas))

    def _whole_in_parts(self, choices: list[Delta]) -> Json:
        """As `whole`, with each choice encoded by a call of its own, as a call holds the GIL."""
        fields = self.whole(choices)
        return fields | {"choices": [encoded(each) for each in fields["choices"]]}

    def _note_content(self, deltas: list[Delta]) -> None:
        self._state = deltas[0].state
        said = (x for x in deltas if any(each.block.kind == "content" for each in x.events))
        if self._content_time is None and (first := next(said, None)):
            times = self._state.times
            self._content_time = times.last_token_time if first.start else times.first_token_time

    def _totals(self) -> Json:
        ours = self.choices
        usage = self._usage(
            ours.num_prompt_tokens,
            ours.num_completion_tokens,
            cached_tokens=ours.num_cached_tokens,
            created_cache_tokens=ours.num_newly_cached_tokens,
        )
        if ours.may_reason:
            usage["completion_tokens_details"] = {"reasoning_tokens": ours.num_reasoning_tokens}
        if not (self._is_timed and self._state):
            return {"usage": usage}
        metrics = _timings(self._state.times, self._content_time, ours.num_completion_tokens)
        if self.body.stream:
            metrics = {name: value for name, value in metrics.items() if value is not None}
        return {"usage": usage, "metrics": metrics}

    def _usage(self, prompt_tokens: int, completion_tokens: int, **details: int) -> Json:
        has_details = self.choices.context.args.enable_prompt_tokens_details
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": details if has_details else None,
        }


def npy_text(values: Any) -> str | None:
    """An array, if there is one, as a `.npy` file in base64."""
    if values is None:
        return None
    import numpy as np

    np.save(file := io.BytesIO(), values)
    return base64.b64encode(file.getbuffer()).decode()


def _timings(times: RequestMetrics, content_time: float | None, num_tokens: int) -> Json:
    """As in vLLM, the time to a token leaves out that in the queue."""

    def between(start: float | None, end: float | None) -> float | None:
        return None if start is None or end is None else 1000 * (end - start)

    began, first, last = times.first_scheduled_time, times.first_token_time, times.last_token_time
    decoding, running = between(first, last), between(began, last)
    return {
        "queue_time_ms": between(times.arrival_time, began),
        "time_to_first_token_ms": between(began, first),
        "time_to_first_content_token_ms": between(began, content_time),
        "generation_time_ms": decoding,
        "mean_itl_ms": (decoding or 0.0) / (num_tokens - 1) if num_tokens > 1 else None,
        "tokens_per_second": 1000 * num_tokens / running if running else None,
    }


NO_TIMINGS = _timings(RequestMetrics(0.0, None, None, None), None, 0)  # every key, as null


def _scores(position: PositionLogprobs) -> dict[int, Json]:
    return {
        token_id: {"logprob": floored(each), "rank": each.rank, "decoded_token": each.decoded_token}
        for token_id, each in position.items()
    }
