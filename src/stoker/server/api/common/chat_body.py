"""The fields that every chat dialect has, and how they and its messages become a `ChatPrompt`.

A note is a sentence for the model. It stands for a field that hosted models are trained to heed,
and that no chat template has a place for.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Literal

import msgspec

from stoker.errors import RequestError
from stoker.llm.arguments import media_options
from stoker.llm.request import ChatPrompt
from stoker.sampling_params import invalid
from stoker.server.api.common import Json
from stoker.server.api.common.generation_body import GenerationBody
from stoker.server.api.common.sampling import joint_salt
from stoker.server.api.common.tools import Toolbox
from stoker.server.context import RequestContext
from stoker.text.templates.messages import joined

_VERBOSITY = {"low": "Keep your answers brief.", "high": "Give thorough, detailed answers."}
# The variables by which templates are told to show the thinking of earlier turns.
_KEEPING_THOUGHTS = {
    **dict.fromkeys(("preserve_thinking", "keep_past_thinking"), True),
    **dict.fromkeys(("clear_thinking", "truncate_history_thinking"), False),
}


ThinkingType = Literal["enabled", "adaptive", "auto", "disabled", "between_tools"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Thinking(msgspec.Struct):
    """Anthropic's field, which gateways send to chat completions too."""

    type: ThinkingType = "enabled"
    budget_tokens: int | None = None
    effort: str | None = None


class Reasoning(msgspec.Struct, omit_defaults=True):
    """The field of Responses, with what OpenRouter has added to it."""

    effort: str | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    summary: str | None = None
    generate_summary: str | None = None
    mode: str | None = None
    experimental: dict[str, Any] | None = None
    enabled: bool | None = None
    max_tokens: int | None = None
    exclude: bool = False

    def __post_init__(self) -> None:
        if self.experimental or self.mode not in (None, "standard"):
            raise ValueError("only the standard mode is served, with nothing experimental")


class ChatFields(GenerationBody, kw_only=True):
    """The body of a chat in any dialect, but for its messages."""

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **{
            k: v for k, v in GenerationBody.unsupported.items() if k not in ("tools", "tool_choice")
        },
        **dict.fromkeys(("separate_reasoning", "stream_reasoning"), (True,)),
    }
    keeps_nulls: ClassVar[frozenset[str]] = GenerationBody.keeps_nulls | {"tools"}

    tools: list[dict[str, Any]] = []  # noqa: RUF012 (msgspec copies it)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = {}  # noqa: RUF012
    mm_processor_kwargs: dict[str, Any] | None = None
    media_io_kwargs: dict[str, dict[str, Any]] = {}  # noqa: RUF012
    reasoning_effort: str | None = None
    documents: list[dict[str, Any]] | None = None
    thinking: Thinking | ThinkingType | bool | None = None
    given_reasoning: Reasoning | Effort | bool | None = msgspec.field(
        default=None, name="reasoning"
    )
    enable_thinking: bool | None = None

    @property
    def reasoning(self) -> Reasoning:
        """The field as an object, where a client has sent only a switch or an effort."""
        given = self.given_reasoning
        if isinstance(given, str):
            return Reasoning(effort=given)
        return given if isinstance(given, Reasoning) else Reasoning(enabled=given)

    @property
    def compiles(self) -> bool:
        return bool(self.tools or self.chat_template) or super().compiles

    def budgets(self) -> dict[str, int | None]:
        thinking = self.thinking.budget_tokens if isinstance(self.thinking, Thinking) else None
        nested = {
            "thinking.budget_tokens": thinking,
            "reasoning.max_tokens": self.reasoning.max_tokens,
        }
        return super().budgets() | nested

    def chat(
        self,
        context: RequestContext,
        messages: list[Json],
        toolbox: Toolbox,
        notes: Iterable[str],
        *,
        effort: str | None = None,
        keeps_thoughts: bool = False,
        continues: bool = False,
    ) -> ChatPrompt:
        """The messages with all that the template needs. The keywords are the dialect's own."""
        if self.chat_template is not None and not context.args.trust_request_chat_template:
            raise RequestError(
                "chat_template needs a server started with --trust-request-chat-template.",
                "chat_template",
            )
        if self.response_format is not None and self.response_format.json_schema is not None:
            notes = (*notes, format_note(self.response_format.json_schema.description))
        continues = continues or self.continue_final_message
        opens_turn = self.add_generation_prompt
        owner = context.tenant, joint_salt(self.cache_salt, self.extra_key)
        return ChatPrompt(
            messages=_with_notes(messages, joined(*notes)),
            tools=toolbox.declarations(),
            tool_use=toolbox.use(),
            chat_template=self.chat_template,
            chat_template_kwargs=self._variables(context, effort, keeps_thoughts),
            add_generation_prompt=not continues if opens_turn is None else opens_turn,
            continue_final_message=continues,
            mm_processor_kwargs=media_options(self.media_io_kwargs, self.mm_processor_kwargs),
            owner=None if context.is_batch_line else owner,
        )

    def _variables(self, context: RequestContext, effort: str | None, keeps_thoughts: bool) -> Json:
        """The template's variables. Those in `chat_template_kwargs` have the last word."""
        keeps_thoughts = keeps_thoughts or self.reasoning.context == "all_turns"
        variables: Json = dict(_KEEPING_THOUGHTS) if keeps_thoughts else {}
        if self.documents is not None:
            variables["documents"] = self.documents
        thinks = Thinking(self.thinking) if isinstance(self.thinking, str) else self.thinking
        if isinstance(thinks, Thinking):
            effort = effort or thinks.effort
            thinks = thinks.type not in ("disabled", "between_tools")
        if (effort := effort or self.reasoning.effort or self.reasoning_effort) is not None:
            effort = context.args.reasoning_effort_map.get(effort, effort)
            variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        switches = (thinks, self.reasoning.enabled, self.enable_thinking)
        if (thinks := next((each for each in switches if each is not None), None)) is not None:
            variables["enable_thinking"] = thinks
        return variables | self.chat_template_kwargs


def verbosity_note(verbosity: object, param: str) -> str:
    if verbosity not in (None, "medium", *_VERBOSITY):
        raise invalid(param, "low, medium or high", verbosity)
    return _VERBOSITY.get(str(verbosity), "")


def format_note(description: object) -> str:
    return f"The format of your answer: {description}" if description else ""


def _with_notes(messages: list[Json], notes: str) -> list[Json]:
    """The messages with the notes in the first, where later turns leave them cached.

    No system message is made for them if the user speaks: it would displace the template's own.
    """
    if not notes or not messages:
        return messages
    for index, message in enumerate(messages):
        if (role := message.get("role")) in ("system", "developer", "user"):
            texts = (notes, message.get("content"))
            content = joined(*(texts if role == "user" else reversed(texts)))
            return [*messages[:index], message | {"content": content}, *messages[index + 1 :]]
    return [{"role": "system", "content": notes}, *messages]
