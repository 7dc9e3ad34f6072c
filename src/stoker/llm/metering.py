"""Lets whoever prepares a request count its pictures while they are read, and stop the reading.

A few bytes may decode to a whole context of pixels, so to count them afterwards is too late.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_meter: ContextVar[Callable[[int], None]] = ContextVar("meter")


@contextmanager
def metering_tiles(meter: Callable[[int], None]) -> Iterator[None]:
    """Within the block, `meter` gets the number of tokens of each new tile. It may raise."""
    token = _meter.set(meter)
    try:
        yield
    finally:
        _meter.reset(token)


def meter_tile(num_tokens: int) -> None:
    if meter := _meter.get(None):
        meter(num_tokens)
