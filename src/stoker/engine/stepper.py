"""Takes steps from the scheduler to the runner and back, and finds who is at fault if one fails."""

from __future__ import annotations

import logging
from array import array
from collections.abc import Callable
from dataclasses import replace
from typing import cast

from stoker.contracts.batch import Batch, Sample, Sampling, Span
from stoker.contracts.cache import PAGE_TOKENS
from stoker.contracts.runner import Encoding, Overlapping, Runner
from stoker.engine.messages import request_error
from stoker.engine.scheduler import Scheduler
from stoker.errors import EngineError


class Stepper:
    """The step loop's body: schedule, submit, collect.

    An exception from one of its methods means that the runner itself has failed.
    """

    def __init__(self, runner: Runner, scheduler: Scheduler) -> None:
        self._runner, self._scheduler = runner, scheduler

    def advance(self) -> bool:
        """Submit a step, complete one, or both. Returns whether any was completed."""
        scheduler = self._scheduler
        if scheduler.chunker.turn:
            self._encode()
            if not scheduler.has_work:
                return True
        if batch := scheduler.schedule():
            if scheduler.is_unsettled:
                return self._advance_in_halves(batch)
            if not self._try(self._runner.submit, batch):
                return True
            if scheduler.has_room:
                return False
        elif not scheduler.num_in_flight:
            if scheduler.chunker.turn:
                return True
            if scheduler.disk and scheduler.disk.is_restoring:
                scheduler.disk.exchange(self._runner, waits=True)
                return False
            raise RuntimeError("A request needs more pages than the whole cache has.")
        scheduler.complete(self._runner.collect())
        return True

    def drain(self, leave: int = 0) -> None:
        while self._scheduler.num_in_flight > leave:
            self._scheduler.complete(self._runner.collect())

    def _encode(self) -> None:
        """The tower's turn, on an item that was too much for the last step."""
        sequence, item, tokens = self._scheduler.chunker.take_turn()
        try:
            if sequence.is_live:
                cast(Encoding, self._runner).encode(item, tokens)
        except EngineError:
            raise
        except Exception as fault:
            self._scheduler.fail(sequence, request_error("the vision tower", fault))

    def _advance_in_halves(self, batch: Batch) -> bool:
        """Grammars move on while the runner computes the step that their masks are for."""
        runner = cast(Overlapping, self._runner)
        if self._try(runner.begin, batch):
            self._scheduler.complete(runner.collect())
            self._try(runner.finish, batch)
        return True

    def _try(self, launch: Callable[[Batch], None], batch: Batch) -> bool:
        """False if it has failed, and all steps have been completed in another way."""
        try:
            launch(batch)
        except EngineError:
            raise
        except Exception as fault:
            self._redo_apart(batch, fault)
            return False
        return True

    def _redo_apart(self, batch: Batch, fault: Exception) -> None:
        """Run the spans of a failed step one at a time, and withdraw those that fail again.

        A span may read pages that an earlier one fills. If that one is withdrawn, so is the reader,
        which then computes them itself.
        """
        to_write = [_pages_written(span) for span in batch]
        self.drain(leave=1)  # so no token is pending any more, and some sequences may have ended
        samples: list[Sample] = []
        withdrawn: dict[int, str | None] = {}
        unwritten: set[int] = set()
        for number, span in enumerate(batch):
            has_ended = self._scheduler.has_ended(number)
            if not has_ended and all(map(unwritten.isdisjoint, span.page_tables)):
                if isinstance(outcome := self._run_alone(span), list):
                    samples += outcome
                    continue
                if isinstance(self._run_alone(_harmless(span)), Exception):
                    raise fault
                withdrawn[number] = request_error("the model's step", outcome)
            else:
                withdrawn[number] = None
            unwritten |= to_write[number]
        if not any(withdrawn.values()):
            message = "A step has failed, but none of its requests did when run one at a time."
            logging.getLogger("stoker").warning(message, exc_info=fault)
        self._scheduler.withdraw(withdrawn)
        self._scheduler.complete(samples)

    def _run_alone(self, span: Span) -> list[Sample] | Exception:
        try:
            self._runner.submit([replace(span, pending=None)])
        except EngineError:
            raise
        except Exception as fault:
            return fault
        return self._runner.collect()


def _pages_written(span: Span) -> set[int]:
    return {page for table in span.page_tables for page in table[span.start // PAGE_TOKENS :]}


def _harmless(failed: Span) -> Span:
    """One plain token, on state that is now of no use. Only a broken runner fails on that."""
    tables = [table[-1:] for table in failed.page_tables]
    writes = [(1, slot) for _, slot in failed.state_writes[-1:]]
    return Span(array("i", [0]), 1, 0, 1, 0, tables, Sampling(), state_writes=writes)
