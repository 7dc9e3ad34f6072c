"""POST /v1/systemone, TypeSafe's form: questions and answers by name, about a state."""

from __future__ import annotations

import time
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from starlette.responses import Response

from stoker.errors import RequestError
from stoker.server.api.common import Json
from stoker.server.api.decisions.questions import (
    MAX_OPTIONS,
    MAX_QUESTIONS,
    Answer,
    Question,
    QuestionsBody,
    as_text,
    media,
)
from stoker.server.choices import Choices
from stoker.server.context import RequestContext, fields_named
from stoker.server.endpoint import post
from stoker.server.errors import quoted

_CRITERIA = {
    "noul": 'an object that may describe "true" and "false"',
    "choice": f"an object of 1 to {MAX_OPTIONS} options, each with a description or null",
    "score": f"a list of 2 to {MAX_OPTIONS} levels, from the lowest",
}


class Asked(msgspec.Struct, forbid_unknown_fields=True):
    """One question. Its instructions, descriptions and levels may be any JSON."""

    type: Literal["noul", "choice", "score"]
    instructions: Any = None
    criteria: Any = None

    def question(self, name: str) -> Question:
        asked = [_text(self.instructions)]
        match self.type, {} if self.criteria is None else self.criteria:
            case "noul", dict(sides) if sides.keys() <= {"true", "false"}:
                return Question.yes_or_no(asked, *(_text(sides.get(x)) for x in ("true", "false")))
            case "choice", dict(options) if 1 <= len(options) <= MAX_OPTIONS:
                return Question.one_of(asked, ((key, _text(x)) for key, x in options.items()))
            case "score", list(levels) if 2 <= len(levels) <= MAX_OPTIONS:
                return Question.one_of(asked, ((as_text(each), None) for each in levels))
        message = f"The criteria of question {quoted(name)} must be {_CRITERIA[self.type]}."
        raise RequestError(message, "questions")

    def written(self, answer: Answer) -> Json:
        own: Json
        if self.type == "noul":
            keys, own = ["yes", "no"], {"noul": answer.probabilities[0]}
        elif self.type == "choice":
            keys = list(self.criteria)
            own = {"choice": keys[answer.best]}
        else:
            legend = {str(number): as_text(each) for number, each in enumerate(self.criteria)}
            keys, own = list(legend), {"score": answer.mean, "legend": legend}
        shares = dict(zip(keys, answer.probabilities, strict=True))
        return {"type": self.type, **own, "probabilities": shares, "confidence": answer.confidence}


def _text(value: object) -> str:
    return "" if value is None else as_text(value)


class SystemOneBody(QuestionsBody, kw_only=True):
    """The body of /v1/systemone."""

    keeps_nulls: ClassVar[frozenset[str]] = frozenset(("state", "questions"))

    state: Any
    questions: Annotated[dict[str, Asked], msgspec.Meta(min_length=1, max_length=MAX_QUESTIONS)]
    instructions: str | None = None
    images: tuple[str, ...] = ()
    videos: tuple[str, ...] = ()
    chat_template_kwargs: dict[str, Any] = {}  # noqa: RUF012 (msgspec copies it)

    @property
    def has_media(self) -> bool:
        return bool(self.images or self.videos)

    @property
    def compiles(self) -> bool:
        return "chat_template" in self.chat_template_kwargs

    @property
    def num_samples(self) -> int:
        return len(self.questions)


def decide(context: RequestContext, body: SystemOneBody) -> Response:
    variables, param = dict(body.chat_template_kwargs), "chat_template_kwargs"
    template = variables.pop("chat_template", None)
    if template is not None and not context.args.trust_request_chat_template:
        message = "chat_template needs a server started with --trust-request-chat-template."
        raise RequestError(message, param)
    if not isinstance(template, str | None):
        raise RequestError("chat_template must be a string.", param)
    if variables.get("enable_thinking") or variables.get("thinking"):
        raise RequestError("A decision is a reply's first token, so thinking must be off.", param)
    questions = [each.question(name) for name, each in body.questions.items()]
    shown = [*(media("image", x) for x in body.images), *(media("video", x) for x in body.videos)]
    evidence, write = [*shown, as_text(body.state)], partial(_reply, body)
    with fields_named({"prompt": "state", "messages": "state"}):
        return body.ask(context, evidence, questions, write, body.instructions, variables, template)


def _reply(body: SystemOneBody, choices: Choices, answers: list[Answer]) -> Json:
    named = dict(zip(body.questions, answers, strict=True))
    return {
        "id": choices.id,
        "object": "structured_decision",
        "created": int(time.time()),
        "model": choices.context.model_name,
        "answers": {name: body.questions[name].written(each) for name, each in named.items()},
        "usage": {
            "input_tokens": choices.num_prompt_tokens,
            "output_tokens": choices.num_completion_tokens,
        },
        "diagnostics": {
            name: {"label_mass": each.label_mass, "argmax_is_label": each.argmax_is_label}
            for name, each in named.items()
        },
        "joint": None,
    }


ROUTES = [post("/v1/systemone", SystemOneBody, decide)]
