"""Regular expressions as trees over code points, with intersection and complement."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from stoker.text.structured.schema.limits import Unenforceable

Ranges = tuple[tuple[int, int], ...]  # inclusive, in order, and apart

_LAST = 0x10FFFF
_SURROGATES = (0xD800, 0xDFFF)  # no UTF-8 text holds them
_MAX_SIZE = 200_000
_MAX_BREADTH = 12  # each one more may double the time and the memory that llguidance takes


@dataclass(frozen=True, eq=False, slots=True)
class Regular:
    """A regular expression as a tree. The last four kinds are assertions, which match no text."""

    kind: Literal[
        "chars", "chain", "either", "both", "not", "repeat", "start", "end", "ahead", "behind"
    ]
    parts: tuple[Regular, ...] = ()
    ranges: Ranges = ()
    counts: tuple[int, float] = (1, 1)  # of a repeat
    is_negative: bool = False  # of a look ahead or behind
    shortest: int = 0  # no match is shorter, and none is longer than `longest`
    longest: float = 0
    size: int = 1  # when written out, as parts may be shared
    breadth: int = 1  # how many patterns one text must match at once
    asserts: bool = False  # whether an assertion is anywhere in it
    is_classic: bool = True  # whether it has no intersection or complement

    def __post_init__(self) -> None:
        if self.size > _MAX_SIZE or self.breadth > _MAX_BREADTH:
            raise Unenforceable("it is too complex")


def united(ranges: Iterable[tuple[int, int]]) -> Ranges:
    merged: list[tuple[int, int]] = []
    for first, last in sorted(ranges):
        if merged and first <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(last, merged[-1][1]))
        else:
            merged.append((first, last))
    return tuple(merged)


def inverted(ranges: Iterable[tuple[int, int]]) -> Ranges:
    edges = [(-1, -1), *united([*ranges, _SURROGATES]), (_LAST + 1, _LAST + 1)]
    gaps = ((a[1] + 1, b[0] - 1) for a, b in zip(edges, edges[1:], strict=False))  # noqa: RUF007
    return tuple(each for each in gaps if each[0] <= each[1])


def chars(ranges: Iterable[tuple[int, int]]) -> Regular:
    kept = inverted(inverted(ranges))
    return Regular("chars", ranges=kept, shortest=1, longest=1, size=1 + len(kept))


def chain(*parts: Regular) -> Regular:
    flat = _flattened("chain", parts)
    if len(flat) == 1:
        return flat[0]
    return _over("chain", flat, sum(x.shortest for x in flat), sum(x.longest for x in flat))


def either(*options: Regular) -> Regular:
    flat = [each for each in _flattened("either", options) if each is not NOTHING]
    if len(flat) < 2:
        return flat[0] if flat else NOTHING
    return _over("either", flat, min(x.shortest for x in flat), max(x.longest for x in flat))


def both(*parts: Regular) -> Regular:
    flat = [each for each in _flattened("both", parts) if each is not ANY_TEXT]
    if len(flat) < 2:
        return flat[0] if flat else ANY_TEXT
    shortest, longest = max(x.shortest for x in flat), min(x.longest for x in flat)
    return _over("both", flat, shortest, longest) if shortest <= longest else NOTHING


def complement(inner: Regular) -> Regular:
    return inner.parts[0] if inner.kind == "not" else _over("not", [inner], 0, math.inf)


def repeat(inner: Regular, least: int, most: float) -> Regular:
    longest = most and inner.longest and most * inner.longest
    return _over("repeat", [inner], least * inner.shortest, longest, (least, most))


def look(kind: Literal["ahead", "behind"], inner: Regular, *, is_negative: bool) -> Regular:
    return Regular(kind, (inner,), is_negative=is_negative, size=1 + inner.size, asserts=True)


def _flattened(kind: str, parts: Iterable[Regular]) -> list[Regular]:
    return [each for part in parts for each in (part.parts if part.kind == kind else (part,))]


def _over(
    kind: Literal["chain", "either", "both", "not", "repeat"],
    parts: list[Regular],
    shortest: int,
    longest: float,
    counts: tuple[int, float] = (1, 1),
) -> Regular:
    breadths = [each.breadth - (each.kind == "not") for each in parts]
    return Regular(
        kind,
        tuple(parts),
        counts=counts,
        shortest=shortest,
        longest=longest,
        size=1 + sum(each.size for each in parts),
        breadth=max(1, sum(breadths) if kind == "both" else max(breadths, default=1)),
        asserts=any(each.asserts for each in parts),
        is_classic=kind not in ("both", "not") and all(each.is_classic for each in parts),
    )


EMPTY = chain()
NOTHING = chars(())
ANY_CHARACTER = chars([(0, _LAST)])
ANY_TEXT = repeat(ANY_CHARACTER, 0, math.inf)
START, END = Regular("start", asserts=True), Regular("end", asserts=True)
