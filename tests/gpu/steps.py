"""Steps of any shape for a runner, with no scheduler."""

import itertools
import random
from array import array
from typing import NamedTuple

from stoker.contracts.batch import Sampling, Span
from stoker.contracts.cache import NO_SLOT, pages_for

GREEDY = Sampling()


class Alike(NamedTuple):
    """Sequences of one length. A step is a list of these."""

    count: int
    cached: int  # tokens of each, before the step
    rows: int = 1


def pages_of(step):
    """In each cache group."""
    return sum(count * pages_for(cached + rows) for count, cached, rows in step)


def batches(step, cache, limits, vocab_size, sampling=GREEDY):
    """Those that fill the cache with random tokens, and last the step, which may be repeated."""
    assert len(cache.groups) * pages_of(step) <= cache.num_pages, "the cache is too small"
    free, rng = itertools.count(), random.Random(0)
    filling, last = [[]], []

    def span(start, end):
        """A sequence's state goes to and fro between two slots."""
        made = Span(tokens[:end], min(end, cached or end), start, end, end - 1, tables, sampling)
        if cache.num_slots:
            slots.reverse()
            made.state_slot, made.state_writes = slots[0] if start else NO_SLOT, [(end, slots[1])]
        return made

    room = limits.max_tokens
    for number, (_, cached, rows) in enumerate(each for each in step for _ in range(each.count)):
        tokens = array("i", rng.choices(range(vocab_size), k=cached + rows))
        tables = [array("i", itertools.islice(free, pages_for(len(tokens)))) for _ in cache.groups]
        slots = [2 * number, 2 * number + 1]
        for start in range(0, cached, limits.max_tokens):
            end = min(cached, start + limits.max_tokens)
            if end - start > room:
                filling.append([])
                room = limits.max_tokens
            filling[-1].append(span(start, end))
            room -= end - start
        last.append(span(cached, cached + rows))
    return [*filter(None, filling), last]


def run(runner, some_batches):
    """With two in flight, as the engine has them."""
    for number, batch in enumerate(some_batches):
        runner.submit(batch)
        if number:
            runner.collect()
    return runner.collect() if some_batches else []
