"""`LLM`, for scripts and notebooks, with its methods that generate."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from os import PathLike
from typing import TYPE_CHECKING, Any

from stoker.config.engine import EngineArgs
from stoker.errors import StartError, warn_once
from stoker.llm.arguments import check_content_format, one_each, prompt_list, with_media_options
from stoker.llm.beams import search_output
from stoker.llm.blocking import BlockingCalls
from stoker.llm.controls import Controls
from stoker.llm.lora import SomeRequests
from stoker.llm.model import Model
from stoker.llm.pooling_methods import PoolingMethods
from stoker.llm.progress import UseTqdm, counted
from stoker.llm.prompts import Prompt, at_index
from stoker.llm.request import ChatPrompt, PreparedRequest
from stoker.llm.tokenization import Tokenization
from stoker.outputs import BeamSearchOutput, RequestOutput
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


class ChatTemplateConfig(Frozen):
    """Keywords of `LLM` for its chats, as one. They win over those that are given apart."""

    chat_template: str | PathLike[str] | None = None
    chat_template_content_format: str = "auto"
    default_chat_template_kwargs: Mapping[str, Any] | None = None


class LLM(PoolingMethods, Controls):
    """A model in this process. It takes the engine's flags as keywords, and suits any thread."""

    _enqueued: dict[str, PreparedRequest]  # by request id
    _lock: threading.Lock  # for those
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
            self._content_format = chat_template_config.chat_template_content_format
            check_content_format(self._content_format)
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
        use_tqdm: UseTqdm = True,
        lora_request: SomeRequests = None,
        priority: int | Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Complete one prompt or several. The results are a list, in the prompts' order."""
        inputs = [with_media_options(x, mm_processor_kwargs) for x in prompt_list(prompts)]
        prepared = self._prepare(inputs, sampling_params, priority, tokenization_kwargs)
        return self._calls.generate(self._calls.named(prepared, lora_request), use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: UseTqdm = True,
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
        return self._calls.generate(self._calls.named(prepared, lora_request), use_tqdm)

    def enqueue(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        lora_request: SomeRequests = None,
        priority: int | Sequence[int] | None = None,
        use_tqdm: UseTqdm = True,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[str]:
        """Check prompts, and keep them for `wait_for_completion`. Returns their request ids."""
        inputs = [with_media_options(x, mm_processor_kwargs) for x in prompt_list(prompts)]
        prepared = self._prepare(
            inputs, sampling_params, priority, tokenization_kwargs, use_tqdm=use_tqdm
        )
        named = self._calls.named(prepared, lora_request)
        with self._lock:
            self._enqueued |= named
        return list(named)

    def enqueue_chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: UseTqdm = True,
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
        self, output_type: type | tuple[type, ...] | None = None, *, use_tqdm: UseTqdm = True
    ) -> list[RequestOutput]:
        """Run all that is enqueued, as one batch. The results are in its order."""
        expected = output_type if isinstance(output_type, tuple) else (output_type,)
        if output_type is not None and RequestOutput not in expected:
            raise invalid(
                "output_type",
                "RequestOutput, as only prompts to complete are enqueued",
                output_type,
            )
        self._model.control.check(blocks=True)  # so that a sleeping engine loses none
        with self._lock:
            named, self._enqueued = self._enqueued, {}
        return self._calls.generate(named, use_tqdm)

    def beam_search(
        self,
        prompts: Prompt | Iterable[Prompt],
        params: BeamSearchParams,
        lora_request: SomeRequests = None,
        use_tqdm: UseTqdm = False,
        concurrency_limit: int | None = None,
        priority: int | Sequence[int] | None = None,
    ) -> list[BeamSearchOutput]:
        """The likeliest continuations of each prompt. At most so many are searched at once."""
        if not isinstance(params, BeamSearchParams):
            raise invalid("params", "a BeamSearchParams", params)
        for name in ("temperature", "include_stop_str_in_output"):
            if getattr(params, name):
                warn_once(
                    f"{name} has no effect in beam_search: it draws nothing, and cuts nothing."
                )
        inputs, penalty = prompt_list(prompts), params.length_penalty
        prepared = self._prepare(inputs, beam_sampling(params), priority, None, penalty)
        size = len(inputs) or 1
        if concurrency_limit is not None:
            size = checked_integer("concurrency_limit", concurrency_limit, 1)
        adapters = one_each("lora_request", lora_request, len(inputs))
        results = []
        for at in range(0, len(inputs), size):
            named = self._calls.named(prepared[at : at + size], adapters[at : at + size])
            results += self._calls.generate(named, use_tqdm)
        tokenizer = self._model.tokenizer
        return [search_output(x, tokenizer, params.skip_special_tokens) for x in results]

    def get_tokenizer(self) -> PublicTokenizer:
        return PublicTokenizer(self._model.tokenizer)

    def get_default_sampling_params(self) -> SamplingParams:
        """What a call without `sampling_params` uses: the model's generation config."""
        return SamplingParams(**self._model.info.default_sampling)

    def get_world_size(self, include_dp: bool = True) -> int:
        """The number of ranks, in all replicas or in one."""
        args = self._model.info.args
        replicas = args.data_parallel_size if include_dp else 1
        return args.tensor_parallel_size * args.pipeline_parallel_size * replicas

    def get_metrics(self) -> list[Metric]:
        """The engine's gauges and totals, and the tokens of the calls that have returned."""
        from stoker.llm.metrics import snapshot

        return list(snapshot(self._model.info.args.model, self._model.stats, self._calls.tokens))

    def _start(self, args: EngineArgs) -> None:
        self._model = Model(args, is_offline=True)
        self._calls = BlockingCalls(self._model)
        self._enqueued, self._lock, self._template = {}, threading.Lock(), None

    def _chats(
        self,
        messages: Any,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        **options: Any,  # of `ChatPrompt`
    ) -> list[ChatPrompt]:
        check_content_format(chat_template_content_format)
        template = self._template if chat_template is None else chat_template
        conversations = messages if is_conversation_list(messages) else [messages]
        options |= {"chat_template": template, "owner": (None, None)}
        return [ChatPrompt(messages=each, **options) for each in conversations]

    def _prepare(
        self,
        inputs: Sequence[Prompt | ChatPrompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None,
        priority: int | Sequence[int] | None,
        tokenization_kwargs: Mapping[str, Any] | None,
        length_penalty: float | None = None,  # with one, the samples are beams
        use_tqdm: UseTqdm = False,
    ) -> list[PreparedRequest]:
        tokenization = Tokenization.of(tokenization_kwargs)
        if sampling_params is None:
            sampling_params = self.get_default_sampling_params()
        all_params = one_each("sampling_params", sampling_params, len(inputs))
        priorities = one_each("priority", 0 if priority is None else priority, len(inputs))
        prompts = []
        with closing(counted(inputs, use_tqdm, "Checking")) as shown:
            for index, given in enumerate(shown):
                request = tokenization.request(given, all_params[index], priorities[index])
                with at_index(index, len(inputs)):
                    prepared = self._model.prepare(replace(request, length_penalty=length_penalty))
                prepared.params.output_kind = RequestOutputKind.FINAL_ONLY
                prompts.append(prepared)
        return prompts
