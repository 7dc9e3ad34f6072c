"""Which formats a model uses, and what follows for its prompts and replies."""

from __future__ import annotations

import logging
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from stoker.errors import RequestError
from stoker.text.chat_template import choose_template, render_chat
from stoker.text.formats.base import CallFormat, ReasoningFormat
from stoker.text.formats.choice import REASONING_FORMATS, Choice, choose, end_tokens
from stoker.text.formats.harmony_prompt import render_harmony
from stoker.text.formats.probe import Probe
from stoker.text.marks import Marks
from stoker.text.messages import Message, Placeholder, normalise_messages
from stoker.text.reply import Phase, ReplyForm
from stoker.text.tokenizer import Tokenizer
from stoker.text.tool_prompt import (
    holds_calls,
    with_calls_as_text,
    with_tools_described,
    without_system,
)
from stoker.text.tools import ToolUse

_LAST_TOKENS = 64  # enough for any marker, spelt byte by byte

logger = logging.getLogger("stoker")


class ModelFormats:
    """Safe on any thread. The formats are chosen at first use, as that needs Jinja."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        tool_parser: str = "auto",
        reasoning_parser: str = "auto",
        *,
        template_is_given: bool = False,
        variables: Mapping[str, Any] | None = None,  # that every request gives the template
    ) -> None:
        self._tokenizer = tokenizer
        self._tool_parser = "openai" if reasoning_parser == "openai_gptoss" else tool_parser
        self._reasoning_parser = reasoning_parser
        self._template_is_given = template_is_given
        known = REASONING_FORMATS.values()
        self._probe = lru_cache(16)(lambda x: Probe(x, tokenizer, variables or {}, known))
        self._choice: Choice | None = None
        self._lock = threading.Lock()
        templates = tokenizer.chat_template or ""
        self._templates = {"default": templates} if isinstance(templates, str) else templates
        ends = end_tokens(tokenizer, "".join(self._templates.values()), self._tool_parser)
        self.end_token_ids = frozenset(k for k, x in tokenizer.added_tokens.items() if x in ends)

    def choose(self) -> Choice:
        with self._lock:
            if self._choice is None:
                plain = self._probe(self._templates.get("default", ""))
                with_tools = self._probe(self._templates.get("tool_use", plain.source))
                parsers = self._tool_parser, self._reasoning_parser
                self._choice = choose(self._tokenizer, plain, with_tools, *parsers)
            return self._choice

    @property
    def calls(self) -> CallFormat:
        return self.choose().calls

    @property
    def reasoning(self) -> ReasoningFormat | None:
        return self.choose().reasoning

    @property
    def marks(self) -> Marks:
        return self.choose().marks

    def prompt(
        self,
        messages: object,
        *,
        chat_template: str | None,
        tools: Sequence[Mapping[str, Any]] | None,
        variables: Mapping[str, Any],
        reads_calls: bool = True,  # or else the caller gets the reply's raw text
        **options: bool,
    ) -> str:
        variables = {**self._tokenizer.special_tokens_map, **variables}
        if chat_template is None and not self._template_is_given and self.choose().is_gpt_oss:
            return render_chat(
                render_harmony, messages, tools=tools, variables=variables, **options
            )
        templates = self._tokenizer.chat_template
        source = choose_template(templates, chat_template, with_tools=tools is not None)
        takes_tools = not tools or self._takes_tools(source, reads_calls)
        if not takes_tools and chat_template is None:  # one that is only for tools needs them
            source = self._templates.get("default", source)
        conversation = [
            _with_system_mended(each, knows_developer="developer" in source)
            for each in normalise_messages(messages, keep_parts=True)
        ]

        def render(messages: list[Message], tools: object = None) -> str:
            text = render_chat(source, messages, tools=tools, variables=variables, **options)
            return self.calls.mend(text)

        def in_words() -> str:
            plain = with_calls_as_text(conversation, self.calls)
            if not tools:
                return render(plain)
            described = with_tools_described(plain, tools, self.calls)
            try:
                return render(described)
            except RequestError:  # some templates know no system message either
                return render(without_system(described))

        if not takes_tools:
            return in_words()
        if "tool_calls" in source:
            shown = self.calls.adapt(conversation)
        else:
            shown = with_calls_as_text(conversation, self.calls)
        try:
            return render(shown, tools and [self._declared(each) for each in tools])
        except RequestError as error:  # templates trip over many a valid schema or history
            if error.param != "messages" or not (tools or holds_calls(shown)):
                raise
            text = in_words()
            _warn_once(f"Tools and calls are shown to the model as text instead. {error!r:.300}")
            return text

    def _takes_tools(self, source: str, reads_calls: bool) -> bool:
        """Whether a template shows tools, and asks for no calls that would then go unread."""
        probe = self._probe(source)
        if not probe.reads_tools or not reads_calls or self._tool_parser != "auto":
            return probe.reads_tools
        is_own = source in self._templates.values()
        if not probe.writes_calls:
            return not is_own or probe.shows(self.calls.sign)
        if not (fits := probe.score(self.calls) > 0) and not is_own:
            _warn_once("A request's chat template has another format of calls, so tools are text.")
        return fits

    def _declared(self, tool: Mapping[str, Any]) -> Mapping[str, Any]:
        match tool:
            case {"function": {"parameters": dict(schema)} as function}:
                adapted = self.calls.adapt_schema(schema)
                return {**tool, "function": {**function, "parameters": adapted}}
        return tool

    def reply_form(self, tools: ToolUse, continued: str = "") -> ReplyForm | None:
        """None for plain text. `continued` is the message that the prompt leaves open, if any."""
        reasoning, phase = self.reasoning, Phase.START
        if reasoning is None and not tools.schemas:
            return None
        if reasoning is None:
            phase = Phase.ANSWER
        elif continued:
            is_open = continued.rfind(reasoning.opener) > continued.rfind(reasoning.closer)
            phase = Phase.THINKING if is_open else Phase.ANSWER
        return ReplyForm(self.marks, reasoning, self.calls, tools, phase)

    def after(self, prompt_token_ids: list[int], form: ReplyForm) -> ReplyForm:
        """Only the very end of a prompt says whether it thinks, as users may write markers too."""
        reasoning = form.reasoning
        if reasoning is None or form.phase is not Phase.START:
            return form
        end = self._tokenizer.decode(prompt_token_ids[-_LAST_TOKENS:]).rstrip()
        if end.endswith(reasoning.answer_header or reasoning.closer):
            return replace(form, phase=Phase.ANSWER)
        if reasoning.is_implied or end.endswith((reasoning.opener + reasoning.label).rstrip()):
            return replace(form, phase=Phase.THINKING)
        return form


def _with_system_mended(message: Message, *, knows_developer: bool) -> Message:
    """Its parts become one text, as Gemma 3's and Mistral's templates read only the first."""
    if message["role"] == "developer" and not knows_developer:
        message = message | {"role": "system"}
    if message["role"] != "system" or isinstance(message["content"], str):
        return message
    texts = [part["text"] for part in message["content"]]
    has_media = any(isinstance(each, Placeholder) for each in texts)
    return message if has_media else message | {"content": "\n".join(texts)}


@lru_cache(maxsize=64)
def _warn_once(text: str) -> None:
    logger.warning("%s", text)
