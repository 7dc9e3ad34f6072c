"""POST /generate, the route of SGLang's own dialect"""

from __future__ import annotations

import logging
import os
import time
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Annotated, Any, ClassVar

import msgspec
from starlette.datastructures import Headers
from starlette.responses import Response

from stoker.errors import RequestError, StokerError
from stoker.outputs import Logprob, PositionLogprobs
from stoker.sampling_params import StructuredOutputsParams
from stoker.server.body import Body
from stoker.server.endpoint import post
from stoker.server.errors import describe
from stoker.server.replies import EventStream, LateJsonReply, event
from stoker.server.routes.openai import MAX_STOP_STRINGS, Json, floored
from stoker.server.running import Piece, Prompt, Run, merge
from stoker.server.service import MAX_ENTRIES, MAX_SEQUENCES, Order, Service, count_entries

_DEFAULT_MAX_TOKENS = 128
_RENAMED = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "sampling_seed": "seed",
    "no_stop_trim": "include_stop_str_in_output",
}
_STRUCTURES = {
    "json_schema": "json",
    "regex": "regex",
    "ebnf": "grammar",
    "structural_tag": "structural_tag",
}

Id = Annotated[str, msgspec.Meta(max_length=512)]
Count = Annotated[int, msgspec.Meta(ge=0)]
Start = Annotated[int, msgspec.Meta(ge=-1)]
Media = str | list[str | list[str] | None] | None


class Sampling(msgspec.Struct, forbid_unknown_fields=True):
    max_new_tokens: Count | msgspec.UnsetType | None = msgspec.UNSET  # null fills the context
    min_new_tokens: int | None = None
    n: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    sampling_seed: int | None = None
    stop: str | Annotated[list[str], msgspec.Meta(max_length=MAX_STOP_STRINGS)] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    no_stop_trim: bool | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None
    json_schema: str | dict[str, Any] | None = None
    regex: str | None = None
    ebnf: str | None = None
    structural_tag: str | None = None
    stop_regex: Any = None
    custom_params: Any = None

    @property
    def structures(self) -> list[str]:
        return [name for name in _STRUCTURES if getattr(self, name) not in (None, "")]

    def translate(self, context: int) -> Json:
        """Fields of `SamplingParams`."""
        given = msgspec.structs.asdict(self)
        for name in ("stop_regex", "custom_params"):
            if given.pop(name):
                raise RequestError(f"{name} is not supported; leave it out.", name)
        fields = {
            _RENAMED.get(name, name): value
            for name, value in given.items()
            if value is not None and name not in _STRUCTURES
        }
        limit = self.max_new_tokens
        is_unset = limit is msgspec.UNSET
        fields["max_tokens"] = min(_DEFAULT_MAX_TOKENS, context) if is_unset else limit or None
        if names := self.structures:
            if names[1:]:
                raise RequestError(f"{' and '.join(names)} cannot be combined; give one.", names[0])
            kind = {_STRUCTURES[names[0]]: given[names[0]]}
            fields["structured_outputs"] = StructuredOutputsParams(**kind)
        return fields


