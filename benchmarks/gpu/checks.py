"""The parts that pass or fail: whole models, the server, memory, and the GPU's other users."""

import json
import os
import platform
import random
import re
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib.metadata import version

import torch

from benchmarks import traffic
from benchmarks.gpu.reference import Reference
from stoker import LLM, SamplingParams
from stoker.backends.torch.link import TorchLink
from stoker.backends.torch.opening import open_device
from stoker.backends.torch.selftest.suite import Setup
from stoker.config.engine import EngineArgs
from stoker.graph import ops
from stoker.graph.shard import ParallelLayout
from stoker.loader.memory import GPU_RESERVE_BYTES, OWN_CONTEXT_BYTES
from stoker.machine import usable_cores
from tests.support.internals import plan_of, stats_of

GIB = 1 << 30
MIXED = [1, 15, 16, 17, 100, 300, 700]  # lengths of prompts


def machine(rig):
    """What this is. Planning for ranks must leave the GPU to them."""
    packages = {name: version(name) for name in ("torch", "triton", "transformers")}
    rig.note("software", python=platform.python_version(), cores=usable_cores(), **packages)
    rig.note("GPU", name=rig.open_gpu().identity)
    backend = open_device(EngineArgs("none", backend="torch"), Setup("cuda:0"), [], plans_only=True)
    assert not isinstance(backend, tuple), backend
    rig.note("memory", gibibytes=backend.memory().total / GIB)
    assert rig.is_rehearsal or not torch._C._cuda_hasPrimaryContext(0)


def real_width(rig, model):
    rig.open_gpu()
    reference = Reference(rig, model)
    llm = reference.start()
    reference.check("one long", reference.generate(llm, [3000], 64, scores_prompts=True))
    lengths = [2100, *MIXED] + [40] * rig.sequences(64)
    reference.check("a ragged batch", reference.generate(llm, lengths, 24, scores_prompts=True))


