"""Cuts a grammar into terminals that llguidance's lexer reads rightly.

That lexer takes the longest terminal and never goes back, so free text would swallow whatever a
rule puts after it. Here all that is regular between two islands is one terminal, in which a regex
finds the way. An island is what no terminal can hold: a special token, or a rule that nests.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

from stoker.text.structured.deep_stack import run_with_stack
from stoker.text.structured.schema.bare import ANY_TEXT
from stoker.text.structured.schema.limits import Budget
from stoker.text.structured.schema.rules import Rules
from stoker.text.structured.schema.strings import first_bytes

EMPTY = '""'


@dataclass(eq=False)
class Place:
    """An island, or with no rule a junction, such as the start of a loop."""

    rule: str = ""
    opener: str = ""  # a terminal for the rule's first character. A token has none.
    ways: Ways = field(default_factory=dict)  # after it


# All that may still come: the places that may be next, each with a terminal for the text up to it.
Ways = dict[Place, str]
Part = Callable[[Ways], Ways]  # puts a piece of the grammar before what follows it


class Lexemes:
    """Builds a grammar from its end to its start. Its methods may raise `ValueError`."""

    def __init__(self, rules: Rules, budget: Budget) -> None:
        self._rules, self._budget = rules, budget
        self._end = Place(EMPTY)
        self.end: Ways = {self._end: EMPTY}

    def text(self, terminal: str, after: Ways) -> Ways:
        self._budget.spend(len(after))
        return {place: self._chain(terminal, rest) for place, rest in after.items()}

    def island(self, rule: str, opener: str, after: Ways) -> Ways:
        return {Place(rule, opener, after): EMPTY}

    def either(self, options: Iterable[Ways]) -> Ways:
        texts: dict[Place, list[str]] = {}
        for ways in options:
            self._budget.spend(len(ways))
            for place, text in ways.items():
                texts.setdefault(place, []).append(text)
        return {place: self.any_of(each) for place, each in texts.items()}

    def any_of(self, terminals: Iterable[str]) -> str:
        first, *others = dict.fromkeys(terminals)
        return self._rules.terminal(" | ".join([first, *others])) if others else first

    def repeated(self, part: Part, least: int, most: int | None, after: Ways) -> Ways:
        again = Place()
        onward = self._to_islands(part({again: EMPTY}))
        plain = onward.pop(again, None)  # a round with no island in it
        if plain and not onward:
            counts = f"{{{least},{'' if most is None else most}}}"
            return (
                self.text(self._rules.terminal(f"{plain}{counts}"), after) if most != 0 else after
            )
        if most is None:
            ways = self.either([onward, after])
            again.ways = self.text(self._rules.terminal(f"{plain}*"), ways) if plain else ways
            ways = {again: EMPTY}
            if least:
                ways = self.either([onward, {again: plain} if plain else {}])
        else:
            ways = after
            for _ in range(most - least):
                ways = self.either([part(ways), after])
        for _ in range(least - (most is None)):
            ways = part(ways)
        return ways

    def source(self, start: Ways) -> str:
        """The grammar in Lark."""
        first = Place(ways=start)
        names, waiting, swallowed = {first: self._rules.new_name()}, [first], []
        while waiting:
            ways, options = self._onward(place := waiting.pop()), []
            for target, text in ways.items():
                if target is not self._end and target not in names:
                    names[target] = self._rules.new_name()
                    waiting.append(target)
                options.append(f"{text} {names.get(target, '')}")
            self._rules.define(names[place], f"{place.rule} ({' | '.join(options)})")
            if opened := [f"{text} {x.opener}" for x, text in ways.items() if x.opener]:
                texts = self.any_of(ways.values())
                swallowed.append(f"({self.any_of(opened)} {ANY_TEXT} & {texts})")
        if swallowed and self._has_text(" | ".join(swallowed)):
            raise ValueError(
                "where a json_schema or a recursive grammar begins, other text could go on too; "
                "put a marker before it, which any free text excludes"
            )
        return self._rules.source(names[first])

    def _has_text(self, terminal: str) -> bool:
        """Whether one is found. To prove that there is none may take more than llguidance allows.

        A miss only narrows the grammar.
        """
        mark = self._rules.mark()
        source = self._rules.source(self._rules.terminal(terminal))
        self._rules.forget_since(mark)
        try:
            return bool(run_with_stack(partial(first_bytes, source), len(source)).result())
        except ValueError:
            return False

    def _onward(self, place: Place) -> Ways:
        """The ways after a place. A literal that stands alone needs no joining to the next text."""
        (_, text), *others = place.ways.items()
        is_closed = text.startswith('"') and text != EMPTY and not others
        return place.ways if is_closed else self._to_islands(place.ways)

    def _to_islands(self, ways: Ways) -> Ways:
        """Through the junctions, but for those of loops that are still being built."""
        return self.either(
            self.text(text, self._to_islands(place.ways))
            if place.ways and not place.rule
            else {place: text}
            for place, text in ways.items()
        )

    def _chain(self, *terminals: str) -> str:
        parts = [each for each in terminals if each != EMPTY] or [EMPTY]
        return self._rules.terminal(" ".join(parts)) if len(parts) > 1 else parts[0]
