"""Telling a model of tools, calls and results in plain messages, where its template cannot."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from stoker.text.chat.markup import AssistantMarkup
from stoker.text.templates.messages import Message, calls_of, joined, merge_turns

_WITH_TOOLS = "You are a helpful assistant, and can call tools."


def with_tools_described(
    messages: list[Message], tools: Sequence[Mapping[str, Any]], markup: AssistantMarkup
) -> list[Message]:
    """The messages, with the tools and an example of a call in the system message."""
    listed = "\n".join(json.dumps(each.get("function", each), ensure_ascii=False) for each in tools)
    example = markup.written(("tool_name", {"argument_name": "value"}))
    text = (
        f"You can call these tools, whose parameters are JSON schemas:\n{listed}\n\n"
        "If you need no tool, or have its result, answer in plain words. "
        f"To call a tool, write its name and arguments in exactly this form:\n{example}"
    )
    first, *rest = messages
    if first["role"] == "system":
        return [first | {"content": joined(first["content"], text)}, *rest]
    return [{"role": "system", "content": text}, *messages]


def with_tools_under(
    key: str, messages: list[Message], tools: Sequence[Mapping[str, Any]]
) -> list[Message]:
    """The messages, with the tools as JSON under a key of the system message."""
    if messages[0]["role"] != "system":
        messages = [{"role": "system", "content": _WITH_TOOLS}, *messages]
    listed = json.dumps([each.get("function", each) for each in tools], ensure_ascii=False)
    return [messages[0] | {key: listed}, *messages[1:]]


def without_system(messages: list[Message]) -> list[Message]:
    """The messages, with the opening system message made the start of the user's."""
    return merge_turns([messages[0] | {"role": "user"}, *messages[1:]])


def holds_calls(messages: list[Message]) -> bool:
    return any(each["role"] == "tool" or "tool_calls" in each for each in messages)


def with_calls_as_text(
    messages: list[Message], markup: AssistantMarkup, *, keeps_results: bool = False
) -> list[Message]:
    """The messages, with calls as the assistant's text, and results as the user's unless kept."""
    if not holds_calls(messages):
        return messages
    return merge_turns(
        [x if keeps_results and x["role"] == "tool" else _as_text(x, markup) for x in messages]
    )


def _as_text(message: Message, markup: AssistantMarkup) -> Message:
    if message["role"] == "tool":
        before, after = map(markup.controls.mark, ("<tool_response>", "</tool_response>"))
        return {"role": "user", "content": f"{before}\n{message['content']}\n{after}"}
    written = markup.written(*calls) if (calls := calls_of(message)) else ""
    kept = {key: value for key, value in message.items() if key != "tool_calls"}
    return kept | {"content": joined(message["content"], written)}
