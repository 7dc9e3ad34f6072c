"""Showing a model what its template would leave out, in a shape that the template does show."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from itertools import pairwise, takewhile

from stoker.errors import RequestError
from stoker.text.chat.losses import Chat, Loss, Render, find_losses
from stoker.text.chat.messages import (
    Message,
    Placeholder,
    joined,
    merge_turns,
    normalise_messages,
    signed,
    text_of,
    texts_of,
)

_USUAL_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "ai", "bot", "chatbot", "gpt", "model"), "assistant"),
    **dict.fromkeys(("tool", "function", "ipython", "observation"), "tool"),
}
_SYSTEM = ("system", "developer")


def with_known_roles(messages: list[Message], render: Render) -> list[Message]:
    """A role such as `human` becomes the usual one, if the template treats it like any stranger."""

    @cache
    def outcome(role: str) -> str | None:
        try:
            return render(Chat([{"role": each, "content": "Hi"} for each in ("user", role)]))
        except RequestError:
            return None

    def known(message: Message) -> Message:
        role = message["role"]
        usual = _USUAL_ROLES.get(role.lower(), role)
        if role in (usual, "developer") or outcome(role) not in (None, outcome("stranger")):
            return message
        return message | {"role": usual}

    return [known(each) for each in messages]


def render_whole(chat: Chat, render: Render) -> str:
    """A chat that loses nothing is rendered as it is. Raises `RequestError` if nothing helps."""
    chat = _normalised(chat)
    text, losses = render(chat), find_losses(chat, render)
    for mend in _MENDS:
        if not losses:
            break
        if (mended := _normalised(mend(chat, losses, render))) == chat:
            continue
        try:
            mended_text, left = render(mended), find_losses(mended, render)
        except RequestError as error:
            if error.param != "messages":
                raise
            continue
        if len(left) < len(losses):
            chat, text, losses = mended, mended_text, left
    if losses:
        raise _refusal(chat, min(losses))
    return text


def _normalised(chat: Chat) -> Chat:
    return replace(chat, messages=normalise_messages(chat.messages, keep_parts=True))


def _refusal(chat: Chat, loss: Loss) -> RequestError:
    if loss.kind in ("tool", "document"):
        what = f"{loss.kind}s[{loss.place}]"
    else:
        message = chat.messages[loss.place]
        what = f"the {loss.kind} of a message with the role {message['role']!r:.60}"
    return RequestError(
        f"The chat template leaves out {what}, so the model would never see it; use the roles "
        "system, user, assistant and tool, or give another template with --chat-template.",
        "messages",
    )


def _each_lost(
    change: Callable[[Message], Message], kind: str = "text"
) -> Callable[[Chat, set[Loss], Render], Chat]:
    def mend(chat: Chat, losses: set[Loss], _render: Render) -> Chat:
        numbered = enumerate(chat.messages)
        return replace(
            chat, messages=[change(x) if (kind, i) in losses else x for i, x in numbered]
        )

    return mend


def _in_parts(message: Message) -> Message:
    """For a template that reads only parts, or only the first text among them."""
    texts = texts_of(message)
    media = [each for each in texts if isinstance(each, Placeholder)]
    text = "\n".join(each for each in texts if not isinstance(each, Placeholder))
    return message | {"content": [*media, text]}


def _in_one_text(message: Message) -> Message:
    return message | {"content": text_of(message)}


def _text_before_calls(chat: Chat, losses: set[Loss], _render: Render) -> Chat:
    def apart() -> Iterator[Message]:
        for index, message in enumerate(chat.messages):
            if ("text", index) in losses and "tool_calls" in message:
                yield {"role": message["role"], "content": message["content"]}
                yield message | {"content": ""}
            else:
                yield message

    return replace(chat, messages=list(apart()))


def _text_with_result(chat: Chat, losses: set[Loss], _render: Render) -> Chat:
    """For a template that wants the user between any two texts of the assistant."""
    messages = list(chat.messages)
    for index, (message, result) in enumerate(pairwise(chat.messages)):
        if ("text", index) in losses and "tool_calls" in message and result["role"] == "tool":
            said = f"(With this call, you said: {text_of(message)})"
            messages[index] = message | {"content": ""}
            messages[index + 1] = result | {"content": joined(said, result["content"])}
    return replace(chat, messages=messages)


def _documents_from_user(chat: Chat, losses: set[Loss], _render: Render) -> Chat:
    if not isinstance(chat.documents, list | tuple) or all(x.kind != "document" for x in losses):
        return chat
    listed = "\n".join(json.dumps(x, ensure_ascii=False, default=str) for x in chat.documents)
    messages = _told(chat.messages, _users(chat.messages)[:1], f"Documents:\n{listed}")
    return replace(chat, messages=messages, documents=None)


def _one_system(chat: Chat, losses: set[Loss], _render: Render) -> Chat:
    """Those at the start become one. A later one keeps its place, as the user's."""
    lost = {place for kind, place in losses if kind == "text"}
    if all(chat.messages[index]["role"] not in _SYSTEM for index in lost):
        return chat
    opening = [
        each | {"role": "system"}
        for each in takewhile(lambda x: x["role"] in _SYSTEM, chat.messages)
    ]
    rest = [
        each | {"role": "user"} if index in lost and each["role"] in _SYSTEM else each
        for index, each in enumerate(chat.messages)
    ]
    return replace(chat, messages=merge_turns(opening) + merge_turns(rest[len(opening) :], "user"))


def _system_from_user(chat: Chat, losses: set[Loss], render: Render) -> Chat:
    """In the first turn, where it stays cached, unless the template's own place is the last."""
    system, *rest = chat.messages
    if ("text", 0) not in losses or system["role"] not in _SYSTEM:
        return chat
    users = _users(rest)
    has_media = any(isinstance(each, Placeholder) for each in texts_of(system))  # they keep order
    if (
        users
        and not has_media
        and ("text", 0) not in find_losses(Chat([system, *rest[: users[-1] + 1]]), render)
    ):
        users.reverse()
    return replace(chat, messages=_told(rest, users[:1], system["content"]))


def _users(messages: list[Message]) -> list[int]:
    return [index for index, each in enumerate(messages) if each["role"] == "user"]


def _told(messages: list[Message], places: list[int], content: object) -> list[Message]:
    """With the content at the start of the message in that place, or of a new one at the start."""
    if not places:
        return [{"role": "user", "content": content}, *messages]
    return [
        each | {"content": joined(content, each["content"])} if index in places else each
        for index, each in enumerate(messages)
    ]


# The least change comes first. One is kept if the template takes it, and loses less.
_MENDS = (
    _each_lost(_in_parts),
    _each_lost(_in_one_text),
    _each_lost(signed, "name"),
    _text_before_calls,
    _text_with_result,
    _documents_from_user,
    _one_system,
    _system_from_user,
)
