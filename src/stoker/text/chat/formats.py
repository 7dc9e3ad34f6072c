"""Which formats a model uses, and what follows for its prompts and replies."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any

from stoker.errors import warn_once
from stoker.text.chat.detection import DetectedFormats, detect, end_tokens
from stoker.text.chat.harmony_prompt import render_harmony
from stoker.text.chat.markup import AssistantMarkup
from stoker.text.chat.probe import TemplateProbe
from stoker.text.chat.prompt import PromptWriter
from stoker.text.chat.repair import usual_role
from stoker.text.chat.table import REASONING_FORMATS
from stoker.text.parsers.cursor import MarkerTokens
from stoker.text.parsers.parser import CallFormat, ParserConfig, Phase, ReasoningFormat
from stoker.text.parsers.tools import ToolChoice
from stoker.text.templates.messages import Message
from stoker.text.templates.rendering import choose_template
from stoker.text.tokenizer import Tokenizer

_LAST_TOKENS = 64  # enough for any marker, spelt byte by byte
_THINKING_SWITCHES = ("enable_thinking", "thinking")  # template variables
_FRAMED = {"openai_gptoss": "openai", "muse_glimmer": "muse_glimmer"}  # reasoning implies the calls

logger = logging.getLogger("stoker")


class ModelFormats:
    """A model's chat formats: it renders prompts, and says how replies are parsed.

    It is safe on any thread. The formats are detected at first use, as that needs Jinja.
    """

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
        self._tool_parser = _FRAMED.get(reasoning_parser, tool_parser)
        self._reasoning_parser = reasoning_parser
        self._template_is_given = template_is_given
        self._defaults = {**tokenizer.special_tokens_map, **(variables or {})}
        known = REASONING_FORMATS.values()
        self._probe = lru_cache(16)(lambda x: TemplateProbe(x, tokenizer, variables or {}, known))
        self._detected: DetectedFormats | None = None
        self._lock = threading.Lock()
        templates = tokenizer.chat_template or ""
        self._templates = {"default": templates} if isinstance(templates, str) else templates
        ends = end_tokens(tokenizer, "".join(self._templates.values()), self._tool_parser)
        self.end_token_ids = frozenset(k for k, x in tokenizer.added_tokens.items() if x in ends)

    def detect(self) -> DetectedFormats:
        """The model's formats, detected on the first call."""
        with self._lock:
            if self._detected is None:
                plain = self._probe(self._templates.get("default", ""))
                with_tools = self._probe(self._templates.get("tool_use", plain.source))
                parsers = self._tool_parser, self._reasoning_parser
                self._detected = detect(self._tokenizer, plain, with_tools, *parsers)
            return self._detected

    @property
    def calls(self) -> CallFormat:
        return self.detect().calls

    @property
    def reasoning(self) -> ReasoningFormat | None:
        return self.detect().reasoning

    @property
    def marks(self) -> MarkerTokens:
        return self.detect().marks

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
        """A `ChatText` with all of the conversation, whose own text holds no control token."""
        template: str | Callable[..., str]
        if chat_template is None and not self._template_is_given and self.detect().is_gpt_oss:
            template, shows_tools = partial(render_harmony, markup=self._markup), True
        else:
            templates = self._tokenizer.chat_template
            template = choose_template(templates, chat_template, with_tools=tools is not None)
            shows_tools = bool(tools) and self._takes_tools(template, reads_calls)
            if tools and not shows_tools and chat_template is None:
                template = self._templates.get("default", template)  # the other fails without them
        return PromptWriter(
            template=template,
            shows_tools=shows_tools,
            is_native=isinstance(template, str) and self._is_native(template),
            miswrites=lambda source: self._probe(source).miswrites(self.calls),
            markup=self._markup,
            defaults=self._defaults,
            variables=variables,
            options=options,
        ).write(messages, tools)

    @cached_property
    def _markup(self) -> AssistantMarkup:
        return AssistantMarkup(self._tokenizer.controls, self.calls, self.reasoning, self.marks.of)

    def _is_native(self, source: str) -> bool:
        return bool(self.calls.signature) and self.calls.signature in source

    def _takes_tools(self, source: str, reads_calls: bool) -> bool:
        """Whether a template shows tools, and asks for no calls that would then go unread."""
        probe = self._probe(source)
        if not probe.reads_tools or not reads_calls or self._tool_parser != "auto":
            return probe.reads_tools
        is_own = source in self._templates.values()
        if not probe.writes_calls:
            return not is_own or probe.describes(self.calls)
        fits = probe.score(self.calls) > 0 or probe.miswrites(self.calls)
        if not fits and not is_own:
            warn_once("A request's chat template has another format of calls, so tools are text.")
        return fits

    def turns_thinking_off(self, variables: Mapping[str, Any]) -> bool:
        """Whether a request's template variables, or else the operator's, ask for no reasoning."""
        switches = (each.get(x) for each in (variables, self._defaults) for x in _THINKING_SWITCHES)
        return next((each for each in switches if each is not None), None) is False

    def parser_config(
        self, tools: ToolChoice, continued: Message | None = None
    ) -> ParserConfig | None:
        """How a reply is parsed, or None for plain text.

        `continued` is the message that the prompt leaves open, if any.
        """
        reasoning, phase = self.reasoning, Phase.START
        if reasoning is None and not tools.schemas:
            return None
        if reasoning is None or (continued and usual_role(continued["role"]) != "assistant"):
            phase = Phase.ANSWER  # a marker in anyone else's message is text
        elif continued and (text := continued["content"]):
            is_open = text.rfind(reasoning.opener) > text.rfind(reasoning.closer)
            phase = Phase.THINKING if is_open else Phase.ANSWER
        return ParserConfig(self.marks, reasoning, self.calls, tools, phase)

    def after_prompt(self, prompt_token_ids: list[int], config: ParserConfig) -> ParserConfig:
        """`config`, in the phase in which this prompt leaves the reply.

        Only the very end of a prompt says whether it thinks, as users may write markers too.
        """
        reasoning = config.reasoning
        if reasoning is None or config.phase is not Phase.START:
            return config
        end = self._tokenizer.decode(prompt_token_ids[-_LAST_TOKENS:]).rstrip()
        if end.endswith(reasoning.answer_header or reasoning.closer):
            return replace(config, phase=Phase.ANSWER)
        if reasoning.is_implied or end.endswith((reasoning.opener + reasoning.label).rstrip()):
            return replace(config, phase=Phase.THINKING)
        return config
