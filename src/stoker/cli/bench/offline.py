"""`stoker bench throughput` and `latency`. Lines and keys are vLLM's, as scripts read them."""

from __future__ import annotations

import json
import random
import sys
import time
from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import trange

from stoker.cli.bench.datasets import Dataset, Sample
from stoker.cli.bench.load import RandomPrompts
from stoker.cli.bench.local import without_drafts
from stoker.cli.bench.report import writable
from stoker.cli.bench_options import LatencyArgs, OfflineArgs, ThroughputArgs
from stoker.config.engine import EngineArgs
from stoker.errors import StartError, StokerError
from stoker.llm.llm import LLM
from stoker.sampling_params import BeamSearchParams, SamplingParams

_PERCENTILES = (10, 25, 50, 75, 90, 99)
_MAX_TOKEN_ID = 30000  # the highest of a vocabulary are often special


def bench_throughput(engine_args: EngineArgs, args: ThroughputArgs) -> None:
    source = random.Random(engine_args.seed)
    dataset = Dataset(args, source)
    llm = _start(engine_args if args.dataset_path else without_drafts(engine_args), args)
    samples = _tokenised(llm, dataset, source, args)
    _check_lengths(llm, samples)
    if args.num_warmups:
        _generate(llm, list(islice(cycle(samples), args.num_warmups)), args)
        llm.reset_prefix_cache()
    began = time.perf_counter()
    output_tokens = _generate(llm, samples, args, shows_bar=sys.stderr.isatty())
    seconds = time.perf_counter() - began
    prompt_tokens = sum(len(each.prompt) for each in samples)
    tokens = prompt_tokens + output_tokens
    print(
        f"Throughput: {len(samples) / seconds:.2f} requests/s, "
        f"{tokens / seconds:.2f} total tokens/s, {output_tokens / seconds:.2f} output tokens/s"
    )
    print(f"Total num prompt tokens:  {prompt_tokens}")
    print(f"Total num output tokens:  {output_tokens}")
    _save(
        args,
        model_id=engine_args.model,
        elapsed_time=seconds,
        num_requests=len(samples),
        total_num_tokens=tokens,
        requests_per_second=len(samples) / seconds,
        tokens_per_second=tokens / seconds,
    )


def bench_latency(engine_args: EngineArgs, args: LatencyArgs) -> None:
    llm = _start(without_drafts(engine_args), args)
    maker = _random_prompts(llm, random.Random(engine_args.seed))
    prompts = maker.make([args.input_len] * args.batch_size)
    samples = [Sample(each, args.output_len) for each in prompts]
    _check_lengths(llm, samples)
    latencies = []
    for _ in trange(args.num_iters_warmup + args.num_iters, disable=None, leave=False):
        began = time.perf_counter()
        if args.use_beam_search:
            llm.beam_search(prompts, BeamSearchParams(args.n, args.output_len, ignore_eos=True))
        else:
            _generate(llm, samples, args)
        latencies.append(time.perf_counter() - began)
    latencies = latencies[args.num_iters_warmup :]
    mean = float(np.mean(latencies))
    percentiles = {rank: float(np.percentile(latencies, rank)) for rank in _PERCENTILES}
    print(f"Avg latency: {mean} seconds")
    for rank, seconds in percentiles.items():
        print(f"{rank}% percentile latency: {seconds} seconds")
    _save(
        args,
        model_id=engine_args.model,
        avg_latency=mean,
        latencies=latencies,
        percentiles=percentiles,
    )


def _start(engine_args: EngineArgs, args: OfflineArgs) -> LLM:
    if args.output_json:
        writable(Path(args.output_json), "--output-json")
    return LLM.from_engine_args(engine_args)


def _random_prompts(llm: LLM, source: random.Random) -> RandomPrompts:
    vocab_size = min(llm.model_config.get_vocab_size(), _MAX_TOKEN_ID)
    return RandomPrompts(source, vocab_size, as_text=False)


def _tokenised(
    llm: LLM, dataset: Dataset, source: random.Random, args: ThroughputArgs
) -> list[Sample]:
    def token_ids(text: Any) -> Any:
        if args.dataset_name == "custom" and not args.skip_chat_template:
            chat = [{"role": "user", "content": text}]
            return llm.get_tokenizer().apply_chat_template(chat, add_generation_prompt=True)
        return llm.get_tokenizer().encode(text)

    samples = dataset.samples(_random_prompts(llm, source), lambda text: len(token_ids(text)))
    return [Sample(token_ids(x), length) for x, length in samples] if args.dataset_path else samples


def _check_lengths(llm: LLM, samples: Sequence[Sample]) -> None:
    longest = max(len(prompt) + length for prompt, length in samples)
    if longest > (context := llm.model_config.max_model_len):
        raise StartError(
            f"A request needs a context of {longest} tokens and the model has {context}: "
            "shorten the prompts or the replies, or raise --max-model-len."
        )


def _generate(
    llm: LLM, samples: Sequence[Sample], args: OfflineArgs, *, shows_bar: bool = False
) -> int:
    """Runs the samples together, and returns the number of tokens that were generated."""
    shared: dict[str, Any] = {"n": args.n, "detokenize": not args.disable_detokenize}
    params = [
        SamplingParams(max_tokens=x.output_tokens, ignore_eos=True, **shared) for x in samples
    ]
    results = llm.generate([each.prompt for each in samples], params, use_tqdm=shows_bar)
    replies = [reply for each in results for reply in each.outputs]
    if any(reply.finish_reason == "error" for reply in replies):
        raise StokerError("There are no figures, as a request has failed.")
    return sum(len(reply.token_ids) for reply in replies)


def _save(args: OfflineArgs, **figures: Any) -> None:
    if args.output_json:
        Path(args.output_json).write_text(json.dumps(figures, indent=4) + "\n", encoding="utf-8")
