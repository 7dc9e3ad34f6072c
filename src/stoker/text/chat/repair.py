"""Repairing a conversation of which a chat template would silently leave something out.

Templates drop what they do not expect: a second system message, text beside a tool call, a name.
The omissions are found by rendering, and the messages are reshaped until the template shows all.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import pairwise, takewhile
from typing import Any, Literal, NamedTuple

from stoker.errors import RequestError
from stoker.records import Record
from stoker.text.templates.messages import (
    Message,
    Placeholder,
    joined,
    merge_turns,
    normalise_messages,
    text_of,
    texts_of,
    with_name_in_content,
)

_TAG = re.compile(r"zq(\d+)qz", re.IGNORECASE)  # no filter of a template harms it

Kind = Literal["text", "name", "call", "tool", "document"]


class Chat(Record):
    """What a template is given."""

    messages: list[Message]  # normalised
    tools: Sequence[Mapping[str, Any]] | None = None
    documents: object = None


Render = Callable[[Chat], str]


class Omission(NamedTuple):
    """One thing of a `Chat` that the template's output lacks."""

    kind: Kind
    position: int  # the index of the message, tool or document


def find_omissions(chat: Chat, render: Render) -> set[Omission]:
    """Renders a chat of the same shape with a tag for each text, and sees which come out.

    The texts themselves cannot be looked for: one may be short or repeated, and templates quote
    and trim them. Reasoning is not tagged, as models are trained without that of past turns.
    """
    tagger = _Tagger(chat.messages)
    documents = chat.documents
    if isinstance(documents, list | tuple):
        documents = [tagger.document(*each) for each in enumerate(documents)]
    probe = Chat(
        [tagger.message(*each) for each in enumerate(chat.messages)],
        chat.tools and [tagger.function("tool", *each) for each in enumerate(chat.tools)],
        documents,
    )
    try:
        shown = set(_TAG.findall(render(probe)))
    except RequestError:  # it takes only certain texts, so it does read them
        return set()
    return {
        omission for number, omission in enumerate(tagger.omissions) if str(number) not in shown
    }


class _Tagger:
    """Replaces each text of a chat with a numbered tag."""

    def __init__(self, messages: list[Message]) -> None:
        self.omissions: list[Omission] = []  # what it means if the tag of that number is missing
        # A result's name repeats its call's, and a lone assistant is the model itself.
        names = {str(x["name"]) for x in messages if x["role"] == "assistant" and "name" in x}
        self._nameless = ("tool",) if len(names) > 1 else ("tool", "assistant")

    def message(self, index: int, message: Message) -> Message:
        def text(given: str) -> str:
            is_tagged = given.strip() and not isinstance(given, Placeholder)
            return self._tag("text", index) if is_tagged else given

        tagged, content = dict(message), message["content"]
        if isinstance(content, str):
            tagged["content"] = text(content)
        else:
            tagged["content"] = [part | {"text": text(part["text"])} for part in content]
        if "tool_calls" in message:
            tagged["tool_calls"] = [self.function("call", index, x) for x in message["tool_calls"]]
        if message.get("name") and message["role"] not in self._nameless:
            tagged["name"] = self._tag("name", index)
        return tagged

    def function(self, kind: Kind, index: int, given: Any) -> Any:
        match given:
            case {"function": {"name": str(name)} as function}:
                tagged = {**given, "function": self.function(kind, index, function)}
                if str(given.get("id")).startswith(f"functions.{name}:"):  # shown for the name
                    tagged["id"] = tagged["function"]["name"]
                return tagged
            case {"name": str()}:
                return {**given, "name": self._tag(kind, index)}
        return given

    def document(self, index: int, given: object) -> object:
        """A document with a tag for its longest text."""
        if not isinstance(given, Mapping):
            return self._tag("document", index)
        key = max(given, key=lambda each: len(str(given[each])), default=None)
        return given if key is None else {**given, key: self._tag("document", index)}

    def _tag(self, kind: Kind, index: int) -> str:
        self.omissions.append(Omission(kind, index))
        return f"zq{len(self.omissions) - 1}qz"


_USUAL_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "ai", "bot", "chatbot", "gpt", "model"), "assistant"),
    **dict.fromkeys(("tool", "function", "ipython", "observation"), "tool"),
}
_SYSTEM = ("system", "developer")


def usual_role(role: str) -> str:
    """`user` for `human`, and so on. A role with no usual name keeps its own."""
    return _USUAL_ROLES.get(role.lower(), role)


def with_known_roles(messages: list[Message], render: Render) -> list[Message]:
    """Replaces a role such as `human` with the usual one, if the template does not know it."""

    @cache
    def outcome(role: str) -> str | None:
        try:
            return render(Chat([{"role": each, "content": "Hi"} for each in ("user", role)]))
        except RequestError:
            return None

    def known(message: Message) -> Message:
        role = message["role"]
        usual = usual_role(role)
        if role in (usual, "developer") or outcome(role) not in (None, outcome("stranger")):
            return message
        return message | {"role": usual}

    return [known(each) for each in messages]


def render_complete(chat: Chat, render: Render) -> str:
    """Renders a chat, repaired if the template would omit some of it.

    A chat that loses nothing is rendered as it is. Raises `RequestError` if no repair helps.
    """
    chat, text = _accepted(_normalised(chat), render)
    omissions = find_omissions(chat, render)
    for repair in _REPAIRS:
        if not omissions:
            break
        if (repaired := _normalised(repair(chat, omissions, render))) == chat:
            continue
        try:
            repaired_text, left = render(repaired), find_omissions(repaired, render)
        except RequestError as error:
            if error.param != "messages":
                raise
            continue
        if len(left) < len(omissions):
            chat, text, omissions = repaired, repaired_text, left
    if omissions:
        raise _refusal(chat, min(omissions))
    return text


