"""POST /v1/decisions, OpenAI's form: a list of questions, and a list of their answers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from starlette.responses import Response

from stoker.server.api.common import Json
from stoker.server.api.decisions.questions import (
    MAX_QUESTIONS,
    Answer,
    Options,
    Piece,
    Question,
    QuestionsBody,
    as_text,
    media,
)
from stoker.server.choices import Choices
from stoker.server.context import RequestContext, fields_named
from stoker.server.endpoint import post


class Text(msgspec.Struct, tag="input_text"):
    text: str


class OutputText(Text, tag="output_text"):
    pass


class Refusal(msgspec.Struct, tag="refusal"):
    text: str = msgspec.field(name="refusal")


class Data(msgspec.Struct, tag="input_json"):
    data: Any


class Image(msgspec.Struct, tag="input_image"):
    image_url: str


Content = str | list[Text | OutputText | Refusal | Data | Image]


def _pieces(content: Content) -> Iterator[Piece]:
    for part in [Text(content)] if isinstance(content, str) else content:
        if isinstance(part, Image):
            yield media("image", part.image_url)
        else:
            yield as_text(part.data) if isinstance(part, Data) else part.text


class Item(msgspec.Struct):
    """A message, a tool's call or its output. All are evidence, and none is a turn of the chat."""

    type: Literal[
        "message",
        "function_call",
        "function_call_output",
        "custom_tool_call",
        "custom_tool_call_output",
    ] = "message"
    role: Literal["user", "assistant", "system", "developer"] = "user"
    call_id: str = ""
    name: str = ""
    # Each type has one of these.
    content: Content | None = None
    arguments: str | None = None
    input: str | None = None
    output: Content | None = None

    def __post_init__(self) -> None:
        if (self.content, self.arguments, self.input, self.output).count(None) != 3:
            raise ValueError("it needs one of content, arguments, input and output")

    @property
    def said(self) -> Content:
        return self.content or self.arguments or self.input or self.output or ""

    @property
    def speaker(self) -> str:
        words = (self.type, self.call_id, self.name)
        return self.role if self.type == "message" else " ".join(filter(None, words))


class Option(msgspec.Struct, forbid_unknown_fields=True):
    value: str | bool
    description: str | None = None


class Level(msgspec.Struct, forbid_unknown_fields=True):
    label: str
    description: str | None = None


class Asked(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """What each type of question has."""

    instructions: Content
    name: str | None = None


class Predicate(Asked, tag="predicate"):
    def question(self) -> Question:
        return Question.yes_or_no([*_pieces(self.instructions)])

    def written(self, answer: Answer) -> Json:
        return {"type": "predicate", "name": self.name, "probability": answer.probabilities[0]}


class Choice(Asked, tag="choice"):
    choices: Options[Option]

    def __post_init__(self) -> None:
        if len({each.value for each in self.choices}) < len(self.choices):
            raise ValueError("two choices have the same value")

    def question(self) -> Question:
        names = [as_text(each.value) for each in self.choices]
        if len(set(names)) < len(names):  # true and "true"
            names = [msgspec.json.encode(each.value).decode() for each in self.choices]
        options = zip(names, (each.description for each in self.choices), strict=True)
        return Question.one_of([*_pieces(self.instructions)], options)

    def written(self, answer: Answer) -> Json:
        pairs = zip(self.choices, answer.probabilities, strict=True)
        return {
            "type": "choice",
            "name": self.name,
            "choice": self.choices[answer.best].value,
            "probabilities": [{"value": each.value, "probability": p} for each, p in pairs],
            "confidence": answer.confidence,
        }


class Score(Asked, tag="score"):
    levels: Options[Level]

    def question(self) -> Question:
        options = ((each.label, each.description) for each in self.levels)
        return Question.one_of([*_pieces(self.instructions)], options)

    def written(self, answer: Answer) -> Json:
        levels = [
            {"value": number, "label": self.levels[number].label, "probability": probability}
            for number, probability in enumerate(answer.probabilities)
        ]
        return {
            "type": "score",
            "name": self.name,
            "score": answer.mean,
            "probabilities": levels,
            "confidence": answer.confidence,
        }


class DecisionsBody(QuestionsBody, kw_only=True):
    """The body of /v1/decisions."""

    keeps_nulls: ClassVar[frozenset[str]] = frozenset(("input", "questions"))  # for `Data`
    harmless: ClassVar[frozenset[str]] = frozenset(
        ("safety_identifier", "prompt_cache_key", "prompt_cache_options")
    )

    input: str | list[Item]
    questions: Annotated[
        list[Predicate | Choice | Score], msgspec.Meta(min_length=1, max_length=MAX_QUESTIONS)
    ]

    @property
    def items(self) -> Sequence[Item]:
        return [Item(content=self.input)] if isinstance(self.input, str) else self.input

    @property
    def has_media(self) -> bool:
        contents = [*(x.said for x in self.items), *(x.instructions for x in self.questions)]
        return any(
            isinstance(x, Image) for each in contents if isinstance(each, list) for x in each
        )

    @property
    def num_samples(self) -> int:
        return len(self.questions)

    def evidence(self) -> Iterator[Piece]:
        """The items in order, each under its speaker unless all are the user's."""
        is_transcript = any(item.speaker != "user" for item in self.items)
        for item in self.items:
            if is_transcript:
                yield f"[{item.speaker}]"
            yield from _pieces(item.said)


def decide(context: RequestContext, body: DecisionsBody) -> Response:
    questions = [each.question() for each in body.questions]
    with fields_named({"prompt": "input", "messages": "input"}):
        return body.ask(context, [*body.evidence()], questions, partial(_reply, body))


def _reply(body: DecisionsBody, choices: Choices, answers: list[Answer]) -> Json:
    return {
        "model": choices.context.model_name,
        "answers": [x.written(answer) for x, answer in zip(body.questions, answers, strict=True)],
        "usage": {
            "input_tokens": choices.num_prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": choices.num_cached_tokens,
                "cache_write_tokens": choices.num_newly_cached_tokens,
            },
            "output_tokens": choices.num_completion_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": choices.num_prompt_tokens + choices.num_completion_tokens,
        },
    }


ROUTES = [post("/v1/decisions", DecisionsBody, decide)]
