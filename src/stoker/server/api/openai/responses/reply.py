"""The reply of the Responses API, and its events."""

from __future__ import annotations

import os
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterator

import msgspec

from stoker.errors import ContextOverflow
from stoker.llm.deltas import Delta
from stoker.outputs import PositionLogprobs
from stoker.server.api.common import Json
from stoker.server.api.common.blocks import BlockWriter, OutputBlock, named_event
from stoker.server.api.common.logprobs import token_logprobs
from stoker.server.api.common.tools import ClientTool, custom_input
from stoker.server.choices import Choices
from stoker.server.errors import describe, notice
from stoker.server.http.replies import EventStream, encoded
from stoker.server.store import Stored

NOT_STORED = "A response was not stored, as it is larger than --responses-store-bytes."

_ID_LENGTH = 32  # an item's id is its response's, and then its index


def response_id_of(item_id: str) -> str:
    return "resp_" + item_id.partition("_")[2][:_ID_LENGTH]


def failure_of(error: Exception) -> Json:
    return {"code": "server_error", "message": describe(error)[1]["error"]["message"]}


def failed_stream(model: str, settings: Json, error: ContextOverflow) -> EventStream:
    """The events of a response that never began. The SDKs raise on the second."""
    key, failure = f"resp_{os.urandom(16).hex()}", describe(error, "/v1/responses")[1]["error"]
    response = {"id": key, "object": "response", "created_at": int(time.time()), "model": model}
    begun = {**response, **settings, "store": False, "output": [], "status": "in_progress"}

    async def events() -> AsyncGenerator[bytes, None]:
        steps: list[Json] = [
            {"type": "response.created", "response": begun},
            {**failure, "type": "error", "error": failure},
            {"type": "response.failed", "response": begun | {"status": "failed", "error": failure}},
        ]
        yield b"".join(named_event(x | {"sequence_number": i}) for i, x in enumerate(steps))

    return EventStream(key, events(), end=b"")


