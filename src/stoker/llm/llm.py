"""Generation, embeddings and scores for scripts and notebooks."""

from __future__ import annotations

import itertools
import logging
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from numbers import Integral
from os import PathLike
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from stoker.config.engine import EngineArgs
from stoker.engine.core import PauseMode
from stoker.errors import RequestError, StartError
from stoker.llm.control.state import Weights
from stoker.llm.lora import SomeRequests
from stoker.llm.model import Model
from stoker.llm.pooling.batch import Output, PoolingBatch, PoolingState
from stoker.llm.progress import Progress
from stoker.llm.prompts import Prompt, at_index
from stoker.llm.request import ChatPrompt, PreparedRequest
from stoker.llm.request_state import RequestState
from stoker.llm.tokenization import Tokenization
from stoker.outputs import (
    BeamSearchOutput,
    BeamSearchSequence,
    ClassificationOutput,
    ClassificationRequestOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from stoker.pooling_params import PoolingParams
from stoker.records import Frozen
from stoker.sampling_params import (
    BeamSearchParams,
    RequestOutputKind,
    SamplingParams,
    beam_sampling,
    checked_integer,
    invalid,
)
from stoker.text.public_tokenizer import PublicTokenizer
from stoker.text.tokenizer import is_conversation_list

if TYPE_CHECKING:
    from stoker.llm.llm_engine import LLMEngine
    from stoker.llm.metrics import Metric
    from stoker.llm.model_config import ModelConfig

Conversation = Sequence[Mapping[str, Any]]
SomePoolingParams = PoolingParams | Sequence[PoolingParams] | None
_HAS_PARTS = {"auto": None, "string": False, "openai": True}  # by a message's content format
_NO_ID = ""  # to abort by: a blocking call is ended by an interrupt
_Running = TypeVar("_Running", bound=RequestState)
_Typed = TypeVar("_Typed", bound=PoolingRequestOutput[Any])


class ChatTemplateConfig(Frozen):
    """Keywords of `LLM` for its chats, as one. They win over those that are given apart."""

    chat_template: str | PathLike[str] | None = None
    chat_template_content_format: str = "auto"
    default_chat_template_kwargs: Mapping[str, Any] | None = None


class LLM:
    """A model in this process. It takes the engine's flags as keywords, and suits any thread."""

    _enqueued: dict[str, PreparedRequest]  # by request id
    _lock: threading.Lock  # for those, and for the counts of tokens
    _template: str | None  # that was assigned

    def __init__(
        self,
        model: str | PathLike[str],
        *,
        chat_template_config: ChatTemplateConfig | None = None,
        **engine_args: Any,
    ) -> None:
        if not isinstance(chat_template_config, ChatTemplateConfig | None):
            raise StartError("chat_template_config must be a ChatTemplateConfig.")
        if chat_template_config:
            _check_content_format(chat_template_config.chat_template_content_format)
            for name in ("chat_template", "default_chat_template_kwargs"):
                if (value := getattr(chat_template_config, name)) is not None:
                    engine_args[name] = value
        self._start(EngineArgs(model, **engine_args))

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> LLM:
        llm = cls.__new__(cls)
        llm._start(engine_args)
        return llm

    def __repr__(self) -> str:
        return f"LLM(model={self._model.info.args.model!r})"

    @property
    def model_config(self) -> ModelConfig:
        return self._model.config

    @property
    def chat_template(self) -> str | None:
        """The text of the template that was given at the start or assigned since, if any."""
        is_given = self._model.info.args.chat_template is not None
        return self._template or (str(self._model.tokenizer.chat_template) if is_given else None)

    @chat_template.setter
    def chat_template(self, template: str | None) -> None:
        self._template = template

    @cached_property
    def llm_engine(self) -> LLMEngine:
        from stoker.llm.llm_engine import LLMEngine

        return LLMEngine(self._model)

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: SomeRequests = None,
        priority: int | Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Complete one prompt or several. The results are a list, in the prompts' order."""
        inputs = [_with_media_options(x, mm_processor_kwargs) for x in _prompt_list(prompts)]
        prepared = self._prepare(inputs, sampling_params, priority, tokenization_kwargs)
        return self._run(prepared, lora_request, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: SomeRequests = None,
        priority: int | Sequence[int] | None = None,
        *,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation or several. The results are a list, in their order."""
        chats = self._chats(
            messages,
            chat_template,
            chat_template_content_format,
            tools=tools,
            chat_template_kwargs=chat_template_kwargs,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            mm_processor_kwargs=mm_processor_kwargs,
        )
        prepared = self._prepare(chats, sampling_params, priority, tokenization_kwargs)
        return self._run(prepared, lora_request, use_tqdm)

    def enqueue(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        lora_request: SomeRequests = None,
        priority: int | Sequence[int] | None = None,
        use_tqdm: bool | Callable[..., Any] = True,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[str]:
        """Check prompts, and keep them for `wait_for_completion`. Returns their request ids."""
        inputs = [_with_media_options(x, mm_processor_kwargs) for x in _prompt_list(prompts)]
        prepared = self._prepare(inputs, sampling_params, priority, tokenization_kwargs)
        named = self._named(prepared, lora_request)
        with self._lock:
            self._enqueued |= named
        return list(named)

    def enqueue_chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: SomeRequests = None,
        priority: int | Sequence[int] | None = None,
        *,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> list[str]:
        """As `enqueue`, for conversations. The options are those of `chat`."""
        chats: list[Any] = self._chats(messages, **options)
        return self.enqueue(
            chats, sampling_params, lora_request, priority, use_tqdm, tokenization_kwargs
        )

    def wait_for_completion(
        self, output_type: object = None, *, use_tqdm: bool | Callable[..., Any] = True
    ) -> list[RequestOutput]:
        """Run all that is enqueued, as one batch. The results are in its order."""
        self._model.control.check(blocks=True)  # so that a sleeping engine loses none
        with self._lock:
            named, self._enqueued = self._enqueued, {}
        return self._outputs(named, use_tqdm)

    def beam_search(
        self,
        prompts: Prompt | Iterable[Prompt],
        params: BeamSearchParams,
        lora_request: SomeRequests = None,
        use_tqdm: bool | Callable[..., Any] = False,
        concurrency_limit: int | None = None,
        priority: int | Sequence[int] | None = None,
    ) -> list[BeamSearchOutput]:
        """The likeliest continuations of each prompt. At most so many are searched at once."""
        if not isinstance(params, BeamSearchParams):
            raise invalid("params", "a BeamSearchParams", params)
        inputs, penalty = _prompt_list(prompts), params.length_penalty
        prepared = self._prepare(inputs, beam_sampling(params), priority, None, penalty)
        size = len(inputs) or 1
        if concurrency_limit is not None:
            size = checked_integer("concurrency_limit", concurrency_limit, 1)
        adapters = _one_each("lora_request", lora_request, len(inputs))
        parts = (slice(start, start + size) for start in range(0, len(inputs), size))
        results = (x for at in parts for x in self._run(prepared[at], adapters[at], use_tqdm))
        return [self._beams(each, params.skip_special_tokens) for each in results]

    def embed(
        self,
        prompts: Prompt | Iterable[Prompt],
        *,
        pooling_params: SomePoolingParams = None,
        **options: Any,
    ) -> list[EmbeddingRequestOutput] | list[Output]:
        """A vector for each prompt, in their order. The options are those of `encode`.

        A model that embeds each token gives what `encode` does.
        """
        if self._model.pooler.task.name == "token_embed":
            return self.encode(prompts, pooling_params, **options)
        results = self.encode(prompts, pooling_params, pooling_task="embed", **options)
        return [_as(EmbeddingRequestOutput, EmbeddingOutput(_values(x)), x) for x in results]

    def classify(
        self,
        prompts: Prompt | Iterable[Prompt],
        *,
        pooling_params: SomePoolingParams = None,
        **options: Any,
    ) -> list[ClassificationRequestOutput]:
        """Each label's probability for each prompt. The options are those of `encode`."""
        results = self.encode(prompts, pooling_params, pooling_task="classify", **options)
        return [
            _as(ClassificationRequestOutput, ClassificationOutput(_values(x)), x) for x in results
        ]

    def score(
        self,
        data_1: Prompt | Iterable[Prompt],
        data_2: Prompt | Iterable[Prompt],
        *,
        pooling_params: PoolingParams | None = None,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: SomeRequests = None,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
    ) -> list[ScoringRequestOutput]:
        """One query against each document, or two lists pair by pair."""
        tokenization = Tokenization.of(tokenization_kwargs, truncate_prompt_tokens)
        pooler, has_parts = self._model.pooler, _has_parts(chat_template_content_format)
        if chat_template is not None or has_parts is not None:
            pooler = pooler.with_template(chat_template, has_parts)
        batch = pooler.score(
            _prompt_list(data_1),
            _prompt_list(data_2),
            tokenization.pooling_params(pooling_params),
            names=("data_1", "data_2"),
            options=tokenization.text_options(),
        )
        results = self._pool(batch, lora_request, use_tqdm)
        return [_as(ScoringRequestOutput, ScoringOutput(*_values(x)), x) for x in results]

    def encode(
        self,
        prompts: Prompt | Iterable[Prompt],
        pooling_params: SomePoolingParams = None,
        *,
        pooling_task: str | None = None,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: SomeRequests = None,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[Output]:
        """The model's result as a numpy array: a vector, or a row for each token."""
        inputs = _prompt_list(prompts)
        tokenization = Tokenization.of(tokenization_kwargs, truncate_prompt_tokens)
        given = _one_each("pooling_params", pooling_params, len(inputs))
        params = [tokenization.pooling_params(each) for each in given]
        options = tokenization.text_options()
        batch = self._model.pooler.pool(pooling_task, inputs, params, options=options)
        return self._pool(batch, lora_request, use_tqdm)

    def get_tokenizer(self) -> PublicTokenizer:
        return PublicTokenizer(self._model.tokenizer)

    def get_default_sampling_params(self) -> SamplingParams:
        """What a call without `sampling_params` uses: the model's generation config."""
        return SamplingParams(**self._model.info.default_sampling)

    def get_metrics(self) -> list[Metric]:
        """The engine's gauges and totals, and the tokens of the calls that have returned."""
        from stoker.llm.metrics import snapshot

        return list(snapshot(self._model.info.args.model, self._model.stats, self._tokens))

    def sleep(self, level: int = 1, mode: PauseMode = "abort") -> None:
        """Stop (level 0), also give back the memory (1), and also drop the weights (2)."""
        self._model.control.sleep(level, mode)

    def wake_up(self, tags: Collection[str] | None = None) -> None:
        """Wake "weights", "kv_cache" or both. Requests run again once both are awake."""
        self._model.control.wake(tags)

    def is_sleeping(self) -> bool:
        return bool(self._model.control.asleep)

    def pause_generation(self, *, mode: PauseMode = "abort", clear_cache: bool = True) -> None:
        """Running requests end now ("abort"), finish first ("wait") or stand still ("keep")."""
        self._model.control.pause(mode, clear_cache)

    def resume_generation(self) -> None:
        self._model.control.resume()

    def is_paused(self) -> bool:
        return self._model.control.is_paused

    def update_weights(
        self,
        weights: Weights,
        *,
        version: str | int | None = None,
        mode: Literal["wait", "abort"] = "wait",
    ) -> str:
        """Replace all the weights, from (name, tensor) pairs or a folder. Returns the version."""
        return self._model.control.update(weights, version, mode)

    def get_weight_version(self) -> str:
        return self._model.control.version

    def reset_prefix_cache(self) -> bool:
        self._model.reset_prefix_cache()
        return True

    def _start(self, args: EngineArgs) -> None:
        self._model = Model(args, is_offline=True)
        self._request_numbers = itertools.count()
        self._tokens = {"prompt_tokens": 0, "generation_tokens": 0}
        self._enqueued, self._lock, self._template = {}, threading.Lock(), None

    def _chats(
        self,
        messages: Any,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        **options: Any,  # of `ChatPrompt`
    ) -> list[ChatPrompt]:
        _check_content_format(chat_template_content_format)
        template = self._template if chat_template is None else chat_template
        conversations = messages if is_conversation_list(messages) else [messages]
        return [ChatPrompt(messages=x, chat_template=template, **options) for x in conversations]

    def _prepare(
        self,
        inputs: Sequence[Prompt | ChatPrompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None,
        priority: int | Sequence[int] | None,
        tokenization_kwargs: Mapping[str, Any] | None,
        length_penalty: float | None = None,  # with one, the samples are beams
    ) -> list[PreparedRequest]:
        tokenization = Tokenization.of(tokenization_kwargs)
        if sampling_params is None:
            sampling_params = self.get_default_sampling_params()
        all_params = _one_each("sampling_params", sampling_params, len(inputs))
        priorities = _one_each("priority", 0 if priority is None else priority, len(inputs))
        prompts = []
        for index, given in enumerate(inputs):
            request = tokenization.request(given, all_params[index], priorities[index])
            with at_index(index, len(inputs)):
                prepared = self._model.prepare(replace(request, length_penalty=length_penalty))
            prepared.params.output_kind = RequestOutputKind.FINAL_ONLY
            prompts.append(prepared)
        return prompts

    def _beams(self, result: RequestOutput, skip_special_tokens: bool) -> BeamSearchOutput:
        sequences = []
        for beam in result.outputs:
            tokens = [*result.prompt_token_ids, *beam.token_ids]
            sequence = BeamSearchSequence(
                tokens,
                self._model.tokenizer.decode(tokens, skip_special_tokens),
                beam.logprobs or [],
                beam.cumulative_logprob or 0.0,
                beam.finish_reason,
                beam.stop_reason,
            )
            sequences.append(sequence)
        return BeamSearchOutput(sequences)

    def _named(
        self, prompts: list[PreparedRequest], lora_request: SomeRequests
    ) -> dict[str, PreparedRequest]:
        """The prompts with their adapters, by new request ids."""
        attached = self._model.adapters.attach(prompts, lora_request)
        return {str(next(self._request_numbers)): each for each in attached}

    def _wait_for(
        self,
        kind: type[_Running],
        prompts: Mapping[str, PreparedRequest],
        use_tqdm: bool | Callable[..., Any],
    ) -> list[_Running]:
        client = self._model.client
        deliveries: SimpleQueue[Callable[[], None]] = SimpleQueue()
        progress = Progress(len(prompts), use_tqdm)
        states = [kind(x, name, self._model.tokenizer, progress.add) for name, x in prompts.items()]
        with closing(progress), client.running(states, _NO_ID, deliveries.put, blocks=True):
            while not progress.is_complete:
                deliveries.get()()
        if any(each.error is not None for each in states):
            client.check_health()
        with self._lock:
            self._tokens["prompt_tokens"] += sum(len(x.prompt_token_ids) for x in prompts.values())
            self._tokens["generation_tokens"] += sum(x.num_output_tokens for x in states)
        return states

    def _pool(
        self, batch: PoolingBatch, lora_request: SomeRequests, use_tqdm: bool | Callable[..., Any]
    ) -> list[Output]:
        if isinstance(lora_request, Sequence) and len(lora_request) == len(batch.readouts):
            given = zip(lora_request, batch.readouts, strict=True)
            lora_request = [each for each, readout in given for _ in range(readout.num_inputs)]
        prompts = self._named(batch.inputs, lora_request)
        return batch.outputs(self._wait_for(PoolingState, prompts, use_tqdm))

    def _run(
        self,
        prompts: list[PreparedRequest],
        lora_request: SomeRequests,
        use_tqdm: bool | Callable[..., Any],
    ) -> list[RequestOutput]:
        return self._outputs(self._named(prompts, lora_request), use_tqdm)

    def _outputs(
        self, prompts: Mapping[str, PreparedRequest], use_tqdm: bool | Callable[..., Any]
    ) -> list[RequestOutput]:
        states = self._wait_for(RequestState, prompts, use_tqdm)
        self._model.report_failures(states)
        return [each.take() for each in states]


def _values(output: Output) -> list[float]:
    values: list[float] = output.outputs.data.tolist()
    return values


def _as(kind: type[_Typed], result: object, plain: Output) -> _Typed:
    fields: dict[str, Any] = vars(plain) | {"outputs": result}
    return kind(**fields)


def _prompt_list(prompts: Any) -> list[Any]:
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    items = prompts.tolist() if hasattr(prompts, "tolist") else list(prompts)
    return [items] if items and isinstance(items[0], Integral) else items


def _with_media_options(prompt: Any, options: Mapping[str, Any] | None) -> Any:
    """The prompt with a call's `mm_processor_kwargs`, over which its own win."""
    if not isinstance(options, Mapping | None):
        raise invalid("mm_processor_kwargs", "a dict", options)
    if not (options and isinstance(prompt, Mapping)):
        return prompt
    own = prompt.get("mm_processor_kwargs") or {}
    return {**prompt, "mm_processor_kwargs": {**options, **own}}


def _has_parts(content_format: str) -> bool | None:
    if content_format not in list(_HAS_PARTS):
        raise invalid("chat_template_content_format", " or ".join(_HAS_PARTS), content_format)
    return _HAS_PARTS[content_format]


def _check_content_format(content_format: str) -> None:
    if _has_parts(content_format) is not None:
        logging.getLogger("stoker").warning(
            "chat_template_content_format has no effect on chat: the template itself shows "
            "whether it reads text or parts."
        )


def _one_each(name: str, given: object, count: int) -> Sequence[Any]:
    if not isinstance(given, list | tuple):
        return [given] * count
    if len(given) != count:
        raise RequestError(f"{name} has {len(given)} entries for {count} prompts.", name)
    return given
