"""The keys of `--structured-outputs-config`."""

from __future__ import annotations

from dataclasses import dataclass

from stoker.settings import kinds
from stoker.settings.flags import NoEffect, Refused, Settings, option
from stoker.settings.foreign_engine import NO_REASONING, ONE_GRAMMAR_BACKEND, OUR_GRAMMAR_BACKEND
from stoker.settings.kinds import ANY, SWITCH


@dataclass(frozen=True, init=False)
class StructuredOutputs(Settings):
    """They hold for every request, whatever the request itself says."""

    foreign = (
        NoEffect("backend", ANY, ONE_GRAMMAR_BACKEND, neutral=OUR_GRAMMAR_BACKEND),
        NoEffect("disable_fallback", SWITCH, ONE_GRAMMAR_BACKEND, neutral="true false"),
        NoEffect("enable_in_reasoning", SWITCH, NO_REASONING, neutral="true false"),
        Refused("reasoning_parser", ANY, NO_REASONING),
        Refused("reasoning_parser_plugin", ANY, NO_REASONING),
    )

    disable_any_whitespace: bool = option(SWITCH, False, "JSON has no optional white space.")
    disable_additional_properties: bool = option(
        SWITCH, False, "An object has only the properties that its schema names."
    )
    whitespace_pattern: str | None = option(
        kinds.TEXT, None, "A regex for the white space in JSON, unless a request has its own."
    )
