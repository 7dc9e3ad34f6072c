"""From each kind of structured output to a grammar that llguidance reads."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator
from typing import Any

from llguidance import LLMatcher, StructTag, grammar_from

from stoker.sampling_params import StructuredOutputsParams

# Between two JSON tokens: a space, or a new line and its indent. A model that is steered away from
# what it would say tends to write white space for as long as it may.
_WHITE_SPACE = r"\x20|\n[\x20\t]{0,32}"
_MAX_GBNF_RULES = 1000  # their translation runs in Python, and takes quadratic time

_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf")


def grammar_source(structure: StructuredOutputsParams, special_tokens: Collection[str]) -> str:
    """Raises `ValueError`, with a clause that says what is wrong."""
    if structure.regex is not None:
        return LLMatcher.grammar_from_regex(structure.regex)
    if structure.choice is not None:
        options = (json.dumps(each, ensure_ascii=False) for each in structure.choice)
        return "start: " + " | ".join(options)
    if structure.grammar is not None:
        if structure.grammar.count("::=") > _MAX_GBNF_RULES:
            raise ValueError(f"a GBNF grammar may have {_MAX_GBNF_RULES} rules; write it in Lark")
        return grammar_from("grammar", structure.grammar)
    if structure.structural_tag is not None:
        return _tagged(_parse(structure.structural_tag), structure, special_tokens)
    schema = {"type": "object"} if structure.json_object else _parse(structure.json)
    return LLMatcher.grammar_from_json_schema(_schema_text(schema, structure))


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
    if structure.disable_additional_properties:
        for each in _subschemas(schema):
            if "properties" in each or "patternProperties" in each:
                each.setdefault("additionalProperties", False)
    pattern = structure.whitespace_pattern
    if structure.disable_any_whitespace:
        pattern = ""
    spacing = {"whitespace_pattern": _WHITE_SPACE if pattern is None else pattern}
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
