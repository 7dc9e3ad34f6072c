"""The one parser of replies: marked text goes in, and reasoning, content and tool calls come out.

A model has a `CallFormat` and a `ReasoningFormat`, whose parts call back into it.
"""

from __future__ import annotations

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from enum import Enum
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from stoker.records import Frozen, Record
from stoker.text.parsers.cursor import Cursor, MarkerTokens, Steps, is_marker
from stoker.text.parsers.tools import Schema, ToolChoice, names_holding
from stoker.text.templates.messages import Message

if TYPE_CHECKING:
    from stoker.text.parsers.lark import Lark

Call = tuple[str, dict[str, Any]]  # a tool's name and its arguments


class Part(ABC):
    """A piece of the syntax of calls: its reader, grammar and writer."""

    literals: tuple[str, ...] = ()  # its fixed texts, in which the model's tokens are looked for

    @abstractmethod
    def firsts(self, names: Collection[str]) -> list[str]:
        """The texts that it can begin with, given the tools' names. "" if it can be empty."""

    @abstractmethod
    def read(self, parser: ReplyParser) -> Steps[bool]:
        """Returns whether all of it came."""

    @abstractmethod
    def grammar(self, lark: Lark) -> str:
        """Its expression in Lark."""

    @abstractmethod
    def write(self, calls: Sequence[Call]) -> str:
        """Its text, as the model would write it."""


def _new_id(prefix: str) -> str:
    return prefix + os.urandom(8).hex()


def _unchanged(value: Any, *_: object) -> Any:
    return value


class CallFormat(Frozen):
    """How one family of models writes tool calls, and what its templates need."""

    syntax: Part  # from the first call to the end of the reply
    # The family's templates hold this. It counts only where no call can be read back: in a
    # template that writes none, and for `end_tokens`, which the start needs.
    signature: str = ""
    end_tokens: tuple[str, ...] = ()  # they end a reply, whatever the configs say
    framing: ReasoningFormat | None = None  # that its calls cannot be read without
    # A piece of the example in templates that ask for this format, and then miswrite past calls.
    example: str = ""
    next_turn: str = ""  # opens a call with the tokens that open anyone's turn
    has_tool_role: bool = False  # for results, even in templates that write no calls
    tools_key: str = ""  # of the system message, under which a template may want the tools as JSON
    new_id: Callable[[str], str] = _new_id
    adapt_messages: Callable[[list[Message]], list[Message]] = _unchanged
    adapt_schema: Callable[[Schema], Schema] = _unchanged
    # In a rendered prompt, a control token stands as the second argument marks it.
    fix_prompt: Callable[[str, Callable[[str], str]], str] = _unchanged

    @cached_property
    def openers(self) -> tuple[str, ...]:
        """What may begin a call, which `ReplyParser.bind` then confirms."""
        return tuple(dict.fromkeys(self.syntax.firsts(())))

    @cached_property
    def marker(self) -> str:
        """The opener that always begins a call, if there is one."""
        return self.openers[0] if is_marker(self.openers[0]) and not self.framing else ""


class ReasoningFormat(Record):
    """The markers with which one family of models sets its reasoning apart."""

    opener: str
    closer: str
    label: str = ""  # follows the opener, and is no part of the reasoning
    ends_at_call: bool = True
    is_implied: bool = False  # a reply begins with reasoning even if nothing opens it
    stays_in_content: bool = False  # with its markers
    wrappers: tuple[tuple[str, str], ...] = ()  # markers that may stand around the answer
    signature: str = ""  # what templates hold, where the markers are another format's too

    # For a format that frames the whole reply.
    next_turn: str = ""  # follows the closer
    answer_header: str = ""
    read_reply: Callable[[ReplyParser], Steps[None]] | None = None

    @property
    def literals(self) -> tuple[str, ...]:
        wrappers = (x for pair in self.wrappers for x in pair)
        return (self.opener, self.closer, self.next_turn, self.answer_header, *wrappers)

    @property
    def frame(self) -> str:
        return self.opener + self.closer


class Phase(Enum):
    """The part of a reply that is being written."""

    START = 0  # the model may yet begin to think
    THINKING = 1
    ANSWER = 2
    CALLS = 3


