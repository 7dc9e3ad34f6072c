"""What a format of tool calls or of reasoning must say about itself."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from stoker.text.cursor import Steps
from stoker.text.messages import Message
from stoker.text.reply import ReplyReader
from stoker.text.tools import Schema, ToolUse

if TYPE_CHECKING:
    from stoker.text.lark import Lark


class CallFormat(ABC):
    sign: ClassVar[str]  # a template that holds this has the format
    # The first always begins a call. The others may, which `ReplyReader.bind` then confirms.
    openers: ClassVar[tuple[str, ...]]
    tokens: ClassVar[tuple[str, ...]]  # markers that the family's tokenizers have as tokens
    later_tokens: ClassVar[tuple[str, ...]] = ()  # those that only some of them have
    end_tokens: ClassVar[tuple[str, ...]] = ()  # they end a reply, whatever the configs say

    @abstractmethod
    def read(self, reader: ReplyReader, opener: str) -> Steps[None]:
        """Read what follows an opener. If it makes no `reader.call`, all of that is content."""

    @abstractmethod
    def grammar(self, lark: Lark, tools: ToolUse) -> str:
        """From the first opener to the end of the reply."""

    @abstractmethod
    def write(self, name: str, arguments: dict[str, Any]) -> str:
        """A call as the model would write it."""

    def new_id(self, prefix: str) -> str:
        return prefix + os.urandom(12).hex()

    def adapt(self, messages: list[Message]) -> list[Message]:
        """Past calls and results, in a shape that the family's templates accept."""
        return messages

    def adapt_schema(self, schema: Schema) -> Schema:
        """A tool's parameters, in a shape that the family's templates can show."""
        return schema


@dataclass(frozen=True)
class ReasoningFormat:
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


THINK = ReasoningFormat("<think>", "</think>", ends_at_call=True)
