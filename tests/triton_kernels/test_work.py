"""How Llama-3.1-8B's attention is divided on an H100. Only the kernel that makes the list runs."""

import random
from itertools import accumulate

import pytest
import torch

from stoker.backends.torch.interface import Cache, Sequences
from stoker.backends.torch.triton import attention_tiles, launching, work
from tests.triton_kernels.comparing import integers

pytestmark = pytest.mark.slow

LONG, KV_HEADS = 32_768, 8
H100 = launching.GpuProperties(132, 227 << 10)


@pytest.fixture(autouse=True)
def h100(monkeypatch):
    monkeypatch.setattr(attention_tiles, "gpu_properties", lambda device: H100)


def short(count, rows=1):
    """Each sequence is a range of positions."""
    starts = random.Random(count).choices(range(50, 400), k=count)
    return [range(start, start + rows) for start in starts]


def divided(spans, window=None, padding=0, **options):
    """For each launch: its settings, its work and its items. Each list is checked to be right."""
    spans = [*spans, *[range(0)] * padding]
    positions = [position for span in spans for position in span]
    starts, on_device = [0, *accumulate(map(len, spans))], integers(positions + [0] * padding)
    max_rows = max(map(len, spans))
    step = Sequences(integers(starts), on_device, on_device, None, None, max_rows, 4 * LONG)
    queries = torch.empty(1, 32 * 128, dtype=torch.bfloat16)
    cache, found, keys = Cache(queries.new_empty((1, 16, 2, KV_HEADS, 128))), [], {}
    for launch in attention_tiles.launches(queries, cache, max_rows, window, **options):
        listed = work.divide(step, launch.division)
        items = listed.items[: listed.counts[0]].tolist()
        for sequence, top, rows, start, end, _ in items:
            assert starts[sequence] <= top < top + rows <= starts[sequence + 1]
            keys.setdefault(range(top, top + rows), []).append((start, end))
        used = 0
        for _, rows, place, parts in listed.splits[: listed.counts[1]].tolist():
            assert place >= used
            used = place + rows * parts
        assert used <= listed.part_rows
        found += [(launch, listed, items)] * bool(items)

    assert sorted(row for tile in keys for row in tile) == list(range(len(positions)))
    for tile, ranges in keys.items():
        oldest = max(positions[tile[0]] - window + 1, 0) if window else 0
        if options.get("chunked"):
            oldest = positions[tile[0]] // window * window
        firsts, ends = zip(*ranges, strict=True)
        assert [*firsts, positions[tile[-1]] + 1] == [oldest, *ends]
    return found


def keys_read(items):
    return [end - start for *_, start, end, _ in items]


RAGGED = {
    "one among 64": ([range(LONG, LONG + 1), *short(64)], None),
    "one among 256": ([*short(256), range(LONG, LONG + 1)], None),
    "alone": ([range(LONG, LONG + 1)], None),
    "a cached prefix": ([range(LONG, LONG + 20)], None),
    "a cached prefix among decoders": ([*short(64), range(LONG, LONG + 20)], None),
    "a cached prefix among prompts": ([range(LONG, LONG + 20), *short(20, 20)], None),
    "a decoder beside a prompt": ([range(LONG, LONG + 1), range(100)], None),
    "a window": ([range(LONG, LONG + 1), *short(64)], 4096),
    "a window and a cached prefix": ([range(LONG, LONG + 20), *short(64)], 4096),
    "3 drafts": ([range(LONG, LONG + 4), *short(64, 4)], None),
    "7 drafts": ([range(LONG, LONG + 8), *short(63, 8)], None),
}


@pytest.mark.parametrize("padding", [0, 40])
@pytest.mark.parametrize(("spans", "window"), RAGGED.values(), ids=RAGGED)
def test_the_longest_program_reads_at_most_twice_the_mean(spans, window, padding):
    for _, _, items in divided(spans, window, padding):
        lengths = keys_read(items)
        assert max(lengths) <= 2 * sum(lengths) / len(lengths)


@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize("name", [name for name in RAGGED if "window" not in name])
def test_a_long_context_is_spread_over_the_gpu(name, invariant):
    for _, _, items in divided(*RAGGED[name], invariant=invariant):
        assert max(keys_read(items)) <= LONG * KV_HEADS / H100.multiprocessors


@pytest.mark.parametrize("spans", [short(256), [range(2048)], [range(LONG, LONG + 2048)]])
def test_a_step_that_is_even_and_fills_the_gpu_is_not_split(spans):
    [(_, listed, items)] = divided(spans)
    assert len(items) * KV_HEADS >= 2 * H100.multiprocessors
    assert listed.counts[1] == 0


def test_a_tile_stays_whole_if_its_segments_find_no_room(monkeypatch):
    monkeypatch.setattr(attention_tiles, "PARTS_BYTES", 4 << 20)
    [(_, listed, _)] = divided([range(LONG, LONG + 1)] * 3, invariant=True)
    assert listed.counts[1] == 1


@pytest.mark.parametrize("seed", range(12))
def test_any_step_fits_its_list_and_is_even_in_blocks(seed):
    """The interpreter checks each address, and `divided` that each key is read once."""
    chance = random.Random(seed)
    starts = [int(LONG ** chance.random()) for _ in range(chance.choice([1, 5, 60, 300]))]
    spans = [range(start, start + chance.choice([0, *[1] * 9, 3, 40])) for start in starts]
    window = chance.choice([None, None, 1000, 8192])
    options = {"chunked": window == 8192, "invariant": seed % 4 == 3}
    for launch, _, items in divided([*spans, range(1)], window, seed, **options):
        unit, least = launch.division.unit, launch.division.least_units
        units = [-(-end // unit) - start // unit for *_, start, end, _ in items]
        if not options["invariant"]:
            assert max(units) <= max(2 * sum(units) / len(units), least)
