"""How a request's tokens are sampled, when it stops, and what it reports."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from enum import Enum
from numbers import Integral, Real
from typing import Any

from stoker.errors import RequestError

__all__ = [
    "BeamSearchParams",
    "GuidedDecodingParams",
    "RequestOutputKind",
    "SamplingParams",
    "StructuredOutputsParams",
]

_MAX_INT64 = 2**63 - 1
_MAX_SAMPLES = 16384
_MAX_BAD_WORDS = 1024  # each costs time in the steps that all requests share
MAX_NAMED_TOKENS = 256  # whose logprobs are asked for at each position
_MAX_CANDIDATES = 2**23  # for all positions of a prompt
_MAX_LENGTH_PENALTY = 32  # any length to this power is still a float
_MIN_TEMPERATURE = 0.01
_LONGEST_BAD_WORD, _LONGEST_STOP = 256, 4096  # characters
_MAX_BIAS = 100.0
_MAX_REPETITION_PENALTY = 1e20  # a logit times this, or over its inverse, is still a float32
_STRUCTURES = ("json", "regex", "choice", "grammar", "json_object", "structural_tag")


class RequestOutputKind(Enum):
    """What a stream yields: all output so far, only what is new, or only the end."""

    CUMULATIVE = 0  # every output holds everything so far
    DELTA = 1  # every output holds what is new
    FINAL_ONLY = 2  # one output, at the end


@dataclass(slots=True)
class StructuredOutputsParams:
    """The form that the output must have. Exactly one of the first six fields says it."""

    json: Any = None  # a JSON schema, as a map, as text or as a pydantic model; becomes text
    regex: str | None = None
    choice: Sequence[str] | None = None  # becomes a list
    grammar: str | None = None  # in GBNF or Lark
    json_object: bool | None = None
    structural_tag: Any = field(default=None, kw_only=True)  # a map or its text; becomes text

    disable_any_whitespace: bool = field(default=False, kw_only=True)
    disable_additional_properties: bool = field(default=False, kw_only=True)
    whitespace_pattern: str | None = field(default=None, kw_only=True)
    disable_fallback: bool = field(default=False, kw_only=True)  # there is nothing to fall back to

    def __post_init__(self) -> None:
        for name in ("json_object", "disable_any_whitespace", "disable_additional_properties"):
            if not isinstance(getattr(self, name), bool | None):
                raise invalid(name, "true or false", getattr(self, name))
        self.json_object = self.json_object or None
        given = [name for name in _STRUCTURES if getattr(self, name) is not None]
        if len(given) != 1:
            raise RequestError(
                f"structured_outputs needs exactly one of {', '.join(_STRUCTURES)}, "
                f"and has {' and '.join(given) or 'none'}.",
                "structured_outputs",
            )
        if hasattr(self.json, "model_json_schema"):
            self.json = self.json.model_json_schema()
        for name in ("json", "structural_tag"):
            if getattr(self, name) is not None:
                setattr(self, name, _json_text(name, getattr(self, name)))
        for name in ("regex", "grammar", "whitespace_pattern"):
            if getattr(self, name) is not None:
                checked_text(name, getattr(self, name))
        if self.choice is not None:
            options = _items("choice", self.choice, "a list of strings")
            self.choice = [checked_text("choice", each) for each in options]
            if not self.choice:
                raise RequestError("choice must not be empty.", "choice")


@dataclass(slots=True)
class GuidedDecodingParams(StructuredOutputsParams):
    """vLLM's older name for `StructuredOutputsParams`. `backend` has no effect."""

    backend: str | None = None


def _unsupported() -> Any:
    return field(default=None, repr=False, metadata={"unsupported": True})


