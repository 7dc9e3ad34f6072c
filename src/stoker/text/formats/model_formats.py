"""Which formats a model uses, and what follows for its prompts and replies."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from stoker.errors import RequestError
from stoker.text.chat_template import choose_template, render_chat
from stoker.text.formats import gemma, harmony, mistral
from stoker.text.formats.base import THINK, CallFormat, ReasoningFormat
from stoker.text.formats.harmony_prompt import render_harmony
from stoker.text.formats.hermes import Hermes
from stoker.text.formats.llama import Llama
from stoker.text.formats.qwen_xml import QwenXml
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

# By their names in the flags. The first whose sign a template holds is its format.
CALL_FORMATS: dict[str, CallFormat] = {
    "openai": harmony.Harmony(),
    "gemma4": gemma.Gemma(),
    "mistral": mistral.Mistral(),
    "qwen3_xml": QwenXml(),
    "hermes": Hermes(),
    "llama3_json": Llama(),
}
REASONING_FORMATS: dict[str, ReasoningFormat] = {
    "gemma4": gemma.REASONING,
    "mistral": mistral.REASONING,
    "qwen3": THINK,
    "deepseek_r1": replace(THINK, ends_at_call=False, is_implied=True),
}

_LAST_TOKENS = 64  # enough for any marker, spelt byte by byte
_STRING = re.compile(r"""'(?:\\.|[^'\\])*'?|"(?:\\.|[^"\\])*"?""", re.DOTALL)

logger = logging.getLogger("stoker")


class ModelFormats:
    """Safe on any thread."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        tool_parser: str = "auto",
        reasoning_parser: str = "auto",
        *,
        template_is_given: bool = False,
    ) -> None:
        self._tokenizer = tokenizer
        templates = tokenizer.chat_template or ""
        source = templates if isinstance(templates, str) else "".join(templates.values())
        if reasoning_parser == "openai_gptoss":
            tool_parser = "openai"
        name = _detect_calls(tokenizer, source) if tool_parser == "auto" else tool_parser
        self.calls = CALL_FORMATS[name or "hermes"]
        self.reasoning = REASONING_FORMATS.get(reasoning_parser)
        tokens = [*self.calls.tokens]
        if name == "openai":
            self.reasoning = harmony.REASONING
        else:
            if reasoning_parser == "auto":
                found = (
                    x
                    for x in REASONING_FORMATS.values()
                    if x.closer in source or x.opener in source
                )
                self.reasoning = next(found, None)
            tokens += (self.reasoning.opener, self.reasoning.closer) if self.reasoning else ()
        self.marks = Marks(tokenizer, [*tokens, *self.calls.later_tokens])
        self.end_token_ids = frozenset(
            key for key, text in tokenizer.added_tokens.items() if text in self.calls.end_tokens
        )
        self._renders_harmony = name == "openai" and not template_is_given
        expected = tokens if name else tokens[len(self.calls.tokens) :]
        if missing := [each for each in expected if each not in self.marks.of]:
            logger.warning(
                "The tokenizer has no token for %s, so replies are searched for that text.",
                ", ".join(missing),
            )

    def prompt(
        self,
        messages: object,
        *,
        chat_template: str | None,
        tools: Sequence[Mapping[str, Any]] | None,
        variables: Mapping[str, Any],
        **options: bool,
    ) -> str:
        variables = {**self._tokenizer.special_tokens_map, **variables}
        if self._renders_harmony and chat_template is None:
            return render_chat(
                render_harmony, messages, tools=tools, variables=variables, **options
            )
        templates = self._tokenizer.chat_template
        source = choose_template(templates, chat_template, with_tools=tools is not None)
        conversation = [
            _with_system_mended(each, knows_developer="developer" in source)
            for each in normalise_messages(messages, keep_parts=True)
        ]

        def render(messages: list[Message], tools: object = None) -> str:
            return render_chat(source, messages, tools=tools, variables=variables, **options)

        def in_words() -> str:
            plain = with_calls_as_text(conversation, self.calls)
            if not tools:
                return render(plain)
            described = with_tools_described(plain, tools, self.calls)
            try:
                return render(described)
            except RequestError:  # some templates know no system message either
                return render(without_system(described))

        if tools and not _reads_tools(source):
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


def _detect_calls(tokenizer: Tokenizer, source: str) -> str | None:
    name = next((name for name, each in CALL_FORMATS.items() if each.sign in source), None)
    if name == "openai" or tokenizer.model_type == "gpt_oss":
        known = set(tokenizer.added_tokens.values())
        if not (missing := [x for x in harmony.Harmony.tokens if x not in known]):
            return "openai"
        logger.warning(
            "The tokenizer has no token for %s, so the harmony format of gpt-oss is not used; "
            "name the model's own tokenizer with --tokenizer.",
            ", ".join(missing),
        )
        return None if name == "openai" else name
    if name is None and _reads_tools(source):
        logger.warning(
            "The chat template has tools in an unknown format, so calls are read as Hermes calls; "
            "name another format with --tool-call-parser."
        )
    return name


@lru_cache(maxsize=16)
def _reads_tools(source: str) -> bool:
    """The variable, not a word or a message's field. Without Jinja, which is slow to import."""
    tags = (each.partition("}}")[0].partition("%}")[0] for each in re.split("{[{%]", source)[1:])
    return any(re.search(r"(?<![\w.])tools\b", _STRING.sub("", tag)) for tag in tags)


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
