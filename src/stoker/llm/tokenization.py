"""The `tokenization_kwargs` of a Python call, in vLLM's words or in transformers'."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from stoker.errors import RequestError
from stoker.llm.prompts import Prompt
from stoker.llm.request import ChatPrompt, GenerationRequest
from stoker.pooling_params import PoolingParams
from stoker.records import Record
from stoker.sampling_params import SamplingParams, checked_integer, invalid

if TYPE_CHECKING:
    from stoker.llm.pooling.inputs import TextOptions

_NAME = "tokenization_kwargs"
# Each key's values, with what they mean. Lengths are checked by the parameters that take them.
_CHOICES: dict[str, dict[object, object]] = {
    "add_special_tokens": {True: True, False: False},
    "truncation": {True: True, "longest_first": True, False: False, "do_not_truncate": False},
    "truncation_side": {"left": "left", "right": "right"},
    "padding": {False: False, "do_not_pad": False, "max_length": True},
}
_LENGTHS = ("truncate_prompt_tokens", "max_length")


class Tokenization(Record):
    """How a call's prompts are tokenised. None leaves it to the request's parameters."""

    keep: int | None = None  # tokens; -1 is as many as fit
    side: str | None = None  # which is cut
    add_special_tokens: bool | None = None
    pad_to: int | None = None  # tokens; -1 is the context

    @staticmethod
    def of(keywords: Mapping[str, Any] | None, keep: int | None = None) -> Tokenization:
        if not isinstance(keywords, Mapping | None):
            raise invalid(_NAME, "a dict", keywords)
        given = {key: _read(key, x) for key, x in (keywords or {}).items() if x is not None}
        keep = given.get("truncate_prompt_tokens", keep)
        pad_to = None
        if given.get("padding"):
            length = given.get("max_length")
            pad_to = -1 if length is None else checked_integer("max_length", length, 1)
        if given.get("truncation"):
            keep = given.get("max_length", -1 if keep is None else keep)
        elif "max_length" in given and pad_to is None:
            raise RequestError(f"In {_NAME}, max_length needs truncation=True.", _NAME)
        side, adds = given.get("truncation_side"), given.get("add_special_tokens")
        return Tokenization(keep, side, adds, pad_to)

    def request(
        self, prompt: Prompt | ChatPrompt, params: SamplingParams, priority: int
    ) -> GenerationRequest:
        if self.pad_to is not None:
            raise RequestError(f"In {_NAME}, padding is for pooling only.", _NAME)
        if self.keep is not None and isinstance(params, SamplingParams):
            params = params.clone()
            params.truncate_prompt_tokens = self.keep
        adds = self.add_special_tokens
        return GenerationRequest(
            prompt,
            params,
            add_special_tokens=not isinstance(prompt, ChatPrompt) if adds is None else adds,
            truncation_side=self.side,
            priority=priority,
            clamp_max_tokens=True,
            with_masks=True,
        )

    def pooling_params(self, params: object) -> PoolingParams:
        """A checked copy, with this truncation."""
        if not isinstance(params, PoolingParams | None):
            raise invalid("pooling_params", "a PoolingParams", params)
        own = params or PoolingParams()
        return replace(
            own,
            truncate_prompt_tokens=own.truncate_prompt_tokens if self.keep is None else self.keep,
            truncation_side=self.side or own.truncation_side,
        )

    def text_options(self, **others: Any) -> TextOptions:
        from stoker.llm.pooling.inputs import TextOptions

        return TextOptions(self.add_special_tokens, pad_to=self.pad_to, **others)


def _read(key: str, value: object) -> Any:
    if key in _LENGTHS:
        return value
    if key not in _CHOICES:
        known = ", ".join([*_LENGTHS, *_CHOICES])
        raise RequestError(f"{_NAME} has {key!r:.100}, and takes only {known}.", _NAME)
    if not isinstance(value, bool | str) or value not in _CHOICES[key]:
        expected = " or ".join(map(repr, _CHOICES[key]))
        raise RequestError(f"In {_NAME}, {key} must be {expected}, not {value!r:.100}.", _NAME)
    return _CHOICES[key][value]
