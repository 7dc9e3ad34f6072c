"""A request as every front end states it, and as it is once it has been tokenised and checked."""

from __future__ import annotations

import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from hashlib import blake2b
from typing import TYPE_CHECKING, Any, NamedTuple

from stoker.engine.messages import Request
from stoker.errors import RequestError
from stoker.llm.prompts import Offsets, Prompt, TokensPrompt
from stoker.lora.request import LoRARequest
from stoker.records import Frozen, Record
from stoker.sampling_params import SamplingParams
from stoker.text.parsers.parser import ParserConfig, Phase
from stoker.text.parsers.tools import ToolChoice

if TYPE_CHECKING:
    from stoker.loader.routing import RoutingLayout
    from stoker.multimodal.parts import Owner


class ChatPrompt(Record, kw_only=True):
    """A prompt that is given as messages, with what the chat template needs to render them."""

    messages: Sequence[Mapping[str, Any]]  # as in OpenAI's chat completions
    tools: Sequence[Mapping[str, Any]] | None = None  # as the template shows them
    tool_use: ToolChoice | None = None  # what may be called; without it, the reply is left unparsed
    chat_template: str | None = None  # text, or the name of one of the model's; never a path
    chat_template_kwargs: Mapping[str, Any] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    mm_processor_kwargs: Mapping[str, Any] | None = None
    owner: Owner | None = None  # of the uuids of its media; without one, nothing is kept by them
    rendered: TokensPrompt | None = None  # in place of the template's text; the messages add media
    phase: Phase | None = None  # in which that leaves the reply, if its end does not say


class GenerationRequest(Record):
    """What a caller asks for, in no dialect: `params.n` completions of one prompt or chat."""

    prompt: Prompt | ChatPrompt
    params: SamplingParams
    add_special_tokens: bool = True
    priority: int = 0
    cache_salt: str | None = None  # in place of the prompt's own
    length_penalty: float | None = None  # with one, the samples are a beam search's best outputs
    score_only: bool = False  # generate nothing, whatever `params.max_tokens` says
    # `max_tokens` is clamped to the room that the prompt leaves. Without this, one that is above
    # the whole context is refused.
    clamp_max_tokens: bool = False
    with_masks: bool = False  # its reply has a place for those of `--return-sampling-mask`
    truncation_side: str | None = None  # which `params.truncate_prompt_tokens` cuts
    with_offsets: bool = False  # fill in `PreparedRequest.offsets`, where they can be known


class Masking(NamedTuple):
    """Of a request with sampling masks, whose `Sampling.logprobs` are more than it shows."""

    num_logprobs: int | None
    vocab_size: int


class PreparedRequest(Frozen):
    """The engine's requests for one prompt, with what turns their tokens to text. It runs once."""

    prompt: str | None
    prompt_token_ids: list[int]
    params: SamplingParams  # a private copy
    requests: list[Request]  # one for each of the n samples, with consecutive ids
    arrival_time: float
    parser_config: ParserConfig | None = None  # with one, the text is marked for a `ReplyParser`
    lora_request: LoRARequest | None = None
    shown: Sequence[int] | None = None  # if it was truncated, the places of the tokens of `prompt`
    routing: RoutingLayout | None = None
    offsets: Offsets | None = None  # in the prompt's text as it was before any truncation
    masking: Masking | None = None

    def isolated(self, tenant: int | None) -> PreparedRequest:
        """A copy that shares cached pages and images only within its tenant and its salt."""
        salt = self.requests[0].cache_salt
        if tenant is not None:
            salt = f"{tenant}:{salt or ''}"
        if not salt:
            return self
        # The prefix cache goes by the salt, and the encoder's cache by the keys of the items.
        items: Sequence[Any] = self.requests[0].media
        media = [replace(each, key=blake2b(each.key + salt.encode()).digest()) for each in items]
        requests = [replace(each, cache_salt=salt, media=media) for each in self.requests]
        return replace(self, requests=requests)

    def without_experts(self) -> PreparedRequest:
        """A copy for a reply that has no routed experts, whose prompt may come from the cache."""
        if getattr(self.params, name := "routed_experts_prompt_start"):
            raise RequestError(f"This route returns no routed experts; leave out {name}.", name)
        requests = [replace(each, routes_from=None) for each in self.requests]
        return replace(self, requests=requests, routing=None)

    def seeded(self, seeds: random.Random) -> PreparedRequest:
        """A copy whose samples take their seeds from `seeds`, unless the caller gave one."""
        if self.params.seed is not None or not self.params.temperature:
            return self
        requests = [
            replace(each, sampling=replace(each.sampling, seed=seeds.getrandbits(64)))
            for each in self.requests
        ]
        return replace(self, requests=requests)
