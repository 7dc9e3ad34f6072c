"""Estimates of the memory that a request holds, in bytes. They are what `admission.py` counts."""

from __future__ import annotations

from typing import NamedTuple

import msgspec

from stoker.llm.request import PreparedRequest
from stoker.sampling_params import SamplingParams

NUMBER = 40  # an int or a float, and a list's pointer to it
_OBJECT = 100  # a short string, or an empty list or map
_SCORE = 200  # a logprob or a bias, with its place in a map
_CANDIDATE = 32  # its id in three matrices, and its score in one, in its file and in base64
_IMAGE_TOKEN = 10_000  # its pixels
_STRETCH_BYTES = 2**20  # that one call looks through, holding the GIL


class JsonCounts(NamedTuple):
    """An estimate of how many values JSON holds, from its punctuation, even within strings."""

    values: int
    objects: int  # strings, lists and maps

    @classmethod
    def of(cls, data: bytes | bytearray) -> JsonCounts:
        values = objects = 0
        for start in range(0, len(data), _STRETCH_BYTES):
            part = data[start : start + _STRETCH_BYTES]
            values += part.count(b",")
            objects += (part.count(b'"') - part.count(b'\\"')) // 2
            objects += part.count(b"[") + part.count(b"{")
        return cls(values, objects)

    @property
    def size(self) -> int:
        """What it takes once it is parsed, beyond the bytes of its strings."""
        return NUMBER * self.values + _OBJECT * self.objects


def of_parsing(data: bytes | bytearray) -> int:
    return JsonCounts.of(data).size


def of_copy(values: object) -> int:
    """Of JSON values that are made once more. A string may take four bytes for each character."""
    data = msgspec.json.encode(values)
    return 4 * len(data) + of_parsing(data)


def of_token(num_best: int | None) -> int:
    """Of one token with `num_best` top logprobs, or with no logprobs at all for None."""
    return NUMBER if num_best is None else NUMBER + _SCORE * (2 + num_best)


def of_mask(token_ids: list[int]) -> int:
    return _OBJECT + NUMBER * len(token_ids)


def of_route(prepared: PreparedRequest) -> int:
    """Of one token's experts: up to two bytes each, in an array, in its file and in base64."""
    return 8 * prepared.routing.num_layers * prepared.routing.k if prepared.routing else 0


def of_steering(params: SamplingParams) -> int:
    """Of the lists of tokens and words that each sequence has. A bad word has two spellings."""
    ids = len(params.allowed_token_ids or ()) + len(params.stop_token_ids or ())
    words = sum(2 * (_SCORE + len(word)) for word in params.bad_words or ())
    return NUMBER * ids + _SCORE * len(params.logit_bias or ()) + words


def of_prompt(prepared: PreparedRequest) -> int:
    """Of a prompt in each sequence, as a reply may repeat it in each choice."""
    sampling = prepared.requests[0].sampling
    per_token = of_token(sampling.prompt_logprobs) + of_route(prepared)
    size = len(prepared.prompt_token_ids) * per_token + len(prepared.prompt or "")
    return size + (_CANDIDATE * len(sampling.candidates.token_ids) if sampling.candidates else 0)


def of_tile(num_tokens: int) -> int:
    return _IMAGE_TOKEN * num_tokens
