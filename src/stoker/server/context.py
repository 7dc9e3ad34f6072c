"""One HTTP request's view of the server, and its way into the model."""

from __future__ import annotations

import logging
import random
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from starlette.datastructures import Headers

from stoker.config.server import ServiceArgs
from stoker.errors import RequestError
from stoker.llm.lora import with_adapter
from stoker.llm.metering import metering_tiles
from stoker.llm.model import Model
from stoker.llm.request import ChatPrompt, GenerationRequest, PreparedRequest
from stoker.records import Record
from stoker.sampling_params import SamplingParams, invalid
from stoker.server import footprint
from stoker.server.admission import AdmissionSlot
from stoker.server.served import ServedModel
from stoker.server.service import Service
from stoker.server.store import Store

if TYPE_CHECKING:
    from stoker.llm.lora import LoraAdapter

logger = logging.getLogger("stoker")


class RequestContext(Record, kw_only=True):
    """What a route gets beside the body: who asks, which model answers, and the request's slot."""

    service: Service
    served: ServedModel
    adapter: LoraAdapter | None
    slot: AdmissionSlot
    headers: Headers
    tenant: int | None  # a hash of its API key; tenants share no cache and no stored response
    seed: bytes | None  # for samples that are given none, in place of the engine's
    # By `time.monotonic()`: when its body had come, and when its model was ready for it.
    arrived_at: float = 0.0
    loaded_at: float = 0.0

    @property
    def model(self) -> Model:
        return self.served.model

    @property
    def model_name(self) -> str:
        """As a reply gives it."""
        return self.adapter.request.lora_name if self.adapter else self.served.names[0]

    @property
    def args(self) -> ServiceArgs:
        return self.service.args

    @property
    def is_batch_line(self) -> bool:
        """Only `run-batch` gives a seed. Its answers must not depend on which other lines run."""
        return self.seed is not None

    @property
    def responses(self) -> Store:
        return self.service.responses.of(self.tenant)

    def sampling_params(self, fields: Mapping[str, Any]) -> SamplingParams:
        """From a request's fields. The model's generation config fills in the rest."""
        return SamplingParams(**{**self.model.info.default_sampling, **fields})

    def prepare(
        self, request_id: str, requests: Sequence[GenerationRequest], *, with_experts: bool = False
    ) -> list[PreparedRequest]:
        """Prepare requests that differ only in their prompts, and count them against the slot.

        Nothing starts here, so one bad prompt starts none.
        """
        self.served.check_health(needs_weights=True)
        params = requests[0].params
        sequences, culprit = params.n * len(requests), "n" if params.n > 1 else "prompt"
        steering = sequences * footprint.of_steering(params)
        self.slot.take(sequences=sequences, size=steering, param=culprit)
        seeds = None if self.seed is None else random.Random(self.seed)
        prompts = []
        for request in requests:
            if not request.prompt:  # even where the tokenizer would add a start token
                raise RequestError("The prompt is empty.", "prompt")
            with metering_tiles(self.take_tile):
                prepared = self.scoped(self.model.prepare(self._prioritised(request)))
            if prepared.routing and not with_experts:
                prepared = prepared.without_experts()
            self.slot.take(size=params.n * footprint.of_prompt(prepared), param=culprit)
            prompts.append(prepared.seeded(seeds) if seeds else prepared)
        if self.args.enable_log_requests:
            logger.info(
                "Request %r: prompt_tokens=%d choices=%d max_tokens=%d temperature=%g",
                request_id,
                sum(len(each.prompt_token_ids) for each in prompts),
                sequences,
                prompts[0].requests[0].max_tokens,
                params.temperature,
            )
        return prompts

    def tokenize(
        self, prompt: str | ChatPrompt, *, add_special_tokens: bool, max_bytes: int
    ) -> list[int]:
        """As the model's. Any pictures count against the slot, as a later prompt may share them."""
        with metering_tiles(self.take_tile):
            return self.model.tokenize(
                prompt, add_special_tokens=add_special_tokens, max_bytes=max_bytes
            )

    def scoped(self, prepared: PreparedRequest) -> PreparedRequest:
        """The request with this caller's adapter and replica, in its tenant's part of caches."""
        if rank := self.headers.get("x-data-parallel-rank"):
            is_number = rank.isdecimal() and len(rank) < 10
            prepared = self.model.on_replica(prepared, int(rank) if is_number else rank)
        return with_adapter(prepared.isolated(self.tenant), self.adapter)

    def _prioritised(self, request: GenerationRequest) -> GenerationRequest:
        """A router's header has the last word, so that it need not rewrite the body."""
        if (given := self.headers.get("x-vllm-priority")) is None:
            return request
        if not (re.fullmatch("[-+]?[0-9]{1,10}", given) and -(2**31) <= int(given) < 2**31):
            raise invalid("X-Vllm-Priority", "an integer of 32 bits", given)
        return replace(request, priority=int(given))

    def take_tile(self, num_tokens: int) -> None:
        self.slot.take(size=footprint.of_tile(num_tokens), param="prompt")


@contextmanager
def fields_named(names: Mapping[str, str]) -> Iterator[None]:
    """An error within the block names its field as a dialect does. `names` maps ours to theirs."""
    try:
        yield
    except RequestError as error:
        if (name := names.get(error.param or "")) is not None:
            error.args = (str(error).replace(f"{error.param} must", f"{name} must"),)
            error.param = name
        raise
