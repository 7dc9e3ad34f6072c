"""The conversation that every chat dialect translates to, and the turn that answers it."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from stoker.errors import RequestError
from stoker.llm.core import Core
from stoker.llm.input_processor import ProcessedRequest
from stoker.llm.prompts import TextPrompt
from stoker.sampling_params import invalid
from stoker.text.chat.messages import Message, normalise_messages
from stoker.text.parsers.reader import Event, Phase, ReplyForm, ReplyReader
from stoker.text.parsers.tools import ToolUse

_MAX_TOOLS = 1024
_TOOL_NAME = re.compile(r'[^\s"\\<>{}\[\]\x00-\x1f\x7f][^"\\<>{}\[\]\x00-\x1f\x7f]{0,255}')
_NO_ARGUMENTS = {"type": "object", "properties": {}}


@dataclass(frozen=True)
class Toolbox:
    """Checked on creation: raises `RequestError`."""

    functions: Sequence[Mapping[str, Any]] = ()  # name, description and parameters
    mode: Literal["auto", "none", "required"] = "auto"
    only: Sequence[str] | None = None  # the names that may be called, if not all
    parallel: bool = True
    strict: Collection[str] = ()  # the names of those whose schemas are enforced whole, or refused

    def __post_init__(self) -> None:
        if len(self.functions) > _MAX_TOOLS:
            raise RequestError(f"tools may hold at most {_MAX_TOOLS} tools.", "tools")
        names = set()
        for function in self.functions:
            name = function.get("name")
            if not isinstance(name, str) or not _TOOL_NAME.fullmatch(name):
                raise invalid(
                    "tools", "named in up to 256 characters, with no quotes or brackets", name
                )
            if name in names:
                raise RequestError(f"tools holds two tools named {name!r:.80}.", "tools")
            if not isinstance(function.get("parameters"), dict | None):
                raise RequestError(
                    f"The parameters of {name!r:.80} must be a JSON schema.", "tools"
                )
            names.add(name)
        for name in self.only or ():
            if not isinstance(name, str) or name not in names:
                raise invalid("tool_choice", "the name of one of the functions in tools", name)
        if self.mode == "required" and not (names if self.only is None else self.only):
            raise RequestError("tool_choice requires a call, but allows no tool.", "tool_choice")

    def declarations(self) -> list[dict[str, Any]] | None:
        """What templates expect. A model that sees no tools writes no calls."""
        if self.mode == "none" or not self.functions:
            return None
        functions = ({k: v for k, v in each.items() if v is not None} for each in self.functions)
        # Some templates fail on a function with no `parameters`.
        whole = (each | {"parameters": each.get("parameters", _NO_ARGUMENTS)} for each in functions)
        return [{"type": "function", "function": each} for each in whole]

    def use(self) -> ToolUse:
        only = None if self.only is None else set(self.only)
        schemas = {
            each["name"]: each.get("parameters") or _NO_ARGUMENTS
            for each in self.functions
            if self.mode != "none" and (only is None or each["name"] in only)
        }
        strict = frozenset(schemas.keys() & set(self.strict))
        return ToolUse(schemas, self.mode == "required", self.parallel, strict)


@dataclass(frozen=True, kw_only=True)
class Conversation:
    messages: list[Message]  # as the chat route takes them; their parts reach the template whole
    toolbox: Toolbox = Toolbox()
    variables: Mapping[str, Any] = field(default_factory=dict)
    chat_template: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    mm_processor_kwargs: Mapping[str, Any] | None = None

    def prompt(self, core: Core) -> str | TextPrompt:
        return core.chat_prompt(
            self.messages,
            chat_template=self.chat_template,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            tools=self.toolbox.declarations(),
            chat_template_kwargs=self.variables,
            mm_processor_kwargs=self.mm_processor_kwargs,
        )

    def reply_form(self, core: Core) -> ReplyForm | None:
        continued = ""
        if self.continue_final_message:
            continued = normalise_messages(self.messages[-1:], keep_parts=False)[0]["content"]
        return core.formats.reply_form(self.toolbox.use(), continued)


class Turn:
    """Reads one choice of a reply, whole or piece by piece."""

    def __init__(self, job: ProcessedRequest) -> None:
        skip = job.params.skip_special_tokens
        self._reader = ReplyReader(job.form, skip_special_tokens=skip) if job.form else None

    @property
    def is_thinking(self) -> bool:
        return self._reader is not None and self._reader.phase is Phase.THINKING

    @property
    def in_call(self) -> bool:
        return self._reader is not None and self._reader.in_call

    @property
    def has_called(self) -> bool:
        """Whether there are calls, and all are complete."""
        return self._reader is not None and self._reader.num_calls > 0 and not self.in_call

    def read(self, text: str, finish_reason: str | None) -> list[Event]:
        if self._reader is None:
            return [Event("content", text)] if text else []
        events = self._reader.push(text)
        if finish_reason is not None:
            events += self._reader.finish(is_cut=finish_reason != "stop")
        return events
