"""verl's settings as stoker's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from stoker.config.engine import EngineArgs
from stoker.errors import Problems
from stoker.sampling_params import RequestOutputKind, SamplingParams

_FLOOR_BIAS = -100.0


def server_name(replica_rank: int, role: str = "") -> str:
    """The name of a replica's Ray actor, by which the trainer's ranks find it."""
    return f"stoker_server{role}_{replica_rank}"


def engine_args(rollout: Any, model: Any, replica_rank: int, *, gets_weights: bool) -> EngineArgs:
    """The engine's settings from verl's. `rollout.engine_kwargs.stoker` has the last word."""
    _check(rollout)
    is_dummy = gets_weights and "dummy" in rollout.load_format
    overrides = dict(model.override_config.get("model_config", model.override_config))
    overrides.pop("attn_implementation", None)  # the trainer's own affair
    settings = {
        "tokenizer": model.local_tokenizer_path,
        "hf_overrides": overrides,
        "load_format": "dummy" if is_dummy else "auto",
        "dtype": rollout.dtype,
        "quantization": rollout.quantization,
        "seed": rollout.seed + replica_rank,
        "max_model_len": rollout.max_model_len,
        "max_num_seqs": rollout.max_num_seqs,
        "max_num_batched_tokens": rollout.max_num_batched_tokens,
        "gpu_memory_utilization": rollout.gpu_memory_utilization,
        "enable_prefix_caching": rollout.enable_prefix_caching,
        "scheduling_policy": rollout.scheduling_policy,
        "logprobs_mode": rollout.logprobs_mode,
        "generation_config": "vllm",  # verl says how to sample, and the checkpoint does not
        "tensor_parallel_size": rollout.tensor_model_parallel_size,
        "pipeline_parallel_size": rollout.pipeline_model_parallel_size,
        "data_parallel_size": rollout.data_parallel_size,
        "enable_expert_parallel": rollout.expert_parallel_size > 1,
        "enforce_eager": rollout.enforce_eager or None,
        "cudagraph_capture_sizes": list(rollout.cudagraph_capture_sizes or ()) or None,
        "batch_invariant": rollout.full_determinism or None,
    }
    if rank := lora_rank(model):
        settings |= {"enable_lora": True, "max_lora_rank": rank}
    given = {name: value for name, value in settings.items() if value is not None}
    return EngineArgs(model.local_path, **given | dict(rollout.engine_kwargs.get("stoker") or {}))


def lora_rank(model: Any) -> int:
    """The rank of an adapter that the trainer sends apart from the weights, or 0."""
    return 0 if model.lora.get("merge") else int(model.lora_rank or model.lora.get("rank") or 0)


def sampling_params(
    asked: Mapping[str, Any], rollout: Any, prompt_tokens: int, padding: range
) -> SamplingParams:
    """A request's sampling from verl's. `padding` has the ids that the tokenizer lacks."""
    fields = {"ignore_eos": rollout.ignore_eos, "repetition_penalty": rollout.repetition_penalty}
    fields |= asked
    room = rollout.prompt_length + rollout.response_length - prompt_tokens
    limits = [fields.pop(name, None) for name in ("max_tokens", "max_new_tokens")]
    limit = next((each for each in limits if each is not None), min(rollout.response_length, room))
    fields["logprobs"] = 0 if fields.get("logprobs") else None
    fields["logit_bias"] = dict.fromkeys(padding, _FLOOR_BIAS) | (fields.get("logit_bias") or {})
    fields.setdefault("detokenize", bool(fields.get("stop")))
    return SamplingParams(
        **fields, max_tokens=max(1, limit), output_kind=RequestOutputKind.FINAL_ONLY
    )


def _check(rollout: Any) -> None:
    asked = {
        "enable_rollout_routing_replay": rollout.enable_rollout_routing_replay,
        "mtp.enable_rollout": rollout.mtp and rollout.mtp.enable and rollout.mtp.enable_rollout,
        "qat.enable": (rollout.qat or {}).get("enable"),
    }
    Problems(
        f"stoker does not support rollout.{name}: turn it off." for name, on in asked.items() if on
    ).raise_if_any()
