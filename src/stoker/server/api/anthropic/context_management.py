"""Anthropic's `context_management`: what is cleared from a conversation before it is shown."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated, Literal

import msgspec

from stoker.errors import RequestError
from stoker.server.api.common import Json
from stoker.server.api.common.transcript import fields_of

CountTokens = Callable[[list[Json]], int]

_CLEARED = "This result was cleared to save room."


class Amount(msgspec.Struct, frozen=True):
    """A threshold, with its unit."""

    type: Literal["input_tokens", "tool_uses", "thinking_turns", "all"]
    value: Annotated[int, msgspec.Meta(ge=0)] = 0


class ClearThinking(msgspec.Struct, tag="clear_thinking_20251015"):
    """An edit that drops the thinking of all but the latest turns."""

    keep: Amount | Literal["all"] = Amount("thinking_turns", 1)

    def apply(self, messages: list[Json], _count: CountTokens) -> list[Json]:
        if self.keep == "all" or self.keep.type == "all":
            return messages
        turn, turns = 0, []  # a turn lasts from one message of the user's to the next
        for message in messages:
            turn += message["role"] == "user"
            turns.append(turn)
        thoughtful = {
            turn for turn, each in zip(turns, messages, strict=True) if "reasoning" in each
        }
        kept = set(sorted(thoughtful, reverse=True)[: self.keep.value])
        return [
            each if turn in kept else fields_of(each, without=["reasoning"])
            for turn, each in zip(turns, messages, strict=True)
        ]


class ClearToolUses(msgspec.Struct, tag="clear_tool_uses_20250919"):
    """An edit that empties the results of older calls, once the conversation is long."""

    trigger: Amount = Amount("input_tokens", 100_000)
    keep: Amount = Amount("tool_uses", 3)
    clear_at_least: Amount | None = None
    clear_tool_inputs: bool | frozenset[str] = False
    exclude_tools: frozenset[str] = frozenset()

    def apply(self, messages: list[Json], count: CountTokens) -> list[Json]:
        calls = [call for each in messages for call in each.get("tool_calls", ())]
        size = len(calls) if self.trigger.type == "tool_uses" else count(messages)
        if size <= self.trigger.value:
            return messages
        older = calls[: max(len(calls) - self.keep.value, 0)]
        keys = {each["id"] for each in older if each["function"]["name"] not in self.exclude_tools}
        cleared = [self._cleared(each, keys) for each in messages]
        least = self.clear_at_least
        return messages if least and count(messages) - count(cleared) < least.value else cleared

    def _cleared(self, message: Json, keys: set[str]) -> Json:
        if message.get("tool_call_id") in keys:
            return message | {"content": _CLEARED}
        if "tool_calls" not in message or not self.clear_tool_inputs:
            return message
        calls = []
        for call in message["tool_calls"]:
            name = call["function"]["name"]
            loses_input = self.clear_tool_inputs is True or name in self.clear_tool_inputs
            emptied = call | {"function": {"name": name, "arguments": {}}}
            calls.append(emptied if loses_input and call["id"] in keys else call)
        return message | {"tool_calls": calls}


class Compact(msgspec.Struct, tag="compact_20260112"):
    """An edit that asks for a summary at some length, where the request is then refused."""

    trigger: Amount = Amount("input_tokens", 150_000)

    def apply(self, messages: list[Json], count: CountTokens) -> list[Json]:
        if count(messages) > self.trigger.value:
            raise RequestError(
                "context_management asks for a summary at this length, and the server writes "
                "none; shorten the conversation.",
                "context_management",
            )
        return messages


class ContextManagement(msgspec.Struct):
    """The edits, in the order in which they apply."""

    # One of each. Any of them may have the whole prompt tokenised.
    edits: Annotated[
        tuple[ClearThinking | ClearToolUses | Compact, ...], msgspec.Meta(max_length=3)
    ] = ()

    @property
    def keeps_thoughts(self) -> bool:
        """Whether the thinking that is left is meant to be seen."""
        return any(isinstance(each, ClearThinking) for each in self.edits)
