"""From each kind of structured output to a grammar that llguidance reads."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator
from typing import Any

from llguidance import LLMatcher, StructTag, grammar_from

from stoker.sampling_params import StructuredOutputsParams

MAX_CHARACTERS = 2**19
# Between two JSON tokens: a space, or a new line and its indent. A model that is steered away from
# what it would say tends to write white space for as long as it may.
WHITE_SPACE = r"\x20|\n[\x20\t]{0,32}"
_LARK_START = re.compile(r"^[ \t]*[?!]?start[ \t]*:(?!:=)", re.MULTILINE)
_MAX_GBNF_RULES = 1000  # their translation runs in Python, and takes quadratic time

_PROPERTIES = ("properties", "patternProperties")
_MAPS_OF_SCHEMAS = (*_PROPERTIES, "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf")


def grammar_source(structure: StructuredOutputsParams, special_tokens: Collection[str]) -> str:
    """Raises `ValueError`, with a clause that says what is wrong."""
    if structure.regex is not None:
        return LLMatcher.grammar_from_regex(structure.regex)
    if structure.choice is not None:
        return "start: " + " | ".join(map(quoted, structure.choice))
    if structure.grammar is not None:
        is_lark = _LARK_START.search(structure.grammar)
        return grammar_from("lark", structure.grammar) if is_lark else _from_gbnf(structure.grammar)
    if structure.structural_tag is not None:
        return _tagged(_parse(structure.structural_tag), structure, special_tokens)
    schema = {"type": "object"} if structure.json_object else _parse(structure.json)
    return LLMatcher.grammar_from_json_schema(_schema_text(schema, structure))


def quoted(text: str) -> str:
    """As a string of both Lark and JSON."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _from_gbnf(text: str) -> str:
    """Lark's terminals are greedy, so `[a-z]+ "ing"` could never end. As one terminal it can."""
    if text.count("::=") > _MAX_GBNF_RULES:
        raise ValueError(f"a GBNF grammar may have {_MAX_GBNF_RULES} rules; write it in Lark")
    lark = grammar_from("gbnf", text)
    whole = re.sub("(?m)^start:", "start: THE_WHOLE_TEXT\nTHE_WHOLE_TEXT:", lark, count=1)
    return lark if LLMatcher.validate_grammar(whole) else whole  # a terminal cannot recurse


def _parse(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON ({error})") from None


def _schema_text(schema: Any, structure: StructuredOutputsParams) -> str:
    """The schema, with the options for its compiler."""
    schema = {} if schema is True else schema
    if not isinstance(schema, dict) or not isinstance(schema.get("x-guidance", {}), dict):
        raise ValueError("a schema, and its x-guidance, must be JSON objects")
    for each in _subschemas(schema):
        if structure.disable_additional_properties and each.keys() & _PROPERTIES:
            each.setdefault("additionalProperties", False)
        match each:
            # pydantic needs the tag to parse a union, yet does not require one that has a default.
            case {"oneOf": _, "discriminator": {"propertyName": str(tag)}}:
                each.setdefault("required", [tag])
    pattern = structure.whitespace_pattern
    if structure.disable_any_whitespace:
        pattern = ""
    spacing = {"whitespace_pattern": WHITE_SPACE if pattern is None else pattern}
    return json.dumps(schema | {"x-guidance": schema.get("x-guidance", {}) | spacing})


def _subschemas(schema: object) -> Iterator[dict[str, Any]]:
    """Not the parts of an `allOf`, each of which names only some of an object's properties."""
    if isinstance(schema, list):
        for each in schema:
            yield from _subschemas(each)
    elif isinstance(schema, dict):
        yield schema
        for key in _SCHEMAS:
            yield from _subschemas(schema.get(key))
        for key in _MAPS_OF_SCHEMAS:
            if isinstance(named := schema.get(key), dict):
                yield from _subschemas(list(named.values()))


def _tagged(spec: Any, structure: StructuredOutputsParams, special_tokens: Collection[str]) -> str:
    """Free text, in which each trigger opens one of the structures that begin with it."""
    match spec:
        case {"structures": [_, *_] as parts, "triggers": [_, *_] as triggers} if all(
            isinstance(each, str) and each for each in triggers
        ):
            pass
        case _:
            raise ValueError("it needs lists of structures and triggers; format is not supported")
    tags = []
    for part in parts:
        match part:
            case {"begin": str(begin), "schema": schema, "end": str(end)}:
                trigger = next(filter(begin.startswith, triggers), None)
                if trigger is None:
                    raise ValueError(f"no trigger is a beginning of {begin!r}")
                body = _schema_text(schema, structure)
                tags.append(StructTag(trigger=trigger, begin=begin, grammar=body, end=end))
            case _:
                raise ValueError("each structure needs a begin, a schema and an end")
    return StructTag.to_grammar(tags, assume_special=any(t in special_tokens for t in triggers))
