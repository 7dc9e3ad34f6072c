"""Writes a choice as Ollama's lines of JSON, or as one object."""

from __future__ import annotations

import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

import msgspec
from starlette.responses import Response

from stoker.llm.deltas import Delta, ReplyBlock
from stoker.server.api.common import Json
from stoker.server.api.common.logprobs import token_logprobs
from stoker.server.api.ollama.body import nanoseconds, timestamp
from stoker.server.choices import Choices, are_bulky
from stoker.server.errors import OLLAMA_PREFIX, describe
from stoker.server.http.replies import EventStream, LateJsonReply, encoded

Shape = Callable[[str, Json], Json]


class LineStream(EventStream):
    """A response of JSON lines."""

    media_type = "application/x-ndjson"


class ReplyWriter:
    """A call is written once it is whole, as its arguments are an object."""

    def __init__(self, choices: Choices, shape: Shape, num_best: int) -> None:
        self._choices, self._shape, self._num_best = choices, shape, num_best
        self._context = choices.context
        self._calls: dict[ReplyBlock, list[str]] = {}  # those that have not been written

    def reply(self, stream: bool) -> Response:
        if stream:
            return LineStream(self._choices.id, self._lines(), _failure, end=b"")
        return LateJsonReply(self._whole)

    async def _whole(self) -> Json:
        [whole] = deltas = await self._choices.complete()
        if are_bulky(deltas, with_prompts=False):
            news = await self._choices.write_aside(lambda _: self._news(whole), deltas)
        else:
            news = self._news(whole)
        return (news or self._line("", {})) | self._ending(whole)

    async def _lines(self) -> AsyncGenerator[bytes, None]:
        async with aclosing(self._choices.stream()) as ready:
            async for deltas in ready:
                if are_bulky(deltas, with_prompts=False):
                    yield await self._choices.write_aside(self._written, deltas)
                elif written := self._written(deltas):
                    yield written

    def _written(self, deltas: list[Delta]) -> bytes:
        lines = list(filter(None, map(self._news, deltas)))
        if deltas[-1].finish_reason:
            lines.append(self._line("", {}) | self._ending(deltas[-1]))
        return b"".join(msgspec.json.encode(line) + b"\n" for line in lines)

    def _line(self, text: str, others: Json) -> Json:
        head = {"model": self._context.model_name, "created_at": timestamp(time.time())}
        return head | self._shape(text, others) | {"done": False}

    def _news(self, delta: Delta) -> Json | None:
        texts: dict[str, list[str]] = {"content": [], "reasoning": []}
        for block, text in delta.events:
            is_call = block.kind == "call"
            (self._calls.setdefault(block, []) if is_call else texts[block.kind]).append(text)
        if delta.in_call and delta.finish_reason and self._calls:  # cut short, so it has no object
            self._calls.popitem()
        others: Json = {"thinking": "".join(texts["reasoning"])} if texts["reasoning"] else {}
        if self._calls and (delta.finish_reason or not delta.in_call):
            others["tool_calls"] = [self._call(*each) for each in self._calls.items()]
            self._calls = {}
        if not (texts["content"] or others or delta.logprobs):
            return None
        line = self._line("".join(texts["content"]), others)
        if delta.logprobs:
            tokenizer, count = self._context.model.tokenizer, max(0, self._num_best)
            line["logprobs"] = [
                encoded(token_logprobs(x, tokenizer, count)) for x in delta.logprobs
            ]
        return line

    def _call(self, block: ReplyBlock, parts: list[str]) -> Json:
        config, arguments = self._choices.prompts[0].parser_config, msgspec.Raw("".join(parts))
        assert config is not None
        # The model's own text may have line breaks, which would end the line.
        arguments = msgspec.Raw(msgspec.json.format(bytes(arguments), indent=-1))
        function = {"index": block.call_number, "name": block.name, "arguments": arguments}
        return {"id": config.calls.new_id("call_"), "function": function}

    def _ending(self, last: Delta) -> Json:
        context, times = self._context, last.state.times
        return {
            "done": True,
            "done_reason": last.finish_reason,
            "total_duration": nanoseconds(context.arrived_at, time.monotonic()),
            "load_duration": nanoseconds(context.arrived_at, context.loaded_at),
            "prompt_eval_count": self._choices.num_prompt_tokens,
            "prompt_eval_duration": nanoseconds(times.first_scheduled_time, times.first_token_time),
            "eval_count": self._choices.num_completion_tokens,
            "eval_duration": nanoseconds(times.first_token_time, times.last_token_time),
        }


def _failure(error: Exception) -> bytes:
    return msgspec.json.encode(describe(error, OLLAMA_PREFIX)[1]) + b"\n"
