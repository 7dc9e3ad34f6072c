"""What OpenAI's two completion routes share: fields, the reply's envelope, and its stream."""

from __future__ import annotations

import dataclasses
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from typing import Annotated, Any, ClassVar

import msgspec
from starlette.datastructures import Headers
from starlette.responses import Response

from stoker import __version__
from stoker.errors import RequestError
from stoker.llm.prompts import TextPrompt
from stoker.outputs import Logprob, PositionLogprobs
from stoker.sampling_params import UNSUPPORTED_FIELDS, SamplingParams
from stoker.server.http.body import Label, request_name
from stoker.server.http.replies import EventStream, LateJsonReply, encoded, event
from stoker.server.running import Piece, Prompt, Run, are_bulky
from stoker.server.service import Order
from stoker.server.structures import StructureFields

Json = dict[str, Any]

MAX_STOP_STRINGS = 32
_LOWEST_LOGPROB = -9999.0  # JSON has no infinity
# One field, as vLLM, llama.cpp (twice), Qwen's own API and SGLang spell it.
_BUDGETS = (
    *("thinking_token_budget", "thinking_budget_tokens", "reasoning_budget_tokens"),
    *("thinking_budget", "max_thinking_tokens"),
)
_SAMPLING_FIELDS = frozenset(each.name for each in dataclasses.fields(SamplingParams))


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


class StreamOptions(msgspec.Struct):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationBody(StructureFields, kw_only=True):
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **dict.fromkeys(UNSUPPORTED_FIELDS, ([], {})),
        **SGLANG_UNSUPPORTED,
        **dict.fromkeys(("prompt_embeds", "audio", "web_search_options", "moderation"), ()),
        **dict.fromkeys(("stop_regex", "input_ids", "task"), ()),
        **dict.fromkeys(("vllm_xargs", "kv_transfer_params"), ({},)),
        **dict.fromkeys(("use_beam_search", "no_stop_trim", "watermarking"), (False,)),
        **dict.fromkeys(("flat_logprobs", "skip_clone", "skip_reading_prefix_cache"), (False,)),
        **dict.fromkeys(("tools", "functions"), ([],)),
        **dict.fromkeys(("tool_choice", "function_call"), ("none",)),
        "suffix": ("",),
        "modalities": (["text"],),
        "stream_interval": (1,),
        "truncation_side": ("left",),
    }
    harmless: ClassVar[frozenset[str]] = frozenset(
        (
            *("metadata", "store", "safety_identifier", "service_tier", "prediction"),
            *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
        )
    )

    # These go to `SamplingParams`, which checks their values. None takes the model's default.
    n: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    stop: str | Annotated[list[str], msgspec.Meta(max_length=MAX_STOP_STRINGS)] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    prompt_logprobs: int | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    detokenize: bool | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None

    thinking_token_budget: int | None = None
    thinking_budget_tokens: int | None = None
    reasoning_budget_tokens: int | None = None
    thinking_budget: int | None = None
    max_thinking_tokens: int | None = None
    custom_params: CustomParams | None = None

    stream: bool = False
    stream_options: StreamOptions | None = None
    echo: bool = False
    best_of: int = 1
    priority: int = 0
    cache_salt: Label | None = None
    extra_key: Label | None = None
    request_id: Label | None = None
    user: str | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool | None = None
    lora_path: str | None = None

    @property
    def adapter(self) -> str | None:
        return self.lora_path

    @property
    def num_samples(self) -> int:
        return self.n or 1

    def budgets(self) -> dict[str, int | None]:
        """Each field that may limit the thinking."""
        custom = self.custom_params.thinking_budget if self.custom_params else None
        return {name: getattr(self, name) for name in _BUDGETS} | {"custom_params": custom}

    def order(
        self,
        id_prefix: str,
        headers: Headers,
        prompts: Sequence[str | Sequence[int] | TextPrompt],
        sampling: Json,  # what the route makes of the fields, where that is more than a copy
        field_names: Mapping[str, str] | None = None,
        **options: Any,
    ) -> Order:
        if self.stream_options is not None and not self.stream:
            raise RequestError("stream_options needs stream to be true.", "stream_options")
        if self.stream and self.prompt_logprobs:
            raise RequestError("prompt_logprobs above 0 cannot be streamed.", "prompt_logprobs")
        if self.best_of not in (1, self.n):
            raise RequestError("best_of is not supported; use n, and choose.", "best_of")
        given = {
            field: value
            for field, value in msgspec.structs.asdict(self).items()
            if field in _SAMPLING_FIELDS and value is not None
        }
        structure_field, given["structured_outputs"] = self.structure() or ("", None)
        budget_field, given["thinking_token_budget"] = one_budget(self.budgets())
        names = {"structured_outputs": structure_field, "thinking_token_budget": budget_field}
        return Order(
            id=f"{id_prefix}-{request_name(headers, self.request_id)}",
            prompts=prompts,
            sampling=given | sampling,
            priority=self.priority,
            cache_salt=joint_salt(self.cache_salt, self.extra_key),
            field_names={**names, **(field_names or {})},
            **options,
        )


