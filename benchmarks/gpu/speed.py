"""The parts that time whole models, on dummy weights: the start, rates, streams and profiles."""

import os
import random
import statistics
import tempfile
import time

from benchmarks.gpu.knobs import STEPS
from stoker import LLM, SamplingParams
from stoker.cli.bench.client import Client, read_reply
from stoker.cli.bench.load import LoadGenerator, Workload
from stoker.cli.options import BenchArgs
from stoker.config.engine import EngineArgs
from stoker.graph import costs
from stoker.loader.load import load_runner
from stoker.loader.start import plan_model
from tests.gpu.steps import batches, pages_of, run
from tests.support.internals import plan_of

GREEDY, SAMPLED = {"temperature": 0}, {"temperature": 0.8, "top_p": 0.9}
# Sequences, the prompt and output tokens of each, and how they are drawn.
WORKLOADS = {
    "decode": (1, 1, 128, GREEDY),
    "prefill 2k": (1, 2048, 1, GREEDY),
    "prefill 32k": (1, 32_768, 1, GREEDY),
    "batch": (256, 16, 64, GREEDY),
    "sampled batch": (256, 16, 64, SAMPLED),
}
TIMED_STEPS, PROFILED_STEPS, LISTED_KERNELS = 20, 3, 12


def start(rig, model, is_first=False):
    """From launching the server to a first token. A first start has compiled and checked nothing.

    No weights are read from a disk.
    """
    folder = rig.folder(rig.config(model))
    if is_first:
        os.environ.update(TRITON_CACHE_DIR=tempfile.mkdtemp(), STOKER_CACHE_DIR=tempfile.mkdtemp())
    for label in ["first start"] if is_first else ["earlier start", "start"]:
        launched = time.perf_counter()
        with rig.server(folder, load_format="dummy") as address:
            client = Client(address, None, 600)
            reply = read_reply(client.record(client.first_model(), list(range(3, 35)), 1))
        rig.note(label, seconds=reply.arrivals[0] - launched)


def rates(rig, model, **settings):
    """Through `LLM`, against the GPU's own bandwidth and what cuBLAS does on large matrices."""
    rig.open_gpu()
    (bandwidth, flops), rng = rig.ceilings, random.Random(0)
    llm = LLM(rig.folder(rig.config(model)), **rig.settings(load_format="dummy", **settings))
    decoder, ids = plan_of(llm).decoder, range(3, plan_of(llm).vocab_size)

    def seconds(count, length, new, sampling):
        prompts = [{"prompt_token_ids": rng.choices(ids, k=length)} for _ in range(count)]
        params = SamplingParams(max_tokens=new, ignore_eos=True, **sampling)
        began = time.perf_counter()
        results = llm.generate(prompts, params, use_tqdm=False)
        took = time.perf_counter() - began
        assert [len(result.outputs[0].token_ids) for result in results] == [new] * count
        return took

    for name, (count, length, new, sampling) in WORKLOADS.items():
        count, length, new = rig.sequences(count), rig.tokens(length), rig.tokens(new)
        _, *rounds = (seconds(count, length, new, sampling) for _ in range(1 + rig.rounds))
        took = statistics.median(rounds)
        figures = {"tokens_per_second": count * (new if new > 1 else length) / took}
        if new == 1:
            figures["of_cublas"] = decoder.prompt_flops(length) / took / flops
        elif count == 1:
            figures["of_bandwidth"] = new * decoder.weight_bytes_per_token / took / bandwidth
        rig.note(name, **figures)


def streams(rig, model):
    """The batch of `rates`, as streams over HTTP."""
    config, (count, length, new, _) = rig.config(model), WORKLOADS["batch"]
    count = rig.sequences(count)
    workload = Workload(count, count, rig.tokens(length), rig.tokens(new))
    with rig.server(rig.folder(config), load_format="dummy") as address:
        client = Client(address, None, 600)
        load = LoadGenerator(client, client.first_model(), BenchArgs(seed=0), config["vocab_size"])
        _, *rounds = (load.run(workload) for _ in range(1 + rig.rounds))
    assert not any(each.failures or each.short_replies for each in rounds), rounds
    rate = statistics.median(each.output_tokens_per_second for each in rounds)
    rig.note("batch", tokens_per_second=rate, p99_gap_ms=rounds[-1].gap_ms.p99)


def profile(rig, model):
    """Single steps, with no scheduler. The log has torch's table of each."""
    import torch.profiler

    rig.open_gpu()
    bandwidth, flops = rig.ceilings
    plan = plan_model(
        EngineArgs(rig.folder(rig.config(model)), **rig.settings(load_format="dummy"))
    )
    runner, key = load_runner(plan), f"self_{'cpu' if rig.is_rehearsal else 'device'}_time_total"
    for name, step in STEPS.items():
        step = rig.step(step)
        *filling, batch = batches(step, plan.cache, plan.limits, plan.vocab_size)
        run(runner, [*filling, batch, batch])
        began = time.perf_counter()
        run(runner, [batch] * TIMED_STEPS)
        took = (time.perf_counter() - began) / TIMED_STEPS
        read, multiplied = _work(plan, step)
        shares = {"of_bandwidth": read / took / bandwidth, "of_cublas": multiplied / took / flops}
        rig.note(name, ms=1000 * took, **shares)
        with torch.profiler.profile() as profiler:
            run(runner, [batch] * PROFILED_STEPS)
        events = profiler.key_averages()
        print(events.table(sort_by=key, row_limit=30, max_name_column_width=60))
        kind = "CPU" if rig.is_rehearsal else "CUDA"
        own = [(getattr(x, key), x.key[:60]) for x in events if x.device_type.name == kind]
        longest = sorted(own, reverse=True)[:LISTED_KERNELS]
        rig.note(f"{name}, kernels", ms=[(x, us / 1000 / PROFILED_STEPS) for us, x in longest])


def _work(plan, step):
    """The bytes that a step must read and its operations, with experts chosen at random."""
    decoder, (share, woken) = plan.decoder, plan.expert_traffic
    rows = sum(each.count * each.rows for each in step)
    experts = (1 - (1 - woken) ** rows) / woken if share else 0
    read = decoder.weight_bytes_per_token * (1 - share + share * experts)
    read += pages_of(step) * len(plan.cache.groups) * decoder.footprint.pages.page_bytes
    multiplied = rows * decoder.flops_per_token
    for count, cached, new in step:
        before, after = (
            costs.attention_flops(decoder.spec.graph, n) for n in (cached, cached + new)
        )
        multiplied += count * (after - before)
    return read, multiplied