@dataclass(kw_only=True, slots=True)
class SamplingParams:
    """The options of a generation request.

    They are checked on creation and again on use. A `RequestError` names the field at fault.
    """

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    watermarking: bool | None = None  # False asks for none of the engine's watermark
    max_tokens: int | None = 16  # None fills the context
    min_tokens: int = 0
    thinking_token_budget: int | None = None  # after so many, the reasoning is closed; -1 is None
    stop: str | Sequence[str] | None = None  # becomes a list
    stop_token_ids: Sequence[int] | None = None  # becomes a list
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    logprobs: int | None = None
    logprob_token_ids: Sequence[int] | None = None  # reported in place of the best; sets `logprobs`
    prompt_logprobs: int | None = None
    # A row of ids for each scored token of the prompt. Becomes an int32 matrix, padded with -1.
    prompt_logprob_token_ids: Any = field(default=None, compare=False)
    prompt_logprob_start: int | None = None  # only the tokens after this position are scored
    logit_bias: Mapping[int, float] | Mapping[str, float] | None = None  # JSON keys are strings
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None  # becomes a list
    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None
    skip_reading_prefix_cache: bool | None = None
    routed_experts_prompt_start: int | None = None  # so many tokens' experts are left out
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    stream_interval: int | None = None  # has no effect: news is passed on as soon as it is read
    structured_outputs: StructuredOutputsParams | None = None
    guided_decoding: StructuredOutputsParams | None = field(default=None, repr=False)  # moves there

    # vLLM has these too. They may be passed, as long as they ask for nothing.
    logits_processors: None = _unsupported()
    repetition_detection: None = _unsupported()
    extra_args: None = _unsupported()
    flat_logprobs: None = _unsupported()
    skip_clone: None = _unsupported()
    trace_decode_token_ids: None = _unsupported()

    def __post_init__(self) -> None:
        for name in UNSUPPORTED_FIELDS:
            value = getattr(self, name)
            if value is not None and value is not False:
                raise RequestError(f"{name} is not supported yet; leave it out.", name)
        for name in _SWITCHES:
            if not isinstance(getattr(self, name), bool):
                raise invalid(name, "true or false", getattr(self, name))
        if not isinstance(skips := self.skip_reading_prefix_cache, bool | None):
            raise invalid("skip_reading_prefix_cache", "true or false", skips)
        self._check_drawing()
        self._check_steering()
        self._check_structure()
        self._check_stopping()
        self._check_reporting()

    def clone(self) -> SamplingParams:
        """A checked copy that shares no list with this one."""
        return replace(self)

    def _check_drawing(self) -> None:
        self.n = checked_integer("n", self.n, 1, _MAX_SAMPLES)
        self.temperature = _number("temperature", self.temperature, 0, 2)
        self.top_p = _number("top_p", self.top_p, 0, 1)
        if self.top_p == 0:
            raise invalid("top_p", "above 0", 0)
        self.top_k = checked_integer("top_k", self.top_k, -1)
        self.min_p = _number("min_p", self.min_p, 0, 1)
        if self.seed is not None:
            seed = checked_integer("seed", self.seed, -(2**63), 2**64 - 1)
            self.seed = None if seed == -1 else seed
        if not isinstance(self.watermarking, bool | None):
            raise invalid("watermarking", "true or false", self.watermarking)
        if self.temperature > 0:
            self.temperature = max(self.temperature, _MIN_TEMPERATURE)
        elif self.n > 1:
            raise invalid("n", "1 at temperature 0, where all samples are the same", self.n)
        else:
            self.top_p, self.top_k, self.min_p = 1.0, 0, 0.0

    def _check_steering(self) -> None:
        self.presence_penalty = _number("presence_penalty", self.presence_penalty, -2, 2)
        self.frequency_penalty = _number("frequency_penalty", self.frequency_penalty, -2, 2)
        self.repetition_penalty = _number(
            "repetition_penalty",
            self.repetition_penalty,
            1 / _MAX_REPETITION_PENALTY,
            _MAX_REPETITION_PENALTY,
        )
        if self.logit_bias is not None:
            self.logit_bias = _biases(self.logit_bias)
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = checked_token_ids("allowed_token_ids", self.allowed_token_ids)
            if not self.allowed_token_ids:
                raise RequestError("allowed_token_ids must not be empty.", "allowed_token_ids")
        self.bad_words = _texts("bad_words", self.bad_words, _LONGEST_BAD_WORD)
        if len(self.bad_words) > _MAX_BAD_WORDS:
            raise RequestError(f"bad_words holds at most {_MAX_BAD_WORDS} words.", "bad_words")

    def _check_structure(self) -> None:
        name, structure = "structured_outputs", self.structured_outputs
        if self.guided_decoding is not None:
            if structure is not None:
                raise RequestError(f"Give either {name} or guided_decoding, not both.", name)
            name, structure = "guided_decoding", self.guided_decoding
        if structure is not None:
            if not isinstance(structure, StructuredOutputsParams):
                raise invalid(name, "a StructuredOutputsParams", structure)
            self.structured_outputs, self.guided_decoding = replace(structure), None

    def _check_stopping(self) -> None:
        self.min_tokens = checked_integer("min_tokens", self.min_tokens, 0)
        if self.max_tokens is not None:
            self.max_tokens = checked_integer("max_tokens", self.max_tokens, 1)
            if self.min_tokens > self.max_tokens:
                expected = f"at most max_tokens ({self.max_tokens})"
                raise invalid("min_tokens", expected, self.min_tokens)
        if self.thinking_token_budget is not None:
            budget = checked_integer("thinking_token_budget", self.thinking_token_budget, -1)
            self.thinking_token_budget = None if budget == -1 else budget
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        self.stop = _texts("stop", stops, _LONGEST_STOP)
        if self.stop and not self.detokenize:
            raise RequestError("stop strings need detokenize to be true.", "stop")
        ids = self.stop_token_ids
        self.stop_token_ids = [] if ids is None else checked_token_ids("stop_token_ids", ids)

    def _check_reporting(self) -> None:
        for name in ("logprobs", "prompt_logprobs", "truncate_prompt_tokens"):
            if getattr(self, name) is not None:
                setattr(self, name, checked_integer(name, getattr(self, name), -1))
        if self.logprob_token_ids is not None:
            named = checked_token_ids("logprob_token_ids", self.logprob_token_ids)
            if len(named) > MAX_NAMED_TOKENS:
                expected = f"at most {MAX_NAMED_TOKENS} ids"
                raise invalid("logprob_token_ids", expected, len(named))
            self.logprob_token_ids, self.logprobs = named, len(named) or self.logprobs
        if getattr(self, name := "prompt_logprob_token_ids") is not None:
            setattr(self, name, _padded_rows(name, getattr(self, name)))
        for name in ("routed_experts_prompt_start", "prompt_logprob_start"):
            if getattr(self, name):
                setattr(self, name, checked_integer(name, getattr(self, name), 0))
        if self.stream_interval is not None:
            checked_integer("stream_interval", self.stream_interval, 1)
        if self.truncate_prompt_tokens == 0:
            raise invalid("truncate_prompt_tokens", "at least 1, or -1", 0)
        if not isinstance(self.output_kind, RequestOutputKind):
            raise invalid("output_kind", "a RequestOutputKind", self.output_kind)


