"""One stream's decode rate at several lengths of context, on dummy weights and on a CPU.

    python benchmarks/contexts.py FOLDER quantization=int4 --contexts 16 8000

FOLDER needs only a config.json. The KV cache is filled with made-up values, so no prompt is
computed, and steps go straight to the runner. Each round measures the ceilings and then every
context. Attention's share of the FLOP/s is over the time that a context adds to the first.
"""

import argparse
import random
import statistics
import time
from array import array

import numpy as np

from stoker import EngineArgs
from stoker.backends.cpu.ceilings import measure_ceilings
from stoker.contracts.batch import Sampling, Span
from stoker.contracts.cache import pages_for
from stoker.graph.ops import Attention
from stoker.loader.start import preflight


def load(decoder, num_pages):
    executable, source = decoder.executables[0], decoder.model.binding.dummy_source(0)
    runner = executable.load(source, num_pages * len(executable.pages.groups), int, num_slots=1)
    _weights, _workspace, pool, _states = runner._regions
    # Bytes that are small, normal numbers in every type of cache.
    pool.bytes[:] = np.random.default_rng(0).integers(0x38, 0x3C, len(pool.bytes), np.uint8)
    groups = range(len(executable.pages.groups))
    return runner, [array("i", range(n * num_pages, (n + 1) * num_pages)) for n in groups]


def step_seconds(runner, tables, context, steps, has_state):
    tokens, times = array("i", [0] * (context + 1)), []
    for _ in range(steps):
        tokens[context] = random.randrange(1000)  # so that it chooses other experts
        span = Span(tokens, 1, context, context + 1, context, tables, Sampling())
        span.state_writes = [(span.end, 0)] * has_state
        began = time.perf_counter()
        runner.submit([span])
        runner.collect()
        times.append(time.perf_counter() - began)
    return statistics.mean(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("settings", nargs="*", metavar="KEYWORD=VALUE", help="of EngineArgs")
    parser.add_argument("--contexts", type=int, nargs="+", default=[16, 8000])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=32)
    args = parser.parse_args()
    longest = max(args.contexts) + 1
    settings = {"load_format": "dummy", "device": "cpu", "max_model_len": longest}
    settings |= dict(each.split("=") for each in args.settings)
    problems, planned = preflight(EngineArgs(args.model, **settings), config_suffices=True)
    problems.raise_if_any()
    decoder, engine = planned.decoder, planned.args
    runner, tables = load(decoder, pages_for(longest))
    has_state, floats = bool(decoder.cache.num_slots), {None: 1}

    rounds = []
    for _ in range(args.rounds):
        ceilings = measure_ceilings(
            engine.isa, planned.dtype, engine.threads, floats, statistics.median
        )
        times = [step_seconds(runner, tables, n, args.steps, has_state) for n in args.contexts]
        rounds.append((*ceilings, *times))
    bandwidth, peak, *times = map(statistics.median, zip(*rounds, strict=True))

    def flops(context):
        layers = decoder.spec.graph.of_type(Attention)
        return sum(layer.flops_per_key * min(context, layer.window or context) for layer in layers)

    rate = 1 / times[0]
    read = rate * decoder.weight_bytes_per_token / bandwidth
    print(f"{args.contexts[0]:,}: {rate:.1f} tokens/s, {read:.0%} of {bandwidth / 1e9:.0f} GB/s")
    for context, seconds in zip(args.contexts[1:], times[1:], strict=True):
        multiplied = (flops(context) - flops(args.contexts[0])) / (seconds - times[0]) / peak
        print(
            f"{context:,}: {1 / seconds:.1f} tokens/s, {times[0] / seconds:.0%} of the first; "
            f"attention at {multiplied:.0%} of {peak / 1e9:.0f} GFLOP/s"
        )


if __name__ == "__main__":
    main()
