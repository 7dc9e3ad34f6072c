"""What stops a schema's translation: a keyword that no grammar can hold, or too much work."""

from __future__ import annotations

from collections.abc import Callable

# A step takes a few microseconds. References and unions can multiply a short schema without end.
_STEPS_FOR_ONE_SCHEMA = 1_000_000
_STEPS_IN_ALL = 2_000_000


class Unenforceable(ValueError):
    """Raised where a keyword is read, with a clause that says why no grammar can hold it."""


class Abandoned(Exception):
    """No request waits for the grammar any more."""


class Budget:
    """The work that the schemas of one grammar may take."""

    def __init__(self, is_abandoned: Callable[[], bool] = lambda: False) -> None:
        self._is_abandoned = is_abandoned
        self._spent = 0
        self._limit = _STEPS_FOR_ONE_SCHEMA

    def next_schema(self) -> None:
        self._limit = min(self._spent + _STEPS_FOR_ONE_SCHEMA, _STEPS_IN_ALL)

    def spend(self, steps: int = 1) -> None:
        """Raises `ValueError` or `Abandoned`."""
        self._spent += steps
        if self._spent > self._limit:
            raise ValueError("its keywords combine in too many ways; simplify it")
        if self._is_abandoned():
            raise Abandoned