@dataclass(slots=True)
class BeamSearchParams:
    """The options of a beam search. It goes by the model's own logprobs, at any `temperature`."""

    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0
    length_penalty: float = 1.0  # a beam's logprob is divided by its length to this power
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = field(default=True, kw_only=True)
    allowed_token_ids: Sequence[int] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        checked_integer("beam_width", self.beam_width, 1, _MAX_SAMPLES)
        checked_length_penalty(self.length_penalty)
        beam_sampling(self)


def beam_sampling(search: BeamSearchParams) -> SamplingParams:
    """What a request has beside its length penalty, if its samples are to be these beams."""
    return SamplingParams(
        n=search.beam_width,
        max_tokens=search.max_tokens,
        ignore_eos=search.ignore_eos,
        include_stop_str_in_output=search.include_stop_str_in_output,
        skip_special_tokens=search.skip_special_tokens,
        allowed_token_ids=search.allowed_token_ids,
        logprobs=0,
    )


UNSUPPORTED_FIELDS = tuple(each.name for each in fields(SamplingParams) if each.metadata)
_SWITCHES = tuple(each.name for each in fields(SamplingParams) if isinstance(each.default, bool))


def invalid(name: str, expected: str, value: object) -> RequestError:
    """The error for a wrong value. It quotes only the start of a long one."""
    huge = isinstance(value, int) and value.bit_length() > 128  # `repr` refuses the hugest
    shown = "a number that large" if huge else reprlib.repr(value)
    return RequestError(f"{name} must be {expected}, not {shown}.", name)