class GenerateBody(Body, kw_only=True):
    """A field that is a list holds one value for each prompt."""

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **dict.fromkeys(("audio_data", "input_embeds"), ([],)),
        **dict.fromkeys(("token_ids_logprob", "custom_logit_processor"), ([],)),
        **dict.fromkeys(("return_hidden_states", "return_routed_experts"), (False,)),
        "session_params": ({},),
    }
    keeps_nulls: ClassVar[frozenset[str]] = frozenset(("sampling_params",))

    text: str | list[str] | None = None
    input_ids: list[int | list[int]] | None = None
    image_data: Media = None
    video_data: Media = None
    sampling_params: Sampling | list[Sampling] = msgspec.field(default_factory=Sampling)
    rid: Id | list[Id] | None = None
    lora_path: str | list[str | None] | None = None
    return_logprob: bool | list[bool] = False
    logprob_start_len: Start | list[Start] = -1
    top_logprobs_num: Count | list[Count] = 0
    return_text_in_logprobs: bool = False
    stream: bool = False
    priority: int = 0
    cache_salt: str | None = None

    @property
    def compiles(self) -> bool:
        given = self.sampling_params
        return any(each.structures for each in (given if isinstance(given, list) else [given]))

    def prompts(self) -> tuple[list[Any], bool]:
        """The prompts, and whether they came as a batch."""
        if (self.text is None) == (self.input_ids is None):
            raise RequestError("Exactly one of text and input_ids is required.", "text")
        given = self.input_ids or self.text or ""
        kinds = set(map(type, given)) if isinstance(given, list) else {int}
        if len(kinds) > 1:
            raise RequestError("input_ids must hold ids or lists of ids, not a mix.", "input_ids")
        return ([given], False) if int in kinds else (list(given), True)

    def with_media(self, prompt: Any, number: int, count: int) -> Any:
        """For a lone prompt, a list holds its several images."""
        media = {}
        for kind in ("image", "video"):
            if given := getattr(self, name := f"{kind}_data"):
                is_batch = count > 1 or not isinstance(given[0], str)
                if own := self.value(name, number, count) if is_batch else given:
                    media[kind] = own
        key = "prompt" if isinstance(prompt, str) else "prompt_token_ids"
        return {key: prompt, "multi_modal_data": media} if media else prompt

    def value(self, name: str, number: int, count: int) -> Any:
        given = getattr(self, name)
        if isinstance(given, list) and len(given) != count:
            raise RequestError(f"{name} has {len(given)} values for {count} prompts.", name)
        return given[number] if isinstance(given, list) else given


def generate(service: Service, body: GenerateBody, _headers: Headers) -> Response:
    prompts, is_batch = body.prompts()
    runs: list[Run] = []  # one for each prompt, as each may have its own sampling
    choices: dict[Prompt, list[_Choice]] = {}
    sequences = entries = 0
    for number, prompt in enumerate(prompts):
        adapter = body.value("lora_path", number, len(prompts)) if body.lora_path else None
        own = service.serving(None, adapter)
        runs.append(run := Run(own, _order(service, body, prompt, number, len(prompts))))
        job = run.prompts[0].job
        start = body.value("logprob_start_len", number, len(prompts))
        choices[run.prompts[0]] = [
            _Choice(run, sequences + sample, start, body.return_text_in_logprobs)
            for sample in range(job.params.n)
        ]
        sequences, entries = sequences + job.params.n, entries + count_entries(job)
        if sequences > MAX_SEQUENCES or entries > MAX_ENTRIES:
            raise RequestError(f"Only the first {number} prompts fit one request; split it.")
    writer = _Writer(runs, choices, is_list=is_batch or sequences > 1)
    return EventStream(writer.events()) if body.stream else LateJsonReply(writer.content)


def _order(service: Service, body: GenerateBody, prompt: Any, number: int, count: int) -> Order:
    asked: Sampling = body.value("sampling_params", number, count)
    sampling = asked.translate(service.context)
    if body.value("return_logprob", number, count):
        sampling["logprobs"] = body.value("top_logprobs_num", number, count)
        if body.value("logprob_start_len", number, count) >= 0:
            sampling["prompt_logprobs"] = sampling["logprobs"]
    name = body.value("rid", number, count) or os.urandom(16).hex()
    return Order(
        id=f"{name}_{number}" if count > 1 and isinstance(body.rid, str) else name,
        prompts=[body.with_media(prompt, number, count)],
        sampling=sampling,
        add_special_tokens=True,
        score_only=asked.max_new_tokens == 0,
        priority=body.priority,
        cache_salt=body.cache_salt,
        field_names={
            **{ours: theirs for theirs, ours in _RENAMED.items()},
            **dict.fromkeys(("prompt", "prompt_token_ids"), "text" if body.text else "input_ids"),
            **dict.fromkeys(("logprobs", "prompt_logprobs"), "top_logprobs_num"),
            "structured_outputs": "".join(asked.structures),
        },
    )