class Writer(ABC):
    """Writes the reply to one request. A route supplies the choices."""

    object_name: ClassVar[str]
    chunk_object_name: ClassVar[str]

    def __init__(self, run: Run, body: GenerationBody) -> None:
        self.run = run
        self.body = body
        self.tokenizer = run.service.tokenizer
        self.tokens_as_ids = body.return_tokens_as_token_ids
        if self.tokens_as_ids is None:
            self.tokens_as_ids = run.service.args.return_tokens_as_token_ids
        self._fixed = {
            "id": run.id,
            "object": self.chunk_object_name if body.stream else self.object_name,
            "created": int(time.time()),
            "model": run.service.model_names[0],
            "system_fingerprint": f"stoker-{__version__}",
        }
        self._options = body.stream_options or StreamOptions()
        self._has_prompts = body.echo or body.return_token_ids or body.prompt_logprobs is not None

    @property
    def _envelope(self) -> Json:
        return {**self._fixed, "weight_version": self.run.weight_version}

    @abstractmethod
    def whole(self, choices: list[Piece]) -> Json:
        """The plain reply, but for its envelope and usage."""

    @abstractmethod
    def chunks(self, piece: Piece) -> bytes:
        """The events for one token, each made by `chunk`."""

    def reply(self) -> Response:
        if self.body.stream:
            return EventStream(self.run.id, self._events())
        return LateJsonReply(self._content)

    def chunk(self, fields: Json, prompt: Prompt, num_tokens: int) -> bytes:
        """`num_tokens` is how many the choice has, with this chunk."""
        if self._options.continuous_usage_stats:
            fields["usage"] = self._usage([prompt], num_tokens)
        return event(self._envelope | fields)

    def prompt_fields(self, prompt: Prompt) -> Json:
        scored, count = None, self.body.prompt_logprobs
        if count is not None and prompt.logprobs is not None:
            scored = [each and encoded(_scores(best(each, count))) for each in prompt.logprobs]
        token_ids = prompt.job.prompt_token_ids if self.body.return_token_ids else None
        return {"prompt_logprobs": scored, "prompt_token_ids": token_ids}

    async def _content(self) -> Json:
        choices = await self.run.complete()
        if are_bulky(choices, self._has_prompts):
            fields = await self.run.write_aside(self._whole_in_parts, choices)
        else:
            fields = self.whole(choices)
        return self._envelope | fields | {"usage": self._total_usage()}

    async def _events(self) -> AsyncGenerator[bytes, None]:
        async with aclosing(self.run.stream()) as ready:
            async for pieces in ready:
                if are_bulky(pieces, self._has_prompts):
                    yield await self.run.write_aside(self._all_chunks, pieces)
                else:
                    yield self._all_chunks(pieces)
        if self._options.include_usage:
            yield event(self._envelope | {"choices": [], "usage": self._total_usage()})

    def _all_chunks(self, pieces: list[Piece]) -> bytes:
        return b"".join(map(self.chunks, pieces))

    def _whole_in_parts(self, choices: list[Piece]) -> Json:
        """Encoding holds the GIL, so no one call gets it all."""
        fields = self.whole(choices)
        return fields | {"choices": [encoded(each) for each in fields["choices"]]}

    def _total_usage(self) -> Json:
        return self._usage(self.run.prompts, self.run.num_completion_tokens)

    def _usage(self, prompts: list[Prompt], completion_tokens: int) -> Json:
        prompt_tokens = sum(len(each.job.prompt_token_ids) for each in prompts)
        details = None
        if self.run.service.args.enable_prompt_tokens_details:
            details = {"cached_tokens": sum(each.num_cached_tokens for each in prompts)}
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": details,
        }


def one_budget(budgets: Mapping[str, int | None]) -> tuple[str, int | None]:
    """The field that limits the thinking, and its value. Some clients send every spelling."""
    given = {name: budget for name, budget in budgets.items() if budget is not None}
    if len(set(given.values())) > 1:
        raise RequestError(f"{' and '.join(given)} differ; give one.", next(iter(given)))
    return next(iter(given.items()), ("", None))


def joint_salt(cache_salt: str | None, extra_key: str | None) -> str | None:
    """SGLang has two keys, and shares a prefix only where both are the same."""
    return repr((cache_salt, extra_key)) if extra_key else cache_salt


def floored(entry: Logprob) -> float:
    return max(entry.logprob, _LOWEST_LOGPROB)


def best(position: PositionLogprobs, count: int) -> PositionLogprobs:
    """The token at the position, and the `count` best (-1 for all)."""
    if count == -1:
        return position
    chosen = next(iter(position))
    return {key: each for key, each in position.items() if key == chosen or each.rank <= count}


def ranked(position: PositionLogprobs) -> list[tuple[int, Logprob]]:
    """The likeliest first. A position itself begins with its own token, however unlikely."""
    return sorted(position.items(), key=lambda each: each[1].rank)


def _scores(position: PositionLogprobs) -> dict[int, Json]:
    return {
        token_id: {"logprob": floored(each), "rank": each.rank, "decoded_token": each.decoded_token}
        for token_id, each in position.items()
    }
