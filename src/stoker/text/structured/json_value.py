"""A JSON value in a request's grammar: its schema, with the request's options."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from llguidance import regex_to_lark

from stoker.sampling_params import StructuredOutputsParams
from stoker.text.structured.schema.clashes import log_clashes
from stoker.text.structured.schema.forms import Forms
from stoker.text.structured.schema.limits import Budget
from stoker.text.structured.schema.normalise import Normaliser
from stoker.text.structured.schema.rules import Rules
from stoker.text.structured.schema.writer import Json, Writer, json_layout

# Between two JSON tokens: a space, or a new line and its indent. A model that is steered away from
# what it would say tends to write white space for as long as it may.
WHITE_SPACE = r"\x20|\n[\x20\t]{0,32}"
_SEPARATORS = {"item_separator": ",", "key_separator": ":"}
_OPTIONS = {"lenient", "coerce_one_of", *_SEPARATORS}
# Of llguidance's options, those that the request's own override, and one that is always on.
_OVERRIDDEN = {"whitespace_pattern", "whitespace_flexible", "json_allow_general_unicode_escapes"}


def json_writer(
    schema: Any,
    structure: StructuredOutputsParams,
    rules: Rules,
    budget: Budget,
    *,
    keeps_order: bool = True,
) -> Writer:
    """What writes the schema's values into the rules. Raises `ValueError`."""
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
    forms = Forms(normaliser)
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
    return Writer(rules, forms, Json(rules), replace(layout, keeps_order=keeps_order))