def full_cache(rig, model):
    """Sequences outgrow the cache, and are preempted and computed again."""
    rig.open_gpu()
    reference = Reference(rig, model)
    config = reference.narrow.config
    token_bytes = 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    room = 64 if rig.is_rehearsal else 4096
    llm = reference.start(kv_cache_memory_bytes=room * token_bytes, max_model_len=room * 3 // 4)
    reference.check("preempted", reference.generate(llm, [200] * rig.sequences(32), 300))
    rig.note("preemptions", count=stats_of(llm).num_preemptions)
    assert stats_of(llm).num_preemptions


def sleep_and_wake(rig, model):
    rig.open_gpu()
    reference = Reference(rig, model)
    llm = reference.start()
    reference.check("before", reference.generate(llm, MIXED, 16))
    llm.sleep(1)
    llm.wake_up()
    reference.check("woken", reference.generate(llm, MIXED, 16))
    llm.sleep(2)
    llm.wake_up(["weights"])
    llm.update_weights(reference.narrow.named_parameters())
    llm.wake_up(["kv_cache"])
    reference.check("updated from the GPU", reference.generate(llm, MIXED, 16))


def beside_a_trainer(rig, model):
    """Graphs are captured and replayed while another thread does what docs/gpu.md allows."""
    rig.open_gpu()
    reference, x = Reference(rig, model), torch.randn(512, 512, device=rig.device)

    def launch():
        return (x @ x).relu().sum().item()

    def draw_and_wait():
        torch.nn.functional.dropout(x)
        torch.get_device_module(rig.device).synchronize()

    with _repeating(launch):
        results = reference.generate(reference.start(), MIXED, 16)
    reference.check("captured beside launches", results)
    llm = reference.start(cudagraph_capture_at_start=True)
    if not rig.is_rehearsal:  # as `torch.compile` does
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
    untouched = [torch.ones(1 << bits, device=rig.device) for bits in range(10, rig.tokens(25))]
    with _repeating(draw_and_wait):
        results = reference.generate(llm, MIXED, 16)
    reference.check("replayed beside a trainer", results)
    assert all(each.eq(1).all() for each in untouched), "a graph wrote to memory that was freed"


@contextmanager
def _repeating(work):
    def repeat():
        while not is_over.wait(0.0005):
            work()

    is_over = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        thread = pool.submit(repeat)
        try:
            yield
        finally:
            is_over.set()
    thread.result()


def server(rig, model):
    """The soak's chats, tools, schemas and completions at once, beside a regex and with drafts."""
    rng, digits = random.Random(0), "[0-9]{9}"
    requests = [traffic.seeded_request(rng)[1:] for _ in range(8 if rig.is_rehearsal else 96)]
    bound = {"prompt": "a", "max_tokens": 12, "structured_outputs": {"regex": digits}}
    requests.insert(5, (traffic.COMPLETIONS, bound))
    folder = rig.folder(rig.config(model))
    settings = {"load_format": "dummy", "kv_cache_memory_bytes": GIB, "max_model_len": 4096}
    for drafts in "none", "ngram":
        with (
            rig.server(folder, **settings, speculative_config={"method": drafts}) as address,
            ThreadPoolExecutor(32) as pool,
        ):
            replies = list(pool.map(lambda each: traffic.exchange(address, *each), requests))
            assert traffic.exchange(address, "/health").status == 200
        for reply in replies:
            assert reply.status == 200, reply
            assert (said := reply.answer())["0 finish_reason"] != "error", said
            assert not said["error"] and said["last"] == "[DONE]", said
        [choice] = json.loads(replies[5].body)["choices"]
        assert re.fullmatch(digits, choice["text"]), choice
        rig.note(f"drafts: {drafts}", replies=len(replies))


def nccl(rig):
    """A world of one exchanges nothing, but connects, is captured and is replayed."""
    gpu = rig.open_gpu()
    meeting, _ = tempfile.mkstemp()
    link = TorchLink(os.dup(meeting), ParallelLayout(), 0, rig.device, ordered=False)
    rows = ops.Embed(ops.Weight("table", (8, 4096)))

    def exchange():
        summed = link.exchange(ops.AllReduce(rows), 2 * x)
        return link.exchange(ops.AllGather(rows, (rows.width,)), summed)

    with gpu.running():
        x = torch.ones(8, rows.width, dtype=torch.bfloat16, device=rig.device)
        assert exchange().eq(2).all()
        if not rig.is_rehearsal:  # Gloo has no watchdog, and the fake records no exchange
            link.settle()
            replay, result = gpu.recorder().capture(exchange)
            x.fill_(3)
            replay()
            assert result.eq(6).all()
    rig.note("exchanges", backend=torch.distributed.get_backend())


def peak_memory(rig, model):
    """With every default: the costliest steps, a cache filled to its last page, and sleep."""
    rig.open_gpu()
    llm = LLM(rig.folder(rig.config(model)), **rig.settings(load_format="dummy"))
    decoder, rng = plan_of(llm).decoder, random.Random(0)

    def generate(count, length, **params):
        ids = range(3, plan_of(llm).vocab_size)
        prompts = [{"prompt_token_ids": rng.choices(ids, k=length)} for _ in range(count)]
        results = llm.generate(prompts, SamplingParams(ignore_eos=True, **params), use_tqdm=False)
        assert {result.outputs[0].finish_reason for result in results} == {"length"}

    def probe():
        """The same steps, on whichever pages come next."""
        prompt = {"prompt_token_ids": list(range(3, 300)), "cache_salt": str(rng.random())}
        params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=0)
        return llm.generate(prompt, params, use_tqdm=False)[0].outputs[0].cumulative_logprob

    first, length = probe(), rig.tokens(8000)
    costly = {"top_p": 0.9, "repetition_penalty": 1.1, "logprobs": 20, "max_tokens": 4}
    for count in 2, 7, 30, 100, 256:
        generate(rig.sequences(count), rig.tokens(32), **costly)
    generate(1, length, prompt_logprobs=5, max_tokens=1)
    for _ in range(8):
        generate(rig.sequences(decoder.cache_tokens // (8 * length) + 1), length, max_tokens=1)
        assert probe() == first, "other pages gave other logprobs"

    sizes = decoder.footprint
    planned = sizes.weight_bytes + sizes.workspace_bytes + decoder.cache_bytes
    peak, _, outside = _memory(rig)
    rig.note("GiB", planned=planned / GIB, peak=peak / GIB, outside_torch=outside / GIB)
    began = time.perf_counter()
    llm.sleep(1)
    slept, (_, kept, _) = time.perf_counter(), _memory(rig)
    llm.wake_up()
    seconds = {"sleep_seconds": slept - began, "wake_seconds": time.perf_counter() - slept}
    rig.note("sleep", kept_gibibytes=kept / GIB, **seconds)
    assert probe() == first, "waking gave other logprobs"
    assert peak <= planned and outside <= OWN_CONTEXT_BYTES + GPU_RESERVE_BYTES
    assert kept <= planned / 50


def _memory(rig):
    """The most that torch has held of the GPU, what it holds, and what else is in use."""
    held = torch.cuda.memory_reserved()
    free, total = (0, 0) if rig.is_rehearsal else torch.cuda.mem_get_info()
    return torch.cuda.max_memory_reserved(), held, total - free - held
