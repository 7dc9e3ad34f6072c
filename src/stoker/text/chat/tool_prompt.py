"""Telling a model of tools, calls and results in plain messages, where its template cannot."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from stoker.text.chat.messages import Message, calls_of, joined, merge_turns
from stoker.text.chat.speech import Speech


def with_tools_described(
    messages: list[Message], tools: Sequence[Mapping[str, Any]], speech: Speech
) -> list[Message]:
    listed = "\n".join(json.dumps(each.get("function", each), ensure_ascii=False) for each in tools)
    example = speech.call("tool_name", {"argument_name": "value"})
    text = (
        f"You can call these tools, whose parameters are JSON schemas:\n{listed}\n\n"
        "If you need no tool, or have its result, answer in plain words. "
        f"To call a tool, write its name and arguments in exactly this form:\n{example}"
    )
    first, *rest = messages
    if first["role"] == "system":
        return [first | {"content": joined(first["content"], text)}, *rest]
    return [{"role": "system", "content": text}, *messages]


def without_system(messages: list[Message]) -> list[Message]:
    """The first message, which is the system's, becomes the beginning of the user's."""
    return merge_turns([messages[0] | {"role": "user"}, *messages[1:]])


def holds_calls(messages: list[Message]) -> bool:
    return any(each["role"] == "tool" or "tool_calls" in each for each in messages)


def with_calls_as_text(messages: list[Message], speech: Speech) -> list[Message]:
    if not holds_calls(messages):
        return messages
    return merge_turns([_as_text(each, speech) for each in messages])


def _as_text(message: Message, speech: Speech) -> Message:
    if message["role"] == "tool":
        before, after = map(speech.controls.mark, ("<tool_response>", "</tool_response>"))
        return {"role": "user", "content": f"{before}\n{message['content']}\n{after}"}
    written = "\n".join(speech.call(*each) for each in calls_of(message))
    kept = {key: value for key, value in message.items() if key != "tool_calls"}
    return kept | {"content": joined(message["content"], written)}
