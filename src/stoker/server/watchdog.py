"""Telling a busy engine from a stuck one. It only looks on, so a step pays nothing for it."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import NamedTuple, Protocol

_BUSY_SHARE = 0.01  # of the timeout, in processor time; a thread that only polls uses less
_MOST_TIMEOUTS = 10  # for a step that computes all along, as an endless loop does too

logger = logging.getLogger("stoker")


class Engine(Protocol):
    """What the watchdog sees of an engine."""

    @property
    def step_began(self) -> float | None:
        """`time.monotonic()`, while a step runs."""

    def processor_seconds(self) -> float: ...


class _Sign(NamedTuple):
    """The last sign of life in a step."""

    step_began: float
    seen_at: float
    processor_seconds: float


class Watchdog:
    """Reports an engine whose step has made no progress for `timeout` seconds."""

    def __init__(self, timeout: float, *, computes_here: bool) -> None:
        """Without `computes_here`, a busy thread proves nothing: it spins while a GPU hangs."""
        self._timeout = timeout
        self._computes_here = computes_here
        self._signs: dict[Engine, _Sign] = {}
        self._stuck: list[Engine] = []
        self.complaint: str | None = None  # while an engine is stuck

    def look(self, engines: Sequence[Engine], now: float) -> None:
        """Checks the engines that have not failed. Call it often, with `time.monotonic()`."""
        complaint = None
        # Or an unloaded model would stay in memory.
        self._signs = {each: self._signs[each] for each in engines if each in self._signs}
        stuck = [engine for engine in engines if self._timeout and self._is_stuck(engine, now)]
        if stuck:
            complaint = (
                f"The engine is stuck: a step has made no progress for {self._timeout:g} s. "
                "Restart the server, or raise --watchdog-timeout if steps are that slow."
            )
        if complaint and not self.complaint:
            logger.warning(complaint)
        elif not complaint and any(engine in engines for engine in self._stuck):
            logger.warning("The engine is moving again.")
        self.complaint, self._stuck = complaint, stuck

    def _is_stuck(self, engine: Engine, now: float) -> bool:
        if (began := engine.step_began) is None:
            return False
        used = engine.processor_seconds() if self._computes_here else 0.0
        sign = self._signs.get(engine)
        if (
            sign is None
            or sign.step_began != began
            or used - sign.processor_seconds > _BUSY_SHARE * self._timeout
        ):
            sign = self._signs[engine] = _Sign(began, now, used)
        return now - sign.seen_at > self._timeout or now - began > _MOST_TIMEOUTS * self._timeout