class ResponseWriter(BlockWriter):
    """Writes a response and its events, and stores it."""

    call_id_prefix = "call_"

    def __init__(
        self,
        choices: Choices,
        settings: Json,
        items: list[Json],
        tools: list[ClientTool],
        *,
        shows_tokens: bool,  # as vLLM's `input_messages` and `output_messages`
    ) -> None:
        """`settings` are the request's fields that a reply repeats, and `items` its whole input."""
        super().__init__(choices)
        self._settings = {name: encoded(value) for name, value in settings.items()}
        self.input = msgspec.json.encode(items) if settings["store"] else None  # while it is kept
        self._tools = {each.function["name"]: each for each in tools}
        self._created_at = int(time.time())
        self._num_events = 0
        self._tokenizer = choices.context.model.tokenizer
        self._token_ids: list[int] | None = [] if shows_tokens else None
        self._unshown: list[PositionLogprobs] = []  # of tokens whose text is still to come
        self._logprobs: defaultdict[int, list[msgspec.Raw]] = defaultdict(list)  # by block
        self._early_end: Json = {}  # the fields of a response that has failed or was cancelled

    def encode(self, data: Json) -> bytes:
        data["sequence_number"] = self._num_events
        self._num_events += 1
        return super().encode(data)

    def opening(self) -> list[Json]:
        kinds = ("response.created", "response.in_progress")
        return [{"type": kind, "response": self.whole()} for kind in kinds]

    def read(self, delta: Delta) -> Iterator[Json]:
        if self._token_ids is not None:
            self._token_ids += delta.token_ids
        if delta.logprobs:
            stops = self.prepared.requests[0].stop_token_ids
            self._unshown += (each for each in delta.logprobs if next(iter(each)) not in stops)
        yield from super().read(delta)
        if delta.events:
            self._unshown = []

    def begun(self, block: OutputBlock) -> list[Json]:
        item = self._item(block) | {"status": "in_progress"}
        if block.kind == "call":
            return [self._event(block, "output_item.added", item=item)]
        return [
            self._event(block, "output_item.added", item=item | {"content": []}),
            self._event(block, "content_part.added", part=item["content"][0]),
        ]

    def grown(self, block: OutputBlock, text: str) -> list[Json]:
        if block.kind == "content":
            logprobs = self._take_logprobs(block, text) if self._unshown else []
            return [self._event(block, "output_text.delta", delta=text, logprobs=logprobs)]
        if block.kind == "reasoning":
            return [self._event(block, "reasoning_text.delta", delta=text)]
        if self._tools[block.name].kind != "function":
            return []
        return [self._event(block, "function_call_arguments.delta", delta=text)]

    def ended(self, block: OutputBlock) -> list[Json]:
        item, text = self._item(block), block.text
        events: dict[str, Json]
        if item["type"] == "function_call":
            events = {"function_call_arguments.done": {"arguments": text, "name": item["name"]}}
        elif item["type"] == "custom_tool_call":
            events = {
                "custom_tool_call_input.delta": {"delta": item["input"]},
                "custom_tool_call_input.done": {"input": item["input"]},
            }
        elif item["type"] == "tool_search_call":
            events = {}
        else:
            part = item["content"][0]
            events = {
                f"{part['type']}.done": {"text": text, "logprobs": part.get("logprobs", [])},
                "content_part.done": {"part": part},
            }
        events["output_item.done"] = {"item": item}
        return [self._event(block, kind, **fields) for kind, fields in events.items()]

    def closing(self) -> list[Json]:
        self.store()
        return self.last_events()

    def failed(self, error: Exception) -> list[Json]:
        self.input = None
        self.end_early("failed", failure_of(error))
        return self.last_events()

    def store(self) -> None:
        if self.input is not None:
            entry = Stored(self.input, msgspec.json.encode(self.whole()))
            if not self.choices.context.responses.put(self.choices.id, entry):
                notice(NOT_STORED)
                self.input = None

    def end_early(self, status: str, error: Json | None = None) -> None:
        self._early_end = {"status": status, "error": error}
        for block in self.blocks[-1:]:
            block.is_cut = True

    def last_events(self) -> list[Json]:
        response = self.whole()
        kind = "incomplete" if response["status"] == "cancelled" else response["status"]
        return [{"type": f"response.{kind}", "response": response}]

    def whole(self) -> Json:
        params = self.prepared.params
        is_cut = self.finish_reason == "length"
        status = {None: "in_progress", "stop": "completed"}.get(self.finish_reason, "incomplete")
        has_ended = bool(self.finish_reason or self._early_end)
        output = [self._item(block) for block in self.blocks]
        if output and not has_ended:
            output[-1]["status"] = "in_progress"
        return {
            "id": self.choices.id,
            "object": "response",
            "created_at": self._created_at,
            "model": self.model,
            "weight_version": self.choices.weight_version,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": output,
            "usage": self._usage() if has_ended else None,
            **self._settings,
            "store": self.input is not None,
            "temperature": params.temperature,
            "top_p": params.top_p,
            **(self._raw_messages() if has_ended else {}),
            **self._early_end,
        }

    def _raw_messages(self) -> Json:
        if self._token_ids is None:
            return {}
        sides = {"input": self.prepared.prompt_token_ids, "output": self._token_ids}
        return {
            f"{side}_messages": [
                {
                    "type": "raw_message_tokens",
                    "message": self._tokenizer.decode(ids),
                    "tokens": ids,
                }
            ]
            for side, ids in sides.items()
        }

    def _take_logprobs(self, block: OutputBlock, text: str) -> list[msgspec.Raw]:
        """Those of the tokens that have written the text. Raises `RequestError`."""
        positions, self._unshown = self._unshown, []
        if len(block.parts) == 1:  # markers may have come before it
            sizes = [len(self._tokenizer.token_bytes(next(iter(each)))) for each in positions]
            while sum(sizes[1:]) >= len(text.encode()):
                del sizes[0], positions[0]
        count, context = self.prepared.params.logprobs, self.choices.context
        as_ids = context.args.return_tokens_as_token_ids
        taken = [
            encoded(token_logprobs(x, self._tokenizer, count, as_ids=as_ids)) for x in positions
        ]
        context.slot.keep(sum(map(len, taken)))
        self._logprobs[block.index] += taken
        return taken

    def _usage(self) -> Json:
        given, made = self.choices.num_prompt_tokens, self.choices.num_completion_tokens
        written = self.choices.num_newly_cached_tokens if made else 0  # or it may never have run
        cached = {"cached_tokens": self.choices.num_cached_tokens, "cache_write_tokens": written}
        return {
            "input_tokens": given,
            "input_tokens_details": cached,
            "output_tokens": made,
            "output_tokens_details": {"reasoning_tokens": self.choices.num_reasoning_tokens},
            "total_tokens": given + made,
        }

    def _item_id(self, block: OutputBlock) -> str:
        prefix = {"reasoning": "rs", "content": "msg", "call": "fc"}[block.kind]
        return f"{prefix}_{self.choices.id[-_ID_LENGTH:]}{block.index}"

    def _item(self, block: OutputBlock) -> Json:
        item = {"id": self._item_id(block), "status": "incomplete" if block.is_cut else "completed"}
        if block.kind == "reasoning":
            part: Json = {"type": "reasoning_text", "text": block.text}
            return {"type": "reasoning", **item, "summary": [], "content": [part]}
        if block.kind == "content":
            part = {"type": "output_text", "text": block.text, "annotations": []}
            if self.prepared.params.logprobs is not None:
                part["logprobs"] = self._logprobs[block.index].copy()
            return {"type": "message", **item, "role": "assistant", "content": [part]}
        tool = self._tools[block.name]
        item["call_id"] = block.call_id
        if tool.kind == "tool_search":
            search = {"execution": "client", "arguments": block.arguments}
            return {"type": "tool_search_call", **item, **search}
        item |= {"name": tool.name} | ({"namespace": tool.namespace} if tool.namespace else {})
        if tool.kind == "custom":
            return {"type": "custom_tool_call", **item, "input": custom_input(block.text)}
        return {"type": "function_call", **item, "arguments": block.text}

    def _event(self, block: OutputBlock, kind: str, **fields: object) -> Json:
        place: Json = {"output_index": block.index}
        if "item" not in fields:
            place["item_id"] = self._item_id(block)
            if block.kind != "call":
                place["content_index"] = 0
        return {"type": f"response.{kind}", **place, **fields}
