"""The one request that every dialect translates to, and its way to checked jobs."""

from __future__ import annotations

import asyncio
import copy
import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from hashlib import blake2b
from typing import TYPE_CHECKING, Any

from stoker import machine
from stoker.config.server import ServerArgs, ServiceArgs
from stoker.errors import EngineError, RequestError, StartError
from stoker.llm.async_llm import ServedLLM
from stoker.llm.input_processor import ProcessedRequest
from stoker.llm.lora import with_adapter
from stoker.llm.prompts import Prompt
from stoker.sampling_params import RequestOutputKind, SamplingParams
from stoker.server import footprint
from stoker.server.admission import Admission, Place
from stoker.server.errors import HttpError, quoted
from stoker.server.lanes import Lanes
from stoker.server.metrics import Metrics
from stoker.server.store import Store
from stoker.server.watchdog import Watchdog
from stoker.text.parsers.reader import ReplyForm

if TYPE_CHECKING:
    from stoker.loader.lora.adapter import LoraAdapter

logger = logging.getLogger("stoker")


@dataclass(frozen=True, kw_only=True)
class Order:
    """What a client asks for, in no dialect. It is not checked yet."""

    id: str
    prompts: Sequence[Prompt]
    sampling: Mapping[str, Any]  # fields of `SamplingParams`; the model's defaults fill in the rest
    add_special_tokens: bool
    score_only: bool = False  # generate nothing
    clamp_max_tokens: bool = False  # even one above the whole context
    form: ReplyForm | None = None  # with one, the pieces are marked text for a `Turn`
    priority: int = 0
    cache_salt: str | None = None
    field_names: Mapping[str, str] = field(default_factory=dict)  # the dialect's, for errors


