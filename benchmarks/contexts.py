"""One stream's decode rate at several lengths of context, on dummy weights and on a CPU.

    python benchmarks/contexts.py FOLDER quantization=int4 --contexts 16 8000

FOLDER needs only a config.json. The KV cache is filled with made-up values, so no prompt is
computed, and steps go straight to the runner. With `--rows`, a step is a prompt's chunk of so many
tokens. Each round measures the ceilings and then every context. Attention's share of the FLOP/s,
with any indexers', is over the time that a context adds to the first.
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
from stoker.graph.costs import attention_flops, key_work
from stoker.loader.start import preflight


def load(decoder, num_pages):
    executable, source = decoder.executables[0], decoder.model.binding.dummy_source(0)
    runner = executable.load(source, num_pages * len(executable.pages.groups), int, num_slots=1)
    _weights, _workspace, pool, _states = runner._regions
    # Bytes that are small, normal numbers in every type of cache.
    pool.bytes[:] = np.random.default_rng(0).integers(0x38, 0x3C, len(pool.bytes), np.uint8)
    groups = range(len(executable.pages.groups))
    return runner, [array("i", range(n * num_pages, (n + 1) * num_pages)) for n in groups]


def step_seconds(runner, tables, context, has_state, args):
    end = context + args.rows
    tokens, times = array("i", [0] * end), []
    for _ in range(args.steps):
        for position in range(context, end):
            tokens[position] = random.randrange(1000)  # so that it chooses other experts
        span = Span(tokens, 1, context, end, end - 1, tables, Sampling())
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
    parser.add_argument("--rows", type=int, default=1)
    args = parser.parse_args()
    longest = max(args.contexts) + args.rows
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
        times = [step_seconds(runner, tables, n, has_state, args) for n in args.contexts]
        rounds.append((*ceilings, *times))
    bandwidth, peak, *times = map(statistics.median, zip(*rounds, strict=True))

    def flops(context):
        """The last row goes through all layers, and the others only as far as a prompt's do."""
        graph, earlier = decoder.spec.graph, context + args.rows - 1
        last = sum(x.flops * min(earlier, x.window or earlier) for x in key_work(graph.nodes))
        return last + attention_flops(graph, earlier) - attention_flops(graph, context)

    read = decoder.weight_bytes_per_token / times[0] / bandwidth
    of_memory = f", {read:.0%} of {bandwidth / 1e9:.0f} GB/s" * (args.rows == 1)
    print(f"{args.contexts[0]:,}: {args.rows / times[0]:.1f} tokens/s{of_memory}")
    for context, seconds in zip(args.contexts[1:], times[1:], strict=True):
        multiplied = (flops(context) - flops(args.contexts[0])) / (seconds - times[0]) / peak
        print(
            f"{context:,}: {args.rows / seconds:.1f} tokens/s, {times[0] / seconds:.0%} of the "
            f"first; attention at {multiplied:.0%} of {peak / 1e9:.0f} GFLOP/s"
        )


if __name__ == "__main__":
    main()
