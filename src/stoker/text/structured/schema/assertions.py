"""Rewriting anchors and look-arounds, which llguidance lacks, as intersections and complements.

A pattern is first multiplied out into runs of plain parts and assertions. In a run, what follows a
look ahead is intersected with it, and so is what precedes a look behind. That is exact if the run
reaches that end of the text, or is at least as long as the assertion can see.
"""

from __future__ import annotations

import math
from itertools import groupby, product

from stoker.text.structured.schema.limits import Budget, Unenforceable
from stoker.text.structured.schema.regular import (
    ANY_TEXT,
    EMPTY,
    END,
    NOTHING,
    Regular,
    both,
    chain,
    complement,
    either,
    look,
    repeat,
)

Run = list[Regular]

_MAX_RUNS = 256
_MAX_UNROLLED = 8


def texts_holding(pattern: Regular, budget: Budget) -> Regular:
    """The texts in which a search finds the pattern. Raises `Unenforceable`."""
    return _Rewriter(budget).plain(chain(ANY_TEXT, pattern, ANY_TEXT), starts=True, ends=True)


class _Rewriter:
    """Rewrites a regular expression without its anchors and look-arounds.

    `starts` and `ends` say whether a part is known to reach that end of the text.
    """

    def __init__(self, budget: Budget) -> None:
        self._budget = budget

    def plain(self, part: Regular, *, starts: bool, ends: bool) -> Regular:
        return either(*(self._joined(_in_order(run), starts, ends) for run in self._runs(part)))

    def _runs(self, part: Regular) -> list[Run]:
        self._budget.spend(part.size)
        if not part.asserts:
            return [[part]]
        if part.kind == "repeat":
            return self._repeated(part)
        if part.kind == "either":
            plain = [each for each in part.parts if not each.asserts]
            runs = [run for each in part.parts if each.asserts for run in self._runs(each)]
            return [[either(*plain)], *runs] if plain else runs
        if part.kind != "chain":
            return [[part]]
        choices = [self._runs(each) for each in _untempered(list(part.parts))]
        if (number := math.prod(map(len, choices))) > _MAX_RUNS:
            raise Unenforceable("it has too many anchors or look-arounds")
        self._budget.spend(number * len(choices))
        return [[each for run in choice for each in run] for choice in product(*choices)]

    def _repeated(self, part: Regular) -> list[Run]:
        (inner,), (least, most) = part.parts, part.counts
        try:
            return [[repeat(self.plain(inner, starts=False, ends=False), least, most)]]
        except Unenforceable:
            if most > _MAX_UNROLLED:
                raise
        return self._runs(either(*(chain(*[inner] * n) for n in range(least, int(most) + 1))))

    def _joined(self, run: Run, starts: bool, ends: bool) -> Regular:
        self._budget.spend(len(run))
        parts: Run = []
        for index, each in enumerate(run):
            if not each.asserts:
                parts.append(each)
            elif each.kind in ("start", "behind"):
                parts = [self._checked(chain(*parts), each, starts, ends=False)]
            else:
                before = chain(*parts)
                starts = starts and not before.longest
                after = self._joined(run[index + 1 :], starts, ends)
                return chain(before, self._checked(after, each, starts, ends))
        return chain(*parts)

    def _checked(self, seen: Regular, assertion: Regular, starts: bool, ends: bool) -> Regular:
        """Of the text on the side to which an assertion looks, what passes it."""
        self._budget.spend(seen.size)
        sees_all = starts if assertion.kind in ("start", "behind") else ends
        if not assertion.parts:
            if seen.shortest:
                return NOTHING
            if sees_all:
                return both(seen, EMPTY)
        elif sees_all or _reach(assertion.parts[0]) <= seen.shortest:
            (inner,) = assertion.parts
            whole = chain(ANY_TEXT, inner) if assertion.kind == "behind" else chain(inner, ANY_TEXT)
            wanted = self.plain(whole, starts=starts, ends=ends)
            return both(seen, complement(wanted) if assertion.is_negative else wanted)
        raise Unenforceable("it has an anchor or a look-around that depends on where it is reached")


def _reach(part: Regular) -> float:
    return math.inf if part.asserts else part.longest


def _in_order(run: Run) -> Run:
    """Assertions at one place commute, and those that look behind must be taken first."""
    places = (list(group) for _, group in groupby(run, lambda each: each.asserts))
    return [x for place in places for x in sorted(place, key=lambda x: x.kind in ("ahead", "end"))]


def _untempered(parts: Run) -> Run:
    """The idiom `((?!word).)*$` as `(?!.*(?=.)word).*$`."""
    match parts:
        case [
            *before,
            Regular("repeat", (Regular("chain", (Regular("ahead") as ban, one)),)) as many,
            last,
            rest,
        ] if last is END and ban.is_negative and one.kind == "chars":
            somewhere = chain(repeat(one, 0, math.inf), look("ahead", one, is_negative=False))
            nowhere = look("ahead", chain(somewhere, *ban.parts), is_negative=True)
            return [*before, nowhere, repeat(one, *many.counts), last, rest]
    return parts