class Service:
    """One model as the routes see it. Safe on any thread, but for `metrics`."""

    def __init__(self, llm: ServedLLM, args: ServiceArgs) -> None:
        self.llm = llm
        self.args = args
        self.tokenizer = llm.core.tokenizer
        self.context = llm.core.planned.limits.max_context
        self.model_names = args.served_model_name or [llm.core.args.model]
        self.created = int(time.time())
        # A batch file is never refused, hurried or given up.
        self.admission, self.watchdog = Admission(), Watchdog(0, computes_here=False)
        self.patience: float | None = None  # with a client, in seconds
        if isinstance(args, ServerArgs):
            self._protect(args)
        self.lanes = Lanes()
        self.place: Place  # only in a view from `holding`
        self.metrics = Metrics(llm.core, self.model_names[0], self.admission)
        self.responses = Store(args.responses_store_bytes)
        self.tenant: int | None = None  # see `for_tenant`
        self.adapter: LoraAdapter | None = None  # see `serving`
        self.changing_adapters = asyncio.Lock()
        if both := llm.core.adapters.named.keys() & self.model_names:
            raise StartError(f"The adapter {min(both)!r} has the model's own name: choose another.")

    def _protect(self, args: ServerArgs) -> None:
        core = self.llm.core
        running = core.planned.limits.max_sequences * len(core.dispatcher.engine.engines)
        most = args.max_num_queued_reqs or running + args.max_queued_requests
        self.admission = Admission(most, args.max_queued_bytes)
        on_cpu = core.args.device == "cpu" or not machine.has_gpu()
        self.watchdog = Watchdog(args.watchdog_timeout, computes_here=on_cpu)
        self.patience = args.client_timeout

    def for_tenant(self, tenant: int) -> Service:
        """A view for the holder of one API key, who shares no cache or response with the others."""
        view = copy.copy(self)
        view.tenant, view.responses = tenant, self.responses.of(tenant)
        return view

    def holding(self, place: Place) -> Service:
        """A view for one request, whose jobs count against that place."""
        view = copy.copy(self)
        view.place = place
        return view

    def serving(self, model: str | None, lora_path: str | None = None) -> Service:
        """This service, or a view of it under an adapter's name, whose jobs have that adapter.

        SGLang's clients name an adapter as `model:adapter`, or in `lora_path`.
        """
        adapters, name = self.llm.core.adapters.named, None
        if model and model not in self.model_names:
            base, _, suffix = model.rpartition(":")
            name = suffix if base in self.model_names and model not in adapters else model
            if name not in adapters:
                served = _listed([*self.model_names, *adapters])
                message = f"The model {quoted(model)} does not exist; use {served}."
                raise HttpError(404, message, "model")
        if lora_path:
            if lora_path not in adapters:
                hint = f"use {_listed(list(adapters))}" if adapters else "leave lora_path out"
                message = f"No adapter is named {quoted(lora_path)}; {hint}."
                raise RequestError(message, "lora_path")
            if name not in (None, lora_path):
                raise RequestError("model and lora_path name two adapters; give one.", "lora_path")
        if not (name := lora_path or name):
            return self
        view = copy.copy(self)
        view.adapter, view.model_names = adapters[name], [name, *self.model_names]
        return view

    def own(self, job: ProcessedRequest) -> ProcessedRequest:
        """The job as this view runs it: with its adapter, in its tenant's part of the caches."""
        salt = job.requests[0].cache_salt
        if self.tenant is not None:
            salt = f"{self.tenant}:{salt or ''}"
        return with_adapter(_salted(job, salt) if salt else job, self.adapter)

    def check_health(self, *, needs_weights: bool = False) -> None:
        try:
            self.llm.core.dispatcher.check_health()
            if needs_weights:
                self.llm.core.dispatcher.control.check()
        except EngineError as error:
            raise HttpError(503, str(error)) from None

    def prepare(self, order: Order) -> list[ProcessedRequest]:
        """A job for each prompt. Nothing starts here, so one bad prompt starts none."""
        self.check_health(needs_weights=True)
        try:
            jobs = self._jobs(order)
        except RequestError as error:
            if (name := order.field_names.get(error.param or "")) is not None:
                error.args = (str(error).replace(f"{error.param} must", f"{name} must"),)
                error.param = name
            raise
        if self.args.enable_log_requests:
            params = jobs[0].params
            logger.info(
                "Request %r: prompt_tokens=%d choices=%d max_tokens=%d temperature=%g",
                order.id,
                sum(len(job.prompt_token_ids) for job in jobs),
                len(jobs) * params.n,
                jobs[0].requests[0].max_tokens,
                params.temperature,
            )
        return jobs

    def _jobs(self, order: Order) -> list[ProcessedRequest]:
        core = self.llm.core
        sampling = {**core.default_sampling, **order.sampling}
        params = SamplingParams(**sampling, output_kind=RequestOutputKind.DELTA)
        culprit = "n" if params.n > 1 else "prompt"
        sequences = params.n * len(order.prompts)
        steering = sequences * footprint.of_steering(params)
        self.place.take(sequences=sequences, size=steering, param=culprit)
        jobs = []
        for prompt in order.prompts:
            if not prompt:  # even where the tokenizer would add a start token
                raise RequestError("The prompt is empty.", "prompt")
            key = "prompt" if isinstance(prompt, str) else "prompt_token_ids"
            fields = prompt if isinstance(prompt, Mapping) else {key: prompt}
            salted: Any = {**fields, "cache_salt": order.cache_salt}
            job = core.prepare(
                salted,
                params,
                priority=order.priority,
                add_special_tokens=order.add_special_tokens,
                score_only=order.score_only,
                clamp_any_max_tokens=order.clamp_max_tokens,
                form=order.form,
            )
            jobs.append(self.own(job))
            size = params.n * footprint.of_prompt(job) + footprint.of_media(job)
            self.place.take(size=size, param=culprit)
        return jobs


def _salted(job: ProcessedRequest, salt: str) -> ProcessedRequest:
    """The prefix cache goes by the salt, and the vision tower's cache by the keys of the tiles."""
    tiles: Sequence[Any] = job.requests[0].media
    media = [replace(each, key=blake2b(each.key + salt.encode()).digest()) for each in tiles]
    requests = [replace(each, cache_salt=salt, media=media) for each in job.requests]
    return replace(job, requests=requests)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(quoted, names[:20])) + ", or another of /v1/models" * (len(names) > 20)
