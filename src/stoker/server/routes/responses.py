"""POST /v1/responses, and GET and DELETE /v1/responses/{id}."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import msgspec
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from stoker.errors import RequestError
from stoker.server.conversation import Toolbox, notice
from stoker.server.endpoint import post, service_of
from stoker.server.errors import HttpError, describe
from stoker.server.replies import JsonReply
from stoker.server.routes.blocks import Block, BlocksBody, BlockWriter
from stoker.server.routes.openai import Json
from stoker.server.routes.response_items import ClientTool, as_messages, client_tools, full_name
from stoker.server.running import Run
from stoker.server.service import Service

_ID_LENGTH = 32  # an item's id is its response's, and then its index
_FIELD_NAMES = {"prompt": "input", "max_tokens": "max_output_tokens", "structured_outputs": "text"}


class ResponsesBody(BlocksBody, kw_only=True):
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **BlocksBody.unsupported,
        **dict.fromkeys(("conversation", "prompt"), ()),
        "background": (False,),
        "truncation": ("disabled",),
        "context_management": ([],),
    }
    keeps_nulls: ClassVar[frozenset[str]] = BlocksBody.keeps_nulls | {"text"}

    input: str | list[dict[str, Any]]
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    include: tuple[str, ...] = ()
    max_output_tokens: int | None = None
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    text: dict[str, Any] = {}  # noqa: RUF012 (msgspec copies it)
    reasoning: dict[str, str] = {}  # noqa: RUF012
    metadata: dict[str, Any] = {}  # noqa: RUF012

    @property
    def compiles(self) -> bool:
        """A stored conversation may be long, so it is prepared aside too."""
        return bool(self.text.get("format") or self.previous_response_id) or super().compiles

    def toolbox(self, tools: list[ClientTool]) -> Toolbox:
        functions = [each.function for each in tools]
        match self.tool_choice:
            case str(mode):
                return Toolbox(functions, mode, None, self.parallel_tool_calls)
            case {"type": "function" | "custom", "name": str()} as named:
                return Toolbox(functions, "required", [full_name(named)], parallel=False)
            case {
                "type": "allowed_tools",
                "mode": "auto" | "required" as mode,
                "tools": list(some),
            }:
                only = [each.function["name"] for each in client_tools(some)]
                return Toolbox(functions, mode, only, self.parallel_tool_calls)
        raise RequestError("tool_choice must name a function, or allowed_tools.", "tool_choice")

    def text_structure(self) -> Json | None:
        match self.text.get("format"):
            case None | {"type": "text"}:
                return None
            case {"type": "json_object"}:
                return {"json_object": True}
            case {"type": "json_schema", "schema": dict(schema)}:
                return {"json": schema}
        raise RequestError(
            "text.format must be text, json_object, or json_schema with a schema.", "text"
        )


def respond(service: Service, body: ResponsesBody, _headers: Headers) -> Response:
    if "message.output_text.logprobs" in body.include:
        raise RequestError("include cannot ask for logprobs; chat completions has them.", "include")
    items: list[Json] = []
    if body.previous_response_id is not None:
        earlier = _stored(service, body.previous_response_id, "previous_response_id")
        items = earlier["input"] + earlier["response"]["output"]
    if isinstance(body.input, str):
        items.append({"role": "user", "content": body.input})
    else:
        items += _resolved(service, body.input)
    tools = list(client_tools(body.tools))
    conversation = body.converse(
        service,
        as_messages(body.instructions, items),
        body.toolbox(tools),
        effort=body.reasoning.get("effort"),
    )
    limits = (
        body.max_output_tokens,
        body.max_tokens,
        service.llm.core.default_sampling.get("max_tokens"),
    )
    sampling = {"max_tokens": next((each for each in limits if each is not None), None)}
    try:
        run = body.start(
            service, conversation, "resp", sampling, _FIELD_NAMES, body.text_structure()
        )
    except RequestError as error:
        raise RequestError(
            str(error), "input" if error.param == "messages" else error.param
        ) from None
    return _ResponseWriter(run, body, items, tools).reply(body.stream)


async def by_id(request: Request) -> Response:
    service, key = service_of(request), request.path_params["id"]
    if request.query_params.get("stream") == "true":
        raise RequestError("A stored response cannot be streamed; leave stream out.", "stream")
    response = _stored(service, key, None)["response"]
    if request.method != "DELETE":
        return JsonReply(response)
    service.responses.delete(key)
    return JsonReply({"id": key, "object": "response", "deleted": True})


def _stored(service: Service, key: str, param: str | None) -> Json:
    entry: Json | None = service.responses.get(key)
    if entry is None:
        raise HttpError(
            404,
            f"The response {key!r:.80} is not stored. It may have made room for newer ones; "
            "send the whole conversation, or raise --responses-store-bytes.",
            param,
        )
    return entry


def _resolved(service: Service, items: list[Json]) -> list[Json]:
    """With each reference replaced by the stored item."""
    keys = {
        each["id"]: "resp_" + each["id"].partition("_")[2][:_ID_LENGTH]
        for each in items
        if _is_reference(each)
    }
    responses = [_stored(service, key, "input")["response"] for key in set(keys.values())]
    known = {item["id"]: item for each in responses for item in each["output"]}
    # Each stands in once, so that a short body cannot make a huge conversation.
    return [known.pop(each["id"], each) if _is_reference(each) else each for each in items]


def _is_reference(item: Json) -> bool:
    """Its type may be left out."""
    is_meant = item.get("type") == "item_reference" or len(item) == 1
    return is_meant and isinstance(item.get("id"), str)


class _ResponseWriter(BlockWriter):
    call_id_prefix = "call_"

    def __init__(
        self, run: Run, body: ResponsesBody, items: list[Json], tools: list[ClientTool]
    ) -> None:
        super().__init__(run)
        self._body = body
        self._items = items
        self._tools = {each.function["name"]: each for each in tools}
        self._created_at = int(time.time())
        self._is_stored = body.store
        self._num_events = 0

    def encode(self, data: Json) -> bytes:
        data["sequence_number"] = self._num_events
        self._num_events += 1
        return super().encode(data)

    def opening(self) -> list[Json]:
        kinds = ("response.created", "response.in_progress")
        return [{"type": kind, "response": self.whole()} for kind in kinds]

    def begun(self, block: Block) -> list[Json]:
        item = self._item(block) | {"status": "in_progress"}
        if block.kind == "call":
            return [self._event(block, "output_item.added", item=item)]
        return [
            self._event(block, "output_item.added", item=item | {"content": []}),
            self._event(block, "content_part.added", part=item["content"][0]),
        ]

    def grown(self, block: Block, text: str) -> list[Json]:
        if block.kind == "content":
            return [self._event(block, "output_text.delta", delta=text, logprobs=[])]
        if block.kind == "reasoning":
            return [self._event(block, "reasoning_text.delta", delta=text)]
        if self._tools[block.name].is_custom:
            return []
        return [self._event(block, "function_call_arguments.delta", delta=text)]

    def ended(self, block: Block) -> list[Json]:
        item, text = self._item(block), block.text
        events: dict[str, Json]
        if item["type"] == "function_call":
            events = {"function_call_arguments.done": {"arguments": text, "name": item["name"]}}
        elif item["type"] == "custom_tool_call":
            events = {
                "custom_tool_call_input.delta": {"delta": item["input"]},
                "custom_tool_call_input.done": {"input": item["input"]},
            }
        else:
            part = item["content"][0]
            events = {
                f"{part['type']}.done": {"text": text, "logprobs": []},
                "content_part.done": {"part": part},
            }
        events["output_item.done"] = {"item": item}
        return [self._event(block, kind, **fields) for kind, fields in events.items()]

    def closing(self) -> list[Json]:
        entry = {"input": self._items, "response": self.whole()}
        if self._is_stored and not self.run.service.responses.put(self.run.id, entry):
            notice("A response was not stored, as it is larger than --responses-store-bytes.")
            self._is_stored = False
        response = self.whole()
        return [{"type": f"response.{response['status']}", "response": response}]

    def failed(self, error: Exception) -> list[Json]:
        failure = {"code": "server_error", "message": describe(error)[1]["error"]["message"]}
        response = self.whole() | {"status": "failed", "error": failure, "store": False}
        return [{"type": "response.failed", "response": response}]

    def whole(self) -> Json:
        body, params = self._body, self.prompt.job.params
        is_cut = self.finish_reason == "length"
        status = {None: "in_progress", "stop": "completed"}.get(self.finish_reason, "incomplete")
        return {
            "id": self.run.id,
            "object": "response",
            "created_at": self._created_at,
            "model": self.model,
            "weight_version": self.run.weight_version,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [self._item(block) for block in self.blocks],
            "usage": self._usage() if self.finish_reason else None,
            "instructions": body.instructions,
            "previous_response_id": body.previous_response_id,
            "store": self._is_stored,
            "max_output_tokens": body.max_output_tokens,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "tools": [x for x in body.tools if x["type"] in ("function", "custom", "namespace")],
            "tool_choice": body.tool_choice,
            "parallel_tool_calls": body.parallel_tool_calls,
            "text": body.text | {"format": body.text.get("format") or {"type": "text"}},
            "reasoning": body.reasoning,
            "metadata": body.metadata,
            "truncation": "disabled",
        }

    def _usage(self) -> Json:
        given, made = len(self.prompt.job.prompt_token_ids), self.run.num_completion_tokens
        cached = {"cached_tokens": self.prompt.num_cached_tokens, "cache_write_tokens": 0}
        return {
            "input_tokens": given,
            "input_tokens_details": cached,
            "output_tokens": made,
            "output_tokens_details": {"reasoning_tokens": self.num_reasoning_tokens},
            "total_tokens": given + made,
        }

    def _item_id(self, block: Block) -> str:
        prefix = {"reasoning": "rs", "content": "msg", "call": "fc"}[block.kind]
        return f"{prefix}_{self.run.id[-_ID_LENGTH:]}{block.index}"

    def _item(self, block: Block) -> Json:
        item = {"id": self._item_id(block), "status": "incomplete" if block.is_cut else "completed"}
        if block.kind == "reasoning":
            part: Json = {"type": "reasoning_text", "text": block.text}
            return {"type": "reasoning", **item, "summary": [], "content": [part]}
        if block.kind == "content":
            part = {"type": "output_text", "text": block.text, "annotations": []}
            return {"type": "message", **item, "role": "assistant", "content": [part]}
        tool = self._tools[block.name]
        item |= {"call_id": block.call_id, **tool.names}
        if not tool.is_custom:
            return {"type": "function_call", **item, "arguments": block.text}
        try:
            text = msgspec.json.decode(block.text, type=dict[str, str]).get("input", "")
        except msgspec.MsgspecError:  # not yet begun, or cut short
            text = ""
        return {"type": "custom_tool_call", **item, "input": text}

    def _event(self, block: Block, kind: str, **fields: object) -> Json:
        place: Json = {"output_index": block.index}
        if "item" not in fields:
            place["item_id"] = self._item_id(block)
            if block.kind != "call":
                place["content_index"] = 0
        return {"type": f"response.{kind}", **place, **fields}


ROUTES = [
    post("/v1/responses", ResponsesBody, respond),
    Route("/v1/responses/{id}", by_id, methods=["GET", "DELETE"]),
]
