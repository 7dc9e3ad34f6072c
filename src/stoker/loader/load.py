"""From a checked model to a job, and from its executable to a runner in this process."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from stoker import __version__
from stoker.backends.base import Executable, Link
from stoker.checkpoint.weight_cache import WeightCache, identify
from stoker.config.engine import EngineArgs
from stoker.contracts.runner import Runner, StepLimits
from stoker.graph.lora import adaptable, with_adapters
from stoker.graph.spec import ModelSpec
from stoker.loader.check import CheckedModel
from stoker.loader.devices import CACHE_DTYPES
from stoker.weights.source import Progress

_LOG_SECONDS = 5.0  # a log gets a line this often, in place of a bar
QUIET_SECONDS = 2.0


def make_job(args: EngineArgs, model: CheckedModel, limits: StepLimits) -> ModelSpec:
    cache_dtype = CACHE_DTYPES.get(args.kv_cache_dtype, args.kv_cache_dtype)
    forms = model.binding.quantizations
    graph = model.graph
    if limits.max_adapters:
        matrices = adaptable(graph, args.lora_target_modules)
        graph = with_adapters(graph, matrices, limits.max_adapters, limits.max_adapter_rank)
    return ModelSpec(graph, model.dtype, limits, args.logprobs_mode, forms, cache_dtype)


def load_weights(
    model: CheckedModel,
    executable: Executable,
    num_pages: int,
    progress: Progress,
    link: Link | None = None,
) -> Runner:
    args, cache = model.args, None
    if model.weights is None:
        source = model.binding.dummy_source(args.seed)
    else:
        files = model.weights.open()
        source = model.binding.source(files)
        if args.weight_cache_bytes:
            reading = __version__, model.config.values, args.quantization, model.dtype
            identity = identify(files.paths), reading
            cache = WeightCache(args.model, model.format, identity, args.weight_cache_bytes)
    return executable.load(source, num_pages, progress, cache, link)


@contextmanager
def loading_progress(parameters: int) -> Iterator[Progress]:
    """A quick load shows nothing, and does not pay for importing the bar. Any thread may report."""
    began, done, bar = time.monotonic(), 0, None
    on_terminal, logged_at = bool(sys.stderr and sys.stderr.isatty()), began
    lock, is_over = threading.Lock(), False

    def advance(count: int) -> None:
        nonlocal done, bar, logged_at
        with lock:
            done += count
            if bar is not None:
                bar.update(count)
            elif not on_terminal:
                if (now := time.monotonic()) - logged_at > _LOG_SECONDS:
                    logged_at = now
                    print(f"Loading: {done / parameters:.0%}", file=sys.stderr, flush=True)
            elif time.monotonic() - began > QUIET_SECONDS and not is_over:
                from tqdm.auto import tqdm

                bar = tqdm(
                    desc="Loading",
                    total=parameters,
                    initial=done,
                    unit=" params",
                    unit_scale=True,
                )

    try:
        yield advance
    finally:
        with lock:
            is_over = True
            if bar is not None:
                bar.close()
