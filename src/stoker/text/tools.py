"""The tools that a reply may call, and what their schemas say."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count, islice
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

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
_NOT_RULES = frozenset(
    "description title default examples $comment $schema $id $defs definitions x-guidance".split()  # noqa: SIM905
)
_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "dependentSchemas")
_MAX_BRANCHES = 10_000  # `anyOf` beside `oneOf` multiplies them


@dataclass(frozen=True)
class ToolUse:
    """With no `schemas`, nothing may be called."""

    schemas: Mapping[str, Schema] = field(default_factory=dict)  # of the arguments, by tool name
    required: bool = False
    parallel: bool = True
    strict: frozenset[str] = frozenset()  # the tools whose schemas are enforced whole, or refused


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
    implied = "object" if "properties" in rest else "array" if "items" in rest else None
    named = rest.get("type", implied)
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


def names_holding(mark: str, schema: object) -> Iterator[str]:
    """The names of properties, at any depth, that hold what ends a bare key."""
    if isinstance(schema, dict):
        if isinstance(named := schema.get("properties"), dict):
            yield from (name for name in named if mark in name)
        schema = list(schema.values())
    for each in schema if isinstance(schema, list) else ():
        yield from names_holding(mark, each)


def self_contained(schema: object, root: Schema) -> Schema:
    """A part of `root` with all that it refers to, and without what only describes."""
    pointers: list[str] = []
    numbers: dict[str, int] = {}

    def copy(node: Any) -> Any:
        if isinstance(node, list):
            return [copy(each) for each in node]
        if not isinstance(node, dict):
            return node
        copied: Schema = {}
        for key, value in node.items():
            if key == "$ref" and isinstance(value, str) and _follow(value, root) is not None:
                if value not in numbers:
                    numbers[value] = len(pointers)
                    pointers.append(value)
                copied[key] = f"#/$defs/{numbers[value]}"
            elif key in _MAPS_OF_SCHEMAS and isinstance(value, dict):
                copied[key] = {name: copy(each) for name, each in value.items()}
            elif key not in _NOT_RULES:
                copied[key] = value if key in ("const", "enum") else copy(value)
        return copied

    whole: Schema = copy(schema) if isinstance(schema, dict) else {}
    # Copying a definition may lengthen the list.
    defined = {str(number): copy(_follow(each, root)) for number, each in enumerate(pointers)}
    return whole | {"$defs": defined} if defined else whole


def inlined(root: Schema) -> Schema:
    """With references written out, but for recursive ones, and "this or null" as `nullable`."""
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
