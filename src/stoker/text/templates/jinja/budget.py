"""The time and memory that one rendering may use. They grow with what it is given."""

from __future__ import annotations

from collections.abc import ItemsView, Iterable, Iterator, KeysView, ValuesView
from contextvars import ContextVar
from sys import getrefcount, getsizeof
from time import monotonic, thread_time
from types import MethodType
from typing import Any, TypeVar

Value = TypeVar("Value")

# Of the processor. Each character of input adds some, as many real templates take quadratic time.
SECONDS, SECONDS_PER_INPUT, MOST_SECONDS = 2.0, 5e-6, 60.0
CHARACTERS, CHARACTERS_PER_INPUT = 2**22, 8  # of the output, and of any one value
_BYTES_PER_CHARACTER = 8  # of all the values that are alive at once, against that limit
_MAX_BITS = 256
_LEAST = 16  # the weight of any object
_ENTRY_BYTES = 128  # to keep track of one
_FIRST_SWEEP_BYTES = 2**18
_COLLECTIONS = (list, tuple, set, KeysView, ValuesView)


class OverBudget(Exception):
    """A rendering has run out of time or memory. Its text follows "The template"."""


class Budget:
    """The limits of one rendering, and what it has used of them.

    A value's weight is about the length of its text, with a shared part counted each time.

    No value outweighs the limit, so no single step that prints, compares or hashes one takes long.
    """

    def __init__(self, given: object) -> None:
        self._given: object = given  # None once it has been measured, which few renderings need
        self._seconds, self.characters = SECONDS, CHARACTERS
        self._began, self._next_look = thread_time(), monotonic() + SECONDS
        self._written = 0
        self._held: dict[int, object] = {}  # by id, which stays taken while the value is here
        self._weights: dict[int, int] = {}  # of some of those
        self._open: set[int] = set()  # of the lists that may still change
        self._bytes, self._next_sweep = 0, _FIRST_SWEEP_BYTES

    def tick(self) -> None:
        if monotonic() > self._next_look:  # far cheaper to ask than the thread's own clock
            self._allow_for_input()
            if (left := self._seconds - (thread_time() - self._began)) < 0:
                raise OverBudget(f"runs for more than {self._seconds:.0f} seconds")
            self._next_look = monotonic() + left

    def allow(self, characters: int) -> None:
        if characters > self.characters:
            self._allow_for_input()
            if characters > self.characters:
                raise OverBudget(f"builds more than {self.characters:,} characters")

    def write(self, characters: int) -> None:
        """Counts output that piles up out of sight, and is joined later."""
        self._written += characters + _LEAST
        if self._written > self.characters:
            self.allow(self._written)

    def made(self, value: Value) -> Value:
        if (weight := self.weight(value)) > self.characters:
            self.allow(weight)
        self.tick()
        return value

    def opened(self, items: list[Any]) -> list[Any]:
        """A list that the template has written out. It may change until another value holds it.

        After that, its holder would grow without being weighed again.
        """
        self._open.add(id(self.made(items)))
        return items

    def close(self, values: Iterable[object]) -> None:
        if self._open:
            self._open.difference_update(map(id, values))

    def change(self, items: list[Any], added: tuple[object, ...]) -> None:
        """Allows a change to a list. What is taken from it still counts."""
        weight = self.weight(added) + self.weight(items)
        if id(items) not in self._open:
            raise TypeError("only its own list may be changed, and only while no other holds it")
        self.hold(items, weight)

    def metered(self, items: Iterator[Value], sources: object) -> Iterator[Value]:
        """Meters a lazy filter: all its items together are held to the limit of one value."""

        def counted(weight: int = 0) -> Iterator[Value]:
            for item in items:
                self.allow(weight := weight + self.weight(item) + _LEAST)
                self.tick()
                yield item

        return self.hold(counted(), self.weight(sources))

    def weight(self, value: Any) -> int:
        if isinstance(value, str):
            self.hold(value)
            return len(value)
        if isinstance(value, int):
            return _LEAST + value.bit_length()
        if (known := self._weights.get(id(value))) is not None:
            return known
        if isinstance(value, dict):
            parts: Any = (*value, *value.values())
        elif isinstance(value, range):
            return _LEAST * (len(value) + 1)
        elif isinstance(value, MethodType):  # which prints its object
            return _LEAST + self.weight(value.__self__)
        elif isinstance(value, ItemsView):
            parts = [part for pair in value for part in pair]
        elif isinstance(value, _COLLECTIONS):
            parts = value
        else:
            return _LEAST
        self.close(parts)
        weight = sum(map(self.weight, parts)) + _LEAST * (len(parts) + 1)
        # A little more for each level keeps any value too shallow to overflow the C stack.
        weight += weight // 32
        self.hold(value, weight)
        return weight

    def hold(self, value: Value, weight: int | None = None) -> Value:
        """Counts a value's own memory, without that of its parts, for as long as it is in use."""
        key = id(value)
        if weight is not None:
            self.allow(weight)
            self._weights[key] = weight
        if key not in self._held:
            self._held[key] = value
            self._bytes += getsizeof(value) + _ENTRY_BYTES
            if self._bytes > self._next_sweep:
                self._sweep()
        return value

    def _sweep(self) -> None:
        """Lets go of what only `_held` refers to. The newest come first, as they hold the older."""
        held, self._bytes = self._held, 0
        held[0] = object()
        unused = getrefcount(held[0])
        for key in [*reversed(held)]:
            if getrefcount(held[key]) > unused:
                self._bytes += getsizeof(held[key]) + _ENTRY_BYTES
            else:
                del held[key]
                self._weights.pop(key, None)
                self._open.discard(key)
        self._next_sweep = self._bytes * 3 // 2 + _FIRST_SWEEP_BYTES
        self.allow(self._bytes // _BYTES_PER_CHARACTER)
        self.tick()

    def _allow_for_input(self) -> None:
        if self._given is not None:
            size, self._given = len(repr(self._given)), None
            self._seconds = min(SECONDS + SECONDS_PER_INPUT * size, MOST_SECONDS)
            self.characters += CHARACTERS_PER_INPUT * size


def check_bits(count: int) -> None:
    """Refuses a very long integer, on which arithmetic takes quadratic time."""
    if count > _MAX_BITS:
        raise OverBudget(f"builds a number of more than {_MAX_BITS} bits")


CURRENT: ContextVar[Budget] = ContextVar("budget")
