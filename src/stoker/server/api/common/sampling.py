"""The fields of a request that go to `SamplingParams`, and those that several dialects respell."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Annotated, TypeVar

import msgspec

from stoker.errors import RequestError
from stoker.sampling_params import SamplingParams
from stoker.server.api.common import Json

Value = TypeVar("Value")
MAX_STOP_STRINGS = 32
StopStrings = Annotated[list[str], msgspec.Meta(max_length=MAX_STOP_STRINGS)]

_OURS = frozenset(each.name for each in dataclasses.fields(SamplingParams))

# What SGLang serves on all its routes, and stoker on none.
SGLANG_UNSUPPORTED: Mapping[str, tuple[object, ...]] = {
    **dict.fromkeys(("return_hidden_states", "return_routed_experts"), (False,)),
    **dict.fromkeys(("return_sampling_mask", "use_audio_in_video", "watermark"), (False,)),
    **dict.fromkeys(("session_params", "images_config", "video_config"), ({},)),
    **dict.fromkeys(("max_dynamic_patch", "min_dynamic_patch"), ()),
    "custom_logit_processor": ([],),
}


class CustomParams(msgspec.Struct, forbid_unknown_fields=True):
    """SGLang's arguments for logit processors."""

    thinking_budget: int | None = None


class SamplingFields(msgspec.Struct, kw_only=True):
    """The sampling fields that all dialects spell alike. `SamplingParams` checks their values."""

    n: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    stop: str | StopStrings | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None
    custom_params: CustomParams | None = None

    @property
    def custom_budget(self) -> int | None:
        return self.custom_params.thinking_budget if self.custom_params else None

    def given_sampling(self) -> Json:
        """Each field that is set and that `SamplingParams` has by the same name."""
        fields = msgspec.structs.asdict(self).items()
        return {name: value for name, value in fields if name in _OURS and value is not None}


def one_value(spellings: Mapping[str, Value | None]) -> tuple[str, Value | None]:
    """Of several fields for one setting, the one that is given. Some clients send them all."""
    given = {name: value for name, value in spellings.items() if value is not None}
    if len(set(given.values())) > 1:
        raise RequestError(f"{' and '.join(given)} differ; give one.", next(iter(given)))
    return next(iter(given.items()), ("", None))


def joint_salt(cache_salt: str | None, extra_key: str | None) -> str | None:
    """One salt for SGLang's two keys, which share a prefix only where both are the same."""
    return repr((cache_salt, extra_key)) if extra_key else cache_salt
