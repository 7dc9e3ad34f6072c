"""Learning how a chat template writes calls and reasoning, by giving it some to write."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from typing import Any

from stoker.errors import RequestError
from stoker.text.parsers.cursor import MarkerTokens
from stoker.text.parsers.parser import (
    CallFormat,
    Event,
    ParserConfig,
    Phase,
    ReasoningFormat,
    ReplyParser,
)
from stoker.text.parsers.tools import ToolChoice
from stoker.text.templates.messages import Message
from stoker.text.templates.rendering import render_chat
from stoker.text.tokenizer import Tokenizer

_QUESTION, _THOUGHT, _ANSWER, _TOOL = "probe_question", "probe_thought", "probe_answer", "probe"
_WORD = "probe_word"
# Values that the varieties of a format spell differently.
_ARGUMENTS = {"word": _WORD, "count": 7, "flag": True, "note": None, "items": ["a", False]}
_TYPES = {"word": "string", "count": "integer", "flag": "boolean", "note": "string"}

_USER = {"role": "user", "content": _QUESTION}
_REPLY = {"role": "assistant", "content": _ANSWER}
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_STRING = re.compile(r"""'(?:\\.|[^'\\])*'?|"(?:\\.|[^"\\])*"?""", re.DOTALL)


class TemplateProbe:
    """Examines a chat template by rendering samples, each once and only when asked."""

    def __init__(
        self,
        source: str,
        tokenizer: Tokenizer,
        variables: Mapping[str, Any],
        reasonings: Collection[ReasoningFormat],  # all that are known
    ) -> None:
        self.source = source
        self._variables = {**tokenizer.special_tokens_map, **variables}
        self._controls = tokenizer.controls
        self._marks = MarkerTokens(tokenizer, ())  # a template's text does not say what is a token
        markers = (x for each in reasonings for x in (each.opener + each.label, each.closer))
        self._blanks = re.compile("|".join([*map(re.escape, markers), r"\s"]))
        self._scores: dict[CallFormat, int] = {}

    @cached_property
    def reads_tools(self) -> bool:
        """Whether the template reads the variable `tools`."""
        parts = re.split("{[{%]", self.source)[1:]
        tags = (each.partition("}}")[0].partition("%}")[0] for each in parts)
        return any(re.search(r"(?<![\w.])tools\b", _STRING.sub("", tag)) for tag in tags)

    @property
    def writes_calls(self) -> bool:
        return bool(self._calls)

    @property
    def writes_reasoning(self) -> bool:
        return bool(self._thought)

    def describes(self, calls: CallFormat) -> bool:
        """Whether a model that is given tools sees a format's signature, as in an example.

        If the template takes no tools, or fails on calls, whether it has the signature at all.
        """
        text = self._answered if self.reads_tools and self._with_calls else self.source
        return bool(calls.signature) and calls.signature in text

    def miswrites(self, calls: CallFormat) -> bool:
        """Whether the template asks for a format, but writes past calls wrongly.

        Some quote every value, so that only strings are read back, and some quote none.
        """
        if score := self.score(calls):
            return score <= self._calls.count(_WORD)
        return self.writes_calls and bool(calls.example) and calls.example in self._answered

    def score(self, calls: CallFormat) -> int:
        """How many of the arguments that the template writes a format reads back.

        None count if it leaves markup before the call: `<calls>[{"name": ...` is not Llama's JSON.
        """
        if calls not in self._scores:
            is_there = any(each in self._calls for each in calls.openers)
            self._scores[calls] = self._score(calls) if is_there else 0
        return self._scores[calls]

    def _score(self, calls: CallFormat) -> int:
        schema = {"properties": {key: {"type": [kind, "null"]} for key, kind in _TYPES.items()}}
        config = ParserConfig(
            self._marks, calls.framing, calls, ToolChoice({_TOOL: schema}), Phase.ANSWER
        )
        before, written = [], list[str]()
        for kind, text in _events(config, self._calls):
            if kind == "call":
                written.append("")
            elif kind == "arguments":
                written[-1] += text
            elif not written:
                before.append(text)
        # What opens the turn of an answer may come before a call too, and so may empty reasoning.
        opening = self._blanks.sub("", self._answered.partition(_QUESTION)[2])
        is_clean = opening.startswith(self._blanks.sub("", "".join(before)))
        return sum(map(_num_right, written)) if is_clean else 0

    def reads_back(self, reasoning: ReasoningFormat, calls: CallFormat) -> bool:
        text = self._thought
        start = text.rfind(reasoning.opener, 0, text.find(_THOUGHT))
        config = ParserConfig(self._marks, reasoning, calls, ToolChoice(), Phase.START)
        events = _events(config, text[start:]) if start >= 0 else []
        return "".join(text for kind, text in events if kind == "reasoning").strip() == _THOUGHT

    def agrees_with(self, writer: Callable[..., str]) -> bool:
        """Whether a function writes what the template does, for a tool and a past answer."""
        text = self._render([_USER, _REPLY, _USER], writer)
        return _DATE.sub("", text) == _DATE.sub("", self._answered)  # midnight may come between

    @cached_property
    def _answered(self) -> str:
        return self._render([_USER, _REPLY, _USER])

    @cached_property
    def _with_calls(self) -> str:
        """Two calls or, if the template refuses that, one."""
        return self._render(_with_calls(2)) or self._render(_with_calls(1))

    @cached_property
    def _calls(self) -> str:
        """What follows the question, if the calls are in it."""
        text = self._with_calls
        return text.rpartition(_QUESTION)[2] if _WORD in text else ""

    @cached_property
    def _thought(self) -> str:
        """Rendered reasoning, tried in the last message and before a call, as templates differ."""
        thought = {"reasoning": _THOUGHT, "thinking": _THOUGHT}
        for messages in ([_USER, _REPLY | thought], _with_calls(1, **thought)):
            if _THOUGHT in (text := self._render(messages, enable_thinking=True)):
                return text
        return ""

    def _render(
        self, messages: list[Message], writer: Callable[..., str] | None = None, **variables: object
    ) -> str:
        """The rendered messages, or "" if the template refuses them."""
        described = {"type": "string", "description": "Any"}
        schema = {"type": "object", "properties": {"word": described}, "required": ["word"]}
        function = {"name": _TOOL, "description": "Tries", "parameters": schema}
        try:
            text = render_chat(
                writer or self.source,
                messages,
                add_generation_prompt=False,
                continue_final_message=False,
                tools=[{"type": "function", "function": function}],
                variables={**self._variables, **variables},
                controls=self._controls,  # as for requests, so that it is compiled only once
            )
        except RequestError:
            return ""
        return self._controls.spell(text)


def _with_calls(count: int, **fields: str) -> list[Message]:
    # Mistral's templates want nine characters, and Kimi's write the id in place of the name.
    ids = [f"{_TOOL}:00{index}" for index in range(count)]
    function = {"name": _TOOL, "arguments": _ARGUMENTS}
    calls = [{"id": each, "type": "function", "function": function} for each in ids]
    results = [{"role": "tool", "tool_call_id": each, "content": "Done"} for each in ids]
    return [_USER, {"role": "assistant", "tool_calls": calls, **fields}, *results]


def _events(config: ParserConfig, text: str) -> list[Event]:
    parser = ReplyParser(config)
    return parser.push(text) + parser.finish(is_cut=False)


def _num_right(arguments: str) -> int:
    try:
        read = json.loads(arguments)
    except (ValueError, RecursionError):
        return 0
    return sum(read.get(key, ...) == value for key, value in _ARGUMENTS.items())
