"""Puts questions to a chat model, and reads each answer off the first token of its reply.

Each question is a chat of its own. The evidence comes first, so the prefix cache computes it once.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import groupby
from string import ascii_uppercase
from typing import Annotated, Any, ClassVar, TypeVar

import msgspec
import numpy as np
from starlette.responses import Response

from stoker.errors import EngineError, RequestError
from stoker.llm.deltas import Delta
from stoker.llm.request import ChatPrompt, GenerationRequest, PreparedRequest
from stoker.records import Record
from stoker.sampling_params import SamplingParams
from stoker.server.api.common import Json
from stoker.server.api.common.logprobs import floored
from stoker.server.api.common.transcript import text_part
from stoker.server.choices import Choices
from stoker.server.context import RequestContext
from stoker.server.http.body import Body, Label, request_name
from stoker.server.http.replies import LateJsonReply
from stoker.text.parsers.parser import Phase
from stoker.text.parsers.tools import ToolChoice
from stoker.text.tokenizer import Tokenizer

MAX_QUESTIONS = 64
MAX_OPTIONS = len(ascii_uppercase)

_ALWAYS_THINKS = (
    "A decision is read off the first token of a reply, but this model begins with reasoning or a "
    "header even when thinking is off; use a chat completion with a structured choice."
)

Piece = str | Json  # of a user's message: a paragraph, or a part that holds a picture or a video
_Option = TypeVar("_Option")
Options = Annotated[list[_Option], msgspec.Meta(min_length=2, max_length=MAX_OPTIONS)]


class Question(Record):
    """A question as the model reads it, with the label by which it gives each option."""

    asked: Sequence[Piece]
    options: str
    request: str  # for a label
    labels: Sequence[str]

    @staticmethod
    def yes_or_no(asked: Sequence[Piece], if_yes: str = "", if_no: str = "") -> Question:
        meanings = [f"{x} means: {text}" for x, text in (("Yes", if_yes), ("No", if_no)) if text]
        return Question(asked, "\n".join(meanings), "Reply with just Yes or No.", ("Yes", "No"))

    @staticmethod
    def one_of(asked: Sequence[Piece], options: Iterable[tuple[str, str | None]]) -> Question:
        """An option is a name and a description. Levels get letters too, as names may be digits."""
        texts = [f"{name} - {about}" if about else name for name, about in options]
        labels = list(ascii_uppercase[: len(texts)])
        menu = "\n".join(["Options:", *map("{}. {}".format, labels, texts)])
        return Question(asked, menu, "Reply with just the letter of the best option.", labels)

    def after(self, evidence: Sequence[Piece]) -> list[Piece]:
        """The user's message, in which paragraphs that follow each other are one text."""
        heading = "Question:" if any(self.asked) else ""
        pieces = ["Input:", *evidence, heading, *self.asked, self.options, self.request]
        parts: list[Piece] = []
        for kind, run in groupby(filter(None, pieces), type):
            if kind is str:
                parts.append(text_part("\n\n".join(map(str, run))))
            else:
                parts += run
        return parts


class Answer(Record):
    """What the first token says of one question."""

    probabilities: list[float]  # of its options, among themselves
    label_mass: float  # the probability of any label, in the whole vocabulary
    argmax_is_label: bool

    @property
    def best(self) -> int:
        return self.probabilities.index(max(self.probabilities))

    @property
    def confidence(self) -> float:
        """The best option's probability in the whole vocabulary."""
        return max(self.probabilities) * self.label_mass

    @property
    def mean(self) -> float:
        """The expected number of the option, from 0."""
        return sum(number * each for number, each in enumerate(self.probabilities))


