"""A reply of /inference/v1/generate, as a client hands it back: untrusted, and so bounded."""

from __future__ import annotations

from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from stoker.errors import RequestError
from stoker.llm.model import Model
from stoker.outputs import Logprob, PositionLogprobs
from stoker.sampling_params import checked_integer, checked_token_ids
from stoker.server.admission import MAX_SEQUENCES
from stoker.server.http.body import Label
from stoker.text.tokenizer import Tokenizer

Whole = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]  # a count, or a token's id


class Score(msgspec.Struct, kw_only=True):
    """A token's logprob at one position."""

    logprob: float
    rank: Whole | None = None
    decoded_token: str | None = None


class Candidate(Score, kw_only=True):
    """A token with its score."""

    token_id: Whole


class ScoredToken(Candidate, kw_only=True):
    """A sampled token, with the best at its position."""

    top_logprobs: tuple[Candidate, ...] = ()

    @property
    def position(self) -> PositionLogprobs:
        return {x.token_id: Logprob(x.logprob, x.rank) for x in (self, *self.top_logprobs)}


class ScoredTokens(msgspec.Struct):
    """The `logprobs` of a choice."""

    content: tuple[ScoredToken, ...] = ()


class GeneratedChoice(msgspec.Struct):
    """The tokens of one sample, or in a stream its new ones."""

    index: Whole = 0
    token_ids: list[int] = []
    logprobs: ScoredTokens | None = None
    finish_reason: Label | None = None
    stop_reason: Whole | str | None = None
    routed_experts: str | None = None

    @property
    def scored(self) -> tuple[ScoredToken, ...]:
        return self.logprobs.content if self.logprobs else ()


class GeneratedUsage(msgspec.Struct):
    """The counts of the server that generated."""

    prompt_tokens: Whole | None = None
    completion_tokens: Whole = 0
    prompt_tokens_details: dict[str, Whole] | None = None


class Generated(msgspec.Struct):
    """A whole reply, or one chunk of a stream."""

    choices: list[GeneratedChoice]
    request_id: Label = ""
    output_mode: Literal["tokens"] = "tokens"
    usage: GeneratedUsage | None = None
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: list[dict[Whole, Score] | None] | None = None
    weight_version: Label | None = None
    kv_transfer_params: dict[str, Any] | None = None
    metrics: dict[str, Any] | None = None

    @property
    def num_best(self) -> int:
        return max((len(x.top_logprobs) for each in self.choices for x in each.scored), default=0)

    def prompt_scores(self, tokenizer: Tokenizer) -> list[PositionLogprobs | None] | None:
        """With the text of each token, which a server with no tokenizer leaves out."""

        def spelt(token_id: int, entry: Score) -> Logprob:
            text = entry.decoded_token or tokenizer.token_text(token_id)
            return Logprob(entry.logprob, entry.rank, text)

        if self.prompt_logprobs is None:
            return None
        return [
            None if each is None else {key: spelt(key, entry) for key, entry in each.items()}
            for each in self.prompt_logprobs
        ]


class Exchange(NamedTuple):
    """What was generated from one prompt, and what the client says of that prompt."""

    generated: Generated
    ids: Any  # its tokens, or None
    count: Any  # their number for the usage, or None

    @property
    def prompt(self) -> list[int]:
        return self.ids or self.generated.prompt_token_ids or []

    def num_tokens(self, otherwise: int) -> int:
        usage = self.generated.usage
        counts: tuple[int | None, ...] = self.count, usage.prompt_tokens if usage else None
        return next((each for each in counts if each is not None), otherwise)

    def check(self, model: Model, num_named: int) -> None:
        """Refuses what the model cannot have made, with so many `logprob_token_ids`."""
        check_tokens(model, "prompt_token_ids", self.prompt)
        checked_integer("prompt_tokens", 0 if self.count is None else self.count, 0)
        choices = self.generated.choices
        check_count("choices", len(choices))
        if len({each.index for each in choices}) < len(choices):
            raise RequestError("Two of the choices have the same index.", "choices")
        for each in choices:
            check_tokens(model, "token_ids", each.token_ids)
            if [x.token_id for x in each.scored] != each.token_ids[: len(each.scored)]:
                message = "logprobs.content must name the choice's own token_ids, in their order."
                raise RequestError(message, "logprobs")
        most, count = model.info.args.max_logprobs, self.generated.num_best
        if most >= 0 and count > 1 + max(most, num_named):  # the sampled token is among them
            message = f"A top_logprobs count of {count} is above max_logprobs ({most})."
            raise RequestError(message, "logprobs")


def check_count(name: str, count: int) -> None:
    if count > MAX_SEQUENCES:
        raise RequestError(f"The {name} count may be at most {MAX_SEQUENCES}, not {count}.", name)


def check_tokens(model: Model, name: str, token_ids: object) -> None:
    vocab_size = max(len(model.tokenizer), model.info.vocab_size)
    count, most = len(checked_token_ids(name, token_ids, vocab_size)), model.info.max_model_len
    if count > most:
        raise RequestError(f"{name} holds {count} tokens, more than max_model_len ({most}).", name)
