"""Decides how many draft tokens a step should check.

Drafts never change the output, so this is only about time. In units of a step with one row, a step
takes `1 + row_cost * (rows - 1)`, plus the time to read the further experts that those rows wake. A
draft is worth its row if its chance of being accepted, over what it adds to that time, beats the
rate that the step has without it.
"""

from __future__ import annotations

import logging
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from operator import itemgetter
from typing import NamedTuple, Protocol, runtime_checkable

from stoker.contracts.runner import Tag
from stoker.engine.sequence import SequenceState
from stoker.errors import EngineError

_MARGIN = 1.1  # for what a draft costs outside the runner
_FIRST_ROW_COST = 0.1
# At most, so that the surest drafts are still tried, and a wrong estimate can mend itself.
_LEAST_ROW_COST, _MOST_ROW_COST = 0.02, 0.7


class Experts(NamedTuple):
    """What a model's routed experts add to the time of a step, if each row picks at random.

    The first few rows wake almost only new experts, and in a large step all are read anyway.
    """

    share: float = 0.0  # of a step with one row
    woken: float = 1.0  # the share of the experts that one row wakes

    def time(self, num_rows: int) -> float:
        """For the experts that the first row has left asleep."""
        return self.share * ((1 - (1 - self.woken) ** num_rows) / self.woken - 1)


class Drafter(Protocol):
    """A source of draft tokens.

    With async scheduling, a sequence's `tokens` may end in some that are still being checked and
    sampled, and it drafts beyond those.
    """

    step_cost: float  # of one more draft for each sequence, as a share of the model's step

    def chances(self, sequence: SequenceState, limit: int, floor: float) -> list[float]:
        """That the first draft is accepted, the first two, and so on, while above `floor`."""

    def draft(self, counts: Mapping[SequenceState, int]) -> Mapping[SequenceState, Sequence[int]]:
        """Up to so many tokens for each, straight after `chances`."""

    def forget(self, sequence: SequenceState) -> None: ...

    def sleep(self, tags: Collection[Tag]) -> None:
        """As a runner does, once every sequence is forgotten."""

    def wake(self, tags: Collection[Tag]) -> None: ...

    def close(self) -> None: ...


@runtime_checkable
class Guesser(Drafter, Protocol):
    """A drafter that works on the device, behind the step in flight. `draft` gives placeholders."""

    def collect(self) -> Mapping[SequenceState, Sequence[int]]:
        """The true drafts, once that step has been accepted. There may be fewer."""


class Speculator:
    """The cost model that shares a step's spare rows among the drafts that are offered.

    Call `propose` as the last thing before each step, and `step_done` first thing after it.
    """

    def __init__(
        self,
        drafter: Drafter,
        max_drafts: int,
        clock: Callable[[], float] = time.perf_counter,
        experts: Experts = Experts(),  # noqa: B008 (it is a tuple)
    ) -> None:
        self.drafter = drafter
        self._guesser = drafter if isinstance(drafter, Guesser) else None
        self._max_drafts = max_drafts
        self._clock, self._experts = clock, experts
        self._began: deque[float] = deque()  # of each step in flight
        self._last_end = 0.0
        self._last_step = (0, 0, 0.0)  # sequences, rows and seconds
        self._row_costs = deque([_FIRST_ROW_COST] * 3, maxlen=15)
        self._row_cost = _FIRST_ROW_COST

    def propose(
        self,
        decodes: Sequence[SequenceState],
        num_rows: int,
        rows_left: int,
        make_room: Callable[[SequenceState, int], int] = lambda _, count: count,
    ) -> Mapping[SequenceState, Sequence[int]]:
        """Drafts for some of the sequences that sample a token in a step of `num_rows` so far.

        `make_room` gives a sequence cache for up to so many drafts, and returns how many fit.
        """
        try:
            wanted = self._counts(decodes, num_rows, rows_left) if decodes and rows_left else {}
            counts = {each: fit for each in wanted if (fit := make_room(each, wanted[each]))}
            drafts = self.drafter.draft(counts) if counts else {}
        except EngineError:  # the runner that holds a head has failed, and the model with it
            raise
        except Exception:  # a guess is not worth a request
            message = "Drafting has failed, so this step's requests go on without it."
            logging.getLogger("stoker").exception(message)
            drafts = {}
            for sequence in decodes:
                sequence.may_draft = False
                self.drafter.forget(sequence)
        self._began.append(self._clock())
        return drafts

    def collect(self) -> Mapping[SequenceState, Sequence[int]]:
        """The drafts that the newest step has only placeholders for. It begins as they are made."""
        if drafts := self._guesser.collect() if self._guesser else {}:
            self._last_end = self._clock()
        return drafts

    def step_done(self, num_sequences: int, num_rows: int, *, queues: bool = False) -> None:
        """`num_sequences` is 0 for a step with part of a prompt in it. If the runner `queues`
        steps, one begins only as the last ends.

        What a row costs depends on the processor, the weights' format, the model and the context.
        Two steps in a row that differ only in their drafts measure it.
        """
        began, self._last_end = max(self._began.popleft(), self._last_end * queues), self._clock()
        step = (num_sequences, num_rows, self._last_end - began)
        last, self._last_step = self._last_step, step
        if not num_sequences or num_sequences != last[0] or num_rows == last[1]:
            return
        (_, few, short), (_, many, long) = sorted((last, step))
        excess = long * (1 + self._experts.time(few)) - short * (1 + self._experts.time(many))
        divisor = short * (many - 1) - long * (few - 1)
        self._row_costs.append(excess / divisor if divisor > 0 else 1.0)
        median = sorted(self._row_costs)[len(self._row_costs) // 2]
        self._row_cost = min(max(median, _LEAST_ROW_COST), _MOST_ROW_COST)

    def _counts(
        self, decodes: Sequence[SequenceState], num_rows: int, rows_left: int
    ) -> dict[SequenceState, int]:
        drafter = self.drafter
        tokens = float(num_rows)
        duration = 1 + self._row_cost * (num_rows - 1) + self._experts.time(num_rows)
        drafting = drafter.step_cost * (self._row_cost + (1 - self._row_cost) / len(decodes))

        def price_after(rows: int) -> float:
            waking = self._experts.time(rows + 1) - self._experts.time(rows)
            return _MARGIN * (min(self._row_cost + waking, _MOST_ROW_COST) + drafting)

        floor = price_after(num_rows) * tokens / duration
        if floor >= 1:
            return {}
        offers = [
            (chance, each)
            for each in decodes
            for chance in drafter.chances(
                each, min(self._max_drafts, each.room_after_sample), floor
            )
        ]
        offers.sort(key=itemgetter(0), reverse=True)
        counts: dict[SequenceState, int] = {}
        for rows, (chance, sequence) in enumerate(offers[:rows_left], num_rows):
            price = price_after(rows)
            if chance * duration <= price * tokens:
                break
            counts[sequence] = counts.get(sequence, 0) + 1
            tokens += chance
            duration += price
        return counts
