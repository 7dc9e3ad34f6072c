"""Sizes steps in time, so that streams keep flowing while prompts are computed.

A step's time is taken as a sum of four amounts, each at a price that is learned while serving:

    weights   the passes over them: 1, and more as further rows wake experts
    rows      the tokens computed
    products  of each row with each key that it attends to
    keys      those that each span reads, once for all its rows

The last two are counted by their arithmetic, in rows.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from math import exp, log
from operator import attrgetter, mul

from stoker.contracts.batch import Batch
from stoker.engine.spec_decode.speculator import Experts

# Prompts get this many times what reading the weights takes, or they would waste the processor.
_LEAST_CHUNK_OVER_WEIGHTS = 8
_TYPICAL_CHUNK = 128  # rows, for the experts that a chunk wakes

_FIRST_PRICES = (8.0, 1.0, 1.0, 4.0)  # only their ratios count
_LARGEST_SURPRISE = 2.0  # a step that was held up counts as at most so many times too slow
# Variances of logarithms: of a step's time, and of a step's drift in all prices and in each alone.
_NOISE, _COMMON_DRIFT, _OWN_DRIFT = 0.02, 0.002, 0.00005

_media, _run = attrgetter("media"), attrgetter("start", "end")


class Pacer:
    """The cost model that tells how much of a prompt fits between two tokens of a stream.

    Call `step_began` as the last thing before each step, and `step_done` first thing after it.
    """

    def __init__(
        self,
        target_seconds: float,
        key_costs: Mapping[int | None, float],  # by window: the arithmetic of one key, in rows
        experts: Experts = Experts(),  # noqa: B008 (it is a tuple)
        stages: int = 1,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._target, self._key_costs = target_seconds, key_costs
        self._experts, self._clock = experts, clock
        self._prices = _Prices()
        self._in_flight: deque[tuple[float, list[float]]] = deque()
        self._ends = deque([0.0] * stages, maxlen=stages)  # of the last steps

    def seconds_for_prompts(self, contexts: Iterable[int]) -> float:
        """What the target leaves beside streams of these lengths, but at least half of a step."""
        streams = self._prices.of(self._amounts([(each - 1, each) for each in contexts]))
        weights = self._prices.of([self._passes(_TYPICAL_CHUNK), 0, 0, 0])
        return max(self._target - streams, streams, _LEAST_CHUNK_OVER_WEIGHTS * weights)

    def row_seconds(self, position: int) -> float:
        """What one more row of a prompt takes, from this position on. 0 until that is known."""
        return self._prices.of([0, 1, self._keys(position), 0])

    def step_began(self, batch: Batch) -> None:
        # A tower's time says nothing of the prices.
        has_tower = any(item.cost for media in filter(None, map(_media, batch)) for item in media)
        runs = [] if has_tower else [*map(_run, batch)]
        self._in_flight.append((self._clock(), self._amounts(runs)))

    def step_done(self) -> None:
        """A step that was submitted behind others began when the runner had room for it."""
        (began, amounts), now = self._in_flight.popleft(), self._clock()
        seconds = now - max(began, self._ends[0])
        self._ends.append(now)
        if amounts[1] and seconds > 0:
            self._prices.learn(amounts, seconds)

    def _amounts(self, runs: Sequence[tuple[int, int]]) -> list[float]:
        """Each row of a run is taken to see as many keys as the one in its middle."""
        counts = [end - start for start, end in runs]
        middles, products, keys = [(start + end) // 2 for start, end in runs], 0.0, 0.0
        for window, cost in self._key_costs.items():
            seen = [min(each, window) for each in middles] if window else middles
            products += cost * sum(map(mul, counts, seen))
            keys += cost * sum(seen)
        return [self._passes(rows := sum(counts)), rows, products, keys]

    def _passes(self, rows: int) -> float:
        return 1 + self._experts.time(max(rows, 1))

    def _keys(self, position: int) -> float:
        costs = self._key_costs.items()
        return sum(cost * min(position, window or position) for window, cost in costs)


class _Prices:
    """An extended Kalman filter over the prices' logarithms, which keeps them positive.

    It remembers what earlier steps have settled, so a run of steps that are all alike cannot
    shift time from one amount to another.
    """

    def __init__(self) -> None:
        self._seconds: list[float] = []
        numbers = range(len(_FIRST_PRICES))
        self._covariance = [[float(i == j) for j in numbers] for i in numbers]

    def of(self, amounts: list[float]) -> float:
        return float(sum(map(mul, self._seconds, amounts)))

    def learn(self, amounts: list[float], seconds: float) -> None:
        if not self._seconds:
            unit = seconds / sum(map(mul, _FIRST_PRICES, amounts))
            self._seconds = [unit * price for price in _FIRST_PRICES]
        expected = self.of(amounts)
        shares = [part / expected for part in map(mul, self._seconds, amounts)]
        blame = [sum(map(mul, row, shares)) for row in self._covariance]
        variance = sum(map(mul, blame, shares)) + _NOISE
        surprise = log(min(max(seconds / expected, 1 / _LARGEST_SURPRISE), _LARGEST_SURPRISE))
        for i, row in enumerate(self._covariance):
            gain = blame[i] / variance
            self._seconds[i] *= exp(gain * surprise)
            row[:] = [
                each - gain * other + _COMMON_DRIFT for each, other in zip(row, blame, strict=True)
            ]
            row[i] += _OWN_DRIFT if row[i] < 1 else 0  # or the doubt of an idle price has no bound
