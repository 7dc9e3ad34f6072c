"""A running model: the one interface under `LLM`, `AsyncLLM`, the server and the commands."""

from __future__ import annotations

import logging
import math
import weakref
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from stoker.config.engine import EngineArgs
from stoker.engine.messages import EngineStats as EngineStats
from stoker.engine.replicas import EngineHandle
from stoker.errors import MediaRefused, RequestError
from stoker.llm.deltas import Delta, DeltaReader
from stoker.llm.engine_client import EngineClient
from stoker.llm.grammars import named_reasoning_parser
from stoker.llm.input_processor import InputProcessor
from stoker.llm.lora import Adapters
from stoker.llm.request import ChatPrompt, GenerationRequest, PreparedRequest
from stoker.llm.request_state import RequestState
from stoker.loader.checked_plan import Contents, Plan
from stoker.loader.devices import wants_gpu
from stoker.loader.start import LoadedModel, plan_model, preflight, start_model
from stoker.records import Record
from stoker.text.chat.formats import ModelFormats
from stoker.text.templates.rendering import warn_if_broken

if TYPE_CHECKING:
    from stoker.llm.model_config import ModelConfig
    from stoker.llm.multimodal import MediaPrompts
    from stoker.llm.pooling.batch import PoolingBatch, PoolingState
    from stoker.llm.pooling.pooler import Pooler

_GGUF_IS_TEXT_ONLY = (
    " This GGUF file is served without its vision tower: give Qwen's to --mmproj, or serve another "
    "family's safetensors."
)


class ModelCard(Record, kw_only=True):
    """What a plan tells of a model, before it is loaded."""

    args: EngineArgs
    generates: bool  # or else it pools: it embeds, classifies or scores
    embeds: bool  # one vector for a text
    takes_media: bool
    max_model_len: int
    max_running: int  # sequences, in all replicas
    contents: Contents
    is_gguf: bool

    @staticmethod
    def of(plan: Plan) -> ModelCard:
        return ModelCard(
            args=plan.args,
            generates=plan.task is None,
            embeds=plan.task is not None and plan.task.name == "embed",
            takes_media=plan.vision is not None,
            max_model_len=plan.limits.max_context,
            max_running=plan.limits.max_sequences * plan.args.data_parallel_size,
            contents=plan.contents,
            is_gguf=plan.is_gguf,
        )

    @property
    def media_notice(self) -> str:
        """Follows the refusal of a picture, where the model's family may take them."""
        return _GGUF_IS_TEXT_ONLY if self.is_gguf else ""


class ModelInfo(ModelCard, kw_only=True):
    """What the start has settled about a model, beyond its card."""

    default_sampling: Mapping[str, Any]  # fields of `SamplingParams`, from its generation config
    vocab_size: int
    num_replicas: int
    # Of each replica:
    max_num_seqs: int
    max_num_batched_tokens: int
    max_loras: int
    num_pages: int
    num_slots: int  # of recurrent state


