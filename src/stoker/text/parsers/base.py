"""What a format of tool calls or of reasoning must say about itself."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from stoker.text.chat.messages import Message
from stoker.text.parsers.cursor import Steps
from stoker.text.parsers.reader import ReplyReader
from stoker.text.parsers.tools import Schema, ToolUse

if TYPE_CHECKING:
    from stoker.text.structured.lark import Lark


class CallFormat(ABC):
    """How one family of models writes tool calls: their parser, grammar and history."""

    # The family's templates hold this. It counts only where no call can be read back: in the
    # prompt of a template that writes none, and for `end_tokens`, which the start needs.
    signature: ClassVar[str]
    # The first always begins a call. The others may, which `ReplyReader.bind` then confirms.
    openers: ClassVar[tuple[str, ...]]
    tokens: ClassVar[tuple[str, ...]]  # markers that the family's tokenizers have as tokens
    later_tokens: ClassVar[tuple[str, ...]] = ()  # those that only some of them have
    end_tokens: ClassVar[tuple[str, ...]] = ()  # they end a reply, whatever the configs say
    framing: ClassVar[ReasoningFormat | None] = None  # that its calls cannot be read without

    @abstractmethod
    def read(self, reader: ReplyReader, opener: str) -> Steps[None]:
        """Read what follows an opener. If it makes no `reader.call`, all of that is content."""

    @abstractmethod
    def grammar(self, lark: Lark, tools: ToolUse) -> str:
        """The Lark expression of the calls, from the first opener to the end of the reply."""

    @abstractmethod
    def write(self, name: str, arguments: dict[str, Any]) -> str:
        """A call as the model would write it."""

    def new_id(self, prefix: str) -> str:
        return prefix + os.urandom(12).hex()

    def adapt_messages(self, messages: list[Message]) -> list[Message]:
        """Past calls and results, in a shape that the family's templates accept."""
        return messages

    def adapt_schema(self, schema: Schema) -> Schema:
        """A tool's parameters, in a shape that the family's templates can show."""
        return schema

    def fix_prompt(self, prompt: str, mark: Callable[[str], str]) -> str:
        """A rendered prompt, without the faults that the family's templates are known for.

        A control token stands there as `mark` gives it. What is only spelt so is a request's text.
        """
        return prompt


@dataclass(frozen=True)
class ReasoningFormat:
    """The markers with which one family of models sets its reasoning apart."""

    opener: str
    closer: str
    label: str = ""  # follows the opener, and is no part of the reasoning
    ends_at_call: bool = False
    is_implied: bool = False  # a reply begins with reasoning even if nothing opens it

    # For a format that frames the whole reply.
    next_turn: str = ""  # follows the closer
    answer_header: str = ""
    read_reply: Callable[[ReplyReader], Steps[None]] | None = None

    @property
    def frame(self) -> str:
        return self.opener + self.closer


def with_single_calls(messages: list[Message]) -> list[Message]:
    """Splits messages so that each has one call, before its result, as some templates need."""
    adapted: list[Message] = []
    waiting: dict[object, Message] = {}  # calls whose results have not come, by id
    for message in messages:
        if message["role"] != "tool":
            adapted += waiting.values()
            waiting = {}
            for index, call in enumerate(message.get("tool_calls", ())):
                key = str(call.get("id"))
                said = {"role": message["role"], "content": ""} if index else message
                waiting[index if key in waiting else key] = said | {"tool_calls": [call]}
        elif waiting:
            key = str(message.get("tool_call_id"))
            adapted.append(waiting.pop(key if key in waiting else next(iter(waiting))))
        if message["role"] == "tool" or "tool_calls" not in message:
            adapted.append(message)
    return [*adapted, *waiting.values()]


THINK = ReasoningFormat("<think>", "</think>", ends_at_call=True)
