"""POST /v1/messages and /v1/messages/count_tokens: Anthropic's API."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from starlette.datastructures import Headers
from starlette.responses import Response

from stoker.errors import RequestError
from stoker.server.conversation import Conversation, Toolbox, notice
from stoker.server.endpoint import post
from stoker.server.replies import JsonReply
from stoker.server.routes.blocks import BlocksBody
from stoker.server.routes.messages_reply import MessageWriter
from stoker.server.routes.openai import MAX_STOP_STRINGS, Json
from stoker.server.routes.tokens import token_ids
from stoker.server.service import Service
from stoker.text.messages import joined, merge_turns

# Claude Code opens its system prompt with a line that changes every time, and would keep all the
# rest out of the prefix cache.
_BILLING = re.compile(r"\Ax-anthropic-billing-header.*\s*")


class InputMessage(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[dict[str, Any]]


class ToolChoice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(msgspec.Struct):
    type: str
    budget_tokens: int | None = None


class Format(msgspec.Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(msgspec.Struct):
    effort: str | None = None
    format: Format | None = None


class CountBody(BlocksBody, kw_only=True):
    keeps_nulls: ClassVar[frozenset[str]] = BlocksBody.keeps_nulls | {
        *("messages", "output_config", "output_format")
    }

    messages: Annotated[list[InputMessage], msgspec.Meta(min_length=1)]
    system: str | list[dict[str, Any]] = ""
    tool_choice: ToolChoice = msgspec.field(default_factory=ToolChoice)
    thinking: Thinking | None = None
    output_config: OutputConfig = msgspec.field(default_factory=OutputConfig)
    output_format: Format | None = None  # the older place
    mcp_servers: Annotated[list[Any], msgspec.Meta(max_length=0)] | None = None

    def conversation(self, service: Service) -> Conversation:
        system = list(_without_billing(_blocks(self.system)))
        messages = [{"role": "system", "content": _content(system)}] if system else []
        for message in self.messages:
            messages += _translate(message)
        last = messages[-1]
        return self.converse(
            service,
            merge_turns(messages),
            self._toolbox(),
            effort=self.output_config.effort,
            thinks=None if self.thinking is None else self.thinking.type != "disabled",
            continues=last["role"] == "assistant" and "tool_calls" not in last,
        )

    def _toolbox(self) -> Toolbox:
        functions = []
        for tool in self.tools:
            if tool.get("type") in (None, "custom"):
                keys = {"name": "name", "description": "description", "parameters": "input_schema"}
                functions.append({ours: tool.get(theirs) for ours, theirs in keys.items()})
            else:
                notice(f"Tools of the type {tool['type']!r:.60} are left out: they have no schema.")
        choice = self.tool_choice
        return Toolbox(
            functions,
            "none" if choice.type == "none" else "auto" if choice.type == "auto" else "required",
            [choice.name] if choice.type == "tool" else None,
            parallel=choice.type != "tool" and not choice.disable_parallel_tool_use,
        )


class MessagesBody(CountBody, kw_only=True):
    max_tokens: int
    stop_sequences: Annotated[list[str], msgspec.Meta(max_length=MAX_STOP_STRINGS)] | None = None

    @property
    def compiles(self) -> bool:
        return bool(self.output_config.format or self.output_format) or super().compiles


def create(service: Service, body: MessagesBody, _headers: Headers) -> Response:
    if body.thinking is not None and body.thinking.budget_tokens is not None:
        notice("thinking.budget_tokens has no effect: only max_tokens limits the thinking.")
    wanted = body.output_config.format or body.output_format
    names = {"prompt": "messages", "stop": "stop_sequences", "structured_outputs": "output_config"}
    try:
        run = body.start(
            service,
            body.conversation(service),
            "msg",
            {"stop": body.stop_sequences or body.stop},
            names,
            None if wanted is None else {"json": wanted.schema},
        )
    except RequestError as error:
        if "maximum context length" not in str(error):
            raise
        # On these words, agents shorten the conversation and try again.
        raise RequestError(f"prompt is too long: {error}", error.param) from None
    return MessageWriter(run).reply(body.stream)


def count_tokens(service: Service, body: CountBody, _headers: Headers) -> Response:
    prompt = body.conversation(service).prompt(service.llm.core)
    return JsonReply({"input_tokens": len(token_ids(service, prompt, "messages", False))})


def _translate(message: InputMessage) -> Iterator[Json]:
    """Results become messages of their own, before the rest."""
    ours: Json = {"role": "assistant" if message.role == "assistant" else "user"}
    rest, thoughts, has_results = [], [], False
    for block in _blocks(message.content):
        match block:
            case {"type": "thinking", "thinking": str(text)}:
                thoughts.append(text)
            case {"type": "redacted_thinking"}:
                pass  # another model's, and encrypted
            case {"type": "tool_use", "id": str(key), "name": str(name), "input": dict(arguments)}:
                call = {"id": key, "type": "function"}
                function = {"name": name, "arguments": arguments}
                ours.setdefault("tool_calls", []).append(call | {"function": function})
            case {"type": "tool_result", "tool_use_id": str(key)}:
                result = _content(_blocks(block.get("content") or ""))
                result = joined("Error:" if block.get("is_error") else "", result)
                has_results = True
                yield {"role": "tool", "tool_call_id": key, "content": result}
            case {"type": "thinking" | "tool_use" | "tool_result" as kind}:
                raise RequestError(f"messages has an incomplete {kind} block.", "messages")
            case _:
                rest.append(block)
    if any(thoughts):
        ours["reasoning"] = joined(*thoughts)
    if rest or not has_results:
        yield ours | {"content": _content(rest)}


def _without_billing(blocks: list[Json]) -> Iterator[Json]:
    """A proxy may have joined that line to the instructions."""
    for block in blocks:
        if not isinstance(text := block.get("text"), str):
            yield block
        elif text := _BILLING.sub("", text):
            yield block | {"text": text}


def _blocks(content: object) -> list[Any]:
    if isinstance(content, list):
        return content
    return [{"type": "text", "text": content}] if content else []


def _content(blocks: list[Any]) -> Any:
    """As parts of a chat message. A part that the model cannot take is refused where all are."""
    return [_part(block) for block in blocks] or ""


def _part(block: Any) -> Any:
    match block:
        case {"type": "image", "source": {"media_type": str(kind), "data": str(data)}}:
            return {"type": "image_url", "image_url": {"url": f"data:{kind};base64,{data}"}}
        case {"type": "image", "source": {"url": str(url)}}:
            return {"type": "image_url", "image_url": {"url": url}}
        case {"type": "document", "source": {"type": "text", "data": str(text)}} | {
            "type": "tool_reference",
            "tool_name": str(text),
        }:
            return {"type": "text", "text": text}
    return block


ROUTES = [
    post("/v1/messages", MessagesBody, create),
    post("/v1/messages/count_tokens", CountBody, count_tokens),
]
