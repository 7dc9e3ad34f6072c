"""What a result depends on besides its request: the checkpoint, an adapter, and some flags.

An origin has a short hash for each, by name. A flag at its default is left out, so a release with
more flags can go on from the results of this one.
"""

from __future__ import annotations

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from stoker.checkpoint.hf import GENERATION_CONFIG
from stoker.checkpoint.reading import read_json
from stoker.cli.batch.requests import Line
from stoker.cli.batch.sources import adapter_source, model_sources, tokenizer_source
from stoker.config.engine import EngineArgs
from stoker.config.server import ServiceArgs
from stoker.text.templates.rendering import read_template_flag

Origin = Mapping[str, str]

_CONTEXT, _TOWER = "max_model_len", "tower"
# Every other flag belongs to the origin, and so does a new one until it is listed here.
_LEFT_OUT = {
    # These count by what they lead to.
    *("model", "revision", "download_dir", "hf_token", "tokenizer", "tokenizer_revision"),
    *("lora_modules", _CONTEXT),
    # Where and how fast it runs, which moves the last bits at most.
    *("device", "backend", "isa", "threads", "strict", "batch_invariant", "enforce_eager"),
    *("cudagraph_capture_sizes", "max_cudagraph_capture_size", "cudagraph_capture_at_start"),
    *("async_scheduling", "tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"),
    *("enable_expert_parallel", "distributed_executor_backend", "speculative_config"),
    *("gpu_memory_utilization", "mem_fraction_static", "kv_cache_memory_bytes"),
    *("max_mamba_cache_size", "mamba_full_memory_ratio", "max_memory_bytes"),
    *("max_num_seqs", "max_num_batched_tokens", "scheduling_policy", "enable_prefix_caching"),
    *("target_token_gap", "engine_process", "kv_cache_dir", "kv_cache_dir_bytes"),
    *("weight_cache_bytes", "mm_processor_cache_gb", "max_loras", "max_cpu_loras"),
    # What is refused. Changing these is how failures are mended.
    *("served_model_name", "max_logprobs", "trust_request_chat_template", "enable_prompt_embeds"),
    *("enable_lora", "enable_dora", "max_lora_rank", "lora_target_modules"),
    *("limit_mm_per_prompt", "language_model_only", "media_fetch_timeout"),
    *("allowed_local_media_path", "allowed_media_domains"),
    *("max_media_bytes", "max_media_pixels", "max_video_frames"),
    # Reports, and routes that a batch does not have.
    *("enable_log_requests", "enable_prompt_tokens_details", "responses_store_bytes"),
    *("incremental_streaming_output", "enable_control_routes", "allow_runtime_lora_updating"),
}


class Origins:
    """The origins of one run's results. Creating it finds the files, but reads no weights."""

    def __init__(self, engine_args: EngineArgs, service_args: ServiceArgs) -> None:
        self._sources, own = model_sources(engine_args), (None, engine_args.model)
        if not engine_args.skip_tokenizer_init and engine_args.tokenizer not in own:
            self._sources["tokenizer"] = tokenizer_source(engine_args)
        self._adapters = {
            module.name: adapter_source(module, engine_args) for module in engine_args.lora_modules
        }
        self._flags = _flags(engine_args, service_args)
        self._context = _hash(engine_args.max_model_len)

    def settle(self) -> None:
        """After the model has loaded: raises `StartError` unless the hashes are of that model."""
        for source in (*self._sources.values(), *self._adapters.values()):
            source.check_unchanged()

    def of_reply(self, line: Line, reply: Any, context: int) -> Origin:
        """The origin of one reply.

        The context length counts only where it may have cut, so that raising it can fix failures.
        """
        usage = (reply.get("usage") if isinstance(reply, dict) else None) or {}
        tokens = usage.get("total_tokens") or sum(n for n in usage.values() if type(n) is int)
        return self._of(line.adapter, with_context=line.truncates or tokens >= context)

    def changes(self, earlier: Origin, adapter: str | None) -> list[str]:
        """What differs between this run and an earlier origin, by the names that a user knows."""
        origin = self._of(adapter, with_context=_CONTEXT in earlier)
        # With no tower, no picture is answered. Nor did the first releases record theirs.
        names = {**origin, **earlier}
        if _TOWER not in origin or _TOWER not in earlier:
            names.pop(_TOWER, None)
        return [
            name if name in ("checkpoint", "adapter", _TOWER) else f"--{name.replace('_', '-')}"
            for name in names
            if origin.get(name) != earlier.get(name)
        ]

    def _of(self, adapter: str | None, *, with_context: bool) -> Origin:
        origin = self._shared.copy()
        if adapter is not None:
            origin["adapter"] = _hash(self._adapters[adapter].digest)
        if with_context:
            origin[_CONTEXT] = self._context
        return origin

    @cached_property
    def _shared(self) -> dict[str, str]:
        return {name: _hash(source.digest) for name, source in self._sources.items()} | self._flags


def _flags(engine_args: EngineArgs, service_args: ServiceArgs) -> dict[str, str]:
    values: dict[str, object] = {}
    for args in (engine_args, service_args):
        for field in dataclasses.fields(args):
            default = field.default_factory() if callable(field.default_factory) else field.default
            if field.name not in _LEFT_OUT and getattr(args, field.name) != default:
                values[field.name] = getattr(args, field.name)
    if engine_args.load_format != "dummy":  # the others read the same weights
        values.pop("load_format", None)
    if engine_args.watermarking:  # by its key, wherever that is kept
        values["watermark_config"] = vars(engine_args.watermarking) | {"key_file": None}
    if engine_args.chat_template is not None:
        values["chat_template"] = read_template_flag(engine_args.chat_template)
    if engine_args.generation_config not in ("auto", "vllm"):
        folder = Path(engine_args.generation_config).expanduser()
        values["generation_config"] = read_json(folder / GENERATION_CONFIG)
    return {name: _hash(value) for name, value in values.items()}


def _hash(value: object) -> str:
    plain = json.loads(json.dumps(value, default=repr))  # YAML's keys may be of any type
    return hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()[:12]
