"""POST /v1/responses, and GET and DELETE /v1/responses/{id}."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import msgspec
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from stoker.errors import RequestError
from stoker.server import footprint
from stoker.server.conversation import Toolbox
from stoker.server.endpoint import post, service_of
from stoker.server.errors import HttpError
from stoker.server.replies import JsonReply
from stoker.server.routes.blocks import BlocksBody
from stoker.server.routes.openai import Json
from stoker.server.routes.responses_items import ClientTool, as_messages, client_tools, full_name
from stoker.server.routes.responses_reply import ResponseWriter, response_id_of
from stoker.server.service import Service
from stoker.server.store import Stored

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
        refers = not isinstance(self.input, str) and any(map(_is_reference, self.input))
        is_slow = self.text.get("format") or self.previous_response_id or refers
        return bool(is_slow) or super().compiles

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

    def settings(self) -> Json:
        return {
            "instructions": self.instructions,
            "previous_response_id": self.previous_response_id,
            "store": self.store,
            "max_output_tokens": self.max_output_tokens,
            "tools": [x for x in self.tools if x["type"] in ("function", "custom", "namespace")],
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "text": self.text | {"format": self.text.get("format") or {"type": "text"}},
            "reasoning": self.reasoning,
            "metadata": self.metadata,
            "truncation": "disabled",
        }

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
        items = _parsed(service, earlier.input) + _parsed(service, earlier.response)["output"]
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
    return ResponseWriter(run, body.settings(), items, tools).reply(body.stream)


async def by_id(request: Request) -> Response:
    service, key = service_of(request), request.path_params["id"]
    if request.query_params.get("stream") == "true":
        raise RequestError("A stored response cannot be streamed; leave stream out.", "stream")
    entry = _stored(service, key, None)
    if request.method != "DELETE":
        return JsonReply(msgspec.Raw(entry.response))
    service.responses.delete(key)
    return JsonReply({"id": key, "object": "response", "deleted": True})


def _stored(service: Service, key: str, param: str | None) -> Stored:
    if (entry := service.responses.get(key)) is None:
        raise HttpError(
            404,
            f"The response {key!r:.80} is not stored. It may have made room for newer ones; "
            "send the whole conversation, or raise --responses-store-bytes.",
            param,
        )
    return entry


def _parsed(service: Service, data: bytes) -> Any:
    """A short body can name a long conversation, so that counts as part of it."""
    service.place.take(size=len(data) + footprint.of_parsing(data), param="input")
    return msgspec.json.decode(data)


def _resolved(service: Service, items: list[Json]) -> list[Json]:
    """With each reference replaced by the stored item."""
    keys = {response_id_of(each["id"]) for each in items if _is_reference(each)}
    responses = [_parsed(service, _stored(service, key, "input").response) for key in keys]
    known = {item["id"]: item for each in responses for item in each["output"]}
    # Each stands in once, so that a short body cannot make a huge conversation.
    return [known.pop(each["id"], each) if _is_reference(each) else each for each in items]


def _is_reference(item: Json) -> bool:
    """Its type may be left out."""
    is_meant = item.get("type") == "item_reference" or len(item) == 1
    return is_meant and isinstance(item.get("id"), str)


ROUTES = [
    post("/v1/responses", ResponsesBody, respond),
    Route("/v1/responses/{id}", by_id, methods=["GET", "DELETE"]),
]
