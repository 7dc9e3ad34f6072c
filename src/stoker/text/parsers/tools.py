"""The tools that a reply may call, and what their schemas say."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import field
from itertools import count, islice
from typing import Any
from urllib.parse import unquote

from stoker.records import Record

Schema = dict[str, Any]
Types = set[str] | None  # None where a schema says nothing

# In a prompt, for one tool: references can multiply types without end, and nest them.
MAX_WRITTEN_TYPES, MAX_WRITTEN_DEPTH = 2000, 32

_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_MAX_DEPTH = 64
_MAX_BRANCHES = 10_000  # `anyOf` beside `oneOf` multiplies them


class ToolChoice(Record):
    """The tools that a reply may or must call. With no `schemas`, nothing may be called."""

    schemas: Mapping[str, Schema] = field(default_factory=dict)  # of the arguments, by tool name
    required: bool = False
    parallel: bool = True
    strict: frozenset[str] = frozenset()  # the tools whose schemas are enforced whole, or refused


class StrictToolError(ValueError):
    """A strict tool's schema cannot be enforced."""

    def __init__(self, name: str, why: object) -> None:
        super().__init__(
            f"The tool {name!r:.80} is strict, but its schema cannot be compiled: {why}."
        )


def json_type(value: object) -> str:
    return _TYPES[type(value)]


def branches(schema: object, root: Schema) -> list[Schema]:
    """The alternatives that a schema allows, each with one `type`. Nonsense allows anything."""
    try:
        found = list(islice(_branches(schema, root, set()), _MAX_BRANCHES + 1))
    except RecursionError:  # a long chain of references
        found = []
    return found if 0 < len(found) <= _MAX_BRANCHES else list(_branches({}, root, set()))


def _branches(schema: object, root: Schema, seen: set[str]) -> Iterator[Schema]:
    rest = dict(schema) if isinstance(schema, dict) else {}
    if isinstance(pointer := rest.pop("$ref", None), str):
        if pointer not in seen:
            seen.add(pointer)
            yield from _branches(_merged(_follow(pointer, root), rest), root, seen)
        return
    for key in ("anyOf", "oneOf", "allOf"):
        if isinstance(options := rest.get(key), list) and (key != "allOf" or len(options) == 1):
            del rest[key]
            for option in options:
                yield from _branches(_merged(rest, option), root, seen)
            return
    values = [rest.pop("const")] if "const" in rest else rest.get("enum")
    if isinstance(values, list):
        for kind in dict.fromkeys(map(json_type, values)):
            yield rest | {"type": kind, "enum": [x for x in values if json_type(x) == kind]}
        return
    named = rest.get("type", _implied_type(rest))
    named = named if isinstance(named, list) else [named]
    for kind in [each for each in _TYPES.values() if each in named] or _TYPES.values():
        yield rest | {"type": kind}


def properties(schema: Schema) -> tuple[dict[str, Any], list[str], Any]:
    """An object's named properties, the required ones, and the schema of others or None.

    A model that invents an argument helps nobody, so others must be allowed expressly.
    """
    named, required = schema.get("properties"), schema.get("required")
    others = schema.get("additionalProperties", not isinstance(named, dict))
    if schema.keys() & {"patternProperties", "allOf"}:
        others = True
    required = [x for x in required if isinstance(x, str)] if isinstance(required, list) else []
    named = {k: v for k, v in named.items() if v is not False} if isinstance(named, dict) else {}
    named |= {name: {} for name in required if name not in named}
    return named, list(dict.fromkeys(required)), None if others is False else others


def argument_types(
    root: Schema, name: str | None, spend: Callable[[int], None] | None = None
) -> set[str]:
    """The types that an argument may have, or more. None is any that the schema does not name.

    A reply's parser asks, on the event loop, so this only follows `type` and is soon done.
    `spend` is told how many schemas that took.
    """
    numbers = count()

    def combined(schema: object, own: Callable[[Schema], Types], depth: int = 0) -> Types:
        if not isinstance(schema, dict) or depth > _MAX_DEPTH or next(numbers) > _MAX_BRANCHES:
            return set() if schema is False else None
        said = [own(schema)]
        for key in ("$ref", "allOf", "anyOf", "oneOf"):
            parts = schema.get(key)
            parts = [_follow(parts, root)] if isinstance(parts, str) else parts
            parts = parts[:_MAX_BRANCHES] if isinstance(parts, list) else []
            found = [x for each in parts if (x := combined(each, own, depth + 1)) is not None]
            said += found if key == "allOf" or not found else [set.union(*found)]
        if not (known := [each for each in said if each is not None]):
            return None
        is_nullable = own is _own_types and schema.get("nullable") is True
        return set.intersection(*known) | ({"null"} if is_nullable else set())

    def of_argument(schema: Schema) -> Types:
        named, patterned = schema.get("properties"), schema.get("patternProperties")
        if isinstance(named, dict) and name in named:
            options = [named[name]]
        else:
            options = [*patterned.values()] if isinstance(patterned, dict) else []
            options += [others] if (others := schema.get("additionalProperties", False)) else []
        options = [{} if each is True else each for each in options]
        return combined({"anyOf": options}, _own_types) if options else None

    types = combined(root, of_argument)
    if spend is not None:
        spend(next(numbers))
    return types or set(_TYPES.values())


