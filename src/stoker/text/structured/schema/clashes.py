"""Subschemas that no value can satisfy, such as `{"type": "integer", "enum": ["1"]}`.

They are slips, unless they say so plainly, as `false` and `{"not": {}}` do. A grammar that follows
one to the letter forbids its whole property.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from stoker.text.structured.schema.document import Document, Term
from stoker.text.structured.schema.forms import Forms, place_of
from stoker.text.structured.schema.limits import Unenforceable
from stoker.text.structured.schema.normalise import Normaliser, keywords_of

_IN_PLACE = ("$ref", "allOf", "anyOf", "oneOf")  # their subschemas are about the same value
_MAPS = ("properties", "patternProperties")
_NESTING = (*_MAPS, "additionalProperties", "items", "prefixItems")
_KEPT_FIRST = ("type", "properties", "required", "items", "prefixItems")


def log_clashes(normaliser: Normaliser) -> None:
    """For a schema that is followed to the letter, and has some value in spite of its slips."""
    if slips := _Survey(normaliser, normaliser.root[0].schema).slips():
        places = "; ".join(place_of((each,)) for each in slips)
        logging.getLogger("stoker").warning(
            "Parts of a schema are never written, as no value can satisfy them: %.2000r", places
        )


def without_clashes(normaliser: Normaliser) -> Normaliser:
    """One for a tool's schema, less each keyword that clashes with others. `leave` is told."""
    schema = normaliser.root[0].schema
    survey = _Survey(normaliser, schema)
    if not survey.allows_an_object():
        if "object" not in str(schema.get("type") or "object").lower():
            normaliser.leave("type", "#", "no arguments satisfy it")
        schema = schema | {"type": "object"}  # as arguments are, so that the clash shows
    elif not survey.slips():
        return normaliser
    schema = deepcopy(schema)
    while slips := _Survey(normaliser, schema).slips():
        for term in slips:
            _mend(term, schema, normaliser)
    return normaliser.for_schema(schema)


def _mend(term: Term, root: object, normaliser: Normaliser) -> None:
    """Empties the subschema, and puts back each keyword that leaves it some value."""

    def is_possible(term: Term) -> bool:
        return Forms(normaliser.for_schema(root, is_quiet=True)).is_possible((term,))

    schema, keywords = term.schema, keywords_of(term)
    written = dict(schema)
    for keyword in keywords:
        del schema[keyword]
    for keyword in dict.fromkeys([*(x for x in _KEPT_FIRST if x in keywords), *keywords]):
        schema[keyword] = written[keyword]
        if keyword == "required" and isinstance(named := schema.get("properties"), dict):
            for name in _required(written) & named.keys():
                path = f"{term.path}/properties/{name:.200}"
                if not is_possible(Term(named[name], path, term.base)):
                    named[name] = True
                    normaliser.leave("the schema", path, "it is required, yet allows no value")
        if not is_possible(term):
            del schema[keyword]
            normaliser.leave(keyword, term.path, "with it, no value can satisfy that schema")


class _Survey:
    """A look at each subschema by itself."""

    def __init__(self, normaliser: Normaliser, schema: object) -> None:
        self._normaliser = normaliser.for_schema(schema, is_quiet=True)
        self._forms = Forms(self._normaliser)

    def allows_an_object(self) -> bool:
        return self._forms.is_possible((*self._forms.root, Term({"type": "object"})))

    def slips(self) -> list[Term]:
        """The innermost ones, which may be all that is wrong with those around them."""
        parts: dict[Term, list[tuple[str, Term]]] = {}
        waiting = list(self._forms.root)
        while waiting:
            if (term := waiting.pop()) not in parts:
                parts[term] = list(_subschemas(self._normaliser.document, term))
                waiting += (each for _, each in parts[term])
        empty = [each for each in reversed(parts) if not self._forms.is_possible((each,))]
        slips = dict.fromkeys(each for each in empty if not self._is_meant(each, parts))
        innermost = [
            term
            for term in slips
            if not any(x in slips and _needs(term, keyword, x) for keyword, x in parts[term])
        ]
        return innermost or [each for each in slips if "$ref" in each.schema][:1]  # a cycle

    def _is_meant(self, term: Term, parts: dict[Term, list[tuple[str, Term]]]) -> bool:
        """Whether a subschema that allows nothing is, or stands for, `false`."""
        waiting, seen = [term], {term}
        while waiting:
            self._normaliser.budget.spend()
            schema = (term := waiting.pop()).schema
            if schema is False or schema.get("not") in ({}, True):
                return True
            for keyword, each in parts[term]:
                is_new = keyword in _IN_PLACE and each not in seen
                if is_new and not self._forms.is_possible((each,)):
                    seen.add(each)
                    waiting.append(each)
        return False


def _subschemas(document: Document, term: Term) -> Iterator[tuple[str, Term]]:
    """Those that describe a value, with their keywords. A condition or a negation does not."""
    for keyword in (*_IN_PLACE, *_NESTING) if isinstance(term.schema, dict) else ():
        match term.schema.get(keyword):
            case str(reference) if keyword == "$ref":
                try:
                    yield keyword, document.target(term, reference)
                except Unenforceable:  # which the normaliser reports
                    continue
            case dict(named) if keyword in _MAPS:
                for name, each in named.items():
                    yield keyword, document.child(term, each, keyword, name)
            case list(listed):
                for index, each in enumerate(listed):
                    yield keyword, document.child(term, each, keyword, index)
            case dict(schema):
                yield keyword, document.child(term, schema, keyword)


def _needs(term: Term, keyword: str, part: Term) -> bool:
    """Whether a part that allows nothing may be why the whole allows nothing."""
    schema = term.schema
    if keyword == "properties" and isinstance(named := schema[keyword], dict):
        is_marked = part.schema.get("required") is True
        return is_marked or any(named.get(x) is part.schema for x in _required(schema))
    if keyword in ("items", "prefixItems"):
        return bool(schema.get("minItems"))
    return True


def _required(schema: dict[str, Any]) -> set[str]:
    names = schema.get("required")
    return {each for each in names if isinstance(each, str)} if isinstance(names, list) else set()
