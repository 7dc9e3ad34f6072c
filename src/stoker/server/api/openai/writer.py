"""What the replies of completions and chat completions share: the envelope, usage and stream."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import ClassVar

from starlette.responses import Response

from stoker.llm.deltas import Delta
from stoker.llm.request_state import RequestState
from stoker.outputs import PositionLogprobs
from stoker.server.api.common import Json
from stoker.server.api.common.generation_body import GenerationBody, StreamOptions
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
        self.tokens_as_ids = body.return_tokens_as_token_ids
        if self.tokens_as_ids is None:
            self.tokens_as_ids = context.args.return_tokens_as_token_ids
        self._fixed = {
            "id": choices.id,
            "object": self.chunk_object_name if body.stream else self.object_name,
            "created": int(time.time()),
            "model": context.model_name,
            "system_fingerprint": f"stoker-{__version__}",
        }
        self._options = body.stream_options or StreamOptions()
        self._has_prompts = body.echo or body.return_token_ids or body.prompt_logprobs is not None

    @property
    def _envelope(self) -> Json:
        return {**self._fixed, "weight_version": self.choices.weight_version}

    @abstractmethod
    def whole(self, choices: list[Delta]) -> Json:
        """The plain reply, but for its envelope and usage."""

    @abstractmethod
    def chunks(self, delta: Delta) -> bytes:
        """The events for one token, each made by `chunk`."""

    def reply(self) -> Response:
        if self.body.stream:
            return EventStream(self.choices.id, self._events())
        return LateJsonReply(self._content)

    def chunk(self, fields: Json, state: RequestState, num_tokens: int) -> bytes:
        """One event. `num_tokens` is how many the choice has, with this chunk."""
        if self._options.continuous_usage_stats:
            num_prompt_tokens = len(state.prepared.prompt_token_ids)
            fields["usage"] = self._usage(num_prompt_tokens, state.num_cached_tokens, num_tokens)
        return event(self._envelope | fields)

    def prompt_fields(self, state: RequestState) -> Json:
        scored, count, positions = None, self.body.prompt_logprobs, state.prompt_logprobs
        if count is not None and positions is not None:
            scored = [each and encoded(_scores(best(each, count))) for each in positions]
        token_ids = state.prepared.prompt_token_ids if self.body.return_token_ids else None
        return {"prompt_logprobs": scored, "prompt_token_ids": token_ids}

    async def _content(self) -> Json:
        whole = await self.choices.complete()
        if are_bulky(whole, self._has_prompts):
            fields = await self.choices.write_aside(self._whole_in_parts, whole)
        else:
            fields = self.whole(whole)
        return self._envelope | fields | {"usage": self._total_usage()}

    async def _events(self) -> AsyncGenerator[bytes, None]:
        async with aclosing(self.choices.stream()) as ready:
            async for deltas in ready:
                if are_bulky(deltas, self._has_prompts):
                    yield await self.choices.write_aside(self._all_chunks, deltas)
                else:
                    yield self._all_chunks(deltas)
        if self._options.include_usage:
            yield event(self._envelope | {"choices": [], "usage": self._total_usage()})

    def _all_chunks(self, deltas: list[Delta]) -> bytes:
        return b"".join(map(self.chunks, deltas))

    def _whole_in_parts(self, choices: list[Delta]) -> Json:
        """As `whole`, with each choice encoded by a call of its own, as a call holds the GIL."""
        fields = self.whole(choices)
        return fields | {"choices": [encoded(each) for each in fields["choices"]]}

    def _total_usage(self) -> Json:
        ours = self.choices
        return self._usage(
            ours.num_prompt_tokens, ours.num_cached_tokens, ours.num_completion_tokens
        )

    def _usage(self, prompt_tokens: int, cached_tokens: int, completion_tokens: int) -> Json:
        has_details = self.choices.context.args.enable_prompt_tokens_details
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens} if has_details else None,
        }


def _scores(position: PositionLogprobs) -> dict[int, Json]:
    return {
        token_id: {"logprob": floored(each), "rank": each.rank, "decoded_token": each.decoded_token}
        for token_id, each in position.items()
    }