class Event(NamedTuple):
    """One parsed piece of a reply.

    A `call` holds a tool's name, and the `arguments` after it add up to a JSON object.
    """

    kind: Literal["reasoning", "content", "call", "arguments"]
    text: str


class PhaseChange(NamedTuple):
    """A change of phase, as a grammar that follows the reply needs to know it."""

    phase: Phase
    markup: str  # what a grammar would have seen by then
    rest: str  # what had come after it


class ParserConfig(Record):
    """What one reply may hold, and the formats in which it is parsed."""

    marks: MarkerTokens
    reasoning: ReasoningFormat | None
    calls: CallFormat
    tools: ToolChoice
    phase: Phase  # in which the prompt leaves it
    structured: bool = False  # its content follows a grammar
    thinks_first: bool = True  # a grammar leaves room for reasoning

    @property
    def is_bound(self) -> bool:
        """Whether a grammar holds from the start of the answer, and not only within calls."""
        return self.structured or self.tools.required

    @property
    def openers(self) -> tuple[str, ...]:
        return self.calls.openers if self.tools.schemas else ()


class ReplyParser:
    """Parses a streamed reply into events of reasoning, content and tool calls.

    Joined up, the events do not depend on how the text was cut into pieces. `on_phase_change`
    hears of each new phase.
    """

    def __init__(
        self,
        config: ParserConfig,
        *,
        skip_special_tokens: bool = True,
        on_phase_change: Callable[[PhaseChange], None] | None = None,
    ) -> None:
        self.config = config
        self.phase = config.phase
        self.cursor = Cursor(config.marks)
        self.num_calls = 0
        self.tool = ""  # whose name was read last
        self.in_call = False  # its arguments are not complete
        self._skip_special = skip_special_tokens
        self._on_phase_change = on_phase_change
        self._events: list[Event] = []
        self._trims = False  # new lines that come next only set the markup apart
        self._space: list[str] = []  # held back, as markup may follow
        self._odd_keys: dict[tuple[str, str], list[str]] = {}
        self._steps = self._read()

    def push(self, text: str) -> list[Event]:
        """Takes more text, and returns the events that it completes."""
        self.cursor.feed(text)
        next(self._steps, None)
        events, self._events = self._events, []
        return events

    def finish(self, *, is_cut: bool) -> list[Event]:
        """Ends the reply, and returns the last events.

        If a limit has cut it, what may be the beginning of markup is dropped. So is the beginning
        of a call, which only a stop string or token can end.
        """
        self.cursor.ended = True
        events = [] if is_cut or self.phase is Phase.CALLS else self.push("")
        ends_in_content = self.phase is Phase.ANSWER and self.cursor.record is None
        if ends_in_content and (space := "".join(self._space)):
            events.append(Event("content", space))
        return events

    # The rest is for the formats.

    def enter(self, phase: Phase, markup: str = "") -> None:
        if phase is not self.phase:
            self.phase = phase
            if self._on_phase_change is not None:
                self._on_phase_change(PhaseChange(phase, markup, self.cursor.rest))

    def end_reasoning(self) -> None:
        assert self.config.reasoning is not None
        self._space, self._trims = [], True
        self.enter(Phase.ANSWER, self.config.marks.mark(self.config.reasoning.frame))

    def bind(self) -> None:
        """Enters the calls: what has been read since the opener can only be one."""
        self.enter(Phase.CALLS, "".join(self.cursor.record or ()))

    def read_calls(self, opener: str) -> Steps[None]:
        """Reads calls, whose opener has just been passed. If there is none, the record stays."""
        self.cursor.back(opener)
        self.cursor.record = []
        yield from self.config.calls.syntax.read(self)

    def key(self, end: str, *others: str) -> Steps[tuple[str, str]]:
        """A bare key and what ends it. A name in the schema, such as `dc:title`, may hold `end`."""
        if (self.tool, end) not in self._odd_keys:
            names = names_holding(end, self.config.tools.schemas[self.tool])
            self._odd_keys[self.tool, end] = [name + end for name in names]
        if known := (yield from self.cursor.take(*self._odd_keys[self.tool, end])):
            return known.removesuffix(end), end
        key, found = yield from self.cursor.gather(end, *others)
        return self.config.marks.spell(key), found

    def bare_string(self, end: str) -> Steps[str]:
        """Reads an argument's string that has no escapes. Returns `end`, if that came."""
        self.arguments('"')
        found = yield from self.cursor.until(end, into=self.letters)
        self.arguments('"' if found else "")
        return found

    def reasoning(self, text: str) -> None:
        self._write("reasoning", text, holds_space=True)

    def content(self, text: str) -> None:
        self._write("content", text, holds_space=bool(self.config.tools.schemas))

    def call(self) -> None:
        """Begins a call of `tool`, and opens the object of its arguments."""
        self.cursor.record, self._space, self._trims = None, [], True
        self.num_calls += 1
        self.in_call = True
        self._events += (Event("call", self.tool), Event("arguments", "{"))

    def arguments(self, text: str) -> None:
        self._events.append(Event("arguments", self.config.marks.spell(text)))

    def letters(self, text: str) -> None:
        """More of an argument's string."""
        self.arguments(json.dumps(self.config.marks.spell(text), ensure_ascii=False)[1:-1])

    def end_call(self) -> None:
        self.arguments("}")
        self.in_call = False

    def _write(self, kind: Literal["reasoning", "content"], text: str, holds_space: bool) -> None:
        text = self.config.marks.spell(text, self._skip_special)
        if self._trims:
            text = text.lstrip("\n")
            self._trims = not text
        if holds_space:
            words = text.rstrip()
            if not words:
                self._space.append(text)
                return
            text, self._space = "".join(self._space) + words, [text[len(words) :]]
        if text:
            self._events.append(Event(kind, text))

    def _read(self) -> Steps[None]:
        config, cursor = self.config, self.cursor
        if config.reasoning is not None and config.reasoning.read_reply is not None:
            yield from config.reasoning.read_reply(self)
            return
        opener = ""
        if config.reasoning is not None and self.phase is not Phase.ANSWER:
            opener = yield from self._read_reasoning(config.reasoning)
        openers, closers = config.openers, []
        if not opener and config.reasoning is not None and config.reasoning.wrappers:
            closers = yield from self._read_wrapper(dict(config.reasoning.wrappers))
        if config.structured and not opener:  # within the structure, an opener is text
            self.content((yield from cursor.space()))
            opener, openers, closers = (yield from cursor.take(*openers)), (), []
        while opener := opener or (yield from cursor.until(*openers, *closers, into=self.content)):
            if opener not in closers:
                yield from self._read_calls(opener)
            opener = ""

    def _read_reasoning(self, reasoning: ReasoningFormat) -> Steps[str]:
        """Returns the opener of a call, if that is what ends the reasoning."""
        space = yield from self.cursor.space()
        start = yield from self.cursor.peek(reasoning.opener, reasoning.closer)
        if not start and self.phase is Phase.START:
            self.content(space)
            self.enter(Phase.ANSWER)
            return ""
        if start != reasoning.closer:
            self.enter(Phase.THINKING)
        write = self.content if reasoning.stays_in_content else self.reasoning
        write(reasoning.opener * reasoning.stays_in_content)
        self._trims = True
        if (yield from self.cursor.take(reasoning.opener)):
            yield from self.cursor.take(reasoning.label)
        else:
            write(space)
        marker = self.config.calls.marker
        calls = [marker] if reasoning.ends_at_call and marker in self.config.openers else []
        end = yield from self.cursor.until(reasoning.closer, *calls, into=write)
        if end == reasoning.closer:
            write(end * reasoning.stays_in_content)
            self.end_reasoning()
            return ""
        self._space = []
        return end

    def _read_wrapper(self, wrappers: dict[str, str]) -> Steps[list[str]]:
        """Passes what opens the answer, and returns what may close it. The prompt may have too."""
        space = yield from self.cursor.space()
        if opener := (yield from self.cursor.take(*wrappers)):
            self._trims = True
            return [wrappers[opener]]
        self.content(space)
        return [each for each in wrappers.values() if each in self.config.marks.of]

    def _read_calls(self, opener: str) -> Steps[None]:
        if opener == self.config.calls.marker:
            self.enter(Phase.CALLS, self.config.marks.mark(opener))
        yield from self.read_calls(opener)
        if (record := self.cursor.record) is not None:  # it was no call after all
            self.cursor.record = None
            self.enter(Phase.ANSWER)
            self.content("".join(record))
