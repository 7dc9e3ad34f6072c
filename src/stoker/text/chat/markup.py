"""The control tokens that belong to an assistant's own words: those of reasoning and of calls."""

from __future__ import annotations

import re
from collections.abc import Iterable

from stoker.text.parsers.parser import Call, CallFormat, ReasoningFormat
from stoker.text.templates.control_tokens import ControlTokens, Phrases, map_texts
from stoker.text.templates.messages import Message, Placeholder

# By name too, since a client gets the markers of a format that is not read here, and returns them.
_OWN = re.compile(r"think|thought|reason|channel|call|\barg|param|invoke|tool.sep", re.I)
_OTHERS = re.compile(r"result|response|output", re.I)


class AssistantMarkup:
    """Marks the control tokens of reasoning and tool calls in an assistant's past turns.

    A request may write these, since none of them opens another role's turn.
    """

    def __init__(
        self,
        controls: ControlTokens,
        calls: CallFormat,
        reasoning: ReasoningFormat | None = None,
        tokens: Iterable[str] = (),  # of those two formats
    ) -> None:
        own = {
            each for each in controls.spellings if _OWN.search(each) and not _OTHERS.search(each)
        }
        own |= {*tokens}
        onward = calls.next_turn
        if reasoning is not None and reasoning.next_turn:
            onward = reasoning.closer + reasoning.next_turn
        if onward:  # its parts could begin anyone's turn
            own = {each for each in own if each not in onward} | {onward}
        self.controls, self.calls, self._own = controls, calls, Phrases(controls, own)

    def marked(self, message: Message) -> Message:
        """A normalised message with those tokens marked. Its calls' arguments stay text."""
        if message["role"] != "assistant":
            return message
        said = {key: message[key] for key in message.keys() & {"content", "reasoning"}}
        return {**message, **map_texts(self._mark, said)}

    def written(self, *calls: Call) -> str:
        """Calls as the model writes them. The format's markers are marked, and not the values'."""
        return self._own.swap(self.calls.syntax.write(map_texts(self._own.mark, calls)))

    def _mark(self, text: str) -> str:
        return text if isinstance(text, Placeholder) else self._own.mark(text)
