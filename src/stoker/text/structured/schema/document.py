"""The schemas within one document, and the references between them. Nothing is fetched."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import unquote, urljoin

from stoker.text.structured.schema.limits import Budget, Unenforceable

_MAX_PATH_LENGTH = 200
_DATA = ("const", "enum", "default", "examples")
_MAPS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_ROOT_URI = "https://schema.invalid/"  # only a base for relative `$id`s


@dataclass(frozen=True, eq=False, slots=True)
class Term:
    """A schema that a value must match, or must not."""

    schema: Any
    path: str = "#"  # for messages
    base: str = _ROOT_URI
    negated_by: str = ""  # the keyword


Node = tuple[Term, ...]  # a value must pass them all, so an empty one allows anything

NEVER: Node = (Term(False),)


class Document:
    """A schema and its subschemas. Each is one `Term`, so there are only so many nodes."""

    def __init__(self, root: object, budget: Budget) -> None:
        self._budget = budget
        self._terms: dict[tuple[int, str], Term] = {}
        self.root = self._term(root, "#", _ROOT_URI)

    def child(self, parent: Term, schema: object, *steps: object) -> Term:
        path = "/".join([parent.path, *(str(each)[:_MAX_PATH_LENGTH] for each in steps)])
        return self._term(schema, path, parent.base)

    def negation(self, term: Term, keyword: str) -> Term:
        made = Term(term.schema, term.path, term.base, keyword)
        return self._terms.setdefault((id(term.schema), keyword), made)

    def target(self, term: Term, reference: str) -> Term:
        """Raises `Unenforceable`."""
        address, _, fragment = reference.partition("#")
        try:
            uri = urljoin(term.base, address) if address else term.base
            if fragment and not fragment.startswith("/"):
                return self._identified[f"{uri}#{fragment}"]
            start = self.root if uri == self.root.base else self._identified[uri]
            found = _follow(start.schema, fragment)
            if found is None and not address:  # generators name a part, yet point from the root
                start, found = self.root, _follow(self.root.schema, fragment)
        except (KeyError, ValueError):
            found = None
        if found is None:
            raise Unenforceable(f"{reference!r:.200} is not in the schema")
        return self._term(found, f"{address}#{fragment}", start.base)

    def _term(self, schema: object, path: str, base: str) -> Term:
        if (key := (id(schema), "")) not in self._terms:
            match schema:
                case {"$id": str(name)} if len(name) + len(base) <= 10 * _MAX_PATH_LENGTH:
                    address = name.partition("#")[0]
                    with suppress(ValueError):
                        base = urljoin(base, address) if address else base
            path = path if len(path) <= _MAX_PATH_LENGTH else f"...{path[-_MAX_PATH_LENGTH:]}"
            self._terms[key] = Term(schema, path, base)
        return self._terms[key]

    @cached_property
    def _identified(self) -> dict[str, Term]:
        """By `$id`, or by that and an anchor."""
        found: dict[str, Term] = {}
        waiting = [self.root]
        while waiting:
            term = waiting.pop()
            found.setdefault(term.base, term)
            for key, value in term.schema.items():
                self._budget.spend()
                if key in ("$anchor", "$dynamicAnchor", "$id") and isinstance(value, str):
                    anchor = value.partition("#")[2] if key == "$id" else value
                    found.setdefault(f"{term.base}#{anchor}", term)
                elif key not in _DATA:
                    parts = value.values() if key in _MAPS and isinstance(value, dict) else [value]
                    parts = value if isinstance(value, list) else parts
                    waiting += (self.child(term, x, key) for x in parts if isinstance(x, dict))
        return found


def _follow(node: Any, pointer: str) -> Any:
    for step in pointer.split("/")[1:]:
        step = unquote(step).replace("~1", "/").replace("~0", "~")
        if isinstance(node, list):
            node = node[int(step)] if step.isdecimal() and int(step) < len(node) else None
        else:
            node = node.get(step) if isinstance(node, dict) else None
    return node