def checked_integer(name: str, value: object, low: int, high: int = _MAX_INT64) -> int:
    if isinstance(value, float) and value.is_integer():  # some languages have no other numbers
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise invalid(name, "an integer", value)
    number = int(value)
    if not low <= number <= high:
        raise invalid(name, f"at least {low}" if number < low else f"at most {high}", number)
    return number


def checked_length_penalty(value: object) -> float:
    return _number("length_penalty", value, -_MAX_LENGTH_PENALTY, _MAX_LENGTH_PENALTY)


def checked_token_ids(name: str, values: object, vocab_size: int = 2**31) -> list[int]:
    """A new list of plain integers, from a list, a set, an array or a tensor."""
    if hasattr(values, "tolist"):
        values = values.tolist()
    ids = _items(name, values, "a list of token ids")
    if set(map(type, ids)) - {int}:
        ids = [checked_integer(name, each, 0) for each in ids]
    for extreme in (min(ids), max(ids)) if ids else ():
        if not 0 <= extreme < vocab_size:
            raise invalid(name, f"token ids in the vocabulary (0 to {vocab_size - 1})", extreme)
    return ids


def checked_text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise invalid(name, "a string", value)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        surrogate = f"U+{ord(value[error.start]):04X}"
        message = f"{name} is not valid Unicode: it holds the lone surrogate {surrogate}."
        raise RequestError(message, name) from None
    return value


def _number(name: str, value: Any, low: float, high: float) -> float:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and low <= value <= high):  # NaN fails the comparison too
        raise invalid(name, f"a number from {low:g} to {high:g}", value)
    return float(value)


def _items(name: str, values: object, expected: str) -> list[Any]:
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Collection):
        raise invalid(name, expected, values)
    return list(values)


def _padded_rows(name: str, given: Any) -> Any:
    """A new matrix of token ids, from an array, a tensor, or lists of any lengths."""
    import numpy as np

    expected = "rows of token ids, in which -1 is padding"
    rows: list[Any] = _items(name, given, expected) if getattr(given, "ndim", 2) == 2 else [None]
    if not all(isinstance(each, Collection) for each in rows):
        raise invalid(name, expected, given)
    width = max(map(len, rows), default=0)
    if width > MAX_NAMED_TOKENS or len(rows) * width > _MAX_CANDIDATES:
        limits = f"at most {MAX_NAMED_TOKENS} ids in a row and {_MAX_CANDIDATES} in all"
        raise RequestError(f"{name} holds {limits}, not {len(rows)} rows of {width}.", name)
    if getattr(given, "dtype", None) is np.dtype(np.int32) and given.min(initial=0) >= -1:
        return given.copy()  # as in each clone
    matrix = np.full((len(rows), width), -1, np.int32)
    for line, row in zip(matrix, rows, strict=True):
        ids = _items(name, row.tolist() if hasattr(row, "tolist") else row, expected)
        if set(map(type, ids)) - {int} or (ids and not -1 <= min(ids) <= max(ids) < 2**31):
            ids = [checked_integer(name, each, -1, 2**31 - 1) for each in ids]
        line[: len(ids)] = ids
    return matrix


def _texts(name: str, values: object, longest: int | None = None) -> list[str]:
    items = [] if values is None else _items(name, values, "a list of strings")
    if not all(checked_text(name, each) for each in items):
        raise RequestError(f"{name} must not hold an empty string.", name)
    if longest and any(len(each) > longest for each in items):
        raise RequestError(f"Each string of {name} may hold at most {longest} characters.", name)
    return items


def _json_text(name: str, value: object) -> str:
    if not isinstance(value, str | Mapping):
        raise invalid(name, "a JSON object or its text", value)
    try:
        if isinstance(value, Mapping):
            value = json.dumps(dict(value), ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{name} cannot be written as JSON: {error}.", name) from None
    return checked_text(name, value)


def _biases(biases: object) -> dict[int, float]:
    if not isinstance(biases, Mapping):
        raise invalid("logit_bias", "a map from token ids to numbers", biases)
    keys = [
        int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key
        for key in biases
    ]
    values = [_number("logit_bias", value, -1e308, 1e308) for value in biases.values()]
    clamped = [max(-_MAX_BIAS, min(value, _MAX_BIAS)) for value in values]
    return dict(zip(checked_token_ids("logit_bias", keys), clamped, strict=True))
