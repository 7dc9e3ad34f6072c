"""The methods of `LLM` that embed, classify and score."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

from stoker.llm.arguments import has_parts, media_options, one_each, prompt_list
from stoker.llm.blocking import BlockingCalls
from stoker.llm.lora import SomeRequests
from stoker.llm.model import Model
from stoker.llm.pooling.batch import Output
from stoker.llm.progress import UseTqdm
from stoker.llm.prompts import Prompt
from stoker.llm.tokenization import Tokenization
from stoker.outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    PoolingRequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from stoker.pooling_params import PoolingParams

SomePoolingParams = PoolingParams | Sequence[PoolingParams] | None
_Input = Prompt | Mapping[str, Any]  # which has the `content` of a chat's message
_Typed = TypeVar("_Typed", bound=PoolingRequestOutput[Any])


class PoolingMethods:
    """Each gives a list, in the order of its inputs."""

    _model: Model
    _calls: BlockingCalls
    _template: str | None
    _content_format = "auto"  # of the start's `ChatTemplateConfig`

    def embed(
        self,
        prompts: _Input | Iterable[_Input],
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
        prompts: _Input | Iterable[_Input],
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
        data_1: _Input | Iterable[_Input],
        data_2: _Input | Iterable[_Input],
        *,
        pooling_params: PoolingParams | None = None,
        use_tqdm: UseTqdm = True,
        lora_request: SomeRequests = None,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        cache_salt: str | None = None,
        media_io_kwargs: Mapping[str, Mapping[str, Any]] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[ScoringRequestOutput]:
        """One query against each document, or two lists pair by pair."""
        tokenization = Tokenization.of(tokenization_kwargs, truncate_prompt_tokens)
        pooler, parts = self._model.pooler, has_parts(chat_template_content_format)
        if pooler.task.kind != "embed":
            chat_template = self._template if chat_template is None else chat_template
            parts = has_parts(self._content_format) if parts is None else parts
        if chat_template is not None or parts is not None:
            pooler = pooler.with_template(chat_template, parts)
        media = media_options(media_io_kwargs, mm_processor_kwargs)
        batch = pooler.score(
            prompt_list(data_1),
            prompt_list(data_2),
            tokenization.pooling_params(pooling_params),
            names=("data_1", "data_2"),
            options=tokenization.text_options(cache_salt=cache_salt, mm_processor_kwargs=media),
        )
        results = self._calls.pool(batch, lora_request, use_tqdm)
        return [_as(ScoringRequestOutput, ScoringOutput(*_values(x)), x) for x in results]

    def encode(
        self,
        prompts: _Input | Iterable[_Input],
        pooling_params: SomePoolingParams = None,
        *,
        pooling_task: str | None = None,
        use_tqdm: UseTqdm = True,
        lora_request: SomeRequests = None,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        cache_salt: str | None = None,
        media_io_kwargs: Mapping[str, Mapping[str, Any]] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[Output]:
        """The model's result as a numpy array: a vector, or a row for each token."""
        inputs = prompt_list(prompts)
        tokenization = Tokenization.of(tokenization_kwargs, truncate_prompt_tokens)
        given = one_each("pooling_params", pooling_params, len(inputs))
        params = [tokenization.pooling_params(each) for each in given]
        media = media_options(media_io_kwargs, mm_processor_kwargs)
        options = tokenization.text_options(cache_salt=cache_salt, mm_processor_kwargs=media)
        batch = self._model.pooler.pool(pooling_task, inputs, params, options=options)
        return self._calls.pool(batch, lora_request, use_tqdm)


def _values(output: Output) -> list[float]:
    values: list[float] = output.outputs.data.tolist()
    return values


def _as(kind: type[_Typed], result: object, plain: Output) -> _Typed:
    fields: dict[str, Any] = vars(plain) | {"outputs": result}
    return kind(**fields)
