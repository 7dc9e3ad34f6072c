"""A conversation as gpt-oss reads it. Its tools are declared in a kind of TypeScript."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from itertools import takewhile
from typing import Any

from stoker.errors import RequestError
from stoker.text.chat.markup import AssistantMarkup
from stoker.text.chat.table import CALL_FORMATS
from stoker.text.parsers.headers import CHANNEL, END, MESSAGE, START
from stoker.text.parsers.json_calls import dumps
from stoker.text.parsers.tools import (
    MAX_WRITTEN_DEPTH,
    MAX_WRITTEN_TYPES,
    Schema,
    branches,
    properties,
)
from stoker.text.templates.control_tokens import NONE
from stoker.text.templates.messages import Message, calls_of

_IDENTITY = "You are ChatGPT, a large language model trained by OpenAI."
_EFFORTS = {"low": "low", "medium": "medium", "high": "high"}
_EFFORTS |= {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}
_UNMARKED = AssistantMarkup(NONE, CALL_FORMATS["openai"][0])


def render_harmony(
    variables: Mapping[str, Any],
    *,
    messages: list[Message],
    tools: Sequence[Mapping[str, Any]] | None,
    add_generation_prompt: bool,
    markup: AssistantMarkup = _UNMARKED,
) -> str:
    """Renders a conversation in the harmony format. It takes what a template takes."""
    opening = takewhile(lambda each: each["role"] in ("system", "developer"), messages)
    instructions = [each["content"] for each in opening]
    messages = messages[len(instructions) :]
    sections = ["# Instructions", *instructions] if any(instructions) else []
    if tools:
        declared = (_declaration(each.get("function", each)) for each in tools)
        sections += ["# Tools", "## functions", "namespace functions {", *declared]
        sections.append("} // namespace functions")
    frames = _Frames(markup)
    text = frames.message("system", _system(variables, bool(tools)))
    if sections:
        text += frames.message("developer", "\n\n".join(sections))
    text += "".join(_history(messages, frames))
    return f"{text}{frames.start}assistant" if add_generation_prompt else text


class _Frames:
    """Puts the control tokens, marked, around texts."""

    def __init__(self, markup: AssistantMarkup) -> None:
        self._markup = markup
        marked = map(markup.controls.mark, (START, CHANNEL, MESSAGE, END, "<|call|>"))
        self.start, self._channel, self._message, self._end, self._call = marked

    def message(self, author: str, text: str, channel: str = "") -> str:
        header = f"{author}{self._channel}{channel}" if channel else author
        return f"{self.start}{header}{self._message}{text}{self._end}"

    def call(self, name: str, arguments: dict[str, Any]) -> str:
        return f"{self.start}assistant{self._markup.written((name, arguments))}{self._call}"


def _system(variables: Mapping[str, Any], has_tools: bool) -> str:
    usual = "low" if variables.get("enable_thinking") is False else "medium"
    effort = _EFFORTS.get(str(variables.get("reasoning_effort") or usual))
    if effort is None:
        raise RequestError("reasoning_effort must be low, medium or high.", "reasoning_effort")
    text = (
        f"{variables.get('model_identity', _IDENTITY)}\nKnowledge cutoff: 2024-06\n"
        f"Current date: {date.today()}\n\nReasoning: {effort}\n\n"
        "# Valid channels: analysis, commentary, final. Channel must be included for every message."
    )
    routing = "\nCalls to these tools must go to the commentary channel: 'functions'."
    return text + routing if has_tools else text


def _history(messages: list[Message], frames: _Frames) -> Iterator[str]:
    """Renders the past turns. Only reasoning that has not yet led to an answer is kept."""
    answers = [
        index
        for index, each in enumerate(messages)
        if each["role"] == "assistant" and "tool_calls" not in each
    ]
    called = ""
    for index, message in enumerate(messages):
        role, content = message["role"], message["content"]
        if role == "assistant":
            if "reasoning" in message and index > max(answers[-1:], default=-1):
                yield frames.message("assistant", message["reasoning"], "analysis")
            calls = calls_of(message)
            if content or not calls:
                yield frames.message("assistant", content, "commentary" if calls else "final")
            for called, arguments in calls:
                yield frames.call(called, arguments)
        elif role == "tool":
            author = f"functions.{message.get('name', called)}"
            yield frames.message(f"{author} to=assistant", content, "commentary")
        elif role in ("user", "system", "developer"):
            yield frames.message("user" if role == "user" else "developer", content)


def _declaration(function: Mapping[str, Any]) -> str:
    schema = function.get("parameters") or {}
    takes_nothing = not schema.get("properties") and not schema.keys() & {"$ref", "anyOf", "oneOf"}
    argument = "" if takes_nothing else f"_: {_TypeWriter(schema).write(schema, '')}"
    comment = _comment(function.get("description"), "")
    return f"{comment}type {function['name']} = ({argument}) => any;"


def _comment(text: object, indent: str) -> str:
    return "".join(f"{indent}// {line}\n" for line in str(text or "").splitlines())


def _notes(schema: Schema, indent: str) -> str:
    """The lines above a property."""
    title = _comment(schema.get("title"), indent)
    text = (title and f"{title}{indent}//\n") + _comment(schema.get("description"), indent)
    if isinstance(examples := schema.get("examples"), list) and examples:
        text += _comment("\n- ".join(["Examples:", *map(dumps, examples)]), indent)
    return text


def _default(schema: Schema) -> str:
    if "default" not in schema:
        return ""
    is_bare = isinstance(value := schema["default"], str) and "enum" in schema
    return f" // default: {value if is_bare else dumps(value)}"


class _TypeWriter:
    """Writes a tool's JSON schema as a TypeScript type."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._open: list[object] = []  # the schemas that are being written
        self._types_left = MAX_WRITTEN_TYPES

    def write(self, schema: object, indent: str) -> str:
        options = branches(schema, self._root)
        self._types_left -= 1
        is_free = len(options) == len(branches({}, {})) and not any("enum" in x for x in options)
        is_too_large = self._types_left < 0 or len(self._open) > MAX_WRITTEN_DEPTH
        if is_free or is_too_large or schema in self._open:
            return "any"
        self._open.append(schema)
        written = dict.fromkeys(self._typed(each, indent) for each in options)
        self._open.pop()
        return " | ".join(written)

    def _typed(self, schema: Schema, indent: str) -> str:
        if isinstance(values := schema.get("enum"), list):
            return " | ".join(map(dumps, values))
        if schema["type"] == "array":
            item = self.write(schema.get("items"), indent)
            return f"({item})[]" if " | " in item and not item.startswith("{") else f"{item}[]"
        if schema["type"] != "object":
            return "number" if schema["type"] == "integer" else str(schema["type"])
        named, required, _ = properties(schema)
        lines = []
        for name, each in named.items():
            notes = each if isinstance(each, dict) else {}
            kind = self.write(each, indent + "    ")
            if notes.get("nullable") is True and "null" not in kind:
                kind += " | null"
            member = f"{name}{'' if name in required else '?'}: {kind},{_default(notes)}"
            lines.append(f"{_notes(notes, indent)}{indent}{member}\n")
        return f"{{\n{''.join(lines)}{indent}}}" if lines else "object"