class Place:
    """Where a value stands in a tool's arguments, as all the schemas that may speak of it.

    Like `argument_types` it errs towards more types, and is soon made.
    """

    def __init__(self, root: Schema, given: list[Any] | None = None) -> None:
        self._root, waiting = root, [root] if given is None else given
        found: dict[int, Schema] = {}
        for each in islice(waiting, _MAX_BRANCHES):  # which grows
            if isinstance(each, dict) and id(each) not in found:
                found[id(each)] = each
                waiting += _parts(each, root)[: max(_MAX_BRANCHES - len(waiting), 0)]
        self.schemas = [*found.values()]
        own = (x for x in self.schemas if "type" in x or not _parts(x, root))
        self.types = {kind for each in own for kind in _own_types(each)} or set(_TYPES.values())
        self.types |= {"null" for each in self.schemas if each.get("nullable") is True}

    def member(self, key: object) -> Place:
        """A key that is no string is any that the schemas do not name."""
        inner: list[Any] = []
        for each in self.schemas:
            named, patterned = each.get("properties"), each.get("patternProperties")
            if isinstance(named, dict) and isinstance(key, str) and key in named:
                inner.append(named[key])
            else:
                inner += patterned.values() if isinstance(patterned, dict) else ()
                inner.append(each.get("additionalProperties"))
        return Place(self._root, inner)

    def item(self) -> Place:
        keys = ("items", "prefixItems", "additionalItems")
        said = (each.get(key) for each in self.schemas for key in keys)
        return Place(self._root, [x for y in said for x in (y if isinstance(y, list) else [y])])


def _parts(schema: Schema, root: Schema) -> list[Any]:
    pointer, listed = schema.get("$ref"), map(schema.get, ("allOf", "anyOf", "oneOf"))
    parts = [x for each in listed if isinstance(each, list) for x in each]
    return [_follow(pointer, root), *parts] if isinstance(pointer, str) else parts


def _own_types(schema: Schema) -> set[str]:
    named = schema.get("type", _implied_type(schema))
    named = {str(each).lower() for each in (named if isinstance(named, list) else [named])}
    types = named if named <= set(_TYPES.values()) else set(_TYPES.values())
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    types |= {"integer"} if "number" in types else set()
    if isinstance(values, list):
        listed = set(map(json_type, values))
        listed |= {"integer"} if "number" in listed else set()
        types = types & listed or types  # values of other types are a slip, and are left out
    return types


def _implied_type(schema: Schema) -> str | None:
    return "object" if "properties" in schema else "array" if "items" in schema else None


def names_holding(mark: str, schema: object) -> Iterator[str]:
    """The names of properties, at any depth, that hold what ends a bare key."""
    if isinstance(schema, dict):
        if isinstance(named := schema.get("properties"), dict):
            yield from (name for name in named if mark in name)
        schema = list(schema.values())
    for each in schema if isinstance(schema, list) else ():
        yield from names_holding(mark, each)


def inlined(root: Schema) -> Schema:
    """A schema with references written out, but recursive ones, and "or null" as `nullable`."""
    numbers = count()

    def copy(schema: Any, outer: tuple[object, ...]) -> Any:
        if schema in outer or len(outer) > MAX_WRITTEN_DEPTH or next(numbers) > MAX_WRITTEN_TYPES:
            return schema
        options = branches(schema, root)
        kinds = [each for each in options if each["type"] != "null"]
        if len(kinds) != 1:
            return schema
        copied, outer = kinds[0], (*outer, schema)
        if len(options) > 1:
            copied["nullable"] = True
        if isinstance(named := copied.get("properties"), dict):
            copied["properties"] = {name: copy(each, outer) for name, each in named.items()}
        if "items" in copied:
            copied["items"] = copy(copied["items"], outer)
        return copied

    whole: Schema = copy(root, ())
    return whole


def _merged(first: object, second: object) -> Schema:
    parts = [each for each in (first, second) if isinstance(each, dict)]
    merged = {key: value for part in parts for key, value in part.items()}
    match parts:
        case [{"properties": dict(one)}, {"properties": dict(other)}]:
            merged["properties"] = one | other
    match parts:
        case [{"required": list(some)}, {"required": list(more)}]:
            merged["required"] = some + more
    return merged


def _follow(pointer: str, root: Schema) -> Any:
    """What a `$ref` points to within the schema, or None."""
    start, *steps = pointer.split("/")
    node: Any = root if start == "#" else None
    for step in steps:
        step = unquote(step).replace("~1", "/").replace("~0", "~")
        if isinstance(node, list):
            node = {str(index): each for index, each in enumerate(node)}
        node = node.get(step) if isinstance(node, dict) else None
    return node
