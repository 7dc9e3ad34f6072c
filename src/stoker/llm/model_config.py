"""What scripts read of a running model, under vLLM's names: `model_config` and `vllm_config`."""

from __future__ import annotations

from collections.abc import Mapping
from copy import deepcopy
from types import SimpleNamespace
from typing import Any

from stoker.contracts.cache import PAGE_TOKENS
from stoker.loader.checked_plan import Plan
from stoker.models import text_config
from stoker.records import Frozen


class HfConfig(SimpleNamespace):
    """The keys of a model's config as attributes, like a transformers config with no defaults."""

    @staticmethod
    def of(values: Mapping[str, Any]) -> HfConfig:
        return HfConfig(**{key: _attribute(key, value) for key, value in values.items()})

    def to_dict(self) -> dict[str, Any]:
        return {key: x.to_dict() if isinstance(x, HfConfig) else x for key, x in vars(self).items()}


def _attribute(key: str, value: object) -> object:
    match key, value:
        case "text_config" | "vision_config", dict(values):
            return HfConfig.of(values)
        case "id2label", dict(labels):  # JSON has no integer keys
            return {int(number): label for number, label in labels.items()}
    return deepcopy(value)


class ModelConfig(Frozen, kw_only=True):
    """What the start has settled about a model. It does not keep the model in memory."""

    model: str
    tokenizer: str
    max_model_len: int
    max_logprobs: int
    dtype: str
    seed: int
    runner_type: str  # "generate" or "pooling"
    is_multimodal_model: bool
    embedding_size: int | None  # None unless it embeds
    vocab_size: int
    hf_config: HfConfig
    hf_text_config: HfConfig

    @staticmethod
    def of(plan: Plan) -> ModelConfig:
        args, task, decoder = plan.args, plan.task, plan.checked.decoder
        return ModelConfig(
            model=args.model,
            tokenizer=args.tokenizer or args.model,
            max_model_len=plan.limits.max_context,
            max_logprobs=args.max_logprobs,
            dtype=decoder.dtype,
            seed=args.seed,
            runner_type="pooling" if task else "generate",
            is_multimodal_model=plan.vision is not None,
            embedding_size=task.dimensions or task.width if task and task.kind == "embed" else None,
            vocab_size=plan.vocab_size,
            hf_config=HfConfig.of(decoder.config.values),
            hf_text_config=HfConfig.of(text_config(decoder.config).values),
        )

    def get_vocab_size(self) -> int:
        return self.vocab_size


def vllm_config(plan: Plan, model_config: ModelConfig) -> SimpleNamespace:
    """A copy of the settings that scripts ask for. Sizes are those of one replica."""
    args, limits = plan.args, plan.limits
    is_whole = plan.task is not None and plan.task.needs_whole_spans
    return SimpleNamespace(
        model_config=model_config,
        cache_config=SimpleNamespace(
            block_size=PAGE_TOKENS,
            num_gpu_blocks=plan.cache.num_pages,
            cache_dtype=args.kv_cache_dtype,
            enable_prefix_caching=args.enable_prefix_caching and not is_whole,
        ),
        scheduler_config=SimpleNamespace(
            max_num_seqs=limits.max_sequences,
            max_num_batched_tokens=limits.max_tokens,
            policy=args.scheduling_policy,
            enable_chunked_prefill=not is_whole,
        ),
        parallel_config=SimpleNamespace(
            tensor_parallel_size=args.tensor_parallel_size,
            pipeline_parallel_size=args.pipeline_parallel_size,
            data_parallel_size=args.data_parallel_size,
        ),
    )
