"""Times one op's launches in real steps, beside torch's own, under each setting of `knobs.py`."""

import time
from contextlib import ExitStack
from importlib import import_module
from unittest.mock import patch

import torch
from torch.nn import functional
from triton.errors import TritonError

from benchmarks.gpu.knobs import STEPS, SWEEPS
from stoker.backends.torch.interface import Sequences
from stoker.backends.torch.kernel_set import kernel as launcher
from tests.gpu.cases import LIMITS, Case, load_case
from tests.gpu.steps import batches, run

COPIES = 4  # of the two layers' launches in one graph, as a step plans attention once for all
REPLAYS = 5
TOLERANCE = 0.02  # of the result's norm


def kernel(rig, name, varies=True):
    gpu, sweep, calls, wrong = rig.open_gpu(interpreted=True), SWEEPS[name], [], []

    def recording(op):
        def record(*arguments, **keywords):
            calls.append((arguments, keywords))
            return launcher(op)(*arguments, **keywords)

        return record if op == sweep.op else launcher(op)

    # With its own vocabulary, the head would outweigh both layers.
    config = rig.config(sweep.model, is_shallow=True) | {"vocab_size": rig.tokens(1024)}
    steps = {label: rig.step(STEPS[label]) for label in sweep.knobs}
    if rig.is_rehearsal:  # the interpreter is slow
        steps = dict(list(steps.items())[:1])
    runner, cache = load_case(Case(sweep.model, sweep.form), config, steps.values(), gpu, recording)
    for label, step in steps.items():
        for batch in batches(step, cache, LIMITS, config["vocab_size"]):
            calls.clear()
            run(runner, [batch])
        with gpu.running():
            wrong += _sweep_step(rig, gpu, label, sweep, step, calls, sweep.knobs[label] * varies)
    assert not wrong, f"these settings change the result: {wrong}"


def _sweep_step(rig, gpu, label, sweep, step, calls, settings):
    """Notes the times, and yields the settings that give another result."""

    def launches(copies):
        plans = {}

        def own(x):
            return x._replace(plans=plans) if isinstance(x, Sequences) else x

        return [launcher(sweep.op)(*map(own, x), **keywords) for x, keywords in calls * copies]

    expected, usual = launches(1), _ms(rig, gpu, launches)
    if sweep.op == "attend":
        yardstick = {"sdpa_ms": _ms(rig, gpu, _sdpa(calls, step))}
    else:
        yardstick = {"cublas_ms": _ms(rig, gpu, _cublas(calls, expected))}
    rig.note(label, ms=usual, **yardstick)
    for setting in settings[:2] if rig.is_rehearsal else settings:
        name = f"{label}, {' '.join(f'{key}={value}' for key, value in setting.items())}"
        with _changed(sweep.module, setting):
            try:
                results = launches(1)
            except TritonError as error:
                rig.note(name, cannot_run=str(error)[-100:])
                continue
            ms = _ms(rig, gpu, launches)
        errors = [(x - y).norm() / y.norm() for x, y in zip(results, expected, strict=True)]
        rig.note(name, ms=ms, speedup=usual / ms)
        if not all(error <= TOLERANCE for error in errors):
            yield name


def _changed(module_name, setting):
    """A key in capitals is a constant of the module, and any other a field of its tiles."""
    stack, module = ExitStack(), import_module(f"stoker.backends.torch.triton.{module_name}")
    fields, tile = {key: value for key, value in setting.items() if key.islower()}, module._tile
    changes = {key: value for key, value in setting.items() if key.isupper()}
    changes["_tile"] = lambda *args, **options: tile(*args, **options)._replace(**fields)
    for key, value in changes.items():
        stack.enter_context(patch.object(module, key, value))
    return stack


def _ms(rig, gpu, work):
    """For two layers, replayed from a graph so that the host takes none of the time."""
    copies, replays = (COPIES, REPLAYS) if rig.rounds > 1 else (1, 1)
    work(1)
    gpu.trim()  # the earlier graphs' memory, which a capture cannot free
    replay, _ = gpu.recorder().capture(lambda: work(copies))
    times = []
    for _ in range(rig.rounds):
        gpu.mark()()
        began = time.perf_counter()
        for _ in range(replays):
            replay()
        gpu.mark()()
        times.append(time.perf_counter() - began)
    return 1000 * min(times) / (copies * replays)


def _cublas(calls, results):
    """Plain 16-bit products of the same sizes. For experts, that is as if all rows chose one."""
    pairs = []
    for ((x, *_), keywords), result in zip(calls, results, strict=True):
        outputs = result.shape[1] * (1 + keywords.get("gated", False))
        pairs.append([_random(x, size, x.shape[1]) for size in (len(result), outputs)])
    return lambda copies: [functional.linear(*pair) for pair in pairs * copies]


def _sdpa(calls, step):
    """On keys that lie in one piece, with a call for each length. Only a whole prompt is masked."""
    inputs = []
    for (queries, cache, *_), _ in calls:
        kv_heads, size = cache.entries.shape[-2:]
        for count, cached, rows in step:
            shapes = [(queries.shape[1] // size, rows), *[(kv_heads, cached + rows)] * 2]
            inputs.append(([_random(queries, count, *x, size) for x in shapes], not cached))
    attend = functional.scaled_dot_product_attention
    return lambda copies: [attend(*x, is_causal=m, enable_gqa=True) for x, m in inputs * copies]


def _random(like, *shape):
    return torch.randn(shape, dtype=like.dtype, device=like.device)
