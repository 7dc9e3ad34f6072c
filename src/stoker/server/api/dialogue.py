"""What the three chat APIs share beyond the template's own fields: thinking, and notes.

A note is a sentence for the model. It stands for a field that hosted models are trained to heed,
and that no chat template has a place for.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Literal

import msgspec

from stoker.sampling_params import invalid
from stoker.server.api.openai import Json
from stoker.server.api.templating import TemplateBody
from stoker.server.conversation import Conversation, Toolbox
from stoker.server.service import Service
from stoker.text.chat.messages import joined

_VERBOSITY = {"low": "Keep your answers brief.", "high": "Give thorough, detailed answers."}
# The variables by which templates are told to show the thinking of earlier turns.
_KEEPING_THOUGHTS = {
    **dict.fromkeys(("preserve_thinking", "keep_past_thinking"), True),
    **dict.fromkeys(("clear_thinking", "truncate_history_thinking"), False),
}


class Thinking(msgspec.Struct):
    """Anthropic's field, which gateways send to chat completions too."""

    type: Literal["enabled", "adaptive", "auto", "disabled", "between_tools"] = "enabled"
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


class DialogueBody(TemplateBody, kw_only=True):
    thinking: Thinking | bool | None = None
    reasoning: Reasoning = msgspec.field(default_factory=Reasoning)
    enable_thinking: bool | None = None

    def budgets(self) -> dict[str, int | None]:
        thinking = self.thinking.budget_tokens if isinstance(self.thinking, Thinking) else None
        nested = {
            "thinking.budget_tokens": thinking,
            "reasoning.max_tokens": self.reasoning.max_tokens,
        }
        return super().budgets() | nested

    def dialogue(
        self,
        service: Service,
        messages: list[Json],
        toolbox: Toolbox,
        notes: Iterable[str],
        *,
        effort: str | None = None,
        keeps_thoughts: bool = False,
        continues: bool = False,
    ) -> Conversation:
        """The keywords are what the dialect's own fields say."""
        thinks = self.thinking
        if isinstance(thinks, Thinking):
            effort = effort or thinks.effort
            thinks = thinks.type not in ("disabled", "between_tools")
        switches = (thinks, self.reasoning.enabled, self.enable_thinking)
        if self.response_format is not None and self.response_format.json_schema is not None:
            notes = (*notes, format_note(self.response_format.json_schema.description))
        conversation = self.converse(
            service,
            _with_notes(messages, joined(*notes)),
            toolbox,
            effort=effort or self.reasoning.effort,
            thinks=next((each for each in switches if each is not None), None),
            continues=continues,
        )
        if keeps_thoughts or self.reasoning.context == "all_turns":
            return replace(conversation, variables={**_KEEPING_THOUGHTS, **conversation.variables})
        return conversation

    def thinking_limit(self, conversation: Conversation) -> Json:
        """Fields of `SamplingParams`. Some templates have no switch, and always think."""
        is_off = conversation.variables.get("enable_thinking") is False
        is_for_template = "enable_thinking" in self.chat_template_kwargs
        return {"thinking_token_budget": 0} if is_off and not is_for_template else {}


def verbosity_note(verbosity: object, param: str) -> str:
    if verbosity not in (None, "medium", *_VERBOSITY):
        raise invalid(param, "low, medium or high", verbosity)
    return _VERBOSITY.get(str(verbosity), "")


def format_note(description: object) -> str:
    return f"The format of your answer: {description}" if description else ""


def _with_notes(messages: list[Json], notes: str) -> list[Json]:
    """They stand where later turns leave them, for the prefix cache.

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