class Model:
    """A loaded model and its engine. A request is first prepared, and then streamed.

    Creating one starts the engine; closing it, or dropping the last reference, stops it. Its
    methods may be called on any thread, and on any event loop.
    """

    def __init__(
        self,
        args: EngineArgs,
        *,
        is_offline: bool = False,
        is_served: bool = False,  # an event loop will keep this process busy
        has_weights: bool = True,  # without, it has no replica, and only prepares requests
    ) -> None:
        loaded = _start(args, is_offline, is_served) if has_weights else _start_weightless(args)
        self.plan = plan = loaded.plan
        self.tokenizer = tokenizer = loaded.tokenizer
        # The engine's thread refers to this client, which must never refer back to the model.
        self.client = EngineClient(loaded.replicas, plan, args, tokenizer)
        self.close = weakref.finalize(self, self.client.close)
        self.control = self.client.control
        self.adapters = Adapters(plan.lora, args.max_cpu_loras)
        self._formats = formats = ModelFormats(
            tokenizer,
            args.tool_call_parser,
            named_reasoning_parser(args),
            template_is_given=args.chat_template is not None,
            variables=args.default_chat_template_kwargs,
        )
        media = _media_prompts(args, loaded)
        self._inputs = InputProcessor(
            args, plan, tokenizer, loaded.defaults, formats, media, loaded.share
        )
        self._pooler: Pooler | None = None
        if plan.task:
            from stoker.llm.pooling import pooler

            context = plan.limits.max_context
            self._pooler = pooler.Pooler(
                plan.task, context, tokenizer, formats, self._inputs, media
            )
        self.info = ModelInfo(
            **vars(ModelCard.of(plan)),
            default_sampling=loaded.defaults.sampling,
            vocab_size=plan.vocab_size,
            num_replicas=len(loaded.replicas),
            max_num_seqs=plan.limits.max_sequences,
            max_num_batched_tokens=plan.limits.max_tokens,
            max_loras=plan.limits.max_adapters,
            num_pages=plan.cache.num_pages,
            num_slots=plan.cache.num_slots,
        )
        plan.pin_commits()

    @staticmethod
    def problems(args: EngineArgs) -> Sequence[str]:
        """All that would stop a start with these arguments. No weight is read."""
        return preflight(args).problems

    def prepare(self, request: GenerationRequest) -> PreparedRequest:
        """Render, tokenise and check a request, without starting it. Raises `RequestError`.

        It may fetch images or compile a grammar, so see `thread_pools.py` for where to call it.
        """
        if self._pooler:
            self._pooler.refuse_to_generate()
        try:
            return self._inputs.prepare(request)
        except MediaRefused as error:
            raise RequestError(f"{error}{self.info.media_notice}", error.param) from None

    def on_replica(self, prepared: PreparedRequest, rank: Any) -> PreparedRequest:
        """The request, bound to the replica of that number if one is given."""
        if rank is None:
            return prepared
        count = self.info.num_replicas
        if rank not in range(count):
            message = f"There is no data-parallel rank {rank!r:.40}: give 0 to {count - 1}."
            raise RequestError(message, "data_parallel_rank")
        replica = range(count).index(rank)
        return replace(prepared, requests=[replace(x, replica=replica) for x in prepared.requests])

    def stream(
        self, prepared: PreparedRequest, request_id: str, *, by_token: bool = True
    ) -> AsyncGenerator[list[Delta], None]:
        """Run a request, and yield the deltas that are ready. Closing the stream aborts it.

        A reader that falls behind finds several tokens at once: as a delta each if `by_token`,
        or else as one for each sample. Raises `RequestError` or `EngineError`.
        """
        from stoker.llm.streaming import stream  # `LLM` does without asyncio

        return stream(self.client, prepared, request_id, DeltaReader(prepared, by_token).take)

    def tokenize(
        self, prompt: str | ChatPrompt, *, add_special_tokens: bool, max_bytes: float = math.inf
    ) -> list[int]:
        """The token ids of a prompt, whether or not they fit the context."""
        if self._pooler and isinstance(prompt, ChatPrompt):
            self._pooler.refuse_to_generate()
        return self._inputs.tokenize(prompt, add_special_tokens, max_bytes)

    @property
    def pooler(self) -> Pooler:
        """What prepares the inputs of `pool`. Raises `RequestError` if the model generates."""
        if self._pooler is None:
            raise RequestError(
                "This model generates text, and gives no embeddings or scores: start one that "
                "does, or this one with --runner pooling.",
                "model",
            )
        return self._pooler

    async def pool(self, batch: PoolingBatch, request_id: str) -> list[PoolingState]:
        """Run all of a batch's inputs to their end."""
        from stoker.llm.streaming import pool

        return await pool(self.client, batch, request_id)

    @cached_property
    def config(self) -> ModelConfig:
        from stoker.llm.model_config import ModelConfig

        return ModelConfig.of(self.plan)

    @property
    def can_think(self) -> bool:
        """Whether its replies may have reasoning. The first answer takes a look at the template."""
        return self._formats.reasoning is not None

    @property
    def stats(self) -> EngineStats:
        return self.client.replicas.stats

    @property
    def engines(self) -> Sequence[EngineHandle]:
        """One for each replica that has not failed, for whoever watches them."""
        return self.client.replicas.working

    @property
    def summary(self) -> Mapping[str, str]:
        """The lines that describe the start, by their labels."""
        return self.plan.summary

    def check_health(self) -> None:
        """Raises `EngineError` if the engine has failed or was shut down."""
        self.client.check_health()

    def report_failures(self, states: Sequence[RequestState]) -> None:
        """Warns of requests that have failed alone. Raises `EngineError` if the engine has."""
        if failed := [each for each in states if each.error is not None]:
            self.check_health()
            logging.getLogger("stoker").warning(
                "%d of %d requests failed, and have the finish reason 'error'. The first: %s",
                len(failed),
                len(states),
                failed[0].error,
            )

    def reset_prefix_cache(self) -> None:
        self.client.replicas.reset_prefix_cache()

    def read_chat_template(self) -> None:
        """Do what the first chat would have to, and log what is wrong with the template."""
        warn_if_broken(self.tokenizer.chat_template)
        self._formats.detect()


def plan_only(args: EngineArgs) -> Plan:
    """The plan of a served model. Raises `StartError`."""
    if not _has_engine_process(args, is_served=True):
        return plan_model(args)
    from stoker.loader.engines import plan_engines

    return plan_engines(args)


def _has_engine_process(args: EngineArgs, is_served: bool) -> bool:
    """A step on the CPU is one native call, but one on a GPU needs the GIL again and again."""
    return is_served and wants_gpu(args) if args.engine_process is None else args.engine_process


def _start(args: EngineArgs, is_offline: bool, is_served: bool) -> LoadedModel:
    if not _has_engine_process(args, is_served):
        return start_model(args, is_offline=is_offline)
    from stoker.loader.engines import start_engines

    return start_engines(args, is_offline=is_offline)


def _start_weightless(args: EngineArgs) -> LoadedModel:
    from stoker.loader.weightless import start_weightless

    return start_weightless(args)


def _media_prompts(args: EngineArgs, loaded: LoadedModel) -> MediaPrompts | None:
    if (vision := loaded.plan.vision) is None:
        return None
    from stoker.llm.multimodal import MediaPrompts

    return MediaPrompts(args, vision, loaded.tokenizer, loaded.plan.limits)
