"""The items and tools of the Responses API, as the messages and functions of a conversation."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from stoker.errors import RequestError
from stoker.server.conversation import notice
from stoker.server.routes.openai import Json
from stoker.text.messages import merge_turns

# A custom tool takes one free text, which the model writes as the only argument of a function.
_CUSTOM_SCHEMA = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
}


@dataclass(frozen=True)
class ClientTool:
    function: Json  # as the model sees it
    names: Json  # `name`, and `namespace` if it has one
    is_custom: bool


def client_tools(tools: list[Any], namespace: object = None) -> Iterator[ClientTool]:
    for tool in tools:
        match tool:
            case {"type": "namespace", "name": str(name), "tools": list(members)}:
                yield from client_tools(members, name)
            case {"type": "function" | "custom" as kind, "name": str(name)}:
                names = {"name": name} | ({"namespace": namespace} if namespace else {})
                function = {
                    "name": full_name(names),
                    "description": _description(tool),
                    "parameters": _CUSTOM_SCHEMA if kind == "custom" else tool.get("parameters"),
                }
                yield ClientTool(function, names, kind == "custom")
            case {"type": str(kind)} if kind not in ("function", "custom", "namespace"):
                notice(f"Tools of the type {kind!r:.60} are left out: only functions are served.")
            case _:
                raise RequestError("Each of tools needs a type, and beside that a name.", "tools")


def full_name(named: Json) -> str:
    namespace = named.get("namespace")
    return f"{namespace}__{named.get('name')}" if namespace else str(named.get("name"))


def _description(tool: Json) -> object:
    match tool:
        case {"format": {"definition": str(grammar)}}:
            notice("The grammar of a custom tool is shown to the model, but is not enforced.")
            return f"{tool.get('description') or ''}\nThe input has this grammar:\n{grammar}"
    return tool.get("description")


def as_messages(instructions: str | None, items: list[Json]) -> list[Json]:
    """Templates want one system message, at the start, and a whole turn in one message."""
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    for item in items:
        if (message := _message(item)) is None:
            continue
        if message["role"] in ("system", "developer"):
            is_first = not messages or messages[-1]["role"] == "system"
            message["role"] = "system" if is_first else "user"
        messages.append(message)
    return merge_turns(messages)


def _message(item: Json) -> Json | None:
    match item:
        case {"role": "user" | "assistant" | "system" | "developer" as role, "content": content}:
            return {"role": role, "content": _content(content)}
        case {"type": "reasoning"}:
            parts = item.get("content") or item.get("summary")
            texts = (
                [x.get("text") for x in parts if isinstance(x, dict)] if type(parts) is list else []
            )
            text = "\n".join(each for each in texts if isinstance(each, str))
            return {"role": "assistant", "content": "", "reasoning": text} if text else None
        case {"type": "function_call" | "custom_tool_call", "status": "incomplete"}:
            return None  # it was cut short, and so never ran
        case {"type": "function_call", "call_id": str(), "name": str(), "arguments": str(text)}:
            return _call(item, text)
        case {"type": "custom_tool_call", "call_id": str(), "name": str(), "input": str(text)}:
            return _call(item, {"input": text})
        case {"type": "function_call_output" | "custom_tool_call_output", "call_id": str(key)}:
            return {
                "role": "tool",
                "tool_call_id": key,
                "content": _content(item.get("output", "")),
            }
    kind = item.get("type", "message")
    raise RequestError(
        f"input has an incomplete or unsupported item of type {kind!r:.60}.", "input"
    )


def _call(item: Json, arguments: object) -> Json:
    function = {"name": full_name(item), "arguments": arguments}
    call = {"id": item["call_id"], "type": "function", "function": function}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _content(content: object) -> object:
    """As parts of a chat message. A part that the model cannot take is refused where all are."""
    return [_part(each) for each in content] if isinstance(content, list) else content


def _part(part: object) -> object:
    match part:
        case {"type": "input_image", "image_url": str(url)}:
            return {"type": "image_url", "image_url": {"url": url}}
    return part
