"""From each kind of structured output to a grammar that llguidance reads."""

from __future__ import annotations

import json
import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from llguidance import LLMatcher, StructTag, grammar_from, regex_to_lark

from stoker.sampling_params import StructuredOutputsParams
from stoker.text.structured.schema.clashes import log_clashes
from stoker.text.structured.schema.forms import Forms
from stoker.text.structured.schema.inline import check_inline_schemas
from stoker.text.structured.schema.limits import Budget
from stoker.text.structured.schema.normalise import Normaliser
from stoker.text.structured.schema.rules import Rules
from stoker.text.structured.schema.strings import quoted
from stoker.text.structured.schema.writer import Json, Writer, json_layout

MAX_CHARACTERS = 2**19
# Between two JSON tokens: a space, or a new line and its indent. A model that is steered away from
# what it would say tends to write white space for as long as it may.
WHITE_SPACE = r"\x20|\n[\x20\t]{0,32}"
_LARK_START = re.compile(r"^[ \t]*[?!]?start[ \t]*:(?!:=)", re.MULTILINE)
_SEPARATORS = {"item_separator": ",", "key_separator": ":"}
_OPTIONS = {"lenient", "coerce_one_of", *_SEPARATORS}
# Of llguidance's options, those that the request's own override, and one that is always on.
_OVERRIDDEN = {"whitespace_pattern", "whitespace_flexible", "json_allow_general_unicode_escapes"}

_MAX_GBNF_RULES = 1000  # their translation runs in Python, and takes quadratic time
_GBNF_TOKEN = re.compile(
    r'(?P<text>"(?:\\.|[^"\\])*"?|\[(?:\\.|[^\]\\])*\]?)|(?P<comment>#[^\r\n]*)|\{[\s\d,]*\}'
    r"|(?P<name>[\w-]+)(?P<defines>(?=[ \t]*::=))?|(?P<any>\.)",
    re.DOTALL,
)
# Escapes, and what a regex would take for an operator on classes, or a string could not hold.
_AWKWARD = re.compile(
    r"\\(?P<code>x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})|\\?(?P<plain>(?<=\\)\W|[&~\t])"
    r"|\\."
)


def grammar_source(
    structure: StructuredOutputsParams, special_tokens: Collection[str], budget: Budget
) -> str:
    """The grammar for a request's structured output. A `ValueError` says what is wrong."""
    if structure.regex is not None:
        return LLMatcher.grammar_from_regex(structure.regex)
    if structure.choice is not None:
        return "start: " + " | ".join(map(quoted, structure.choice))
    if structure.grammar is not None:
        text = structure.grammar
        lark = grammar_from("lark", text) if _LARK_START.search(text) else _from_gbnf(text)
        check_inline_schemas(lark, budget)
        return lark
    if structure.structural_tag is not None:
        return _tagged(_parse(structure.structural_tag), structure, special_tokens, budget)
    schema = {"type": "object"} if structure.json_object else _parse(structure.json)
    return _from_schema(schema, structure, budget)


def _parse(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON ({error})") from None


def _from_schema(schema: Any, structure: StructuredOutputsParams, budget: Budget) -> str:
    schema = {} if schema is True else schema
    if not isinstance(schema, dict) or not isinstance(
        options := schema.get("x-guidance", {}), dict
    ):
        raise ValueError("a schema, and its x-guidance, must be JSON objects")
    if unknown := options.keys() - _OPTIONS - _OVERRIDDEN:
        raise ValueError(f"x-guidance has no option {min(unknown)!r:.80} here")

    def leave(why: str) -> None:
        if not options.get("lenient"):
            raise ValueError(why)

    budget.next_schema()
    is_loose = bool(options.get("coerce_one_of"))
    normaliser = Normaliser(schema, budget, leave, one_of_is_any_of=is_loose)
    forms, rules = Forms(normaliser), Rules()
    if not forms.is_possible(forms.root):
        raise ValueError(f"no value can satisfy {forms.dead_end()}")
    log_clashes(normaliser)
    space = WHITE_SPACE if structure.whitespace_pattern is None else structure.whitespace_pattern
    space = "" if structure.disable_any_whitespace else regex_to_lark(space, "")
    layout = json_layout(rules, space, is_closed=bool(structure.disable_additional_properties))
    comma, colon = (
        f"{layout.space} /{regex_to_lark(str(options.get(name, usual)), '')}/ {layout.space}"
        for name, usual in _SEPARATORS.items()
    )
    if options.keys() & _SEPARATORS:
        layout = replace(layout, comma=comma, colon=colon)
    return rules.source(Writer(rules, forms, Json(rules), layout).value(forms.root))


def _tagged(
    spec: Any, structure: StructuredOutputsParams, special_tokens: Collection[str], budget: Budget
) -> str:
    """Free text, in which each trigger opens one of the structures that begin with it."""
    match spec:
        case {"structures": [_, *_] as parts, "triggers": [_, *_] as triggers} if all(
            isinstance(each, str) and each for each in triggers
        ):
            pass
        case _:
            raise ValueError("it needs lists of structures and triggers; format is not supported")
    for trigger in triggers:  # one that looks like a special token goes into the Lark unquoted
        check_inline_schemas(trigger, budget)
    tags = []
    for part in parts:
        match part:
            case {"begin": str(begin), "schema": schema, "end": str(end)}:
                trigger = next(filter(begin.startswith, triggers), None)
                if trigger is None:
                    raise ValueError(f"no trigger is a beginning of {begin!r}")
                body = _from_schema(schema, structure, budget)
                tags.append(StructTag(trigger=trigger, begin=begin, grammar=body, end=end))
            case _:
                raise ValueError("each structure needs a begin, a schema and an end")
    return StructTag.to_grammar(tags, assume_special=any(t in special_tokens for t in triggers))


def _from_gbnf(text: str) -> str:
    """From llama.cpp's GBNF to Lark, by llguidance's translator, around what that gets wrong."""
    if text.count("::=") > _MAX_GBNF_RULES:
        raise ValueError(f"a GBNF grammar may have {_MAX_GBNF_RULES} rules; write it in Lark")
    lark = grammar_from("gbnf", _translatable(text))
    # Lark's terminals are greedy, so `[a-z]+ "ing"` could never end. As one terminal it can.
    whole = re.sub("(?m)^start:", "start: THE_WHOLE_TEXT\nTHE_WHOLE_TEXT:", lark, count=1)
    return lark if LLMatcher.validate_grammar(whole) else whole  # a terminal cannot recurse


def _translatable(text: str) -> str:
    """Lark has `start` for its own, and would confuse names that differ in case or in dashes."""
    defined = (each["name"] for each in _GBNF_TOKEN.finditer(text) if each["defines"] is not None)
    names = {name: f"rule{number}" for number, name in enumerate(defined)} | {"root": "root"}

    def rewritten(token: re.Match[str]) -> str:
        if name := token["name"]:
            if name not in names:
                raise ValueError(f"it has no rule named {name!r:.80}")
            return names[name]
        if token["text"]:
            return _AWKWARD.sub(_character, token[0])
        return "" if token["comment"] else "[\\x00-\U0010ffff]" if token["any"] else token[0]

    return _GBNF_TOKEN.sub(rewritten, text)


def _character(found: re.Match[str]) -> str:
    """In a way that both a string and a regex of Lark can read."""
    if not found.lastgroup:
        return found[0]
    code = int(found["code"][1:], 16) if found["code"] else ord(found["plain"])
    return f"\\x{code:02x}" if code < 0x80 else chr(code)
