"""Which parts of a `oneOf` may have a value in common. Most have none, and need no complement."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from stoker.text.structured.schema.document import Node
from stoker.text.structured.schema.limits import Budget
from stoker.text.structured.schema.shapes import (
    Array,
    Object,
    Shape,
    String,
    Values,
    intersection,
    weight,
)
from stoker.text.structured.schema.strings import Strings

_DEPTH = 2  # to which a difference is looked for

Tags = dict[str | None, list[object]]  # the few values of each required property, or of itself


class Overlaps:
    """Finds the parts of a `oneOf` that may have a value in common."""

    def __init__(
        self, budget: Budget, strings: Strings, peek: Callable[[Node], list[Shape]]
    ) -> None:
        """`peek` gives a node's shapes, or more."""
        self._budget, self._strings, self._peek = budget, strings, peek

    def rivals(self, parts: list[list[Shape]]) -> list[tuple[int, int]]:
        """The pairs that the best tag does not tell apart, so a long union takes linear time."""
        tags = [[self._tags(shape) for shape in part] for part in parts]
        distinct = {
            (name, x) for part in tags for each in part for name in each for x in each[name]
        }
        best = Counter(name for name, _ in distinct).most_common(1)
        tag = best[0][0] if best else None
        by_value: dict[object, list[int]] = {}
        pairs: set[tuple[int, int]] = set()

        def pair(index: int, others: Sequence[int]) -> None:
            self._budget.spend(len(others))
            pairs.update(x for each in others for x in ((index, each), (each, index)))

        for index, part in enumerate(tags):
            if any(tag not in each for each in part):
                pair(index, range(len(parts)))
            for value in {x for each in part for x in each.get(tag, ())}:
                pair(index, by_value.setdefault(value, []))
                by_value[value].append(index)
        return sorted((a, b) for a, b in pairs if a != b)

    def are_apart(self, a: Shape, b: Shape) -> bool:
        """Only if that is sure."""
        self._budget.spend(1 + (weight(a) + weight(b)) // 4)
        common = intersection(a, b, self._strings.matches)
        return common is None or self._is_empty(common, _DEPTH)

    def _tags(self, shape: Shape) -> Tags:
        if isinstance(shape, Values):
            return {None: list(shape.by_key)}
        tags: Tags = {}
        if isinstance(shape, Object):
            for name in shape.required:
                match self._peek(self._strings.value_of(shape, name)):
                    case [Values(by_key)]:
                        self._budget.spend(len(by_key))
                        tags[name] = list(by_key)
        return tags

    def _is_empty(self, shape: Shape, depth: int) -> bool:
        if isinstance(shape, String):
            return not self._strings.exist(shape)
        needed: Iterable[Node] = ()
        if isinstance(shape, Object) and depth:
            needed = (self._strings.value_of(shape, name) for name in shape.required)
        elif isinstance(shape, Array) and depth:
            needed = map(shape.item, range(min(shape.least, len(shape.first) + 1)))
        return any(all(self._is_empty(x, depth - 1) for x in self._peek(each)) for each in needed)
