"""Checking a conversation, and bringing it to the shape that chat templates expect."""

from __future__ import annotations

import json
from collections.abc import Mapping
from itertools import groupby
from operator import itemgetter
from typing import Any

from stoker.errors import RequestError
from stoker.sampling_params import invalid

Message = dict[str, Any]


class Placeholder(str):
    """The text that marks the place of an image or a video, for a template that takes no parts."""

    kind: str  # the type of the part that other templates get

    def __new__(cls, kind: str, text: str) -> Placeholder:
        placeholder = super().__new__(cls, text)
        placeholder.kind = kind
        return placeholder


def with_media_parts(message: Message) -> Message:
    """Of a normalised message. Until this last step, a placeholder passes for a part with text."""
    if not isinstance(message["content"], list):
        return message
    parts = [
        {"type": part["text"].kind} if isinstance(part["text"], Placeholder) else part
        for part in message["content"]
    ]
    return message | {"content": parts}


def normalise_messages(messages: object, *, keep_parts: bool) -> list[Message]:
    """Copies, without null fields. Content in parts is joined by newlines unless `keep_parts`."""
    if not isinstance(messages, list | tuple) or not messages:
        raise invalid("messages", "a list of at least one message", messages)
    conversation = [
        _normalise(message, f"messages[{index}]", keep_parts)
        for index, message in enumerate(messages)
    ]
    called = {}  # some templates say which tool a result is from
    for message in conversation:
        for call in message.get("tool_calls", ()):
            called[str(call.get("id"))] = call.get("function", call).get("name")
        if message["role"] == "tool" and (name := called.get(str(message.get("tool_call_id")))):
            message.setdefault("name", name)
    return conversation


def calls_of(message: Message) -> list[tuple[str, dict[str, Any]]]:
    """The name and the arguments of each call in a normalised message."""
    functions = [call.get("function", call) for call in message.get("tool_calls", ())]
    return [(str(each.get("name")), each.get("arguments") or {}) for each in functions]


def joined(*contents: Any) -> Any:
    """Several contents as one. Each is a string or a list."""
    given = [each for each in contents if each]
    if all(isinstance(each, str) for each in given):
        return "\n\n".join(given)
    return [part for each in given for part in (each if isinstance(each, list) else [each])]


def merge_turns(messages: list[Message]) -> list[Message]:
    """Many templates refuse two messages in a row from the user, or from the assistant."""
    merged: list[Message] = []
    for role, group in groupby(messages, itemgetter("role")):
        turn = list(group)
        if role == "tool" or len(turn) == 1:
            merged += turn
            continue
        whole = {key: value for each in turn for key, value in each.items()}
        for key in whole.keys() & {"content", "reasoning", "tool_calls"}:
            whole[key] = joined(*(each.get(key) for each in turn))
        merged.append(whole)
    return merged


def _normalise(given: object, where: str, keep_parts: bool) -> Message:
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise RequestError(f"{where} must be an object with a string 'role'.", "messages")
    message = {key: value for key, value in given.items() if value is not None}
    content = message.setdefault("content", "")
    if isinstance(content, list | tuple):
        texts = [_part_text(part, where) for part in content]
        if keep_parts and message["role"] != "tool":
            message["content"] = [{"type": "text", "text": text} for text in texts]
        else:
            message["content"] = "\n".join(texts)
    elif not isinstance(content, str):
        raise RequestError(f"{where}.content must be a string or a list of parts.", "messages")
    if reasoning := message.get("reasoning") or message.get("reasoning_content"):
        message["reasoning"] = message["reasoning_content"] = reasoning
    if calls := message.pop("tool_calls", None):  # templates take even an empty list for a call
        message["tool_calls"] = _with_parsed_arguments(calls, where)
    return message


def _part_text(part: object, where: str) -> str:
    match part:
        case (
            str(text)
            | {"type": "text" | "input_text" | "output_text", "text": str(text)}
            | {"type": "refusal", "refusal": str(text)}
        ):
            return text
        case {"type": str(kind)} if kind != "text":
            problem = f"a part of type {kind[:40]!r}, which this model does not take"
        case _:
            problem = "a part without 'type': 'text' and a string 'text'"
    raise RequestError(f"{where}.content has {problem}.", "messages")


def _with_parsed_arguments(calls: object, where: str) -> list[Any]:
    """The API carries a call's arguments as a JSON string, but templates expect an object."""
    if not isinstance(calls, list | tuple):
        raise RequestError(f"{where}.tool_calls must be a list.", "messages")
    parsed = []
    for call in calls:
        match call:
            case {"function": {"arguments": str(text)} as function}:
                try:
                    call = {**call, "function": {**function, "arguments": json.loads(text or "{}")}}
                except (ValueError, RecursionError):
                    message = f"The arguments in {where}.tool_calls are not valid JSON."
                    raise RequestError(message, "messages") from None
        function = call.get("function", call) if isinstance(call, Mapping) else None
        if not isinstance(function, Mapping):
            raise RequestError(f"{where}.tool_calls must hold objects.", "messages")
        if not isinstance(function.get("arguments") or {}, Mapping):
            message = f"The arguments in {where}.tool_calls must be a JSON object."
            raise RequestError(message, "messages")
        parsed.append(call)
    return parsed
