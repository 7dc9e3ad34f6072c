"""From settings to a model that is checked and planned, with no weight read yet."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from stoker.checkpoint.config import Config, merged
from stoker.checkpoint.files import ModelFiles
from stoker.errors import StartError
from stoker.graph.backend import Backend, Job
from stoker.graph.bind import bind
from stoker.graph.costs import count_parameters, flops_per_token, weight_bytes_per_token
from stoker.graph.ops import Graph
from stoker.graph.plan import CacheWishes, plan_cache
from stoker.graph.runner import PAGE_TOKENS, CacheLayout, Runner, StepLimits
from stoker.graph.select import select_outputs
from stoker.llm.loading import loading_progress
from stoker.machine import describe_bytes
from stoker.models import build_graph
from stoker.settings.engine import EngineArgs

log = logging.getLogger("stoker")

MIN_OUTPUT_ROWS = 256  # so that scoring a prompt does not crawl where `max_num_seqs` is small
CACHE_DTYPES = {"auto": None, "fp8_e4m3": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2"}


@dataclass(frozen=True)
class PlannedModel:
    tokenizer_folder: Path  # tokenizer.json, tokenizer_config.json, chat_template.jinja, ...
    generation_config: dict[str, Any]  # the checkpoint's generation_config.json, or empty
    eos_token_ids: frozenset[int]  # from config.json and generation_config.json
    vocab_size: int  # of the logits; the tokenizer's may differ
    dtype: str
    limits: StepLimits
    cache: CacheLayout
    summary: dict[str, str]  # a readable line each for "model", "kernels", "memory", "context"
    weight_bytes_per_token: int  # read by one decode step
    flops_per_token: int  # of the matrices that every token of a prompt passes through
    load: Callable[[], Runner]  # reads the weights, mostly without the GIL


def plan_model(args: EngineArgs) -> PlannedModel:
    """Find or download the checkpoint, check it, and size the cache. Raises `StartError`."""
    files = ModelFiles(args.model, args.revision, args.download_dir)
    stored_config, generation_config = files.configs()
    config = Config(merged(stored_config, args.hf_overrides))
    graph = select_outputs(build_graph(config))
    dtype = _choose_dtype(args.dtype, config)
    backend = _open_backend(args, dtype)

    checkpoint = None if args.load_format == "dummy" else files.weights()
    binding = bind(graph, config, checkpoint and checkpoint.tensors, args.quantization)
    if binding.problems:
        raise StartError(" ".join(binding.problems))
    for notice in (*graph.notices, *binding.notices):
        log.warning(notice)

    max_tokens = args.max_num_batched_tokens or max(backend.step_tokens, args.max_num_seqs)
    max_outputs = max(args.max_num_seqs, MIN_OUTPUT_ROWS)
    limits = StepLimits(max_tokens, args.max_num_seqs, max_outputs, _wanted_context(args, graph))
    cache_dtype = CACHE_DTYPES.get(args.kv_cache_dtype, args.kv_cache_dtype)
    job = Job(graph, dtype, limits, args.logprobs_mode, binding.quantizations, cache_dtype)
    executable = backend.compile(job)
    wishes = CacheWishes(
        args.max_model_len, args.kv_cache_memory_bytes, args.gpu_memory_utilization
    )
    cache, context = plan_cache(executable, limits, backend.memory(), wishes)

    own_tokenizer = args.tokenizer in (None, args.model)
    tokenizer = files if own_tokenizer else ModelFiles(str(args.tokenizer), None, args.download_dir)
    tokenizer_folder = tokenizer.tokenizer_folder()
    parameters = count_parameters(graph)

    def load() -> Runner:
        source = binding.source(checkpoint) if checkpoint else binding.dummy_source(args.seed)
        with loading_progress(parameters) as progress:
            return executable.load(source, cache.num_pages, progress)

    eos_token_ids = config.token_ids("eos_token_id")
    eos_token_ids += Config(generation_config, "generation_config.json").token_ids("eos_token_id")
    cache_tokens = cache.num_pages // len(cache.windows) * PAGE_TOKENS
    summary = {
        "model": f"{args.model} ({config.text('model_type')}, {_describe_count(parameters)} "
        f"parameters, {binding.description or dtype})",
        "kernels": backend.description,
        "memory": f"{describe_bytes(executable.weight_bytes)} of weights, and up to "
        f"{describe_bytes(cache.num_pages * executable.pages.page_bytes)} of KV cache "
        f"({cache_tokens:,} tokens)",
        "context": f"{context:,} tokens, up to {args.max_num_seqs} requests at once",
    }
    return PlannedModel(
        tokenizer_folder=tokenizer_folder,
        generation_config=generation_config,
        eos_token_ids=frozenset(i for i in eos_token_ids if 0 <= i < graph.logits.width),
        vocab_size=graph.logits.width,
        dtype=dtype,
        limits=replace(limits, max_context=context),
        cache=cache,
        summary=summary,
        weight_bytes_per_token=weight_bytes_per_token(job),
        flops_per_token=flops_per_token(graph),
        load=load,
    )


def _choose_dtype(wanted: str, config: Config) -> str:
    if wanted != "auto":
        return wanted
    stored = config.text("dtype", config.text("torch_dtype", "bfloat16"))
    if stored == "float32":
        log.warning("This float32 checkpoint runs in bfloat16; --dtype float32 keeps every bit.")
    return "float16" if stored == "float16" else "bfloat16"


def _open_backend(args: EngineArgs, dtype: str) -> Backend:
    if args.backend == "cpu":
        from stoker.backends.cpu.backend import CpuBackend

        return CpuBackend(args.isa, dtype, args.threads, args.strict)
    try:
        from stoker.backends.torch.backend import TorchBackend
    except (ImportError, OSError) as error:
        raise StartError(
            f"--backend torch needs PyTorch, which cannot be imported ({error}): "
            "install stoker's `gpu` extra."
        ) from error
    return TorchBackend(args.threads)


def _wanted_context(args: EngineArgs, graph: Graph) -> int:
    context = args.max_model_len or graph.max_context
    if context > graph.max_context:
        problem = f"--max-model-len {context} is more than this model's {graph.max_context} tokens"
        if os.environ.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "").lower() not in ("1", "true"):
            raise StartError(f"{problem}: lower it, or set VLLM_ALLOW_LONG_MAX_MODEL_LEN=1.")
        log.warning(f"{problem}: expect poor answers beyond that.")
    return context


def _describe_count(count: int) -> str:
    return f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.3g}M"
