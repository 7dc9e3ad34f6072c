"""From each kind of structured output to a grammar that llguidance reads."""

from __future__ import annotations

import json
import re
from typing import Any

from llguidance import LLMatcher, grammar_from

from stoker.sampling_params import StructuredOutputsParams
from stoker.text.structured.gbnf import from_gbnf
from stoker.text.structured.json_value import json_writer
from stoker.text.structured.schema.inline import check_inline_schemas
from stoker.text.structured.schema.limits import Budget
from stoker.text.structured.schema.rules import Rules
from stoker.text.structured.schema.strings import quoted
from stoker.text.tokenizer import Tokenizer

MAX_CHARACTERS = 2**19
_LARK_START = re.compile(r"^[ \t]*[?!]?start[ \t]*:(?!:=)", re.MULTILINE)


def grammar_source(structure: StructuredOutputsParams, tokenizer: Tokenizer, budget: Budget) -> str:
    """The grammar for a request's structured output. A `ValueError` says what is wrong."""
    if structure.regex is not None:
        return LLMatcher.grammar_from_regex(structure.regex)
    if structure.choice is not None:
        return "start: " + " | ".join(map(quoted, structure.choice))
    if (text := structure.grammar) is not None:
        is_lark = _LARK_START.search(text)
        lark = grammar_from("lark", text) if is_lark else "start: {}\n{}".format(*from_gbnf(text))
        check_inline_schemas(lark, budget)
        return lark
    if structure.structural_tag is not None:
        from stoker.text.structured.tags.writer import tag_source

        return tag_source(_parse(structure.structural_tag), structure, tokenizer, budget)
    schema = {"type": "object"} if structure.json_object else _parse(structure.json)
    rules = Rules()
    writer = json_writer(schema, structure, rules, budget)
    return rules.source(writer.value(writer.forms.root))


def _parse(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON ({error})") from None
