"""Finding what a chat template leaves out of a conversation, whatever its reason."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from stoker.errors import RequestError
from stoker.text.chat.messages import Message, Placeholder

_TAG = re.compile(r"zq(\d+)qz", re.IGNORECASE)  # no filter of a template harms it

Kind = Literal["text", "name", "call", "tool", "document"]


@dataclass(frozen=True)
class Chat:
    messages: list[Message]  # normalised
    tools: Sequence[Mapping[str, Any]] | None = None
    documents: object = None


Render = Callable[[Chat], str]


class Loss(NamedTuple):
    kind: Kind
    place: int  # the index of the message, tool or document


def find_losses(chat: Chat, render: Render) -> set[Loss]:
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
    return {loss for number, loss in enumerate(tagger.losses) if str(number) not in shown}


class _Tagger:
    def __init__(self, messages: list[Message]) -> None:
        self.losses: list[Loss] = []  # what it means if the tag of that number is missing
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
            case {"function": {"name": str()} as function}:
                return {**given, "function": self.function(kind, index, function)}
            case {"name": str()}:
                return {**given, "name": self._tag(kind, index)}
        return given

    def document(self, index: int, given: object) -> object:
        """Its longest text stands for it."""
        if not isinstance(given, Mapping):
            return self._tag("document", index)
        key = max(given, key=lambda each: len(str(given[each])), default=None)
        return given if key is None else {**given, key: self._tag("document", index)}

    def _tag(self, kind: Kind, index: int) -> str:
        self.losses.append(Loss(kind, index))
        return f"zq{len(self.losses) - 1}qz"
