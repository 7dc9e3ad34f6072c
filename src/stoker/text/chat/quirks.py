"""What some families' templates need of a conversation, and the faults that they are known for."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Callable
from itertools import count, groupby

from stoker.text.templates.messages import Message, joined, with_single_calls

_MISTRAL_ID = re.compile(r"[0-9A-Za-z]{9}")


def new_mistral_id(_prefix: str) -> str:
    return _nine(os.urandom(5).hex())


def with_mistral_ids(messages: list[Message]) -> list[Message]:
    """Gives each call an id of nine letters and digits, as the templates demand."""
    for message in messages:
        if message["role"] == "tool":
            message["tool_call_id"] = _nine(message.get("tool_call_id"))
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [{**call, "id": _nine(call.get("id"))} for call in calls]
    return messages


def _nine(call_id: object) -> str:
    end = str(call_id)[-9:]
    is_fit = _MISTRAL_ID.fullmatch(end)
    return end if is_fit else hashlib.sha256(ascii(call_id).encode()).hexdigest()[:9]


def with_kimi_ids(messages: list[Message]) -> list[Message]:
    """Numbers the calls as `functions.NAME:0`, since the templates write that id for the name."""
    numbers, ids = count(), dict[str, str]()

    def numbered(call: Message) -> Message:
        name = call.get("function", call).get("name")
        ids[str(call.get("id"))] = own = f"functions.{name}:{next(numbers)}"
        return call | {"id": own}

    def adapted(message: Message) -> Message:
        if "tool_calls" in message:
            return message | {"tool_calls": [*map(numbered, message["tool_calls"])]}
        own = ids.get(str(message.get("tool_call_id"))) if message["role"] == "tool" else None
        return message | {"tool_call_id": own} if own else message

    return [*map(adapted, messages)]


def with_results_in_order(messages: list[Message]) -> list[Message]:
    """Sorts results as their calls are, since DeepSeek's prompts show no ids."""
    adapted: list[Message] = []
    for is_result, run in groupby(messages, lambda each: each["role"] == "tool"):
        calls = adapted[-1].get("tool_calls", ()) if adapted and is_result else ()
        places = {str(call.get("id")): place for place, call in enumerate(calls)}
        adapted += sorted(run, key=lambda x: places.get(str(x.get("tool_call_id")), len(calls)))
    return adapted


def with_thinking(messages: list[Message]) -> list[Message]:
    """Some of LFM2's templates look for reasoning only under `thinking`."""
    return [x | {"thinking": x["reasoning"]} if "reasoning" in x else x for x in messages]


def with_thinking_by_calls(messages: list[Message]) -> list[Message]:
    """Harmony's templates know reasoning as `thinking`, and refuse it beside a call's text."""

    def adapted(message: Message) -> Message:
        if "tool_calls" not in message or not (reasoning := message.get("reasoning")):
            return message
        key = "content" if message["content"] else "thinking"
        return message | {key: joined(reasoning, message["content"])}

    return [*map(adapted, messages)]


def as_gpt_oss_history(messages: list[Message]) -> list[Message]:
    return with_single_calls(with_thinking_by_calls(messages))


def with_text_before_calls(messages: list[Message]) -> list[Message]:
    """Text that came before calls gets a message of its own, which Gemma's prompt then joins.

    The templates would put it after the results, end the turn there, and open no other.
    The reasoning stays with the calls, as the earlier ones show it nowhere else.
    """
    adapted: list[Message] = []
    for message in messages:
        if "tool_calls" in message and message["content"]:
            text = {"role": message["role"], "content": message["content"]}
            adapted += (text, message | {"content": ""})
        else:
            adapted.append(message)
    return adapted


def with_whole_gemma_turns(prompt: str, mark: Callable[[str], str]) -> str:
    """The earlier templates end the model's turn after each text, and go on outside of any."""
    markers = ("<|turn>", "<turn|>\n", "<tool_response|>", "<|tool_call>", "<|channel>")
    turn_start, turn_end, result_end, call, channel = map(mark, markers)
    turns = prompt.split(turn_start)
    for index, turn in enumerate(turns):
        role, line_end, body = turn.partition("\n")
        if role == "model":
            end = turn_end if body.endswith(turn_end) else ""
            steps = body.replace(turn_end, "").split(result_end)
            body = result_end.join(_thought_first(each, call, channel) for each in steps)
            turns[index] = role + line_end + body + end
    return turn_start.join(turns)


def _thought_first(step: str, call: str, channel: str) -> str:
    """Reorders rendered text, reasoning and calls, so that the reasoning comes first."""
    said, opener, calls = step.partition(call)
    text, channel, thought = said.partition(channel)
    return channel + thought + text + opener + calls if opener and text else step
