"""What scripts read of a running model, under vLLM's names: its `model_config`."""

from __future__ import annotations

from collections.abc import Mapping
from copy import deepcopy
from types import SimpleNamespace
from typing import Any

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