class QuestionsBody(Body, kw_only=True):
    """The fields that both routes have."""

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "joint": (False,),
        "read_kwargs": ({},),
        "audio": ([],),
    }

    priority: int = 0
    cache_salt: Label | None = None
    request_id: Label | None = None

    def ask(
        self,
        context: RequestContext,
        evidence: Sequence[Piece],
        questions: Sequence[Question],
        write: Callable[[Choices, list[Answer]], Json],
        system: str | None = None,
        variables: Mapping[str, Any] | None = None,
        template: str | None = None,
    ) -> Response:
        """Prepare a chat for each question. The reply runs them, and has `write` give its JSON."""
        _check_model(context)
        if self.has_media and not (info := context.model.info).takes_media:
            message = f"This model takes only text, and no images or videos.{info.media_notice}"
            raise RequestError(message, "prompt")
        reply_id = f"decision-{request_name(context.headers, self.request_id)}"
        opening = [{"role": "system", "content": system}] if system else []
        labels = [[_tokens(context.model.tokenizer, x) for x in each.labels] for each in questions]
        prompts = []
        # One at a time, so that no copy of the evidence is made before the last has been counted.
        for question, tokens in zip(questions, labels, strict=True):
            chat = ChatPrompt(
                messages=[*opening, {"role": "user", "content": question.after(evidence)}],
                tool_use=ToolChoice(),  # so that it learns whether the prompt opens reasoning
                chat_template=template,
                chat_template_kwargs={**(variables or {}), "enable_thinking": False},
            )
            named = [token for spellings in tokens for token in spellings]
            request = GenerationRequest(
                chat,
                SamplingParams(temperature=0, max_tokens=1, logprob_token_ids=named),
                add_special_tokens=False,
                priority=self.priority,
                cache_salt=self.cache_salt,
            )
            prompts += context.prepare(reply_id, [request])
            _check_prompt(prompts[-1])
        choices = Choices(context, reply_id, prompts)

        async def reply() -> Json:
            return write(choices, list(map(_answer, await choices.complete(), labels)))

        return LateJsonReply(reply)


def as_text(value: object) -> str:
    """A string as it is, and any other value as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def media(kind: str, url: str) -> Piece:
    """An "image" or a "video", which is fetched and decoded once for all the questions."""
    from stoker.multimodal.parts import SharedItem

    return {"type": kind, kind: SharedItem(url)}


def _tokens(tokenizer: Tokenizer, label: str) -> list[int]:
    """The tokens that count as a label. Whether a reply begins with a space goes by the model."""
    words = {label, label.lower()} if label[1:] else {label}
    # After a new line, since some tokenizers add a space to the start of a text.
    texts = [f"\n{space}{word}" for word in words for space in ("", " ")]
    lasts = {tokenizer.encode(text, add_special_tokens=False)[-1] for text in texts}
    if found := sorted(each for each in lasts if tokenizer.token_text(each).lstrip(" ") in words):
        return found
    raise RequestError(f"This model has no token for the label {label!r}.", "model")


def _check_model(context: RequestContext) -> None:
    if not context.model.info.generates:
        context.model.pooler.refuse_to_generate()
    if (mode := context.model.info.args.logprobs_mode).endswith("logits"):
        raise RequestError(f"Decisions need logprobs, but logprobs_mode is {mode}.", "model")
    if mark := context.model.plan.decision_mark:
        raise RequestError(
            f"This checkpoint has {mark}, so it decides by a prompt or a head of its own, which "
            "stoker lacks; serve an ordinary chat model.",
            "model",
        )


def _check_prompt(prepared: PreparedRequest) -> None:
    """Refuses a prompt after which the answer cannot come at once."""
    if not (parsing := prepared.parser_config) or not (reasoning := parsing.reasoning):
        return
    headers = tuple(filter(None, (reasoning.answer_header, *(x for x, _ in reasoning.wrappers))))
    lacks_header = headers and not (prepared.prompt or "").rstrip().endswith(headers)
    if lacks_header or parsing.phase is Phase.THINKING:
        raise RequestError(_ALWAYS_THINKS, "model")


def _answer(whole: Delta, labels: list[list[int]]) -> Answer:
    if not whole.logprobs:
        raise EngineError("The request was aborted; try again.")
    [position], [first] = whole.logprobs, whole.token_ids
    parsing = whole.state.prepared.parser_config
    if parsing and parsing.reasoning and position[first].decoded_token == parsing.reasoning.opener:
        raise RequestError(_ALWAYS_THINKS, "model")
    logprobs = [np.logaddexp.reduce([floored(position[x]) for x in tokens]) for tokens in labels]
    total = np.logaddexp.reduce(logprobs)
    return Answer(
        probabilities=np.exp(logprobs - total).tolist(),
        label_mass=min(float(np.exp(total)), 1.0),
        argmax_is_label=any(first in tokens for tokens in labels),
    )