def _accepted(chat: Chat, render: Render) -> tuple[Chat, str]:
    """The chat and its text. Qwen3.5's template refuses a system message that is not the first."""
    try:
        return chat, render(chat)
    except RequestError as error:
        later = {Omission("text", index) for index in range(1, len(chat.messages))}
        if error.param == "messages" and (repaired := _one_system(chat, later, render)) != chat:
            with suppress(RequestError):
                return (repaired := _normalised(repaired)), render(repaired)
        raise


def _normalised(chat: Chat) -> Chat:
    return replace(chat, messages=normalise_messages(chat.messages, keep_parts=True))


def _refusal(chat: Chat, omission: Omission) -> RequestError:
    if omission.kind in ("tool", "document"):
        what = f"{omission.kind}s[{omission.position}]"
    else:
        message = chat.messages[omission.position]
        what = f"the {omission.kind} of a message with the role {message['role']!r:.60}"
    return RequestError(
        f"The chat template leaves out {what}, so the model would never see it; use the roles "
        "system, user, assistant and tool, or give another template with --chat-template.",
        "messages",
    )


def _each_omitted(
    change: Callable[[Message], Message], kind: str = "text"
) -> Callable[[Chat, set[Omission], Render], Chat]:
    """A repair that applies `change` to each message with an omission of this kind."""

    def repair(chat: Chat, omissions: set[Omission], _render: Render) -> Chat:
        numbered = enumerate(chat.messages)
        return replace(
            chat, messages=[change(x) if (kind, i) in omissions else x for i, x in numbered]
        )

    return repair


def _in_parts(message: Message) -> Message:
    """Content as parts, for a template that reads only parts, or only their first text."""
    texts = texts_of(message)
    media = [each for each in texts if isinstance(each, Placeholder)]
    text = "\n".join(each for each in texts if not isinstance(each, Placeholder))
    return message | {"content": [*media, text]}


def _in_one_text(message: Message) -> Message:
    return message | {"content": text_of(message)}


def _text_before_calls(chat: Chat, omissions: set[Omission], _render: Render) -> Chat:
    """Gives the text beside a tool call a message of its own."""

    def apart() -> Iterator[Message]:
        for index, message in enumerate(chat.messages):
            if ("text", index) in omissions and "tool_calls" in message:
                yield {"role": message["role"], "content": message["content"]}
                yield message | {"content": ""}
            else:
                yield message

    return replace(chat, messages=list(apart()))


def _text_with_result(chat: Chat, omissions: set[Omission], _render: Render) -> Chat:
    """Moves a call's text into its result, for a template that wants roles to alternate."""
    messages = list(chat.messages)
    for index, (message, result) in enumerate(pairwise(chat.messages)):
        if ("text", index) in omissions and "tool_calls" in message and result["role"] == "tool":
            said = f"(With this call, you said: {text_of(message)})"
            messages[index] = message | {"content": ""}
            messages[index + 1] = result | {"content": joined(said, result["content"])}
    return replace(chat, messages=messages)


def _documents_from_user(chat: Chat, omissions: set[Omission], _render: Render) -> Chat:
    """Lists the documents in the first user message."""
    if not isinstance(chat.documents, list | tuple) or all(x.kind != "document" for x in omissions):
        return chat
    listed = "\n".join(json.dumps(x, ensure_ascii=False, default=str) for x in chat.documents)
    messages = _prepended(chat.messages, _users(chat.messages)[:1], f"Documents:\n{listed}")
    return replace(chat, messages=messages, documents=None)


def _one_system(chat: Chat, omissions: set[Omission], _render: Render) -> Chat:
    """Merges the opening system messages, and makes a later one a user message."""
    omitted = {index for kind, index in omissions if kind == "text"}
    if all(chat.messages[index]["role"] not in _SYSTEM for index in omitted):
        return chat
    opening = [
        each | {"role": "system"}
        for each in takewhile(lambda x: x["role"] in _SYSTEM, chat.messages)
    ]
    rest = [
        each | {"role": "user"} if index in omitted and each["role"] in _SYSTEM else each
        for index, each in enumerate(chat.messages)
    ]
    return replace(chat, messages=merge_turns(opening) + merge_turns(rest[len(opening) :], "user"))


def _system_from_user(chat: Chat, omissions: set[Omission], render: Render) -> Chat:
    """Moves the system message into a user message.

    That is the first one, where it stays cached, unless the template's own place is the last.
    """
    system, *rest = chat.messages
    if ("text", 0) not in omissions or system["role"] not in _SYSTEM:
        return chat
    users = _users(rest)
    has_media = any(isinstance(each, Placeholder) for each in texts_of(system))  # they keep order
    if (
        users
        and not has_media
        and ("text", 0) not in find_omissions(Chat([system, *rest[: users[-1] + 1]]), render)
    ):
        users.reverse()
    return replace(chat, messages=_prepended(rest, users[:1], system["content"]))


def _users(messages: list[Message]) -> list[int]:
    return [index for index, each in enumerate(messages) if each["role"] == "user"]


def _prepended(messages: list[Message], indices: list[int], content: object) -> list[Message]:
    """Puts content at the start of the messages at `indices`, or else in a new first one."""
    if not indices:
        return [{"role": "user", "content": content}, *messages]
    return [
        each | {"content": joined(content, each["content"])} if index in indices else each
        for index, each in enumerate(messages)
    ]


# The least change comes first. One is kept if the template takes it, and omits less.
_REPAIRS = (
    _each_omitted(_in_parts),
    _each_omitted(_in_one_text),
    _each_omitted(with_name_in_content, "name"),
    _text_before_calls,
    _text_with_result,
    _documents_from_user,
    _one_system,
    _system_from_user,
)