class _Writer:
    def __init__(self, runs: list[Run], choices: dict[Prompt, list[_Choice]], is_list: bool):
        self._runs = runs
        self._choices = choices
        self._is_list = is_list

    async def content(self) -> Json | list[Json]:
        async for _ in self._changed():
            pass
        replies = [each.reply() for samples in self._choices.values() for each in samples]
        return replies if self._is_list else replies[0]

    async def events(self) -> AsyncGenerator[bytes, None]:
        end = b""
        try:
            async with aclosing(self._changed()) as changes:
                async for choices in changes:
                    yield b"".join(map(self._event, choices))
        except Exception as error:
            if not isinstance(error, StokerError):
                logging.getLogger("stoker").exception("Request %r failed.", self._runs[0].id)
            end = event(describe(error)[1])
        yield end + b"data: [DONE]\n\n"

    async def _changed(self) -> AsyncGenerator[list[_Choice], None]:
        """Each choice with news comes once, however many tokens: a chunk repeats all so far."""
        async with aclosing(merge([run.stream() for run in self._runs])) as ready:
            async for pieces in ready:
                choices = [self._choices[piece.prompt][piece.index] for piece in pieces]
                for choice, piece in zip(choices, pieces, strict=True):
                    choice.add(piece)
                yield list(dict.fromkeys(choices))

    def _event(self, choice: _Choice) -> bytes:
        data = event(choice.reply() | ({"index": choice.index} if self._is_list else {}))
        if self._runs[0].service.args.incremental_streaming_output:
            choice.forget()
        return data


class _Choice:
    """Gathers one sample's pieces in the shape of the reply."""

    def __init__(self, run: Run, index: int, logprob_start: int, with_text: bool) -> None:
        self.index = index
        self._run = run
        self._prompt = run.prompts[0]
        self._num_best = self._prompt.job.params.logprobs
        self._logprob_start = logprob_start
        self._with_text = with_text
        self._meta: Json = {"id": run.id, "finish_reason": None}
        self._logprobs: dict[str, list[Any]] = {}
        self._texts: list[str] = []
        self._token_ids: list[int] = []

    def add(self, piece: Piece) -> None:
        job, length = self._prompt.job, piece.start + len(piece.token_ids)
        self._texts.append(piece.text)
        self._token_ids += piece.token_ids
        if self._num_best is not None:
            if not piece.start:
                start, scored = self._logprob_start, self._prompt.logprobs
                ids = job.prompt_token_ids[start:] if scored else []
                # As in SGLang, the first of these has no logprob, wherever it stands.
                self._score("input", ids, [None, *(scored or ())[start + 1 :]][: len(ids)])
            self._score("output", piece.token_ids, [*(piece.logprobs or ())])
        self._meta["prompt_tokens"] = len(job.prompt_token_ids)
        self._meta["completion_tokens"] = length
        self._meta["weight_version"] = self._run.weight_version
        self._meta["cached_tokens"] = self._prompt.num_cached_tokens
        if piece.finish_reason is not None:
            self._meta["finish_reason"] = _finish_reason(piece, length)
            self._meta["e2e_latency"] = time.monotonic() - job.arrival_time

    def reply(self) -> Json:
        self._texts = ["".join(self._texts)]
        meta = self._meta | self._logprobs
        return {"text": self._texts[0], "output_ids": self._token_ids, "meta_info": meta}

    def forget(self) -> None:
        self._texts, self._token_ids = [], []
        self._logprobs = {name: [] for name in self._logprobs}

    def _score(self, side: str, ids: list[int], positions: list[PositionLogprobs | None]) -> None:
        self._logprobs.setdefault(f"{side}_token_logprobs", []).extend(
            self._entry(key, each[key] if each else None)
            for key, each in zip(ids, positions, strict=True)
        )
        if self._num_best:
            tops = self._logprobs.setdefault(f"{side}_top_logprobs", [])
            tops += (each and self._top(each) for each in positions)

    def _top(self, position: PositionLogprobs) -> list[Any]:
        ranked = sorted(position.items(), key=lambda each: each[1].rank)
        return [self._entry(*each) for each in ranked[: self._num_best]]

    def _entry(self, token_id: int, score: Logprob | None) -> tuple[float | None, int, str | None]:
        text = self._run.service.tokenizer.token_text(token_id) if self._with_text else None
        return None if score is None else floored(score), token_id, text


def _finish_reason(last: Piece, length: int) -> Json:
    if last.finish_reason == "length":
        return {"type": "length", "length": length}
    if last.finish_reason == "stop":
        by_eos = last.stop_reason is None and last.token_ids
        return {"type": "stop", "matched": last.token_ids[-1] if by_eos else last.stop_reason}
    return {"type": "abort", "message": "The request was aborted."}


ROUTES = [post("/generate", GenerateBody, generate)]
ROUTES[0].methods = {"POST", "PUT"}
